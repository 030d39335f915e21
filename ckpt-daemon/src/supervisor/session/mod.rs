//! A session: the job's life on one set of proxies, from their start until they are gone.

mod active_move;
mod disk_drain;
mod dismissal;
mod job_roots;
mod moves;
mod ranks;
mod round_outcome;
mod rounds;
mod startup;
mod status;

use super::{
    action::{Action, ProgressAction, ProxyAction, ProxyLaunch, SessionId},
    context::{Context, Interrupts},
    event::{ProxyEvent, SessionEvent},
    job_state::JobState,
    notice::{Activity, Notice, Refusal, StopReason},
    problem::{Fault, HostProblems, Problem},
    proxies::{ProxySet, ProxyUpdate, is_spare},
    round::Input,
};
use crate::protocol::message::ProviderInUse;
use crate::{
    job::{Host, OutputOptions},
    protocol::{message::ToLauncher, timing::Timing},
};
use ckpt_abi::message::{Down, NodeId};
use disk_drain::DiskDrain;
use dismissal::Dismissal;
use ranks::Grace;
use rounds::Rounds;
use startup::Startup;
use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

/// In a recovery, a proxy gets the heartbeat time to connect, but at least this long.
const SHORTEST_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How a session differs from a launcher's first.
#[derive(Debug)]
pub struct SessionOptions {
    /// It follows a failure.
    pub is_recovery: bool,
    /// The last session that ran has lost a host.
    pub follows_lost_host: bool,
    pub suspect_hosts: BTreeSet<String>,
    pub idle_hosts: Vec<String>,
}

/// Why a session ends.
#[derive(Clone, Debug)]
pub enum SessionEnd {
    Exit(u8),
    /// The job is saved, and can go on later. `forced` is false for `ckpt checkpoint --stop`.
    Stopped {
        forced: bool,
    },
    /// The checkpoint with this number cannot be restored.
    Damaged(u64, HostProblems),
    Failed(Fault),
    Refused(Refusal),
}

/// A session that is over.
#[derive(Debug)]
pub struct SessionResult {
    pub end: SessionEnd,
    pub lost_hosts: BTreeSet<String>,
    /// Each host that a move has left, and the one that it has gone to.
    pub moves: Vec<(String, Host)>,
}

#[derive(Debug)]
enum SessionPhase {
    Starting(Startup),
    Running,
    /// The hosts' own disks are being drained to the prefix.
    Draining(DiskDrain),
    /// The proxies have been told to end.
    Dismissing(Dismissal),
}

/// The counters in a proxy's latest heartbeat.
#[derive(Clone, Copy, Debug)]
struct NodeProgress {
    /// This grows while a step gets anywhere.
    work: u64,
    bytes: u64,
}

#[derive(Debug)]
pub struct Session {
    id: SessionId,
    state: JobState,
    output_options: Arc<OutputOptions>,
    stdin_node: Option<NodeId>,
    /// The provider that ranks have last changed to. With none, they talk over their own TCP.
    provider: Option<ProviderInUse>,
    proxies: ProxySet,
    phase: SessionPhase,
    /// The session follows a failure.
    is_recovery: bool,
    follows_lost_host: bool,
    /// The start-up has been completed.
    has_started: bool,
    rounds: Rounds,
    /// Once this is set, it changes only if the blame for a fault moves.
    end: Option<SessionEnd>,
    /// The time that ranks get after the end has been decided.
    grace: Option<Grace>,
    /// The nodes whose hosts are not to be used again, although their proxies live.
    unfit: BTreeSet<NodeId>,
    moves: Vec<(String, Host)>,
    progress: BTreeMap<NodeId, NodeProgress>,
    /// The nodes' warnings that have been shown. Each is shown once.
    warnings: HashSet<String>,
}

impl Session {
    /// Starts the proxies. It is a restart if `context.history` has a checkpoint.
    pub fn start(id: SessionId, state: JobState, options: SessionOptions, context: &mut Context) -> Self {
        let settings = &state.settings;
        let connect_timeout = match options.is_recovery {
            true => settings.heartbeat().max(SHORTEST_CONNECT_TIMEOUT),
            false => settings.stall_timeout(),
        };
        context.proxy(ProxyAction::Start(Box::new(ProxyLaunch {
            session: id,
            hosts: state.hosts.clone(),
            suspect_hosts: options.suspect_hosts,
            settings: settings.clone(),
            sandbox: state.job.checkpoints,
            folders: context.folders.clone(),
        })));
        let mut session = Self {
            id,
            output_options: Arc::new(state.job.output.clone()),
            stdin_node: state.job.world.stdin_rank.and_then(|rank| state.node_of(rank)),
            proxies: ProxySet::new(
                &state.hosts,
                options.idle_hosts,
                Timing(settings.heartbeat()),
                connect_timeout,
                context.now(),
            ),
            phase: SessionPhase::Starting(Startup::new(id, &state, context)),
            state,
            is_recovery: options.is_recovery,
            follows_lost_host: options.follows_lost_host,
            has_started: false,
            rounds: Rounds::default(),
            end: None,
            grace: None,
            unfit: BTreeSet::new(),
            moves: Vec::new(),
            progress: BTreeMap::new(),
            provider: None,
            warnings: HashSet::new(),
        };
        if session.is_recovery {
            // The failure may have been an outage, in which another launcher has taken the prefix.
            session.proxies.outage.check_lease(context);
        }
        session.send_set_up(context);
        session
    }

