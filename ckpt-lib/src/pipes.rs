//! Keeping the job's pipes small while CRIU works.
//!
//! CRIU copies each pipe through one of the same size. A user over `fs.pipe-user-pages-soft`, as
//! about 200 Open MPI ranks on a host are, gets only the smallest pipes, and the dump would fail.

use crate::{freeze::Frozen, process};
use nix::fcntl::{FcntlArg, fcntl};
use serde::{Deserialize, Serialize};
use std::fs;
use std::os::unix::fs::FileTypeExt;

/// What the kernel gives a user who is over the quota.
const LEAST_BYTES: i32 = 2 * process::PAGE_BYTES as i32;

/// The pid, descriptor and former size of each pipe that was shrunk.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Shrunk(Vec<(i32, i32, i32)>);

impl Shrunk {
    /// Makes each pipe as small as its contents allow.
    pub fn shrink_all(job: &Frozen) -> Self {
        let mut shrunk = Vec::new();
        for pid in job.pids() {
            for entry in fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten() {
                if fs::metadata(entry.path()).is_ok_and(|file| file.file_type().is_fifo())
                    && let Some(fd) = entry.file_name().to_str().and_then(|name| name.parse().ok())
                    && let Some(size) = shrink(pid, fd)
                {
                    shrunk.push((pid, fd, size));
                }
            }
        }
        Self(shrunk)
    }

    /// As far as the quota allows, which is as far as it would for a new pipe.
    pub fn grow_back(&self) {
        for &(pid, fd, size) in &self.0 {
            let _ = process::borrow_fd(pid, fd).and_then(|pipe| fcntl(pipe, FcntlArg::F_SETPIPE_SZ(size)));
        }
    }
}

fn shrink(pid: i32, fd: i32) -> Option<i32> {
    let pipe = process::borrow_fd(pid, fd).ok()?;
    let size = fcntl(&pipe, FcntlArg::F_GETPIPE_SZ).ok()?;
    let mut smaller =
        std::iter::successors(Some(LEAST_BYTES), |bytes| bytes.checked_mul(2)).take_while(|&bytes| bytes < size);
    smaller.any(|bytes| fcntl(&pipe, FcntlArg::F_SETPIPE_SZ(bytes)).is_ok()).then_some(size)
}
