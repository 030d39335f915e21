//! What the stand-in libfabric in a rank and the `fabric` resource in its proxy say to each other.
//!
//! Each endpoint has a connection of its own. It begins with [`Report::Join`] or [`Report::Rejoin`]. From then on the
//! proxy sends numbered [`Request`]s, and each [`Answer`] carries its request's number:
//!
//! - a round: `Pause`, `Drain`, `Stand`, the dump, `Resume`
//! - a restart: `Close`, `Open`, `Connect`, `Resume`, with the first three repeated for each provider that is tried
//!
//! `Resume` may come at any point of a round that fails.

use crate::message::NodeId;
use serde::{Deserialize, Serialize};
use std::{net::IpAddr, ops::Range};

/// The proxy's socket.
pub const SOCKET: &str = "/dev/shm/.ckpt-work/fabric";
/// The file that has every endpoint's present [`Name`] after a restart, as bytes and sorted by id.
pub const DIRECTORY: &str = "/dev/shm/.ckpt-work/fabric-directory";
/// The stand-in's name in the scratch folder.
pub const LIBRARY: &str = "libckpt_fabric.so";
/// A rank gets the stand-in if this variable is [`YES`].
pub const VARIABLE: &str = "CKPT_FABRIC";
pub const YES: &str = "yes";
/// This variable is set if ranks go on after another's death, so that messages must be counted by their senders.
pub const SURVIVES_DEATHS_VARIABLE: &str = "CKPT_FABRIC_SURVIVES_DEATHS";
/// The stand-in sets this status flag, `O_APPEND`, on each device that its provider opens. It means nothing to a
/// device, forked children share it, and the proxy can read it.
pub const OWN_DEVICE_FLAG: i32 = 0o2000;
/// The provider that needs no device.
pub const TCP: &str = "tcp";

/// Whether a descriptor's or a mapping's name in `/proc` is that of an RDMA device, or of one's event channel.
pub fn is_device(name: &[u8]) -> bool {
    name.starts_with(b"/dev/infiniband/") || name.starts_with(b"anon_inode:[infiniband")
}

/// Names an endpoint for the life of the job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct EndpointId(pub u64);

impl EndpointId {
    pub fn new(node: NodeId, serial: u32) -> Self {
        Self(u64::from(node) << 32 | u64::from(serial))
    }

    pub fn node(self) -> NodeId {
        (self.0 >> 32) as NodeId
    }
}

/// An endpoint's address as MPI sees it. It holds the real address, so that no proxy is asked before a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Name(#[serde(with = "serde_bytes")] pub [u8; Name::BYTES]);

impl Name {
    /// MPI libraries have room for this much, which is libfabric's `FI_NAME_MAX`.
    pub const BYTES: usize = 64;
    const ADDRESS_OFFSET: usize = 16;

    /// `family` is the same for endpoints that can reach each other. Returns `None` if `address` is too long.
    pub fn new(id: EndpointId, epoch: u32, family: u32, address: &[u8]) -> Option<Self> {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&id.0.to_le_bytes());
        bytes[8..12].copy_from_slice(&epoch.to_le_bytes());
        bytes[12..16].copy_from_slice(&family.to_le_bytes());
        bytes[Self::ADDRESS_OFFSET..].get_mut(..address.len())?.copy_from_slice(address);
        Some(Self(bytes))
    }

    pub fn id(&self) -> EndpointId {
        EndpointId(u64::from_le_bytes(self.field(0)))
    }

    /// The real address holds only in this epoch. A new one begins whenever the job's endpoints are opened again.
    pub fn epoch(&self) -> u32 {
        u32::from_le_bytes(self.field(8))
    }

    pub fn family(&self) -> u32 {
        u32::from_le_bytes(self.field(12))
    }

    /// The real address, followed by zeros.
    pub fn address(&self) -> &[u8] {
        &self.0[Self::ADDRESS_OFFSET..]
    }

    fn field<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[offset + index])
    }
}

/// How an endpoint is to be opened.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OpenOptions {
    pub epoch: u32,
    /// The first of these providers that opens is used.
    pub providers: Vec<String>,
    /// The host's address on the network that the proxies use.
    pub address: Option<IpAddr>,
    /// Whether the user has named that network, so that an RDMA provider prefers it too.
    pub is_address_named: bool,
}

/// The real endpoint beneath a virtual one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Opened {
    pub name: Name,
    /// The provider, as [`OpenOptions`] has named it.
    pub provider: String,
    /// The device or network interface.
    pub domain: String,
}

/// What one endpoint has sent to another in this epoch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sent {
    pub to: EndpointId,
    pub count: u64,
    /// For each tag, these are the last large messages that have it, in the order of sending.
    pub offers: Vec<Offer>,
}

/// A large message whose buffer the sender still has, so that the receiver need not store its contents.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub tag: u64,
    pub length: u64,
    /// The sender knows the message by this number.
    pub key: u64,
}

/// A [`Sent`], as its receiver gets it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incoming {
    pub from: Name,
    /// The sender has been closed, so no later round will mention it.
    pub is_closed: bool,
    pub sent: Sent,
}

/// What an endpoint sends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    /// A new endpoint asks for a [`Welcome`]. That comes only between rounds.
    Join,
    /// An endpoint has been restored from a checkpoint.
    Rejoin(EndpointId),
    /// A new endpoint is open. `failures` says why the providers before its own are not.
    Joined {
        opened: Opened,
        failures: Vec<String>,
    },
    /// Sends to this endpoint have long waited for a first connection.
    Unreachable(EndpointId),
    /// The request under way is getting somewhere.
    Progress,
    Answer(u64, Answer),
    /// The endpoint has been closed for good.
    Leave {
        name: Name,
        sent: Vec<Sent>,
    },
}

/// The answer to [`Report::Join`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    pub id: EndpointId,
    pub options: OpenOptions,
}

/// What a proxy asks of an endpoint. It is sent as a pair of its number and itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Keeps the program's threads out until `Resume`.
    Pause,
    /// Takes in all that has been sent to the endpoint, and then goes on polling for the sake of its peers.
    Drain(Vec<Incoming>),
    /// Stops polling, so that the process can be frozen.
    Stand,
    /// Lets the program's threads in again, and has no answer. `replaced` lists shared memory that has new pages.
    Resume { replaced: Vec<Range<u64>> },
    /// Closes the real endpoint of a drained one.
    Close,
    /// Opens a new real endpoint. `dead_device` is the device and inode of what a restore has put in place of devices.
    Open { options: OpenOptions, dead_device: Option<(u64, u64)> },
    /// Looks all peers up in the [`DIRECTORY`], sends a message to `next`, and waits for one. It then goes on polling.
    Connect { next: Name },
}

/// What an endpoint answers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Failed(String),
    /// `is_cut_off` says that it cannot reach a peer, and that all endpoints should be opened again.
    Paused {
        name: Name,
        sent: Vec<Sent>,
        is_cut_off: bool,
    },
    Opened(Opened),
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_name_keeps_its_fields_or_refuses_the_address(
            node: u32, serial: u32, epoch: u32, family: u32, address in prop::collection::vec(any::<u8>(), 0..60),
        ) {
            let id = EndpointId::new(node, serial);
            let name = Name::new(id, epoch, family, &address);
            prop_assert_eq!(name.is_some(), address.len() <= 48);
            if let Some(name) = name {
                prop_assert_eq!((name.id(), name.id().node(), name.epoch(), name.family()), (id, node, epoch, family));
                prop_assert!(name.address().starts_with(&address));
            }
        }
    }
}
