//! How much memory can be had on this host without squeezing the job.

use anyhow::{Context, Result};
use procfs::{Current, Meminfo, process::Process};
use std::fs;
use std::path::Path;

/// Left for CRIU, the store's threads and the pages being written back.
const RESERVE_BYTES: u64 = 192 << 20;

/// Each cgroup version's files for the limits and the usage, and its statistics for reclaimable pages.
const ACCOUNTS: [(&[&str], &str, [&str; 2]); 2] = [
    (&["memory.max", "memory.high"], "memory.current", ["inactive_file", "active_file"]),
    (&["memory.limit_in_bytes"], "memory.usage_in_bytes", ["total_inactive_file", "total_active_file"]),
];

/// What is free or reclaimable, on the host and in every cgroup above us.
pub fn available_bytes() -> Result<u64> {
    let host = Meminfo::current().context("cannot read /proc/meminfo")?;
    let host = host.mem_available.unwrap_or(host.mem_free);
    Ok(cgroup_headroom().map_or(host, |cgroup| cgroup.min(host)))
}

/// What a checkpoint may use. A quarter stays free, as the job runs on and may grow.
pub fn spare_bytes() -> Result<u64> {
    Ok(available_bytes()?.saturating_sub(RESERVE_BYTES) / 4 * 3)
}

fn cgroup_headroom() -> Option<u64> {
    let us = Process::myself().ok()?;
    let (groups, mounts) = (us.cgroups().ok()?.0, us.mountinfo().ok()?);
    let limits = mounts.iter().filter_map(|mount| {
        let group = groups.iter().find(|group| match mount.fs_type.as_str() {
            "cgroup2" => group.hierarchy == 0,
            "cgroup" => {
                mount.super_options.contains_key("memory") && group.controllers.iter().any(|name| name == "memory")
            }
            _ => false,
        })?;
        let below_mount = Path::new(&group.pathname).strip_prefix(&mount.root).ok()?;
        below_mount.ancestors().filter_map(|level| headroom(&mount.mount_point.join(level))).min()
    });
    limits.min()
}

fn headroom(group: &Path) -> Option<u64> {
    let number = |name: &str| fs::read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
    ACCOUNTS.iter().find_map(|(limits, usage, reclaimable)| {
        let limit = limits.iter().filter_map(|name| number(name)).min()?;
        let statistics = fs::read_to_string(group.join("memory.stat")).ok()?;
        let counts =
            statistics.lines().filter_map(|line| line.split_once(' ')).filter(|(name, _)| reclaimable.contains(name));
        let cached: u64 = counts.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum();
        Some(limit.saturating_sub(number(usage)?.saturating_sub(cached)))
    })
}

#[test]
fn the_lower_limit_counts_and_cached_files_do_not() {
    let group = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(group.path().join(name), text).unwrap();
    write("memory.max", "max\n");
    write("memory.current", "700\n");
    write("memory.stat", "anon 500\ninactive_file 150\nactive_file 50\n");
    assert_eq!(headroom(group.path()), None);
    write("memory.high", "1000\n");
    assert_eq!(headroom(group.path()), Some(500));
}
