//! The messages between a node's job root and the world outside the image.
//!
//! The proxy acts on [`ToRoot::Pause`], [`ToRoot::Resume`] and their answers. It passes
//! [`Down`] and [`Up`] between the launcher and the job root as they are.
//!
//! Paths and arguments are `OsString`s, because serde refuses a `PathBuf` that is not UTF-8.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::ffi::OsString;

/// A rank in `MPI_COMM_WORLD`.
pub type Rank = u32;
/// The index of a node: one job root and its ranks. A host can carry several.
pub type NodeId = u32;
/// A number that a job root chooses, to match the hub's reply to its request.
pub type Ticket = u64;

/// The job root stops reading its ranks' output while this many bytes are not acknowledged.
pub const OUTPUT_WINDOW: u64 = 1 << 20;
/// The launcher stops reading its stdin while this many bytes are not acknowledged.
pub const STDIN_WINDOW: u64 = 1 << 16;

/// A message from the proxy to the job root.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToRoot {
    /// Starts the ranks. It is the first message, and is sent once.
    Launch(Box<Launch>),
    /// Asks for [`FromRoot::Paused`] or [`FromRoot::Held`]. After `Paused` neither side writes anything until
    /// `Resume`, so that an image is taken with both pipes empty.
    Pause,
    /// Ends a pause. After a restart no output counts as unacknowledged, and stdin is open to new input.
    Resume { restarted: bool },
    /// Carries a message of the launcher's.
    Job(Down),
}

/// A message from the job root to the proxy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromRoot {
    /// States the job root's [`VERSION`](crate::VERSION). It is the first message, and is sent once.
    Hello { version: u32 },
    /// Says that the job root has paused. It lists the living ranks' pids, so that a failure can name a rank.
    Paused { pids: Vec<(Rank, i32)> },
    /// Says that a rank holds checkpoints off. The job root has not paused, and needs no `Resume`.
    Held { rank: Rank },
    /// Carries a message for the launcher.
    Job(Up),
}

/// A message from the launcher to a job root.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Down {
    /// Sends this signal to every rank's process group.
    Signal(i32),
    /// Carries bytes for the rank that reads stdin.
    Stdin(ByteBuf),
    /// Says that the launcher's stdin has ended.
    StdinEnd,
    /// Says that this many more bytes of output have been written.
    OutputAck(u64),
    /// Gives the outcome of a checkpoint that began after an [`Up::CheckpointWanted`] of this node's.
    CheckpointOver { complete: bool },
    /// Carries a message of the hub's.
    Hub(HubReply),
    /// Carries an encoded [`Packet`](crate::step::Packet) from another job root.
    Relay { from: NodeId, packet: ByteBuf },
}

/// A message from a job root to the launcher.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Up {
    /// Carries whole lines of output. Only a very long line, a prompt that is left waiting and the end of a stream
    /// come without a newline.
    Output { rank: Rank, stream: Stream, bytes: ByteBuf },
    /// This many more bytes of stdin have been passed on.
    StdinAck(u64),
    /// The rank has ended. This follows all the output that the rank's own process wrote.
    Exited { rank: Rank, exit: Exit, mpi: MpiStage },
    /// The rank called `MPI_Abort`.
    Abort { rank: Rank, code: i32 },
    /// The program asked for a checkpoint through `ckpt.h`.
    CheckpointWanted,
    /// The user is to be told this.
    Notice(String),
    /// The job cannot go on, and this is why.
    Fatal(String),
    /// Carries a request for the hub.
    Hub(HubRequest),
    /// Carries an encoded [`Packet`](crate::step::Packet) for another job root.
    Relay { to: NodeId, packet: ByteBuf },
    /// A rank of a step or of a spawned world, on this node of the job, has been killed from outside.
    StepRankKilled { node: NodeId, rank: Rank },
    /// A world that this rank has spawned has failed, with this status.
    SpawnFailed { rank: Rank, status: u8 },
}

/// What job roots ask of the launcher's hub, which joins their PMI and PMIx servers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HubRequest {
    /// The rank has greeted its process manager, so it will wait for all the others.
    Joined(Rank, Mpi),
    /// The rank is in a PMI barrier. `puts` are the pairs that its node has put since the last such request.
    Barrier { rank: Rank, puts: Vec<(ByteBuf, ByteBuf)> },
    /// Gives this node's share of a PMIx collective among `ranks`, which ascend. An empty list means all ranks.
    /// Collectives with the same ranks and label are matched in order.
    Fence { ticket: Ticket, label: ByteBuf, ranks: Vec<Rank>, data: ByteBuf },
    /// Asks for what a rank on another node has told its PMIx server.
    Fetch { ticket: Ticket, rank: Rank },
    /// Answers [`HubReply::Supply`].
    Supplied { rank: Rank, data: Option<ByteBuf> },
    /// Publishes a name, and fails if it is taken. With `once`, the first lookup removes the name.
    Publish { ticket: Ticket, name: ByteBuf, value: ByteBuf, once: bool },
    /// Asks for a name's value, and fails if the name is not published.
    Lookup { ticket: Ticket, name: ByteBuf },
    /// Removes a name, and fails if it is not published.
    Unpublish { ticket: Ticket, name: ByteBuf },
}

