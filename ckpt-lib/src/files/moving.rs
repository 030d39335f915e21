//! What a move needs of the job's files beyond what a checkpoint and a restart do.
//!
//! The nodes that stay keep the shared files, and the old host keeps its locks until the move can no longer fail.

use crate::coordinator::{Coordinator, Progress, all_gather};
use crate::criu::images::FileLock;
use crate::freeze::Frozen;
use crate::resource::MoveRole;
use anyhow::{Context, Result, bail, ensure};
use ckpt_format::undo::InodeKey;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

/// The name under which a moving node's image has its [`UndoRun`](super::undo::UndoRun).
pub const UNDO_RUN: &str = "undo-run";

/// The old host's locks are gone as soon as its proxy has ended. Should it die first, a server keeps them this long.
const LONGEST_LOCK_WAIT: Duration = Duration::from_secs(240);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(2);

// These are the kinds of lock in CRIU's images.
const POSIX_LOCK: u32 = 1;
const FLOCK: u32 = 2;
const OFD_LOCK: u32 = 4;
const LEASE: u32 = 8;

/// A file that a node has open, and that has no name.
#[derive(Serialize, Deserialize)]
pub struct UnlinkedFile {
    pub key: InodeKey,
    pub former_path: String,
    pub is_writable: bool,
}

/// The new host would get a copy of an unlinked file. All nodes call this at once, each with its `own`.
pub fn refuse_shared_unlinked(role: MoveRole, own: Vec<UnlinkedFile>, coordinator: &dyn Coordinator) -> Result<()> {
    let (to_share, to_compare) = if role == MoveRole::Leaving { (own, Vec::new()) } else { (Vec::new(), own) };
    for leaving in all_gather(coordinator, &to_share)?.into_iter().flatten() {
        ensure!(
            !to_compare.iter().any(|own| own.key == leaving.key && (own.is_writable || leaving.is_writable)),
            "its ranks share {} with those that would move, and that file has been unlinked. Try again once they have \
             closed it, or use a checkpoint and a restart",
            leaving.former_path
        );
    }
    Ok(())
}

/// Has the restored processes take their locks, once the old host has let go of them.
pub fn take_locks(locks: &[FileLock], job: &Frozen, progress: &dyn Progress) -> Result<()> {
    let began = Instant::now();
    for lock in locks {
        let cannot_take = || format!("{} cannot lock its descriptor {} again", job.describe(lock.pid()), lock.fd());
        while let Err(error) = try_lock(lock, job).with_context(cannot_take)? {
            if !matches!(error, Errno::EAGAIN | Errno::EACCES) || began.elapsed() > LONGEST_LOCK_WAIT {
                return Err(error).with_context(cannot_take);
            }
            progress.advance(0);
            std::thread::sleep(LOCK_POLL_INTERVAL.max(began.elapsed() / 8));
        }
    }
    Ok(())
}

fn try_lock(lock: &FileLock, job: &Frozen) -> Result<nix::Result<u64>> {
    let fd = lock.fd().into();
    job.in_thread(lock.pid(), |caller| {
        let command = match lock.kind() {
            FLOCK => {
                let mode = if lock.lock_type() == libc::F_WRLCK as u32 { libc::LOCK_EX } else { libc::LOCK_SH };
                return caller.call(libc::SYS_flock, &[fd, (mode | libc::LOCK_NB) as u64]);
            }
            LEASE => return caller.call(libc::SYS_fcntl, &[fd, libc::F_SETLEASE as u64, lock.lock_type().into()]),
            POSIX_LOCK => libc::F_SETLK,
            OFD_LOCK => libc::F_OFD_SETLK,
            other => bail!("CRIU has saved a lock of the unknown kind {other}"),
        };
        // This is a `struct flock` whose `l_whence` and `l_pid` are 0.
        let request = [lock.lock_type().into(), lock.start(), lock.length(), 0].map(i64::to_ne_bytes);
        let request = caller.pass(request.as_flattened())?;
        caller.call(libc::SYS_fcntl, &[fd, command as u64, request])
    })
}
