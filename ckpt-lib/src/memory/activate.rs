//! Takes a cost that the kernel charges once out of the pause.
//!
//! The second time that another process touches a page, the kernel moves it to its active list, under a
//! lock that all copying threads would queue for. That doubles the pause. So after the first touch, which
//! is the first checkpoint or a restart's fill, one thread touches each page again while the job runs.

use super::large::Areas;
use crate::process::{self, PAGE_BYTES};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use std::io::IoSliceMut;

/// The most pieces that one system call takes.
const BATCH: usize = 1024;

/// Only speed depends on it, so failures are ignored: the job may unmap memory, or end.
pub fn in_background(root: i32) {
    let _ = std::thread::Builder::new().name("activate".into()).spawn(move || {
        for run in Areas::find(&process::tree(root)).unwrap_or_default().runs {
            for start in run.range.clone().step_by(BATCH * PAGE_BYTES) {
                let pages = (start..run.range.end).step_by(PAGE_BYTES).take(BATCH);
                let bytes: Vec<_> = pages.map(|page| RemoteIoVec { base: page as usize, len: 1 }).collect();
                let _ = process_vm_readv(Pid::from_raw(run.pid), &mut [IoSliceMut::new(&mut [0; BATCH])], &bytes);
            }
        }
    });
}
