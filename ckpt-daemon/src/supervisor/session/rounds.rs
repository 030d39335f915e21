//! Runs a session's rounds: when one begins, and how the actions of its state machine are carried out.

use super::{Session, SessionEnd, SessionPhase, active_move::ActiveMove};
use crate::{
    job::SavedOutput,
    protocol::{message::ToProxy, step::Prepare},
    supervisor::{
        action::{Action, OutputAction, ProgressAction, RoundId, StoreAction},
        context::Context,
        event::{BegunAttempt, IoResult, Time},
        history::{PendingCommit, SavedImages},
        job_state::{Checkpoint, JobState},
        notice::{CheckpointSummary, Notice},
        problem::Problem,
        requests::CheckpointRequest,
        round::{
            self, Images, Input, JobCondition, Phase, Round, RoundConfig, RoundOutcome,
            schedule::{self, Cost},
            space::{Footprint, Space},
        },
    },
};
use ckpt_abi::message::NodeId;
use ckpt_storage::{ChunkName, Manifest};
use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

#[derive(Debug, Default)]
pub struct Rounds {
    pub current: Option<ActiveRound>,
    last_id: RoundId,
    /// When the interval makes the next round due.
    interval_due: Option<Instant>,
    /// A round has ended without resuming the job.
    pub left_job_paused: bool,
}

/// The round under way.
#[derive(Debug)]
pub struct ActiveRound {
    pub request: CheckpointRequest,
    /// It is one of the tries at a forced stop.
    pub serves_forced_stop: bool,
    /// This exists if the round is a move, which serves no request for a checkpoint.
    pub moving: Option<ActiveMove>,
    pub began: Instant,
    /// This is `None` until the store has given the round a number.
    pub open: Option<OpenRound>,
    /// Its failure has been reported, and it only waits for nodes that hang.
    pub has_reported_failure: bool,
}

#[derive(Debug)]
pub struct OpenRound {
    pub begun: BegunAttempt,
    pub machine: Round,
    /// The node that stores each chunk of the job's files.
    chunk_owners: HashMap<ChunkName, NodeId>,
    /// The launcher's state at the moment when every job root was paused.
    snapshot: Option<(JobState, Time)>,
    /// This is set once the manifest is durable.
    pub summary: Option<CheckpointSummary>,
}

impl Rounds {
    pub fn round(&self) -> Option<&Round> {
        let open = self.current.as_ref()?.open.as_ref()?;
        Some(&open.machine)
    }

    fn open_mut(&mut self) -> Option<&mut OpenRound> {
        self.current.as_mut()?.open.as_mut()
    }

    pub fn phase(&self) -> Option<Phase> {
        self.current.as_ref()?;
        Some(self.round().map_or(Phase::Prepare, Round::phase))
    }

    pub fn has_paused_the_job(&self) -> bool {
        self.left_job_paused || self.round().is_some_and(Round::has_paused_the_job)
    }

    pub fn has_broken_the_job(&self) -> bool {
        self.round().is_some_and(Round::has_broken_the_job)
    }

    /// Makes the round under way serve the forced stop. If it is too late for that, the next round does.
    pub fn stop_job_if_in_time(&mut self) {
        let Some(current) = self.current.as_mut().filter(|current| current.moving.is_none()) else { return };
        current.serves_forced_stop = current.open.as_mut().is_none_or(|open| open.machine.stop_job_if_in_time());
    }

    /// Whether the round is still waited for after the job has ended.
    /// After a failure only a manifest that is being written is, since the images may hold what failed.
    pub fn outlasts(&self, end: &SessionEnd) -> bool {
        let has_ended_well = matches!(end, SessionEnd::Exit(_));
        self.round().is_some_and(|round| round.is_dumped() && (has_ended_well || round.phase() == Phase::Commit))
    }
}

impl Session {
    /// Sets the interval going after a round that `began` and paused the job for `pause`.
    pub(super) fn schedule_next_round(&mut self, began: Instant, pause: Duration, context: &Context) {
        let interval = schedule::interval(&self.state.settings, context.history.cost);
        self.rounds.interval_due = interval.and_then(|every| schedule::next_round(every, began, context.now(), pause));
    }