    /// The next deadline that must be met exactly.
    pub fn next_timer(&self, context: &Context) -> Option<Instant> {
        self.next_round_due(context).or(self.grace.and_then(|grace| grace.kill_at))
    }

    pub fn handle(&mut self, event: SessionEvent, context: &mut Context) {
        match event {
            SessionEvent::Proxy(event) => {
                if matches!(event, ProxyEvent::StartersSpawned(_)) {
                    self.on_startup_input(Input::Progress, context);
                }
                for update in self.proxies.handle(event, context) {
                    self.on_proxy_update(update, context);
                }
            }
            SessionEvent::AttemptBegun(round, begun) => self.on_attempt_begun(round, begun, context),
            SessionEvent::LeaseConfirmed { asked_at } => self.proxies.outage.on_lease_confirmed(asked_at, context),
            SessionEvent::OutputWritten { node, bytes } => {
                self.tell_job_roots(vec![node], Down::OutputAck(bytes), context);
                self.on_output_progress(context);
            }
            SessionEvent::OutputFlushed(round, saved) => self.on_output_flushed(round, saved, context),
            SessionEvent::OutputProgress => {
                self.on_output_progress(context);
                self.on_startup_input(Input::Progress, context);
            }
            SessionEvent::BranchNoted => self.on_own_step_done(Ok(())),
            SessionEvent::StartNoted(result) => self.on_start_noted(result, context),
            SessionEvent::OutputRolledBack(result) => self.on_output_rolled_back(result),
            SessionEvent::NewHostFailed(cause) => self.cancel_move(Problem::Reported(cause), context),
            SessionEvent::Failed(cause) => {
                self.end.get_or_insert(SessionEnd::Refused(Refusal::Io(cause)));
            }
        }
    }

    /// Checks the deadlines that need not be met exactly.
    pub fn tick(&mut self, context: &mut Context) {
        for update in self.proxies.tick(context) {
            self.on_proxy_update(update, context);
        }
        // The outage has its own deadline, and no node is to blame for the time that it takes.
        if self.proxies.outage.holds_the_job_up() {
            self.on_step_input(Input::Progress, context);
        }
        if !context.limits.reached && context.last_round().is_some_and(|due| due <= context.now()) {
            context.limits.reached = true;
            self.force_stop(StopReason::TimeLimit, context);
        }
        match self.phase {
            SessionPhase::Starting(_) => self.tick_startup(context),
            SessionPhase::Running => self.tick_round(context),
            SessionPhase::Draining(_) => self.tick_drain(context),
            SessionPhase::Dismissing(_) => self.tick_dismissal(context),
        }
        self.show_progress(context);
    }

    /// Does what the latest event has made possible. Returns the result once no rank can be running.
    pub fn advance(&mut self, context: &mut Context) -> Option<SessionResult> {
        if let Some(termination) = context.termination.filter(|_| self.end.is_none()) {
            context.notify(Notice::Terminating(termination));
            self.end_ranks(SessionEnd::Exit(termination.exit_status()), context);
        }
        // When the job fails, a proxy whose connection is broken has most likely died, and is the cause.
        if matches!(self.end, Some(SessionEnd::Failed(_))) {
            for update in self.proxies.lose_broken(context) {
                self.on_proxy_update(update, context);
            }
        }
        self.advance_startup(context);
        self.kill_ranks_if_due(context);
        self.send_unsent_messages(context);
        if matches!(self.phase, SessionPhase::Running) && self.end.is_none() {
            self.feed_stdin(context);
            if self.state.living_rank_count() == 0 {
                self.finish(context);
            } else if self.next_round_due(context).is_some_and(|due| due <= context.now()) {
                self.begin_round(context);
            } else {
                self.begin_move_if_asked(context);
            }
        }
        if self.is_done_with_ranks(context) {
            context.act(Action::Progress(ProgressAction::End));
            self.grace = None;
            self.begin_drain(context);
        }
        self.advance_drain(context);
        self.advance_dismissal(context)
    }

    /// Whether the session has an end, and need wait neither for its ranks nor for a round.
    fn is_done_with_ranks(&self, context: &Context) -> bool {
        let Some(end) = &self.end else { return false };
        let must_wait = match self.phase {
            // A rank may fail before the last node has answered, and the others' output still counts.
            SessionPhase::Starting(_) => self.grace.is_some(),
            SessionPhase::Running => {
                let is_in_grace = self.grace.is_some_and(|grace| context.now() < grace.until);
                let may_commit = self.rounds.outlasts(end) && !context.lease_was_lost;
                (is_in_grace && self.state.living_rank_count() > 0) || may_commit
            }
            SessionPhase::Draining(_) | SessionPhase::Dismissing(_) => return false,
        };
        !must_wait || context.interrupts == Interrupts::Insisted
    }

