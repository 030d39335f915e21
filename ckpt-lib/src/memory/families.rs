//! Families: processes that come from one `exec` by forks, and so may have private pages in common.

use crate::process;
use std::collections::BTreeMap;
use std::fs;

#[derive(Debug, Default)]
pub struct Family {
    /// Parents come first.
    pub pids: Vec<i32>,
    /// The parent of each member whose parent is a member too.
    pub parents: BTreeMap<i32, i32>,
}

/// The members of all `families`.
pub fn members(families: &[Family]) -> Vec<i32> {
    families.iter().flat_map(|family| &family.pids).copied().collect()
}

/// Those of `pids` that are in no family.
pub fn others(pids: &[i32]) -> Vec<i32> {
    let in_families = members(&among(pids));
    pids.iter().copied().filter(|pid| !in_families.contains(pid)).collect()
}

/// Finds the families of two or more among `pids`, which has parents first.
pub fn among(pids: &[i32]) -> Vec<Family> {
    let mut by_layout: BTreeMap<_, Family> = BTreeMap::new();
    for stat in pids.iter().filter_map(|&pid| process::stat(pid)) {
        // Each `exec` picks these at random. Where that is turned off, strangers pass for a family, which costs only time.
        let family = by_layout.entry((stat.startstack, stat.startcode)).or_default();
        family.parents.extend(family.pids.contains(&stat.ppid).then_some((stat.pid, stat.ppid)));
        family.pids.push(stat.pid);
    }
    by_layout.into_values().filter(|family| family.pids.len() > 1).collect()
}

/// The resident private memory of `root` and its descendants. A page that several have counts once.
pub fn private_bytes(root: i32) -> u64 {
    let in_families = members(&among(&process::tree(root)));
    let counted_too_often: u64 = in_families.into_iter().filter_map(others_share_bytes).sum();
    process::anonymous_bytes(root).saturating_sub(counted_too_often)
}

/// The part of a process's anonymous memory that the kernel puts down to the others that have the same pages.
fn others_share_bytes(pid: i32) -> Option<u64> {
    let totals = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
    let kib =
        |name| totals.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok());
    Some(kib("Anonymous:")?.saturating_sub(kib("Pss_Anon:")?) << 10)
}
