//! What proxies say to each other. These messages are never stored, and both ends run the same release.

use crate::{sys::net::AddressPair, tcp::sockets::ShutdownFlags};
use ckpt_abi::message::NodeId;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

/// Sets the messages of one round apart from another's. It is the round's marker, or one of the constants below.
pub type RoundTag = [u8; 32];
/// Tags the messages of the trial connections at start-up.
pub const TRIAL_TAG: RoundTag = [0; 32];
/// Tags the messages of a restart.
pub const RESTART_TAG: RoundTag = [1; 32];

/// One frame on a link between two proxies.
#[derive(Debug, Serialize, Deserialize)]
pub struct MeshMessage {
    pub from: NodeId,
    #[serde(with = "serde_bytes")]
    pub tag: RoundTag,
    pub body: Body,
}

/// The kinds of message, in the order of a round. A connection is named by its wire addresses, as
/// the sender sees them.
#[derive(Debug, Serialize, Deserialize)]
pub enum Body {
    /// Asks whether the receiver holds the other ends of these connections.
    Query(Vec<PeerQuery>),
    /// Answers each connection of a query, in order.
    Reply(Vec<PeerStatus>),
    /// The sender has read all that was in flight on these connections, and will reconnect them.
    Drained(Vec<AddressPair>),
    /// Gives the addresses at which the sender's sockets wait to be connected.
    Offer(Vec<Offer>),
    /// Carries bytes that the receiver must send again. One follows for each offer that announces it.
    Resend(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The sender has reconnected everything. On the listed connections, the bytes to resend did not fit.
    Reconnected(Vec<AddressPair>),
    /// Carries another resource's bytes. The receiver acknowledges them with an empty [`Body::Reply`].
    Parcel(#[serde(with = "serde_bytes")] Vec<u8>),
}

/// The asking node's end of a connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PeerQuery {
    pub wire: AddressPair,
    pub shutdown: ShutdownFlags,
    /// Whether the other end may have yet to see the handshake complete. A FIN from it rules that out.
    pub maybe_in_handshake: bool,
}

/// What a node knows of the socket at the other end of a queried connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum PeerStatus {
    /// The host has no such socket.
    Absent,
    /// The socket is open, but not this node's.
    Foreign,
    /// The socket has been closed.
    Closed,
    /// This node holds the socket, which is still in `connect`.
    Connecting,
    /// The connection is on its way into an accept queue of this node.
    Arriving,
    /// This node holds the socket, and will drain it.
    Held(ShutdownFlags),
}

impl PeerStatus {
    /// All nodes of a host are asked, and the reply with the highest precedence counts.
    pub fn precedence(self) -> u8 {
        match self {
            Self::Absent => 0,
            Self::Foreign => 1,
            Self::Closed => 2,
            Self::Connecting => 3,
            Self::Arriving => 4,
            Self::Held(_) => 5,
        }
    }
}

/// Where the sender's end of one connection waits to be connected again.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Offer {
    /// The connection's wire addresses before it was closed.
    pub wire: AddressPair,
    pub address: SocketAddr,
    /// Whether a [`Body::Resend`] follows for this connection.
    pub resend_follows: bool,
}
