//! A node's part in a restart, in a fresh sandbox: open its image, check it, and restore it.

use super::launch::EmptyNode;
use super::round::RunningNode;
use super::streams::{images_folder, unpack_criu_images};
use crate::coordinator::{self, Coordinator, Progress};
use crate::criu::{self, Criu};
use crate::doubt::Doubts;
use crate::freeze::Frozen;
use crate::job_root::JobRootEnds;
use crate::resource::{Arrival, CheckContext, RestoreContext};
use crate::sandbox::{self, TimeNamespace};
use crate::{record, threads};
use anyhow::{Context, Result, ensure};
use ckpt_abi::message::Rank;
use ckpt_format::node::{self as format, Identity, NodeRecord};
use ckpt_storage::ImageReader;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Instant;

/// CRIU gives its helpers the first pids that the job does not use.
const PIDS_FOR_CRIU_HELPERS: i32 = 256;

/// The job root inside an image speaks a later version of the link than this release. The image is not damaged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the checkpoint is from a newer ckpt; restart it with that one")]
pub struct NewerJobRoot;

/// A node's image, with its record read.
pub struct SavedNode {
    pub(crate) image: ImageReader,
    pub(crate) record: NodeRecord,
    pub(crate) job: Frozen,
    arrival: Option<Arrival>,
}

/// A saved node whose resources can all be put back on this host.
pub struct CheckedNode {
    saved: SavedNode,
    node: EmptyNode,
    changes: Vec<String>,
}

impl SavedNode {
    /// Reads the record, and keeps the sandbox from giving away the pids that the job needs.
    ///
    /// An image from a later release fails with [`ckpt_format::Error::Newer`] or [`NewerJobRoot`].
    pub fn open(image: ImageReader) -> Result<Self> {
        let record: NodeRecord = record::read(&image, format::STREAM)?;
        ensure!(record.identity.link_version <= ckpt_abi::VERSION, NewerJobRoot);
        record::check_optional(&image)?;
        let job = Frozen::from(record.frozen.clone());
        // From here on our own threads and CRIU get pids above the job's. Should that be past this
        // host's limit they stay below, where there are fewer to be had.
        let highest = job.tids().fold(record.next_pid, i32::max);
        let _ = sandbox::set_next_pid(highest.saturating_add(PIDS_FOR_CRIU_HELPERS));
        Ok(Self { image, record, job, arrival: None })
    }

    /// Does as [`Self::open`] for the image that a node has left for its new host.
    pub fn open_moving(image: ImageReader, arrival: Arrival) -> Result<Self> {
        Ok(Self { arrival: Some(arrival), ..Self::open(image)? })
    }

    pub fn record(&self) -> &NodeRecord {
        &self.record
    }

    /// Has every resource of `node` check its part. All nodes do this at once. Nothing outside the sandbox changes.
    pub fn check(
        self,
        mut node: EmptyNode,
        accepted: &Doubts,
        launcher_files: &BTreeSet<PathBuf>,
        coordinator: &dyn Coordinator,
    ) -> Result<CheckedNode> {
        self.unpack()?;
        let Self { image, record, job, arrival } = &self;
        let arrival = arrival.as_ref();
        let criu_images = &images_folder();
        let context = CheckContext {
            image,
            node_record: record,
            job,
            criu_images,
            accepted,
            launcher_files,
            arrival,
            coordinator,
        };
        let mut changes = Vec::new();
        for resource in node.resources.up() {
            changes.extend(resource.check(&context)?);
        }
        // Damage must show before anything of the user's is changed. Where nothing will be, the restore finds it.
        let nodes_with_changes = coordinator::all_gather(coordinator, &!changes.is_empty())?;
        if nodes_with_changes.contains(&true) {
            for resource in node.resources.up() {
                resource.verify(&context)?;
            }
        }
        Ok(CheckedNode { saved: self, node, changes })
    }

    /// Writes out CRIU's images, fitted to the user as they are now.
    pub(crate) fn unpack(&self) -> Result<()> {
        unpack_criu_images(&self.image)?;
        criu::adapt_credentials(&images_folder(), self.job.tids())
    }

    /// Has CRIU restore the processes, frozen, and binds them. Returns their time namespace and their new identity.
    pub(crate) fn restore_processes(
        &self,
        criu: &Criu,
        pipes: &JobRootEnds,
        rank_cpus: &[(Rank, Vec<usize>)],
        progress: &dyn Progress,
    ) -> Result<(TimeNamespace, Identity)> {
        let identity = &self.record.identity;
        nix::unistd::sethostname(&identity.hostname).context("cannot give the sandbox its old host name")?;
        let time = TimeNamespace::new(Some(self.record.clocks))?;
        let new_pipes: Vec<_> = identity.pipe_inodes.iter().copied().zip(pipes.fds()).collect();
        criu.restore_tree(&images_folder(), &new_pipes, &time, progress)?;
        std::fs::remove_dir_all(images_folder())?;
        threads::bind_ranks(&self.job, rank_cpus)?;
        Ok((time, Identity { pipe_inodes: pipes.inodes()?, ..identity.clone() }))
    }
}

impl CheckedNode {
    /// What the restore will change of the user's, a line for each change.
    pub fn changes(&self) -> &[String] {
        &self.changes
    }

    /// Brings the job back, frozen. All nodes do this at once.
    ///
    /// The job root gets `pipes`, and the ranks are bound to `rank_cpus`. `label` is unique to this restart.
    pub fn restore(
        self,
        pipes: JobRootEnds,
        rank_cpus: &[(Rank, Vec<usize>)],
        label: &str,
        coordinator: &dyn Coordinator,
    ) -> Result<RunningNode> {
        let since = Instant::now();
        let EmptyNode { criu, mut resources, stall_timeout } = self.node;
        let SavedNode { image, job, arrival, .. } = &self.saved;
        let arrival = arrival.as_ref();
        let context =
            RestoreContext { image, job, criu_images: &images_folder(), label, rank_cpus, arrival, coordinator };

        for resource in resources.down() {
            resource.restore(&context)?;
        }
        tracing::debug!("files back after {:?}", since.elapsed());
        let (time, identity) = self.saved.restore_processes(&criu, &pipes, rank_cpus, coordinator)?;
        tracing::debug!("CRIU done after {:?}", since.elapsed());
        for resource in resources.up() {
            resource.finish_restore(&context)?;
        }
        tracing::debug!("memory filled after {:?}", since.elapsed());

        let mut node = RunningNode::start(criu, resources, time, identity, stall_timeout)?;
        node.set_restored(self.saved.job);
        Ok(node)
    }
}
