//! Which ports are up, and which of them lead to other switches.

use crate::{
    openflow::{LOCAL, PortDescription, PortNumber, SwitchId},
    topology::{Endpoint, Link},
};
use std::{
    collections::BTreeMap,
    ops::RangeInclusive,
    time::{Duration, Instant},
};

/// A port that has been up for this long without meeting a switch is taken to lead to hosts.
const SETTLING_TIME: Duration = Duration::from_millis(1100);
/// A link that has carried no probe for this long is doubtful.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// A port that has met no switch for this long may lead to hosts again.
const TRUNK_TIMEOUT: Duration = Duration::from_secs(30);
/// Further ports of a switch are ignored. One message can send a frame out of this many.
const MAX_PORTS: usize = 2048;

#[derive(Default)]
pub struct Discovery {
    /// Only ports that are up are here. Those of a switch that has disconnected stay, as it may still forward.
    ports: BTreeMap<Endpoint, Port>,
    names: BTreeMap<SwitchId, String>,
    has_changed_ports: bool,
}

struct Port {
    up_since: Instant,
    /// When the port has last met a switch. It is a *trunk* while it has this.
    met_switch_at: Option<Instant>,
    /// Where its latest probe has arrived, and when.
    far_end: Option<(Endpoint, Instant)>,
}

impl Discovery {
    pub fn describe_port(&mut self, switch: SwitchId, port: PortDescription, now: Instant) {
        let endpoint = Endpoint { switch, port: port.number };
        if port.number == LOCAL {
            self.names.insert(switch, port.name);
        }
        if !port.is_up {
            self.remove_port(endpoint);
        } else if self.of_switch(switch).count() < MAX_PORTS {
            self.ports.entry(endpoint).or_insert(Port { up_since: now, met_switch_at: None, far_end: None });
        }
    }

    pub fn remove_port(&mut self, endpoint: Endpoint) {
        self.has_changed_ports |= self.ports.remove(&endpoint).is_some();
    }

    /// A switch that has connected anew may have other ports, or other numbers for them.
    pub fn forget_ports_of(&mut self, switch: SwitchId) {
        self.ports.retain(|endpoint, _| endpoint.switch != switch);
        self.has_changed_ports = true;
    }

    /// Notes that a probe from one port has come in at another, or has come back. Returns whether that is news.
    pub fn note_probe(&mut self, from: Endpoint, to: Endpoint, now: Instant) -> bool {
        let mut is_news = false;
        for end in [from, to] {
            is_news |= self.ports.get_mut(&end).is_some_and(|port| port.met_switch_at.replace(now).is_none());
        }
        self.has_changed_ports |= is_news;
        if let Some(port) = self.ports.get_mut(&from).filter(|_| from != to) {
            let earlier = port.far_end.replace((to, now));
            is_news |= earlier.is_none_or(|(end, then)| end != to || now - then > PROBE_TIMEOUT);
        }
        is_news
    }

    /// Call this only for a switch that is connected, as the others report no probes.
    pub fn expire_trunks(&mut self, switch: SwitchId, now: Instant) {
        for (_, port) in self.ports.range_mut(all_ports(switch)) {
            if port.met_switch_at.take_if(|then| now - *then > TRUNK_TIMEOUT).is_some() {
                port.far_end = None;
                self.has_changed_ports = true;
            }
        }
    }

    /// Whether a port has gone, or has begun or ceased to be a trunk, since the last call.
    pub fn take_has_changed_ports(&mut self) -> bool {
        std::mem::take(&mut self.has_changed_ports)
    }

    pub fn names(&self) -> &BTreeMap<SwitchId, String> {
        &self.names
    }

    pub fn ports_of(&self, switch: SwitchId) -> Vec<PortNumber> {
        self.of_switch(switch).map(|(endpoint, _)| endpoint.port).collect()
    }

    pub fn is_trunk(&self, endpoint: Endpoint) -> bool {
        self.ports.get(&endpoint).is_some_and(|port| port.met_switch_at.is_some())
    }

    pub fn may_have_hosts(&self, endpoint: Endpoint) -> bool {
        self.ports.get(&endpoint).is_some_and(|port| port.met_switch_at.is_none())
    }

    /// Whether the port is known to lead to no switch.
    pub fn is_edge(&self, endpoint: Endpoint, now: Instant) -> bool {
        self.ports
            .get(&endpoint)
            .is_some_and(|port| port.met_switch_at.is_none() && now - port.up_since >= SETTLING_TIME)
    }

    pub fn edge_ports(&self, now: Instant) -> impl Iterator<Item = Endpoint> {
        self.ports.keys().copied().filter(move |&endpoint| self.is_edge(endpoint, now))
    }

    /// Whether the switch has listed its ports, and it is known where each leads.
    pub fn is_explored(&self, switch: SwitchId, now: Instant) -> bool {
        let mut ports = self.of_switch(switch).peekable();
        ports.peek().is_some() && ports.all(|(&endpoint, port)| port.far_end.is_some() || self.is_edge(endpoint, now))
    }

    /// Lists the links whose two ports are up. One is doubtful unless it works both ways.
    pub fn links(&self, is_controlled: impl Fn(SwitchId) -> bool, now: Instant) -> Vec<Link> {
        let is_sound = |from: Endpoint, to: Endpoint| {
            let far_end = self.ports.get(&from).and_then(|port| port.far_end);
            is_controlled(from.switch) && far_end.is_some_and(|(end, then)| end == to && now - then <= PROBE_TIMEOUT)
        };
        let link = |(&from, port): (&Endpoint, &Port)| {
            let (to, _) = port.far_end.filter(|(to, _)| self.is_trunk(*to))?;
            Some(Link { from, to: to.switch, is_doubtful: !is_sound(from, to) || !is_sound(to, from) })
        };
        self.ports.iter().filter_map(link).collect()
    }

    fn of_switch(&self, switch: SwitchId) -> impl Iterator<Item = (&Endpoint, &Port)> {
        self.ports.range(all_ports(switch))
    }
}

fn all_ports(switch: SwitchId) -> RangeInclusive<Endpoint> {
    Endpoint { switch, port: 0 }..=Endpoint { switch, port: PortNumber::MAX }
}
