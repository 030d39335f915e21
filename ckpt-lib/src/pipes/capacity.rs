//! Shrinking the pipes of a frozen job, and growing them back.

use crate::freeze::Frozen;
use crate::process::{self, OpenFd};
use nix::fcntl::{FcntlArg, fcntl};
use std::os::{fd::OwnedFd, unix::fs::FileTypeExt};

/// The kernel gives this capacity to a user who is over the quota.
const MIN_CAPACITY: i32 = 2 * process::PAGE_BYTES as i32;

/// The pid, the descriptor and the former capacity of a pipe that was shrunk.
pub type ShrunkPipe = (i32, i32, i32);

/// Makes each pipe as small as its contents allow.
pub fn shrink_all(job: &Frozen) -> Vec<ShrunkPipe> {
    let is_pipe = |open: &&OpenFd| open.metadata().is_ok_and(|file| file.file_type().is_fifo());
    let pipes = job.open_fds().unwrap_or_default().iter().filter(is_pipe);
    pipes.filter_map(|&OpenFd { pid, fd, .. }| Some((pid, fd, shrink(job.borrow_fd(pid, fd).ok()?)?))).collect()
}

/// Gives each pipe its former capacity if the quota allows it, as it would have to for a new pipe.
pub fn grow_back(pipes: &[ShrunkPipe], borrow: impl Fn(i32, i32) -> Option<OwnedFd>) {
    for &(pid, fd, capacity) in pipes {
        if let Some(pipe) = borrow(pid, fd) {
            let _ = fcntl(pipe, FcntlArg::F_SETPIPE_SZ(capacity));
        }
    }
}

/// Returns the pipe's former capacity, if it could be made smaller.
fn shrink(pipe: OwnedFd) -> Option<i32> {
    let former = fcntl(&pipe, FcntlArg::F_GETPIPE_SZ).ok()?;
    let mut capacity = MIN_CAPACITY;
    while capacity < former {
        if fcntl(&pipe, FcntlArg::F_SETPIPE_SZ(capacity)).is_ok() {
            return Some(former);
        }
        capacity = capacity.checked_mul(2)?;
    }
    None
}