/// What the hub tells a job root.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HubReply {
    /// Every rank is in the PMI barrier, and this is what they have put since the last one.
    BarrierOver { puts: Vec<(ByteBuf, ByteBuf)> },
    /// Gives all nodes' shares of a collective, joined. `serial` is the same on all nodes, and new for each collective.
    FenceOver { ticket: Ticket, data: ByteBuf, serial: u64 },
    /// Gives the outcome of any other request that has a ticket. `None` is a failure.
    Answer { ticket: Ticket, value: Option<ByteBuf> },
    /// Another node wants this rank's PMIx data.
    Supply(Rank),
    /// The rank has died, and the job goes on.
    Died(Rank),
}

/// One of a rank's two output streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

/// How far a rank has got in its exchange with the PMI or PMIx server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MpiStage {
    NotStarted,
    Initialized,
    Finalized,
}

/// The process-manager interface that ranks are offered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mpi {
    /// The library is not known at launch, as with a script or an interpreter.
    #[default]
    Unknown,
    /// Ranks are offered PMI-1, which MPICH and its relatives use.
    Mpich,
    /// Ranks are offered PMIx.
    OpenMpi,
}

/// One section of the command line, which runs one program.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// The variables that are laid over the node's own environment, in order.
    pub env: Vec<(OsString, OsString)>,
    /// The absolute path of the working directory.
    pub wdir: OsString,
    /// How many ranks run the program. Sections take consecutive ranks.
    pub ranks: u32,
}

impl Program {
    /// Returns the value that the program's ranks will see for a variable, if the launcher gives one.
    pub fn variable(&self, name: &str) -> Option<&std::ffi::OsStr> {
        self.env.iter().rfind(|(given, _)| given == name).map(|(_, value)| value.as_os_str())
    }
}

/// Where one node's ranks were first placed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeLayout {
    /// The host of the first launch, which is the only name that ranks ever see.
    pub host: String,
    /// The node's ranks, in ascending order.
    pub ranks: Vec<Rank>,
}

/// The description of the job that is the same for every job root.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct World {
    /// A unique id that is kept over restarts. The KVS name and the PMIx namespace are made from it.
    pub id: String,
    pub programs: Vec<Program>,
    pub nodes: Vec<NodeLayout>,
    pub mpi: Mpi,
    /// The value of `-usize`.
    pub universe_size: Option<u32>,
    /// The rank that reads the launcher's stdin.
    pub stdin_rank: Option<Rank>,
    /// Whether the job goes on when a rank dies, and the others are told, as `-disable-auto-cleanup` asks.
    pub survive_deaths: bool,
    /// Whether a SIGTERM from outside the job means "checkpoint and stop", and so must not reach ranks.
    /// This turns the SIGTERM guard on. The field keeps the name that release 0.1.0 made public.
    pub shield_sigterm: bool,
}

impl World {
    /// Returns the number of ranks.
    pub fn size(&self) -> u32 {
        self.programs.iter().map(|program| program.ranks).sum()
    }

    /// Returns the index and the contents of the section of the command line that `rank` belongs to.
    pub fn program_of(&self, rank: Rank) -> Option<(usize, &Program)> {
        let mut end = 0;
        self.programs.iter().enumerate().find(|(_, program)| {
            end += program.ranks;
            rank < end
        })
    }

    /// Lists each rank's node, in rank order.
    pub fn node_of_each_rank(&self) -> Vec<NodeId> {
        let mut placed = Vec::new();
        for (node, id) in self.nodes.iter().zip(0..) {
            placed.extend(node.ranks.iter().map(|&rank| (rank, id)));
        }
        placed.sort_unstable();
        placed.into_iter().map(|(_, id)| id).collect()
    }
}

/// All that a job root needs to start its ranks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub world: World,
    /// The node that this job root serves, as an index into the world's nodes.
    pub node: NodeId,
    /// The CPUs to bind each of this node's ranks to. An empty list means no binding.
    pub cpus: Vec<Vec<usize>>,
    /// A private folder that holds the job root and the preloaded libraries.
    pub scratch: OsString,
    /// This is false under `--no-ckpoint`, where the library that serves checkpoints is not preloaded.
    pub sandboxed: bool,
}
