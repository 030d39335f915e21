//! System V shared memory.
//!
//! CRIU shares the sandbox's IPC namespace, and refuses a process that has a segment attached.
//! So for the length of the dump each attachment is an empty placeholder, and we save the segments.

use super::{
    contents::{PAGE, Stored},
    record::{Attachment, Segment},
    remote::call,
    survey::Survey,
};
use crate::{freeze::Frozen, peers::Peers};
use anyhow::{Context, Result, bail, ensure};
use ckpt_storage::ImageReader;
use nix::errno::Errno;
use std::{fs, fs::File, os::unix::fs::FileExt};

/// A segment that is attached to the proxy, which keeps it alive.
pub(super) struct Held {
    pub segment: Segment,
    address: usize,
    /// How many of its attachments are placeholders now.
    detached: usize,
}

impl Held {
    fn new(segment: Segment) -> Result<Self> {
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let address = unsafe { libc::shmat(segment.id, std::ptr::null(), 0) } as isize;
        Ok(Self { segment, address: Errno::result(address)? as usize, detached: 0 })
    }

    /// The job must be frozen.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the attachment is this long and lasts until drop, and no process runs that could write to it.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.segment.length as usize) }
    }

    pub fn detach(&mut self, job: &Frozen) -> Result<()> {
        let flags = (libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE) as u64;
        for attachment in &self.segment.attachments {
            let arguments = [attachment.address, self.segment.length, libc::PROT_NONE as u64, flags, u64::MAX, 0];
            call(job, attachment.pid, "mmap", libc::SYS_mmap, &arguments)?;
            self.detached += 1;
        }
        Ok(())
    }

    pub fn reattach(self, job: &Frozen) -> Result<()> {
        self.segment.attachments[..self.detached].iter().try_for_each(|attachment| self.segment.attach(attachment, job))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: our own attachment, which nothing borrows any more.
        unsafe { libc::shmdt(self.address as *const _) };
    }
}

/// The rows of one of the kernel's tables of IPC objects.
fn table(kind: &str) -> Vec<Vec<String>> {
    let text = fs::read_to_string(format!("/proc/sysvipc/{kind}")).unwrap_or_default();
    text.lines().skip(1).map(|row| row.split_whitespace().map(str::to_owned).collect()).collect()
}

/// Takes hold of every segment in the sandbox, and refuses the IPC objects that we cannot save.
pub(super) fn hold_all(job: &Frozen, survey: &Survey) -> Result<Vec<Held>> {
    const SHM_DEST: u32 = 0o1000;
    for (kind, name) in [("sem", "semaphore set (semget)"), ("msg", "message queue (msgget)")] {
        ensure!(table(kind).is_empty(), "the job has a System V {name}, which cannot be saved");
    }
    let mut held = Vec::new();
    for row in table("shm") {
        let [key, id, mode, length, ..] = &row[..] else { bail!("cannot understand /proc/sysvipc/shm") };
        let (id, mode, length): (i32, _, u64) = (id.parse()?, u32::from_str_radix(mode, 8)?, length.parse()?);
        let mut attachments = Vec::new();
        for mapping in
            survey.mappings.iter().filter(|mapping| mapping.path_starts_with("/SYSV") && mapping.inode == id as u64)
        {
            ensure!(
                mapping.offset == 0 && mapping.length() == length.next_multiple_of(PAGE as u64),
                "{} has unmapped or protected a part of System V shared memory segment {id}, which cannot be saved",
                job.describe(mapping.pid)
            );
            let (pid, address) = (mapping.pid, mapping.addresses.start);
            attachments.push(Attachment { pid, address, protection: mapping.protection, writable: mapping.writable });
        }
        let segment =
            Segment { id, key: key.parse()?, mode: mode & 0o777, length, removed: mode & SHM_DEST != 0, attachments };
        held.push(Held::new(segment).with_context(|| format!("cannot read System V shared memory segment {id}"))?);
    }
    Ok(held)
}

impl Segment {
    pub(super) fn stream(&self) -> String {
        format!("files/sysv-{}", self.id)
    }

    /// Makes the segment again, under its old id, and fills it.
    pub fn recreate(&self, image: &ImageReader, peers: &dyn Peers) -> Result<()> {
        let stored = Stored::new(image, &self.stream(), self.length, peers)?;
        fs::write("/proc/sys/kernel/shm_next_id", self.id.to_string()).context("cannot choose its id")?;
        let flags = libc::IPC_CREAT | libc::IPC_EXCL | (self.mode & 0o777) as i32;
        // SAFETY: the call takes no pointer.
        let id = Errno::result(unsafe { libc::shmget(self.key, self.length as usize, flags) })?;
        ensure!(id == self.id, "it came back as {id}");
        let held = Held::new(self.clone())?;
        let memory = File::options().write(true).open("/proc/self/mem")?;
        stored.unpack(|offset, bytes| Ok(memory.write_all_at(bytes, held.address as u64 + offset)?))
    }

    /// Puts it in the place of the restored job's placeholders.
    pub fn attach_all(&self, job: &Frozen) -> Result<()> {
        self.attachments.iter().try_for_each(|attachment| self.attach(attachment, job))?;
        if self.removed {
            // SAFETY: this command uses no buffer.
            Errno::result(unsafe { libc::shmctl(self.id, libc::IPC_RMID, std::ptr::null_mut()) })?;
        }
        Ok(())
    }

    fn attach(&self, attachment: &Attachment, job: &Frozen) -> Result<()> {
        let &Attachment { pid, address, protection, writable } = attachment;
        let flags = libc::SHM_REMAP | if writable { 0 } else { libc::SHM_RDONLY };
        call(job, pid, "shmat", libc::SYS_shmat, &[self.id as u64, address, flags as u64])?;
        call(job, pid, "mprotect", libc::SYS_mprotect, &[address, self.length, protection as u64]).map(drop)
    }
}
