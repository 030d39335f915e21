//! Pretended hosts: the starters, the proxies' connections, and what disturbs them.

use super::{
    proxy::{Images, Proxy},
    scenario::{HEARTBEAT, NodeDisturbance, Scenario},
    timeline::{ClusterHappening, Happening, Timeline},
};
use crate::protocol::{message::ToProxy, step::Step};
use crate::supervisor::{
    action::{ProxyAction, ProxyLaunch, SessionId},
    event::{Disconnection, Event, ProxyEvent, SessionEvent, StarterInfo},
};
use ckpt_abi::message::NodeId;
use std::{
    collections::{HashMap, HashSet},
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    time::Duration,
};

struct Starter {
    /// Indices into the cluster's proxies.
    proxies: Vec<usize>,
    is_running: bool,
}

pub struct Cluster {
    scenario: Scenario,
    /// The latest session, whose starters these are.
    pub session: SessionId,
    starters: Vec<Starter>,
    /// Every proxy that this launcher has started. Those of the latest session begin at `first_current`.
    pub proxies: Vec<Proxy>,
    first_current: usize,
    pub images: Images,
    /// Until when each host cannot be reached.
    down_until: HashMap<String, Duration>,
    /// Until when the launcher reaches no other host.
    pub outage_until: Duration,
}

impl Cluster {
    pub fn new(scenario: &Scenario) -> Self {
        Self {
            scenario: scenario.clone(),
            session: SessionId::default(),
            starters: Vec::new(),
            proxies: Vec::new(),
            first_current: 0,
            images: Images::new(),
            down_until: HashMap::new(),
            outage_until: Duration::ZERO,
        }
    }

    /// The proxies that serve the latest session's nodes.
    pub fn current(&self) -> Vec<&Proxy> {
        self.proxies[self.first_current..].iter().filter(|proxy| !proxy.is_spare).collect()
    }

    /// Checks what is about to be sent to a proxy, and notes a switch to a new one.
    fn note_message(&mut self, number: NodeId, message: &ToProxy) -> Option<()> {
        let proxy = self.proxy_of(number)?;
        let node = proxy.node;
        let may_thaw = matches!(message, ToProxy::Step(Step::Resume(_)) | ToProxy::Job(_));
        assert!(!(proxy.is_spare && may_thaw), "a second copy of a node is told to run");
        if proxy.is_spare && matches!(message, ToProxy::Step(Step::Switch(_))) {
            assert!(proxy.program.is_some(), "a node is switched to a proxy that has not restored it");
            for proxy in self.proxies[self.first_current..].iter_mut().filter(|proxy| proxy.node == node) {
                let is_new = proxy.number == number;
                assert!(is_new || proxy.is_dismissed, "a node has two proxies");
                assert!(proxy.is_spare || proxy.running_since.is_none(), "two copies of a node run");
                proxy.is_spare = !is_new;
            }
        }
        Some(())
    }

    pub fn earlier(&self) -> &[Proxy] {
        &self.proxies[..self.first_current]
    }

    fn proxy_of(&mut self, number: NodeId) -> Option<&mut Proxy> {
        self.proxies[self.first_current..].iter_mut().find(|proxy| proxy.number == number)
    }

    pub fn has_running_starters(&self) -> bool {
        self.starters.iter().any(|starter| starter.is_running)
    }

    pub fn remove_proxies(&mut self) {
        self.proxies.clear();
        self.starters.clear();
        self.first_current = 0;
    }

    fn event(&self, event: ProxyEvent) -> Event {
        Event::Session(self.session, SessionEvent::Proxy(event))
    }

    pub fn carry_out(&mut self, action: ProxyAction, timeline: &mut Timeline) -> Option<Event> {
        match action {
            ProxyAction::Start(launch) => {
                self.session = launch.session;
                self.first_current = self.proxies.len();
                self.starters.clear();
                return Some(self.start(*launch, false, timeline));
            }
            ProxyAction::StartMore(launch) => {
                // Starting a process may hold the launcher up, and that time does not count against a node.
                self.expect_no_loss();
                return Some(self.start(*launch, true, timeline));
            }
            ProxyAction::Send(nodes, message) => {
                for node in nodes {
                    self.note_message(node, &message)?;
                    self.proxy_of(node)?.queue_for_proxy(Some(message.clone()), timeline);
                }
            }
            ProxyAction::Dismiss(node) => {
                self.expect_no_loss();
                self.proxy_of(node)?.dismiss(timeline);
            }
            ProxyAction::Disconnect(nodes) => {
                for node in nodes {
                    self.proxy_of(node)?.is_read = false;
                }
            }
            ProxyAction::CallWitnesses(hosts) => {
                let answers =
                    |host: &String| !self.scenario.is_launchers_host(host) && !self.is_down(host, timeline.now);
                if hosts.iter().any(answers) {
                    let delay = timeline.short_delay();
                    timeline.send(delay, self.event(ProxyEvent::WitnessAnswered));
                }
            }
            ProxyAction::DismissAll => {
                for proxy in &mut self.proxies[self.first_current..] {
                    proxy.dismiss(timeline);
                }
            }
            ProxyAction::KillStarter(index) => self.end_starter(index, libc::SIGKILL, timeline),
            ProxyAction::GuardSrun | ProxyAction::ReleaseSrun => {}
        }
        None
    }

