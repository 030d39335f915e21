//! The controller's decisions, as a value that opens no socket and is told the time.
//!
//! Call [`Controller::handle`] for each event of a batch, and then [`Controller::take_outputs`].
//!
//! [`discovery`] and [`hosts`] learn the network. From that, [`tables`] works out what each switch should hold, and
//! [`connections`] sends the difference. [`routes`] adds entries for single flows, and [`packet_in`] deals with the
//! packets that switches pass on.

mod connections;
mod discovery;
mod floods;
mod hosts;
mod packet_in;
mod routes;
mod tables;
#[cfg(test)]
mod tests;

pub use connections::{ConnectionId, Output};

use crate::{
    config::{Config, LEAST_MAX_FLOWS},
    load::Load,
    modules::Module,
    openflow::{FromSwitch, SwitchId, ToSwitch},
    packet::Prober,
    topology::{Endpoint, Topology},
};
use ckpt_abi::flow::Primitive;
use connections::Connections;
use discovery::Discovery;
use floods::RecentFloods;
use hosts::Hosts;
use routes::Routes;
use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::{Duration, Instant},
};
use tables::Planner;

/// The time between two [`Event::Tick`]s. At each, all ports are probed and their counters are read.
pub const TICK: Duration = Duration::from_millis(500);

pub enum Event {
    Connected(ConnectionId, SocketAddr),
    Message(ConnectionId, FromSwitch),
    /// A message could not be read, for the reason given.
    Malformed(ConnectionId, String),
    Disconnected(ConnectionId, String),
    Tick,
}

pub struct Controller {
    config: Config,
    modules: BTreeMap<Primitive, Box<dyn Module>>,
    connections: Connections,
    prober: Prober,
    discovery: Discovery,
    topology: Topology,
    hosts: Hosts,
    routes: Routes,
    load: Load,
    floods: RecentFloods,
    ticks: u64,
    /// Whether a switch has refused an entry for lack of room since the last tick.
    has_full_table: bool,
    /// Whether something has happened that may have changed the topology.
    is_topology_stale: bool,
    /// Whether something has happened that may have changed what switches should hold.
    are_tables_stale: bool,
}

impl Controller {
    pub fn new(config: Config) -> Self {
        Self {
            modules: config.modules(),
            connections: Connections::default(),
            prober: Prober::default(),
            discovery: Discovery::default(),
            topology: Topology::default(),
            hosts: Hosts::new(config.max_flows),
            routes: Routes::new(&config),
            load: Load::default(),
            floods: RecentFloods::default(),
            ticks: 0,
            has_full_table: false,
            is_topology_stale: false,
            are_tables_stale: false,
            config,
        }
    }

    pub fn handle(&mut self, event: Event, now: Instant) {
        match event {
            Event::Connected(id, peer) => self.connections.open(id, peer, now),
            Event::Message(id, message) => {
                if let Some(switch) = self.connections.receive(id, &message, now) {
                    self.handle_message(switch, message, now);
                }
            }
            Event::Malformed(id, cause) => self.connections.warn_once(id, format!("a message is ignored, as {cause}")),
            Event::Disconnected(id, cause) => {
                self.connections.close(id, &cause);
                self.is_topology_stale = true;
            }
            Event::Tick => self.tick(now),
        }
    }

    /// Brings the switches up to date with all that has been handled, and returns what is to be done.
    pub fn take_outputs(&mut self, now: Instant) -> Vec<Output> {
        if std::mem::take(&mut self.is_topology_stale) {
            self.update_topology(now);
        }
        if std::mem::take(&mut self.are_tables_stale) {
            self.update_tables();
        }
        self.connections.take_outputs()
    }

    fn handle_message(&mut self, switch: SwitchId, message: FromSwitch, now: Instant) {
        match message {
            FromSwitch::Features(_) => {
                self.discovery.forget_ports_of(switch);
                for (key, instructions) in tables::probe_entries() {
                    self.connections.send(switch, ToSwitch::add_flow(key, instructions));
                }
                self.connections.send(switch, ToSwitch::PortsRequest);
                self.is_topology_stale = true;
            }
            FromSwitch::Ports(ports) => {
                for port in ports {
                    self.discovery.describe_port(switch, port, now);
                }
                self.is_topology_stale = true;
            }
            FromSwitch::PortDeleted(port) => {
                self.discovery.remove_port(Endpoint { switch, port });
                self.is_topology_stale = true;
            }
            FromSwitch::PortStats(counters) => {
                let counters = counters.into_iter().map(|(port, bytes)| (Endpoint { switch, port }, bytes));
                for (link, sent_bytes) in counters.filter(|&(link, _)| self.discovery.is_trunk(link)) {
                    self.load.note_counter(link, sent_bytes, now);
                }
            }
            FromSwitch::PacketIn { table, port, frame } => {
                self.handle_packet(table, Endpoint { switch, port }, frame, now);
            }
            FromSwitch::TableFull => self.has_full_table = true,
            FromSwitch::FlowRemoved { cookie } => {
                self.are_tables_stale |= self.routes.remove(cookie, &mut self.load, &mut self.connections);
            }
            _ => {}
        }
    }

