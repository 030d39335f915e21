//! The real path behind a name, found with system calls alone: no allocation, no lock, and no
//! point at which a thread could be cancelled.

use super::Text;
use libc::{c_int, c_long};
use std::{ffi::CStr, io::Write, mem::MaybeUninit};

const PATH_BYTES: usize = libc::PATH_MAX as usize;
const MAX_DANGLING_LINKS: usize = 8;

/// A descriptor of ours, for the length of one call.
pub struct Descriptor(pub c_int);

impl Descriptor {
    /// The kernel checks `path`, so it may be any pointer.
    pub fn open(at: c_int, path: Text, flags: c_int) -> Option<Self> {
        // SAFETY: the call writes no memory.
        let fd = unsafe { libc::syscall(libc::SYS_openat, at, path, flags | libc::O_CLOEXEC) };
        (fd >= 0).then(|| Self(fd as c_int))
    }

    fn kind(&self) -> Option<Found> {
        let mut status = MaybeUninit::<libc::stat>::uninit();
        // SAFETY: the kernel fills `status` in if the call succeeds.
        let mode = unsafe {
            (libc::syscall(libc::SYS_fstat, self.0, status.as_mut_ptr()) == 0).then(|| status.assume_init().st_mode)
        };
        Some(match mode? & libc::S_IFMT {
            libc::S_IFREG => Found::File,
            libc::S_IFDIR => Found::Folder,
            _ => Found::Other,
        })
    }

    fn path(&self, into: &mut [u8]) -> Option<usize> {
        let mut link = [0; 40];
        write!(&mut link[..], "/proc/thread-self/fd/{}", self.0).ok()?;
        read_link(libc::AT_FDCWD, link.as_ptr().cast(), into)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { libc::syscall(libc::SYS_close, self.0) };
    }
}

/// What is at a path now.
#[derive(Clone, Copy, PartialEq)]
pub enum Found {
    Nothing,
    File,
    Folder,
    Other,
}

/// What a call needs write permission for.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    File,
    Folder,
}

/// What a call is about to act on.
pub struct Target<'a> {
    terminated: &'a mut [u8],
    pub found: Found,
}

impl Target<'_> {
    /// Calls `act`, unless the program's own call is bound to fail or the path is not one to roll back.
    #[inline(never)] // Calls that only read should not pay for the buffer with their stack.
    pub fn with(at: c_int, path: Text, follow: bool, act: impl FnOnce(&mut Target)) {
        let mut buffer = [0; PATH_BYTES];
        let Some((length, found)) = resolve(at, path, follow, &mut buffer) else { return };
        let real = &buffer[..length];
        if !real.starts_with(b"/") || [&b"/dev/"[..], b"/proc/", b"/sys/"].iter().any(|top| real.starts_with(top)) {
            return;
        }
        buffer[length] = 0;
        act(&mut Target { terminated: &mut buffer[..=length], found });
    }

    pub fn path(&self) -> &[u8] {
        &self.terminated[..self.terminated.len() - 1]
    }

    pub fn is_permitted(&mut self, needs: Needs) -> bool {
        let folder_end = self.path().iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
        let end = if needs == Needs::Folder { folder_end } else { self.path().len() };
        let covered = std::mem::take(&mut self.terminated[end]);
        // SAFETY: the call writes no memory.
        let permitted = unsafe { libc::syscall(libc::SYS_access, self.terminated.as_ptr(), libc::W_OK) == 0 };
        self.terminated[end] = covered;
        permitted
    }
}

/// Leaves the real path in `buffer`, with room for a NUL, and returns its length.
/// Unlike any other, an `O_PATH` descriptor can be closed without dropping the process's locks on the file.
fn resolve(at: c_int, path: Text, follow: bool, buffer: &mut [u8; PATH_BYTES]) -> Option<(usize, Found)> {
    if let Some(file) = Descriptor::open(at, path, libc::O_PATH | if follow { 0 } else { libc::O_NOFOLLOW }) {
        return Some((file.path(buffer)?, file.kind()?));
    }
    if std::io::Error::last_os_error().raw_os_error() != Some(libc::ENOENT) {
        return None;
    }
    // SAFETY: the kernel has just read a whole string there.
    let name = unsafe { CStr::from_ptr(path) }.to_bytes_with_nul();
    buffer.get_mut(..name.len())?.copy_from_slice(name);
    let mut folder: Option<Descriptor> = None;
    for _ in 0..MAX_DANGLING_LINKS {
        let mut last = [0; 256];
        let length = split_off_last(buffer, &mut last)?;
        let parent =
            Descriptor::open(folder.as_ref().map_or(at, |folder| folder.0), buffer.as_ptr().cast(), libc::O_PATH)?;
        // A file that is made through a dangling link appears where the link points.
        if let Some(target) = read_link(parent.0, last.as_ptr().cast(), buffer) {
            buffer[target] = 0;
            folder = Some(parent);
            continue;
        }
        let start = parent.path(buffer).map(|start| if start == 1 { 0 } else { start })?;
        buffer[start] = b'/';
        buffer[..PATH_BYTES - 1].get_mut(start + 1..start + 1 + length)?.copy_from_slice(&last[..length]);
        return Some((start + 1 + length, Found::Nothing));
    }
    None
}

/// Moves the last part of the C string in `path` to `last`, leaving its folder. Returns its length.
fn split_off_last(path: &mut [u8], last: &mut [u8; 256]) -> Option<usize> {
    let end = path.iter().position(|&byte| byte == 0)?;
    let end = path[..end].iter().rposition(|&byte| byte != b'/')? + 1;
    let start = path[..end].iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
    last[..255].get_mut(..end - start)?.copy_from_slice(&path[start..end]);
    path[start..start + 2].copy_from_slice(b".\0");
    Some(end - start)
}

/// `None` unless there is room left for a NUL.
fn read_link(at: c_int, path: Text, into: &mut [u8]) -> Option<usize> {
    // SAFETY: the kernel writes no more than the length it is given.
    let length: c_long = unsafe { libc::syscall(libc::SYS_readlinkat, at, path, into.as_mut_ptr(), into.len()) };
    usize::try_from(length).ok().filter(|&length| length < into.len())
}
