//! Holds one launcher to the project's promises. It sees only events, actions and the pretended world.

use super::{cluster::Cluster, scenario::Scenario, store::Store, timeline::Timeline};
use crate::{
    job::{EXIT_STOPPED, Request},
    protocol::{
        command::Question,
        message::{ToLauncher, ToProxy},
        step::Step,
    },
    supervisor::{
        action::{Action, CommandId, EndStep, OpenAction, ProxyAction, Selection, StoreAction},
        event::{Event, Opened, ProxyEvent, SessionEvent},
        job_state::Checkpoint,
        notice::{FailureReason, JobStage, JobStatus, Notice, Refusal, Reply},
    },
};
use ckpt_abi::message::Exit;
use ckpt_abi::message::NodeId;
use nix::sys::signal::Signal;
use std::{
    collections::{BTreeSet, HashMap},
    mem::Discriminant,
    time::{Duration, SystemTime},
};

/// While no rank computes, the user hears something at least this often. The default timeout is 120 s.
const LONGEST_SILENCE: Duration = Duration::from_secs(130);
/// A request is tried, or tried again, within this time.
const LONGEST_DELAY: Duration = Duration::from_secs(1);
const FORCED_STOP_TRIES: u32 = 3;

/// Counts how often each kind of notice was given, to show what the seeds have reached.
#[derive(Default)]
pub struct Coverage(HashMap<Discriminant<Notice>, (Notice, u64)>);

impl Coverage {
    pub fn count(&self, wanted: impl Fn(&Notice) -> bool) -> u64 {
        self.0.values().filter(|(example, _)| wanted(example)).map(|(_, count)| count).sum()
    }

    pub fn lines(&self) -> BTreeSet<String> {
        let name =
            |notice: &Notice| format!("{notice:?}").chars().take_while(char::is_ascii_alphabetic).collect::<String>();
        self.0.values().map(|(example, count)| format!("{:<24}{count:>10}", name(example))).collect()
    }
}

pub struct Checker<'a> {
    scenario: &'a Scenario,
    coverage: &'a mut Coverage,
    deadline: Option<SystemTime>,
    has_timeout: bool,
    /// The job has survived a rank's death under an earlier launcher, which decides its status.
    had_dead_rank: bool,
    /// The commands that wait, and when each came.
    commands: HashMap<CommandId, (Question, SystemTime)>,
    /// A checkpoint has been asked for, and no round has begun since.
    request_is_open: bool,
    /// A SIGTERM has demanded a stop, when this many checkpoints had failed.
    failures_at_sigterm: Option<u32>,
    /// The latest session's proxies that have been told to end one by one.
    dismissed: BTreeSet<NodeId>,
    failures: u32,
    /// There must be no further session, for this reason.
    must_not_start: Option<&'static str>,
    /// The user has been told that the job is stopped.
    was_declared_stopped: bool,
    /// The checkpoint that was last committed or restored.
    latest: Option<u64>,
    committing: Option<u64>,
    /// This checkpoint is durable, and the user has not been told.
    unannounced: Option<u64>,
    has_started_ranks: bool,
    has_warned_of_proxies: bool,
    has_opened_prefix: bool,
    has_given_prefix_up: bool,
    has_requeued: bool,
    has_lost_output: bool,
    last_sign_of_life: Duration,
}

impl<'a> Checker<'a> {
    pub fn new(request: &Request, scenario: &'a Scenario, timeline: &Timeline, coverage: &'a mut Coverage) -> Self {
        Self {
            scenario,
            coverage,
            deadline: request.deadline.filter(|_| scenario.takes_checkpoints()),
            has_timeout: request.timeout.is_some(),
            had_dead_rank: false,
            commands: HashMap::new(),
            request_is_open: false,
            failures_at_sigterm: None,
            dismissed: BTreeSet::new(),
            failures: 0,
            must_not_start: None,
            was_declared_stopped: false,
            latest: None,
            committing: None,
            unannounced: None,
            has_started_ranks: false,
            has_warned_of_proxies: false,
            has_opened_prefix: false,
            has_given_prefix_up: false,
            has_requeued: false,
            has_lost_output: false,
            last_sign_of_life: timeline.now,
        }
    }

