//! What the job roots report, and what the end of a rank or a node means for the job.

use super::{Session, SessionEnd, SessionPhase};
use crate::{
    job::FinishedJob,
    mpi::hub::{HubError, Replies},
    protocol::message::ToProxy,
    supervisor::{
        action::{Action, OutputAction, RankOutput},
        context::{Context, Interrupts},
        notice::Notice,
        problem::{Fault, Problem},
        round::Input,
        stdin::FileId,
    },
};
use ckpt_abi::message::{Down, Exit, MpiStage, NodeId, Rank, Up};
use nix::sys::signal::Signal;
use std::time::{Duration, Instant};

/// How long ranks get to end and to deliver their last output, before their proxies are dismissed.
pub const LAST_OUTPUT: Duration = Duration::from_secs(5);
/// The peers of a killed rank or a lost node fail too, and may be heard of first.
/// For this long the launcher waits for such a cause before it blames the program.
const BLAME_DELAY: Duration = Duration::from_millis(200);
/// The wait is longer when the blame decides whether the job is rolled back.
const BLAME_DELAY_BEFORE_ROLLBACK: Duration = Duration::from_secs(2);

const KILLED: Exit = Exit::Signal(libc::SIGKILL);

/// The time that ranks get once the session's end has been decided.
#[derive(Clone, Copy, Debug)]
pub struct Grace {
    /// When the ranks that still run are killed. It is `None` once they have been, or if they are left to end.
    pub kill_at: Option<Instant>,
    /// When the proxies are dismissed, even if ranks still run.
    pub until: Instant,
}

impl Session {
    pub(super) fn on_job_root_message(&mut self, node: NodeId, message: Up, context: &mut Context) {
        let is_over = matches!(self.phase, SessionPhase::Draining(_) | SessionPhase::Dismissing(_));
        match message {
            Up::Output { rank, stream, bytes } => context.act(Action::Output(OutputAction::Write(RankOutput {
                options: self.output_options.clone(),
                rank,
                node,
                host: self.state.job.world.nodes[node as usize].host.clone(),
                stream,
                seconds: (context.now() - context.began).as_secs(),
                bytes: bytes.into_vec(),
            }))),
            Up::StdinAck(bytes) => context.stdin.acknowledge(bytes),
            Up::Notice(text) => self.warn_once(node, text, context),
            // After a failed resume, the job is about to go back to the checkpoint that is being stored.
            _ if is_over || self.rounds.has_broken_the_job() => {}
            Up::Exited { rank, exit, mpi } => self.on_rank_exit(node, rank, exit, mpi, context),
            Up::Abort { rank, code } => {
                self.fail(Fault::Aborted { host: self.proxies.host(node), rank, code }, context)
            }
            Up::SpawnFailed { rank, status } => {
                self.fail(Fault::SpawnFailed { host: self.proxies.host(node), rank, status }, context)
            }
            Up::Relay { to, packet } if self.state.hosts.contains_key(&to) => {
                self.tell_job_roots(vec![to], Down::Relay { from: node, packet }, context);
            }
            Up::Relay { .. } => {}
            Up::StepRankKilled { node, rank } => self.on_step_rank_killed(node, rank, context),
            Up::Fatal(reason) => self.fail(Fault::JobRoot { host: self.proxies.host(node), reason }, context),
            Up::CheckpointWanted if context.takes_checkpoints() => {
                context.requests.request().nodes.insert(node);
            }
            Up::CheckpointWanted => self.tell_job_roots(vec![node], Down::CheckpointOver { complete: false }, context),
            Up::Hub(request) => {
                let replies = self.state.hub.handle(node, request);
                self.send_hub_replies(replies, context);
            }
        }
    }

    fn send_hub_replies(&mut self, replies: Result<Replies, HubError>, context: &mut Context) {
        match replies {
            Ok(replies) => {
                for (nodes, reply) in replies {
                    self.tell_job_roots(nodes, Down::Hub(reply), context);
                }
            }
            Err(error) => self.fail(Fault::Deadlock { error, status: self.state.exits.status }, context),
        }
    }

    fn on_rank_exit(&mut self, node: NodeId, rank: Rank, exit: Exit, mpi: MpiStage, context: &mut Context) {
        if !self.state.exits.record(rank, exit, mpi) {
            return;
        }
        tracing::debug!("rank {rank} has ended: {exit:?}");
        let fault = Fault::RankDied { host: self.proxies.host(node), rank, exit };
        if self.end.is_some() {
            if exit == KILLED {
                self.shift_blame(fault, context);
            }
            return;
        }
        let has_died = matches!(exit, Exit::Signal(_)) || mpi == MpiStage::Initialized;
        if has_died && !self.state.job.world.survive_deaths {
            return self.fail(fault, context);
        }
        if has_died {
            context.notify(Notice::Survived(fault));
        }
        let replies = self.state.hub.rank_ended(rank, mpi == MpiStage::Finalized, false);
        self.send_hub_replies(replies, context);
    }

