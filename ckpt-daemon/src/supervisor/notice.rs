//! What the supervisor has to tell the user, as data. The words for it are in `report`.

use super::{
    problem::{Fault, HostProblems, StartupStep},
    round::Phase,
    same_job::JobDifference,
};
use crate::protocol::{
    command::{MoveOrder, MoveStatus},
    message::ProviderInUse,
};
use crate::{
    folders::{FolderDoubt, FolderMap},
    job::{CommandLine, EXIT_FAILED, EXIT_TIMED_OUT, JobMismatch, OutputLengths},
};
use ckpt_abi::message::Rank;
use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    path::PathBuf,
    time::{Duration, SystemTime},
};

/// Something for stderr, for the event log, or for both.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    /// `--resume` does not run a job again that has finished with this status.
    AlreadyFinished(u8),
    /// `ckpt restart` runs a job again that has finished with this status.
    RestartingFinishedJob(u8),
    /// `--resume` runs a job that differs from the finished one, which has left no checkpoint.
    StartingAnotherJob(Vec<JobDifference>),
    /// `--resume` was given other values of these variables than the job has.
    VariablesKept(BTreeSet<OsString>),
    /// `--flow-tags` differs from what the job was launched with, which is this.
    FlowTagsKept(bool),
    FolderMoved {
        old: PathBuf,
        new: PathBuf,
    },
    /// `--ckpoint-map` names this old folder, which may be a mistake.
    UnrelatedFolderMapped(PathBuf),
    /// `--resume` was given another number of ranks than the job has.
    RankCountKept {
        saved: u32,
        asked: u32,
    },
    /// The job had read this many bytes of a pipe that this launcher does not have.
    StdinPipeReplaced(u64),
    /// The job had not read all of this file, which is not this launcher's stdin.
    StdinFileReplaced(OsString),
    /// A read of stdin has failed. It is tried again for this long, or else the job is ended.
    StdinUnreadable {
        cause: String,
        retried_for: Option<Duration>,
    },
    Moved(MoveSummary),
    MoveFailed(MoveFailure),
    Launched {
        command: CommandLine,
        hosts: BTreeSet<String>,
        took: Duration,
    },
    Restarted {
        num: u64,
        /// This is `None` for a script, whose steps have the ranks.
        ranks: Option<usize>,
        hosts: BTreeSet<String>,
        took: Duration,
    },
    /// Ranks have begun to use this provider.
    Network(ProviderInUse),
    /// A proxy or a job root has a warning.
    FromNode {
        host: String,
        text: String,
    },
    /// A starter has written this line to its stderr.
    FromStarter(String),

    CheckpointComplete(CheckpointSummary),
    CheckpointFailed(CheckpointFailure),
    /// These nodes take long to resume, and the round may still succeed.
    ResumeIsSlow(HostProblems),
    /// A round whose failure has been reported still cannot end.
    RoundStillStuck(StuckRound),
    LowSpace {
        free_bytes: u64,
        room_for_checkpoints: u64,
    },

    /// A checkpoint was asked of a job that runs with `--no-ckpoint`.
    CheckpointsAreOff,
    CannotSuspend,
    PassingInterruptOn,
    Stopping(StopReason),
    StoppingBeforeStart(StopReason),
    /// The job has failed when it was about to be stopped, and stops without a further checkpoint.
    StoppingAfterFault {
        fault: Fault,
        reason: StopReason,
        latest: Option<u64>,
    },
    Terminating(Termination),
    AllocationEndUnknown(String),
    OutputLost(String),

    Outage(OutageNotice),
    /// The other ranks go on after this fault, as `-disable-auto-cleanup` asks.
    Survived(Fault),
    Damaged {
        num: u64,
        problems: HostProblems,
    },
    /// A fault has ended a session. What follows from it is told separately.
    SessionFailed {
        fault: Fault,
        lost_hosts: BTreeSet<String>,
    },
    /// `restart` is this restart's number and the number allowed, if it is counted.
    RollingBack {
        fault: Fault,
        lost_hosts: BTreeSet<String>,
        to: Option<u64>,
        restart: Option<(u32, u32)>,
    },
    GaveUp {
        fault: Fault,
        reason: NoRecovery,
        latest: Option<u64>,
    },
    Interrupted {
        latest: Option<u64>,
    },
    /// The proxies on these hosts have not ended, which rules out a recovery from `fault`.
    ProxiesRemain {
        hosts: Vec<String>,
        fault: Option<Fault>,
    },

    /// Each node's first host, with the status of each of its ranks that has ended.
    ExitCodes(Vec<(String, Vec<Option<u8>>)>),
    WaitingForDrain,
    /// The first interrupt does not end the wait for the drain.
    DrainGoesOn,
    /// The ranks on these hosts cannot be seen to end, so the launcher waits until their permits have run out.
    WaitingForFence(Vec<String>),
    NotDrained(HostProblems),
    RetentionUnfinished,
    /// The prefix has not answered in this time, so the lease cannot be released.
    LeaseLeftToExpire(Duration),
    WaitingForOutput(OutputSink),
    /// A finished job's redirected output takes long to be copied to the prefix.
    WaitingForOutputCopy,
    /// The job's last entry in the event log.
    Ended(Result<u8, Refusal>),
}

/// How an outage of the launcher's network goes. `limit` is how long the job waits.
#[derive(Clone, Debug, PartialEq)]
pub enum OutageNotice {
    /// These are all the job's other hosts, and none is heard.
    Began {
        hosts: Vec<String>,
        limit: Duration,
    },
    /// The prefix has yet to show that the lease is still this launcher's.
    WaitingForPrefix {
        limit: Duration,
    },
    Over,
}

