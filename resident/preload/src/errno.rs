//! The calling thread's `errno`.

use libc::c_int;

pub fn errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or_default()
}

/// Sets `errno`, and gives what a failed call returns.
pub fn fail(error: c_int) -> c_int {
    // SAFETY: the C library gives each thread a valid place for it.
    unsafe { *libc::__errno_location() = error };
    -1
}

pub fn keeping_errno<T>(action: impl FnOnce() -> T) -> T {
    let (before, result) = (errno(), action());
    fail(before);
    result
}
