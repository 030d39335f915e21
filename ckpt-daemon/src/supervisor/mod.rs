//! The launcher's whole policy, as one value that does no I/O and reads no clock.
//!
//! Make a [`Supervisor`], and then repeat: carry out each action from [`Supervisor::poll_action`], wait for
//! an event or for [`Supervisor::poll_timeout`], and call [`Supervisor::handle`]. [`Action::Exit`] is the end.
//! The `driver` does that with real sockets and disks, and the `simulator` with pretended ones.
//!
//! A launcher goes through these stages:
//!
//! ```text
//! opening ──> session ──> ending
//!    ^           │
//!    └─ recovery ┘
//! ```
//!
//! | The rule for | is in |
//! |---|---|
//! | what a command line starts | `opening` |
//! | whether `--resume` names the prefix's job | `same_job`, `input_digest` |
//! | signals | `signals` |
//! | who waits for a checkpoint or a stop | `requests` |
//! | time limits | `limits`, `round::schedule` |
//! | the steps of a launch and a restart | `session::startup` |
//! | the steps of a checkpoint | `round`, `session::rounds` |
//! | what a checkpoint's success or failure means | `session::round_outcome`, `history` |
//! | the steps of a move, and what its outcome means | `round::moving`, `session::moves` |
//! | what the end of a rank or a node means | `session::ranks` |
//! | when a node is lost, and when its ranks have surely stopped | `proxies` |
//! | an outage of the launcher's own network | `outage` |
//! | whether to roll back, and onto which hosts | `recovery`, `placement` |
//! | the launcher's own end | `ending` |

pub mod action;
mod barrier;
mod context;
mod ending;
pub mod event;
mod history;
mod input_digest;
pub mod job_state;
mod limits;
pub mod notice;
mod opening;
mod outage;
mod placement;
pub mod problem;
mod proxies;
mod recovery;
mod requests;
pub mod round;
pub mod same_job;
mod session;
mod signals;
#[cfg(test)]
mod simulator;
pub mod stdin;

pub use context::Environment;

use crate::{
    job::{EXIT_STOPPED, Request},
    protocol::command::Question,
};
use action::{Action, CommandId, Selection, SessionId};
use context::{Context, Interrupts};
use ending::{Conclusion, Ending};
use event::{Event, IoResult, Time};
use notice::{JobStage, JobStatus, Notice, Reply, Termination};
use opening::{Opening, OpeningResult, SessionStart};
use recovery::{FailedSession, Recovery, RecoveryDecision};
use session::{Session, SessionEnd, SessionResult};
use signals::SignalTarget;
use std::time::{Duration, Instant};
use stdin::ReadFailure;

/// Deadlines are checked at least this often.
const LONGEST_TICK: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct Supervisor {
    context: Context,
    stage: Stage,
    recovery: Recovery,
    last_session: SessionId,
    /// The `ckpt status` commands that wait until there is a session to describe.
    status_commands: Vec<CommandId>,
    next_tick: Instant,
}

#[derive(Debug)]
enum Stage {
    /// Finds out what the next session starts from.
    Opening(Opening),
    Session(Box<Session>),
    /// A session has failed, and a manifest that is still being written must be waited for.
    Recovering(FailedSession),
    Ending(Ending),
}

