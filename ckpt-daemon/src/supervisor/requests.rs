//! Who waits for a checkpoint, a stop or a move, and when each is answered.

use super::{
    action::CommandId,
    notice::{Reply, StopReason},
};
use crate::protocol::command::MoveOrder;
use ckpt_abi::message::NodeId;
use std::{
    collections::{BTreeSet, VecDeque},
    time::{Duration, Instant},
};

/// A job that is about to be killed has nothing to lose by trying again.
const FORCED_STOP_TRIES: u32 = 3;
const FORCED_STOP_RETRY_DELAY: Duration = Duration::from_secs(1);
/// A command's reply waits this long for retention, so that it usually finds the prefix as it will stay.
const RETENTION_WAIT: Duration = Duration::from_secs(5);

/// The requests that one round will serve. A signal's request leaves no trace in it.
#[derive(Debug, Default)]
pub struct CheckpointRequest {
    pub commands: Vec<CommandId>,
    /// One of the commands is `ckpt checkpoint --stop`.
    pub stop: bool,
    /// The nodes whose ranks have asked.
    pub nodes: BTreeSet<NodeId>,
    /// Since when a rank's critical section has been holding the round off.
    pub held_since: Option<Instant>,
    pub not_before: Option<Instant>,
}

/// A stop that comes before the job is killed. It is kept apart from other requests,
/// so that neither a failed round nor a recovery can lose it.
#[derive(Clone, Copy, Debug)]
struct ForcedStop {
    reason: StopReason,
    tries_left: u32,
    not_before: Instant,
}

/// A reply that waits for the retention after checkpoint `num`.
#[derive(Debug)]
struct DelayedReply {
    num: u64,
    deadline: Instant,
    command: CommandId,
    reply: Reply,
}

#[derive(Debug, Default)]
pub struct Requests {
    pending: Option<CheckpointRequest>,
    forced_stop: Option<ForcedStop>,
    /// The moves that have not begun, oldest first.
    pub moves: VecDeque<(CommandId, MoveOrder)>,
    after_retention: Vec<DelayedReply>,
    /// These are sent once the lease is free, so that a restart can follow at once.
    after_release: Vec<(CommandId, Reply)>,
}

impl Requests {
    /// Asks for a checkpoint, and returns the request that the next round will serve.
    pub fn request(&mut self) -> &mut CheckpointRequest {
        self.pending.get_or_insert_default()
    }

    pub fn pending_mut(&mut self) -> Option<&mut CheckpointRequest> {
        self.pending.as_mut()
    }

    pub fn take_pending(&mut self) -> CheckpointRequest {
        self.pending.take().unwrap_or_default()
    }

    /// Puts back a request that its round has not served, together with those that have come since.
    pub fn put_back(&mut self, mut request: CheckpointRequest, not_before: Instant) {
        let later = self.take_pending();
        request.commands.extend(later.commands);
        request.nodes.extend(later.nodes);
        request.stop |= later.stop;
        request.not_before = Some(not_before);
        self.pending = Some(request);
    }

    /// When a round is due because somebody has asked for one.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        match &self.pending {
            Some(request) => Some(request.not_before.unwrap_or(now)),
            None => self.forced_stop.filter(|stop| stop.tries_left > 0).map(|stop| stop.not_before),
        }
    }

    /// Demands a checkpoint and a stop, with a full set of tries. Returns false if one was being tried already.
    pub fn force_stop(&mut self, reason: StopReason, now: Instant) -> bool {
        let is_new = !self.is_trying_to_stop();
        self.forced_stop = Some(ForcedStop { reason, tries_left: FORCED_STOP_TRIES, not_before: now });
        is_new
    }

    /// Whether the next round must stop the job.
    pub fn is_trying_to_stop(&self) -> bool {
        self.forced_stop.is_some_and(|stop| stop.tries_left > 0)
    }

    /// Why the job must not be started again. It holds even after the last try has failed.
    pub fn stop_reason(&self) -> Option<StopReason> {
        self.forced_stop.map(|stop| stop.reason)
    }

    /// Notes that a round which served the forced stop has failed.
    pub fn forced_stop_failed(&mut self, now: Instant) {
        if let Some(stop) = &mut self.forced_stop {
            stop.tries_left = stop.tries_left.saturating_sub(1);
            stop.not_before = now + FORCED_STOP_RETRY_DELAY;
        }
    }

    pub fn reply_after_retention(&mut self, num: u64, command: CommandId, reply: Reply, now: Instant) {
        self.after_retention.push(DelayedReply { num, deadline: now + RETENTION_WAIT, command, reply });
    }

    pub fn reply_after_release(&mut self, command: CommandId, reply: Reply) {
        self.after_release.push((command, reply));
    }

    /// The replies whose wait is over, now that retention has followed checkpoint `retained`, if given.
    pub fn take_replies_after_retention(&mut self, retained: Option<u64>, now: Instant) -> Vec<(CommandId, Reply)> {
        let is_due = |delayed: &mut DelayedReply| Some(delayed.num) <= retained || delayed.deadline <= now;
        self.after_retention.extract_if(.., is_due).map(|delayed| (delayed.command, delayed.reply)).collect()
    }

    pub fn take_replies_after_release(&mut self) -> Vec<(CommandId, Reply)> {
        std::mem::take(&mut self.after_release)
    }

    /// A reply for every command that still waits, for when the launcher ends.
    pub fn take_all_replies(&mut self) -> Vec<(CommandId, Reply)> {
        let mut replies = self.take_replies_after_release();
        replies.extend(self.after_retention.drain(..).map(|delayed| (delayed.command, delayed.reply)));
        let unserved = self.take_pending().commands.into_iter().chain(self.moves.drain(..).map(|(command, _)| command));
        replies.extend(unserved.map(|command| (command, Reply::JobEndedFirst)));
        replies
    }
}