    pub(super) fn next_round_due(&self, context: &Context) -> Option<Instant> {
        let is_idle =
            matches!(self.phase, SessionPhase::Running) && self.end.is_none() && self.rounds.current.is_none();
        if !is_idle || !context.takes_checkpoints() {
            return None;
        }
        context.requests.due(context.now()).or(self.rounds.interval_due)
    }

    pub(super) fn begin_round(&mut self, context: &mut Context) {
        let request = context.requests.take_pending();
        self.ask_for_attempt(request, None, context);
    }

    pub(super) fn ask_for_attempt(
        &mut self,
        request: CheckpointRequest,
        moving: Option<ActiveMove>,
        context: &mut Context,
    ) {
        self.rounds.last_id.0 += 1;
        context.store(StoreAction::Begin(self.rounds.last_id));
        self.rounds.current = Some(ActiveRound {
            request,
            serves_forced_stop: moving.is_none() && context.requests.is_trying_to_stop(),
            moving,
            began: context.now(),
            open: None,
            has_reported_failure: false,
        });
    }

    pub(super) fn on_attempt_begun(&mut self, id: RoundId, begun: IoResult<BegunAttempt>, context: &mut Context) {
        if id != self.rounds.last_id || self.end.is_some() {
            return;
        }
        match begun {
            Ok(begun) => self.open_round(begun, context),
            Err(cause) => self.fail_unopened_round(Problem::Reported(cause), context),
        }
    }

    pub(super) fn fail_unopened_round(&mut self, problem: Problem, context: &mut Context) {
        self.conclude_round(RoundOutcome::Failed(vec![(None, problem)]), JobCondition::Running, context);
    }

    fn open_round(&mut self, begun: BegunAttempt, context: &mut Context) {
        let Some(current) = &self.rounds.current else { return };
        let stop = current.request.stop || current.serves_forced_stop;
        let previous = context.history.latest.as_ref().map(|latest| Footprint {
            memory_bytes: latest.manifest.memory_bytes,
            stored_bytes: latest.manifest.stored_bytes(),
        });
        let config = RoundConfig {
            stop,
            marker: begun.marker,
            stall_timeout: self.state.settings.stall_timeout(),
            space: Space { free_bytes: begun.free_bytes, previous },
        };
        let nodes = self.state.living_nodes().into_iter().collect();
        let machine = if current.moving.is_some() {
            context.act(Action::Progress(ProgressAction::BeginMove));
            Round::for_move(nodes, self.start_new_proxies(context), config, context.now())
        } else {
            self.send_prepare(Prepare { attempt: begun.attempt, base: None, stop, is_move: false }, context);
            context.act(Action::Progress(ProgressAction::BeginCheckpoint(begun.attempt.num)));
            Round::new(nodes, config, context.now())
        };
        let open = OpenRound { begun, machine, chunk_owners: HashMap::new(), snapshot: None, summary: None };
        if let Some(current) = &mut self.rounds.current {
            current.open = Some(open);
        }
        for progress in self.progress.values_mut() {
            progress.bytes = 0;
        }
    }

    /// Sends `step` to each node, with that node's base.
    pub(super) fn send_prepare(&mut self, step: Prepare, context: &mut Context) {
        for node in self.state.living_nodes() {
            let base = context.history.latest.as_ref().and_then(|latest| latest.image_of(node)).cloned();
            self.proxies.send(vec![node], ToProxy::Step(Prepare { base, ..step }.into()), context);
        }
    }

    pub(super) fn tick_round(&mut self, context: &mut Context) {
        let timeout = self.state.settings.stall_timeout();
        match &self.rounds.current {
            Some(ActiveRound { open: None, began, .. }) if context.now() - *began >= timeout => {
                self.fail_unopened_round(Problem::PrefixSilent(timeout), context);
            }
            _ => self.on_round_input(Input::Tick, context),
        }
    }

    pub(super) fn on_claim(&mut self, node: NodeId, names: Vec<ChunkName>, context: &mut Context) {
        let owners = match self.rounds.open_mut() {
            Some(open) => names.into_iter().map(|name| *open.chunk_owners.entry(name).or_insert(node)).collect(),
            None => vec![node; names.len()],
        };
        self.proxies.send(vec![node], ToProxy::Claimed(owners), context);
    }

    /// A round that waits for the output is not stalled while some of that is written.
    pub(super) fn on_output_progress(&mut self, context: &mut Context) {
        if self.rounds.phase() == Some(Phase::FlushOutput) {
            self.on_round_input(Input::Progress, context);
        }
    }

