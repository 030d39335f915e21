//! One session's proxies: when a node is lost, and when its ranks have surely stopped.
//!
//! A proxy lets its ranks run only on a *permit*, which the launcher renews in answer to its heartbeats.
//! So a proxy that cannot be seen to end is *fenced*: it gets no further permit, and the last one is waited out.

mod numbers;
mod spares;

pub use numbers::is_spare;

use super::{
    action::ProxyAction,
    context::Context,
    event::{Disconnection, ProxyEvent, StarterInfo},
    outage::{HostsInUse, OutageVerdict, OutageWatch},
    problem::{HostProblems, NodeProblem, Problem},
};
use crate::{
    job::Host,
    protocol::{
        message::{ToLauncher, ToProxy},
        step::StepKind,
        timing::Timing,
    },
};
use ckpt_abi::message::NodeId;
use numbers::ProxyNumbers;
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    process::ExitStatus,
    time::{Duration, Instant},
};

/// How many of a starter's last lines are kept, to explain its failure.
const KEPT_LINES: usize = 5;
/// The status with which ssh exits when its own connection fails.
const SSH_FAILED: i32 = 255;

/// How often [`ProxySet::tick`] must be called.
pub fn tick_period(heartbeat: Duration) -> Duration {
    (heartbeat / 16).min(Duration::from_millis(250))
}

