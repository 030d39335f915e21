//! Where a node's images are written and read.
//!
//! With `--ckpoint-local`, an image goes to the host's own disk and to that of a *partner*, which is
//! another host of the job. It is then *drained* to the prefix while the job runs on.

mod drain;
mod partners;

use super::uplink::StepCoordinator;
use crate::protocol::step::{DrainDisk, SetUp};
use anyhow::{Context, Result, ensure};
use ckpt_lib::{
    coordinator::{Coordinator, Membership, Notices, Progress},
    secret::Secret,
    tcp::Contact,
};
use ckpt_storage::{Attempt, ImageReader, ImageWriter, LocalTier, NodeImage, Store};
use drain::DrainQueue;
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
pub use partners::DiskServer;
use partners::Partners;
use std::{path::Path, sync::Arc};

/// With this many of a node's checkpoints undrained, the next one waits for the prefix.
const MAX_UNDRAINED: usize = 3;

/// The storage levels of one node.
pub enum Levels {
    /// Images go straight to the prefix.
    PrefixOnly(Store),
    /// Images go to the hosts' disks first.
    LocalFirst(Box<LocalLevel>),
}

/// The level in front of the prefix.
pub struct LocalLevel {
    local: LocalTier,
    partners: Partners,
    drain: Arc<DrainQueue>,
    /// The first node of each host also looks after the images that its disk keeps for other nodes.
    first_on_host: bool,
}

impl Levels {
    /// All nodes must call this at once.
    pub fn open(
        prefix: &Store,
        set_up: &SetUp,
        secret: &Secret,
        contact: &Contact,
        coordinator: &StepCoordinator,
    ) -> Result<Self> {
        let Some(folder) = set_up.settings.local.as_deref().map(Path::new) else {
            return Ok(Self::PrefixOnly(prefix.clone()));
        };
        let writable = matches!(set_up.prefix, Some((_, Some(_))));
        let local = LocalTier::open(folder, &set_up.world.id, prefix, writable).context("--ckpoint-local")?;
        ensure!(
            !folder.canonicalize().is_ok_and(|folder| folder.starts_with(ckpt_abi::paths::SHM)),
            "--ckpoint-local: the job has a /dev/shm of its own, which ends with it; name a folder on a disk"
        );
        if statfs(folder).is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC) {
            coordinator.notify(format!(
                "--ckpoint-local: {} is a tmpfs, so its checkpoints count against the job's memory",
                folder.display()
            ));
        }
        let partners = Partners::start(&local, set_up, secret, contact, coordinator)?;
        let first_on_host = set_up.ranks_before == 0;
        let drain = DrainQueue::start(local.clone(), coordinator.clone())?;
        if writable {
            // An earlier run may have left images undrained. This node's own go first.
            let (own, others): (Vec<_>, Vec<_>) =
                local.images()?.into_iter().partition(|id| id.node == coordinator.this_node());
            for id in own.into_iter().chain(others.into_iter().filter(|_| first_on_host)) {
                if local.needs_drain(id)? {
                    drain.push(id);
                }
            }
        }
        Ok(Self::LocalFirst(Box::new(LocalLevel { local, partners, drain, first_on_host })))
    }

    /// How other hosts reach this one's disk, if images go there.
    pub fn disk_server(&self) -> Option<DiskServer> {
        let Self::LocalFirst(tier) = self else { return None };
        Some(tier.partners.own.clone())
    }

    /// Chooses a partner anew, among `all` nodes as they are after a move.
    pub fn note_move(&mut self, all: Vec<DiskServer>) {
        if let Self::LocalFirst(tier) = self {
            tier.partners.set_nodes(all);
        }
    }

    /// Drains and empties the disk of a host that the job is about to leave. If it stays, that costs only a full image.
    pub fn empty_disk(&self, step: &dyn Progress) -> Result<()> {
        let Self::LocalFirst(tier) = self else { return Ok(()) };
        self.drain_disk(DrainDisk::Own, step)?;
        self.drain_disk(DrainDisk::Others, step)?;
        if tier.first_on_host {
            tier.local.remove_unneeded(None, None)?;
        }
        Ok(())
    }

    /// Opens an image, whose chunks then come from the nearest good copy.
    pub fn reader(&self, image: &NodeImage) -> ckpt_storage::Result<ImageReader> {
        match self {
            Self::PrefixOnly(prefix) => prefix.reader(image),
            Self::LocalFirst(tier) => tier.local.reader(image, tier.partners.disks_holding(image)),
        }
    }

    /// Begins an image that builds on `base`. No node may be writing an earlier one, since this tidies the disk.
    pub fn writer(
        &self,
        attempt: Attempt,
        base: Option<&NodeImage>,
        coordinator: &dyn Coordinator,
    ) -> ckpt_storage::Result<ImageWriter> {
        let tier = match self {
            Self::PrefixOnly(prefix) => return prefix.writer(attempt, coordinator.this_node(), base),
            Self::LocalFirst(tier) => tier,
        };
        let base_attempt = base.and_then(|base| base.id).map(|id| id.attempt);
        let undrained = tier.local.remove_unneeded(Some(attempt), base_attempt)?;
        if undrained.iter().filter(|id| id.node == coordinator.this_node()).count() >= MAX_UNDRAINED {
            // A prefix that fails has been reported, and is no reason to go without checkpoints.
            let _ = tier.drain.wait_until_at_most(MAX_UNDRAINED - 1, coordinator);
        }
        tier.local.writer(attempt, coordinator.this_node(), base)
    }

    /// Makes a finished image outlast its host, if the job has another, and queues it to be drained.
    pub fn secure(&self, image: &mut NodeImage, coordinator: &dyn Coordinator) -> Result<()> {
        let Self::LocalFirst(tier) = self else { return Ok(()) };
        let Some(id) = image.id else { return Ok(()) };
        let progress = |_| {
            coordinator.advance(0);
            !coordinator.is_called_off()
        };
        let copied = tier.partners.disk_for_second_copy().map(|partner| tier.local.copy(id, &partner, &progress));
        image.local_copies = match copied {
            None => 1,
            Some(Ok(())) => 2,
            Some(Err(error)) if coordinator.is_called_off() => return Err(error.into()),
            Some(Err(error)) => {
                coordinator.notify(format!("{error}; the checkpoint waits for the prefix instead"));
                tier.local.drain(id, &progress)?;
                0
            }
        };
        tier.drain.push(id);
        Ok(())
    }

    /// Takes one step in emptying the host's disk when the job is over, as it may not be seen again.
    pub fn drain_disk(&self, stage: DrainDisk, step: &dyn Progress) -> Result<()> {
        let Self::LocalFirst(tier) = self else { return Ok(()) };
        match stage {
            DrainDisk::Own => Ok(tier.drain.wait_until_at_most(0, step)?),
            DrainDisk::Others if tier.first_on_host => {
                for id in tier.local.images()? {
                    if tier.local.needs_drain(id)? {
                        tier.drain.push(id);
                    }
                }
                Ok(tier.drain.wait_until_at_most(0, step)?)
            }
            DrainDisk::Vacate if tier.first_on_host => Ok(tier.local.remove_if_drained()?),
            _ => Ok(()),
        }
    }
}
