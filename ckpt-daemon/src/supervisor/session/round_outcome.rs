//! What follows from a round: the notices, the replies, further tries, and the end of a job that is to stop.

use super::{Session, SessionEnd, rounds::ActiveRound};
use crate::supervisor::{
    action::{Action, ProgressAction, StoreAction},
    context::Context,
    notice::{CheckpointFailure, CheckpointSummary, FailureReason, Notice, Reply, StuckRound},
    problem::{Fault, NodeProblem, Problem},
    requests::CheckpointRequest,
    round::{JobCondition, RoundOutcome},
};
use ckpt_abi::message::{Down, Rank};
use std::time::Duration;

/// The bounds of the wait before a round that a rank has held off is tried again.
const SHORTEST_RETRY_DELAY: Duration = Duration::from_millis(10);
const LONGEST_RETRY_DELAY: Duration = Duration::from_millis(500);

impl Session {
    pub(super) fn conclude_round(&mut self, outcome: RoundOutcome, job: JobCondition, context: &mut Context) {
        let Some(mut round) = self.rounds.current.take() else { return };
        self.rounds.left_job_paused = job != JobCondition::Running;
        context.act(Action::Progress(ProgressAction::End));
        let is_asked_to_stop = round.request.stop;
        let summary = round.open.as_ref().and_then(|open| open.summary);
        let job_goes_on = job == JobCondition::Running && self.end.is_none();
        match (outcome, summary) {
            (RoundOutcome::Complete | RoundOutcome::Held(_), None) if round.moving.is_some() => {
                // A move that a rank has held off ends only if the job cannot be resumed.
                match &job {
                    JobCondition::Broken(problems) => {
                        let fault = Fault::NotResumed {
                            problems: self.proxies.locate(problems.clone()),
                            checkpoint_complete: false,
                        };
                        self.report_failure(&mut round, FailureReason::JobFailed(fault), context);
                    }
                    _ => self.report_move(&round, context),
                }
            }
            (_, Some(summary)) => {
                let summary = CheckpointSummary { job_stopped: job == JobCondition::Stopped, ..summary };
                self.on_round_complete(&mut round, summary, context);
            }
            (RoundOutcome::Held(rank), None) => self.on_round_held(&mut round, rank, context),
            (RoundOutcome::Failed(problems), None) => {
                let reason = FailureReason::Problems { problems: self.proxies.locate(problems), job_goes_on };
                self.report_failure(&mut round, reason, context);
            }
            (RoundOutcome::Complete, None) => unreachable!("a round is complete only once its manifest is durable"),
        }
        if summary.is_none() {
            abandon(&round, context);
        }
        let pause = summary.map_or(context.now() - round.began, |summary| summary.pause);
        if round.moving.is_none() {
            self.schedule_next_round(round.began, pause, context);
        }
        let end = match job {
            JobCondition::Running => return,
            JobCondition::Stopped => SessionEnd::Stopped { forced: !is_asked_to_stop },
            JobCondition::Broken(problems) => {
                let problems = self.proxies.locate(problems);
                SessionEnd::Failed(Fault::NotResumed { problems, checkpoint_complete: summary.is_some() })
            }
        };
        self.end.get_or_insert(end);
    }

    fn on_round_complete(&mut self, round: &mut ActiveRound, summary: CheckpointSummary, context: &mut Context) {
        context.announce_checkpoint(summary);
        let request = std::mem::take(&mut round.request);
        if summary.job_stopped {
            // A failure that came after the dump has cost nothing, and the stop stands.
            self.end.take_if(|end| matches!(end, SessionEnd::Failed(_)));
            // Nothing has happened since this checkpoint, so it serves later requests too.
            let later = context.requests.take_pending();
            for command in request.commands.into_iter().chain(later.commands) {
                context.requests.reply_after_release(command, Reply::Complete(summary));
            }
            return;
        }
        for command in request.commands {
            context.requests.reply_after_retention(summary.num, command, Reply::Complete(summary), context.now());
        }
        self.tell_job_roots(request.nodes.into_iter().collect(), Down::CheckpointOver { complete: true }, context);
    }

