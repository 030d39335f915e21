//! What each switch should hold, apart from the entries of single flows.
//!
//! A packet passes four tables. No switch floods, and each hop leads nearer to the destination, so nothing loops.

use super::{
    discovery::Discovery,
    hosts::{Host, Hosts},
};
use crate::{
    config::Config,
    load::Load,
    modules::{Module, Request},
    openflow::{Action, CONTROLLER, Field, FlowKey, IN_PORT, Instructions, PortNumber, SwitchId},
    packet::{BROADCAST, CONTROLLER_MAC, NEIGHBOR_ADVERTISEMENT, NEIGHBOR_SOLICITATION, Prober},
    topology::{Endpoint, Topology},
};
use ckpt_abi::flow::{Primitive, Tag};
use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

/// This table copies to the controller what it has to learn from or to flood.
pub const SOURCES: u8 = 0;
/// This one delivers to the switch's own hosts. For other hosts it writes their switch into the metadata.
pub const DESTINATIONS: u8 = 1;
/// This one holds the modules' choices.
pub const ROUTES: u8 = 2;
const ECMP: u8 = 3;

/// In [`ROUTES`], entries for one flow come before those for a primitive. Among each, a tag comes before DSCP.
pub const FLOW_BY_TAG: u16 = 4;
const PRIMITIVE_BY_TAG: u16 = 3;
pub const FLOW_BY_DSCP: u16 = 2;
const PRIMITIVE_BY_DSCP: u16 = 1;

/// An ECMP group has at least this many buckets, so that the seed has something to shuffle.
const LEAST_BUCKETS: usize = 16;

const ARP: Field = Field::EtherType(libc::ETH_P_ARP as u16);
const IPV4: Field = Field::EtherType(libc::ETH_P_IP as u16);
const IPV6: Field = Field::EtherType(libc::ETH_P_IPV6 as u16);
const ICMPV6: Field = Field::IpProtocol(libc::IPPROTO_ICMPV6 as u8);
const MULTICAST: Field = Field::MaskedMacDestination { value: [1, 0, 0, 0, 0, 0], mask: [1, 0, 0, 0, 0, 0] };
const ANY_TAG: Field = Field::MaskedMacDestination { value: [Tag::PREFIX, 0, 0, 0, 0, 0], mask: [0xff, 0, 0, 0, 0, 0] };

type Entry = (FlowKey, Instructions);

#[derive(Debug, Default)]
pub struct Tables {
    pub flows: BTreeMap<FlowKey, Instructions>,
    /// The port of each bucket of each group.
    pub groups: BTreeMap<u32, Vec<PortNumber>>,
    /// Whether entries have been left out for lack of room.
    pub is_cut_short: bool,
}

/// Works out the tables for the network as it is known at one moment.
pub struct Planner<'a> {
    config: &'a Config,
    discovery: &'a Discovery,
    topology: &'a Topology,
    hosts: &'a Hosts,
    addresses: Vec<(IpAddr, Host)>,
    /// The switches that have hosts.
    leaves: BTreeSet<SwitchId>,
    /// The primitives whose modules choose per flow.
    per_flow: Vec<Primitive>,
    /// For each switch, the port that the other modules have chosen for a primitive and a destination.
    chosen_ports: BTreeMap<SwitchId, BTreeMap<(Primitive, SwitchId), PortNumber>>,
}

impl<'a> Planner<'a> {
    pub fn new(
        config: &'a Config,
        modules: &BTreeMap<Primitive, Box<dyn Module>>,
        discovery: &'a Discovery,
        topology: &'a Topology,
        hosts: &'a Hosts,
        load: &Load,
    ) -> Self {
        let leaves: BTreeSet<_> = hosts.all().map(|host| host.port.switch).collect();
        let (per_flow, ahead): (Vec<_>, Vec<_>) = modules.iter().partition(|(_, module)| module.chooses_per_flow());
        let mut chosen_ports: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
        let pairs = leaves.iter().flat_map(|&from| leaves.iter().map(move |&to| (from, to)));
        for (from, to) in pairs.filter(|_| !ahead.is_empty()) {
            let request = Request { flow: None, paths: &topology.paths(from, to), topology, load };
            for &(&primitive, module) in &ahead {
                for hop in module.choose(&request).map(|path| topology.forks(path, to)).unwrap_or_default() {
                    chosen_ports.entry(hop.switch).or_default().insert((primitive, to), hop.port);
                }
            }
        }
        let per_flow = per_flow.into_iter().map(|(&primitive, _)| primitive).collect();
        Self { config, discovery, topology, hosts, addresses: hosts.addresses(), leaves, per_flow, chosen_ports }
    }