    pub fn on_event(&mut self, event: &Event, timeline: &Timeline) {
        match event {
            Event::Command(id, question) => {
                self.commands.insert(*id, (question.clone(), timeline.time().wall));
                self.request_is_open |= matches!(question, Question::Checkpoint { .. });
            }
            Event::Signal(Signal::SIGUSR1 | Signal::SIGALRM) => {
                self.request_is_open = self.scenario.takes_checkpoints()
            }
            Event::Signal(Signal::SIGTERM) if self.scenario.stops_on_sigterm() => self.expect_stop(),
            // The word of a proxy that may have been given up need not count, nor that of one which a move has replaced.
            Event::Session(_, SessionEvent::Proxy(ProxyEvent::Message(proxy, ToLauncher::Terminated)))
                if self.scenario.stops_on_sigterm() && !timeline.work_is_at_risk && !self.dismissed.contains(proxy) =>
            {
                self.expect_stop();
            }
            Event::Signal(Signal::SIGINT | Signal::SIGQUIT | Signal::SIGTERM) => {
                self.must_not_start = Some("an interrupt")
            }
            Event::OutputClosed | Event::OutputFailed(_) => self.has_lost_output = true,
            Event::LeaseLost => self.must_not_start = Some("the loss of the lease"),
            Event::Opened(Ok(Opened::Checkpoint { checkpoint, .. })) => {
                self.latest = Some(checkpoint.manifest.num);
                self.had_dead_rank = checkpoint.state.exits.status != 0;
            }
            Event::Opened(_) => self.has_opened_prefix = true,
            Event::Committed(result) => {
                let num = self.committing.take().filter(|_| result.is_ok());
                self.latest = num.or(self.latest);
                self.unannounced = num;
            }
            _ => {}
        }
    }

    fn expect_stop(&mut self) {
        self.failures_at_sigterm = Some(self.failures);
        self.must_not_start = Some("SIGTERM");
    }

    /// Call it when the supervisor has no more actions.
    pub fn on_idle(&mut self, timeline: &Timeline, cluster: &Cluster, has_rival: bool) {
        assert_eq!(self.unannounced, None, "a durable checkpoint is not announced");
        let now = timeline.now;
        let old_ranks_run = cluster.earlier().iter().any(|proxy| proxy.may_run(now));
        assert!(
            !(old_ranks_run && cluster.current().iter().any(|proxy| proxy.has_ranks())),
            "two copies of the job run"
        );
        for proxy in cluster.current() {
            assert!(!(has_rival && proxy.may_run(now)), "ranks run although another launcher has the job");
            let is_overdue = proxy.is_in_use() && proxy.lost_by.is_some_and(|time| now > time);
            assert!(!is_overdue, "a node that alone is cut off is not given up in time");
        }
        if cluster.current().iter().any(|proxy| proxy.is_computing(now) && !proxy.is_dismissed) {
            assert!(!self.was_declared_stopped, "a job runs after it was said to be stopped");
            self.last_sign_of_life = timeline.now;
        }
        assert!(timeline.now - self.last_sign_of_life < LONGEST_SILENCE, "the launcher hangs in silence");
    }

