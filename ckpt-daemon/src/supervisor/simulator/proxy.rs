//! One pretended proxy. It does the launcher's steps, well or badly, and checks that they come in a lawful order.

use super::{
    program::Program,
    scenario::{NodeDisturbance, STALL_TIMEOUT, Scenario, TIMING},
    timeline::{ClusterHappening, FOR_EVER, Happening, Timeline},
};
use crate::{
    protocol::{
        message::{ToLauncher, ToProxy},
        step::{Failure, FailureKind, Step, StepAnswer, StepRequest, Stored},
    },
    supervisor::{
        action::SessionId,
        event::{Disconnection, ProxyEvent},
    },
};
use ckpt_abi::message::{Down, NodeId, Stream, Up};
use ckpt_lib::resource::MoveRole;
use ckpt_storage::{Attempt, ImageId, NodeImage};
use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    time::Duration,
};

/// Every image that has been stored.
pub type Images = HashMap<ImageId, Program>;

const MEMORY_BYTES: u64 = 4 << 20;

/// How the step under way is going to end.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Succeeds {
        at: Duration,
        shows_progress: bool,
    },
    Fails {
        at: Duration,
        kind: FailureKind,
    },
    /// It waits for the other nodes' parts of an all-gather.
    Gathers,
    WaitsForCallOff,
    Hangs,
}

pub struct Proxy {
    /// Its place in the cluster's list.
    index: usize,
    pub session: SessionId,
    /// The number by which the driver knows it.
    pub number: NodeId,
    pub node: NodeId,
    /// It serves no node: a move has started it and not yet succeeded, or has replaced it.
    pub is_spare: bool,
    pub host: String,
    pub has_ended: bool,

    is_connected: bool,
    pub is_dismissed: bool,
    pub ignores_dismissal: bool,
    /// The launcher still reads the connection.
    pub is_read: bool,
    pub is_remote: bool,
    /// Its ranks run only until this time.
    permit_until: Duration,
    /// The launcher must have given the proxy up by this time.
    pub lost_by: Option<Duration>,
    /// The launcher's messages that wait for the connection. `None` is the launcher's close.
    backlog: Vec<Option<ToProxy>>,
    /// When the last message in each direction arrives. Later ones cannot overtake it.
    last_down: Duration,
    last_up: Duration,
    /// Messages that are sent in this time, in each direction, arrive only after it.
    down_outage: Range<Duration>,
    up_outage: Range<Duration>,
    last_heard: Duration,
    next_heartbeat: Duration,
    next_wake: Duration,

    steps: VecDeque<Step>,
    fate: Option<Fate>,
    answers_wrongly: bool,
    progress: u64,
    restores: Option<ImageId>,
    attempt: Option<Attempt>,
    dumped: Option<Program>,
    is_leaving: bool,

    pub program: Option<Program>,
    /// The messages that wait while the job root is not there yet, or is suspended.
    for_job_root: Vec<Down>,
    /// When the ranks' computing was last accounted for. It is `None` while they are paused.
    pub running_since: Option<Duration>,
    /// Its ranks have been launched or resumed, and it has said so.
    pub has_run: bool,
    pub has_seen_a_round: bool,
    holds_checkpoints_until: Duration,
}

impl Proxy {
    pub fn new(index: usize, session: SessionId, number: NodeId, host: String, scenario: &Scenario) -> Self {
        let is_remote = !scenario.is_launchers_host(&host);
        Self {
            index,
            session,
            number,
            node: number,
            is_spare: false,
            host,
            has_ended: false,
            is_connected: false,
            is_dismissed: false,
            ignores_dismissal: false,
            is_read: true,
            is_remote,
            permit_until: if scenario.takes_checkpoints() { Duration::ZERO } else { FOR_EVER },
            lost_by: None,
            backlog: Vec::new(),
            last_down: Duration::ZERO,
            last_up: Duration::ZERO,
            down_outage: Range::default(),
            up_outage: Range::default(),
            last_heard: Duration::ZERO,
            next_heartbeat: Duration::ZERO,
            next_wake: Duration::ZERO,
            steps: VecDeque::new(),
            fate: None,
            answers_wrongly: false,
            progress: 0,
            restores: None,
            attempt: None,
            dumped: None,
            is_leaving: false,
            program: None,
            for_job_root: Vec::new(),
            running_since: None,
            has_run: false,
            has_seen_a_round: false,
            holds_checkpoints_until: Duration::ZERO,
        }
    }

