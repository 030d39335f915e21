//! `ckpt doctor` proves on each host that a checkpoint restarts, or says what stands in the way.

mod features;
pub mod probe;
mod process;
mod program;
mod rdma;
pub mod rdma_probe;
mod scratch;
mod trial;

pub use program::UsersProgram;

use super::Common;
use crate::job::Host;
use anyhow::{Context, Result};
use bytesize::ByteSize;
use scratch::ScratchPrefix;
use serde::Serialize;
use std::{collections::HashSet, ffi::OsString, fmt::Write, thread};
use trial::Trial;

/// How many hosts are tried at once. More would be hard on the login node and on sshd.
const HOSTS_AT_ONCE: usize = 16;
/// With less free space than this, not even a small job's checkpoints have room.
const LEAST_FREE_BYTES: u64 = 128 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warning,
    Failed,
}

/// The outcome of one check. Its fields are the JSON that `--json` prints.
#[derive(Debug, Serialize)]
struct Finding {
    /// Which check this is: `prefix`, `restore`, `gpu`, `network`, `rdma`, `kernel`, `cpu`, `space` or `program`.
    check: &'static str,
    host: Option<String>,
    status: Status,
    detail: String,
}

impl Finding {
    /// Makes a finding of a check's `outcome`. `success` is its detail if the check passed.
    fn new<T>(check: &'static str, host: Option<&Host>, outcome: &Result<T>, success: &str) -> Self {
        let (status, detail) = match outcome {
            Ok(_) => (Status::Ok, success.to_owned()),
            Err(error) => (Status::Failed, format!("{error:#}")),
        };
        Self { check, host: host.map(|host| host.name.clone()), status, detail }
    }
}

/// Runs the checks, and returns the report and the exit status. `options` are for the trial jobs' launchers.
pub fn run(
    common: &Common,
    mut hosts: Vec<Host>,
    options: &[OsString],
    program: Option<UsersProgram>,
) -> Result<(String, u8)> {
    let mut seen = HashSet::new();
    hosts.retain(|host| seen.insert(host.name.clone()));
    process::catch_interruptions()?;
    let scratch = ScratchPrefix::within(&common.prefix);
    let mut findings = vec![Finding::new("prefix", None, &scratch, &format!("{} can be written", common.prefix))];
    if let Ok(scratch) = scratch {
        findings.extend(run_checks(&scratch, &hosts, options, program)?);
    }

    let ok = findings.iter().all(|finding| finding.status != Status::Failed);
    let report = if common.json {
        format!("{:#}\n", serde_json::json!({ "ok": ok, "prefix": common.prefix.to_string(), "checks": findings }))
    } else {
        table(&findings)?
    };
    Ok((report, u8::from(!ok)))
}

