//! From one session to the next: whether a failure is rolled back, and where the job then goes on.

use super::{
    action::Selection,
    context::{Context, Interrupts},
    ending::Conclusion,
    job_state::JobState,
    notice::{NoRecovery, Notice, Refusal},
    opening::SessionStart,
    placement::Placement,
    problem::Fault,
    session::SessionOptions,
};
use crate::job::Host;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

/// The time that a restart itself may take, in judging how far the job has got since.
const RESTART_ALLOWANCE: Duration = Duration::from_secs(1800);

/// A session that has failed, and whose ranks will never run again.
#[derive(Debug)]
pub struct FailedSession {
    fault: Fault,
    lost_hosts: BTreeSet<String>,
    since: Instant,
}

impl FailedSession {
    pub fn new(fault: Fault, lost_hosts: BTreeSet<String>, context: &mut Context) -> Self {
        context.notify(Notice::SessionFailed { fault: fault.clone(), lost_hosts: lost_hosts.clone() });
        Self { fault, lost_hosts, since: context.now() }
    }
}

#[derive(Debug)]
pub enum RecoveryDecision {
    RollBack(Selection),
    /// There is no checkpoint yet, so the job starts again from this state.
    Relaunch(Box<JobState>),
    End(Conclusion),
}

/// What is remembered between sessions.
#[derive(Debug, Default)]
pub struct Recovery {
    placement: Option<Placement>,
    /// The job as it was before its launch, if this launcher has launched it.
    launched: Option<JobState>,
    /// The last session that ran has ended with the loss of a host.
    has_lost_host: bool,
    has_rolled_back: bool,
    /// The last failure, if it was the program's own, and until when the same one counts as a repeat.
    /// After that time the job has got well past the point where it failed.
    program_failure: Option<(Fault, Instant)>,
}

impl Recovery {
    /// Settles the next session's hosts, its checkpoint and its place in stdin.
    pub fn place(&mut self, start: &mut SessionStart, context: &mut Context) -> Result<SessionOptions, Refusal> {
        let placement = self.placement.get_or_insert_with(|| first_placement(start, context));
        let state = &mut start.state;
        placement.assign(state)?;
        match &start.images {
            None => {
                for (layout, host) in state.job.world.nodes.iter_mut().zip(state.hosts.values()) {
                    layout.host.clone_from(&host.name);
                }
                self.launched = Some(state.clone());
                context.stdin.roll_back(None);
            }
            Some(images) if context.history.is_own(images.manifest.num) => context.stdin.roll_back(Some(&state.stdin)),
            Some(_) => {
                if let Some(warning) = context.stdin.take_over(&state.stdin, start.stdin_file_length) {
                    context.notify(warning);
                }
            }
        }
        if !context.stdin.can_replay() {
            return Err(Refusal::StdinCannotBeReplayed);
        }
        context.history.latest = start.images.take();
        Ok(SessionOptions {
            is_recovery: self.has_rolled_back,
            follows_lost_host: self.has_lost_host,
            suspect_hosts: placement.suspect_hosts(),
            idle_hosts: placement.idle_hosts(),
        })
    }

    /// Each of `moves` has taken the nodes of one host to another, where they stay in later sessions.
    pub fn note_moves(&mut self, moves: Vec<(String, Host)>) {
        for (from, to) in moves {
            self.placement.iter_mut().for_each(|placement| placement.note_move(&from, &to));
        }
    }

    /// Returns `None` while a manifest is still being written, since the job may go back to that one.
    pub fn decide(&mut self, failure: &FailedSession, context: &mut Context) -> Option<RecoveryDecision> {
        let is_counted = match self.judge(failure, context) {
            Ok(is_counted) => is_counted,
            Err(reason) => return Some(RecoveryDecision::End(give_up(failure.fault.clone(), reason, context))),
        };
        let fault = failure.fault.clone();
        let latest = context.history.latest_num();
        if let Some(termination) = context.termination {
            context.notify(Notice::GaveUp { fault, reason: NoRecovery::NotWanted, latest });
            return Some(RecoveryDecision::End(Conclusion::terminated(termination, context)));
        }
        if let Some(reason) = context.requests.stop_reason() {
            context.notify(Notice::StoppingAfterFault { fault, reason, latest });
            return Some(RecoveryDecision::End(Conclusion::forced_stop()));
        }
        if context.history.is_committing() {
            let timeout = context.settings().stall_timeout();
            if context.now() - failure.since < timeout {
                return None;
            }
            context.notify(Notice::GaveUp { fault, reason: NoRecovery::NotWanted, latest });
            return Some(RecoveryDecision::End(Conclusion::refused(Refusal::PrefixSilent(timeout))));
        }
        self.roll_back(failure, is_counted, context);
        Some(match (latest, self.launched.take()) {
            (None, Some(state)) => RecoveryDecision::Relaunch(Box::new(state)),
            (latest, _) => RecoveryDecision::RollBack(latest.map_or(Selection::Requested(None), Selection::UpTo)),
        })
    }

