//! What the hosts' kernels lack, and whether their processors differ.

use super::{Finding, Status, probe::HostFeatures};
use std::collections::BTreeMap;

/// Names each feature that any kernel lacks, once, with its hosts and its cost.
pub(super) fn kernel_findings(hosts: &[(String, HostFeatures)]) -> Vec<Finding> {
    let mut hosts_lacking: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    for (host, features) in hosts {
        for feature in &features.lacking {
            hosts_lacking.entry(feature).or_default().push(host);
        }
    }
    let finding = |status, detail| Finding { check: "kernel", host: None, status, detail };
    if hosts_lacking.is_empty() && !hosts.is_empty() {
        return vec![finding(Status::Ok, "no feature is lacking".into())];
    }
    let warning = |((name, cost), lacking): (&(String, String), Vec<&str>)| {
        let which = if lacking.len() == hosts.len() { "every host".into() } else { lacking.join(", ") };
        finding(Status::Warning, format!("no {name} on {which}: {cost}"))
    };
    hosts_lacking.into_iter().map(warning).collect()
}

/// Says how to launch a job so that it can move between the hosts.
pub(super) fn cpu_finding(hosts: &[(String, HostFeatures)]) -> Option<Finding> {
    let (poorest, features) =
        hosts.iter().min_by_key(|(_, features)| (features.baseline(), features.cpu_features.len()))?;
    let level = features.baseline().map_or("x86-64", |baseline| baseline.name());
    let are_alike = hosts.iter().all(|(_, other)| other.cpu_features == features.cpu_features);
    let (status, detail) = match features.baseline() {
        _ if are_alike => (Status::Ok, format!("the hosts' processors are alike, at {level}")),
        Some(_) => (
            Status::Warning,
            format!("the hosts' processors differ; to be restarted on {poorest}, a job needs --ckpoint-cpu {level}"),
        ),
        None => (Status::Warning, format!("a job from another host cannot be restarted on {poorest}, a plain {level}")),
    };
    Some(Finding { check: "cpu", host: None, status, detail })
}
