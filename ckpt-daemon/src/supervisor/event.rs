//! Everything that the supervisor can be told.

use super::{
    action::{CommandId, EndStep, RoundId, SessionId},
    job_state::Checkpoint,
};
use crate::{
    folders::Relocation,
    job::{FinishedJob, Job, SavedOutput},
    protocol::{command::Question, message::ToLauncher},
};
use ckpt_abi::message::NodeId;
use ckpt_storage::Attempt;
use nix::sys::signal::Signal;
use std::{
    process::ExitStatus,
    time::{Instant, SystemTime},
};

/// The two clocks, read when an event is handed over.
#[derive(Clone, Copy, Debug)]
pub struct Time {
    pub monotonic: Instant,
    pub wall: SystemTime,
}

/// The result of I/O. An error is text for the user, and no decision depends on its words.
pub type IoResult<T> = Result<T, String>;

#[derive(Debug)]
pub enum Event {
    /// The time that `Supervisor::poll_timeout` named has come.
    Timer,
    Signal(Signal),
    /// A command has called. It gets exactly one `Action::Reply`.
    Command(CommandId, Question),
    /// Answers `Action::ReadStdin`. No bytes means the end of the input.
    Stdin {
        offset: u64,
        bytes: IoResult<Vec<u8>>,
    },
    /// The reader of stdout or stderr has closed its pipe.
    OutputClosed,
    /// Some of the job's output could not be written.
    OutputFailed(String),
    /// Slurm has said when the allocation ends, if it ever does.
    AllocationEnd(IoResult<Option<Instant>>),
    /// Another launcher has taken the prefix over.
    LeaseLost,
    /// Answers `Action::Open`.
    Opened(IoResult<Opened>),
    /// Answers `StoreAction::Commit`.
    Committed(IoResult<()>),
    /// Answers `StoreAction::Retain`, with the number of checkpoints left if that was asked for.
    Retained {
        num: u64,
        checkpoints: Option<usize>,
    },
    Session(SessionId, SessionEvent),
    /// Answers `Action::Finish`.
    Finished(EndStep),
}

/// What one step of the opening has found.
#[derive(Debug)]
pub enum Opened {
    /// A running job has the prefix.
    InUse {
        pid: u32,
        shares_folder: bool,
        host: String,
    },
    Prefix(PrefixContents),
    /// The job with its id, and with the variables that its MPI library needs.
    /// Its folders have moved if it takes the place of an earlier launch elsewhere.
    NewJob(Box<Job>, Relocation),
    Checkpoint {
        checkpoint: Box<Checkpoint>,
        /// The present length of the file that was the job's stdin, if that still exists.
        stdin_file_length: Option<u64>,
        relocation: Relocation,
    },
}

/// What a prefix held when it was opened.
#[derive(Debug)]
pub struct PrefixContents {
    /// The generation of the launcher's lease. A dry run takes none.
    pub lease_generation: Option<u64>,
    pub newest_checkpoint: Option<u64>,
    pub finished: IoResult<Option<Box<FinishedJob>>>,
    /// Under `--resume`, where the folders of the finished job are.
    pub relocation: Relocation,
}

/// An event that means nothing once its session is over.
#[derive(Debug)]
pub enum SessionEvent {
    Proxy(ProxyEvent),
    /// Answers `StoreAction::Begin`.
    AttemptBegun(RoundId, IoResult<BegunAttempt>),
    /// Answers `StoreAction::ConfirmLease`.
    LeaseConfirmed {
        asked_at: Instant,
    },
    /// Answers `OutputAction::Write`, whether or not the bytes could be written.
    OutputWritten {
        node: NodeId,
        bytes: u64,
    },
    /// Answers `OutputAction::Flush`.
    OutputFlushed(RoundId, IoResult<SavedOutput>),
    /// A flush or a restore of the output has got further.
    OutputProgress,
    /// Answers `StoreAction::NoteStart`.
    StartNoted(IoResult<()>),
    /// Answers `StoreAction::NoteBranch`. A failure is only a warning, which the driver has given.
    BranchNoted,
    /// Answers `OutputAction::Restore` in a rollback.
    OutputRolledBack(IoResult<()>),
    /// The driver cannot carry out `ProxyAction::StartMore`.
    NewHostFailed(String),
    /// The driver cannot carry out an action without which the session cannot go on.
    Failed(String),
}

/// What a round needs before its first step.
#[derive(Clone, Copy, Debug)]
pub struct BegunAttempt {
    pub attempt: Attempt,
    /// The free space under the prefix, or `None` where there is no limit.
    pub free_bytes: Option<u64>,
    /// Random bytes that mark the end of the data in flight on each connection.
    pub marker: [u8; 32],
}

/// An event from the proxies' sockets, or from the processes that start the proxies.
#[derive(Debug)]
pub enum ProxyEvent {
    /// Answers `ProxyAction::Start` and `StartMore`, before any other event. Later events name a starter by its index
    /// among all of the session's.
    StartersSpawned(Vec<StarterInfo>),
    /// A proxy has made its first connection. `is_remote` is false if it runs on the launcher's host.
    Connected {
        node: NodeId,
        is_remote: bool,
    },
    Message(NodeId, ToLauncher),
    Disconnected(NodeId, Disconnection),
    /// One of the hosts of `ProxyAction::CallWitnesses` has answered.
    WitnessAnswered,
    /// A starter has written a line to its stderr.
    StarterLine(usize, String),
    StarterEnded(usize, Option<ExitStatus>),
}

impl ProxyEvent {
    /// The proxy that the event is from, if any.
    pub fn proxy_mut(&mut self) -> Option<&mut NodeId> {
        match self {
            Self::Connected { node, .. } | Self::Message(node, _) | Self::Disconnected(node, _) => Some(node),
            Self::StartersSpawned(_) | Self::WitnessAnswered | Self::StarterLine(..) | Self::StarterEnded(..) => None,
        }
    }
}

/// A process that starts proxies: `ckpt proxy` itself, ssh or srun.
#[derive(Clone, Debug)]
pub struct StarterInfo {
    /// The name of the remote-execution program, or `None` for a proxy on this host.
    pub program: Option<String>,
    pub nodes: Vec<NodeId>,
}

/// How a proxy's connection ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Disconnection {
    /// The proxy closed it, which it does only by ending.
    Closed,
    /// It failed, as by a reset. A firewall can cause that, so the proxy may live and connect again.
    Broken,
    /// The proxy sent something that is no message.
    Garbled(String),
}