    fn start(&mut self, launch: ProxyLaunch, are_spare: bool, timeline: &mut Timeline) -> Event {
        let mut infos: Vec<StarterInfo> = Vec::new();
        for (node, host) in launch.hosts {
            if infos.is_empty() || !self.scenario.has_one_starter {
                infos.push(StarterInfo { program: None, nodes: Vec::new() });
                self.starters.push(Starter { proxies: Vec::new(), is_running: true });
            }
            let index = self.proxies.len();
            infos.last_mut().unwrap().nodes.push(node);
            self.starters.last_mut().unwrap().proxies.push(index);
            let is_down = self.is_down(&host.name, timeline.now);
            self.proxies.push(Proxy::new(index, launch.session, node, host.name, &self.scenario));
            self.proxies[index].is_spare = are_spare;
            if is_down || timeline.draws_fault(1) {
                timeline.work_is_at_risk |= !are_spare;
                // The starter either fails or hangs.
                if timeline.random.bool() {
                    self.end_starter(self.starters.len() - 1, 255 << 8, timeline);
                }
            } else {
                let delay = timeline.short_delay() * 5;
                timeline.schedule(delay, Happening::Cluster(index, ClusterHappening::Connect));
            }
        }
        self.event(ProxyEvent::StartersSpawned(infos))
    }

    fn end_starter(&mut self, index: usize, wait_status: i32, timeline: &mut Timeline) {
        if std::mem::take(&mut self.starters[index].is_running) {
            let delay = timeline.short_delay();
            timeline.send(delay, self.event(ProxyEvent::StarterEnded(index, Some(ExitStatus::from_raw(wait_status)))));
        }
    }

    /// Returns what the launcher sees of it.
    pub fn handle(&mut self, index: usize, happening: ClusterHappening, timeline: &mut Timeline) -> Option<Event> {
        let proxy = &mut self.proxies[index];
        let session = proxy.session;
        let seen = proxy.handle(happening, &self.scenario, &mut self.images, timeline);
        if matches!(seen, Some(ProxyEvent::Disconnected(_, Disconnection::Closed))) {
            let is_over = |starter: &Starter| starter.proxies.iter().all(|&index| self.proxies[index].has_ended);
            let starter = self.starters.iter().position(|starter| starter.proxies.contains(&index) && is_over(starter));
            if let Some(starter) = starter {
                self.end_starter(starter, 0, timeline);
            }
        }
        seen.map(|event| Event::Session(session, SessionEvent::Proxy(event)))
    }

    fn is_down(&self, host: &str, now: Duration) -> bool {
        let is_beyond_outage = now < self.outage_until && !self.scenario.is_launchers_host(host);
        is_beyond_outage || self.down_until.get(host).is_some_and(|&until| now < until)
    }

    pub fn disturb(&mut self, node: NodeId, disturbance: NodeDisturbance, timeline: &mut Timeline) {
        let now = timeline.now;
        let is_heard =
            |proxy: &Proxy| proxy.is_remote && proxy.is_in_use() && !proxy.has_ended && !proxy.is_cut_off(now);
        let heard_hosts: HashSet<_> =
            self.current().into_iter().filter(|proxy| is_heard(proxy)).map(|proxy| &proxy.host).collect();
        let are_others_heard = heard_hosts.len() > 1;
        let Some(number) = self.current().iter().find(|proxy| proxy.node == node).map(|proxy| proxy.number) else {
            return;
        };
        let Some(proxy) = self.proxy_of(number) else { return };
        let was_heard = is_heard(proxy);
        proxy.disturb(disturbance, timeline);
        if let NodeDisturbance::CutOff { time, .. } = disturbance {
            let is_lost = was_heard && are_others_heard && time > HEARTBEAT * 2;
            proxy.lost_by = is_lost.then_some(now + HEARTBEAT * 3 / 2);
            let host = proxy.host.clone();
            self.down_until.insert(host, now + time);
        }
    }

    /// Disturbs the proxy that a move has last started, unless that has taken over.
    pub fn disturb_new_host(&mut self, disturbance: NodeDisturbance, timeline: &mut Timeline) {
        if let Some(proxy) = self.proxies.last_mut().filter(|proxy| proxy.is_spare && !proxy.has_run) {
            // The launcher may be switching to it before it hears of this.
            timeline.work_is_at_risk |= proxy.program.is_some();
            proxy.disturb(disturbance, timeline);
        }
    }

    /// A further disturbance may rightly delay the launcher's verdict on a node.
    pub fn expect_no_loss(&mut self) {
        for proxy in &mut self.proxies {
            proxy.lost_by = None;
        }
    }

    /// Cuts the launcher off from all other hosts.
    pub fn begin_outage(&mut self, time: Duration, timeline: &mut Timeline) {
        self.outage_until = self.outage_until.max(timeline.now + time);
        for proxy in self.proxies.iter_mut().filter(|proxy| proxy.is_remote) {
            proxy.cut_off(time, timeline.now);
        }
    }
}
