//! Finding the locks of other processes that would hold the job up. They may be those of a host that is lost.

use super::{planner::Planner, refusal::Problem};
use anyhow::Result;
use ckpt_format::files::WriteAccess;
use ckpt_lib::{
    coordinator::Coordinator,
    doubt::Doubt,
    files::{
        FileIdentity, RealPath, contents,
        lock::{Lock, LockLifetime},
    },
};
use std::time::{Duration, Instant};

/// How long any lock is waited for. Processes that have only just been killed may still hold theirs.
const SHORT_WAIT: Duration = Duration::from_secs(3);
/// How long a lost host's lease is waited for. It is 90 s on Linux's NFS 4 server, and about 150 s on Lustre.
const LEASE_WAIT: Duration = Duration::from_secs(240);

impl Planner<'_> {
    /// Waits for the locks that stand in the job's way, and plans to get round those that stay.
    pub fn check_locks(&mut self, coordinator: &dyn Coordinator) -> Result<()> {
        let record = self.record;
        let held = record.locks.iter().map(|(path, lock)| (path, *lock, true));
        // A lost rank may have locked any file that it was writing, since the checkpoint.
        let written =
            record.undo.iter().flat_map(|undo| &undo.files).filter(|(_, file)| file.access != WriteAccess::None);
        let may_be_wanted = written.map(|(path, _)| (path, Lock::WHOLE_FILE, false));

        let began = Instant::now();
        for (path, lock, was_held) in held.chain(may_be_wanted) {
            coordinator.advance(0);
            let gets_another_file = self.plan.copied_inputs.contains(path) || self.plan.locked_files.contains(path);
            if gets_another_file || !lock.is_blocked(path) {
                continue;
            }
            let lifetime = LockLifetime::of(path);
            if (lifetime == LockLifetime::ThisHost && !was_held) || outwait(path, lock, lifetime, began, coordinator)? {
                continue;
            }
            if lifetime == LockLifetime::ThisHost {
                self.problems.add(Problem::LockHeld(path.clone()));
            } else if lifetime == LockLifetime::Lease && !was_held {
                // A lock that has outlasted a lease has a living holder.
                coordinator.notify(format!("another process has a lock on {path}, which the job may wait for"));
            } else if self.problems.accepts(Doubt::StaleLock) {
                self.plan.locked_files.insert(path.clone());
                self.plan.descriptions.push(format!("{path}: its server keeps a lock on it; a copy takes its place"));
            } else if was_held {
                self.problems.add(Problem::LockKeptByServer(path.clone()));
            } else {
                coordinator.notify(format!(
                    "another process has a lock on {path}, which the job may wait for. If that is on a host that is \
                     lost, restart with --ckpoint-accept {}",
                    Doubt::StaleLock
                ));
            }
        }
        Ok(())
    }

    /// The old host still has its locks. Only a file of the new host's own that stays can have another's.
    pub fn check_locks_for_move(&mut self) {
        for (path, lock) in &self.record.locks {
            let Some(input) = self.record.inputs.get(path) else { continue };
            let now = contents::open(path).ok().and_then(|file| FileIdentity::of(&file).ok());
            let is_another_file = now.is_some_and(|now| !now.is_same(&input.file.place));
            if self.plan.intact_inputs.contains(path) && is_another_file && lock.is_blocked(path) {
                self.problems.add(Problem::LockHeld(path.clone()));
            }
        }
    }
}

/// Returns whether `lock` has become free in the time, from `began`, that a lost host could keep it.
fn outwait(
    path: &RealPath,
    lock: Lock,
    lifetime: LockLifetime,
    began: Instant,
    coordinator: &dyn Coordinator,
) -> Result<bool> {
    let longest = if lifetime == LockLifetime::Lease { LEASE_WAIT } else { SHORT_WAIT };
    let mut has_told = false;
    while began.elapsed() < longest {
        if began.elapsed() > SHORT_WAIT && !std::mem::replace(&mut has_told, true) {
            coordinator.notify(format!(
                "{path} is locked, perhaps by a host that is lost; waiting up to {} s for its server to drop the lock",
                longest.as_secs()
            ));
        }
        std::thread::sleep(Duration::from_millis(if has_told { 1000 } else { 20 }));
        coordinator.ensure_not_called_off()?;
        coordinator.advance(0);
        if !lock.is_blocked(path) {
            return Ok(true);
        }
    }
    Ok(false)
}
