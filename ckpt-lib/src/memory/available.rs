//! How much memory can be had on this host without squeezing the job.

use crate::{parallel, process, sandbox::JOB_ROOT_PID};
use anyhow::{Context, Result};
use procfs::process::{MountInfo, Process};
use procfs::{Current, Meminfo, ProcessCGroup};
use std::fs;
use std::path::{Path, PathBuf};

/// This much is left for CRIU, the store's threads and the pages being written back.
const RESERVE_BYTES: u64 = 192 << 20;

/// The names under which one version of cgroups accounts for memory.
struct CgroupNames {
    limit_files: &'static [&'static str],
    usage_file: &'static str,
    /// These lines of `memory.stat` count pages that the kernel can take back.
    reclaimable: &'static [&'static str],
}

const CGROUP_V2: CgroupNames = CgroupNames {
    limit_files: &["memory.max", "memory.high"],
    usage_file: "memory.current",
    reclaimable: &["inactive_file", "active_file", "slab_reclaimable"],
};
/// Past `memory.high` a job is only slowed down.
const CGROUP_V2_FATAL: CgroupNames = CgroupNames { limit_files: &["memory.max"], ..CGROUP_V2 };
const CGROUP_V1: CgroupNames = CgroupNames {
    limit_files: &["memory.limit_in_bytes"],
    usage_file: "memory.usage_in_bytes",
    reclaimable: &["total_inactive_file", "total_active_file"],
};

/// The folders of this process's cgroups, and of those above them, that limit memory.
pub struct Limits {
    folders: Vec<PathBuf>,
    versions: [CgroupNames; 2],
}

impl Limits {
    /// Only the limits at which the kernel kills.
    pub fn fatal() -> Self {
        Self::find([CGROUP_V2_FATAL, CGROUP_V1])
    }

    fn find(versions: [CgroupNames; 2]) -> Self {
        let host_bytes = Meminfo::current().map_or(u64::MAX, |host| host.mem_total);
        let mut folders = cgroup_folders().unwrap_or_default();
        folders
            .retain(|group| versions.iter().any(|names| limit(group, names).is_some_and(|limit| limit < host_bytes)));
        Self { folders, versions }
    }

    /// What is free or reclaimable, on the host and under every limit.
    pub fn available_bytes(&self) -> Result<u64> {
        let host = Meminfo::current().context("cannot read /proc/meminfo")?;
        let host = host.mem_available.unwrap_or(host.mem_free);
        Ok(self.folders.iter().filter_map(|group| headroom(group, &self.versions)).fold(host, u64::min))
    }
}

/// What is free or reclaimable, on the host and in every cgroup above us.
pub fn available_bytes() -> Result<u64> {
    Limits::find([CGROUP_V2, CGROUP_V1]).available_bytes()
}

/// What CRIU and the store's threads need in a round that holds no copy.
pub fn working_bytes() -> u64 {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(parallel::MAX_THREADS) as u64;
    (32 << 20) + threads * (2 << 20)
}

/// By how much the job's processes would grow if each went back to the largest size that it has had.
pub fn regrowth_bytes() -> u64 {
    let statuses = process::tree(JOB_ROOT_PID).into_iter().filter_map(|pid| Process::new(pid).ok()?.status().ok());
    statuses.filter_map(|status| status.vmhwm?.checked_sub(status.vmrss?)).sum::<u64>() << 10
}

/// What a checkpoint can fill without getting a process killed.
pub fn usable_bytes() -> Result<u64> {
    Ok(available_bytes()?.saturating_sub(RESERVE_BYTES.max(2 * working_bytes())))
}

/// What a checkpoint may use. A quarter stays free, as the job runs on and may grow.
pub fn spare_bytes() -> Result<u64> {
    Ok(usable_bytes()? / 4 * 3)
}

/// The folders of the cgroups that account for this process's memory.
fn cgroup_folders() -> Option<Vec<PathBuf>> {
    let this_process = Process::myself().ok()?;
    let groups = this_process.cgroups().ok()?.0;
    let mut folders = Vec::new();
    for mount in this_process.mountinfo().ok()? {
        if let Some(group) = groups.iter().find(|group| accounts_for_memory(&mount, group))
            && let Ok(below_mount) = Path::new(&group.pathname).strip_prefix(&mount.root)
        {
            folders.extend(below_mount.ancestors().map(|level| mount.mount_point.join(level)));
        }
    }
    Some(folders)
}

fn read_number(group: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(group.join(name)).ok()?.trim().parse().ok()
}

fn limit(group: &Path, names: &CgroupNames) -> Option<u64> {
    names.limit_files.iter().filter_map(|name| read_number(group, name)).min()
}

/// Whether `mount` shows the hierarchy of `group`, and that hierarchy can limit memory.
fn accounts_for_memory(mount: &MountInfo, group: &ProcessCGroup) -> bool {
    match mount.fs_type.as_str() {
        "cgroup2" => group.hierarchy == 0,
        "cgroup" => mount.super_options.contains_key("memory") && group.controllers.iter().any(|name| name == "memory"),
        _ => false,
    }
}

/// What is left under the limit of the cgroup whose folder is `group`, if it has one.
fn headroom(group: &Path, versions: &[CgroupNames]) -> Option<u64> {
    versions.iter().find_map(|names| {
        let limit = limit(group, names)?;
        let statistics = fs::read_to_string(group.join("memory.stat")).ok()?;
        let counts = statistics.lines().filter_map(|line| line.split_once(' '));
        let reclaimable = counts.filter(|(name, _)| names.reclaimable.contains(name));
        let reclaimable_bytes: u64 = reclaimable.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum();
        let used_bytes = read_number(group, names.usage_file)?.saturating_sub(reclaimable_bytes);
        Some(limit.saturating_sub(used_bytes))
    })
}

#[test]
fn the_lower_limit_counts_and_cached_files_do_not() {
    let group = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(group.path().join(name), text).unwrap();
    write("memory.max", "max\n");
    write("memory.current", "700\n");
    write("memory.stat", "anon 500\ninactive_file 150\nactive_file 50\n");
    assert_eq!(headroom(group.path(), &[CGROUP_V2, CGROUP_V1]), None);
    write("memory.high", "1000\n");
    assert_eq!(headroom(group.path(), &[CGROUP_V2, CGROUP_V1]), Some(500));
}