    /// Whether any of its ranks exists, running or paused.
    pub fn has_ranks(&self) -> bool {
        !self.has_ended && self.program.as_ref().is_some_and(|program| !program.living_ranks.is_empty())
    }

    pub fn has_finished(&self) -> bool {
        self.program.as_ref().is_some_and(Program::has_finished)
    }

    /// Whether its ranks exist and have a permit, so that they may be writing the job's files.
    pub fn may_run(&self, now: Duration) -> bool {
        self.has_ranks() && now < self.permit_until
    }

    pub fn is_computing(&self, now: Duration) -> bool {
        self.may_run(now) && self.running_since.is_some()
    }

    /// Whether it has connected, and the launcher has not dismissed it.
    pub fn is_in_use(&self) -> bool {
        self.is_connected && !self.is_dismissed
    }

    pub fn is_cut_off(&self, now: Duration) -> bool {
        now < self.up_outage.end || now < self.down_outage.end
    }

    /// Holds up the messages in both directions for `time`.
    pub fn cut_off(&mut self, time: Duration, now: Duration) {
        for outage in [&mut self.up_outage, &mut self.down_outage] {
            *outage = now..outage.end.max(now + time);
        }
    }

    pub fn queue_for_proxy(&mut self, message: Option<ToProxy>, timeline: &mut Timeline) {
        assert!(!self.is_dismissed, "a message is sent on a closed connection");
        if !self.is_connected {
            return self.backlog.push(message);
        }
        let leaves_at = departure(&self.down_outage, timeline.now);
        self.last_down = self.last_down.max(leaves_at + timeline.short_delay() / 10);
        self.schedule(self.last_down, ClusterHappening::ToProxy(message), timeline);
    }

    pub fn dismiss(&mut self, timeline: &mut Timeline) {
        if !self.is_dismissed {
            self.queue_for_proxy(None, timeline);
            self.is_dismissed = true;
        }
    }

    fn schedule(&self, at: Duration, happening: ClusterHappening, timeline: &mut Timeline) {
        timeline.schedule(at - timeline.now, Happening::Cluster(self.index, happening));
    }

    fn report(&mut self, event: ProxyEvent, timeline: &mut Timeline) {
        self.last_up = self.last_up.max(departure(&self.up_outage, timeline.now) + timeline.short_delay() / 10);
        self.schedule(self.last_up, ClusterHappening::ToLauncher(event), timeline);
    }

    fn send(&mut self, message: ToLauncher, timeline: &mut Timeline) {
        self.report(ProxyEvent::Message(self.number, message), timeline);
    }

    fn send_from_ranks(&mut self, messages: impl IntoIterator<Item = Up>, timeline: &mut Timeline) {
        for message in messages {
            self.send(ToLauncher::Job(message), timeline);
        }
    }

    fn end(&mut self, timeline: &mut Timeline) {
        self.has_ended = true;
        self.report(ProxyEvent::Disconnected(self.number, Disconnection::Closed), timeline);
    }

    /// Returns what the launcher sees of it.
    pub fn handle(
        &mut self,
        happening: ClusterHappening,
        scenario: &Scenario,
        images: &mut Images,
        timeline: &mut Timeline,
    ) -> Option<ProxyEvent> {
        let mut seen = None;
        match happening {
            ClusterHappening::ToLauncher(event) => {
                let is_seen = self.is_read;
                self.is_read &= !matches!(event, ProxyEvent::Disconnected(_, Disconnection::Closed));
                return is_seen.then_some(event);
            }
            _ if self.has_ended => return None,
            ClusterHappening::Connect if self.is_dismissed => self.has_ended = true,
            ClusterHappening::Connect => {
                self.is_connected = true;
                self.last_heard = timeline.now;
                for message in std::mem::take(&mut self.backlog) {
                    self.queue_for_proxy(message, timeline);
                }
                seen = Some(ProxyEvent::Connected { node: self.number, is_remote: self.is_remote });
            }
            ClusterHappening::ToProxy(None) if self.ignores_dismissal => {}
            ClusterHappening::ToProxy(None) => self.end(timeline),
            ClusterHappening::ToProxy(Some(message)) => {
                self.last_heard = timeline.now;
                self.compute(timeline);
                self.receive(message, timeline);
            }
            ClusterHappening::Wake => {}
        }
        self.work(scenario, images, timeline);
        seen
    }

