//! One round, for a checkpoint or a move, as a state machine. The caller owns the sockets, the disk and the clock.
//!
//! Make a [`Round`], then feed it [`Input`]s and carry out the [`Action`]s in order, up to
//! [`Action::Over`]. Each input costs O(log nodes), but for the one that ends a step.

pub mod moving;
pub mod phase;
pub mod schedule;
pub mod space;
#[cfg(test)]
mod tests;

pub use phase::Phase;

use super::{
    barrier::StepBarrier,
    problem::{NodeProblem, Problem},
};
use crate::protocol::step::{self, Failure, FailureKind, Step, StepAnswer, Stored};
use ckpt_abi::message::{NodeId, Rank};
use ckpt_storage::NodeImage;
use moving::{MoveAction, MoveState};
use serde_bytes::ByteBuf;
use space::Space;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

/// A node that keeps the job paused counts as hung after this many timeouts in a row, whatever called the round off.
const STALLS_BEFORE_HUNG: u32 = 2;
/// A frozen job is given up after this many timeouts in a row. Until then a disk that hangs
/// and comes back costs only the checkpoint.
const STALLS_BEFORE_GIVING_UP: u32 = 10;

#[derive(Clone, Debug)]
pub enum Input {
    Done(NodeId, StepAnswer),
    Failed(NodeId, Failure),
    Share(NodeId, ByteBuf),
    Lost(NodeId, Problem),
    /// What the round is waiting for has moved.
    Progress,
    /// The answer to [`Action::Snapshot`].
    Flushed(Result<(), Problem>),
    /// The answer to [`Action::Commit`]. It is given only while [`Round::awaits_commit`].
    Committed(Result<(), Problem>),
    /// The round is no longer wanted, if it can still be called off.
    Cancel(Problem),
    /// Time has passed.
    Tick,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Send this step to every living node.
    Step(Step),
    CallOff,
    /// Send these to the [`Round::gathering_nodes`].
    Shared(Vec<ByteBuf>),
    Move(MoveAction),
    /// Every job root has paused: record the launcher's state, and flush the output.
    Snapshot,
    Commit(Images),
    /// These nodes take long to resume. The round may still succeed.
    Slow(Vec<NodeProblem>),
    /// The round has failed, and cannot end because it still waits for these nodes.
    Stuck {
        late: Vec<NodeProblem>,
        /// They have kept the job paused for so long that it may be rolled back.
        are_hung: bool,
    },
    Over(RoundOutcome, JobCondition),
}

