//! Working inside a parked process: handing it descriptors, and reading and writing its memory.

use super::contents::PAGE;
use crate::freeze::Frozen;
use anyhow::{Context, Result};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use std::{
    fs::File,
    io::{self, IoSlice},
    mem::offset_of,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::FileExt,
    },
};

/// Runs a system call in a parked process, with its failure as an error.
pub fn call(job: &Frozen, pid: i32, name: &str, number: i64, arguments: &[u64]) -> Result<u64> {
    let result = job.syscall(pid, number, arguments)?;
    u64::try_from(result)
        .map_err(|_| io::Error::from_raw_os_error(-result as i32))
        .with_context(|| format!("{name} failed in {}", job.describe(pid)))
}

/// Whatever this has made in the process, and has not been told to leave, goes when it is dropped.
pub struct Remote<'a> {
    job: &'a Frozen,
    pid: i32,
    pub memory: File,
    scratch: u64,
    /// Our end of a socket pair, and the number of the process's.
    channel: Option<(OwnedFd, u64)>,
    descriptors: Vec<u64>,
    mappings: Vec<(u64, u64)>,
}

impl<'a> Remote<'a> {
    pub fn enter(job: &'a Frozen, pid: i32) -> Result<Self> {
        let memory = File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?;
        let mut remote =
            Self { job, pid, memory, scratch: 0, channel: None, descriptors: Vec::new(), mappings: Vec::new() };
        let private = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        remote.scratch = remote.map(PAGE as u64, libc::PROT_READ | libc::PROT_WRITE, private, u64::MAX, 0)?;
        let kind = (libc::SOCK_DGRAM | libc::SOCK_NONBLOCK) as u64;
        remote.call("socketpair", libc::SYS_socketpair, &[libc::AF_UNIX as u64, kind, 0, remote.scratch])?;
        let ends = [remote.read_descriptor(0)?, remote.read_descriptor(size_of::<i32>())?];
        remote.descriptors.extend(ends);
        remote.channel = Some((job.borrow_fd(pid, ends[0] as i32)?, ends[1]));
        Ok(remote)
    }

    fn call(&self, name: &str, number: i64, arguments: &[u64]) -> Result<u64> {
        call(self.job, self.pid, name, number, arguments)
    }

    fn read_descriptor(&self, offset: usize) -> Result<u64> {
        let mut bytes = [0; size_of::<i32>()];
        self.memory.read_exact_at(&mut bytes, self.scratch + offset as u64)?;
        u64::try_from(i32::from_ne_bytes(bytes))
            .with_context(|| format!("{} has too many open files", self.job.describe(self.pid)))
    }

    /// Gives the process a duplicate of `file`, and returns its number there.
    pub fn give(&mut self, file: &File) -> Result<u64> {
        const CONTROL: usize = size_of::<libc::msghdr>();
        const DESCRIPTOR: usize = CONTROL + size_of::<libc::cmsghdr>();
        let mut message = [0; DESCRIPTOR + 8];
        let mut set = |offset: usize, value: u64| message[offset..offset + 8].copy_from_slice(&value.to_ne_bytes());
        set(offset_of!(libc::msghdr, msg_control), self.scratch + CONTROL as u64);
        set(offset_of!(libc::msghdr, msg_controllen), (DESCRIPTOR + 8 - CONTROL) as u64);
        set(DESCRIPTOR, u64::MAX);
        self.memory.write_all_at(&message, self.scratch)?;

        let (ours, theirs) = self.channel.as_ref().context("no channel to the process")?;
        let rights = [ControlMessage::ScmRights(&[file.as_raw_fd()])];
        sendmsg::<()>(ours.as_raw_fd(), &[IoSlice::new(&[])], &rights, MsgFlags::empty(), None)?;
        self.call("recvmsg", libc::SYS_recvmsg, &[*theirs, self.scratch, 0])?;
        let fd = self.read_descriptor(DESCRIPTOR)?;
        self.descriptors.push(fd);
        Ok(fd)
    }

    /// Closes all that [`Self::give`] has given.
    pub fn close_given(&mut self) -> Result<()> {
        const CHANNEL_ENDS: usize = 2;
        self.descriptors
            .split_off(CHANNEL_ENDS)
            .into_iter()
            .try_for_each(|fd| self.call("close", libc::SYS_close, &[fd]).map(drop))
    }

    /// Makes `fd` a duplicate of `given`.
    pub fn replace_descriptor(&self, given: u64, fd: i32, flags: i32) -> Result<()> {
        self.call("dup3", libc::SYS_dup3, &[given, fd as u64, (flags & libc::O_CLOEXEC) as u64]).map(drop)
    }

    /// Maps at an address of the kernel's choice.
    pub fn map(&mut self, length: u64, protection: i32, flags: i32, fd: u64, offset: u64) -> Result<u64> {
        let address = self.call("mmap", libc::SYS_mmap, &[0, length, protection as u64, flags as u64, fd, offset])?;
        self.mappings.push((address, length));
        Ok(address)
    }

    /// Puts a mapping that [`Self::map`] made in the place of the one at `to`, in one step.
    pub fn replace_mapping(&mut self, from: u64, length: u64, to: u64) -> Result<()> {
        let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as u64;
        self.call("mremap", libc::SYS_mremap, &[from, length, length, flags, to])?;
        self.mappings.retain(|&(address, _)| address != from);
        Ok(())
    }

    /// For each page from `address` on, whether it is in memory. At most [`PAGE`] pages.
    pub fn resident(&self, address: u64, pages: usize) -> Result<Vec<bool>> {
        self.call("mincore", libc::SYS_mincore, &[address, (pages * PAGE) as u64, self.scratch])?;
        let mut bytes = vec![0; pages];
        self.memory.read_exact_at(&mut bytes, self.scratch)?;
        Ok(bytes.iter().map(|byte| byte & 1 != 0).collect())
    }
}

impl Drop for Remote<'_> {
    fn drop(&mut self) {
        // These fail only if the process is gone.
        for &fd in &self.descriptors {
            let _ = self.call("close", libc::SYS_close, &[fd]);
        }
        for &(address, length) in &self.mappings {
            let _ = self.call("munmap", libc::SYS_munmap, &[address, length]);
        }
    }
}