    fn receive(&mut self, message: ToProxy, timeline: &mut Timeline) {
        match message {
            ToProxy::Step(step) => {
                let may_queue = matches!(step, Step::DrainDisk(_));
                assert!(self.steps.is_empty() || may_queue, "{step:?} comes before {:?} is answered", self.steps);
                self.steps.push_back(step);
            }
            ToProxy::Heartbeat { permit_until: Some(until) } => self.permit_until = self.permit_until.max(until),
            ToProxy::CallOff if matches!(self.fate, Some(Fate::WaitsForCallOff | Fate::Gathers)) => {
                self.fate = Some(Fate::Fails { at: timeline.now, kind: FailureKind::CalledOff });
            }
            ToProxy::Shared(_) if self.fate == Some(Fate::Gathers) => {
                self.fate = Some(Fate::Succeeds { at: timeline.now, shows_progress: false });
            }
            ToProxy::Job(message) => {
                let is_launching = matches!(self.steps.front(), Some(Step::Launch(_)));
                assert!(self.running_since.is_some() || is_launching, "{message:?} is sent to a paused job root");
                self.for_job_root.push(message);
            }
            _ => {}
        }
    }

    fn tell_job_root(&mut self, timeline: &mut Timeline) {
        let Some(program) = self.program.as_mut().filter(|_| timeline.now < self.permit_until) else { return };
        let replies: Vec<_> = self.for_job_root.drain(..).flat_map(|message| program.receive(message)).collect();
        self.send_from_ranks(replies, timeline);
    }

    fn compute(&mut self, timeline: &mut Timeline) {
        let (Some(program), Some(since)) = (&mut self.program, &mut self.running_since) else { return };
        let ran_for = timeline.now.min(self.permit_until).checked_sub(*since);
        *since = timeline.now;
        let messages = ran_for.map(|time| program.compute(time)).unwrap_or_default();
        self.send_from_ranks(messages, timeline);
    }

