//! Flow tags: what a packet says about the MPI call that it serves, and how a rank tells that to its host's tagger.
//!
//! A restarted rank speaks to the taggers and the controller of a later release, so these numbers never change.

use std::fmt;

/// The programs of a job with flow tags have this variable. So the setting is in every checkpoint of theirs.
pub const VARIABLE: &str = "CKPT_FLOW_TAGS";
/// The name, in the scratch folder, of the library that tags a rank's traffic. Only a job with flow tags has it.
pub const LIBRARY: &str = "libckpt_flow_tags.so";
/// The name, in the scratch folder, of the file that holds the job's [`JobKey`].
pub const KEY_FILE: &str = "flow-key";

/// The datagrams by which ranks introduce themselves start like this. They are repeated if lost, so no checkpoint
/// saves them.
pub const INTRODUCTION_MAGIC: [u8; 8] = *b"ckptflow";

/// The bytes by which a job's ranks know each other's datagrams from a stranger's.
pub type JobKey = [u8; 16];

/// The kinds of traffic that can be routed apart. A call's nonblocking and vector forms count as the call itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum Primitive {
    /// MPI's traffic outside the calls below, such as that of `MPI_Init` or `MPI_Comm_split`.
    Other,
    /// Point-to-point messages. The receiver's part in one counts too.
    Send,
    Barrier,
    Bcast,
    Reduce,
    Allreduce,
    Gather,
    Allgather,
    Scatter,
    Alltoall,
    ReduceScatter,
    Scan,
    /// The neighbourhood collectives.
    Neighbor,
    /// One-sided communication.
    Rma,
    /// What the job's proxies send each other, such as partner copies.
    Checkpoint = 15,
}

impl Primitive {
    /// Every primitive, with its name in the controller's settings.
    pub const NAMES: [(Self, &str); 15] = [
        (Self::Other, "other"),
        (Self::Send, "send"),
        (Self::Barrier, "barrier"),
        (Self::Bcast, "bcast"),
        (Self::Reduce, "reduce"),
        (Self::Allreduce, "allreduce"),
        (Self::Gather, "gather"),
        (Self::Allgather, "allgather"),
        (Self::Scatter, "scatter"),
        (Self::Alltoall, "alltoall"),
        (Self::ReduceScatter, "reduce_scatter"),
        (Self::Scan, "scan"),
        (Self::Neighbor, "neighbor"),
        (Self::Rma, "rma"),
        (Self::Checkpoint, "checkpoint"),
    ];

    /// Lists every primitive.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::NAMES.into_iter().map(|(primitive, _)| primitive)
    }

    /// Returns `None` for a number that no primitive has.
    pub fn from_number(number: u8) -> Option<Self> {
        Self::all().find(|&primitive| primitive as u8 == number)
    }

    /// The code point that stands for the primitive. It is from the 16 that RFC 2474 leaves to local use.
    pub fn dscp(self) -> u8 {
        (self as u8) << 2 | 0b11
    }

    /// The value of `IP_TOS` or `IPV6_TCLASS` that gives a socket's packets [`Self::dscp`].
    pub fn traffic_class(self) -> u8 {
        self.dscp() << 2
    }

    /// Returns `None` for a code point that stands for no primitive.
    pub fn from_dscp(dscp: u8) -> Option<Self> {
        Self::all().find(|primitive| primitive.dscp() == dscp)
    }
}

impl fmt::Display for Primitive {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = Self::NAMES.iter().find(|(primitive, _)| primitive == self);
        out.write_str(named.map_or("", |(_, name)| name))
    }
}

/// What a packet's destination MAC address says.
///
/// From the first bit on, that has [`Tag::PREFIX`] in 8 bits, the primitive in 4, the communicator in 8, and the
/// source and the destination in 14 each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    pub primitive: Primitive,
    /// The sender's number for the communicator, which is 0 for `MPI_COMM_WORLD`.
    pub communicator: u8,
    /// The sender's rank in `MPI_COMM_WORLD`, as [`Tag::rank_field`] gives it.
    pub source: u16,
    /// The receiver's rank, likewise.
    pub destination: u16,
}

impl Tag {
    /// The first byte of every tag. It makes the address a locally administered unicast one.
    pub const PREFIX: u8 = 0xce;
    /// The bits of an address that hold the prefix and the primitive.
    pub const PRIMITIVE_MASK: [u8; 6] = [0xff, 0xf0, 0, 0, 0, 0];
    /// The bits that hold all but the destination.
    pub const SENDER_MASK: [u8; 6] = [0xff, 0xff, 0xff, 0xff, 0xc0, 0];
    /// The communicator of a call that names none.
    pub const NO_COMMUNICATOR: u8 = u8::MAX;
    /// The rank of a process that has not said which it is.
    pub const UNKNOWN_RANK: u16 = 0x3fff;

