//! Shows CRIU no pages in the areas that the proxy copies by itself, whichever way it asks for them.

use ckpt_abi::paths::LARGE_AREAS;
use libc::{c_int, c_long, c_ulong, c_void, off_t};
use std::path::Path;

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

/// Gives empty entries when CRIU reads those of a claimed area, as it does on a kernel without `PAGEMAP_SCAN`.
///
/// # Safety
/// The conditions are those of pread(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pread64(fd: c_int, into: *mut c_void, length: usize, offset: off_t) -> isize {
    /// An entry has 8 bytes, and stands for 4,096.
    const MEMORY_PER_BYTE: u64 = 512;
    let start = (offset as u64).wrapping_mul(MEMORY_PER_BYTE);
    if is_claimed(fd, start, start.wrapping_add(length as u64 * MEMORY_PER_BYTE)) {
        // SAFETY: the caller lends this many bytes.
        unsafe { into.write_bytes(0, length) };
        return length as isize;
    }
    // SAFETY: these are the caller's own arguments.
    unsafe { libc::syscall(libc::SYS_pread64, c_long::from(fd), into, length, offset) as isize }
}

/// # Safety
/// The conditions are those of pread(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pread(fd: c_int, into: *mut c_void, length: usize, offset: off_t) -> isize {
    // SAFETY: these are the caller's own arguments.
    unsafe { pread64(fd, into, length, offset) }
}

/// Whether the proxy copies this area of the process whose `/proc/PID/pagemap` is open as `pagemap`.
fn is_claimed(pagemap: c_int, start: u64, end: u64) -> bool {
    // The proxy claims nothing smaller, so most scans need no system call here.
    const SMALLEST_CLAIM: u64 = 1 << 21;
    if end.saturating_sub(start) < SMALLEST_CLAIM {
        return false;
    }
    let Ok(pagemap_path) = std::fs::read_link(format!("/proc/self/fd/{pagemap}")) else { return false };
    let process = pagemap_path.parent().filter(|_| pagemap_path.ends_with("pagemap"));
    let Some(pid) = process.and_then(Path::file_name) else { return false };
    Path::new(&format!("{LARGE_AREAS}/{}-{start:x}-{end:x}", pid.display())).exists()
}
