//! Reads the hosts and slots of a Slurm allocation from its variables.

use super::{MAX_HOSTS, entry};
use crate::job::{Host, variables::Variables};
use anyhow::{Context, Result, ensure};

/// Returns the hosts of the allocation that `ckpt` runs in, if any, with those of all components of a heterogeneous job.
/// If `per_host` is given, Slurm's task counts are not read, and the caller sets the slots.
pub fn allocation(variables: &Variables, per_host: Option<u32>) -> Result<Option<Vec<Host>>> {
    let components = components(variables, per_host)?;
    if components.is_empty() {
        return hosts_in(variables, "", per_host);
    }
    Ok(Some(components.concat()))
}

/// Returns the hosts of each component of a heterogeneous job. Any other job has no components.
pub fn components(variables: &Variables, per_host: Option<u32>) -> Result<Vec<Vec<Host>>> {
    (0..).map_while(|index| hosts_in(variables, &format!("_HET_GROUP_{index}"), per_host).transpose()).collect()
}

/// Reads the variables whose names end with `suffix`.
fn hosts_in(variables: &Variables, suffix: &str, per_host: Option<u32>) -> Result<Option<Vec<Host>>> {
    let first = |names: [&str; 2]| variables.first(&names.map(|name| format!("{name}{suffix}")));
    let Some((source, list)) = first(["SLURM_JOB_NODELIST", "SLURM_NODELIST"]) else { return Ok(None) };
    let mut hosts = entry::parse_list(&list.to_string_lossy()).and_then(super::normalize).context(source.clone())?;
    let counts = first(["SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE"]);
    if let (None, Some((counts_source, counts))) = (per_host, counts) {
        let counts = parse_counts(&counts.to_string_lossy()).context(counts_source.clone())?;
        ensure!(
            counts.len() == hosts.len(),
            "{counts_source} has counts for {} hosts, but {source} names {}; give the ranks on each with -ppn",
            counts.len(),
            hosts.len()
        );
        for (host, slots) in hosts.iter_mut().zip(counts) {
            host.slots = slots;
        }
        hosts.retain(|host| host.slots > 0);
        ensure!(!hosts.is_empty(), "{counts_source} gives no host a slot");
    }
    Ok(Some(hosts))
}

/// Expands Slurm's task counts, in which `2(x3),1` means 2, 2, 2, 1.
fn parse_counts(text: &str) -> Result<Vec<u32>> {
    let mut counts = Vec::new();
    for run in text.split(',') {
        let (count, times) = run.strip_suffix(')').and_then(|run| run.split_once("(x")).unwrap_or((run, "1"));
        let times = times.parse().ok().filter(|&times| times <= MAX_HOSTS - counts.len());
        let times =
            times.with_context(|| format!("{run:?} is not a count such as 2(x3), for up to {MAX_HOSTS} hosts"))?;
        counts.extend(std::iter::repeat_n(entry::slots(count)?, times));
    }
    Ok(counts)
}
