//! What a proxy holds, which depends on how far its node has got.

use super::error::StepError;
use super::root_link::{RootLink, RootQueue};
use super::tier::DiskServer;
use super::tier::Levels;
use super::uplink::{StepCoordinator, Uplink};
use crate::protocol::step::SetUp;
use ckpt_abi::message::{NodeId, Rank};
use ckpt_lib::memory::MemoryGuard;
use ckpt_lib::node::{CheckedNode, EmptyNode, RunningNode, SavedNode};
use ckpt_lib::tcp::Contact;
use ckpt_lib::{criu::Criu, job_root::ProxyEnds, secret::Secret, tcp::Network};
use ckpt_lib::{memory::PageSender, resource::Arrival};
use ckpt_storage::Store;
use std::path::PathBuf;
use std::sync::Arc;

/// One node's proxy. Its steps are in `startup.rs`, `round.rs` and `moving.rs`.
pub struct Proxy {
    pub id: NodeId,
    pub set_up: Box<SetUp>,
    pub uplink: Arc<Uplink>,
    /// How the other proxies reach this one. It is known once the node has been set up.
    pub contact: Contact,
    pub root_queue: RootQueue,
    /// The prefix, once it is open. It outlasts a failed step, so that CRIU's log can be kept there.
    pub prefix: Option<Store>,
    /// Where images go, once that is open. It outlasts a failed step, so that it can still be drained.
    pub levels: Option<Levels>,
    /// Whether ranks get the stand-in libfabric. This is known once the nodes have met.
    pub uses_stand_in: bool,
    /// The session's secret, by which proxies admit each other.
    pub secret: Secret,
    /// This exists from the start of a move until its success, or the next round.
    pub moving: Option<PendingMove>,
    pub state: ProxyState,
}

/// How far a proxy's node has got. The launcher's steps lead from one state to the next:
///
/// ```text
/// under --no-ckpoint:  Unsandboxed ─Launch→ RunningUnsandboxed
/// a launch:            Listening ─Meet→ ReadyToLaunch ─Launch→ Running
/// a restart:           Listening ─Meet→ ReadyToCheck ─Check→ Checked ─Restore→ Restored ─Resume→ Running
/// a move's new host:   Listening ─Introduce→ Listening ─Arrive→ Restored ─Switch→ Running
/// ```
#[derive(Default)]
pub enum ProxyState {
    /// The node has not been set up, or a step that brings it up has failed.
    #[default]
    Down,
    Unsandboxed {
        scratch: PathBuf,
    },
    RunningUnsandboxed {
        /// This is kept only so that the job root's link stays open.
        _link: RootLink,
    },
    /// The node waits to hear where the other nodes are. It has a `saved` image at a restart.
    Listening {
        criu: Criu,
        network: Box<Network>,
        saved: Option<Box<SavedNode>>,
    },
    ReadyToLaunch(EmptyNode),
    ReadyToCheck(EmptyNode, Box<SavedNode>),
    Checked(Box<CheckedNode>),
    /// The job is back, and frozen. Its job root is not spoken to until it thaws.
    Restored(Box<RunningNode>, ProxyEnds),
    /// The job exists, and rounds may be taken.
    Running(RunningJob),
}

/// A job that can be checkpointed.
pub struct RunningJob {
    pub node: Box<RunningNode>,
    pub link: RootLink,
    /// The ranks' pids, as the job root gave them at the last pause.
    pub rank_pids: Vec<(Rank, i32)>,
    /// The coordinator of the dump that waits to be stored, which tells whether its round is still wanted.
    pub unstored_dump: Option<StepCoordinator>,
    /// This exists from the start of a round until its copies are gone.
    pub memory_guard: Option<MemoryGuard>,
}

impl ProxyState {
    pub fn running(node: Box<RunningNode>, link: RootLink) -> Self {
        Self::Running(RunningJob { node, link, rank_pids: Vec::new(), unstored_dump: None, memory_guard: None })
    }

    pub fn running_job(&mut self) -> Result<&mut RunningJob, StepError> {
        match self {
            Self::Running(job) => Ok(job),
            _ => Err(StepError::OutOfTurn),
        }
    }
}

impl Proxy {
    /// This node's ranks.
    pub fn ranks(&self) -> &[Rank] {
        &self.set_up.world.nodes[self.id as usize].ranks
    }

    /// Puts back a `state` that was taken for a step which does not apply to it.
    pub fn out_of_turn<T>(&mut self, state: ProxyState) -> Result<T, StepError> {
        self.state = state;
        Err(StepError::OutOfTurn)
    }
}

/// What a proxy keeps from the first step of a move for the later ones.
pub struct PendingMove {
    pub part: MovePart,
    /// Each node's disk, under `--ckpoint-local`, once the move has succeeded.
    pub disks: Vec<DiskServer>,
    /// How many ranks this host then has.
    pub ranks_on_host: u32,
}

pub enum MovePart {
    Leaving(PageSender),
    Staying,
    /// This is `None` once the node has been restored.
    Arriving(Option<Arrival>),
}
