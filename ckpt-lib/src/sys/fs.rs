//! Raw calls on files and shared mappings.

use ckpt_abi::{changes, corrections, written};
use nix::{
    NixPath,
    errno::Errno,
    fcntl::OFlag,
    sys::mman::{MapFlags, ProtFlags, mmap},
    sys::stat::Mode,
};
use std::{
    ffi::CStr,
    fs::File,
    io,
    mem::MaybeUninit,
    num::NonZeroUsize,
    os::fd::{AsRawFd, RawFd},
    path::Path,
    ptr,
    sync::atomic::AtomicU32,
    time::Duration,
};

fn statx(at: RawFd, path: &Path, flags: i32, mask: u32) -> nix::Result<libc::statx> {
    let mut attributes = MaybeUninit::<libc::statx>::zeroed();
    // SAFETY: the name is a C string, and the buffer has the type that the kernel fills in.
    let call = |name: &CStr| unsafe {
        libc::syscall(libc::SYS_statx, at, name.as_ptr(), flags, mask, attributes.as_mut_ptr())
    };
    Errno::result(path.with_nix_path(call)?)?;
    // SAFETY: every field is an integer, and the buffer began as zeros.
    Ok(unsafe { attributes.assume_init() })
}

/// Makes a network file system fetch the attributes of `file` from its server, so that the next `fstat` is current.
/// A failure is ignored: it only leaves the cached attributes in place.
pub fn refresh_attributes(file: &File) {
    let flags = libc::AT_EMPTY_PATH | libc::AT_STATX_FORCE_SYNC;
    let _ = statx(file.as_raw_fd(), Path::new(""), flags, libc::STATX_BASIC_STATS);
}

/// Does as [`refresh_attributes`], for what is at `path`.
pub fn refresh_attributes_at(path: &Path) {
    let _ = statx(libc::AT_FDCWD, path, libc::AT_SYMLINK_NOFOLLOW | libc::AT_STATX_FORCE_SYNC, libc::STATX_BASIC_STATS);
}

/// Identifies the mount that `path` itself is on. A hard link cannot cross from one mount to another.
pub fn mount_id(path: &Path) -> anyhow::Result<u64> {
    // `statx` gives it too, but not on Enterprise Linux 8.
    let file = nix::fcntl::open(path, OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC, Mode::empty())?;
    crate::process::FdInfo::read(std::process::id() as i32, file.as_raw_fd())?.number("mnt_id:", 10)
}

/// Returns whether two descriptors, each given as a pid and a number, share one open file description.
pub fn is_same_open_file(one: (i32, i32), other: (i32, i32)) -> nix::Result<bool> {
    const KCMP_FILE: i32 = 0;
    // SAFETY: the call takes no pointer.
    let order =
        unsafe { libc::syscall(libc::SYS_kcmp, one.0, other.0, KCMP_FILE, i64::from(one.1), i64::from(other.1)) };
    Ok(Errno::result(order)? == 0)
}

/// Returns the kernel's name for the protocol of the socket that `link`, in `/proc`, leads to.
pub fn socket_protocol(link: &Path) -> io::Result<String> {
    let mut name = [0_u8; 32];
    // SAFETY: both names are C strings, and the last byte of the buffer is left as a NUL.
    let call = |link: &CStr| unsafe {
        libc::getxattr(link.as_ptr(), c"system.sockprotoname".as_ptr(), name.as_mut_ptr().cast(), name.len() - 1)
    };
    Errno::result(link.with_nix_path(call)?)?;
    Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
}

/// Does as [`map_change_board`], for the summary of the table of corrections.
pub fn map_corrections_summary(file: &File) -> io::Result<&'static corrections::Summary> {
    // SAFETY: a summary holds only atomics, for which any bytes are valid.
    unsafe { map_for_good(file) }
}

/// Gives `file` the size of a board and maps it, shared, for the rest of this process's life.
pub fn map_change_board(file: &File) -> io::Result<&'static changes::Board> {
    // SAFETY: a board holds only atomics, for which any bytes are valid.
    unsafe { map_for_good(file) }
}

/// Does as [`map_change_board`], for the board of a job that release 0.1.0 launched.
pub fn map_board(file: &File) -> io::Result<&'static written::Board> {
    // SAFETY: as above.
    unsafe { map_for_good(file) }
}

/// Any bytes must be a valid `T`, and other processes must be free to change them.
unsafe fn map_for_good<T>(file: &File) -> io::Result<&'static T> {
    let length = NonZeroUsize::new(size_of::<T>()).ok_or(io::ErrorKind::InvalidInput)?;
    file.set_len(length.get() as u64)?;
    let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the kernel chooses the address, so no other mapping is replaced.
    let address = unsafe { mmap(None, length, protection, MapFlags::MAP_SHARED, file, 0) }?;
    // SAFETY: the mapping is never removed, and the caller vouches for the type.
    Ok(unsafe { address.cast().as_ref() })
}

/// Sleeps while `word` holds `expected`, until any process wakes it or `timeout` has passed. It may return early.
pub fn futex_wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    let timeout = timeout.map(nix::sys::time::TimeSpec::from_duration);
    let timeout = timeout.as_ref().map_or(ptr::null::<libc::timespec>(), |timeout| timeout.as_ref());
    // SAFETY: the word outlives the call, and the timeout is null or outlives it too.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, expected, timeout) };
}

/// Wakes every thread, in any process, that sleeps on `word`.
pub fn futex_wake_all(word: &AtomicU32) {
    // SAFETY: the word outlives the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}
