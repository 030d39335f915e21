//! A userfaultfd for asynchronous write protection. The kernel lifts it at the first write, and asks nobody.

use nix::errno::Errno;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

/// The flags for the `userfaultfd` call. With the last, `UFFD_USER_MODE_ONLY`, it needs no privilege.
pub const FLAGS: u64 = (libc::O_CLOEXEC | libc::O_NONBLOCK | 1) as u64;

// These are from `<linux/userfaultfd.h>`.
const API: u64 = 0xaa;
const FEATURE_WP_UNPOPULATED: u64 = 1 << 13;
const FEATURE_WP_ASYNC: u64 = 1 << 15;
const REGISTER_MODE_WP: u64 = 1 << 1;
const WRITEPROTECT_MODE_WP: u64 = 1 << 0;

nix::ioctl_readwrite!(uffdio_register, 0xaa, 0x00, [u64; 4]);
nix::ioctl_readwrite!(uffdio_writeprotect, 0xaa, 0x06, [u64; 3]);
nix::ioctl_readwrite!(uffdio_api, 0xaa, 0x3f, [u64; 3]);

/// It acts on the memory of the process that has made it. Dropping it ends all protection.
#[derive(Debug)]
pub struct Userfaultfd(OwnedFd);

impl Userfaultfd {
    /// Takes a descriptor that has just been made with [`FLAGS`].
    pub fn new(fd: OwnedFd) -> nix::Result<Self> {
        // SAFETY: the array has the layout of `struct uffdio_api`.
        unsafe { uffdio_api(fd.as_raw_fd(), &mut [API, FEATURE_WP_ASYNC | FEATURE_WP_UNPOPULATED, 0]) }?;
        Ok(Self(fd))
    }

    /// Allows pages of `area` to be protected. That ends if the area is moved or mapped anew.
    pub fn register(&self, area: &Range<u64>) -> nix::Result<()> {
        let mut request = [area.start, area.end - area.start, REGISTER_MODE_WP, 0];
        // SAFETY: the array has the layout of `struct uffdio_register`.
        unsafe { uffdio_register(self.0.as_raw_fd(), &raw mut request) }.map(drop)
    }

    pub fn protect(&self, pages: &Range<u64>) -> nix::Result<()> {
        let mut request = [pages.start, pages.end - pages.start, WRITEPROTECT_MODE_WP];
        // SAFETY: the array has the layout of `struct uffdio_writeprotect`.
        unsafe { uffdio_writeprotect(self.0.as_raw_fd(), &raw mut request) }.map(drop)
    }
}

/// Whether this process can make one.
pub fn can_be_made() -> bool {
    // SAFETY: the call takes no pointer.
    let made = Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, FLAGS) });
    // SAFETY: the descriptor is new, and ours alone.
    made.and_then(|fd| Userfaultfd::new(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })).is_ok()
}