/// What the nodes have stored.
#[derive(Clone, Debug, Default)]
pub struct Images {
    pub nodes: BTreeMap<NodeId, NodeImage>,
    pub memory_bytes: u64,
    pub pause: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RoundOutcome {
    Complete,
    /// A rank is in a critical section: try again soon.
    Held(Rank),
    Failed(Vec<NodeProblem>),
}

/// How a round leaves the job.
#[derive(Clone, Debug, PartialEq)]
pub enum JobCondition {
    Running,
    /// It stays frozen, as was asked.
    Stopped,
    /// It could not be resumed.
    Broken(Vec<NodeProblem>),
}

/// What a round is told at its start.
#[derive(Clone, Debug)]
pub struct RoundConfig {
    pub stop: bool,
    pub marker: [u8; 32],
    pub stall_timeout: Duration,
    pub space: Space,
}

#[derive(Debug)]
pub struct Round {
    config: RoundConfig,
    phase: Phase,
    living: BTreeSet<NodeId>,
    barrier: StepBarrier,
    /// How many timeouts in a row the phase has run into.
    stalls: u32,
    /// This is set from sending `Pause` until `Resume` is answered.
    paused_since: Option<Instant>,
    resumed: bool,
    flushed: bool,
    called_off: bool,
    /// A rank that was found in a critical section.
    held: Option<Rank>,
    /// Why the checkpoint has failed.
    problems: Vec<NodeProblem>,
    /// Why the job could not be resumed.
    broken: Vec<NodeProblem>,
    resident_bytes: u64,
    images: Images,
    /// This exists if the round is a move.
    moving: Option<MoveState>,
    actions: Vec<Action>,
}

impl Round {
    /// The caller has sent `Prepare`, which differs from node to node, to each of `living`.
    pub fn new(living: BTreeSet<NodeId>, config: RoundConfig, now: Instant) -> Self {
        Self {
            barrier: StepBarrier::new(living.iter().copied(), config.stall_timeout, now),
            config,
            phase: Phase::Prepare,
            living,
            stalls: 0,
            paused_since: None,
            resumed: false,
            flushed: false,
            called_off: false,
            held: None,
            problems: Vec::new(),
            broken: Vec::new(),
            resident_bytes: 0,
            images: Images::default(),
            moving: None,
            actions: Vec::new(),
        }
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// While this is true, nothing may be sent to a job root.
    pub fn has_paused_the_job(&self) -> bool {
        self.paused_since.is_some() || self.has_broken_the_job()
    }

    /// True once every node has been dumped, so that the round needs nothing more of the ranks.
    pub fn is_dumped(&self) -> bool {
        self.phase > Phase::Dump && !self.called_off && self.moving.is_none()
    }

    /// True once a node has failed to resume. What ranks do from then on means nothing.
    pub fn has_broken_the_job(&self) -> bool {
        !self.broken.is_empty()
    }

    pub fn resident_bytes(&self) -> u64 {
        self.resident_bytes
    }

    /// The nodes that take part in the all-gather of the step under way.
    pub fn gathering_nodes(&self) -> Vec<NodeId> {
        self.barrier.pending().collect()
    }

    /// Makes this round stop the job, unless it is too late for that.
    pub fn stop_job_if_in_time(&mut self) -> bool {
        self.config.stop |= self.phase <= Phase::Dump && !self.called_off && self.moving.is_none();
        self.config.stop && !self.called_off
    }

    /// Whether the manifest is being written, and has not been given up as stalled.
    pub fn awaits_commit(&self) -> bool {
        self.phase == Phase::Commit && !self.called_off
    }

    pub fn handle(&mut self, input: Input, now: Instant) -> Vec<Action> {
        match input {
            Input::Done(node, answer) if self.barrier.arrive(node, now) => self.note_answer(node, answer),
            Input::Failed(node, failure) if self.barrier.arrive(node, now) => self.node_failed(node, failure),
            Input::Done(..) | Input::Failed(..) => {}
            Input::Share(node, bytes) => self.barrier.add_part(node, bytes, now),
            Input::Lost(node, cause) => {
                self.barrier.arrive(node, now);
                let is_needed = self.living.remove(&node) && !self.images.nodes.contains_key(&node);
                // The others must finish a move that has switched, which they cannot once it is called off.
                let has_switched = self.moving.is_some() && self.phase == Phase::Resume && !self.called_off;
                if (is_needed || self.awaits_new_host(node)) && !has_switched {
                    self.fail((Some(node), cause));
                }
            }
            Input::Cancel(cause) if self.phase < Phase::Resume || self.is_about_to_retry() => self.fail((None, cause)),
            Input::Cancel(_) => {}
            Input::Progress => self.barrier.note_progress(now),
            Input::Flushed(Ok(())) => self.flushed = true,
            Input::Committed(Ok(())) => {
                self.end(RoundOutcome::Complete);
                return std::mem::take(&mut self.actions);
            }
            Input::Flushed(Err(cause)) | Input::Committed(Err(cause)) => self.fail((None, cause)),
            Input::Tick if self.is_about_to_retry() && self.barrier.is_complete() => self.retry_move(now),
            Input::Tick if self.barrier.is_stalled(now) => {
                if self.on_stall(now) {
                    return std::mem::take(&mut self.actions);
                }
            }
            Input::Tick => {}
        }
        self.give_up_new_host_if_failed(now);
        // After a call-off only `Resume` still gathers.
        if let Some(shares) = self.barrier.take_gathered().filter(|_| !self.called_off || self.phase == Phase::Resume) {
            self.actions.push(Action::Shared(shares));
        }
        while self.barrier.is_complete() && self.advance(now) {}
        std::mem::take(&mut self.actions)
    }

    fn note_answer(&mut self, node: NodeId, answer: StepAnswer) {
        match answer {
            StepAnswer::Prepare(bytes) => self.resident_bytes += bytes,
            StepAnswer::Pause(Some(rank)) => self.held = Some(rank),
            StepAnswer::CopyAhead(_) | StepAnswer::HandOver(_) => {
                self.moving.iter_mut().for_each(|moving| moving.note_answer(node, &answer));
            }
            StepAnswer::Resume(pause) => self.images.pause = self.images.pause.max(pause),
            StepAnswer::Store(Stored { image, memory_bytes }) => {
                self.images.nodes.insert(node, image);
                self.images.memory_bytes += memory_bytes;
            }
            // The other answers only say that the step is done.
            _ => {}
        }
    }

    fn node_failed(&mut self, node: NodeId, failure: Failure) {
        if self.phase == Phase::Resume {
            // The images are untouched by this, and are now all that is left of the job.
            self.broken.push((Some(node), Problem::Reported(failure.cause)));
        } else if failure.kind != FailureKind::CalledOff || !self.called_off {
            self.fail((Some(node), Problem::Reported(failure.cause)));
        }
    }

    fn fail(&mut self, problem: NodeProblem) {
        self.problems.push(problem);
        self.call_off();
    }

    fn call_off(&mut self) {
        if !self.called_off {
            self.called_off = true;
            self.actions.push(Action::CallOff);
        }
    }

    /// Returns true if that ended the round.
    fn on_stall(&mut self, now: Instant) -> bool {
        self.barrier.note_progress(now);
        self.stalls += 1;
        let stalled = Problem::RoundStalled(self.phase, self.config.stall_timeout * self.stalls);
        let mut late: Vec<NodeProblem> = self.barrier.late().map(|node| (Some(node), stalled.clone())).collect();
        if late.is_empty() {
            late.push((None, stalled));
        }
        let may_wait = self.stalls < STALLS_BEFORE_GIVING_UP;
        if !self.called_off && self.phase == Phase::Resume && may_wait {
            // A call-off would drop the images, which are all that is left if the resume then fails.
            self.actions.push(Action::Slow(late));
        } else if !self.called_off && self.phase != Phase::Resume {
            self.problems.extend(late);
            self.call_off();
        } else if self.has_paused_the_job() && (!may_wait || self.has_broken_the_job()) {
            if self.problems.is_empty() {
                self.problems.clone_from(&late);
            }
            self.broken.extend(late);
            self.end(RoundOutcome::Failed(self.problems.clone()));
            return true;
        } else {
            // The user is now told of a failure, so a move that a rank has held off must not try again.
            if self.moving.is_some() && self.problems.is_empty() {
                self.problems.clone_from(&late);
            }
            let are_hung = self.has_paused_the_job() && self.stalls >= STALLS_BEFORE_HUNG;
            self.actions.push(Action::Stuck { late, are_hung });
        }
        false
    }

    /// Moves on from a phase in which no node owes an answer. Returns true if a new one began.
    fn advance(&mut self, now: Instant) -> bool {
        match self.phase {
            Phase::Prepare if !self.config.stop && !self.called_off && self.moving.is_none() => {
                if let Some(shortage) = self.config.space.shortage(self.resident_bytes) {
                    self.fail((None, Problem::DiskSpace(shortage)));
                }
            }
            Phase::Pause if self.held.is_some() => self.call_off(),
            Phase::Resume => {
                self.resumed = true;
                // No proxy sees the whole pause of a node that moves.
                if let Some(since) = self.paused_since.take().filter(|_| self.moving.is_some()) {
                    self.images.pause = now - since;
                }
            }
            _ => {}
        }
        let next = match self.phase {
            _ if self.called_off && !self.resumed => Phase::Resume,
            _ if self.is_about_to_retry() => return false,
            _ if self.called_off => {
                let held = self.held.filter(|_| self.problems.is_empty());
                self.end(held.map_or_else(|| RoundOutcome::Failed(self.problems.clone()), RoundOutcome::Held));
                return false;
            }
            Phase::SetUpNewHost => Phase::Introduce,
            Phase::Introduce => Phase::CopyAhead,
            Phase::CopyAhead => Phase::Prepare,
            Phase::Prepare => Phase::Pause,
            Phase::Pause => Phase::Freeze,
            Phase::Freeze => Phase::Drain,
            Phase::Drain => Phase::Dump,
            Phase::Dump if self.moving.is_some() => Phase::Arrive,
            Phase::Dump if !self.config.stop => Phase::Resume,
            Phase::Arrive => Phase::Resume,
            Phase::Resume if self.moving.is_some() => {
                self.end(RoundOutcome::Complete);
                return false;
            }
            Phase::Dump | Phase::Resume => Phase::Store,
            Phase::Store => Phase::FlushOutput,
            Phase::FlushOutput if self.flushed => Phase::Commit,
            Phase::FlushOutput | Phase::Commit => return false,
        };
        self.enter(next, now);
        true
    }

    fn enter(&mut self, phase: Phase, now: Instant) {
        self.phase = phase;
        self.stalls = 0;
        if let Some(asked) = self.enter_move_phase() {
            self.barrier = StepBarrier::new(asked, self.config.stall_timeout, now);
            return;
        }
        let step = match phase {
            Phase::Pause => {
                self.paused_since = Some(now);
                Some(step::Pause.into())
            }
            Phase::Freeze => {
                self.actions.extend(self.moving.is_none().then_some(Action::Snapshot));
                Some(step::Freeze.into())
            }
            Phase::Drain => Some(step::Drain { marker: self.config.marker }.into()),
            Phase::Dump => Some(step::Dump.into()),
            Phase::Resume => {
                self.paused_since.get_or_insert(now);
                Some(step::Resume.into())
            }
            Phase::Store => {
                if let Some(since) = self.paused_since {
                    self.images.pause = now - since;
                }
                Some(step::Store.into())
            }
            Phase::Commit => {
                self.actions.push(Action::Commit(self.images.clone()));
                None
            }
            Phase::SetUpNewHost | Phase::Introduce | Phase::CopyAhead | Phase::Arrive => None,
            Phase::Prepare | Phase::FlushOutput => None,
        };
        let asked = self.living.iter().copied().filter(|_| step.is_some());
        self.barrier = StepBarrier::new(asked, self.config.stall_timeout, now);
        self.actions.extend(step.map(Action::Step));
    }

    fn end(&mut self, outcome: RoundOutcome) {
        let job = if self.has_broken_the_job() {
            JobCondition::Broken(self.broken.clone())
        } else if self.resumed {
            JobCondition::Running
        } else {
            JobCondition::Stopped
        };
        self.actions.push(Action::Over(outcome, job));
    }
}
