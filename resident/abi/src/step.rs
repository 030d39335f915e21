//! The messages by which a job starts further worlds: the steps of its script, and the ranks that it spawns.
//!
//! Each such world has a *client*, which is `ckpt` itself running inside the job, and a *step root* on each of its
//! nodes, which is a further job root. The client speaks the link's messages to its step roots, and the nodes' own job
//! roots carry the bytes. So all of a step's state is in the images.

use crate::message::{HubRequest, NodeId, Program, Rank, Ticket, World};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// Every process of a job has this variable. It holds the path of the scratch folder of the node's own job root.
pub const JOB_VARIABLE: &str = "CKPT_JOB";
/// The program of `ckpt script` has this variable, which it does not get to see. Its value is empty, or is the text of
/// a script that has no lasting path.
pub const SCRIPT_VARIABLE: &str = "CKPT_SCRIPT_TEXT";
/// A spawned program has this variable, with the `key=value` lines that its PMI store starts with.
pub const PREPUT_VARIABLE: &str = "CKPT_PMI_PREPUT";

/// The name, in the scratch folder, of the socket on which the job root takes clients.
pub const SOCKET: &str = "steps";
/// The name, in the scratch folder, of a link to the `ckpt` that runs the node now.
pub const CKPT: &str = "ckpt";
/// The name, in the scratch folder, of a folder with a link to that `ckpt` for each launcher's name.
pub const LAUNCHERS: &str = "bin";
/// The name of the file, in a step root's working folder, that holds its [`Launch`](crate::message::Launch).
pub const LAUNCH: &str = "launch";
/// The argument that makes a job root a step root.
pub const STEP_ROOT_ARGUMENT: &str = "--step";
/// The command of `ckpt` that prepares a node for a step, and then becomes its step root.
pub const PROXY_COMMAND: &str = "step-proxy";
/// The command of `ckpt` that is the client of a spawned world.
pub const SPAWN_COMMAND: &str = "spawn-client";

/// Tells one client of a node from its others.
pub type ClientId = u64;

/// What a client tells its node's job root, once it has read the [greeting](crate::call::GREETING).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromClient {
    /// Carries bytes for the step root on this node of the job. The first ones start it.
    Bytes(NodeId, ByteBuf),
    /// Something other than the client has sent SIGKILL to this rank, on this node of the job.
    RankKilled(NodeId, Rank),
}

/// Bytes that the step root on a node has written. `None` says that it has ended.
pub type ToClient = (NodeId, Option<ByteBuf>);

/// What job roots send each other through the launcher, which does not read it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Packet {
    /// Starts a step root for one of the sender's clients.
    Open(ClientId),
    ToStepRoot(ClientId, ByteBuf),
    /// The client has ended, and so must its step root.
    Close(ClientId),
    /// Carries bytes for one of the receiver's clients, or the end of its step root.
    ToClient(ClientId, Option<ByteBuf>),
}

/// One program of `MPI_Comm_spawn_multiple`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SpawnedProgram {
    /// Its `env` is laid over the parent's. Its `wdir` may be empty, or relative to the parent's.
    pub program: Program,
    /// The value of the info key `host`.
    pub hosts: Option<String>,
}

/// What a job root or a step root tells the client of a world that one of its ranks spawns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToSpawnClient {
    /// Starts the world. It is the first message. Its ranks take the job's slots from `first_slot` on.
    Start { parent: Box<World>, rank: Rank, first_slot: u32, programs: Vec<SpawnedProgram> },
    /// Answers [`FromSpawnClient::Name`].
    Answer { ticket: Ticket, value: Option<ByteBuf> },
}

/// What that client says.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromSpawnClient {
    /// All ranks have started. Without this, the spawn has failed.
    Started(Box<World>),
    /// Carries a request to the name service, which a spawned world shares with its parent.
    Name(HubRequest),
    /// The world has failed with this status. Its ranks are about to be killed, which its parent's would trip over.
    Failed(u8),
    /// The world has come to its own end, with the status that the client now exits with.
    Finished,
}

/// Whether `world` is that of `ckpt script`.
pub fn is_script(world: &World) -> bool {
    world.programs.first().is_some_and(|program| program.variable(SCRIPT_VARIABLE).is_some())
}

/// Returns the ticket of a request to the name service, or `None` for any other request.
pub fn name_ticket(request: &mut HubRequest) -> Option<&mut Ticket> {
    match request {
        HubRequest::Publish { ticket, .. }
        | HubRequest::Lookup { ticket, .. }
        | HubRequest::Unpublish { ticket, .. } => Some(ticket),
        _ => None,
    }
}
