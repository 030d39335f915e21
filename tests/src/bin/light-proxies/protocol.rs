//! The launcher's messages, as far as a pretended proxy reads or writes them. `ckpt-daemon/src/protocol` has them in full.

use ciborium::Value;
use ckpt_abi::message::{NodeId, Up};
use ckpt_lib::secret::Secret;
use ckpt_storage::ChunkName;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

#[derive(Deserialize)]
pub struct Ticket {
    pub launcher: Vec<SocketAddr>,
    pub secret: Secret,
    pub session: u64,
    pub hosts: Vec<(String, Vec<NodeId>)>,
}

#[derive(Serialize)]
pub struct ProxyId {
    pub session: u64,
    pub node: NodeId,
}

#[derive(Serialize)]
pub struct Hello {
    pub proxy: ProxyId,
    pub connection: u64,
    pub received: u64,
    pub broadcast_port: Option<u16>,
}

#[derive(Deserialize)]
pub enum Welcome {
    Accepted { parent: Option<SocketAddr> },
}

#[derive(Serialize, Deserialize)]
pub enum Packet<M> {
    Message(M),
    Part { bytes: ByteBuf, is_last: bool },
    Received(u64),
}

#[derive(Clone, Deserialize)]
pub enum ToProxy {
    World(IgnoredAny),
    /// The only key is the step's name.
    Step(BTreeMap<String, IgnoredAny>),
    Shared(IgnoredAny),
    Claimed(IgnoredAny),
    Job(IgnoredAny),
    Broadcast(u64),
    Fetched(Option<ByteBuf>),
    Heartbeat(IgnoredAny),
}

#[derive(Serialize)]
pub enum ToLauncher {
    /// The only key is the step's name.
    Done(BTreeMap<String, Value>),
    Share(ByteBuf),
    Claim(Vec<ChunkName>),
    Fetch(u64),
    HasFetched(u64),
    Job(Up),
    Heartbeat {
        sent_at: Duration,
        progress: u64,
        bytes: u64,
    },
}
