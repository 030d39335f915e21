//! Everything that the supervisor can ask for. Actions are carried out in order.

use super::{
    job_state::Checkpoint,
    notice::{Activity, DryRun, Notice, OutputSink, Refusal, Reply},
    problem::HostProblems,
};
use crate::{
    folders::FolderMap,
    job::{FinishedJob, Host, Job, OutputOptions, SavedOutput, settings::Settings},
    protocol::message::ToProxy,
};
use ckpt_abi::message::{NodeId, Rank, Stream};
use ckpt_storage::Attempt;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

/// Identifies a waiting `ckpt checkpoint` or `ckpt status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommandId(pub u64);

/// Counts a launcher's sessions, so that a late event of one is not taken for the next one's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SessionId(pub u32);

/// Counts a session's rounds, for the same reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RoundId(pub u64);

#[derive(Debug)]
pub enum Action {
    Open(OpenAction),
    Store(StoreAction),
    Proxy(ProxyAction),
    Output(OutputAction),
    /// Reads the piece of stdin at this offset.
    ReadStdin {
        offset: u64,
    },
    /// Reports the end of the Slurm allocation, now and from time to time.
    WatchAllocation,
    /// Asks Slurm for the end of the allocation again, at once.
    RefreshAllocation,
    /// Keeps SIGTERM from ending the batch script, and delivers it as `Event::Signal`.
    GuardBatchShell,
    /// Tells the user something, on stderr or in the event log.
    Notify(Notice),
    Progress(ProgressAction),
    PrintDryRun(DryRun),
    Reply(CommandId, Reply),
    /// Does one step of the launcher's end.
    Finish(EndStep),
    /// Ends the process. This is the last action.
    Exit(Result<u8, Refusal>),
}

/// Work that comes before a session. It takes its turn with the [`StoreAction`]s.
#[derive(Debug)]
pub enum OpenAction {
    Prefix(PrefixAccess),
    /// Gives a new job its id, and finds out what its MPI library needs.
    NewJob(Box<Job>),
    /// Reads the best checkpoint of a selection, and protects it from pruning.
    Checkpoint(Selection),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PrefixAccess {
    /// Creates the prefix if it is missing, and takes its lease.
    Create {
        /// Another user's prefix will do.
        trust_owner: bool,
    },
    /// Takes the lease of a prefix that has this checkpoint, or any.
    Existing(Option<u64>),
    /// Takes no lease, and refuses a prefix that is in use.
    ReadOnly,
}

/// The checkpoints from which a session may start.
#[derive(Clone, Debug, PartialEq)]
pub enum Selection {
    /// This one alone, or else all of them.
    Requested(Option<u64>),
    /// This one and the older ones.
    UpTo(u64),
    /// What is left of the last selection, whose best checkpoint is damaged.
    AfterDamage(u64, HostProblems),
}

/// Work on the prefix. Each waits for the one before it, apart from `Retain`.
#[derive(Debug)]
pub enum StoreAction {
    /// Gets the number of the next checkpoint.
    Begin(RoundId),
    /// Writes the manifest, which makes the checkpoint exist.
    Commit(Attempt, Box<Checkpoint>),
    /// Renews the lease. It is answered only if no other launcher has taken the prefix.
    ConfirmLease { asked_at: Instant },
    /// Removes the images of a round that has failed, unless its manifest was written after all.
    Abandon(Attempt),
    /// Follows checkpoint `num`. Removes all but the newest `keep`, and counts the rest if `count` is set.
    Retain { num: u64, keep: Option<usize>, count: bool },
    /// Withdraws the note that the job has finished, before a launch or a restart from this checkpoint.
    NoteStart(Option<u64>),
    /// Notes that the job is about to run from this checkpoint, and so abandons any newer ones.
    NoteBranch(u64),
    /// Writes the note that the job has finished. The driver adds the job's folders and output.
    NoteFinished(Box<FinishedJob>),
}

#[derive(Debug)]
pub enum ProxyAction {
    /// Begins a session: opens a new port with a new secret, and spawns the starters.
    Start(Box<ProxyLaunch>),
    /// Adds proxies to the session, for a move. They are named by numbers that no node has.
    StartMore(Box<ProxyLaunch>),
    /// Sends a message. One for a proxy that has no connection waits for the next.
    Send(Vec<NodeId>, ToProxy),
    /// Closes our side of a node's connection, at which its proxy ends. One that has not connected is turned away.
    Dismiss(NodeId),
    /// Reads no more from nodes that were dismissed, and leaves them word in the prefix that they are to end.
    Disconnect(Vec<NodeId>),
    /// Finds out whether any of these hosts can be reached.
    CallWitnesses(Vec<String>),
    /// Dismisses every node, and closes the starters' input.
    DismissAll,
    /// Keeps srun from answering a SIGTERM by killing the proxies.
    GuardSrun,
    ReleaseSrun,
    KillStarter(usize),
}

/// What is needed to start one set of proxies.
#[derive(Clone, Debug)]
pub struct ProxyLaunch {
    pub session: SessionId,
    pub hosts: BTreeMap<NodeId, Host>,
    /// The hosts that may well be dead, and so must not share a starter with others.
    pub suspect_hosts: BTreeSet<String>,
    pub settings: Settings,
    /// This is false under `--no-ckpoint`.
    pub sandbox: bool,
    pub folders: FolderMap,
}

/// Work on the ranks' output.
#[derive(Debug)]
pub enum OutputAction {
    Write(RankOutput),
    /// Makes all output so far durable, and saves what a restart needs of it.
    Flush(RoundId),
    Restore(Box<OutputRestore>),
}

/// Brings the files that take the ranks' output to an earlier state.
#[derive(Clone, Debug)]
pub struct OutputRestore {
    pub saved: SavedOutput,
    pub folders: FolderMap,
    /// What is cut off is kept under a name that holds this.
    pub label: String,
    pub occasion: RestoreOccasion,
}

/// Only a rollback is answered. After the others, a failure is reported as lost output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RestoreOccasion {
    /// An earlier launch of the same job may have been killed before its first checkpoint.
    Launch,
    Rollback,
    /// A finished job has been submitted again.
    Finished,
}

/// A piece of one rank's output.
#[derive(Debug)]
pub struct RankOutput {
    pub options: Arc<OutputOptions>,
    pub rank: Rank,
    pub node: NodeId,
    /// The host of the node's first launch.
    pub host: String,
    pub stream: Stream,
    /// The time since the launcher began.
    pub seconds: u64,
    pub bytes: Vec<u8>,
}

/// Shows how far a restart or a checkpoint has got.
#[derive(Clone, Copy, Debug)]
pub enum ProgressAction {
    BeginRestart(u64),
    BeginCheckpoint(u64),
    BeginMove,
    Update { activity: Activity, bytes: u64, expected_bytes: u64 },
    End,
}

/// The steps of the launcher's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndStep {
    /// Waits for the work on the prefix, apart from retention.
    StoreQueue,
    /// Waits until old checkpoints have been removed.
    Retention,
    ReleaseLease,
    /// Waits until the commands have been sent their replies.
    Replies,
    /// Waits until this part of the output is durable.
    Output(OutputSink),
    /// Copies a finished job's redirected output to the prefix.
    CopyOutput,
    /// Queues the Slurm job again.
    Requeue,
}
