//! The node record: what a restart needs beside CRIU's images, the memory and the files.

use crate::{Rank, Record, tcp::TcpRecord};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, ffi::OsString, time::Duration};

/// The stream of a node's image that holds the [`NodeRecord`].
pub const STREAM: &str = "node";

/// The number of words in x86-64's `user_regs_struct`.
pub const REGISTER_COUNT: usize = 27;

/// One node's state at a checkpoint. Process IDs are those inside the node's sandbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeRecord {
    /// What the job inside the image knows of the outside.
    pub identity: Identity,
    /// The host that took the checkpoint.
    pub host: HostFacts,
    /// The job's processes, as they were frozen.
    #[serde(rename = "job")]
    pub frozen: FrozenJob,
    /// The pid, descriptor and former capacity of each pipe that was shrunk for the dump.
    #[serde(rename = "pipes")]
    pub shrunk_pipes: Vec<(i32, i32, i32)>,
    /// The job's clocks, which go on from these readings.
    pub clocks: Clocks,
    /// The process ID that the sandbox would have given out next.
    pub next_pid: i32,
    /// The job's sockets.
    #[serde(rename = "network")]
    pub tcp: TcpRecord,
    /// How much memory the image holds.
    pub memory_bytes: u64,
}

impl Record for NodeRecord {
    const NAME: &'static str = "node record";
    const VERSION: u32 = 1;
}

/// What a restart must present to the job inside an image, as it was at launch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// The version of the messages that the job root speaks. The job root may be an earlier release's.
    pub link_version: u32,
    /// The inodes of the pipes between the job root and its proxy, by which CRIU's images name them.
    pub pipe_inodes: Vec<u64>,
    /// The host name that the job sees.
    pub hostname: OsString,
}

/// What a restart compares a new host with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostFacts {
    /// The processor's flags, as `/proc/cpuinfo` names them.
    pub cpu_features: BTreeSet<String>,
    /// Its further flags, which `--ckpoint-cpu` has hidden from the job.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub hidden_cpu_features: BTreeSet<String>,
    /// The room that the C library's loader makes for `xsave`, if a processor with more registers would write past it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub xsave_bytes: Option<u32>,
    /// The kernel's release, as `uname -r` gives it.
    pub kernel: String,
    /// CRIU's major, minor and patch numbers.
    pub criu: (u32, u32, u32),
}

/// The job's threads. In the image each waits in `pause` with all signals blocked; this says how to let it go on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FrozenJob {
    /// Every process of the job.
    pub processes: Vec<FrozenProcess>,
    /// Each living rank and its pid.
    pub ranks: Vec<(Rank, i32)>,
    /// How long to wait for a thread that does not stop.
    pub stall_timeout: Duration,
}

/// One frozen process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FrozenProcess {
    /// Its process ID.
    pub pid: i32,
    /// The address of a `syscall` instruction in its memory.
    #[serde(rename = "spot")]
    pub syscall_address: u64,
    /// Its threads.
    pub threads: Vec<FrozenThread>,
}

/// What a thread gets back when it is thawed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FrozenThread {
    /// Its thread ID.
    pub tid: i32,
    /// Its registers, in the order of `user_regs_struct`.
    pub registers: [u64; REGISTER_COUNT],
    /// Its signal mask.
    pub blocked_signals: u64,
    /// The address of its `struct rseq`, if it has registered one.
    pub rseq_area: Option<u64>,
}

/// Readings of the two clocks that count from boot, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Clocks {
    /// `CLOCK_MONOTONIC`.
    pub monotonic: i64,
    /// `CLOCK_BOOTTIME`.
    pub boottime: i64,
}
