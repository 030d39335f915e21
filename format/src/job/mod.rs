//! The job record: all that the launcher knew when a checkpoint was taken, and the notes that add to it.

pub mod branch;
pub mod folders;
mod hub;
mod input;
mod launch;
mod message;
pub mod output;
mod settings;

pub use hub::{Fence, Hub, PublishedName, Ticket};
pub use input::{InputDigest, NamedVariables};
pub use launch::{Binding, CpuGroup, Job, Mpi, NodeLayout, OutputOptions, Program, RankCores, TopologyLevel, World};
pub use message::{Down, HubReply};
pub use settings::{Interval, NetworkChoice, Settings, Starter};

use crate::{NodeId, Rank, Record};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    time::Duration,
};

/// The launcher's part of a checkpoint. It is stored in the manifest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    /// The job as it was first launched.
    pub job: Job,
    /// The options that a restart takes over, unless it is given others.
    pub settings: Settings,
    /// The living nodes and the hosts that they ran on, in the order of the manifest's images.
    pub places: BTreeMap<NodeId, Host>,
    /// The PMI and PMIx state that all nodes share.
    pub hub: Hub,
    /// The ranks that had ended.
    pub ranks: EndedRanks,
    /// Messages that had not been sent yet, each with the nodes whose job roots it is for.
    #[serde(rename = "held")]
    pub unsent: Vec<(Vec<NodeId>, Down)>,
    /// Packets between job roots that had not been passed on yet: the sender, the receiver and the bytes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub relayed: Vec<(NodeId, NodeId, ByteBuf)>,
    /// How far the job had read its standard input.
    pub stdin: StdinPosition,
    /// The path and length of each regular file to which the launcher had written the ranks' output.
    pub output_files: Vec<(OsString, u64)>,
    /// What the ranks had written to the launcher's stdout and stderr, where those were regular files.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub redirected: Vec<output::RedirectedOutput>,
    /// The contents of those of `output_files` that were copied.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub file_copies: Vec<output::RedirectedOutput>,
    /// The ranks whose last tagged output did not end a line, each with whether that was on stderr.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub open_lines: Vec<(Rank, bool)>,
    /// Where the job's folders were. Release 0.1.0 did not record this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folders: Option<folders::JobFolders>,
    /// What earlier checkpoints had cost, if there were any.
    pub cost: Option<Cost>,
}

impl Record for JobRecord {
    const NAME: &'static str = "job record";
    const VERSION: u32 = 1;
}

/// A host that can carry ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Host {
    /// The name by which the launcher reaches it.
    pub name: String,
    /// How many ranks it takes in one turn of placement.
    pub slots: u32,
    /// The user to log in as, if one was named.
    pub user: Option<String>,
}

/// The ranks that have ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EndedRanks {
    /// How each of them ended.
    pub ended: BTreeMap<Rank, Exit>,
    /// The exit status of the first that failed, as a shell reports it, or else 0.
    pub status: u8,
    /// Those that exited after `MPI_Finalize`.
    pub finalized: BTreeSet<Rank>,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Exit {
    /// It exited with this code.
    Code(i32),
    /// This signal killed it.
    Signal(i32),
}

/// How far the job had read the launcher's standard input.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StdinPosition {
    /// Which file the input was, if it was a regular one.
    pub file: Option<StdinFile>,
    /// The offset in that file, or else the count of bytes that this launcher had passed on.
    pub offset: u64,
    /// The input was a pipe or a socket, and the job had been given some of it.
    #[serde(default)]
    pub piped: bool,
    /// The job had been given its input to the end.
    #[serde(default, rename = "whole")]
    pub reached_end: bool,
    /// The input that the job was launched with. Release 0.1.0 did not record this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<InputDigest>,
    /// A restart had given the job another input as the rest of that one, and the fields above describe the other.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_replaced: bool,
}

/// Identifies a file by any field, as it may have been moved or copied. Device numbers differ between hosts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StdinFile {
    /// Its absolute path.
    pub path: OsString,
    /// Its inode number.
    pub inode: u64,
    /// Its contents, if they are known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contents: Option<InputDigest>,
}

/// What checkpoints have cost. It is stored so that a restart need not measure it again.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    /// How long the job stands still, averaged with most weight on the latest checkpoint.
    pub pause: Duration,
    /// The time from a request until the checkpoint is durable.
    pub total: Duration,
    /// With `--ckpoint-local`, the longest further time until an image was in the prefix.
    #[serde(default, skip_serializing_if = "Duration::is_zero")]
    pub drain: Duration,
}
