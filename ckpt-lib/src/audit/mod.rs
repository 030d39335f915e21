//! Finding what the job holds that neither CRIU nor a resource can save.
//!
//! Descriptors and mappings are checked against the kinds that are known to come back, so an unknown kind is refused.
//! `docs/what-is-saved.md` has the table. The job is looked at from its start, to warn early, and in every pause.
//! A restart checks that the host's kernel has what the job holds.

mod descriptors;
mod host_kernel;
mod mappings;
mod obstacle;
mod threads;

use crate::coordinator::Coordinator;
use crate::fabric::OwnDevices;
use crate::freeze::Frozen;
use crate::process::{self, OpenFd};
use crate::resource::{CheckContext, FrozenContext, Resource};
use crate::sandbox::JOB_ROOT_PID;
use crate::watch;
use anyhow::{Context, Result, bail};
use obstacle::{Kind, Obstacle};
use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

/// What a process holds for less than this does not get a warning.
const SHORTEST_HOLD: Duration = Duration::from_secs(1);

/// The audit, as a [resource](crate::resource) that saves nothing.
pub struct AuditResource {
    /// The value of `--ckpoint-file-limit`.
    file_limit: u64,
    /// The job has been found fit to save as it is frozen now.
    is_clear: bool,
}

impl AuditResource {
    pub fn new(file_limit: u64) -> Self {
        Self { file_limit, is_clear: false }
    }
}

impl Resource for AuditResource {
    fn start(&mut self) -> Result<()> {
        let file_limit = self.file_limit;
        let mut reported = BTreeSet::new();
        watch::repeat(move || {
            let mut found = in_running_job(file_limit);
            found.retain(|obstacle| !reported.contains(&obstacle.kind));
            if found.is_empty() {
                return;
            }
            std::thread::sleep(SHORTEST_HOLD);
            for obstacle in in_running_job(file_limit) {
                if found.contains(&obstacle) && reported.insert(obstacle.kind) {
                    tracing::warn!("checkpoints will fail while {} {obstacle}", process::describe(obstacle.pid));
                }
            }
        });
        Ok(())
    }

    /// Refuses what the steps before the pause would stumble over or break.
    fn survey(&mut self, _: &dyn Coordinator) -> Result<u64> {
        for pid in process::tree(JOB_ROOT_PID) {
            if let Some(obstacle) = threads::undumpable(pid).or_else(|| descriptors::write_lease_of(pid)) {
                bail!("{} {obstacle}", process::describe(pid));
            }
        }
        Ok(0)
    }

    fn before_freeze(&mut self, _: &dyn Coordinator) -> Result<()> {
        self.is_clear = false;
        Ok(())
    }

    fn needs_to_run_on(&mut self, job: &Frozen) -> Result<bool> {
        let found = in_frozen_job(job)?;
        self.is_clear = found.is_empty();
        Ok(!self.is_clear && found.iter().all(|obstacle| obstacle.kind.soon_passes()))
    }

    fn quiesce(&mut self, context: &FrozenContext) -> Result<()> {
        let found = if self.is_clear { Vec::new() } else { in_frozen_job(context.job)? };
        match found.iter().min_by_key(|obstacle| obstacle.kind.soon_passes()) {
            Some(obstacle) => bail!("{} {obstacle}", context.job.describe(obstacle.pid)),
            None => Ok(()),
        }
    }

    fn check(&mut self, context: &CheckContext) -> Result<Vec<String>> {
        host_kernel::check(context).map(|()| Vec::new())
    }
}

fn in_frozen_job(job: &Frozen) -> Result<Vec<Obstacle>> {
    let open_fds = job.open_fds()?;
    let mut found = descriptors::queues_and_terminals(job)?;
    for pid in job.pids() {
        let own = open_fds.iter().filter(|open| open.pid == pid);
        found.extend(in_process(pid, own).with_context(|| format!("cannot examine {}", job.describe(pid)))?);
    }
    Ok(found)
}

/// A process that changes while it is looked at is passed over.
fn in_running_job(file_limit: u64) -> Vec<Obstacle> {
    let mut found = Vec::new();
    for pid in process::tree(JOB_ROOT_PID) {
        if process::has_ended(pid) {
            // In a pause, the freezer refuses this.
            let has_threads = process::threads(pid).len() > 1;
            found.extend(has_threads.then_some(Obstacle { pid, kind: Kind::EndedMainThread, object: None }));
            continue;
        }
        found.extend(threads::undumpable(pid));
        let open_fds = process::open_fds(pid).unwrap_or_default();
        found.extend(in_process(pid, &open_fds).unwrap_or_default());
        found.extend(open_fds.iter().filter_map(|open| descriptors::large_unlinked_file(open, file_limit)));
    }
    found
}

fn in_process<'a>(pid: i32, open_fds: impl IntoIterator<Item = &'a OpenFd> + Clone) -> Result<Vec<Obstacle>> {
    let mut found = Vec::new();
    let own = OwnDevices::among(open_fds.clone());
    for open in open_fds.into_iter().filter(|open| !own.cover(open.target.as_os_str().as_bytes())) {
        found.extend(descriptors::check(open)?);
    }
    let mappings = process::mappings(pid)?.into_iter().filter(|mapping| !own.cover(&mapping.name));
    found.extend(mappings.filter_map(|mapping| mappings::check(pid, &mapping)));
    found.extend(threads::check(pid)?.map(|kind: Kind| Obstacle { pid, kind, object: None }));
    Ok(found)
}

/// Whether `mapping` belongs to a device, or to something else of the kernel's that may write to memory by itself.
pub(crate) fn is_special(pid: i32, mapping: &crate::process::Mapping) -> bool {
    mappings::check(pid, mapping).is_some()
}
