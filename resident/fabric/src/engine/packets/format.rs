//! The bytes of a packet: a header of 16, and then a part of an untagged message or a [`Control`].

use super::updates::{Confirmation, Update};
use crate::engine::announced::Announcement;
use ckpt_abi::fabric::{EndpointId, Name};
use serde::{Deserialize, Serialize};

pub const HEADER_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A part of an untagged message, with more to follow.
    Part,
    /// The end of an untagged message, with its completion data.
    Last(Option<u32>),
    Control,
}

/// What one engine asks of another.
#[derive(Debug, Serialize, Deserialize)]
pub enum Control {
    Ask(Ask),
    Announce(Announcement),
    Update(Update),
    Confirm(Confirmation),
    /// The parked send with this key has been received already.
    Release(u64),
    /// Proves that a newly opened endpoint can be reached.
    Ping,
}

/// Asks for some bytes of `source`, in a reply whose tag has `number` in it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Ask {
    pub asker: Name,
    pub source: Source,
    pub offset: u64,
    pub length: u64,
    pub is_last: bool,
    pub number: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Source {
    Parked(u64),
    Region { key: u64, offset: u64 },
}

/// A packet's place among those from its sender to its receiver. It starts over in each epoch, and wraps round.
pub type Sequence = u16;

pub struct Packet<'a> {
    pub sender: EndpointId,
    pub sequence: Sequence,
    pub kind: Kind,
    pub body: &'a [u8],
}

/// The sequence number is filled in by [`stamp`], once it is known.
pub fn encode(sender: EndpointId, kind: Kind, body: &[u8]) -> Vec<u8> {
    let (code, data): (u16, u32) = match kind {
        Kind::Part => (0, 0),
        Kind::Last(None) => (1, 0),
        Kind::Last(Some(data)) => (2, data),
        Kind::Control => (3, 0),
    };
    [&Sequence::MAX.to_le_bytes()[..], &code.to_le_bytes(), &data.to_le_bytes(), &sender.0.to_le_bytes(), body].concat()
}

pub fn stamp(packet: &mut [u8], sequence: Sequence) {
    packet[..size_of::<Sequence>()].copy_from_slice(&sequence.to_le_bytes());
}

pub fn decode(packet: &[u8]) -> Option<Packet<'_>> {
    let (&sequence, rest) = packet.split_first_chunk()?;
    let (&code, rest) = rest.split_first_chunk()?;
    let (&data, rest) = rest.split_first_chunk()?;
    let (&sender, body) = rest.split_first_chunk()?;
    let kinds = [Kind::Part, Kind::Last(None), Kind::Last(Some(u32::from_le_bytes(data))), Kind::Control];
    let kind = *kinds.get(usize::from(u16::from_le_bytes(code)))?;
    Some(Packet {
        sender: EndpointId(u64::from_le_bytes(sender)),
        sequence: Sequence::from_le_bytes(sequence),
        kind,
        body,
    })
}
