//! Reads the Ethernet frames that switches pass to the controller, and writes those that it sends out itself.

use crate::{openflow::Mac, topology::Endpoint};
use bytes::{Buf, BufMut};
use ckpt_abi::flow::{Primitive, Tag};
use etherparse::{
    ArpEthIpv4Packet, ArpOperation, Ethernet2Header, Icmpv6Type, LaxNetSlice, LaxSlicedPacket, PacketBuilder,
    TransportSlice,
};
use std::{
    hash::{BuildHasher, RandomState},
    net::{IpAddr, Ipv6Addr},
};

/// The source of the controller's own frames.
pub const CONTROLLER_MAC: Mac = [0x02, b'c', b'k', b'p', b't', 0];
pub const BROADCAST: Mac = [0xff; 6];

pub const NEIGHBOR_SOLICITATION: u8 = 135;
pub const NEIGHBOR_ADVERTISEMENT: u8 = 136;

/// What the controller needs to know of a frame.
#[derive(Debug)]
pub struct Packet {
    pub source: Mac,
    pub destination: Mac,
    pub ip: Option<IpHeader>,
    /// The address that the sender gives as its own, by ARP or neighbour discovery.
    pub claimed_ip: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug)]
pub struct IpHeader {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub dscp: u8,
}

impl Packet {
    /// Returns `None` only if there is no whole Ethernet header.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let (ethernet, _) = Ethernet2Header::from_slice(frame).ok()?;
        let layers = LaxSlicedPacket::from_ethernet(frame).ok()?;
        let mut packet =
            Self { source: ethernet.source, destination: ethernet.destination, ip: None, claimed_ip: None };
        match &layers.net {
            Some(LaxNetSlice::Arp(arp)) => {
                packet.claimed_ip = <[u8; 4]>::try_from(arp.sender_protocol_addr()).ok().map(IpAddr::from);
            }
            Some(LaxNetSlice::Ipv4(ip)) => {
                let header = ip.header();
                let destination = header.destination().into();
                packet.ip = Some(IpHeader { source: header.source().into(), destination, dscp: header.dcp().value() });
            }
            Some(LaxNetSlice::Ipv6(ip)) => {
                let header = ip.header();
                let source = header.source().into();
                packet.ip =
                    Some(IpHeader { source, destination: header.destination().into(), dscp: header.dscp().value() });
                packet.claimed_ip = claimed_by_neighbor_discovery(source, layers.transport);
            }
            None => {}
        }
        packet.claimed_ip = packet.claimed_ip.filter(|ip| !ip.is_unspecified());
        Some(packet)
    }

    /// The destination of an IP packet whose MAC address has a tag's prefix, be its primitive known or not.
    pub fn tagged_destination(&self) -> Option<IpAddr> {
        self.ip.filter(|_| self.destination[0] == Tag::PREFIX).map(|ip| ip.destination)
    }
}

fn claimed_by_neighbor_discovery(source: IpAddr, transport: Option<TransportSlice>) -> Option<IpAddr> {
    let Some(TransportSlice::Icmpv6(message)) = transport else { return None };
    match message.type_u8() {
        NEIGHBOR_SOLICITATION => Some(source),
        NEIGHBOR_ADVERTISEMENT => message.payload().first_chunk::<16>().map(|&target| target.into()),
        _ => None,
    }
}

pub fn is_multicast(mac: Mac) -> bool {
    mac[0] & 1 == 1
}

/// Whether no bridge may pass the frame on, as with LACP and LLDP. Those of spanning trees pass, so that other
/// switches can see a loop through ours.
pub fn is_for_one_link(destination: Mac) -> bool {
    matches!(destination, [0x01, 0x80, 0xc2, 0, 0, 0x01..=0x0f])
}

/// How a packet says which MPI call it serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Marking {
    /// A tag, less its destination. The ranks of one host are reached the same way.
    Tag {
        primitive: Primitive,
        communicator: u8,
        source: u16,
    },
    Dscp(Primitive),
}

impl Marking {
    pub fn of(packet: &Packet) -> Option<Self> {
        match Tag::from_mac(packet.destination) {
            Some(Tag { primitive, communicator, source, .. }) => Some(Self::Tag { primitive, communicator, source }),
            None => Primitive::from_dscp(packet.ip?.dscp).map(Self::Dscp),
        }
    }

    pub fn primitive(self) -> Primitive {
        match self {
            Self::Tag { primitive, .. } | Self::Dscp(primitive) => primitive,
        }
    }

