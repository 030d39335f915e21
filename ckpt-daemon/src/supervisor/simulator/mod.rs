//! Drives whole jobs through the supervisor, with pretended nodes, a pretended store and a pretended clock.
//!
//! A seed decides the job, its settings, every delay and every fault. `checker` holds each run to the
//! project's promises. `CKPT_SIMULATOR_SEEDS=FIRST..END` chooses the seeds, and a single seed prints its trace.

mod checker;
mod cluster;
mod program;
mod proxy;
mod scenario;
mod store;
mod tests;
mod timeline;

use super::{
    Supervisor,
    action::{Action, CommandId, EndStep, OutputAction, RestoreOccasion, StoreAction},
    event::{Event, SessionEvent},
    notice::Refusal,
    stdin::CHUNK_BYTES,
};
use crate::protocol::command::{MoveOrder, Question};
use checker::Checker;
use cluster::Cluster;
use scenario::{Disturbance, HEARTBEAT, PrefixInOutage, Scenario};
use std::{collections::VecDeque, time::Duration};
use store::Store;
use timeline::{Happening, StoreTask, Timeline};

/// No job needs this long, with all its faults and timeouts.
const LONGEST_RUN: Duration = Duration::from_secs(900);
/// The checker learns what the supervisor means to do by asking for its status this often.
const STATUS_PERIOD: Duration = Duration::from_millis(1100);
/// A job that has not finished is resumed by up to this many launchers in all.
const LAUNCHERS: u32 = 3;

/// What the simulation of one job came to.
struct Outcome {
    /// The last launcher's result.
    result: Result<u8, Refusal>,
    /// How many events the supervisors were given.
    events: usize,
}

/// Runs launchers on one prefix until the job has finished. A broken promise panics.
fn simulate(scenario: &Scenario, coverage: &mut checker::Coverage, traces: bool) -> Outcome {
    let mut simulation = Simulation {
        scenario,
        timeline: Timeline::new(scenario),
        cluster: Cluster::new(scenario),
        store: Store::default(),
        inbox: VecDeque::new(),
        suspended_until: Duration::ZERO,
        has_rival: false,
        output_free_at: Duration::ZERO,
        failed_reads: 0,
        commands: 0,
        events: 0,
        traces,
    };
    let mut launchers = 0;
    loop {
        let result = simulation.run_launcher(coverage);
        launchers += 1;
        // A job that its first launcher finishes is submitted once more, and must not run again.
        let has_finished = result == Ok(0) && launchers > 1;
        if has_finished || launchers == LAUNCHERS || !scenario.can_be_resumed() {
            return Outcome { result, events: simulation.events };
        }
    }
}

struct Simulation<'a> {
    scenario: &'a Scenario,
    timeline: Timeline,
    cluster: Cluster,
    store: Store,
    /// The events that have reached the launcher, and that it has not handled yet.
    inbox: VecDeque<Event>,
    suspended_until: Duration,
    /// Another launcher runs the job.
    has_rival: bool,
    /// When the output that has been queued so far is written.
    output_free_at: Duration,
    /// How many reads of stdin in a row have failed.
    failed_reads: u32,
    commands: u64,
    events: usize,
    traces: bool,
}

