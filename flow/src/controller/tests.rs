//! Runs the controller against a model of two leaves and two spines, with a pretend clock.

use super::{
    tables::{ROUTES, SOURCES},
    *,
};
use crate::{
    openflow::{Action, FlowKey, LOCAL, PortDescription, PortNumber},
    packet::address_query,
};
use ckpt_abi::flow::Tag;
use etherparse::{ArpEthIpv4Packet, ArpOperation, PacketBuilder};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

/// Switches 1 and 2 are the leaves. A port towards a switch has that switch's number.
const SWITCHES: [SwitchId; 4] = [1, 2, 3, 4];
const HOST_PORT: PortNumber = 9;

fn neighbours(switch: SwitchId) -> [PortNumber; 2] {
    if switch <= 2 { [3, 4] } else { [1, 2] }
}

struct Network {
    controller: Controller,
    now: Instant,
    /// The cookie and the actions of each entry of each switch. A connection has its switch's number.
    tables: BTreeMap<SwitchId, BTreeMap<FlowKey, (u64, Vec<Action>)>>,
    emptied: Vec<SwitchId>,
    packets_to_hosts: Vec<(SwitchId, Vec<u8>)>,
}

impl Network {
    fn new(settings: &str, connected: &[SwitchId]) -> Self {
        let controller = Controller::new(Config::parse(settings).unwrap());
        let now = Instant::now();
        let mut network = Self { controller, now, tables: BTreeMap::new(), emptied: vec![], packets_to_hosts: vec![] };
        connected.iter().for_each(|&switch| network.connect(switch));
        network.tick(4);
        network
    }

    fn connect(&mut self, switch: SwitchId) {
        self.handle(Event::Disconnected(switch, String::new()));
        self.handle(Event::Connected(switch, ([127, 0, 0, 1], 1).into()));
        self.handle(Event::Message(switch, FromSwitch::Features(switch)));
        let ports = neighbours(switch).into_iter().chain([HOST_PORT, LOCAL]);
        let describe = |number| PortDescription { number, name: format!("s{switch}"), is_up: number != LOCAL };
        self.handle(Event::Message(switch, FromSwitch::Ports(ports.map(describe).collect())));
    }

    fn tick(&mut self, times: u32) {
        for _ in 0..times {
            self.now += TICK;
            self.handle(Event::Tick);
        }
    }

    fn handle(&mut self, event: Event) {
        self.controller.handle(event, self.now);
        let outputs = self.controller.take_outputs(self.now).into_iter();
        let sent = outputs
            .filter_map(|output| if let Output::Send(to, message) = output { Some((to, message)) } else { None });
        let answers: Vec<_> = sent.flat_map(|(switch, message)| self.obey(switch, message)).collect();
        answers.into_iter().for_each(|(switch, answer)| self.handle(Event::Message(switch, answer)));
    }

    fn obey(&mut self, switch: SwitchId, message: ToSwitch) -> Vec<(SwitchId, FromSwitch)> {
        let table = self.tables.entry(switch).or_default();
        self.emptied.extend((message == ToSwitch::DELETE_ALL_FLOWS).then_some(switch));
        match message {
            ToSwitch::AddFlow { key, instructions, cookie, .. } => {
                drop(table.insert(key, (cookie, instructions.actions)))
            }
            ToSwitch::DeleteFlow(key) => drop(table.remove(&key)),
            ToSwitch::DeleteFlows { cookie, mask } => table.retain(|_, (own, _)| *own & mask != cookie & mask),
            ToSwitch::PacketOut { ports, frame } if ports.contains(&HOST_PORT) => {
                self.packets_to_hosts.push((switch, frame))
            }
            ToSwitch::PacketOut { ports, frame } => {
                let port = ports[0];
                let arrived = FromSwitch::PacketIn { table: SOURCES, port: switch as u32, frame: frame.clone() };
                return vec![(port.into(), arrived), (switch, FromSwitch::PacketIn { table: SOURCES, port, frame })];
            }
            ToSwitch::PortStatsRequest => return vec![(switch, FromSwitch::PortStats(Vec::new()))],
            _ => {}
        }
        assert!(table.len() <= self.controller.config.max_flows);
        Vec::new()
    }

