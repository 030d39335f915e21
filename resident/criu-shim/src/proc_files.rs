//! Edits the `/proc` files that CRIU reads, where it would fail on them without privilege. It opens them with `openat`.
//!
//! inotify's watches are left out of `fdinfo`, and mappings of huge pages and RDMA devices out of `smaps`. There a file on overlayfs also
//! gets the device that `stat` gives: before Linux 6.8 the two differ, and CRIU takes it for another file.

use ckpt_abi::fabric;
use ckpt_abi::paths::{HIDDEN_DEVICES, HIDE_RDMA_DEVICES, HIDE_WATCHES};
use libc::{c_char, c_int, c_uint};
use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::LazyLock;

static HAS_OVERLAYS: LazyLock<bool> = LazyLock::new(|| {
    fs::read("/proc/self/mounts").is_ok_and(|mounts| lines(&mounts).any(|line| field(line, 2) == Some(b"overlay")))
});

/// # Safety
/// The conditions are those of openat(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn openat64(at: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: these are the caller's own arguments.
    let fd = unsafe { libc::syscall(libc::SYS_openat, at, path, flags, mode) } as c_int;
    if fd < 0 {
        return fd;
    }
    // SAFETY: the kernel has accepted the path, so it is a C string.
    let name = unsafe { CStr::from_ptr(path) }.to_bytes();
    // SAFETY: the descriptor is new, and nothing else owns it.
    let file = unsafe { File::from_raw_fd(fd) };
    let shown = if name.starts_with(b"fdinfo/") && fs::metadata(HIDE_WATCHES).is_ok() {
        edited_copy(file, without_watches)
    } else if name == b"smaps"
        && (*HAS_OVERLAYS || [HIDDEN_DEVICES, HIDE_RDMA_DEVICES].iter().any(|path| fs::metadata(path).is_ok()))
    {
        let hidden_devices = fs::read(HIDDEN_DEVICES).unwrap_or_default();
        edited_copy(file, |text| with_devices_of_stat(&without_mappings_of(&hidden_devices, text)))
    } else {
        Ok(file)
    };
    shown.map_or(-1, IntoRawFd::into_raw_fd)
}

/// # Safety
/// The conditions are those of openat(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn openat(at: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: these are the caller's own arguments.
    unsafe { openat64(at, path, flags, mode) }
}

fn edited_copy(mut original: File, edit: impl FnOnce(&[u8]) -> Vec<u8>) -> io::Result<File> {
    let mut text = Vec::new();
    original.read_to_end(&mut text)?;
    // SAFETY: the name is a C string.
    let fd = unsafe { libc::memfd_create(c"edited".as_ptr(), 0) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let copy = unsafe { File::from_raw_fd(fd) };
    copy.write_all_at(&edit(&text), 0)?;
    Ok(copy)
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
}

fn field(line: &[u8], index: usize) -> Option<&[u8]> {
    line.split(|&byte| byte == b' ').nth(index)
}

fn without_watches(fdinfo: &[u8]) -> Vec<u8> {
    lines(fdinfo).filter(|line| !line.starts_with(b"inotify wd:")).flatten().copied().collect()
}

/// `devices` has one on each line. RDMA devices are always left out, as a round has refused any but the stand-in's.
fn without_mappings_of(devices: &[u8], smaps: &[u8]) -> Vec<u8> {
    let mut shown = Vec::new();
    let mut is_hidden = false;
    for line in lines(smaps) {
        let is_heading = field(line, 0).is_some_and(|first| !first.ends_with(b":"));
        if is_heading {
            let device = field(line, 3);
            let name = line.splitn(6, |&byte| byte == b' ').nth(5).unwrap_or_default().trim_ascii_start();
            is_hidden = lines(devices).any(|hidden| Some(hidden.trim_ascii()) == device) || fabric::is_device(name);
        }
        if !is_hidden {
            shown.extend(line);
        }
    }
    shown
}

fn with_devices_of_stat(smaps: &[u8]) -> Vec<u8> {
    let corrected = |line: &[u8]| {
        let mut fields: Vec<&[u8]> = line.splitn(6, |&byte| byte == b' ').collect();
        let [_, _, _, _, inode, rest] = fields[..] else { return None };
        let path = rest.trim_ascii_start().strip_suffix(b"\n").filter(|path| path.starts_with(b"/"))?;
        let file =
            fs::metadata(OsStr::from_bytes(path)).ok().filter(|file| file.ino().to_string().as_bytes() == inode)?;
        let device = format!("{:02x}:{:02x}", libc::major(file.dev()), libc::minor(file.dev()));
        fields[3] = device.as_bytes();
        Some(fields.join(&b' '))
    };
    lines(smaps).flat_map(|line| corrected(line).unwrap_or_else(|| line.to_vec())).collect()
}

#[test]
fn a_hidden_mapping_goes_with_all_its_lines() {
    let plain = "1000-2000 rw-p 00000000 00:00 0\nSize: 4 kB\nVmFlags: rd wr\n";
    let huge = "200000-400000 rw-p 00000000 00:11 7    /anon_hugepage (deleted)\nSize: 2048 kB\nVmFlags: ht\n";
    let rdma = "400000-401000 rw-s 00003000 00:05 321    /dev/infiniband/uverbs0\nSize: 4 kB\n";
    let shown = without_mappings_of(b"00:10\n00:11\n", [plain, huge, rdma, plain].concat().as_bytes());
    assert_eq!(shown, plain.repeat(2).as_bytes());
}
