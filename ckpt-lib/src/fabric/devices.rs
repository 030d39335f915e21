//! Keeps the providers' devices from CRIU, while they stay open for the job that goes on.
//!
//! In a restored process they are as after a hot unplug, which rdma-core is made to survive: every call on them
//! fails with `EIO`, and their mappings are zeros.

use crate::criu::images::edit_address_space;
use crate::freeze::{Frozen, Injector};
use crate::process::{self, Mapping, OpenFd};
use anyhow::Result;
use ckpt_abi::fabric::{OWN_DEVICE_FLAG, is_device};
use ckpt_abi::paths::HIDE_RDMA_DEVICES;
use ckpt_format::tcp::Descriptor;
use std::fs::{self, File};
use std::os::unix::{ffi::OsStrExt, fs::MetadataExt};
use std::path::Path;

/// Says whether all RDMA devices that a process has open are a provider's.
pub struct OwnDevices(bool);

impl OwnDevices {
    /// A provider opens each device once, and may open further channels to it at any time.
    pub fn among<'a>(open_fds: impl IntoIterator<Item = &'a OpenFd>) -> Self {
        let is_marked = |open: &OpenFd| flags(open).is_ok_and(|flags| flags & OWN_DEVICE_FLAG != 0);
        let devices = Vec::from_iter(open_fds.into_iter().filter(|open| names_device(open)));
        let is_foreign = |open: &&OpenFd| open.target_starts_with("/dev/infiniband/uverbs") && !is_marked(open);
        Self(devices.iter().any(|open| is_marked(open)) && !devices.iter().any(is_foreign))
    }

    /// Whether the descriptor or mapping with this name is hidden in a round.
    pub fn cover(&self, name: &[u8]) -> bool {
        self.0 && is_device(name)
    }
}

/// A descriptor's number, flags and file.
type HiddenDescriptor = (i32, i32, File);

/// What a round has taken from the job's processes.
#[derive(Default)]
pub struct HiddenDevices {
    /// These are by process.
    descriptors: Vec<(i32, Vec<HiddenDescriptor>)>,
    mappings: Vec<(i32, Mapping)>,
}

impl HiddenDevices {
    /// Puts `/dev/null` in the place of the descriptors, and has the shim leave the mappings out.
    pub fn hide(&mut self, job: &Frozen) -> Result<()> {
        for pid in job.pids() {
            let open_fds = Vec::from_iter(job.open_fds()?.iter().filter(|open| open.pid == pid));
            let hidden = with_watching_epolls(&open_fds)?;
            if hidden.is_empty() {
                continue;
            }
            let borrow = |open: &&OpenFd| Ok((open.fd, flags(open)?, job.borrow(open)?.into()));
            self.descriptors.push((pid, hidden.iter().map(borrow).collect::<Result<_>>()?));
            let mut injector = Injector::new(job, pid)?;
            let null = injector.send_fd(&File::open("/dev/null")?)?;
            for open in hidden {
                injector.replace_fd(null, open.fd, libc::O_CLOEXEC)?;
            }
            let mappings = process::mappings(pid)?.into_iter().filter(|mapping| is_device(&mapping.name));
            self.mappings.extend(mappings.map(|mapping| (pid, mapping)));
        }
        if !self.mappings.is_empty() {
            fs::write(HIDE_RDMA_DEVICES, "")?;
        }
        Ok(())
    }

    pub fn descriptors(&self) -> Vec<Descriptor> {
        self.descriptors
            .iter()
            .flat_map(|&(pid, ref all)| all.iter().map(move |&(fd, ..)| Descriptor { pid, fd }))
            .collect()
    }

    /// Gives CRIU's images memory in the place of the mappings.
    pub fn edit_images(&self, images: &Path) -> Result<()> {
        for same_process in self.mappings.chunk_by(|(one, _), (other, _)| one == other) {
            edit_address_space(images, same_process[0].0, |space| {
                same_process
                    .iter()
                    .for_each(|(_, mapping)| space.add_placeholder(&mapping.range, mapping.protection()));
            })?;
        }
        Ok(())
    }

    pub fn give_back(self, job: &Frozen) -> Result<()> {
        for (pid, descriptors) in self.descriptors.iter().filter(|(pid, _)| !process::has_ended(*pid)) {
            let mut injector = Injector::new(job, *pid)?;
            for (fd, flags, file) in descriptors {
                let sent = injector.send_fd(file)?;
                injector.replace_fd(sent, *fd, *flags)?;
            }
        }
        Ok(())
    }
}

/// Puts a terminal that has been hung up, and so fails with `EIO`, in the place of a restored job's `devices`.
/// Returns its device and inode.
pub fn install_dead_device(devices: &[Descriptor], job: &Frozen) -> Result<Option<(u64, u64)>> {
    if devices.is_empty() {
        return Ok(None);
    }
    let dead = File::from(nix::pty::openpty(None, None)?.slave);
    for same_process in devices.chunk_by(|one, other| one.pid == other.pid) {
        let mut injector = Injector::new(job, same_process[0].pid)?;
        let sent = injector.send_fd(&dead)?;
        same_process.iter().try_for_each(|device| injector.replace_fd(sent, device.fd, libc::O_CLOEXEC))?;
    }
    let file = dead.metadata()?;
    Ok(Some((file.dev(), file.ino())))
}

/// Lists a process's devices, and the epoll sets that lead to them. CRIU refuses a set whose member is missing.
fn with_watching_epolls<'a>(open_fds: &[&'a OpenFd]) -> Result<Vec<&'a OpenFd>> {
    let (mut hidden, mut others): (Vec<_>, Vec<_>) = open_fds.iter().partition(|open| names_device(open));
    others.retain(|open: &&OpenFd| open.anonymous_kind() == Some("eventpoll") && !hidden.is_empty());
    let mut sets = Vec::new();
    for open in others {
        let info = open.info()?;
        let members =
            Vec::from_iter(info.values("tfd:").filter_map(|line| line.split(' ').next()?.parse::<i32>().ok()));
        sets.push((open, members));
    }
    while let Some(index) =
        sets.iter().position(|(_, members)| hidden.iter().any(|open: &&OpenFd| members.contains(&open.fd)))
    {
        hidden.push(sets.swap_remove(index).0);
    }
    Ok(hidden)
}

fn names_device(open: &OpenFd) -> bool {
    is_device(open.target.as_os_str().as_bytes())
}

fn flags(open: &OpenFd) -> Result<i32> {
    Ok(open.info()?.number("flags:", 8)? as i32)
}