/// What a [`ProxyEvent`] means for the session.
#[derive(Debug)]
pub enum ProxyUpdate {
    Message(NodeId, ToLauncher),
    Lost(NodeId, Problem),
    /// The prefix has been silent for this long, and there will be no further permit.
    LeaseUnconfirmed(Duration),
    /// A starter has written a line that the user should see.
    StarterLine(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Connection {
    Awaited,
    /// The proxy was given up before it had connected, so it has started nothing.
    NeverOpened,
    /// The proxy has connected. If that connection has failed, it may yet make another.
    Open,
    /// The proxy has ended, and its ranks with it.
    Closed,
    /// The proxy was given up without being seen to end, and may live.
    GivenUp,
}

#[derive(Debug)]
struct Proxy {
    host: String,
    /// It runs on another host than the launcher.
    is_remote: bool,
    connection: Connection,
    /// The node is neither lost nor dismissed.
    is_in_use: bool,
    last_heard: Instant,
    last_permit: Option<Instant>,
    /// From this time on its ranks do not run, unless it gets another permit.
    fenced_at: Instant,
    /// The steps that the proxy has not answered, oldest first.
    unanswered: VecDeque<StepKind>,
}

impl Proxy {
    fn new(host: &Host, now: Instant) -> Self {
        Self {
            host: host.name.clone(),
            is_remote: false,
            connection: Connection::Awaited,
            is_in_use: true,
            last_heard: now,
            last_permit: None,
            fenced_at: now,
            unanswered: VecDeque::new(),
        }
    }

    /// Pairs an answer with the step that it must belong to. Returns false if it does not.
    fn pair_answer(&mut self, message: &ToLauncher) -> bool {
        match message {
            ToLauncher::Done(answer) => self.unanswered.pop_front() == Some(answer.kind()),
            ToLauncher::Failed(_) => self.unanswered.pop_front().is_some(),
            _ => true,
        }
    }
}

#[derive(Debug)]
struct Starter {
    info: StarterInfo,
    is_running: bool,
    was_killed: bool,
    /// It has ended in a way that most likely means the end of its proxies. That is no proof.
    saw_proxies_end: bool,
    last_lines: Vec<String>,
}

#[derive(Debug)]
pub struct ProxySet {
    proxies: BTreeMap<NodeId, Proxy>,
    numbers: ProxyNumbers,
    /// This is `None` until the driver has spawned them.
    starters: Option<Vec<Starter>>,
    lost: BTreeSet<NodeId>,
    /// How many proxies have not connected.
    unconnected: usize,
    /// How many connections are open.
    open: usize,
    /// When the connections failed that have not been replaced.
    broken: BTreeMap<NodeId, Instant>,
    pub outage: OutageWatch,
    timing: Timing,
    /// How long the next proxy may take to connect.
    connect_timeout: Duration,
    last_connect: Instant,
    last_tick: Instant,
}

impl ProxySet {
    pub fn new(
        hosts: &BTreeMap<NodeId, Host>,
        idle_hosts: Vec<String>,
        timing: Timing,
        connect_timeout: Duration,
        now: Instant,
    ) -> Self {
        Self {
            proxies: hosts.iter().map(|(&node, host)| (node, Proxy::new(host, now))).collect(),
            numbers: ProxyNumbers::default(),
            starters: None,
            lost: BTreeSet::new(),
            unconnected: hosts.len(),
            open: 0,
            broken: BTreeMap::new(),
            outage: OutageWatch::new(timing, idle_hosts, now),
            timing,
            connect_timeout,
            last_connect: now,
            last_tick: now,
        }
    }

    pub fn host(&self, node: NodeId) -> String {
        self.proxies.get(&node).map(|proxy| proxy.host.clone()).unwrap_or_default()
    }

    /// Names the host of each problem's node.
    pub fn locate(&self, problems: Vec<NodeProblem>) -> HostProblems {
        HostProblems(problems.into_iter().map(|(node, problem)| (node.map(|node| self.host(node)), problem)).collect())
    }

    pub fn lost_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.lost.iter().copied().filter(|&node| !is_spare(node))
    }

    /// Whether a proxy was lost after it had connected.
    pub fn has_lost_a_connected_proxy(&self) -> bool {
        self.lost_nodes().any(|node| self.proxies[&node].connection != Connection::NeverOpened)
    }

    /// Sends `message` to those of `nodes` that are in use.
    pub fn send(&mut self, mut nodes: Vec<NodeId>, message: ToProxy, context: &mut Context) {
        nodes.retain(|node| {
            let Some(proxy) = self.proxies.get_mut(node).filter(|proxy| proxy.is_in_use) else { return false };
            if let ToProxy::Step(step) = &message {
                proxy.unanswered.push_back(step.kind());
            }
            true
        });
        if !nodes.is_empty() {
            context.proxy(ProxyAction::Send(self.for_driver(nodes), message));
        }
    }

    /// Sends `message` to every proxy that serves a node.
    pub fn send_to_all(&mut self, message: ToProxy, context: &mut Context) {
        self.send(self.proxies.keys().copied().filter(|&node| !is_spare(node)).collect(), message, context);
    }

    fn for_driver(&self, nodes: Vec<NodeId>) -> Vec<NodeId> {
        nodes.into_iter().map(|node| self.numbers.for_driver(node)).collect()
    }

    pub fn handle(&mut self, mut event: ProxyEvent, context: &mut Context) -> Vec<ProxyUpdate> {
        if let Some(number) = event.proxy_mut() {
            *number = self.numbers.for_session(*number);
        }
        let update = match event {
            ProxyEvent::StartersSpawned(starters) => {
                let starter = |info| Starter {
                    info,
                    is_running: true,
                    was_killed: false,
                    saw_proxies_end: false,
                    last_lines: Vec::new(),
                };
                // Spawning them may have taken long, which is not the proxies' fault.
                self.last_connect = context.now();
                self.starters.get_or_insert_default().extend(starters.into_iter().map(starter));
                None
            }
            ProxyEvent::Connected { node, is_remote } => {
                self.on_connected(node, is_remote, context.now());
                None
            }
            ProxyEvent::Message(node, _) if self.lost.contains(&node) => None,
            ProxyEvent::Message(node, ToLauncher::Lost(cause)) => self.lose(node, Problem::Reported(cause), context),
            ProxyEvent::Message(node, message) => self.on_message(node, message, context),
            ProxyEvent::Disconnected(node, how) => self.on_disconnected(node, how, context),
            ProxyEvent::WitnessAnswered => {
                self.outage.on_witness_answered(context.now());
                None
            }
            ProxyEvent::StarterLine(index, line) => self.on_starter_line(index, line, context),
            ProxyEvent::StarterEnded(index, status) => return self.on_starter_ended(index, status, context),
        };
        update.into_iter().collect()
    }

    fn on_connected(&mut self, node: NodeId, is_remote: bool, now: Instant) {
        let Some(proxy) = self.proxies.get_mut(&node) else { return };
        if proxy.connection == Connection::Awaited {
            proxy.connection = Connection::Open;
            proxy.is_remote = is_remote;
            self.last_connect = now;
            self.unconnected -= 1;
            self.open += 1;
            self.on_heard(node, now);
        }
    }

    fn on_message(&mut self, node: NodeId, message: ToLauncher, context: &mut Context) -> Option<ProxyUpdate> {
        if !self.proxies.get_mut(&node)?.pair_answer(&message) {
            return self.lose(node, Problem::WrongAnswer, context);
        }
        self.on_heard(node, context.now());
        if let ToLauncher::Heartbeat { sent_at, .. } = message {
            self.answer_heartbeat(node, sent_at, context);
        }
        Some(ProxyUpdate::Message(node, message))
    }

    fn on_heard(&mut self, node: NodeId, now: Instant) {
        let Some(proxy) = self.proxies.get_mut(&node) else { return };
        proxy.last_heard = now;
        self.broken.remove(&node);
        if proxy.is_remote {
            self.outage.note_remote_heard(now);
        }
    }

    /// The permit counts from when the heartbeat was sent, so it ends before `fenced_at` however late it arrives.
    fn answer_heartbeat(&mut self, node: NodeId, sent_at: Duration, context: &mut Context) {
        let now = context.now();
        let Some(proxy) = self.proxies.get_mut(&node).filter(|proxy| proxy.is_in_use) else { return };
        if proxy.last_permit.is_some_and(|at| now - at < self.timing.renewal_interval()) {
            return;
        }
        let permit_until = self.outage.permit(context).map(|length| sent_at + length);
        if permit_until.is_some() {
            proxy.last_permit = Some(now);
            proxy.fenced_at = now + self.timing.fence();
        }
        self.send(vec![node], ToProxy::Heartbeat { permit_until }, context);
    }

    fn on_disconnected(&mut self, node: NodeId, how: Disconnection, context: &mut Context) -> Option<ProxyUpdate> {
        let proxy = self.proxies.get_mut(&node).filter(|proxy| proxy.connection == Connection::Open)?;
        match how {
            Disconnection::Closed => {
                proxy.connection = Connection::Closed;
                self.open -= 1;
                self.broken.remove(&node);
                self.lose(node, Problem::ProxyEnded, context)
            }
            Disconnection::Broken if proxy.is_in_use => {
                self.broken.entry(node).or_insert(context.now());
                None
            }
            Disconnection::Broken => self.give_up(vec![node], &Problem::ProxyEnded, context).pop(),
            Disconnection::Garbled(cause) => self.give_up(vec![node], &Problem::ProxyGarbled(cause), context).pop(),
        }
    }

    /// Until all proxies have connected, lines are kept to explain a failure, and shown only under `-v`.
    fn on_starter_line(&mut self, index: usize, line: String, context: &Context) -> Option<ProxyUpdate> {
        if self.unconnected == 0 || context.request.verbosity > 0 {
            return Some(ProxyUpdate::StarterLine(line));
        }
        let lines = &mut self.starters.as_mut()?[index].last_lines;
        lines.push(line);
        if lines.len() > KEPT_LINES {
            lines.remove(0);
        }
        None
    }

    fn on_starter_ended(
        &mut self,
        index: usize,
        status: Option<ExitStatus>,
        context: &mut Context,
    ) -> Vec<ProxyUpdate> {
        let Some(starters) = &mut self.starters else { return Vec::new() };
        let starter = &mut starters[index];
        starter.is_running = false;
        starter.saw_proxies_end = status.and_then(|status| status.code()) != Some(SSH_FAILED);
        // A stand-in for ssh may leave the proxy running in the background.
        if status.is_some_and(|status| status.success()) && starter.last_lines.is_empty() {
            return Vec::new();
        }
        let nodes = starter.info.nodes.clone();
        let program = starter.info.program.clone();
        let problem = Problem::StarterEnded { program, status, last_lines: starter.last_lines.clone() };
        self.lose_unconnected(nodes, &problem, context)
    }

    fn lose_unconnected(&mut self, nodes: Vec<NodeId>, problem: &Problem, context: &mut Context) -> Vec<ProxyUpdate> {
        let mut updates = Vec::new();
        for node in nodes {
            if let Some(proxy) = self.proxies.get_mut(&node).filter(|proxy| proxy.connection == Connection::Awaited) {
                proxy.connection = Connection::NeverOpened;
                updates.extend(self.lose(node, problem.clone(), context));
            }
        }
        updates
    }

    /// Tells the proxy to end. Returns `None` for a node that was dismissed or lost before.
    fn lose(&mut self, node: NodeId, problem: Problem, context: &mut Context) -> Option<ProxyUpdate> {
        let proxy = self.proxies.get_mut(&node).filter(|proxy| proxy.is_in_use)?;
        proxy.is_in_use = false;
        self.lost.insert(node);
        context.proxy(ProxyAction::Dismiss(self.numbers.for_driver(node)));
        Some(ProxyUpdate::Lost(node, problem))
    }

    /// Stops listening to proxies that have not been seen to end. Those that were in use are lost.
    fn give_up(&mut self, nodes: Vec<NodeId>, problem: &Problem, context: &mut Context) -> Vec<ProxyUpdate> {
        let mut updates = Vec::new();
        for &node in &nodes {
            let Some(proxy) = self.proxies.get_mut(&node) else { continue };
            proxy.connection = Connection::GivenUp;
            proxy.fenced_at = proxy.fenced_at.max(context.now() + self.timing.time_to_leave());
            self.open -= 1;
            self.broken.remove(&node);
            updates.extend(self.lose(node, problem.clone(), context));
        }
        if !nodes.is_empty() {
            context.proxy(ProxyAction::Disconnect(self.for_driver(nodes)));
        }
        updates
    }

    /// Stops waiting for the proxies whose connections have failed to make new ones.
    pub fn lose_broken(&mut self, context: &mut Context) -> Vec<ProxyUpdate> {
        self.give_up(self.broken.keys().copied().collect(), &Problem::ProxyEnded, context)
    }

    /// Returns the nodes that have been waited for too long.
    pub fn tick(&mut self, context: &mut Context) -> Vec<ProxyUpdate> {
        let now = context.now();
        let mut updates = self.give_up(self.dead_nodes(now), &Problem::ProxyEnded, context);
        updates.extend(self.tick_outage(context));
        let silent = self.open_nodes(|proxy| now - proxy.last_heard >= self.timing.silence());
        // A host that falls silent only while it is being dismissed is not used again either.
        self.lost.extend(&silent);
        updates.extend(self.give_up(silent, &Problem::ProxySilent(self.timing.silence()), context));
        if self.unconnected > 0 && now - self.last_connect >= self.connect_timeout {
            let starters = self.starters.iter().flatten();
            let late: Vec<_> =
                starters.map(|starter| (starter.info.nodes.clone(), starter.last_lines.clone())).collect();
            for (nodes, last_lines) in late {
                let problem = Problem::NoConnection { waited: self.connect_timeout, last_lines };
                updates.extend(self.lose_unconnected(nodes, &problem, context));
            }
        }
        updates
    }

    /// The nodes that have not connected again after a failure, and whose starters have seen their end.
    fn dead_nodes(&self, now: Instant) -> Vec<NodeId> {
        let is_overdue = |node: &NodeId| self.broken.get(node).is_some_and(|&at| now - at >= self.timing.try_timeout());
        let ended = self.starters.iter().flatten().filter(|starter| starter.saw_proxies_end);
        ended.flat_map(|starter| starter.info.nodes.iter().copied()).filter(is_overdue).collect()
    }

    /// Time in which the launcher was held up or cut off is not held against the proxies.
    fn tick_outage(&mut self, context: &mut Context) -> Vec<ProxyUpdate> {
        let now = context.now();
        let own_delay = (now - self.last_tick).saturating_sub(tick_period(self.timing.silence()) * 2);
        self.last_tick = now;
        let mut hosts = HostsInUse::default();
        // A move's new host that falls silent must cost the job nothing.
        let of_job = self.proxies.iter().filter(|&(&number, _)| !is_spare(number)).map(|(_, proxy)| proxy);
        for proxy in of_job.filter(|proxy| proxy.is_in_use && proxy.connection == Connection::Open) {
            hosts.has_local |= !proxy.is_remote;
            hosts.remote.extend(proxy.is_remote.then_some(proxy.host.as_str()));
        }
        let verdict = self.outage.tick(&hosts, own_delay, context);
        let is_cut_off = self.outage.is_cut_off();
        for proxy in self.proxies.values_mut() {
            proxy.last_heard = if is_cut_off { now } else { now.min(proxy.last_heard + own_delay) };
        }
        match verdict {
            None => Vec::new(),
            Some(OutageVerdict::RemoteHostsLost(waited)) => {
                self.give_up(self.open_nodes(|proxy| proxy.is_remote), &Problem::ProxySilent(waited), context)
            }
            Some(OutageVerdict::PrefixSilent(waited)) => vec![ProxyUpdate::LeaseUnconfirmed(waited)],
        }
    }

    fn open_nodes(&self, wanted: impl Fn(&Proxy) -> bool) -> Vec<NodeId> {
        let open = self.proxies.iter().filter(|(_, proxy)| proxy.connection == Connection::Open);
        open.filter(|(_, proxy)| wanted(proxy)).map(|(&node, _)| node).collect()
    }

    /// Tells every proxy to end.
    pub fn dismiss(&mut self, context: &mut Context) {
        for proxy in self.proxies.values_mut() {
            proxy.is_in_use = false;
            if proxy.connection == Connection::Awaited {
                proxy.connection = Connection::NeverOpened;
            }
        }
        context.proxy(ProxyAction::DismissAll);
        self.lose_broken(context);
        self.outage.stop();
    }

    pub fn has_open_connections(&self) -> bool {
        self.open > 0
    }

    /// With no connection open, kills the starters that would wait for ever, or with `all` every one.
    pub fn kill_stuck_starters(&mut self, all: bool, context: &mut Context) {
        for (index, starter) in self.starters.iter_mut().flatten().enumerate() {
            if !starter.is_running || starter.was_killed {
                continue;
            }
            if all || starter.info.nodes.iter().any(|node| self.proxies[node].connection != Connection::Closed) {
                starter.was_killed = true;
                context.proxy(ProxyAction::KillStarter(index));
            }
        }
    }

    pub fn have_starters_ended(&self) -> bool {
        self.starters.as_ref().is_some_and(|starters| starters.iter().all(|starter| !starter.is_running))
    }

    /// The hosts on which ranks may still be running. This launcher or the next may start them again.
    /// A job without checkpoints has no permits to wait out.
    pub fn hosts_not_fenced(&self, context: &Context) -> Vec<String> {
        let may_run = |proxy: &&Proxy| match proxy.connection {
            Connection::Open => true,
            Connection::GivenUp => context.takes_checkpoints() && context.now() < proxy.fenced_at,
            Connection::Awaited | Connection::NeverOpened | Connection::Closed => false,
        };
        self.proxies.values().filter(may_run).map(|proxy| proxy.host.clone()).collect()
    }
}