    /// The entries are listed from the most needed on. The controller itself delivers to hosts that are left out.
    pub fn tables_of(&self, switch: SwitchId, takes_new_flows: bool) -> Tables {
        let mut groups = BTreeMap::new();
        let mut entries = probe_entries();
        entries.extend(fixed_entries());
        entries.extend(self.ecmp_entries(switch, &mut groups));
        entries.extend(self.source_entries(switch));
        entries.extend(self.destination_entries(switch));
        entries.extend(self.chosen_entries(switch));
        if takes_new_flows && self.leaves.contains(&switch) {
            let report = Instructions::apply([Action::Output(CONTROLLER)]).then(ECMP);
            entries.extend(self.per_flow.iter().flat_map(|&primitive| primitive_entries(primitive, None, &report)));
        }
        entries.extend(self.addresses.iter().map(|&(ip, host)| (address_query_key(ip), towards(host, switch, None))));
        let room = self.config.half_of_max_flows();
        Tables { is_cut_short: entries.len() > room, flows: entries.into_iter().take(room).collect(), groups }
    }

    /// Adds a group for each set of ports that is needed.
    fn ecmp_entries(&self, switch: SwitchId, groups: &mut BTreeMap<u32, Vec<PortNumber>>) -> Vec<Entry> {
        let mut entries = Vec::new();
        // The numbers are by switches and not by leaves, so that they stay as they are when hosts come and go.
        let destinations = BTreeSet::from_iter(self.topology.links.iter().map(|link| link.to));
        for (id, to) in (0..).zip(destinations).filter(|(_, to)| self.leaves.contains(to)) {
            let ports = self.topology.next_ports(switch, to);
            let action = match ports[..] {
                [] => continue,
                [port] => Action::Output(port),
                _ => {
                    let mut buckets = ports.repeat(LEAST_BUCKETS.div_ceil(ports.len()));
                    fastrand::Rng::with_seed(self.config.ecmp_seed ^ switch).shuffle(&mut buckets);
                    groups.insert(id, buckets);
                    Action::Group(id)
                }
            };
            entries.push((FlowKey::new(ECMP, 1, [Field::Metadata(to)]), Instructions::apply([action])));
        }
        entries
    }

    /// These spare the controller what comes from other switches, and from hosts that it knows.
    fn source_entries(&self, switch: SwitchId) -> impl Iterator<Item = Entry> {
        let ports = self.discovery.ports_of(switch).into_iter();
        let trunks = ports.filter(move |&port| self.discovery.is_trunk(Endpoint { switch, port }));
        let from_trunks = trunks.map(|port| FlowKey::new(SOURCES, 4, [Field::InPort(port)]));
        let own_hosts = self.hosts.senders().filter(move |host| host.port.switch == switch);
        let from_hosts =
            own_hosts.map(|host| FlowKey::new(SOURCES, 1, [Field::InPort(host.port.port), Field::MacSource(host.mac)]));
        from_trunks.chain(from_hosts).map(|key| (key, Instructions::default().then(DESTINATIONS)))
    }

    fn destination_entries(&self, switch: SwitchId) -> Vec<Entry> {
        let by_mac = |host: Host| {
            (FlowKey::new(DESTINATIONS, 2, [Field::MacDestination(host.mac)]), towards(host, switch, None))
        };
        let mut entries: Vec<_> = self.hosts.all().map(by_mac).collect();
        // Whatever a tag says, the IP address finds the host. So a wrong or unknown tag is still delivered.
        for &(ip, host) in &self.addresses {
            let tagged = [ANY_TAG, Field::family_of(ip), Field::IpDestination(ip)];
            let restore = Action::SetMacDestination(host.mac);
            if host.port.switch == switch {
                // The sender is behind the same port. A bridge there must not see its address come from outside.
                let key = FlowKey::new(DESTINATIONS, 4, tagged.into_iter().chain([Field::InPort(host.port.port)]));
                entries.push((
                    key,
                    Instructions::apply([restore, Action::SetMacSource(CONTROLLER_MAC), Action::Output(IN_PORT)]),
                ));
            }
            entries.push((FlowKey::new(DESTINATIONS, 3, tagged), towards(host, switch, Some(restore))));
        }
        entries
    }

