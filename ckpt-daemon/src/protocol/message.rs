//! What the launcher and its proxies say to each other, in `ckpt_abi::frame`s.
//!
//! The launcher runs `ckpt proxy` once on each host and writes a [`Ticket`] to its stdin. For each
//! of its nodes the host then connects back, as `link` describes. A proxy ends, with all of its ranks,
//! when the launcher closes its connection.
//!
//! Each [`Step`] gets exactly one answer, [`ToLauncher::Done`] or [`ToLauncher::Failed`].

use super::{
    broadcast::BroadcastId,
    step::{Failure, Step, StepAnswer},
    timing::Timing,
};
use crate::folders::FolderMap;
use ckpt_abi::message::{Down, NodeId, Up, World};
use ckpt_lib::secret::Secret;
use ckpt_storage::ChunkName;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::{net::SocketAddr, time::Duration};

/// The launcher and its proxies must be the same release.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What a proxy needs in order to connect. It follows a frame that holds [`VERSION`], on the stdin of `ckpt proxy`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ticket {
    /// Where the launcher may be reached, the likeliest first.
    pub launcher: Vec<SocketAddr>,
    pub secret: Secret,
    /// The session's part of each `ProxyId`.
    pub session: u64,
    pub callback: Callback,
    /// The nodes of each host. With more than one entry (srun), `SLURMD_NODENAME` picks the host.
    pub hosts: Vec<(String, Vec<NodeId>)>,
    /// This is false under `--no-ckpoint`.
    pub sandbox: bool,
    /// The folders that the sandbox shows at their old paths.
    pub folders: FolderMap,
    pub timing: Timing,
    /// The job has so many nodes that proxies pass broadcasts on.
    pub has_broadcasts: bool,
    pub verbosity: u8,
}

/// Where a proxy calls the launcher again after its connection has failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Callback {
    pub port: u16,
    pub secret: Secret,
}

/// A message from the launcher to a proxy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToProxy {
    /// The job's layout, which comes before `SetUp`. It is large and the same for all, so it is encoded once.
    World(Box<World>),
    Step(Step),
    /// Makes the step under way end early if it can, and drops what the round has stored.
    CallOff,
    /// The job goes on without this node, so nobody is to wait for it.
    NodeLost(NodeId),
    /// Every node's [`ToLauncher::Share`], in node order. A lost node's is left out, and so are all if all are empty.
    Shared(Vec<ByteBuf>),
    /// Answers [`ToLauncher::Claim`] with the node that stores each chunk.
    Claimed(Vec<NodeId>),
    /// A message for the job root. From `Pause` until `Resume` is answered, the launcher holds these back.
    Job(Down),
    /// Stands for another of these messages, which the proxy is to fetch.
    Broadcast(BroadcastId),
    /// Answers [`ToLauncher::Fetch`] with that message's CBOR, unless all its receivers have it already.
    Fetched(Option<ByteBuf>),
    /// Answers a heartbeat.
    Heartbeat {
        /// The time on the proxy's clock until which its ranks may run. With `None` the last permit runs out.
        permit_until: Option<Duration>,
    },
}

/// A message from a proxy to the launcher.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToLauncher {
    Done(StepAnswer),
    Failed(Failure),
    /// This node's part of an all-gather within the step.
    Share(ByteBuf),
    /// Offers to store these chunks in the round under way, unless another node already has. It is always answered.
    Claim(Vec<ChunkName>),
    /// Asks for a broadcast. The driver answers it.
    Fetch(BroadcastId),
    /// The proxy has a broadcast that was meant for it, which the driver need not keep for it any more.
    HasFetched(BroadcastId),
    /// A warning for the user.
    Notice(String),
    /// A rank has opened a libfabric provider beneath the stand-in.
    Provider(ProviderInUse),
    /// A message from the job root.
    Job(Up),
    Heartbeat {
        /// The time on the proxy's own clock.
        sent_at: Duration,
        /// This grows while a step gets anywhere.
        progress: u64,
        /// How many bytes the round or restart has moved.
        bytes: u64,
    },
    /// With `--ckpoint-local`, an image has taken this long to be copied to the prefix.
    Drained(Duration),
    /// The proxy was sent SIGTERM. Slurm often signals a job's steps and not its batch script.
    Terminated,
    /// The node cannot go on: its job root has died, say.
    Lost(String),
}

/// What carries the messages of ranks that have the stand-in libfabric.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProviderInUse {
    pub name: String,
    /// The device or network interface.
    pub domain: String,
}