    /// Whether both could belong to one collective call.
    pub fn is_same_call(self, other: Self) -> bool {
        match (self, other) {
            (Self::Tag { communicator: one, .. }, Self::Tag { communicator: another, .. }) if one != another => false,
            _ => self.primitive() == other.primitive(),
        }
    }
}

/// Writes a frame that asks the owner of `ip` to answer: an ARP probe, or a neighbour solicitation.
pub fn address_query(ip: IpAddr) -> Vec<u8> {
    const OWN_IPV6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0x63, 0x6bff, 0xfe70, 0x7400);
    const SOURCE_MAC_OPTION: [u8; 2] = [1, 1];
    let mut frame = Vec::new();
    let written = match ip {
        IpAddr::V4(ip) => {
            let query = ArpEthIpv4Packet {
                operation: ArpOperation::REQUEST,
                sender_mac: CONTROLLER_MAC,
                sender_ipv4: [0; 4],
                target_mac: [0; 6],
                target_ipv4: ip.octets(),
            };
            PacketBuilder::ethernet2(CONTROLLER_MAC, BROADCAST).arp(query.to_arp_packet()).write(&mut frame)
        }
        IpAddr::V6(ip) => {
            let [.., x, y, z] = ip.octets();
            let solicited_nodes = [0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, x, y, z];
            let body = [&ip.octets()[..], &SOURCE_MAC_OPTION, &CONTROLLER_MAC].concat();
            let ethernet = PacketBuilder::ethernet2(CONTROLLER_MAC, [0x33, 0x33, 0xff, x, y, z]);
            let ip = ethernet.ipv6(OWN_IPV6.octets(), solicited_nodes, u8::MAX);
            ip.icmpv6(Icmpv6Type::NeighborSolicitation).write(&mut frame, &body)
        }
    };
    written.expect("a vector takes any frame");
    frame
}

/// Writes and checks the frames by which the controller finds links. Each names the port that it was sent from.
///
/// A switch passes a probe to the controller, and also sends it back. So a port is known to lead to a switch even
/// while that switch has no controller.
#[derive(Default)]
pub struct Prober {
    /// This keeps a host from making up a probe of another port's.
    key: RandomState,
}

impl Prober {
    /// IEEE 802 leaves this ether type to local experiments.
    pub const ETHER_TYPE: u16 = 0x88b5;
    /// The destination of a probe on its way out. Unlike LLDP's, it passes ordinary bridges between two switches.
    pub const OUTBOUND: Mac = [0x03, b'c', b'k', b'p', b't', 0];
    pub const RETURNING: Mac = [0x03, b'c', b'k', b'p', b't', 1];

    pub fn probe(&self, from: Endpoint) -> Vec<u8> {
        const SHORTEST_FRAME: usize = 60;
        let mut frame = [Self::OUTBOUND, CONTROLLER_MAC].concat();
        frame.put_u16(Self::ETHER_TYPE);
        frame.put_u64(from.switch);
        frame.put_u32(from.port);
        frame.put_u64(self.key.hash_one(from));
        frame.resize(SHORTEST_FRAME, 0);
        frame
    }

    /// Returns `None` for anything but a probe of this controller's.
    pub fn origin(&self, frame: &[u8]) -> Option<Endpoint> {
        let mut body = frame.get(Ethernet2Header::LEN..)?;
        let from = Endpoint { switch: body.try_get_u64().ok()?, port: body.try_get_u32().ok()? };
        (body.try_get_u64().ok()? == self.key.hash_one(from)).then_some(from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_frame_with_a_header_gives_its_addresses(
            ip: IpAddr, damage in vec(any::<(prop::sample::Index, u8)>(), 0..4), cut in 0..100usize,
        ) {
            let mut frame = address_query(ip);
            for (position, byte) in damage {
                *position.get_mut(&mut frame) = byte;
            }
            frame.truncate(cut);
            let source = Packet::parse(&frame).map(|packet| packet.source.to_vec());
            prop_assert_eq!(source.as_deref(), frame.get(6..12).filter(|_| cut >= 14));
        }

        #[test]
        fn a_probe_counts_only_unchanged_and_for_its_own_controller(switch: u64, port: u32, changed in 14..34usize) {
            let prober = Prober::default();
            let from = Endpoint { switch, port };
            let mut frame = prober.probe(from);
            prop_assert_eq!(prober.origin(&frame), Some(from));
            prop_assert_eq!(Prober::default().origin(&frame), None);
            frame[changed] ^= 1;
            prop_assert_eq!(prober.origin(&frame), None);
        }
    }
}