    pub fn on_action(&mut self, action: &Action, timeline: &Timeline, cluster: &Cluster, store: &Store) {
        match action {
            Action::Proxy(ProxyAction::Start(_)) => self.dismissed.clear(),
            Action::Proxy(ProxyAction::Dismiss(proxy)) => drop(self.dismissed.insert(*proxy)),
            _ => {}
        }
        match action {
            Action::Proxy(ProxyAction::Start(_)) => {
                assert_eq!(self.must_not_start, None, "the job is started after it was to end");
                assert_eq!(self.committing, None, "the job is started while a manifest is being written");
            }
            Action::Proxy(ProxyAction::Send(_, ToProxy::Step(step @ (Step::Launch(_) | Step::Restore(_))))) => {
                let old_ranks_run = cluster.earlier().iter().any(|proxy| proxy.may_run(timeline.now));
                assert!(!old_ranks_run, "ranks are started while their old copies run");
                assert!(store.finished.is_none(), "files change while the job is noted as finished");
                let starts_afresh = matches!(step, Step::Launch(_));
                assert!(!starts_afresh || self.latest.is_none(), "the job starts afresh although it has a checkpoint");
                self.has_started_ranks = true;
            }
            &Action::Open(OpenAction::Checkpoint(Selection::UpTo(num))) => {
                assert_eq!(Some(num), self.latest, "the rollback is not to the latest checkpoint");
                assert_eq!(self.committing, None, "the rollback does not wait for a manifest that is being written");
            }
            Action::Store(StoreAction::Begin(_)) => self.request_is_open = false,
            Action::Store(StoreAction::Commit(_, checkpoint)) => self.check_commit(checkpoint, cluster),
            Action::Store(StoreAction::NoteFinished(_)) => {
                assert!(!self.has_lost_output, "a job that has lost output is noted as finished");
                let has_ranks = cluster.current().iter().any(|proxy| proxy.has_ranks() && !proxy.is_dismissed);
                assert!(!has_ranks, "a running job is noted as finished");
            }
            Action::Notify(notice) => self.on_notice(notice, timeline, store),
            Action::Reply(id, reply) => self.check_reply(*id, reply, store),
            Action::Finish(EndStep::Requeue) => self.has_requeued = true,
            Action::Exit(result) => self.check_exit(result, timeline, cluster, store),
            _ => {}
        }
    }

    /// A manifest must describe one moment of the whole job, and build on the latest checkpoint.
    fn check_commit(&mut self, checkpoint: &Checkpoint, cluster: &Cluster) {
        let Checkpoint { manifest, state } = checkpoint;
        assert_eq!(manifest.parent, self.latest, "a checkpoint does not build on the latest");
        assert_eq!(self.committing.replace(manifest.num), None, "two manifests are written at once");
        let ids: Vec<_> = manifest.nodes.iter().map(|image| image.id.expect("an image has a name")).collect();
        assert!(ids.iter().map(|id| id.node).eq(state.living_nodes()), "the images are not those of the living nodes");
        for id in &ids {
            assert_eq!(id.attempt, ids[0].attempt, "the images are of different rounds");
            let ranks = &cluster.images[id].living_ranks;
            assert_eq!(*ranks, state.living_ranks_of(id.node), "the job record and an image disagree on the ranks");
        }
        let has_dead_rank = state.exits.ended.values().any(|&exit| exit != Exit::Code(0));
        assert!(!has_dead_rank || state.job.world.survive_deaths, "a job that has failed is saved");
    }

    fn on_notice(&mut self, notice: &Notice, timeline: &Timeline, store: &Store) {
        self.coverage.0.entry(std::mem::discriminant(notice)).or_insert_with(|| (notice.clone(), 0)).1 += 1;
        self.last_sign_of_life = timeline.now;
        match notice {
            Notice::CheckpointComplete(summary) => {
                assert_eq!(
                    self.unannounced.take(),
                    Some(summary.num),
                    "a checkpoint is announced before it is durable"
                );
                assert!(store.checkpoints.contains_key(&summary.num));
                if summary.job_stopped {
                    self.was_declared_stopped = true;
                    self.must_not_start = Some("a stop");
                }
            }
            Notice::CheckpointFailed(failure) => {
                self.failures += 1;
                self.request_is_open &= !matches!(failure.reason, FailureReason::Stuck(_));
            }
            Notice::MoveFailed(failure) => self.request_is_open &= !matches!(failure.reason, FailureReason::Stuck(_)),
            Notice::RoundStillStuck(_) => self.request_is_open = false,
            Notice::RollingBack { .. } => {
                assert!(timeline.work_is_at_risk, "a failed checkpoint has cost the job its work")
            }
            Notice::LeaseLeftToExpire(_) | Notice::Ended(Err(Refusal::PrefixSilent(_))) => {
                self.has_given_prefix_up = true
            }
            // The lease may be taken after an interrupt has ended the wait for it.
            Notice::Terminating(_) if !self.has_opened_prefix => self.has_given_prefix_up = true,
            Notice::ProxiesRemain { .. } => self.has_warned_of_proxies = true,
            _ => {}
        }
    }