    /// Fits a rank into its field. Ranks that are too large wrap round.
    pub fn rank_field(rank: Option<u32>) -> u16 {
        rank.map_or(Self::UNKNOWN_RANK, |rank| (rank % u32::from(Self::UNKNOWN_RANK)) as u16)
    }

    /// Encodes the tag.
    pub fn to_mac(self) -> [u8; 6] {
        let bits = u64::from(Self::PREFIX) << 40
            | (self.primitive as u64) << 36
            | u64::from(self.communicator) << 28
            | u64::from(self.source & Self::UNKNOWN_RANK) << 14
            | u64::from(self.destination & Self::UNKNOWN_RANK);
        let [_, _, mac @ ..] = bits.to_be_bytes();
        mac
    }

    /// Returns `None` for an address that is no tag, or whose primitive is unknown.
    pub fn from_mac(mac: [u8; 6]) -> Option<Self> {
        let primitive = Primitive::from_number(mac[1] >> 4).filter(|_| mac[0] == Self::PREFIX)?;
        let bits = mac.iter().fold(0u64, |bits, &byte| bits << 8 | u64::from(byte));
        Some(Self {
            primitive,
            communicator: (bits >> 28) as u8,
            source: (bits >> 14) as u16 & Self::UNKNOWN_RANK,
            destination: bits as u16 & Self::UNKNOWN_RANK,
        })
    }
}

/// A UDP datagram by which a process sets the tag of one of its TCP connections.
///
/// It is addressed to [`Declaration::PORT`] of the connection's peer, so that it meets the same tagger as the
/// connection's packets do. The tagger takes note and drops it, which a sender with `IP_RECVERR` sees as `ENOBUFS`.
#[derive(Clone, Copy, Debug)]
pub struct Declaration {
    /// The socket's `SO_COOKIE`.
    pub cookie: u64,
    /// How many bytes still wait in the socket. They keep the tag that the connection has.
    pub unsent: u32,
    pub tag: Tag,
}

impl Declaration {
    /// The discard service's port, so that a declaration which meets no tagger does no harm.
    pub const PORT: u16 = 9;
    /// A declaration starts with these bytes. Its numbers are in the host's byte order.
    pub const MAGIC: [u8; 4] = *b"ckf1";
    pub const UNSENT_OFFSET: usize = 4;
    pub const COOKIE_OFFSET: usize = 8;
    pub const TAG_OFFSET: usize = 16;
    pub const BYTES: usize = 24;

    /// Encodes the datagram.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..4].copy_from_slice(&Self::MAGIC);
        bytes[Self::UNSENT_OFFSET..][..4].copy_from_slice(&self.unsent.to_ne_bytes());
        bytes[Self::COOKIE_OFFSET..][..8].copy_from_slice(&self.cookie.to_ne_bytes());
        bytes[Self::TAG_OFFSET..][..6].copy_from_slice(&self.tag.to_mac());
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};

    #[test]
    fn the_encodings_are_those_that_the_manual_gives() {
        let tag = Tag { primitive: Primitive::Bcast, communicator: 5, source: 1, destination: 2 };
        assert_eq!(tag.to_mac(), [0xce, 0x30, 0x50, 0x00, 0x40, 0x02]);
        assert_eq!(Primitive::Bcast.dscp(), 15);
        assert_eq!(Primitive::Checkpoint.dscp(), 63);
        assert_eq!(Primitive::from_dscp(0), None);
        assert_eq!(Tag::from_mac([0xce, 0xe0, 0, 0, 0, 0]), None);
        assert_eq!(Tag::rank_field(Some(16_383)), 0);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_tag_is_decoded_as_it_was_encoded(index in 0..15usize, communicator: u8, source: u32, destination: Option<u32>) {
            let primitive = Primitive::NAMES[index].0;
            let source = Tag::rank_field(Some(source));
            let tag = Tag { primitive, communicator, source, destination: Tag::rank_field(destination) };
            prop_assert_eq!(Tag::from_mac(tag.to_mac()), Some(tag));
            prop_assert_eq!(Primitive::from_dscp(primitive.dscp()), Some(primitive));
        }
    }
}