impl Simulation<'_> {
    fn run_launcher(&mut self, coverage: &mut checker::Coverage) -> Result<u8, Refusal> {
        let began = self.timeline.now;
        let request = self.scenario.request(!self.store.checkpoints.is_empty(), self.timeline.time().wall);
        let mut checker = Checker::new(&request, self.scenario, &self.timeline, coverage);
        let mut supervisor = Supervisor::new(request, self.scenario.environment(), self.timeline.time());
        self.timeline.schedule(STATUS_PERIOD, Happening::StatusCheck);
        loop {
            while let Some(action) = supervisor.poll_action() {
                self.trace("   ->", &action);
                checker.on_action(&action, &self.timeline, &self.cluster, &self.store);
                if let Action::Exit(result) = action {
                    self.clear_up();
                    return result;
                }
                self.carry_out(action);
            }
            checker.on_idle(&self.timeline, &self.cluster, self.has_rival);
            let timeout = supervisor.poll_timeout() - self.timeline.start;
            let event = self.next_event(timeout);
            assert!(self.timeline.now - began < LONGEST_RUN, "the launcher never ends");
            self.trace("", &event);
            checker.on_event(&event, &self.timeline);
            supervisor.handle(event, self.timeline.time());
            self.events += 1;
            for disturbance in self.scenario.disturbances_after(self.events) {
                self.trace("  !!", &disturbance);
                self.disturb(disturbance);
            }
        }
    }

    fn trace(&self, mark: &str, what: &impl std::fmt::Debug) {
        if self.traces {
            println!("{:9.4} {mark} {:.240}", self.timeline.now.as_secs_f64(), format!("{what:?}"));
        }
    }

    /// Lets time pass until the launcher has something to handle.
    fn next_event(&mut self, timeout: Duration) -> Event {
        loop {
            let is_awake = self.timeline.now >= self.suspended_until;
            if is_awake && let Some(event) = self.inbox.pop_front() {
                return event;
            }
            if is_awake && self.timeline.now >= timeout {
                return Event::Timer;
            }
            match self.timeline.advance(if is_awake { timeout } else { self.suspended_until }) {
                Some(Happening::Event(event)) => self.inbox.push_back(event),
                Some(Happening::Cluster(proxy, happening)) => {
                    self.inbox.extend(self.cluster.handle(proxy, happening, &mut self.timeline));
                }
                Some(Happening::Store(task)) => self.inbox.extend(self.store.complete(task, &mut self.timeline)),
                Some(Happening::StatusCheck) => {
                    self.call(Question::Status);
                    self.timeline.schedule(STATUS_PERIOD, Happening::StatusCheck);
                }
                Some(Happening::Takeover(outage_began)) => self.take_prefix_over(outage_began),
                None => {}
            }
        }
    }

    fn call(&mut self, question: Question) {
        self.commands += 1;
        self.inbox.push_back(Event::Command(CommandId(self.commands), question));
    }

    fn disturb(&mut self, disturbance: Disturbance) {
        if disturbance.may_cost_work(self.scenario) {
            self.timeline.work_is_at_risk = true;
        }
        self.cluster.expect_no_loss();
        match disturbance {
            Disturbance::Signal(signal) => self.inbox.push_front(Event::Signal(signal)),
            Disturbance::Command { stop } if self.store.is_leased => self.call(Question::Checkpoint { stop }),
            Disturbance::Move(node, beside) if self.store.is_leased => {
                let host_of = |node| {
                    self.cluster.current().iter().find(|proxy| proxy.node == node).map(|proxy| proxy.host.clone())
                };
                let from = host_of(node).unwrap_or_default();
                let to = beside.and_then(host_of).unwrap_or(format!("new{}", self.commands));
                self.call(Question::Move(MoveOrder { from, to, user: None, accepted: Default::default() }));
            }
            Disturbance::NewHost(fault) => self.cluster.disturb_new_host(fault, &mut self.timeline),
            Disturbance::LeaseTaken if self.store.is_leased => {
                self.store.lease_was_taken = true;
                self.inbox.push_back(Event::LeaseLost);
            }
            Disturbance::Command { .. } | Disturbance::Move(..) | Disturbance::LeaseTaken => {}
            Disturbance::OutputClosed => self.inbox.push_back(Event::OutputClosed),
            Disturbance::OutputFails => self.inbox.push_back(Event::OutputFailed("disk full".into())),
            Disturbance::SuspendLauncher(time) => self.suspended_until = self.timeline.now + time,
            Disturbance::Outage(time, prefix) => self.begin_outage(time, prefix),
            Disturbance::Node(node, fault) => self.cluster.disturb(node, fault, &mut self.timeline),
        }
        if self.timeline.now < self.suspended_until {
            self.cluster.expect_no_loss();
        }
    }

    fn begin_outage(&mut self, time: Duration, prefix: PrefixInOutage) {
        let now = self.timeline.now;
        // A job that has yet to start may fail to, and two outages may add up to one that is too long.
        let proxies = self.cluster.current();
        let has_started = !proxies.is_empty() && proxies.iter().all(|proxy| proxy.is_in_use() && proxy.has_run);
        self.timeline.work_is_at_risk |= !has_started || now < self.cluster.outage_until + HEARTBEAT;
        // Messages that are held up already would arrive in the outage, which no real one lets them.
        let is_complete = proxies.iter().all(|proxy| !proxy.is_cut_off(now));
        self.cluster.begin_outage(time, &mut self.timeline);
        if prefix != PrefixInOutage::InReach {
            self.store.hang_until(now + time);
        }
        if prefix == PrefixInOutage::Taken && is_complete && time > HEARTBEAT {
            self.timeline.schedule(HEARTBEAT, Happening::Takeover(now));
        }
    }

    /// Only a launcher that is awake and has other hosts to miss can know that it is cut off.
    fn take_prefix_over(&mut self, outage_began: Duration) {
        let has_remote_proxy =
            self.cluster.current().iter().any(|proxy| proxy.is_remote && proxy.is_in_use() && proxy.has_run);
        let can_know = has_remote_proxy && self.suspended_until < outage_began.saturating_sub(HEARTBEAT / 10);
        if self.store.is_leased && can_know {
            self.store.lease_was_taken = true;
            self.has_rival = true;
            // The lease's own renewals find it out, some time after the outage.
            self.timeline.send(self.cluster.outage_until - self.timeline.now + HEARTBEAT / 2, Event::LeaseLost);
        }
    }

    fn carry_out(&mut self, action: Action) {
        let timeline = &mut self.timeline;
        let session = self.cluster.session;
        match action {
            Action::Open(action) => self.store.enqueue(StoreTask::Open(action), timeline),
            Action::Store(action) => {
                // Of two hosts, the one that has the prefix goes on alone.
                let has_local_proxy = self.cluster.current().iter().any(|proxy| !proxy.is_remote);
                let is_witness = matches!(action, StoreAction::ConfirmLease { .. }) && has_local_proxy;
                timeline.work_is_at_risk |=
                    is_witness && self.store.free_at.max(timeline.now) < self.cluster.outage_until;
                self.store.enqueue(StoreTask::Store(session, action), timeline);
            }
            Action::Proxy(action) => {
                if let Some(spawned) = self.cluster.carry_out(action, timeline) {
                    self.inbox.push_front(spawned);
                    // Spawning many starters, or a slow name server, holds the launcher up.
                    if timeline.draws_fault(1) {
                        self.suspended_until = timeline.now + scenario::STALL_TIMEOUT * 4;
                        timeline.work_is_at_risk = true;
                    }
                }
            }
            Action::Output(action) => {
                let event = match action {
                    OutputAction::Write(output) => {
                        SessionEvent::OutputWritten { node: output.node, bytes: output.bytes.len() as u64 }
                    }
                    OutputAction::Flush(round) => {
                        SessionEvent::OutputFlushed(round, timeline.io_result(Default::default()))
                    }
                    OutputAction::Restore(restore) if restore.occasion != RestoreOccasion::Rollback => return,
                    OutputAction::Restore(_) => {
                        let result = timeline.io_result(());
                        timeline.work_is_at_risk |= result.is_err() || self.output_free_at > timeline.now;
                        SessionEvent::OutputRolledBack(result)
                    }
                };
                self.queue_output(Event::Session(session, event));
            }
            Action::ReadStdin { offset } => {
                let length = timeline.random.u64(1..=CHUNK_BYTES as u64);
                let end = self.scenario.stdin_bytes.min(offset + length);
                let delay = timeline.short_delay() * 40;
                let bytes = timeline.io_result(program::input(offset..end));
                // A file is tried again, and only a long run of failures ends the job.
                self.failed_reads = if bytes.is_err() { self.failed_reads + 1 } else { 0 };
                timeline.work_is_at_risk |= self.failed_reads > if self.scenario.stdin_is_file { 2 } else { 0 };
                timeline.send(delay, Event::Stdin { offset, bytes });
            }
            Action::WatchAllocation => {
                let end = self.scenario.allocation.map(|left| timeline.time().monotonic + left);
                timeline.send(Duration::from_millis(30), Event::AllocationEnd(Ok(end)));
            }
            Action::Finish(step @ (EndStep::StoreQueue | EndStep::ReleaseLease)) => {
                self.store.enqueue(StoreTask::Finish(step), timeline);
            }
            Action::Finish(step @ EndStep::Output(_)) => self.queue_output(Event::Finished(step)),
            Action::Finish(step) => {
                let delay = timeline.io_delay();
                timeline.send(delay, Event::Finished(step));
            }
            Action::RefreshAllocation | Action::GuardBatchShell | Action::PrintDryRun(_) | Action::Progress(_) => {}
            Action::Notify(_) | Action::Reply(..) | Action::Exit(_) => {}
        }
    }

    /// Sends `event` once the output before it has been written.
    fn queue_output(&mut self, event: Event) {
        let delay = self.timeline.io_delay();
        let is_rollback = matches!(event, Event::Session(_, SessionEvent::OutputRolledBack(_)));
        self.timeline.work_is_at_risk |= is_rollback && delay >= scenario::STALL_TIMEOUT / 2;
        self.output_free_at = self.output_free_at.max(self.timeline.now) + delay;
        self.timeline.send(self.output_free_at - self.timeline.now, event);
    }

    /// The launcher has ended. The next one starts after its proxies have noticed.
    fn clear_up(&mut self) {
        self.inbox.clear();
        self.has_rival = false;
        self.timeline.skip(Duration::from_secs(100));
        self.cluster.remove_proxies();
        self.store.forget_launcher();
    }
}