    /// Tries again, ever less often, until the rank has held out for the whole timeout.
    fn on_round_held(&mut self, round: &mut ActiveRound, rank: Rank, context: &mut Context) {
        let held_since = *round.request.held_since.get_or_insert(round.began);
        let waited = context.now() - held_since;
        let timeout = self.state.settings.stall_timeout();
        if waited >= timeout {
            let problems = self.proxies.locate(vec![(self.state.node_of(rank), Problem::HeldOff(rank, timeout))]);
            return self.report_failure(round, FailureReason::Problems { problems, job_goes_on: true }, context);
        }
        let delay = (waited / 8).clamp(SHORTEST_RETRY_DELAY, LONGEST_RETRY_DELAY);
        context.requests.put_back(std::mem::take(&mut round.request), context.now() + delay);
    }

    /// Tells everybody who waits for the round that it has failed, unless they have been told.
    fn report_failure(&mut self, round: &mut ActiveRound, reason: FailureReason, context: &mut Context) {
        if round.has_reported_failure {
            return;
        }
        round.has_reported_failure = true;
        if let Some(moving) = &round.moving {
            return moving.report_failure(reason, context);
        }
        let next_num = context.history.latest_num().map_or(0, |num| num + 1);
        let num = round.open.as_ref().map_or(next_num, |open| open.begun.attempt.num);
        let failure = CheckpointFailure { num, reason };
        context.notify(Notice::CheckpointFailed(failure.clone()));
        let request = std::mem::take(&mut round.request);
        for command in request.commands {
            let reply = Reply::Failed(failure.clone());
            match self.end {
                Some(_) => context.requests.reply_after_release(command, reply),
                None => context.reply(command, reply),
            }
        }
        if round.serves_forced_stop {
            context.requests.forced_stop_failed(context.now());
        }
        self.tell_job_roots(request.nodes.into_iter().collect(), Down::CheckpointOver { complete: false }, context);
    }

    /// The round has failed, and nodes that hang keep it from ending.
    pub(super) fn on_round_stuck(&mut self, late: Vec<NodeProblem>, are_hung: bool, context: &mut Context) {
        let job_is_paused = self.rounds.has_paused_the_job();
        let Some(mut round) = self.rounds.current.take() else { return };
        let late_nodes: Vec<_> = late.iter().filter_map(|(node, _)| *node).collect();
        let stuck = StuckRound { late: self.proxies.locate(late), job_is_paused };
        if round.has_reported_failure {
            context.notify(Notice::RoundStillStuck(stuck.clone()));
        }
        // The ranks are answered once the round is back in its place, which decides whether messages must wait.
        let asking_nodes = std::mem::take(&mut round.request.nodes);
        self.report_failure(&mut round, FailureReason::Stuck(stuck.clone()), context);
        self.rounds.current = Some(round);
        self.tell_job_roots(asking_nodes.into_iter().collect(), Down::CheckpointOver { complete: false }, context);
        self.turn_waiting_requests_away(&stuck, context);
        if are_hung && context.has_restarts_left() {
            self.unfit.extend(late_nodes);
            self.end.get_or_insert(SessionEnd::Failed(Fault::Hung(stuck.late)));
        }
    }

    /// The next round may never begin, so neither commands nor ranks are left to wait for it.
    fn turn_waiting_requests_away(&mut self, stuck: &StuckRound, context: &mut Context) {
        for (command, _) in std::mem::take(&mut context.requests.moves) {
            context.reply(command, Reply::Blocked(stuck.clone()));
        }
        let Some(waiting) = context.requests.pending_mut().map(std::mem::take) else { return };
        for command in waiting.commands {
            context.reply(command, Reply::Blocked(stuck.clone()));
        }
        self.tell_job_roots(waiting.nodes.into_iter().collect(), Down::CheckpointOver { complete: false }, context);
    }

    /// The session is over, and takes the round under way with it.
    pub(super) fn drop_round(&mut self, context: &mut Context) {
        if let Some(request) = context.requests.pending_mut() {
            request.nodes.clear();
        }
        let Some(mut round) = self.rounds.current.take() else { return };
        abandon(&round, context);
        // A stop is still wanted after a recovery.
        if round.request.stop {
            let commands = std::mem::take(&mut round.request.commands);
            let request = CheckpointRequest { commands, stop: true, ..CheckpointRequest::default() };
            context.requests.put_back(request, context.now());
        }
        let reason = match &self.end {
            Some(SessionEnd::Failed(fault)) => FailureReason::JobFailed(fault.clone()),
            _ => FailureReason::JobEnded,
        };
        self.report_failure(&mut round, reason, context);
    }
}

/// Removes what a move or a failed round has stored.
fn abandon(round: &ActiveRound, context: &mut Context) {
    if let Some(open) = &round.open {
        context.store(StoreAction::Abandon(open.begun.attempt));
    }
}