    fn tick(&mut self, now: Instant) {
        /// Ports are listed again this often, in case a message about one could not be read.
        const TICKS_PER_PORT_LIST: u64 = 10;
        self.ticks += 1;
        self.connections.close_silent(now);
        for switch in self.connections.switches() {
            self.connections.send(switch, ToSwitch::PortStatsRequest);
            if self.ticks.is_multiple_of(TICKS_PER_PORT_LIST) {
                self.connections.send(switch, ToSwitch::PortsRequest);
            }
            self.discovery.expire_trunks(switch, now);
            for port in self.discovery.ports_of(switch) {
                let frame = self.prober.probe(Endpoint { switch, port });
                self.connections.send(switch, ToSwitch::PacketOut { ports: vec![port], frame });
            }
        }
        if std::mem::take(&mut self.has_full_table) {
            self.halve_tables();
        }
        self.floods.forget_old(now);
        self.is_topology_stale = true;
    }

    /// Starts all tables afresh, since an error does not say which entries a switch has taken.
    fn halve_tables(&mut self) {
        if self.config.max_flows == LEAST_MAX_FLOWS {
            return;
        }
        self.config.max_flows = LEAST_MAX_FLOWS.max(self.config.max_flows / 2);
        tracing::warn!("max_flows is lowered to {}", self.config.max_flows);
        self.routes.clear(&mut self.load, &mut self.connections);
        self.routes.set_limit(&self.config);
        for switch in self.connections.controlled_switches() {
            self.connections.take_over(switch);
        }
        self.are_tables_stale = true;
    }

    fn update_topology(&mut self, now: Instant) {
        let has_taken_over = self.take_over_switches(now);
        let links = self.discovery.links(|switch| self.connections.is_controlled(switch), now);
        let names = self.discovery.names();
        if has_taken_over || links != self.topology.links || *names != self.topology.names {
            let earlier = std::mem::replace(&mut self.topology, Topology::new(names.clone(), links));
            self.report_topology(&earlier, has_taken_over);
            // Flows that are still in use come back with their next packets, and are spread over what there is now.
            self.routes.clear(&mut self.load, &mut self.connections);
            self.are_tables_stale = true;
        }
        if self.discovery.take_has_changed_ports() {
            self.hosts.retain_at(|port| self.discovery.may_have_hosts(port));
            self.are_tables_stale = true;
        }
    }

    /// Empties the tables of new switches, once the network around them is known. Until then a switch forwards by
    /// what an earlier controller has left in it. Returns whether there was such a switch.
    fn take_over_switches(&mut self, now: Instant) -> bool {
        /// Open vSwitch tries to reach its controller at least every 8 s.
        const LONGEST_WAIT: Duration = Duration::from_secs(10);
        let mut waiting = self.connections.waiting_switches(now);
        if waiting.is_empty() {
            return false;
        }
        let is_all_known =
            self.connections.switches().into_iter().all(|switch| self.discovery.is_explored(switch, now));
        waiting.retain(|&(_, waited)| is_all_known || waited >= LONGEST_WAIT);
        for &(switch, _) in &waiting {
            self.connections.take_over(switch);
        }
        !waiting.is_empty()
    }

    fn report_topology(&self, earlier: &Topology, has_taken_over: bool) {
        let count_sound = |topology: &Topology| topology.links.iter().filter(|link| !link.is_doubtful).count() / 2;
        let links = count_sound(&self.topology);
        if has_taken_over || links != count_sound(earlier) {
            tracing::info!("switches: {}, links between them: {links}", self.connections.controlled_switches().len());
        }
        let is_known = |name: &str| self.topology.names.keys().any(|&switch| self.topology.is_called(switch, name));
        for spine in BTreeSet::from_iter(self.config.spines().filter(|spine| has_taken_over && !is_known(spine))) {
            let names = Vec::from_iter(self.topology.names.values().map(String::as_str)).join(", ");
            tracing::warn!(
                "no switch is called {spine:?} so far, so what is pinned to it takes ECMP; there are {names}"
            );
        }
    }

    fn update_tables(&mut self) {
        let Self { config, modules, discovery, topology, hosts, routes, load, .. } = self;
        let planner = Planner::new(config, modules, discovery, topology, hosts, load);
        for switch in self.connections.controlled_switches() {
            self.connections.install(switch, planner.tables_of(switch, routes.has_room(switch)));
        }
    }
}
