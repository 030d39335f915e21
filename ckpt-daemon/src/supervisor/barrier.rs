//! Waits for every node's answer to one step, and joins the all-gathers within it.

use ckpt_abi::message::NodeId;
use serde_bytes::ByteBuf;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

#[derive(Debug)]
pub struct StepBarrier {
    /// The nodes that have not answered.
    pending: BTreeSet<NodeId>,
    /// The parts of the all-gather under way.
    parts: BTreeMap<NodeId, ByteBuf>,
    stall_timeout: Duration,
    last_progress: Instant,
}

impl StepBarrier {
    pub fn new(nodes: impl IntoIterator<Item = NodeId>, stall_timeout: Duration, now: Instant) -> Self {
        Self { pending: nodes.into_iter().collect(), parts: BTreeMap::new(), stall_timeout, last_progress: now }
    }

    /// Stops waiting for a node that has answered or is lost. Returns false if it was not awaited.
    pub fn arrive(&mut self, node: NodeId, now: Instant) -> bool {
        self.parts.remove(&node);
        let was_pending = self.pending.remove(&node);
        if was_pending {
            self.note_progress(now);
        }
        was_pending
    }

    /// Takes a node's part of an all-gather.
    pub fn add_part(&mut self, node: NodeId, bytes: ByteBuf, now: Instant) {
        if self.pending.contains(&node) {
            self.parts.insert(node, bytes);
            self.note_progress(now);
        }
    }

    /// The all-gather's parts in node order, once every node that is still at work has given one.
    pub fn take_gathered(&mut self) -> Option<Vec<ByteBuf>> {
        let is_whole = !self.parts.is_empty() && self.parts.len() == self.pending.len();
        let parts: Vec<ByteBuf> = is_whole.then(|| std::mem::take(&mut self.parts))?.into_values().collect();
        // A plain barrier has only empty parts, which nobody reads.
        Some(if parts.iter().all(|part| part.is_empty()) { Vec::new() } else { parts })
    }

    /// Any node's progress counts for all, since a node that waits for a slow one makes none.
    pub fn note_progress(&mut self, now: Instant) {
        self.last_progress = now;
    }

    pub fn is_stalled(&self, now: Instant) -> bool {
        now.saturating_duration_since(self.last_progress) >= self.stall_timeout
    }

    pub fn is_complete(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn pending(&self) -> impl Iterator<Item = NodeId> {
        self.pending.iter().copied()
    }

    /// The nodes that hold the step up. One that waits for them in an all-gather is not among them.
    pub fn late(&self) -> impl Iterator<Item = NodeId> {
        self.pending.iter().copied().filter(|node| !self.parts.contains_key(node))
    }
}