    /// Does all that is due, and makes sure of being woken for what comes next.
    fn work(&mut self, scenario: &Scenario, images: &mut Images, timeline: &mut Timeline) {
        let now = timeline.now;
        let is_changing_ranks = self.fate.is_some()
            && matches!(self.steps[0], Step::Launch(_) | Step::Restore(_) | Step::Arrive(_) | Step::Freeze(_));
        let ends_unpermitted = is_changing_ranks && now >= self.permit_until + TIMING.permit_grace();
        if !self.has_ended && (ends_unpermitted || now >= self.last_heard + TIMING.longest_reconnect()) {
            timeline.work_is_at_risk |= ends_unpermitted && !self.is_spare;
            self.end(timeline);
        }
        if self.has_ended {
            return;
        }
        self.compute(timeline);
        self.tell_job_root(timeline);
        self.work_on_steps(scenario, images, timeline);
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + TIMING.heartbeat_interval();
            self.send_heartbeat(timeline);
        }
        let step_ends = match self.fate {
            Some(Fate::Succeeds { at, .. } | Fate::Fails { at, .. }) if at > now => Some(at),
            _ => None,
        };
        let computing =
            self.program.as_ref().filter(|_| self.is_computing(now)).and_then(Program::time_to_next_message);
        let deadlines = [step_ends, computing.map(|time| now + time)];
        let wake = deadlines.into_iter().flatten().fold(self.next_heartbeat, Duration::min);
        if self.next_wake <= now || wake < self.next_wake {
            self.next_wake = wake;
            self.schedule(wake, ClusterHappening::Wake, timeline);
        }
    }

    fn send_heartbeat(&mut self, timeline: &mut Timeline) {
        let is_at_work = matches!(self.fate, Some(Fate::Succeeds { at, shows_progress: true }) if timeline.now <= at);
        self.progress += u64::from(is_at_work);
        self.send(ToLauncher::Heartbeat { sent_at: timeline.now, progress: self.progress, bytes: 0 }, timeline);
        if self.is_computing(timeline.now) && timeline.random.u32(..4) == 0 {
            self.send_from_ranks([Up::Output { rank: 0, stream: Stream::Stdout, bytes: vec![b'\n'].into() }], timeline);
        }
    }

    fn work_on_steps(&mut self, scenario: &Scenario, images: &mut Images, timeline: &mut Timeline) {
        while let Some(step) = self.steps.front() {
            let needs_permit = match step {
                Step::Launch(_) | Step::Restore(_) | Step::Arrive(_) | Step::Pause(_) | Step::Freeze(_) => {
                    self.fate.is_none()
                }
                Step::Resume(_) | Step::Switch(_) => true,
                _ => false,
            };
            if needs_permit && timeline.now >= self.permit_until {
                return;
            }
            let fate = self.fate.unwrap_or_else(|| self.begin_step(scenario, images, timeline));
            self.fate = Some(fate);
            let answer = match fate {
                Fate::Succeeds { at, .. } if at <= timeline.now => {
                    ToLauncher::Done(self.complete_step(images, timeline))
                }
                Fate::Fails { at, kind } if at <= timeline.now => {
                    ToLauncher::Failed(Failure { cause: "it broke".into(), kind })
                }
                _ => return,
            };
            self.has_run |= matches!(self.steps.pop_front(), Some(Step::Launch(_) | Step::Resume(_) | Step::Switch(_)));
            self.fate = None;
            self.send(answer, timeline);
        }
    }

    fn begin_step(&mut self, scenario: &Scenario, images: &Images, timeline: &mut Timeline) -> Fate {
        match &self.steps[0] {
            Step::SetUp(set_up) => {
                self.node = set_up.node;
                self.restores = set_up.image.as_ref().and_then(|image| image.id);
            }
            Step::Arrive(step) => {
                let id = step.image.id.expect("the node has been handed over");
                assert_eq!(id.node, self.node, "a node is given another's image");
                self.program = Some(images[&id].clone());
            }
            Step::Introduce(step) => self.is_leaving = step.role == MoveRole::Leaving,
            Step::Launch(_) => {
                self.program = Some(Program::new(self.node, scenario));
                self.running_since = Some(timeline.now);
            }
            Step::Restore(_) => {
                let id = self.restores.expect("a restart names an image");
                assert_eq!(id.node, self.node, "a node is given another's image");
                self.program = Some(images[&id].clone().restored());
            }
            Step::Prepare(step) => {
                self.attempt = Some(step.attempt);
                self.has_seen_a_round |= !step.is_move;
            }
            Step::Pause(_) if timeline.now >= self.holds_checkpoints_until => {
                if let Some(program) = self.program.as_mut().filter(|_| scenario.ranks_race_the_pause) {
                    let messages = program.compute(Duration::MAX);
                    self.send_from_ranks(messages, timeline);
                }
                self.running_since = None;
            }
            Step::Freeze(_) | Step::Drain(_) | Step::Dump(_) | Step::HandOver(_) => {
                assert!(self.running_since.is_none(), "a job root that has not paused is frozen");
            }
            _ => {}
        }
        let is_rare = matches!(self.steps[0], Step::Check(_) | Step::Restore(_) | Step::Arrive(_));
        if timeline.draws_fault(if is_rare { 6 } else { 1 }) {
            return self.draw_bad_fate(timeline);
        }
        if matches!(self.steps[0], Step::Check(_) | Step::Introduce(_)) {
            self.send(ToLauncher::Share(Default::default()), timeline);
            return Fate::Gathers;
        }
        Fate::Succeeds { at: timeline.now + timeline.short_delay(), shows_progress: false }
    }

    fn draw_bad_fate(&self, timeline: &mut Timeline) -> Fate {
        let now = timeline.now;
        let soon = now + timeline.short_delay();
        let step = &self.steps[0];
        let fate = match timeline.random.u32(..8) {
            0..2 if matches!(step, Step::Check(_) | Step::Restore(_)) => {
                Fate::Fails { at: soon, kind: FailureKind::Damage }
            }
            0..3 => Fate::Fails { at: soon, kind: FailureKind::Other },
            3 => Fate::Succeeds { at: now + timeline.between(STALL_TIMEOUT, STALL_TIMEOUT * 3), shows_progress: true },
            4 => Fate::Succeeds {
                at: now + timeline.between(STALL_TIMEOUT / 2, STALL_TIMEOUT * 4),
                shows_progress: false,
            },
            5 => Fate::WaitsForCallOff,
            _ => Fate::Hangs,
        };
        let pauses_the_job = matches!(
            step,
            Step::Pause(_) | Step::Freeze(_) | Step::Drain(_) | Step::Dump(_) | Step::HandOver(_) | Step::Store(_)
        );
        let costs_only_the_checkpoint = match fate {
            Fate::Succeeds { shows_progress: true, .. } => true,
            _ if self.is_spare => true,
            _ if matches!(step, Step::Introduce(_) | Step::CopyAhead(_) | Step::Prepare(_) | Step::DrainDisk(_)) => {
                true
            }
            Fate::Succeeds { at, .. } => pauses_the_job && at - now < STALL_TIMEOUT * 3 / 2,
            Fate::Fails { .. } | Fate::WaitsForCallOff => pauses_the_job,
            Fate::Gathers | Fate::Hangs => false,
        };
        timeline.work_is_at_risk |= !costs_only_the_checkpoint;
        fate
    }

    fn complete_step(&mut self, images: &mut Images, timeline: &Timeline) -> StepAnswer {
        match &self.steps[0] {
            _ if std::mem::take(&mut self.answers_wrongly) => match self.steps[0] {
                Step::Dump(_) => StepAnswer::Freeze(()),
                _ => StepAnswer::Dump(()),
            },
            Step::SetUp(step) => step.answer(Default::default()),
            Step::Meet(step) => step.answer(()),
            Step::Launch(step) => step.answer(()),
            Step::Check(step) => step.answer(Vec::new()),
            Step::Restore(step) => step.answer(()),
            Step::Prepare(step) => step.answer(MEMORY_BYTES),
            Step::Pause(step) => step.answer(self.running_since.and(Some(0))),
            Step::Freeze(step) => step.answer(()),
            Step::Drain(step) => step.answer(()),
            Step::Dump(step) => {
                self.dumped = self.program.clone();
                step.answer(())
            }
            Step::Resume(step) => {
                self.running_since.get_or_insert(timeline.now);
                step.answer(Duration::from_millis(50))
            }
            Step::Store(step) => {
                let id = ImageId { attempt: self.attempt.expect("the round was prepared"), node: self.node };
                images.insert(id, self.dumped.take().expect("the node was dumped"));
                let image = NodeImage { id: Some(id), stored_bytes: MEMORY_BYTES, ..NodeImage::default() };
                step.answer(Stored { image, memory_bytes: MEMORY_BYTES })
            }
            Step::Introduce(step) => step.answer(()),
            Step::CopyAhead(step) => step.answer(MEMORY_BYTES),
            Step::HandOver(step) => {
                let id = ImageId { attempt: self.attempt.expect("the round was prepared"), node: self.node };
                images.insert(id, self.program.clone().expect("the node has ranks"));
                step.answer(self.is_leaving.then(|| NodeImage { id: Some(id), ..NodeImage::default() }))
            }
            Step::Arrive(step) => step.answer(()),
            Step::Switch(step) => {
                self.running_since = Some(timeline.now);
                step.answer(())
            }
            Step::DrainDisk(step) => step.answer(Ok(())),
        }
    }

    pub fn disturb(&mut self, disturbance: NodeDisturbance, timeline: &mut Timeline) {
        if !self.is_connected || self.has_ended {
            return;
        }
        self.compute(timeline);
        let running = self.program.as_mut().filter(|_| self.running_since.is_some());
        match disturbance {
            NodeDisturbance::RankAsksForCheckpoint => {
                let message = running.and_then(Program::ask_for_checkpoint);
                self.send_from_ranks(message, timeline);
            }
            NodeDisturbance::KillRank(signal) => {
                let message = running.and_then(|program| program.kill_rank(signal as i32));
                self.send_from_ranks(message, timeline);
            }
            NodeDisturbance::RankHoldsCheckpointsOff(time) => self.holds_checkpoints_until = timeline.now + time,
            NodeDisturbance::Sigterm => self.send(ToLauncher::Terminated, timeline),
            NodeDisturbance::AnswerWrongly => self.answers_wrongly = true,
            NodeDisturbance::KillProxy => self.end(timeline),
            NodeDisturbance::KillJobRoot => self.send(ToLauncher::Lost("its job root has died".into()), timeline),
            NodeDisturbance::IgnoreDismissal => self.ignores_dismissal = !self.is_dismissed,
            NodeDisturbance::ResetConnection { reconnects_after } => {
                self.report(ProxyEvent::Disconnected(self.number, Disconnection::Broken), timeline);
                self.cut_off(reconnects_after, timeline.now);
            }
            NodeDisturbance::CutOff { .. } if self.is_cut_off(timeline.now) => {}
            NodeDisturbance::CutOff { time, still_hears } => {
                self.cut_off(time, timeline.now);
                // One direction works until the proxy leaves the connection. Permits that are sent meanwhile come late.
                let working = if still_hears { &mut self.down_outage } else { &mut self.up_outage };
                working.start += timeline.between(Duration::ZERO, TIMING.reconnect_after());
            }
        }
    }
}

/// When a message that is sent now gets on its way.
fn departure(outage: &Range<Duration>, now: Duration) -> Duration {
    if outage.contains(&now) { outage.end } else { now }
}