    pub(super) fn on_output_flushed(&mut self, id: RoundId, saved: IoResult<SavedOutput>, context: &mut Context) {
        if id != self.rounds.last_id {
            return;
        }
        let Some((state, _)) = self.rounds.open_mut().and_then(|open| open.snapshot.as_mut()) else { return };
        let result = saved.map(|saved| state.output = saved);
        self.on_round_input(Input::Flushed(result.map_err(Problem::Reported)), context);
    }

    pub fn on_committed(&mut self, summary: CheckpointSummary, context: &mut Context) {
        let Some(open) = self.rounds.open_mut().filter(|open| open.machine.awaits_commit()) else {
            return context.announce_checkpoint(summary);
        };
        open.summary = Some(summary);
        self.feed_round(Input::Committed(Ok(())), context);
    }

    pub fn on_commit_failed(&mut self, cause: String, context: &mut Context) {
        if self.rounds.round().is_some_and(Round::awaits_commit) {
            self.on_round_input(Input::Committed(Err(Problem::Reported(cause))), context);
        }
    }

    /// Passes `input` to the round, unless the session has given that up.
    pub(super) fn on_round_input(&mut self, input: Input, context: &mut Context) {
        // A round that went on after the end had been decided would save a job whose ranks are dying.
        let is_given_up = self.end.as_ref().is_some_and(|end| !self.rounds.outlasts(end));
        if matches!(self.phase, SessionPhase::Running) && !is_given_up {
            self.feed_round(input, context);
        }
    }

    fn feed_round(&mut self, input: Input, context: &mut Context) {
        let Some(open) = self.rounds.open_mut() else { return };
        for action in open.machine.handle(input, context.now()) {
            match action {
                round::Action::Step(step) => {
                    tracing::debug!("round: {step:?}");
                    self.proxies.send_to_all(ToProxy::Step(step), context);
                }
                round::Action::CallOff => self.proxies.send_to_all(ToProxy::CallOff, context),
                round::Action::Shared(parts) => {
                    let nodes = self.rounds.round().map(Round::gathering_nodes).unwrap_or_default();
                    self.proxies.send(nodes, ToProxy::Shared(parts), context);
                }
                round::Action::Move(action) => self.carry_out_move(action, context),
                round::Action::Snapshot => self.take_snapshot(context),
                round::Action::Commit(images) => self.commit(images, context),
                round::Action::Slow(late) => context.notify(Notice::ResumeIsSlow(self.proxies.locate(late))),
                round::Action::Stuck { late, are_hung } => self.on_round_stuck(late, are_hung, context),
                round::Action::Over(outcome, job) => self.conclude_round(outcome, job, context),
            }
        }
    }

    fn take_snapshot(&mut self, context: &mut Context) {
        let mut state = self.state.for_checkpoint();
        state.stdin = context.stdin.position();
        let Some(open) = self.rounds.open_mut() else { return };
        open.snapshot = Some((state, context.time));
        context.act(Action::Output(OutputAction::Flush(self.rounds.last_id)));
    }

    fn commit(&mut self, images: Images, context: &mut Context) {
        let Some(ActiveRound { began, open: Some(open), .. }) = &mut self.rounds.current else { return };
        let Some((mut state, time)) = open.snapshot.take() else { return };
        let cost = Cost { pause: images.pause, total: context.now() - *began, drain: Duration::ZERO };
        state.cost = Some(cost.after(context.history.cost));
        let manifest = Manifest {
            num: open.begun.attempt.num,
            parent: context.history.latest_num(),
            time: time.wall,
            ranks: state.living_rank_count() as u32,
            memory_bytes: images.memory_bytes,
            pause_seconds: images.pause.as_secs_f64(),
            job: Vec::new(),
            nodes: images.nodes.into_values().collect(),
        };
        context.history.begin_commit(PendingCommit {
            images: SavedImages { manifest: manifest.clone(), nodes: state.living_nodes() },
            round_began: *began,
            saved_at: time.monotonic,
            pause: images.pause,
            free_bytes: open.begun.free_bytes,
        });
        context.store(StoreAction::Commit(open.begun.attempt, Box::new(Checkpoint { manifest, state })));
    }
}