    fn packet_in(&mut self, switch: SwitchId, table: u8, frame: Vec<u8>) {
        self.handle(Event::Message(switch, FromSwitch::PacketIn { table, port: HOST_PORT, frame }));
    }

    /// Has a host announce itself. Its number is the last byte of both its addresses.
    fn announce(&mut self, leaf: SwitchId, host: u8) -> Vec<u8> {
        let sender_mac = [2, 0, 0, 0, 0, host];
        let ip = [10, 0, 0, host];
        let arp = ArpEthIpv4Packet {
            operation: ArpOperation::REQUEST,
            sender_mac,
            sender_ipv4: ip,
            target_mac: [0; 6],
            target_ipv4: ip,
        };
        let mut frame = Vec::new();
        PacketBuilder::ethernet2(sender_mac, [0xff; 6]).arp(arp.to_arp_packet()).write(&mut frame).unwrap();
        self.packet_in(leaf, SOURCES, frame.clone());
        frame
    }

    /// The ports that the routes of a switch lead to, oldest first.
    fn routes(&self, switch: SwitchId) -> Vec<(u64, Action)> {
        let routes = self.tables[&switch].values().filter(|(cookie, _)| *cookie != 0);
        Vec::from_iter(BTreeMap::from_iter(routes.map(|(cookie, actions)| (*cookie, actions[0]))))
    }
}

fn tagged(primitive: Primitive, source: u16, to_host: u8) -> Vec<u8> {
    let tag = Tag { primitive, communicator: 0, source, destination: 0 };
    let ip = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], tag.to_mac()).ipv4([10, 0, 0, 1], [10, 0, 0, to_host], 64);
    let mut frame = Vec::new();
    ip.tcp(1, 2, 3, 4).write(&mut frame, b"").unwrap();
    frame
}

#[test]
fn switches_keep_an_earlier_controllers_entries_while_a_neighbour_has_yet_to_connect() {
    let mut network = Network::new("", &[1, 3, 4]);
    assert_eq!(network.emptied, [0; 0]);
    network.connect(2);
    network.tick(4);
    assert_eq!(network.emptied, SWITCHES);

    let mut network = Network::new("", &[1, 3, 4]);
    network.tick(20);
    assert_eq!(network.emptied, [1, 3, 4]);
}

#[test]
fn a_collectives_flows_start_on_the_quieter_link_and_then_take_turns() {
    let mut network = Network::new("", &SWITCHES);
    network.announce(1, 1);
    network.announce(2, 2);
    for sent_bytes in [0, 1 << 30] {
        network.handle(Event::Message(1, FromSwitch::PortStats(vec![(3, sent_bytes), (4, sent_bytes / 10)])));
        network.tick(1);
    }
    for source in [0, 0, 1, 2, 3] {
        network.packet_in(1, ROUTES, tagged(Primitive::Alltoall, source, 2));
    }
    let ports: Vec<_> = network.routes(1).into_iter().map(|(_, action)| action).collect();
    assert_eq!(ports, [4, 3, 4, 3].map(Action::Output));
    assert_eq!(network.routes(3), []);
}

#[test]
fn a_switch_that_is_full_reports_no_new_flows_until_some_routes_have_expired() {
    let mut network =
        Network::new("max_flows = 64\nprimitives = { default.module = 'ecmp', send.module = 'spread' }", &SWITCHES);
    network.announce(1, 1);
    network.announce(2, 2);
    let reports = |network: &Network| {
        network.tables[&1]
            .iter()
            .any(|(key, (cookie, actions))| key.table == ROUTES && *cookie == 0 && !actions.is_empty())
    };
    (0..100).for_each(|source| network.packet_in(1, ROUTES, tagged(Primitive::Send, source, 2)));
    assert_eq!((network.routes(1).len(), reports(&network)), (32, false));
    for (cookie, _) in network.routes(1).into_iter().take(8) {
        assert!(!reports(&network));
        network.handle(Event::Message(1, FromSwitch::FlowRemoved { cookie }));
    }
    assert_eq!((network.routes(1).len(), reports(&network)), (24, true));
}

