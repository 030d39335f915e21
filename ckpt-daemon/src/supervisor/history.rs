//! The checkpoints that the job has taken: which one it would go back to, and what they cost.

use super::{
    notice::{CheckpointSummary, Notice},
    round::{schedule::Cost, space},
};
use ckpt_abi::message::NodeId;
use ckpt_storage::{Manifest, NodeImage};
use std::time::{Duration, Instant};

/// A checkpoint's manifest, with the nodes whose images it lists.
#[derive(Clone, Debug)]
pub struct SavedImages {
    pub manifest: Manifest,
    /// These ascend, and are in the order of the manifest's images.
    pub nodes: Vec<NodeId>,
}

impl SavedImages {
    pub fn image_of(&self, node: NodeId) -> Option<&NodeImage> {
        let index = self.nodes.binary_search(&node).ok()?;
        self.manifest.nodes.get(index)
    }
}

/// A manifest that is being written. It may outlast its round, and even its session.
#[derive(Debug)]
pub struct PendingCommit {
    pub images: SavedImages,
    pub round_began: Instant,
    /// When the job was paused for this checkpoint.
    pub saved_at: Instant,
    pub pause: Duration,
    /// The free space under the prefix before the round.
    pub free_bytes: Option<u64>,
}

#[derive(Debug)]
pub struct CheckpointHistory {
    /// The checkpoint that the job would go back to, and that the next one builds on.
    pub latest: Option<SavedImages>,
    /// When the job was last in the state that it would go back to.
    pub saved_at: Instant,
    pub cost: Option<Cost>,
    /// The longest that an image has taken from a host's disk to the prefix. It may be known before any cost is.
    longest_drain: Duration,
    /// For how long checkpoints have paused the job in all.
    pub paused: Duration,
    /// The number of the first manifest that this launcher tried to write.
    first_own: Option<u64>,
    pending: Option<PendingCommit>,
    space_warning: SpaceWarning,
}

/// The warning that the disk will soon be full is given once.
#[derive(Clone, Copy, Debug, PartialEq)]
enum SpaceWarning {
    NotNeeded,
    /// Space is short. Whether retention will free some in time depends on the number of checkpoints.
    AwaitingCount {
        free_bytes: u64,
        stored_bytes: u64,
    },
    Decided,
}

impl CheckpointHistory {
    pub fn new(now: Instant) -> Self {
        Self {
            latest: None,
            saved_at: now,
            cost: None,
            longest_drain: Duration::ZERO,
            paused: Duration::ZERO,
            first_own: None,
            pending: None,
            space_warning: SpaceWarning::NotNeeded,
        }
    }

    pub fn note_drain(&mut self, time: Duration) {
        self.longest_drain = self.longest_drain.max(time);
        if let Some(cost) = &mut self.cost {
            cost.drain = cost.drain.max(time);
        }
    }

    pub fn latest_num(&self) -> Option<u64> {
        self.latest.as_ref().map(|latest| latest.manifest.num)
    }

    /// Whether this launcher took checkpoint `num`.
    pub fn is_own(&self, num: u64) -> bool {
        self.first_own.is_some_and(|first| num >= first)
    }

    pub fn is_committing(&self) -> bool {
        self.pending.is_some()
    }

    pub fn begin_commit(&mut self, commit: PendingCommit) {
        // Even a write that reports failure may have taken effect.
        self.first_own.get_or_insert(commit.images.manifest.num);
        self.pending = Some(commit);
    }

    pub fn commit_failed(&mut self) {
        self.pending = None;
    }

    /// Makes the manifest that was being written the latest, however late that is.
    pub fn commit_succeeded(&mut self, now: Instant) -> Option<CheckpointSummary> {
        let commit = self.pending.take()?;
        let manifest = &commit.images.manifest;
        let summary = CheckpointSummary {
            num: manifest.num,
            parent: manifest.parent,
            memory_bytes: manifest.memory_bytes,
            stored_bytes: manifest.stored_bytes(),
            pause: commit.pause,
            total: now - commit.round_began,
            job_stopped: false,
        };
        self.cost =
            Some(Cost { pause: summary.pause, total: summary.total, drain: self.longest_drain }.after(self.cost));
        self.paused += commit.pause;
        self.saved_at = commit.saved_at;
        self.latest = Some(commit.images);
        if let Some(free_before) = commit.free_bytes {
            self.watch_space(free_before.saturating_sub(summary.stored_bytes), summary.stored_bytes);
        }
        Some(summary)
    }

    fn watch_space(&mut self, free_bytes: u64, stored_bytes: u64) {
        let is_short = space::running_out(free_bytes, stored_bytes, None).is_some();
        if is_short && self.space_warning == SpaceWarning::NotNeeded {
            self.space_warning = SpaceWarning::AwaitingCount { free_bytes, stored_bytes };
        }
    }

    /// Whether [`Self::space_warning`] waits for the number of checkpoints in the prefix.
    pub fn needs_count(&self) -> bool {
        matches!(self.space_warning, SpaceWarning::AwaitingCount { .. })
    }

    /// Warns that space is short, unless retention will begin to free some first.
    pub fn space_warning(&mut self, checkpoints: usize, keep: Option<usize>) -> Option<Notice> {
        let SpaceWarning::AwaitingCount { free_bytes, stored_bytes } = self.space_warning else { return None };
        self.space_warning = SpaceWarning::Decided;
        let until_retention = keep.map(|keep| keep.saturating_sub(checkpoints) as u64 + 1);
        let room_for_checkpoints = space::running_out(free_bytes, stored_bytes, until_retention)?;
        Some(Notice::LowSpace { free_bytes, room_for_checkpoints })
    }
}
