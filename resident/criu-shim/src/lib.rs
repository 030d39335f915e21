//! The library that is preloaded into CRIU, and into nothing else.
//!
//! It replaces a few of the C library's functions. That mends ways in which CRIU fails on our jobs (`sigcont`,
//! [`setsid`] and [`setsockopt`]), and hides from it what the proxy saves by itself (`large_areas` and `proc_files`).

mod large_areas;
mod proc_files;
mod sigcont;

use ckpt_abi::paths::JOB_ROOT_PID;
use libc::{c_int, c_void, pid_t, socklen_t};

/// Makes the job root a subreaper early in a restore. The task that becomes it calls this before it forks the others.
///
/// CRIU restores an orphan under a helper that then exits, and expects the root of the tree to
/// inherit it, as pid 1 would. The job root does so only as a subreaper, which CRIU restores last.
#[unsafe(no_mangle)]
pub extern "C" fn setsid() -> pid_t {
    // SAFETY: these system calls take no pointers.
    unsafe {
        if libc::getpid() == JOB_ROOT_PID {
            libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1usize);
        }
        libc::syscall(libc::SYS_setsid) as pid_t
    }
}

/// Lets a socket from a newer kernel be restored on one without `SO_BUF_LOCK` (Linux 5.15). Its buffers then keep their
/// saved sizes, as those of any socket that CRIU restores there do.
///
/// # Safety
/// The conditions are those of setsockopt(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn setsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: socklen_t,
) -> c_int {
    const SO_BUF_LOCK: c_int = 72;
    // SAFETY: these are the caller's own arguments.
    let result = unsafe { libc::syscall(libc::SYS_setsockopt, fd, level, name, value, length) } as c_int;
    let is_unknown = result < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::ENOPROTOOPT);
    if is_unknown && (level, name) == (libc::SOL_SOCKET, SO_BUF_LOCK) { 0 } else { result }
}