    fn check_reply(&mut self, id: CommandId, reply: &Reply, store: &Store) {
        let (question, asked_at) = self.commands.remove(&id).expect("a command is answered once");
        match (&question, reply) {
            (Question::Status, Reply::Status(status)) => self.check_plans(status, asked_at),
            (Question::Checkpoint { stop }, Reply::Complete(summary)) => {
                assert!(summary.job_stopped || !stop, "a job that was to stop goes on");
                // Retention may have removed it since.
                let taken_at = store.checkpoints.get(&summary.num).map(|checkpoint| checkpoint.manifest.time);
                let is_fresh = summary.job_stopped || taken_at.is_none_or(|time| time >= asked_at);
                assert!(is_fresh, "a command is given a checkpoint from before it asked");
            }
            (Question::Checkpoint { .. }, Reply::Failed(_) | Reply::Blocked(_) | Reply::JobEndedFirst) => {}
            (Question::Move(_), Reply::Moved(_) | Reply::MoveFailed(_) | Reply::Blocked(_) | Reply::JobEndedFirst) => {}
            _ => panic!("{reply:?} is no answer to {question:?}"),
        }
    }

    /// A job that runs with no round under way must be about to begin one, if one is owed.
    fn check_plans(&self, status: &JobStatus, now: SystemTime) {
        if status.stage != JobStage::Running || status.until_next_checkpoint.is_some_and(|left| left <= LONGEST_DELAY) {
            return;
        }
        assert!(!self.request_is_open, "a request for a checkpoint is lost");
        let has_tries_left = |failures_before| self.failures - failures_before < FORCED_STOP_TRIES;
        assert!(!self.failures_at_sigterm.is_some_and(has_tries_left), "the stop for SIGTERM is lost");
        let is_past_deadline = self.deadline.is_some_and(|deadline| now > deadline + LONGEST_DELAY);
        assert!(!(is_past_deadline && has_tries_left(0)), "the stop for the time limit is lost");
    }

    fn check_exit(&self, result: &Result<u8, Refusal>, timeline: &Timeline, cluster: &Cluster, store: &Store) {
        assert!(self.commands.is_empty(), "commands are left without an answer: {:?}", self.commands);
        assert!(!cluster.has_running_starters(), "a starter outlives its launcher");
        assert!(!store.is_leased || self.has_given_prefix_up, "the lease is kept in silence");
        let has_left_ranks =
            cluster.proxies.iter().any(|proxy| proxy.may_run(timeline.now)) && self.scenario.takes_checkpoints();
        assert!(!has_left_ranks || self.has_warned_of_proxies, "ranks are left running in silence");
        let has_gone_well = matches!(result, Ok(0 | EXIT_STOPPED));
        let may_fail = timeline.work_is_at_risk || self.has_timeout || self.had_dead_rank;
        assert!(has_gone_well || may_fail, "the job ends with {result:?}, and nothing has harmed it");
        if *result == Ok(0) {
            let has_run_to_its_end =
                self.has_started_ranks && cluster.current().iter().all(|proxy| proxy.has_finished());
            assert!(has_run_to_its_end || store.finished.is_some(), "a job that has not finished exits with 0");
        }
        let is_stopped = *result == Ok(EXIT_STOPPED);
        if is_stopped && cluster.current().iter().any(|proxy| proxy.has_seen_a_round) {
            assert!(self.was_declared_stopped || timeline.work_is_at_risk, "a job is stopped without a checkpoint");
        }
        assert!(
            !self.has_requeued || (is_stopped && self.scenario.requeues()),
            "a job is requeued that has not stopped"
        );
        let was_stopped_by_sigterm =
            is_stopped && self.failures_at_sigterm.is_some() && !self.scenario.has_stop_command();
        assert!(self.has_requeued || !(was_stopped_by_sigterm && self.scenario.requeues()), "the requeue is lost");
    }
}
