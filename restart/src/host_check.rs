//! Whether a host can carry a saved node. What the job needs of its kernel is checked with the images, by `ckpt_lib`.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use ckpt_format::node::{HostFacts, NodeRecord};
use ckpt_lib::coordinator::{AllGather, Coordinator, all_gather};
use ckpt_lib::criu::Version;
use ckpt_lib::doubt::{Doubt, Doubts};
use ckpt_lib::{host, memory};
use std::collections::BTreeSet;

/// Fails with each way in which this host, with its version of `criu`, falls short of what `saved` needs.
/// Of those that are `accepted` the user is only told. All nodes do this at once.
pub fn check_host(saved: &NodeRecord, criu: Version, accepted: &Doubts, coordinator: &dyn Coordinator) -> Result<()> {
    let here = host::facts(criu)?;
    let mut shortfalls = differences(&saved.host, &here);
    shortfalls.extend(memory_shortfall(saved.memory_bytes, coordinator)?.map(|text| (Doubt::Memory, text)));
    let (tolerated, refused): (Vec<_>, Vec<_>) =
        shortfalls.into_iter().partition(|(doubt, _)| accepted.contains(*doubt));
    let describe = |shortfalls: &[(Doubt, String)]| {
        shortfalls.iter().map(|(_, text)| text.as_str()).collect::<Vec<_>>().join("; ")
    };
    let doubts: Doubts = refused.iter().map(|(doubt, _)| *doubt).collect();
    ensure!(refused.is_empty(), "{}. Choose other hosts, or try anyway with {doubts} or --force", describe(&refused));
    if !tolerated.is_empty() {
        coordinator.notify(format!("restarting by force, although {}", describe(&tolerated)));
    }
    let hidden = lacking(&saved.host.hidden_cpu_features, &here);
    if !hidden.is_empty() {
        coordinator.notify(format!(
            "its CPU lacks {hidden}. --ckpoint-cpu has hidden that from the job, but code that asks the processor itself \
             may end with SIGILL"
        ));
    }
    Ok(())
}

/// Compares the memory that all nodes on this host need with what it has. This node needs `memory_bytes`.
fn memory_shortfall(memory_bytes: u64, nodes: &dyn AllGather) -> Result<Option<String>> {
    let this_host = (host::boot_id()?, nix::unistd::gethostname()?);
    let needs = all_gather(nodes, &(this_host.clone(), memory_bytes))?;
    let needs_here = needs.iter().filter(|(host, _)| *host == this_host);
    let needed = ByteSize(needs_here.map(|&(_, bytes)| bytes).fold(0, u64::saturating_add));
    let available = ByteSize(memory::available_bytes()?);
    Ok((needed > available)
        .then(|| format!("the ranks placed on it need {needed} of memory, and it has {available} free")))
}

/// The ways in which the host `here` is older or poorer than the one that took the checkpoint.
fn differences(saved: &HostFacts, here: &HostFacts) -> Vec<(Doubt, String)> {
    let mut differences = Vec::new();
    let missing = lacking(&saved.cpu_features, here);
    if !missing.is_empty() {
        let text = format!(
            "its CPU lacks {missing}, which the job may be using, as it was launched with no lower --ckpoint-cpu"
        );
        differences.push((Doubt::Cpu, text));
    }
    if saved.xsave_bytes.is_some() && saved.xsave_bytes < here.xsave_bytes {
        let text = "its CPU has more registers than the job's C library makes room for on the stack (xsave), as the job \
                    was launched without LD_BIND_NOW=1";
        differences.push((Doubt::Cpu, text.into()));
    }
    let criu_here = Version::from(here.criu);
    let criu_saved = Version::from(saved.criu);
    // The patch number does not count.
    if (criu_here.0, criu_here.1) < (criu_saved.0, criu_saved.1) {
        differences
            .push((Doubt::Criu, format!("its CRIU ({criu_here}) is older than the checkpoint's ({criu_saved})")));
    }
    differences
}

/// Lists those of `features` that the processor `here` lacks.
fn lacking(features: &BTreeSet<String>, here: &HostFacts) -> String {
    features.difference(&here.cpu_features).map(String::as_str).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn facts(features: &[&str], kernel: &str, criu: Version) -> HostFacts {
        HostFacts {
            cpu_features: features.iter().map(|&name| name.into()).collect(),
            kernel: kernel.into(),
            criu: criu.into(),
            ..HostFacts::default()
        }
    }

    #[test]
    fn an_older_host_is_refused_with_each_difference_and_a_newer_one_is_not() {
        let old = facts(&["avx2"], "6.9.12-generic", Version(4, 2, 1));
        let new = facts(&["avx2", "avx512f"], "6.10-rc1", Version(4, 10, 0));
        assert_eq!(differences(&old, &new), []);
        assert_eq!(differences(&old, &facts(&["avx2"], "6.9.1", Version(4, 2, 0))), []);
        let [(Doubt::Cpu, cpu), (Doubt::Criu, criu)] = &differences(&new, &old)[..] else { panic!() };
        assert!(cpu.starts_with("its CPU lacks avx512f, which the job may be using"), "{cpu}");
        assert_eq!(criu, "its CRIU (4.2.1) is older than the checkpoint's (4.10.0)");
    }

    #[test]
    fn only_a_larger_xsave_area_than_the_job_has_room_for_is_refused() {
        let with = |xsave_bytes| HostFacts { xsave_bytes, ..HostFacts::default() };
        let is_refused = |saved, here| !differences(&with(saved), &with(Some(here))).is_empty();
        assert!(is_refused(Some(832), 2688));
        assert!(!is_refused(Some(2688), 832) && !is_refused(Some(832), 832) && !is_refused(None, 2688));
    }
}
