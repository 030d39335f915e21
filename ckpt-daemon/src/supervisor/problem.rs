//! What can go wrong, as data. The words for it are in `report`.

use super::round::{phase::Phase, space::Shortage};
use crate::{job::EXIT_FAILED, mpi::hub::HubError};
use ckpt_abi::message::{Exit, NodeId, Rank};
use std::{process::ExitStatus, time::Duration};

/// One reason why a step has failed, or a node is lost.
#[derive(Clone, Debug, PartialEq)]
pub enum Problem {
    /// A proxy or the operating system gave this reason.
    Reported(String),
    StartupStalled(StartupStep, Duration),
    RoundStalled(Phase, Duration),
    /// These hosts have made no progress in draining their disks.
    DrainStalled(Vec<String>, Duration),
    DrainInterrupted,
    /// A proxy's answer does not belong to the step that it was asked.
    WrongAnswer,
    DiskSpace(Shortage),
    PrefixSilent(Duration),
    /// A rank has been in a critical section for this long.
    HeldOff(Rank, Duration),
    /// A move names a host that has no node. These are the job's hosts.
    NotAHostOfTheJob(Vec<String>),
    MoveToSameHost,
    /// The job must take a checkpoint and stop, which comes before a move.
    StopComesFirst,
    ProxyEnded,
    ProxyGarbled(String),
    ProxySilent(Duration),
    StarterEnded {
        program: Option<String>,
        status: Option<ExitStatus>,
        last_lines: Vec<String>,
    },
    /// No further proxy has connected in this time.
    NoConnection {
        waited: Duration,
        last_lines: Vec<String>,
    },
}

/// A problem, and the node where it arose, if any.
pub type NodeProblem = (Option<NodeId>, Problem);

/// Problems, each with the name of the host where it arose, if any.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostProblems(pub Vec<(Option<String>, Problem)>);

/// The steps of a launch and of a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartupStep {
    SetUp,
    Meet,
    Check,
    /// The launcher updates its notes in the prefix. The proxies have no part in this.
    NoteStart,
    Restore,
    /// The launcher cuts its output files back. The proxies have no part in this.
    RollBackOutput,
    /// The launcher notes which checkpoints the restart abandons. The proxies have no part in this.
    NoteBranch,
    Resume,
    Launch,
}

/// A failure that ends a session.
#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// The start-up has failed. `refused` means that no proxy was lost after it had connected.
    Startup {
        problems: HostProblems,
        refused: bool,
    },
    NodeLost {
        host: String,
        ranks: Vec<Rank>,
        problem: Problem,
    },
    /// A signal has killed a rank, or it has exited without calling `MPI_Finalize`.
    RankDied {
        host: String,
        rank: Rank,
        exit: Exit,
    },
    /// A rank has called `MPI_Abort`.
    Aborted {
        host: String,
        rank: Rank,
        code: i32,
    },
    /// A world that this rank has spawned has failed.
    SpawnFailed {
        host: String,
        rank: Rank,
        status: u8,
    },
    /// A job root has said that the job cannot go on.
    JobRoot {
        host: String,
        reason: String,
    },
    /// Some ranks would wait for ever. `status` is the exit status of the first rank that failed, or 0.
    Deadlock {
        error: HubError,
        status: u8,
    },
    /// Nodes hang in a round while the job is paused.
    Hung(HostProblems),
    /// After an outage, the prefix has not said in this time whether it is still this launcher's.
    LeaseUnconfirmed(Duration),
    NotResumed {
        problems: HostProblems,
        checkpoint_complete: bool,
    },
}

impl Fault {
    /// The launcher's exit status, if there is no recovery.
    pub fn exit_status(&self) -> u8 {
        match *self {
            Self::RankDied { exit, .. } => shell_status(exit).max(1),
            Self::Aborted { code, .. } => code as u8,
            Self::SpawnFailed { status, .. } => status,
            Self::Deadlock { status, .. } if status != 0 => status,
            _ => EXIT_FAILED,
        }
    }

    /// Whether the job is rolled back even without `--max-restarts`, since that loses no work.
    pub fn is_recovered_uncounted(&self) -> bool {
        matches!(self, Self::NotResumed { checkpoint_complete: true, .. })
    }

    /// Whether the program failed by itself, so that it would probably do so again.
    pub fn is_the_programs(&self) -> bool {
        match self {
            Self::RankDied { exit, .. } => *exit != Exit::Signal(libc::SIGKILL),
            Self::Aborted { .. } | Self::SpawnFailed { .. } | Self::JobRoot { .. } | Self::Deadlock { .. } => true,
            _ => false,
        }
    }

    /// Whether the program failed in the same way both times, on whichever rank or host.
    pub fn repeats(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (Self::RankDied { exit: new, .. }, Self::RankDied { exit: old, .. }) => new == old,
            (Self::Aborted { code: new, .. }, Self::Aborted { code: old, .. }) => new == old,
            (Self::SpawnFailed { status: new, .. }, Self::SpawnFailed { status: old, .. }) => new == old,
            (Self::JobRoot { reason: new, .. }, Self::JobRoot { reason: old, .. }) => new == old,
            (Self::Deadlock { error: new, .. }, Self::Deadlock { error: old, .. }) => new == old,
            _ => false,
        }
    }
}

/// The status that a shell would report for a process.
pub fn shell_status(exit: Exit) -> u8 {
    match exit {
        Exit::Code(code) => code as u8,
        Exit::Signal(signal) => 128 | signal as u8,
    }
}