/// Why a job must be checkpointed and stopped before it is killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    Sigterm,
    TimeLimit,
}

/// Why a job is ended without a checkpoint, although it has not failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Termination {
    /// This signal came when it could not be passed on to ranks, or it was a second SIGINT.
    Signal(i32),
    OutputClosed,
    LeaseLost,
    StdinUnreadable,
    /// `MPIEXEC_TIMEOUT` has passed.
    TimedOut(Duration),
}

impl Termination {
    pub fn exit_status(self) -> u8 {
        match self {
            Self::Signal(number) => 128 + number as u8,
            Self::OutputClosed => 128 + libc::SIGPIPE as u8,
            Self::LeaseLost | Self::StdinUnreadable => EXIT_FAILED,
            Self::TimedOut(_) => EXIT_TIMED_OUT,
        }
    }
}

/// Why there is no rollback after a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoRecovery {
    NotWanted,
    SameFailureAgain,
    /// All of this many restarts have been used.
    RestartsUsedUp(u32),
}

/// Why `ckpt` itself fails, with exit status 125.
#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// I/O has failed, for this reason.
    Io(String),
    PrefixSilent(Duration),
    PrefixInUse {
        pid: u32,
        shares_folder: bool,
        host: String,
    },
    PrefixHoldsFinishedJob,
    PrefixHoldsCheckpoints {
        newest: u64,
    },
    /// `--resume` was given another command than this recorded one.
    PrefixOfAnotherCommand(CommandLine),
    /// `--resume` was given the recorded command, but not the recorded job.
    PrefixOfAnotherJob {
        differences: Vec<JobDifference>,
        has_finished: bool,
    },
    OtherJob(JobMismatch),
    FolderInDoubt(FolderDoubt),
    /// A pipe that is to be compared with the job's input has been silent for this long.
    StdinSilent(Duration),
    /// The job has read a part of this file, which now has other contents.
    StdinChanged(OsString),
    NoHostLeft,
    StdinCannotBeReplayed,
    OutputRollbackFailed(String),
    OutputRollbackHangs,
    NotStarted(Fault, NoRecovery),
}

/// The figures of a complete checkpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CheckpointSummary {
    pub num: u64,
    pub parent: Option<u64>,
    pub memory_bytes: u64,
    pub stored_bytes: u64,
    pub pause: Duration,
    /// The time from the start of the round until the checkpoint was durable.
    pub total: Duration,
    pub job_stopped: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CheckpointFailure {
    pub num: u64,
    pub reason: FailureReason,
}

/// A move that has succeeded.
#[derive(Clone, Debug, PartialEq)]
pub struct MoveSummary {
    pub order: MoveOrder,
    pub ranks: Vec<Rank>,
    /// How many bytes of memory were sent while the job ran.
    pub copied_bytes: u64,
    pub pause: Duration,
    pub total: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MoveFailure {
    pub order: MoveOrder,
    pub reason: FailureReason,
    /// The new host had taken over when the failure came.
    pub has_switched: bool,
}

/// Why a checkpoint or a move has failed.
#[derive(Clone, Debug, PartialEq)]
pub enum FailureReason {
    Problems { problems: HostProblems, job_goes_on: bool },
    Stuck(StuckRound),
    JobFailed(Fault),
    JobEnded,
}

/// A round that has failed, and cannot end because nodes do not answer.
#[derive(Clone, Debug, PartialEq)]
pub struct StuckRound {
    pub late: HostProblems,
    pub job_is_paused: bool,
}

/// The answer to a command.
#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Complete(CheckpointSummary),
    Failed(CheckpointFailure),
    Moved(MoveSummary),
    MoveFailed(MoveFailure),
    /// No round can begin, since the last one cannot end.
    Blocked(StuckRound),
    JobEndedFirst,
    Status(Box<JobStatus>),
}

/// What the launcher is busy with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Startup(StartupStep),
    Round(Phase),
}

/// What `ckpt status` shows.
#[derive(Clone, Debug, PartialEq)]
pub struct JobStatus {
    pub command: CommandLine,
    pub stage: JobStage,
    /// The phase of the round under way.
    pub phase: Option<Phase>,
    pub moving: Option<MoveStatus>,
    pub nodes: Vec<NodeReport>,
    pub provider: Option<ProviderInUse>,
    pub running_for: Duration,
    pub restarts: u32,
    pub last_checkpoint: Option<(u64, SystemTime)>,
    pub until_next_checkpoint: Option<Duration>,
    pub until_stop: Option<Duration>,
    pub work_at_risk: Duration,
    pub paused_for: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobStage {
    Starting,
    Restarting,
    Running,
    Checkpointing,
    Moving,
    Ending,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeReport {
    pub host: String,
    pub living_ranks: Vec<Rank>,
    pub lost: bool,
}

/// What a restart would do.
#[derive(Clone, Debug)]
pub struct DryRun {
    pub num: u64,
    /// The ranks of each host, ascending.
    pub ranks_by_host: BTreeMap<String, Vec<Rank>>,
    /// What the nodes would do to the user's files, a line each.
    pub file_changes: BTreeSet<String>,
    /// The lengths to which the output files would be cut.
    pub output_lengths: OutputLengths,
    pub folders: FolderMap,
}

/// A place where output goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputSink {
    Stdout,
    Files,
    Stderr,
}