fn run_checks(
    scratch: &ScratchPrefix,
    hosts: &[Host],
    options: &[OsString],
    program: Option<UsersProgram>,
) -> Result<Vec<Finding>> {
    let ckpt = std::env::current_exe().context("cannot find the ckpt binary")?;
    let trial = |name: &str| Trial { ckpt: ckpt.clone(), prefix: scratch.prefix(name), options };
    let free_bytes = scratch.free_bytes()?;
    let mut findings = Vec::new();
    let mut working_hosts = Vec::new();
    let mut host_features = Vec::new();
    let mut memory_bytes = 0;
    for batch in hosts.chunks(HOSTS_AT_ONCE) {
        thread::scope(|scope| {
            let on_host = |host: &Host| {
                let name = host.name.replace(':', "-");
                let outcome = trial(&format!("on-{name}")).restore_on(host);
                let gpus = outcome.as_ref().map_or("", |report| &report.gpus);
                let gpu_finding = check_gpu(gpus, host, || trial(&format!("gpu-on-{name}")).restore_on_gpu(host));
                let features = outcome.is_ok().then(|| trial(&format!("features-of-{name}")).features_of(host));
                (outcome, gpu_finding, features)
            };
            let trials: Vec<_> = batch.iter().map(|host| scope.spawn(move || on_host(host))).collect();
            for (host, trial) in batch.iter().zip(trials) {
                let (outcome, gpu_finding, features) =
                    trial.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                let success = "checkpointed and restored a process with a socket";
                findings.push(Finding::new("restore", Some(host), &outcome, success));
                findings.extend(gpu_finding);
                match features {
                    Some(Ok(features)) => host_features.push((host.name.clone(), features)),
                    Some(failure) => findings.push(Finding::new("kernel", Some(host), &failure, "")),
                    None => {}
                }
                if let Ok(report) = outcome {
                    memory_bytes += report.memory_bytes;
                    working_hosts.push(host.clone());
                }
            }
        });
    }
    if working_hosts.len() > 1 {
        let success = format!("{} hosts can rejoin connections with each other", working_hosts.len());
        let outcome = trial("together").launch_on_all(&working_hosts);
        findings.push(Finding::new("network", None, &outcome, &success));
    }
    findings.extend(rdma::check(&trial("rdma"), &working_hosts, &host_features));
    findings.extend(features::kernel_findings(&host_features));
    findings.extend(features::cpu_finding(&host_features));
    findings.extend(free_bytes.map(|free_bytes| space(free_bytes, memory_bytes)));
    if let Some(program) = program.filter(|_| working_hosts.len() == hosts.len()) {
        findings.extend(program.check(&trial("program")));
    }
    Ok(findings)
}

/// Runs `trial` if the host's `gpus` are NVIDIA's. GPUs that cannot be tried are only a warning, as a job need not
/// use them.
fn check_gpu(gpus: &str, host: &Host, trial: impl FnOnce() -> Result<Result<()>>) -> Option<Finding> {
    let warning = |detail| Finding { check: "gpu", host: Some(host.name.clone()), status: Status::Warning, detail };
    match gpus {
        probe::NVIDIA => Some(match trial() {
            Ok(outcome) => {
                let outcome = outcome.context("with a GPU");
                Finding::new("gpu", Some(host), &outcome, "checkpointed and restored a kernel's result on a GPU")
            }
            Err(error) => warning(format!("its GPUs were not tried: {error:#}")),
        }),
        probe::AMD => Some(warning("a job that uses its AMD GPUs cannot be checkpointed".to_owned())),
        _ => None,
    }
}

/// Weighs the prefix's free space against the memory of all the hosts.
fn space(free_bytes: u64, memory_bytes: u64) -> Finding {
    let free = ByteSize(free_bytes);
    let memory = ByteSize(memory_bytes);
    let remedy = "make room with `ckpt prune`, or use another --ckpoint-prefix";
    let (status, detail) = if free_bytes < LEAST_FREE_BYTES {
        (Status::Failed, format!("only {free} is free; {remedy}"))
    } else if free_bytes < memory_bytes {
        (Status::Warning, format!("{free} is free, too little for a job that fills the hosts' {memory}; {remedy}"))
    } else {
        (Status::Ok, format!("{free} is free"))
    };
    Finding { check: "space", host: None, status, detail }
}

fn table(findings: &[Finding]) -> Result<String> {
    let subject = |finding: &Finding| finding.host.clone().unwrap_or_else(|| finding.check.to_owned());
    let width = findings.iter().map(|finding| subject(finding).len()).max().unwrap_or(0);
    let mut table = String::new();
    for finding in findings {
        let status = match finding.status {
            Status::Ok => "ok",
            Status::Warning => "warning",
            Status::Failed => "FAILED",
        };
        // A detail's later lines are indented to its column.
        let detail = finding.detail.replace('\n', &format!("\n{:1$}", "", width + 11));
        writeln!(table, "{:width$}  {status:7}  {detail}", subject(finding))?;
    }
    Ok(table)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_space_is_weighed_against_the_hosts_memory() {
        assert_eq!(space(1 << 20, 0).status, Status::Failed);
        assert_eq!(space(1 << 30, 8 << 30).status, Status::Warning);
        assert_eq!(space(9 << 30, 8 << 30).status, Status::Ok);
    }
}
