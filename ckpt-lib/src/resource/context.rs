//! What the node hands to the steps of a [`Resource`](super::Resource).

use crate::coordinator::Coordinator;
use crate::doubt::Doubts;
use crate::freeze::Frozen;
use crate::memory::{Alarm, PageReceiver, PageSender};
use ckpt_abi::message::Rank;
use ckpt_format::{files::ShmSegment, node::NodeRecord, tcp::TcpRecord};
use ckpt_storage::{ImageReader, ImageWriter};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// For the step before a job's ranks are started afresh.
#[derive(Clone, Copy)]
pub struct LaunchContext<'a> {
    /// A hash of the job's command line.
    pub job: u64,
    /// Whatever an earlier launch of this job has changed, without getting as far as a checkpoint, is to be undone.
    pub rolls_back: bool,
    /// The doubts that the user accepts.
    pub accepted: &'a Doubts,
    /// A name that is unique to this launch, and the same on all nodes.
    pub label: &'a str,
    /// The CPUs that each rank is bound to. A rank with none is left free.
    pub rank_cpus: &'a [(Rank, Vec<usize>)],
    pub coordinator: &'a dyn Coordinator,
}

/// For the step before the job is frozen.
pub struct PrepareContext<'a> {
    pub image: &'a ImageWriter,
    /// An estimate of the job's private memory on this node, once it is frozen.
    pub job_bytes: u64,
    pub budget: &'a MemoryBudget,
    pub coordinator: &'a dyn Coordinator,
}

/// For the steps that work on the frozen job and write nothing to the image.
pub struct FrozenContext<'a> {
    pub job: &'a Frozen,
    pub coordinator: &'a dyn Coordinator,
}

/// For the steps around CRIU's dump.
pub struct SaveContext<'a> {
    pub job: &'a Frozen,
    pub image: &'a ImageWriter,
    /// The folder that CRIU dumps into.
    pub criu_images: &'a Path,
    pub budget: &'a MemoryBudget,
    /// In a move, this leads to the new host, and the image is only for that host.
    pub new_host: Option<&'a PageSender>,
    pub coordinator: &'a dyn Coordinator,
}

/// For writing the image while the job runs on.
pub struct StoreContext<'a> {
    pub image: &'a ImageWriter,
    pub embedded: &'a mut EmbeddedRecords,
    pub coordinator: &'a dyn Coordinator,
}

/// The records that format 1 keeps inside another record. A new resource writes a stream of its own instead.
#[derive(Debug, Default)]
pub struct EmbeddedRecords {
    /// This goes into the node's record.
    pub shrunk_pipes: Vec<(i32, i32, i32)>,
    /// This goes into the node's record.
    pub tcp: TcpRecord,
    /// The size of the saved memory goes into the node's record.
    pub memory_bytes: u64,
    /// The `ipc` resource leaves these here, and `files`, which stores after it, takes them into its record.
    pub segments: Vec<ShmSegment>,
}

/// For the steps that decide whether a restart can work.
pub struct CheckContext<'a> {
    pub image: &'a ImageReader,
    pub node_record: &'a NodeRecord,
    /// The processes as they were saved. They do not exist yet.
    pub job: &'a Frozen,
    /// The folder that CRIU will restore from.
    pub criu_images: &'a Path,
    /// The doubts that the user accepts.
    pub accepted: &'a Doubts,
    /// The files to which the launcher writes the job's output.
    pub launcher_files: &'a BTreeSet<PathBuf>,
    /// In a move, the node still stands frozen on its old host.
    pub arrival: Option<&'a Arrival>,
    pub coordinator: &'a dyn Coordinator,
}

/// For the steps around CRIU's restore.
pub struct RestoreContext<'a> {
    pub image: &'a ImageReader,
    /// The saved processes. They exist, frozen, once CRIU has restored them.
    pub job: &'a Frozen,
    /// The folder that CRIU restores from. It is removed once CRIU has.
    pub criu_images: &'a Path,
    /// A name that is unique to this restart, and the same on all nodes.
    pub label: &'a str,
    /// The CPUs that each rank is bound to. A rank with none is left free.
    pub rank_cpus: &'a [(Rank, Vec<usize>)],
    /// In a move, the node still stands frozen on its old host.
    pub arrival: Option<&'a Arrival>,
    pub coordinator: &'a dyn Coordinator,
}

/// A proxy's part in a move.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MoveRole {
    /// Its node moves to another host.
    Leaving,
    /// Its node stays where it is.
    Staying,
    /// It is the new proxy of a node that moves.
    Arriving,
}

/// For the first step of a move.
pub struct IntroduceContext<'a> {
    pub role: MoveRole,
    /// Random bytes that are the same for all proxies, and new for each move.
    pub tag: [u8; 32],
    pub coordinator: &'a dyn Coordinator,
}

/// What a node that arrives by a move has beside its image.
pub struct Arrival {
    pub pages: PageReceiver,
    /// Nodes that stay are running on this host.
    pub shares_host: bool,
}

/// How many more bytes of the host's memory one round may fill with copies. All resources draw on it.
#[derive(Debug, Default)]
pub struct MemoryBudget {
    left: AtomicU64,
    pub(crate) alarm: Alarm,
}

impl MemoryBudget {
    pub fn new(bytes: u64) -> Self {
        Self::with_alarm(bytes, Alarm::default())
    }

    /// `alarm` takes the memory back. From then on, the coordinators of the round's steps must count as called off.
    pub fn with_alarm(bytes: u64, alarm: Alarm) -> Self {
        Self { left: bytes.into(), alarm }
    }

    /// Takes `bytes` if that many are left, and returns whether it did.
    pub fn try_take(&self, bytes: u64) -> bool {
        self.left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_ok()
    }

    /// Takes as many of `bytes` as are left, and returns how many that was.
    pub fn take_up_to(&self, bytes: u64) -> u64 {
        let (Ok(before) | Err(before)) =
            self.left.fetch_update(Relaxed, Relaxed, |left| Some(left.saturating_sub(bytes)));
        before.min(bytes)
    }
}
