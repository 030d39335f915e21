//! What the controller does with a packet that a switch has passed on.

use super::{
    Controller,
    floods::FloodKind,
    hosts::Host,
    routes::Flow,
    tables::{ROUTES, SOURCES},
};
use crate::{
    modules::Request,
    openflow::ToSwitch,
    packet::{CONTROLLER_MAC, Marking, Packet, Prober, address_query, is_for_one_link, is_multicast},
    topology::Endpoint,
};
use std::time::Instant;

impl Controller {
    pub(super) fn handle_packet(&mut self, table: u8, ingress: Endpoint, frame: Vec<u8>, now: Instant) {
        let Some(packet) = Packet::parse(&frame) else { return };
        if [Prober::OUTBOUND, Prober::RETURNING].contains(&packet.destination) {
            if let Some(origin) = self.prober.origin(&frame) {
                self.is_topology_stale |= self.discovery.note_probe(origin, ingress, now);
            }
            return;
        }
        match table {
            SOURCES => self.learn_and_flood(&packet, ingress, &frame, now),
            ROUTES => {
                self.route(&packet, ingress);
            }
            _ => self.deliver(&packet, ingress, frame, now),
        }
    }

    /// The switch has sent the packet on itself, unless it is for many hosts.
    fn learn_and_flood(&mut self, packet: &Packet, ingress: Endpoint, frame: &[u8], now: Instant) {
        let is_from_a_host = self.discovery.is_edge(ingress, now) && !self.floods.contains(frame, now);
        if !is_from_a_host || is_multicast(packet.source) || packet.source == CONTROLLER_MAC {
            return;
        }
        let is_news = self.hosts.learn(packet, ingress, now);
        self.are_tables_stale |= is_news;
        if is_news && self.hosts.with_mac(packet.source).is_some_and(|host| host.port != ingress) {
            // The host has bonded links, or has moved in silence. Its answer says where it is to be reached.
            for (ip, _) in self.hosts.addresses().into_iter().filter(|(_, host)| host.mac == packet.source) {
                self.flood(&address_query(ip), FloodKind::AddressQuery, None, now);
            }
        }
        if is_multicast(packet.destination) && !is_for_one_link(packet.destination) {
            let kind = if packet.claimed_ip.is_some() { FloodKind::AddressQuery } else { FloodKind::Other };
            self.flood(frame, kind, Some(ingress), now);
        }
    }

    /// Asks the primitive's module for a path. The switch has sent this packet on by ECMP, so nothing waits for it.
    fn route(&mut self, packet: &Packet, ingress: Endpoint) -> Option<()> {
        let marking = Marking::of(packet)?;
        let ip = packet.ip?;
        let last_switch = self.destination_of(packet)?.port.switch;
        let flow =
            Flow { marking, source: ip.source, destination: ip.destination, first_switch: ingress.switch, last_switch };
        if !self.routes.would_take(&flow) || !self.connections.is_controlled(ingress.switch) {
            return None;
        }
        let paths = self.topology.paths(ingress.switch, last_switch);
        let request = Request { flow: Some(marking), paths: &paths, topology: &self.topology, load: &self.load };
        let path = self.modules.get(&marking.primitive())?.choose(&request)?.clone();
        let switches: Vec<_> = path.iter().filter_map(|hop| self.topology.names.get(&hop.switch)).collect();
        tracing::debug!("{marking:?} from {} to {} goes by {switches:?}", ip.source, ip.destination);
        self.are_tables_stale |= self.routes.add(flow, path, &self.topology, &mut self.load, &mut self.connections);
        Some(())
    }

    /// The switch does not know where the packet is to go.
    fn deliver(&mut self, packet: &Packet, ingress: Endpoint, mut frame: Vec<u8>, now: Instant) {
        // The one is an answer to a query of ours, and the other has been flooded where it came in.
        if packet.destination == CONTROLLER_MAC || is_multicast(packet.destination) {
            return;
        }
        match (self.destination_of(packet), packet.tagged_destination()) {
            (Some(host), None) if host.port == ingress => {}
            (Some(host), _) => {
                // This does as the entry that the switch lacks would.
                let source = if host.port == ingress { CONTROLLER_MAC } else { packet.source };
                frame[..12].copy_from_slice([host.mac, source].as_flattened());
                self.connections.send(host.port.switch, ToSwitch::PacketOut { ports: vec![host.port.port], frame });
            }
            // No host would take a tagged packet. TCP sends it again, and by then the host has answered.
            (None, Some(ip)) => self.flood(&address_query(ip), FloodKind::AddressQuery, None, now),
            (None, None) => self.flood(&frame, FloodKind::Other, Some(ingress), now),
        }
    }

    fn destination_of(&self, packet: &Packet) -> Option<Host> {
        let by_ip = packet.tagged_destination().and_then(|ip| self.hosts.with_ip(ip));
        by_ip.or_else(|| self.hosts.with_mac(packet.destination))
    }

    fn flood(&mut self, frame: &[u8], kind: FloodKind, except: Option<Endpoint>, now: Instant) {
        if !self.floods.admit(frame, kind, now) {
            return;
        }
        let edge_ports: Vec<_> = self.discovery.edge_ports(now).filter(|&port| Some(port) != except).collect();
        for of_one_switch in edge_ports.chunk_by(|one, next| one.switch == next.switch) {
            let ports = of_one_switch.iter().map(|endpoint| endpoint.port).collect();
            self.connections.send(of_one_switch[0].switch, ToSwitch::PacketOut { ports, frame: frame.to_vec() });
        }
    }
}
