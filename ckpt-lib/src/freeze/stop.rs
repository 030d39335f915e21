//! Bringing a whole process tree to a ptrace stop while it forks, execs and exits.

use super::tracee::{Patience, Tracee};
use crate::process;
use nix::errno::Errno;
use std::collections::{BTreeSet, VecDeque};

/// A process and its stopped threads.
pub type Stopped = (i32, Vec<Tracee>);

/// Why a tree could not be stopped.
#[derive(Debug)]
pub struct Stuck {
    pub pid: i32,
    pub cause: String,
}

/// The threads that we trace.
#[derive(Debug, Default)]
pub struct Hold {
    pub stopped: BTreeSet<Tracee>,
    stopping: BTreeSet<Tracee>,
}

impl Hold {
    /// Stops every living process from `root` down, and returns them parents first.
    ///
    /// Children are left running until their parent has stopped, as one in `vfork` waits for them.
    pub fn stop_tree(&mut self, root: i32, patience: &mut Patience) -> Result<Vec<Stopped>, Stuck> {
        let mut last_walk = Vec::new();
        loop {
            let (mut tree, mut awaited) = (Vec::new(), None);
            let mut queue = VecDeque::from([root]);
            while let Some(pid) = queue.pop_front() {
                match self.advance(pid, patience)? {
                    Progress::Gone => {}
                    Progress::Awaiting(tid) => awaited = Some((pid, tid)),
                    Progress::Stopped(threads) => {
                        queue.extend(process::children(pid));
                        tree.push((pid, threads));
                    }
                }
            }
            match awaited {
                // A process that ends hands its children to one that this walk may have passed.
                None if tree == last_walk => return Ok(tree),
                None => last_walk = tree,
                Some((pid, tid)) => patience.wait().map_err(|_| Stuck { pid, cause: stall_cause(tid) })?,
            }
        }
    }

    fn advance(&mut self, pid: i32, patience: &mut Patience) -> Result<Progress, Stuck> {
        let tids = process::threads(pid);
        let (mut threads, mut awaited) = (Vec::new(), None);
        for &tid in &tids {
            match self.advance_thread(Tracee(tid), patience) {
                Ok(true) => threads.push(Tracee(tid)),
                Err(Errno::EPERM) if !process::has_ended(tid) => {
                    let cause = "it cannot be traced. Detach any debugger from it; \
                        kernel.yama.ptrace_scope must be below 3, and no security module may forbid ptrace";
                    return Err(Stuck { pid, cause: cause.to_owned() });
                }
                Ok(false) | Err(_) if tid == pid && process::has_ended(pid) => {}
                Ok(false) | Err(_) => awaited = Some(tid),
            }
        }
        Ok(match awaited {
            Some(tid) => Progress::Awaiting(tid),
            None if threads.is_empty() => Progress::Gone,
            // One that stopped just now may have started another since the list was read.
            None if process::threads(pid) != tids => Progress::Awaiting(pid),
            None if threads.len() < tids.len() && threads.iter().all(|thread| thread.registers().is_ok()) => {
                let cause = "its main thread has exited while others run on, which CRIU cannot save";
                return Err(Stuck { pid, cause: cause.to_owned() });
            }
            None if threads.len() < tids.len() => Progress::Awaiting(pid),
            None => Progress::Stopped(threads),
        })
    }

    fn advance_thread(&mut self, thread: Tracee, patience: &mut Patience) -> nix::Result<bool> {
        if self.stopped.contains(&thread) {
            // Another thread's exit or exec takes it out of its stop.
            if thread.registers().is_ok() {
                return Ok(true);
            }
            self.stopped.remove(&thread);
        } else if !self.stopping.contains(&thread) {
            Tracee::seize(thread.0)?;
            patience.expect_soon();
        }
        self.stopping.remove(&thread);
        let stopped = thread.has_stopped()?;
        if stopped { &mut self.stopped } else { &mut self.stopping }.insert(thread);
        Ok(stopped)
    }
}

enum Progress {
    /// Or a zombie, which CRIU saves as it is.
    Gone,
    Awaiting(i32),
    Stopped(Vec<Tracee>),
}

fn stall_cause(tid: i32) -> String {
    let place = std::fs::read_to_string(format!("/proc/{tid}/wchan")).unwrap_or_default();
    format!("its thread {tid} does not stop (it is in the kernel, at {place:?}); a file system may be hanging")
}