    /// Says whether the rollback counts against `--max-restarts`, or why there is none.
    fn judge(&self, failure: &FailedSession, context: &Context) -> Result<bool, NoRecovery> {
        let allowed = context.settings().max_restarts.unwrap_or(0);
        let is_free = self.is_failed_retry(failure) || failure.fault.is_recovered_uncounted();
        let was_refused = matches!(failure.fault, Fault::Startup { refused: true, .. }) && !self.has_rolled_back;
        let ranks_were_interrupted = context.interrupts > Interrupts::None && context.termination.is_none();
        let is_hopeless = was_refused || matches!(failure.fault, Fault::LeaseUnconfirmed(_));
        if !context.takes_checkpoints() || ranks_were_interrupted || is_hopeless || (allowed == 0 && !is_free) {
            return Err(NoRecovery::NotWanted);
        }
        if let Some((earlier, until)) = &self.program_failure
            && is_the_programs(failure)
            && failure.fault.repeats(earlier)
            && context.now() < *until
        {
            return Err(NoRecovery::SameFailureAgain);
        }
        if !is_free && !context.has_restarts_left() {
            return Err(NoRecovery::RestartsUsedUp(allowed));
        }
        Ok(!is_free)
    }

    fn is_failed_retry(&self, failure: &FailedSession) -> bool {
        matches!(failure.fault, Fault::Startup { .. })
            && self.placement.as_ref().is_some_and(|placement| placement.is_failed_retry(&failure.lost_hosts))
    }

    fn roll_back(&mut self, failure: &FailedSession, is_counted: bool, context: &mut Context) {
        context.restarts += u32::from(is_counted);
        self.has_rolled_back = true;
        // A host that fails to start has run no rank, and holds no lock.
        if !matches!(failure.fault, Fault::Startup { .. }) {
            self.has_lost_host = !failure.lost_hosts.is_empty();
        }
        let lost_work = context.now() - context.history.saved_at;
        let repeats_until = context.now() + lost_work * 2 + RESTART_ALLOWANCE;
        self.program_failure = is_the_programs(failure).then(|| (failure.fault.clone(), repeats_until));
        let may_retry_a_host = !self.is_failed_retry(failure);
        if let Some(placement) = &mut self.placement {
            placement.lose(&failure.lost_hosts, may_retry_a_host);
        }
        // The lease is not about to be freed after all.
        let replies = context.requests.take_replies_after_release();
        context.reply_all(replies);
        let allowed = context.settings().max_restarts.unwrap_or(0);
        context.notify(Notice::RollingBack {
            fault: failure.fault.clone(),
            lost_hosts: failure.lost_hosts.clone(),
            to: context.history.latest_num(),
            restart: is_counted.then_some((context.restarts, allowed)),
        });
    }
}

/// When a node goes, the other ranks fail in ways that are not their own.
fn is_the_programs(failure: &FailedSession) -> bool {
    failure.fault.is_the_programs() && failure.lost_hosts.is_empty()
}

/// A launch keeps its layout, and so does a restart that was given no hosts.
fn first_placement(start: &SessionStart, context: &Context) -> Placement {
    let request = &context.request;
    let keeps_hosts = start.images.is_none() || request.hosts.is_empty();
    let assigned = if keeps_hosts { start.state.hosts.clone() } else { BTreeMap::new() };
    Placement::new(assigned, &request.hosts, &request.spare_hosts)
}

fn give_up(fault: Fault, reason: NoRecovery, context: &mut Context) -> Conclusion {
    if matches!(fault, Fault::Startup { .. }) {
        return Conclusion::refused(Refusal::NotStarted(fault, reason));
    }
    let status = fault.exit_status();
    context.notify(Notice::GaveUp { fault, reason, latest: context.history.latest_num() });
    Conclusion::exit(status)
}
