//! The process's descriptors of RDMA devices, which the proxy keeps from CRIU.

use ckpt_abi::fabric::{OWN_DEVICE_FLAG, is_device};
use std::fs::{self, File};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::{ffi::OsStrExt, fs::MetadataExt};
use std::path::{Path, PathBuf};

/// Runs `open`, and marks the devices that it leaves open as the provider's. Any other device makes a round fail.
pub fn marking<T>(open: impl FnOnce() -> T) -> T {
    let is_open_device = |link: &Path| fs::read_link(link).is_ok_and(|target| is_device(target.as_os_str().as_bytes()));
    let before = descriptors(is_open_device);
    let opened = open();
    for fd in descriptors(is_open_device).into_iter().filter(|fd| !before.contains(fd)) {
        // SAFETY: the calls take no pointer.
        unsafe { libc::fcntl(fd, libc::F_SETFL, libc::fcntl(fd, libc::F_GETFL) | OWN_DEVICE_FLAG) };
    }
    opened
}

/// Puts `/dev/null` in the place of each dead device that the old provider has not closed.
/// They are not closed here, as an instance that stays loaded may yet close them.
pub fn retire(dead_device: (u64, u64)) {
    let Ok(null) = File::open("/dev/null") else { return };
    for fd in descriptors(|link| fs::metadata(link).is_ok_and(|file| (file.dev(), file.ino()) == dead_device)) {
        // SAFETY: the call takes no pointer.
        unsafe { libc::dup3(null.as_raw_fd(), fd, libc::O_CLOEXEC) };
    }
}

/// Lets the process pin as much memory as it may ask to.
pub fn raise_lock_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls take a pointer to one such structure.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) == 0 {
            libc::setrlimit(libc::RLIMIT_MEMLOCK, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
        }
    }
}

/// The descriptors whose links in `/proc` are chosen.
fn descriptors(is_chosen: impl Fn(&Path) -> bool) -> Vec<RawFd> {
    let links: Vec<PathBuf> =
        fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    links.iter().filter(|link| is_chosen(link)).filter_map(|link| link.file_name()?.to_str()?.parse().ok()).collect()
}