    fn chosen_entries(&self, switch: SwitchId) -> impl Iterator<Item = Entry> {
        self.chosen_ports.get(&switch).into_iter().flatten().flat_map(|(&(primitive, to), &port)| {
            primitive_entries(primitive, Some(to), &Instructions::apply([Action::Output(port)]))
        })
    }
}

/// What `switch` does with a packet for `host`. If it is the last hop, it applies `last_action` first.
fn towards(host: Host, switch: SwitchId, last_action: Option<Action>) -> Instructions {
    if host.port.switch == switch {
        Instructions::apply(last_action.into_iter().chain([Action::Output(host.port.port)]))
    } else {
        Instructions { metadata: Some(host.port.switch), ..Instructions::default() }.then(ROUTES)
    }
}

/// Matches the question for an address. With an entry for that, hosts find each other while the controller is away.
fn address_query_key(ip: IpAddr) -> FlowKey {
    let fields = match ip {
        IpAddr::V4(ip) => vec![Field::MacDestination(BROADCAST), ARP, Field::ArpTarget(ip)],
        IpAddr::V6(ip) => {
            vec![MULTICAST, IPV6, ICMPV6, Field::Icmpv6Type(NEIGHBOR_SOLICITATION), Field::NeighborTarget(ip)]
        }
    };
    FlowKey::new(DESTINATIONS, 3, fields)
}

/// The entries that a switch gets as soon as it connects.
pub fn probe_entries() -> Vec<Entry> {
    let probe = |destination| {
        FlowKey::new(SOURCES, u16::MAX, [Field::MacDestination(destination), Field::EtherType(Prober::ETHER_TYPE)])
    };
    let report = Action::Output(CONTROLLER);
    let report_and_return = [report, Action::SetMacDestination(Prober::RETURNING), Action::Output(IN_PORT)];
    vec![
        (probe(Prober::OUTBOUND), Instructions::apply(report_and_return)),
        (probe(Prober::RETURNING), Instructions::apply([report])),
    ]
}

fn fixed_entries() -> Vec<Entry> {
    let report = Instructions::apply([Action::Output(CONTROLLER)]);
    let report_and_go_on = |priority, fields: &[Field]| {
        (FlowKey::new(SOURCES, priority, fields.iter().copied()), report.clone().then(DESTINATIONS))
    };
    vec![
        report_and_go_on(3, &[MULTICAST]),
        report_and_go_on(2, &[ARP]),
        report_and_go_on(2, &[IPV6, ICMPV6, Field::Icmpv6Type(NEIGHBOR_ADVERTISEMENT)]),
        report_and_go_on(0, &[]),
        (FlowKey::new(DESTINATIONS, 1, [MULTICAST]), Instructions::default()),
        (FlowKey::new(DESTINATIONS, 0, []), report.clone()),
        (FlowKey::new(ROUTES, 0, []), Instructions::default().then(ECMP)),
        (FlowKey::new(ECMP, 0, []), report),
    ]
}

/// Matches a primitive by its tags, and by its DSCP in either family.
fn primitive_entries(primitive: Primitive, to: Option<SwitchId>, instructions: &Instructions) -> [Entry; 3] {
    let value = Tag { primitive, communicator: 0, source: 0, destination: 0 }.to_mac();
    let dscp = Field::Dscp(primitive.dscp());
    let entry = |priority, fields: &[Field]| {
        let fields = to.map(Field::Metadata).into_iter().chain(fields.iter().copied());
        (FlowKey::new(ROUTES, priority, fields), instructions.clone())
    };
    [
        entry(PRIMITIVE_BY_TAG, &[Field::MaskedMacDestination { value, mask: Tag::PRIMITIVE_MASK }]),
        entry(PRIMITIVE_BY_DSCP, &[IPV4, dscp]),
        entry(PRIMITIVE_BY_DSCP, &[IPV6, dscp]),
    ]
}
