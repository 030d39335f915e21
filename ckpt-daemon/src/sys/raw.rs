//! Safe wrappers for raw calls.

use nix::sys::{
    prctl,
    resource::{Resource, setrlimit},
    signal::{SigHandler, SigSet, Signal, signal},
};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::{os::unix::process::CommandExt, process::Command};

/// What a child process sets between fork and exec.
#[derive(Clone, Copy, Debug, Default)]
pub struct ChildSetUp {
    /// The soft and the hard limit on open files.
    pub open_files: Option<(u64, u64)>,
    /// The child is killed when the thread that spawned it ends.
    pub dies_with_parent: bool,
    pub ignored_signals: &'static [Signal],
    pub blocked_signal: Option<Signal>,
}

impl ChildSetUp {
    pub fn apply_to(self, command: &mut Command) {
        let set_up = move || {
            if let Some((soft, hard)) = self.open_files {
                setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
            }
            if self.dies_with_parent {
                prctl::set_pdeathsig(Signal::SIGKILL)?;
            }
            SigSet::from_iter(self.blocked_signal).thread_block()?;
            Ok(ignore_signals(self.ignored_signals)?)
        };
        // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(set_up) };
    }
}

pub fn ignore_signals(signals: &[Signal]) -> nix::Result<()> {
    for &ignored in signals {
        // SAFETY: ignoring a signal installs no handler.
        unsafe { signal(ignored, SigHandler::SigIgn) }?;
    }
    Ok(())
}

/// Ends the process without running exit handlers, which could wait for a lock that a failed thread holds.
pub fn exit_at_once(status: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status.into()) }
}

/// Makes these descriptors copies of stdin, for a program that this process is about to become.
pub fn copy_stdin_to(fds: &[i32]) -> nix::Result<()> {
    for &fd in fds {
        // SAFETY: whatever owns such a descriptor is not dropped before the exec, or the exit if that fails.
        nix::errno::Errno::result(unsafe { libc::dup2(libc::STDIN_FILENO, fd) })?;
    }
    Ok(())
}

/// Returns a duplicate of a descriptor that this process was started with, and never closes.
pub fn duplicate_inherited(fd: i32) -> std::io::Result<OwnedFd> {
    // SAFETY: nothing closes it. If it was never open, the call fails.
    unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()
}
