//! All that the launcher knows of a job. Each checkpoint stores a copy of it.

use super::{problem::shell_status, round::schedule::Cost, stdin::StdinPosition};
use crate::{
    job::{Host, Job, SavedOutput, settings::Settings},
    mpi::hub::Hub,
};
use ckpt_abi::message::{Down, Exit, MpiStage, NodeId, Rank, World};
use ckpt_storage::Manifest;
use std::collections::{BTreeMap, BTreeSet};

/// A manifest, with its job record in the form that the supervisor uses.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// Its `job` field is empty: the driver encodes and decodes `state`.
    pub manifest: Manifest,
    pub state: JobState,
}

#[derive(Clone, Debug)]
pub struct JobState {
    pub job: Job,
    pub settings: Settings,
    /// The living nodes and their hosts, in the order of the manifest's images.
    pub hosts: BTreeMap<NodeId, Host>,
    pub hub: Hub,
    pub exits: RankExits,
    /// Messages that wait until the job roots can take them.
    pub unsent: Vec<(Vec<NodeId>, Down)>,
    pub stdin: StdinPosition,
    pub output: SavedOutput,
    pub cost: Option<Cost>,
}

/// How the ranks that have ended did so.
#[derive(Clone, Debug, Default)]
pub struct RankExits {
    pub ended: BTreeMap<Rank, Exit>,
    /// The status of the first rank that failed, or 0.
    pub status: u8,
    /// The ranks that exited after `MPI_Finalize`.
    pub finalized: BTreeSet<Rank>,
}

impl RankExits {
    /// Returns false if the rank had ended already.
    pub fn record(&mut self, rank: Rank, exit: Exit, mpi: MpiStage) -> bool {
        if self.ended.contains_key(&rank) {
            return false;
        }
        self.ended.insert(rank, exit);
        if mpi == MpiStage::Finalized && matches!(exit, Exit::Code(_)) {
            self.finalized.insert(rank);
        }
        if self.status == 0 {
            self.status = shell_status(exit);
        }
        true
    }

    /// Lists each node's host, with the status of each of its ranks that has ended.
    pub fn by_node(&self, world: &World) -> Vec<(String, Vec<Option<u8>>)> {
        let status_of = |rank: &Rank| self.ended.get(rank).copied().map(shell_status);
        world.nodes.iter().map(|node| (node.host.clone(), node.ranks.iter().map(status_of).collect())).collect()
    }

    /// Whether the program came to its own end, with whatever status.
    pub fn ran_to_the_end(&self) -> bool {
        self.status == 0 || self.finalized.len() == self.ended.len()
    }
}

impl JobState {
    /// The state of a job that has not started.
    pub fn new(job: Job, settings: Settings, hosts: BTreeMap<NodeId, Host>) -> Self {
        Self {
            hub: Hub::new(&job.world),
            job,
            settings,
            hosts,
            exits: RankExits::default(),
            unsent: Vec::new(),
            stdin: StdinPosition::default(),
            output: SavedOutput::default(),
            cost: None,
        }
    }

    /// A copy without the messages about this launcher's own streams and signals, which a restart replaces.
    pub fn for_checkpoint(&self) -> Self {
        let mut state = self.clone();
        state.unsent.retain(|(_, message)| match message {
            Down::Hub(_) | Down::Stdin(_) | Down::Relay { .. } => true,
            Down::Signal(_) | Down::StdinEnd | Down::OutputAck(_) | Down::CheckpointOver { .. } => false,
        });
        state
    }

    pub fn rank_count(&self) -> usize {
        self.job.world.size() as usize
    }

    pub fn living_rank_count(&self) -> usize {
        self.rank_count().saturating_sub(self.exits.ended.len())
    }

    pub fn living_nodes(&self) -> Vec<NodeId> {
        self.hosts.keys().copied().collect()
    }

    pub fn ranks_of(&self, node: NodeId) -> &[Rank] {
        &self.job.world.nodes[node as usize].ranks
    }

    /// A node's share of a host, in ranks. One that is there only for steps counts as one.
    pub fn weight_of(&self, node: NodeId) -> u32 {
        self.ranks_of(node).len().max(1) as u32
    }

    pub fn living_ranks_of(&self, node: NodeId) -> Vec<Rank> {
        self.ranks_of(node).iter().copied().filter(|rank| !self.exits.ended.contains_key(rank)).collect()
    }

    pub fn node_of(&self, rank: Rank) -> Option<NodeId> {
        let index = self.job.world.nodes.iter().position(|node| node.ranks.contains(&rank))?;
        Some(index as NodeId)
    }
}
