//! Looking into the job's processes.

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use procfs::process::{Process, Stat};
use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

pub const PAGE_BYTES: usize = 4096;

/// Ascending. Empty if the process is gone.
pub fn threads(pid: i32) -> Vec<i32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut tids: Vec<i32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    // The main thread first, even after pids have wrapped round.
    tids.sort_by_key(|&tid| (tid != pid, tid));
    tids
}

/// Exact only while the process and its children stand still.
pub fn children(pid: i32) -> Vec<i32> {
    let lists =
        threads(pid).into_iter().filter_map(|tid| fs::read_to_string(format!("/proc/{pid}/task/{tid}/children")).ok());
    lists.flat_map(|list| list.split_whitespace().filter_map(|pid| pid.parse().ok()).collect::<Vec<_>>()).collect()
}

pub fn parent(pid: i32) -> Option<i32> {
    stat(pid).map(|stat| stat.ppid).filter(|&parent| parent > 0)
}

pub fn name(pid: i32) -> String {
    stat(pid).map_or_else(|| "gone".to_owned(), |stat| stat.comm)
}

/// True of a thread that is a zombie, or gone.
pub fn has_ended(tid: i32) -> bool {
    stat(tid).is_none_or(|stat| matches!(stat.state, 'Z' | 'X'))
}

/// True of a zombie that a signal has ended.
pub fn was_killed(pid: i32) -> bool {
    stat(pid).is_some_and(|stat| stat.state == 'Z' && stat.exit_code.is_some_and(|status| libc::WIFSIGNALED(status)))
}

/// The clock ticks that `root` and its descendants have used.
pub fn cpu_ticks(root: i32) -> u64 {
    tree(root).into_iter().filter_map(stat).map(|stat| stat.utime + stat.stime).sum()
}

/// The private memory of `root` and its descendants.
pub fn anonymous_bytes(root: i32) -> u64 {
    let sizes = tree(root).into_iter().filter_map(|pid| Process::new(pid).and_then(|process| process.statm()).ok());
    sizes.map(|pages| pages.resident.saturating_sub(pages.shared) * PAGE_BYTES as u64).sum()
}

/// `root` and its descendants.
pub fn tree(root: i32) -> Vec<i32> {
    std::iter::once(root).chain(children(root).into_iter().flat_map(tree)).collect()
}

fn stat(pid: i32) -> Option<Stat> {
    Process::new(pid).and_then(|process| process.stat()).ok()
}

/// A duplicate of a descriptor of `pid`'s.
pub fn borrow_fd(pid: i32, fd: i32) -> nix::Result<OwnedFd> {
    // SAFETY: both calls return a new descriptor, which is ours alone.
    let owned = |result| Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as i32) });
    // SAFETY: a plain system call on numbers.
    let process = owned(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
    // SAFETY: as above.
    owned(unsafe { libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), fd, 0) })
}

/// A line of `/proc/PID/maps`. The procfs crate's parser fails on a name that is not UTF-8.
#[derive(Clone, Debug, PartialEq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub readable: bool,
    pub writable: bool,
    pub executable: bool,
    pub shared: bool,
    pub offset: u64,
    pub device: u64,
    pub inode: u64,
    pub name: Vec<u8>,
}

impl Mapping {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut text = || std::str::from_utf8(fields.next()?).ok();
        let (range, permissions, offset, device, inode) = (text()?, text()?, text()?, text()?, text()?);
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let (start, end) = range.split_once('-')?;
        let (major, minor) = device.split_once(':')?;
        Some(Self {
            range: hex(start)?..hex(end)?,
            readable: permissions.contains('r'),
            writable: permissions.contains('w'),
            executable: permissions.contains('x'),
            shared: permissions.contains('s'),
            offset: hex(offset)?,
            device: nix::sys::stat::makedev(hex(major)?, hex(minor)?),
            inode: inode.parse().ok()?,
            name: fields.next().unwrap_or_default().trim_ascii_start().to_vec(),
        })
    }
}

/// By address.
pub fn mappings(pid: i32) -> Result<Vec<Mapping>> {
    let path = format!("/proc/{pid}/maps");
    let text = fs::read(&path).with_context(|| format!("cannot read {path}"))?;
    let lines = text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
    lines.map(|line| Mapping::parse(line).with_context(|| format!("cannot understand {path}"))).collect()
}

/// Another process's memory.
#[derive(Debug)]
pub struct Memory {
    pid: Pid,
    file: File,
}

impl Memory {
    pub fn open(pid: i32) -> Result<Self> {
        let path = format!("/proc/{pid}/mem");
        Ok(Self { pid: Pid::from_raw(pid), file: File::open(&path).with_context(|| format!("cannot open {path}"))? })
    }

    /// Reads protected pages too.
    pub fn read(&self, address: u64, into: &mut [u8]) -> io::Result<()> {
        let remote = [RemoteIoVec { base: address as usize, len: into.len() }];
        let copied = process_vm_readv(self.pid, &mut [IoSliceMut::new(into)], &remote).unwrap_or(0);
        // The file is slower, but takes no notice of PROT_NONE.
        self.file.read_exact_at(&mut into[copied..], address + copied as u64)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        if process_vm_writev(self.pid, &[IoSlice::new(bytes)], &remote)? < bytes.len() {
            return Err(Errno::EFAULT.into());
        }
        Ok(())
    }
}

#[test]
fn a_mapping_keeps_any_name() {
    let mapping = Mapping::parse(b"1000-3000 rw-s 00002000 00:01 77      /a b/\xff (deleted)").unwrap();
    assert_eq!((mapping.range, mapping.offset, mapping.inode), (0x1000..0x3000, 0x2000, 77));
    assert!(mapping.shared && mapping.writable && !mapping.executable);
    assert_eq!(mapping.name, b"/a b/\xff (deleted)");
    assert_eq!(Mapping::parse(b"1000-3000 ---p 00000000 00:00 0 ").unwrap().name, b"");
}