#[test]
fn a_flooded_frame_that_comes_back_is_neither_flooded_again_nor_moves_its_host() {
    let mut network = Network::new("", &SWITCHES);
    let frame = network.announce(1, 1);
    network.announce(2, 1);
    let copies = network.packets_to_hosts.iter().filter(|(_, sent)| *sent == frame);
    assert_eq!(Vec::from_iter(copies.map(|(switch, _)| *switch)), [2, 3, 4]);

    network.packet_in(2, tables::DESTINATIONS, tagged(Primitive::Send, 0, 1));
    let (switch, delivered) = network.packets_to_hosts.pop().unwrap();
    assert_eq!((switch, &delivered[..6]), (1, &[2, 0, 0, 0, 0, 1][..]));
}

#[test]
fn a_host_that_sends_from_two_ports_is_asked_and_meanwhile_stays_where_it_has_announced_itself() {
    let mut network = Network::new("", &SWITCHES);
    network.announce(1, 1);
    network.packet_in(2, SOURCES, tagged(Primitive::Send, 0, 2));
    assert_eq!(network.packets_to_hosts.pop(), Some((4, address_query([10, 0, 0, 1].into()))));
    let hosts = &network.controller.hosts;
    assert_eq!(Vec::from_iter(hosts.senders().map(|host| host.port.switch)), [1, 2]);
    assert_eq!(Vec::from_iter(hosts.all().map(|host| host.port.switch)), [1]);
}

#[test]
fn a_stream_of_multicasts_leaves_room_for_address_queries_and_lacp_is_not_flooded() {
    let mut network = Network::new("", &SWITCHES);
    let frame =
        |destination: [u8; 6], number: u32| [&destination[..], &[2; 8], &number.to_be_bytes(), &[0; 1006]].concat();
    network.packets_to_hosts.clear();
    network.packet_in(1, SOURCES, frame([1, 0x80, 0xc2, 0, 0, 2], 0));
    assert_eq!(network.packets_to_hosts, []);
    (0..1000).for_each(|number| network.packet_in(1, SOURCES, frame([1, 0, 0x5e, 0, 0, 1], number)));
    assert_eq!(network.packets_to_hosts.len(), 3 * 256);
    let query = network.announce(1, 1);
    assert_eq!(network.packets_to_hosts.pop(), Some((4, query)));
}

#[test]
fn a_port_that_has_once_reflected_a_probe_gets_its_hosts_back() {
    let mut network = Network::new("", &SWITCHES);
    let port = Endpoint { switch: 1, port: HOST_PORT };
    network.packet_in(1, SOURCES, network.controller.prober.probe(port));
    assert!(network.controller.discovery.is_trunk(port));
    network.tick(61);
    network.announce(1, 1);
    assert_eq!(network.controller.hosts.all().count(), 1);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..ProptestConfig::default() })]

    /// `obey` checks the limit after each message.
    #[test]
    fn after_any_events_the_tables_are_within_their_limit_and_the_network_recovers(
        events in vec((0..12u8, 1..=4u64, any::<u8>(), vec(any::<u8>(), 0..60)), 0..200),
    ) {
        let mut network = Network::new("max_flows = 64\nprimitives.bcast = { module = 'pin', spine = 's3' }", &SWITCHES);
        for (kind, switch, number, noise) in events {
            let port = PortDescription { number: (number % 5).into(), name: String::new(), is_up: number > 127 };
            match kind {
                0 => network.connect(switch),
                1 => network.handle(Event::Disconnected(switch, String::new())),
                2 => network.handle(Event::Message(switch, FromSwitch::Ports(vec![port]))),
                3 => network.handle(Event::Message(switch, FromSwitch::FlowRemoved { cookie: 1 << 63 | u64::from(number) })),
                4 => network.packet_in(switch, number % 4, noise),
                5 | 6 => network.tick(u32::from(number % 8)),
                7 => drop(network.announce(switch, number % 16)),
                _ => network.packet_in(switch, ROUTES, tagged(Primitive::Send, noise.len() as u16, number % 16)),
            }
        }
        SWITCHES.into_iter().for_each(|switch| network.connect(switch));
        network.tick(4);
        network.announce(1, 1);
        network.announce(2, 2);
        network.packet_in(1, ROUTES, tagged(Primitive::Send, 0, 2));
        prop_assert_eq!(network.controller.topology.paths(1, 2).len(), 2);
        prop_assert_eq!(network.routes(1).len(), 1);
    }
}
