//! Moving the job's pages to the kernel's active list while the job runs, so that no pause has to.
//!
//! The second time that another process touches a page, the kernel moves it to its active list, under a
//! lock that all copying threads would queue for. That doubles the pause. So after the first touch, which
//! is the first checkpoint or a restart's fill, one thread touches each page again while the job runs.

use super::pages::PageRun;
use super::{families, large};
use crate::process::{self, PAGE_BYTES};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use std::io::IoSliceMut;

/// One system call takes at most this many separate addresses.
const PAGES_PER_CALL: usize = 1024;

/// Starts a thread that touches the large areas of `root` and its descendants.
/// Only speed depends on it, so failures are ignored: the job may unmap memory, or end.
pub fn in_background(root: i32) {
    let _ = std::thread::Builder::new().name("activate".into()).spawn(move || {
        // A touch would give each member of a family its own copy of the page.
        for pid in families::others(&process::tree(root)) {
            for range in large::list(pid).into_iter().flatten().flat_map(|area| area.pages.used) {
                touch(&PageRun { pid, range, bulk: true });
            }
        }
    });
}

/// Reads one byte of each page.
fn touch(run: &PageRun) {
    for start in run.range.clone().step_by(PAGES_PER_CALL * PAGE_BYTES) {
        let pages = (start..run.range.end).step_by(PAGE_BYTES).take(PAGES_PER_CALL);
        let first_bytes: Vec<_> = pages.map(|page| RemoteIoVec { base: page as usize, len: 1 }).collect();
        let mut sink = [0; PAGES_PER_CALL];
        let _ = process_vm_readv(Pid::from_raw(run.pid), &mut [IoSliceMut::new(&mut sink)], &first_bytes);
    }
}
