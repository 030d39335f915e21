//! Raw calls on processes and their descriptors.

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::unistd::{ForkResult, Pid, fork};
use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

/// Forks this process, which must have no other thread. The parent gets the child's pid, and the child `None`.
pub fn fork_single_threaded() -> Result<Option<Pid>> {
    ensure!(is_single_threaded()?, "cannot fork once threads have started");
    // SAFETY: there is one thread, so the child inherits no lock that another one holds.
    match unsafe { fork() }.context("cannot fork")? {
        ForkResult::Parent { child } => Ok(Some(child)),
        ForkResult::Child => Ok(None),
    }
}

/// Closes the descriptors, other than the standard three, that this process was started with.
///
/// Call it first thing in `main`. It spares any that is marked close-on-exec, as all are that Rust has opened.
pub fn close_inherited_fds() -> Result<()> {
    ensure!(is_single_threaded()?, "cannot close inherited descriptors once threads have started");
    let entries = fs::read_dir("/proc/self/fd")?.flatten();
    let open: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|&fd| fd > libc::STDERR_FILENO) {
        // SAFETY: the call takes no pointer, and fails on a closed descriptor.
        let inherited = unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0;
        if inherited {
            // SAFETY: nothing in this process owns a descriptor that came through exec.
            unsafe { libc::close(fd) };
        }
    }
    Ok(())
}

fn is_single_threaded() -> Result<bool> {
    Ok(fs::read_dir("/proc/self/task")?.count() == 1)
}

/// Duplicates the descriptor `fd` of the process `pid` into this one, with `pidfd_getfd`.
pub fn borrow_fd(pid: i32, fd: i32) -> nix::Result<OwnedFd> {
    if !super::kernel::PIDFD_GETFD.is_available() {
        return Err(Errno::ENOSYS);
    }
    // SAFETY: both calls below return a new descriptor, which is ours alone.
    let owned = |result| Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) });
    // SAFETY: the call takes no pointer.
    let pidfd = owned(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
    // SAFETY: the call takes no pointer.
    owned(unsafe { libc::syscall(libc::SYS_pidfd_getfd, pidfd.as_raw_fd(), fd, 0) })
}

/// This process's hard limit on a resource that is given by its number. nix takes only those that it has names for.
pub fn hard_limit(resource: u32) -> nix::Result<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` outlives the call.
    Errno::result(unsafe { libc::getrlimit(resource, &mut limit) })?;
    Ok(limit.rlim_max)
}
