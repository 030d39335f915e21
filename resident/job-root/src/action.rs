//! What the PMI and PMIx servers ask the job root's event loop to do.

use ckpt_abi::{
    message::{Exit, HubRequest, Mpi, MpiStage, Rank, Ticket, World},
    step::SpawnedProgram,
};

/// One thing for the event loop to carry out. The servers do no I/O with ranks or the launcher themselves.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// Write this line, which has no newline, to the rank's PMI socket.
    Reply(Rank, Vec<u8>),
    /// Send this request to the launcher's hub.
    Hub(HubRequest),
    /// Record that the rank has initialised or finalised this MPI library.
    Stage(Rank, MpiStage, Mpi),
    /// Report that the rank called `MPI_Abort` with this code.
    Abort(Rank, i32),
    /// Pass this text on as if the rank had written it to its stderr.
    Print(Rank, Vec<u8>),
    /// Start a world.
    Spawn(SpawnRequest),
    /// Answer a request to spawn, with the new world unless it has not started.
    Spawned(Ticket, Option<Box<World>>),
    /// Record how a spawned world's client has ended. Unless the world has come to its own end, the job fails.
    SpawnEnded { parent: Rank, exit: Exit, has_finished: bool },
    /// End the job, with this as the cause.
    Fatal(String),
}

/// A call of `MPI_Comm_spawn`.
#[derive(Debug, PartialEq)]
pub struct SpawnRequest {
    pub rank: Rank,
    /// The PMI or PMIx server knows the request by this.
    pub ticket: Ticket,
    pub programs: Vec<SpawnedProgram>,
}