    fn on_proxy_update(&mut self, update: ProxyUpdate, context: &mut Context) {
        match (update, &self.phase) {
            (ProxyUpdate::Message(node, message), _) => self.on_message(node, message, context),
            (ProxyUpdate::Lost(spare, problem), _) if is_spare(spare) => {
                self.on_round_input(Input::Lost(spare, problem), context);
            }
            (ProxyUpdate::Lost(node, problem), SessionPhase::Starting(_)) => {
                self.on_lost_in_startup(node, problem, context);
            }
            (ProxyUpdate::Lost(node, problem), SessionPhase::Running) => self.on_node_lost(node, problem, context),
            (ProxyUpdate::Lost(node, problem), SessionPhase::Draining(_)) => {
                self.on_lost_in_drain(node, problem, context);
            }
            (ProxyUpdate::Lost(..), SessionPhase::Dismissing(_)) => {}
            (ProxyUpdate::LeaseUnconfirmed(waited), _) => {
                self.end_ranks(SessionEnd::Failed(Fault::LeaseUnconfirmed(waited)), context);
            }
            // srun and ssh complain when proxies end, which is expected now.
            (ProxyUpdate::StarterLine(line), SessionPhase::Dismissing(_)) => tracing::debug!("{line}"),
            (ProxyUpdate::StarterLine(line), _) => context.notify(Notice::FromStarter(line)),
        }
    }

    fn on_message(&mut self, node: NodeId, message: ToLauncher, context: &mut Context) {
        let input = match message {
            ToLauncher::Done(answer) => Input::Done(node, answer),
            ToLauncher::Failed(failure) => Input::Failed(node, failure),
            ToLauncher::Share(bytes) => Input::Share(node, bytes),
            ToLauncher::Heartbeat { progress, bytes, .. } => {
                let before = self.progress.insert(node, NodeProgress { work: progress, bytes });
                if before.is_some_and(|before| before.work == progress) {
                    return;
                }
                Input::Progress
            }
            // A proxy that serves no node does not speak for the job.
            ToLauncher::Job(_) | ToLauncher::Terminated if is_spare(node) => return,
            ToLauncher::Claim(names) => return self.on_claim(node, names, context),
            ToLauncher::Job(up) => return self.on_job_root_message(node, up, context),
            ToLauncher::Drained(time) => return context.history.note_drain(time),
            ToLauncher::Provider(provider) => return self.note_provider(provider, context),
            ToLauncher::Notice(text) => return self.warn_once(node, text, context),
            // Without the shield the ranks have had the signal too, and what follows is up to them.
            ToLauncher::Terminated if self.state.job.world.shield_sigterm && context.takes_checkpoints() => {
                return self.force_stop(StopReason::Sigterm, context);
            }
            ToLauncher::Terminated | ToLauncher::Lost(_) | ToLauncher::Fetch(_) | ToLauncher::HasFetched(_) => return,
        };
        self.on_step_input(input, context);
    }

    fn on_step_input(&mut self, input: Input, context: &mut Context) {
        match self.phase {
            SessionPhase::Starting(_) => self.on_startup_input(input, context),
            SessionPhase::Running => self.on_round_input(input, context),
            SessionPhase::Draining(_) => self.on_drain_input(input, context),
            SessionPhase::Dismissing(_) => {}
        }
    }

    fn note_provider(&mut self, provider: ProviderInUse, context: &mut Context) {
        if self.provider.as_ref().is_none_or(|known| known.name != provider.name) {
            context.notify(Notice::Network(provider.clone()));
            self.provider = Some(provider);
        }
    }

    fn warn_once(&mut self, node: NodeId, text: String, context: &mut Context) {
        if self.warnings.insert(text.clone()) {
            context.notify(Notice::FromNode { host: self.proxies.host(node), text });
        }
    }

    /// Checkpoints and stops the job as soon as can be.
    pub fn force_stop(&mut self, reason: StopReason, context: &mut Context) {
        if !context.requests.force_stop(reason, context.now()) || self.end.is_some() {
            return;
        }
        if self.is_before_ranks_run() {
            context.notify(Notice::StoppingBeforeStart(reason));
            self.end = Some(SessionEnd::Stopped { forced: true });
            return;
        }
        context.notify(Notice::Stopping(reason));
        self.rounds.stop_job_if_in_time();
        self.cancel_move(Problem::StopComesFirst, context);
    }

    fn show_progress(&self, context: &mut Context) {
        let (activity, expected_bytes) = match (&self.phase, &context.history.latest, self.rounds.round()) {
            (SessionPhase::Starting(startup), Some(latest), _) => {
                (Activity::Startup(startup.step()), latest.manifest.memory_bytes)
            }
            (SessionPhase::Running, _, Some(round)) => (Activity::Round(round.phase()), round.resident_bytes()),
            _ => return,
        };
        let bytes = self.progress.values().map(|progress| progress.bytes).sum();
        context.act(Action::Progress(ProgressAction::Update { activity, bytes, expected_bytes }));
    }
}
