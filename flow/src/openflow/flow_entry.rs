//! The parts of a flow entry, and their encodings.

use super::{Mac, OXM_BASIC, PortNumber};
use bytes::BufMut;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// What identifies a flow entry in a switch.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FlowKey {
    pub table: u8,
    pub priority: u16,
    /// A field comes after those that it depends on, as an IP address does after the ether type.
    pub fields: Vec<Field>,
}

/// A condition on a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Field {
    InPort(PortNumber),
    Metadata(u64),
    MacDestination(Mac),
    MaskedMacDestination { value: Mac, mask: Mac },
    MacSource(Mac),
    EtherType(u16),
    Dscp(u8),
    IpProtocol(u8),
    IpSource(IpAddr),
    IpDestination(IpAddr),
    ArpTarget(Ipv4Addr),
    Icmpv6Type(u8),
    NeighborTarget(Ipv6Addr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Output(PortNumber),
    Group(u32),
    SetMacDestination(Mac),
    SetMacSource(Mac),
}

/// What a flow entry does, in this order. With nothing to do, it drops the packet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Instructions {
    pub actions: Vec<Action>,
    pub metadata: Option<u64>,
    pub next_table: Option<u8>,
}

impl FlowKey {
    pub fn new(table: u8, priority: u16, fields: impl IntoIterator<Item = Field>) -> Self {
        Self { table, priority, fields: fields.into_iter().collect() }
    }
}

impl Field {
    /// The ether type that a condition on `ip` depends on.
    pub fn family_of(ip: IpAddr) -> Self {
        Self::EtherType(if ip.is_ipv4() { libc::ETH_P_IP } else { libc::ETH_P_IPV6 } as u16)
    }

    fn to_bytes(self) -> Vec<u8> {
        let (number, value): (u8, Vec<u8>) = match self {
            Self::InPort(port) => (0, port.to_be_bytes().into()),
            Self::Metadata(metadata) => (2, metadata.to_be_bytes().into()),
            Self::MacDestination(mac) => (3, mac.into()),
            Self::MaskedMacDestination { value, mask } => {
                let masked: Mac = std::array::from_fn(|index| value[index] & mask[index]);
                (3, [masked, mask].concat())
            }
            Self::MacSource(mac) => (4, mac.into()),
            Self::EtherType(kind) => (5, kind.to_be_bytes().into()),
            Self::Dscp(dscp) => (8, vec![dscp]),
            Self::IpProtocol(protocol) => (10, vec![protocol]),
            Self::IpSource(IpAddr::V4(ip)) => (11, ip.octets().into()),
            Self::IpDestination(IpAddr::V4(ip)) => (12, ip.octets().into()),
            Self::ArpTarget(ip) => (23, ip.octets().into()),
            Self::IpSource(IpAddr::V6(ip)) => (26, ip.octets().into()),
            Self::IpDestination(IpAddr::V6(ip)) => (27, ip.octets().into()),
            Self::Icmpv6Type(kind) => (29, vec![kind]),
            Self::NeighborTarget(ip) => (31, ip.octets().into()),
        };
        let has_mask = matches!(self, Self::MaskedMacDestination { .. });
        [&OXM_BASIC.to_be_bytes()[..], &[number << 1 | u8::from(has_mask), value.len() as u8], &value].concat()
    }
}

pub fn encode_match(fields: &[Field], out: &mut Vec<u8>) {
    const OXM_MATCH: u16 = 1;
    let body: Vec<u8> = fields.iter().flat_map(|field| field.to_bytes()).collect();
    // A match is the one element whose length leaves out its padding.
    let length = 4 + body.len();
    out.put_u16(OXM_MATCH);
    out.put_u16(length as u16);
    out.put_slice(&body);
    out.put_bytes(0, length.next_multiple_of(8) - length);
}

pub fn encode_actions(actions: &[Action]) -> Vec<u8> {
    const OUTPUT: u16 = 0;
    const GROUP: u16 = 22;
    const SET_FIELD: u16 = 25;
    /// The controller gets the whole of a packet, and the switch keeps no copy.
    const WHOLE_PACKET: [u8; 2] = [0xff; 2];
    let mut out = Vec::new();
    for &action in actions {
        match action {
            Action::Output(port) => put_element(&mut out, OUTPUT, &[&port.to_be_bytes()[..], &WHOLE_PACKET].concat()),
            Action::Group(group) => put_element(&mut out, GROUP, &group.to_be_bytes()),
            Action::SetMacDestination(mac) => put_element(&mut out, SET_FIELD, &Field::MacDestination(mac).to_bytes()),
            Action::SetMacSource(mac) => put_element(&mut out, SET_FIELD, &Field::MacSource(mac).to_bytes()),
        }
    }
    out
}

impl Instructions {
    pub fn apply(actions: impl IntoIterator<Item = Action>) -> Self {
        Self { actions: actions.into_iter().collect(), ..Self::default() }
    }

    pub fn then(self, next_table: u8) -> Self {
        Self { next_table: Some(next_table), ..self }
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        const GOTO_TABLE: u16 = 1;
        const WRITE_METADATA: u16 = 2;
        const APPLY_ACTIONS: u16 = 4;
        const PADDING: &[u8] = &[0; 4];
        if !self.actions.is_empty() {
            put_element(out, APPLY_ACTIONS, &[PADDING, &encode_actions(&self.actions)].concat());
        }
        if let Some(metadata) = self.metadata {
            put_element(out, WRITE_METADATA, &[PADDING, &metadata.to_be_bytes(), &[0xff; 8]].concat());
        }
        if let Some(table) = self.next_table {
            put_element(out, GOTO_TABLE, &[table]);
        }
    }
}

/// Writes a type, a length and `body`, padded to a multiple of 8 bytes.
pub fn put_element(out: &mut Vec<u8>, kind: u16, body: &[u8]) {
    let length = (4 + body.len()).next_multiple_of(8);
    out.put_u16(kind);
    out.put_u16(length as u16);
    out.put_slice(body);
    out.put_bytes(0, length - 4 - body.len());
}