impl Supervisor {
    pub fn new(request: Request, environment: Environment, time: Time) -> Self {
        let mut context = Context::new(request, environment, time);
        let opening = Opening::first(&mut context);
        Self {
            context,
            stage: Stage::Opening(opening),
            recovery: Recovery::default(),
            last_session: SessionId::default(),
            status_commands: Vec::new(),
            next_tick: time.monotonic,
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.context.actions.pop_front()
    }

    /// When [`Event::Timer`] is due, unless another event comes first.
    pub fn poll_timeout(&self) -> Instant {
        let session_timer = match &self.stage {
            Stage::Session(session) => session.next_timer(&self.context),
            _ => None,
        };
        session_timer.map_or(self.next_tick, |timer| timer.min(self.next_tick))
    }

    pub fn handle(&mut self, event: Event, time: Time) {
        let gap = time.monotonic - self.context.now();
        self.context.time = time;
        if self.context.limits.allow_for_suspension(gap) && self.context.environment.in_slurm_job {
            self.context.act(Action::RefreshAllocation);
        }
        self.dispatch(event);
        if time.monotonic >= self.next_tick {
            self.tick();
        }
        self.answer_status_commands();
        while let Some(next) = self.advance() {
            self.stage = next;
            self.answer_status_commands();
        }
    }

    fn dispatch(&mut self, event: Event) {
        let context = &mut self.context;
        match (event, &mut self.stage) {
            (Event::Signal(signal), Stage::Opening(opening)) => {
                signals::handle(signal, SignalTarget::Opening(opening), context);
            }
            (Event::Signal(signal), Stage::Session(session)) => {
                signals::handle(signal, SignalTarget::Session(session), context);
            }
            (Event::Signal(signal), Stage::Recovering(_)) => signals::handle(signal, SignalTarget::NoRanks, context),
            (Event::Signal(signal), Stage::Ending(ending)) => ending.on_signal(signal, context),

            (Event::Command(command, Question::Status), _) => self.status_commands.push(command),
            (Event::Command(command, _), Stage::Ending(ending)) => {
                ending.on_checkpoint_command(command, context);
            }
            (Event::Command(command, Question::Checkpoint { stop }), _) => {
                let request = context.requests.request();
                request.commands.push(command);
                request.stop |= stop;
            }

            (Event::Command(command, Question::Move(order)), _) => context.requests.moves.push_back((command, order)),

            (Event::Stdin { offset, bytes: Ok(bytes) }, _) => context.stdin.receive(offset, bytes),
            (Event::Stdin { bytes: Err(cause), .. }, _) => self.on_stdin_error(cause),
            // Any program ends when its reader has gone.
            (Event::OutputClosed, _) => context.terminate(Termination::OutputClosed),
            (Event::OutputFailed(cause), _) if !context.output_was_lost => {
                context.output_was_lost = true;
                context.notify(Notice::OutputLost(cause));
            }
            (Event::AllocationEnd(Ok(end)), _) => context.limits.allocation_end = end,
            (Event::AllocationEnd(Err(cause)), _) if context.limits.deadline.is_none() => {
                context.notify(Notice::AllocationEndUnknown(cause));
            }
            (Event::LeaseLost, _) => context.terminate(Termination::LeaseLost),

            (Event::Opened(opened), Stage::Opening(opening)) => opening.on_opened(opened, context),
            (Event::Committed(result), _) => self.on_committed(result),
            (Event::Retained { num, checkpoints }, _) => self.on_retained(num, checkpoints),
            (Event::Session(id, event), Stage::Session(session)) if id == self.last_session => {
                session.handle(event, context);
            }
            (Event::Finished(step), Stage::Ending(ending)) => ending.on_finished(step),

            // These need nothing done, or answer a stage that is over.
            (Event::Timer | Event::OutputFailed(_) | Event::AllocationEnd(Err(_)), _) => {}
            (Event::Opened(_) | Event::Session(..) | Event::Finished(_), _) => {}
        }
    }

    /// The job must never take an error for the end of its input, as it would then give a wrong result.
    fn on_stdin_error(&mut self, cause: String) {
        let context = &mut self.context;
        let timeout = context.settings().stall_timeout();
        match context.stdin.read_failed(context.now(), timeout) {
            ReadFailure::First => context.notify(Notice::StdinUnreadable { cause, retried_for: Some(timeout) }),
            ReadFailure::Repeated => {}
            ReadFailure::Final => {
                context.notify(Notice::StdinUnreadable { cause, retried_for: None });
                context.terminate(Termination::StdinUnreadable);
            }
        }
    }

    /// A manifest that has been written counts, even if its round was given up meanwhile.
    fn on_committed(&mut self, result: IoResult<()>) {
        let context = &mut self.context;
        if let Err(cause) = result {
            context.history.commit_failed();
            if let Stage::Session(session) = &mut self.stage {
                session.on_commit_failed(cause, context);
            }
            return;
        }
        let Some(summary) = context.history.commit_succeeded(context.now()) else { return };
        match &mut self.stage {
            Stage::Session(session) => session.on_committed(summary, context),
            // It is too late for retention.
            Stage::Ending(_) => context.notify(Notice::CheckpointComplete(summary)),
            Stage::Opening(_) | Stage::Recovering(_) => context.announce_checkpoint(summary),
        }
    }

    fn on_retained(&mut self, num: u64, checkpoints: Option<usize>) {
        let context = &mut self.context;
        let keep = context.settings().keep;
        if let Some(warning) = checkpoints.and_then(|count| context.history.space_warning(count, keep)) {
            context.notify(warning);
        }
        let replies = context.requests.take_replies_after_retention(Some(num), context.now());
        context.reply_all(replies);
    }

    /// Checks the deadlines that need not be met exactly.
    fn tick(&mut self) {
        let context = &mut self.context;
        let now = context.now();
        self.next_tick = now + proxies::tick_period(context.settings().heartbeat()).min(LONGEST_TICK);
        if let Some(timeout) = context.request.timeout.filter(|&timeout| now - context.began >= timeout) {
            context.terminate(Termination::TimedOut(timeout));
        }
        let replies = context.requests.take_replies_after_retention(None, now);
        context.reply_all(replies);
        if let Stage::Session(session) = &mut self.stage {
            session.tick(context);
        }
    }

    /// Does what the latest event has made possible. Returns the next stage if this one is over.
    fn advance(&mut self) -> Option<Stage> {
        let context = &mut self.context;
        match &mut self.stage {
            Stage::Opening(opening) => match opening.advance(context)? {
                OpeningResult::Start(start) => Some(self.start_session(*start)),
                OpeningResult::End(conclusion) => Some(self.end(conclusion)),
            },
            Stage::Session(session) => {
                let result = session.advance(context)?;
                Some(self.after_session(result))
            }
            Stage::Recovering(failure) => match self.recovery.decide(failure, context)? {
                RecoveryDecision::RollBack(selection) => Some(Stage::Opening(Opening::checkpoint(selection, context))),
                RecoveryDecision::Relaunch(state) => Some(Stage::Opening(Opening::relaunch(state, context))),
                RecoveryDecision::End(conclusion) => Some(self.end(conclusion)),
            },
            Stage::Ending(ending) => {
                ending.advance(context);
                None
            }
        }
    }

    fn start_session(&mut self, mut start: SessionStart) -> Stage {
        let context = &mut self.context;
        if self.last_session == SessionId::default() && context.environment.in_slurm_job && context.takes_checkpoints()
        {
            context.act(Action::WatchAllocation);
            if context.settings().stops_on_sigterm() {
                context.act(Action::GuardBatchShell);
            }
        }
        let options = match self.recovery.place(&mut start, context) {
            Ok(options) => options,
            Err(refusal) => return self.end(Conclusion::refused(refusal)),
        };
        self.last_session.0 += 1;
        // A time limit may have passed already.
        self.next_tick = context.now();
        Stage::Session(Box::new(Session::start(self.last_session, start.state, options, context)))
    }

    fn after_session(&mut self, result: SessionResult) -> Stage {
        let context = &mut self.context;
        self.recovery.note_moves(result.moves);
        let conclusion = match result.end {
            SessionEnd::Exit(status) => {
                if status != 0 && context.interrupts > Interrupts::None && context.takes_checkpoints() {
                    context.notify(Notice::Interrupted { latest: context.history.latest_num() });
                }
                Conclusion::exit(status)
            }
            SessionEnd::Stopped { forced: true } => Conclusion::forced_stop(),
            SessionEnd::Stopped { forced: false } => Conclusion::exit(EXIT_STOPPED),
            SessionEnd::Refused(refusal) => Conclusion::refused(refusal),
            SessionEnd::Damaged(num, problems) => {
                context.notify(Notice::Damaged { num, problems: problems.clone() });
                return Stage::Opening(Opening::checkpoint(Selection::AfterDamage(num, problems), context));
            }
            SessionEnd::Failed(fault) => {
                return Stage::Recovering(FailedSession::new(fault, result.lost_hosts, context));
            }
        };
        self.end(conclusion)
    }

    fn end(&mut self, conclusion: Conclusion) -> Stage {
        Stage::Ending(Ending::start(conclusion, &mut self.context))
    }

    fn answer_status_commands(&mut self) {
        if self.status_commands.is_empty() {
            return;
        }
        let mut status = self.launcher_status();
        match &self.stage {
            Stage::Opening(_) | Stage::Recovering(_) => return,
            Stage::Session(session) => session.fill_status(&mut status, &self.context),
            Stage::Ending(_) => {}
        }
        for command in self.status_commands.drain(..) {
            self.context.reply(command, Reply::Status(Box::new(status.clone())));
        }
    }

    /// The status of a launcher that has no session.
    fn launcher_status(&self) -> JobStatus {
        let context = &self.context;
        let latest = context.history.latest.as_ref().map(|latest| &latest.manifest);
        JobStatus {
            provider: None,
            command: Vec::new(),
            stage: JobStage::Ending,
            phase: None,
            moving: None,
            nodes: Vec::new(),
            running_for: context.now() - context.began,
            restarts: context.restarts,
            last_checkpoint: latest.map(|manifest| (manifest.num, manifest.time)),
            until_next_checkpoint: None,
            until_stop: context.last_round().map(|due| due.saturating_duration_since(context.now())),
            work_at_risk: Duration::ZERO,
            paused_for: context.history.paused,
        }
    }
}
