//! A run is one launch or restart of a job. Its nodes agree on a number for it, which starts the names of its epochs.

use crate::{
    coordinator::{Coordinator, all_gather},
    files::{identity::kernel_id, path::RealPath},
};
use anyhow::Result;
use ckpt_abi::message::NodeId;
use ckpt_format::undo::{Epoch, EpochStart, InodeKey, LogHead, RunOrigin};
use ckpt_storage::{LogWriter, Store};
use serde::{Deserialize, Serialize};

/// A name of each regular file that a rollback has dealt with, and the keys by which that file has been known.
pub type FormerKeys = Vec<(RealPath, Vec<InodeKey>)>;

/// One node's part in one run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct UndoRun {
    number: u64,
    origin: RunOrigin,
    pub(in crate::files) node: NodeId,
    /// Other nodes may be noting the same files.
    pub(super) has_peers: bool,
    /// The files are as at the job's launch, or have been rolled back to it.
    /// This ceases to hold once the job has a checkpoint.
    pub(super) starts_at_launch: bool,
}

impl UndoRun {
    /// Begins a run that follows all others in `store`. All nodes must call this at once.
    pub(crate) fn begin(store: &Store, origin: RunOrigin, coordinator: &dyn Coordinator) -> Result<Self> {
        let last = store.undo_epochs()?.last().map_or(0, |epoch| epoch.run);
        let last_of_each_node = all_gather(coordinator, &last)?;
        Ok(Self {
            number: last_of_each_node.iter().max().unwrap_or(&last) + 1,
            origin,
            node: coordinator.this_node(),
            has_peers: last_of_each_node.len() > 1,
            starts_at_launch: !matches!(origin, RunOrigin::Rollback(Epoch { start: EpochStart::Round { .. }, .. })),
        })
    }

    /// Makes this node's log for the epoch that begins at `start`.
    pub(crate) fn create_log(&self, store: &Store, start: EpochStart) -> Result<LogWriter> {
        let epoch = Epoch { run: self.number, start };
        let head = LogHead {
            epoch,
            node: self.node,
            origin: self.origin,
            kernel: kernel_id(),
            alive: super::now(),
            length: 0,
            parts: 0,
            has_gap: false,
            has_unseen_program: false,
            next: None,
        };
        Ok(store.epoch(epoch).create_log(head)?)
    }
}

/// Finds the epoch that began with the launch of `job`, if the prefix's last run is of that job and has no checkpoint.
pub fn find_launch(store: &Store, job: u64) -> Result<Option<Epoch>> {
    let origin_of = |epoch: Epoch| -> Result<Option<RunOrigin>> {
        let epoch = store.epoch(epoch);
        let Some(&node) = epoch.nodes()?.first() else { return Ok(None) };
        Ok(epoch.read_log(node)?.map(|log| log.head.origin))
    };
    for epoch in store.undo_epochs()?.into_iter().rev().filter(|epoch| epoch.start == EpochStart::Run) {
        let launch = match origin_of(epoch)? {
            // That run failed before any rank was started.
            None => continue,
            Some(RunOrigin::Launch { .. }) => epoch,
            Some(RunOrigin::Rollback(launch)) => launch,
        };
        let is_of_job = launch.start == EpochStart::Run && origin_of(launch)? == Some(RunOrigin::Launch { job });
        return Ok(is_of_job.then_some(launch));
    }
    Ok(None)
}
