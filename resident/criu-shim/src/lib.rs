//! The library that is preloaded into CRIU, and into nothing else.
//!
//! It replaces a few of the C library's functions. That mends ways in which CRIU fails on our jobs (`sigcont`,
//! [`setsid`] and [`setsockopt`]), and hides from it what the proxy saves by itself ([`ioctl`] and `proc_files`).

mod proc_files;
mod sigcont;

use ckpt_abi::paths::{JOB_ROOT_PID, LARGE_AREAS};
use libc::{c_int, c_long, c_ulong, c_void, pid_t, socklen_t};
use std::path::Path;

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

/// The argument of the `PAGEMAP_SCAN` request, which is Linux's `struct pm_scan_arg`.
#[repr(C)]
struct PagemapScanArg {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

/// Reports no pages when CRIU scans an area that the proxy has claimed with a marker in [`LARGE_AREAS`].
///
/// # Safety
/// The conditions are those of ioctl(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    const PAGEMAP_SCAN: u32 = 0xc060_6610;
    const PAGE_IS_PRESENT: u64 = 1 << 3;
    if request as u32 == PAGEMAP_SCAN
// SAFETY: this request's argument is null or a `pm_scan_arg`.
&& let Some(scan) = unsafe { argument.cast::<PagemapScanArg>().as_mut() }
&& scan.category_anyof_mask & PAGE_IS_PRESENT != 0
&& is_claimed(fd, scan.start, scan.end)
    {
        scan.walk_end = scan.end;
        return 0;
    }
    // SAFETY: these are the caller's own arguments.
    unsafe { libc::syscall(libc::SYS_ioctl, c_long::from(fd), request, argument) as c_int }
}

/// Whether the proxy copies this area of the process whose `/proc/PID/pagemap` is open as `pagemap`.
fn is_claimed(pagemap: c_int, start: u64, end: u64) -> bool {
    // The proxy claims nothing smaller, so most scans need no system call here.
    const SMALLEST_CLAIM: u64 = 1 << 21;
    if end.saturating_sub(start) < SMALLEST_CLAIM {
        return false;
    }
    let Ok(pagemap_path) = std::fs::read_link(format!("/proc/self/fd/{pagemap}")) else { return false };
    let Some(pid) = pagemap_path.parent().and_then(Path::file_name) else { return false };
    Path::new(&format!("{LARGE_AREAS}/{}-{start:x}-{end:x}", pid.display())).exists()
}