    /// A job that is to outlive lost ranks is rolled back. In any other, the step's failure is the script's business.
    fn on_step_rank_killed(&mut self, node: NodeId, rank: Rank, context: &Context) {
        let is_rolled_back = context.settings().max_restarts.is_some_and(|allowed| allowed > 0);
        if is_rolled_back && self.state.hosts.contains_key(&node) {
            self.fail(Fault::RankDied { host: self.proxies.host(node), rank, exit: KILLED }, context);
        }
    }

    pub(super) fn on_node_lost(&mut self, node: NodeId, problem: Problem, context: &mut Context) {
        let ranks = self.state.living_ranks_of(node);
        let fault = Fault::NodeLost { host: self.proxies.host(node), ranks: ranks.clone(), problem: problem.clone() };
        self.state.hosts.remove(&node);
        if self.end.is_some() {
            self.shift_blame(fault, context);
        } else if self.state.job.world.survive_deaths {
            context.notify(Notice::Survived(fault));
            self.proxies.send_to_all(ToProxy::NodeLost(node), context);
        } else {
            self.fail(fault, context);
        }
        self.on_round_input(Input::Lost(node, problem.clone()), context);
        self.cancel_unopened_move(problem, context);
        for rank in ranks {
            self.state.exits.record(rank, KILLED, MpiStage::Initialized);
            if self.end.is_none() {
                let replies = self.state.hub.rank_ended(rank, false, true);
                self.send_hub_replies(replies, context);
            }
        }
    }

    /// A fault after the user's interrupt is only the way in which the job ends.
    fn fail(&mut self, fault: Fault, context: &Context) {
        match context.interrupts {
            Interrupts::None => self.end_ranks(SessionEnd::Failed(fault), context),
            _ => self.end_ranks(SessionEnd::Exit(fault.exit_status()), context),
        }
    }

    /// Ends the session, unless it is ending already. Ranks that still run are killed through their job
    /// roots, so that what they have written still arrives.
    pub(super) fn end_ranks(&mut self, end: SessionEnd, context: &Context) {
        if self.end.is_some() {
            return;
        }
        let delay = match &end {
            SessionEnd::Failed(fault) if fault.is_the_programs() && context.has_restarts_left() => {
                BLAME_DELAY_BEFORE_ROLLBACK
            }
            SessionEnd::Failed(fault) if fault.is_the_programs() => BLAME_DELAY,
            _ => Duration::ZERO,
        };
        self.end = Some(end);
        if self.must_queue_messages() {
            return;
        }
        let kill_at = context.now() + delay;
        // Ranks that were sent the user's signal may be busy saving something.
        let may_kill = context.interrupts == Interrupts::None;
        self.grace = Some(Grace { kill_at: may_kill.then_some(kill_at), until: kill_at + LAST_OUTPUT });
    }

    pub(super) fn kill_ranks_if_due(&mut self, context: &mut Context) {
        let Some(grace) = &mut self.grace else { return };
        if grace.kill_at.take_if(|at| *at <= context.now()).is_some() {
            self.signal_ranks(Signal::SIGKILL, context);
        }
    }

    /// If the program has just failed and we have killed no rank yet, then `cause` made it fail.
    fn shift_blame(&mut self, cause: Fault, context: &Context) {
        if let Some(SessionEnd::Failed(fault)) = &mut self.end
            && let Some(Grace { kill_at: Some(kill_at), .. }) = &mut self.grace
            && fault.is_the_programs()
        {
            *fault = cause;
            *kill_at = context.now();
        }
    }

    /// Ends a session in which every rank has ended, and none in a way that ends the job.
    pub(super) fn finish(&mut self, context: &mut Context) {
        let status = self.state.exits.status;
        if context.takes_checkpoints() && context.interrupts == Interrupts::None && self.state.exits.ran_to_the_end() {
            let job = &self.state.job;
            let stdin = job.world.stdin_rank.map(|_| context.stdin.position()).unwrap_or_default();
            let stdin_path = stdin.file.as_ref().and_then(FileId::name).filter(|_| !stdin.is_replaced);
            context.finished = Some(FinishedJob {
                command: job.command_line(),
                status,
                ranks: Some(job.world.size()),
                variables: job.variables.clone(),
                input: stdin.digest,
                stdin_path: stdin_path.map(|path| context.folders.job_path(path).into()),
                ..FinishedJob::default()
            });
        }
        self.end = Some(SessionEnd::Exit(status));
    }
}
