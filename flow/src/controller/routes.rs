//! The paths that modules have chosen for single flows.

use super::{
    connections::Connections,
    tables::{FLOW_BY_DSCP, FLOW_BY_TAG, ROUTES},
};
use crate::{
    config::Config,
    load::Load,
    openflow::{Action, Field, FlowKey, Instructions, SwitchId, ToSwitch},
    packet::Marking,
    topology::{Path, Topology},
};
use ckpt_abi::flow::Tag;
use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

/// The cookies of routes have this bit, and no others do.
const COOKIE_BIT: u64 = 1 << 63;

/// The packets that go from one host to another with one marking.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    pub marking: Marking,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub first_switch: SwitchId,
    pub last_switch: SwitchId,
}

impl Flow {
    fn key(&self) -> FlowKey {
        let family = Field::family_of(self.source);
        let (priority, marking) = match self.marking {
            Marking::Tag { primitive, communicator, source } => {
                let value = Tag { primitive, communicator, source, destination: 0 }.to_mac();
                (FLOW_BY_TAG, Field::MaskedMacDestination { value, mask: Tag::SENDER_MASK })
            }
            Marking::Dscp(primitive) => (FLOW_BY_DSCP, Field::Dscp(primitive.dscp())),
        };
        let addresses = [Field::IpSource(self.source), Field::IpDestination(self.destination)];
        FlowKey::new(
            ROUTES,
            priority,
            [Field::Metadata(self.last_switch), family, marking].into_iter().chain(addresses),
        )
    }
}

struct Route {
    flow: Flow,
    path: Path,
    /// The hops that have an entry. That of the first reports when it has been idle.
    entries: Path,
}

#[derive(Default)]
pub struct Routes {
    by_cookie: BTreeMap<u64, Route>,
    flows: BTreeSet<Flow>,
    entry_counts: BTreeMap<SwitchId, usize>,
    /// The switches that have reached the limit, until a quarter of their entries have expired.
    full: BTreeSet<SwitchId>,
    routes_made: u64,
    /// The most entries in one switch.
    limit: usize,
    idle_seconds: u16,
}

impl Routes {
    pub fn new(config: &Config) -> Self {
        let mut routes = Self { idle_seconds: config.idle_seconds, ..Self::default() };
        routes.set_limit(config);
        routes
    }

    pub fn set_limit(&mut self, config: &Config) {
        self.limit = config.half_of_max_flows();
    }

    pub fn has_room(&self, switch: SwitchId) -> bool {
        !self.full.contains(&switch)
    }

    /// Whether the flow has no route yet, and could get one.
    pub fn would_take(&self, flow: &Flow) -> bool {
        self.has_room(flow.first_switch) && !self.flows.contains(flow)
    }

    /// Installs a route. From a later switch that has no room on, the flow takes ECMP.
    /// Returns whether a switch has become full.
    pub fn add(&mut self, flow: Flow, path: Path, topology: &Topology, load: &mut Load, to: &mut Connections) -> bool {
        let later_forks = topology.forks(&path, flow.last_switch).into_iter().filter(|&hop| hop != path[0]);
        let entries: Path =
            path.iter().copied().take(1).chain(later_forks.filter(|hop| self.has_room(hop.switch))).collect();
        self.routes_made += 1;
        let cookie = COOKIE_BIT | self.routes_made;
        for hop in entries.iter().rev() {
            let instructions = Instructions::apply([Action::Output(hop.port)]);
            let idle_seconds = if hop.switch == flow.first_switch { self.idle_seconds } else { 0 };
            to.send(hop.switch, ToSwitch::AddFlow { key: flow.key(), instructions, cookie, idle_seconds });
            let count = self.entry_counts.entry(hop.switch).or_default();
            *count += 1;
            if *count >= self.limit {
                self.full.insert(hop.switch);
            }
        }
        load.add_flow(flow.marking, &path);
        let is_any_full = entries.iter().any(|hop| !self.has_room(hop.switch));
        self.flows.insert(flow);
        self.by_cookie.insert(cookie, Route { flow, path, entries });
        is_any_full
    }

    /// Removes a route whose first entry has expired. Returns whether a switch that was full has room again.
    pub fn remove(&mut self, cookie: u64, load: &mut Load, to: &mut Connections) -> bool {
        let Some(Route { flow, path, entries }) = self.by_cookie.remove(&cookie) else { return false };
        let mut has_made_room = false;
        for hop in entries {
            to.send(hop.switch, ToSwitch::DeleteFlows { cookie, mask: u64::MAX });
            let count = self.entry_counts.entry(hop.switch).or_default();
            *count -= 1;
            has_made_room |= *count <= self.limit * 3 / 4 && self.full.remove(&hop.switch);
        }
        load.remove_flow(flow.marking, &path);
        self.flows.remove(&flow);
        has_made_room
    }

    pub fn clear(&mut self, load: &mut Load, to: &mut Connections) {
        for switch in std::mem::take(&mut self.entry_counts).into_keys() {
            if to.is_controlled(switch) {
                to.send(switch, ToSwitch::DeleteFlows { cookie: COOKIE_BIT, mask: COOKIE_BIT });
            }
        }
        for route in std::mem::take(&mut self.by_cookie).into_values() {
            load.remove_flow(route.flow.marking, &route.path);
        }
        self.flows.clear();
        self.full.clear();
    }
}
