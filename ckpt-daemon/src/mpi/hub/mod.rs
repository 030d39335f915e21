//! Joins the job roots' PMI and PMIx servers: barriers, fences, the name service, and news of deaths.
//!
//! It does no I/O, and is saved in the job record, so a checkpoint may fall in the middle of a barrier.

mod record;
#[cfg(test)]
mod tests;

use ckpt_abi::message::{HubReply, HubRequest, Mpi, NodeId, Rank, Ticket, World};
use serde_bytes::ByteBuf;
use std::collections::BTreeSet;

/// The most names that can be published at one time.
const MAX_NAMES: usize = 1 << 16;

/// What to send, and to which nodes.
pub type Replies = Vec<(Vec<NodeId>, HubReply)>;

/// Why the job cannot go on.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum HubError {
    #[error("of ranks {0} and {1}, one uses MPICH and one Open MPI, which cannot form one job")]
    MixedLibraries(Rank, Rank),
    #[error("a rank named rank {0}, which does not exist")]
    NoSuchRank(Rank),
    #[error("rank {absent} ended without calling MPI_Init, where rank {waiting} would wait for it for ever")]
    NeverJoined { absent: Rank, waiting: Rank },
    #[error("rank {0} has ended, and other ranks would wait for it for ever")]
    LeftCollective(Rank),
    #[error(
        "the spawned worlds have used up the limit of {MAX_NAMES} names; spawn fewer, or split the work into steps"
    )]
    TooManySpawns,
}

type Result<T> = std::result::Result<T, HubError>;

/// The part of the job's PMI and PMIx state that spans nodes.
#[derive(Clone, Debug)]
pub struct Hub {
    /// Each rank's node.
    nodes: Vec<NodeId>,
    survive_deaths: bool,
    /// The ranks that have greeted their process manager.
    joined: BTreeSet<Rank>,
    /// The MPI library of the ranks that have joined.
    mpi: Mpi,
    ended: BTreeSet<Rank>,
    lost_nodes: BTreeSet<NodeId>,
    in_barrier: BTreeSet<Rank>,
    /// The keys and values that ranks have put since the last barrier.
    puts: Vec<(ByteBuf, ByteBuf)>,
    /// The PMIx collectives under way, oldest first.
    fences: Vec<Fence>,
    /// How many fences have ended, which gives each its serial number.
    fences_over: u64,
    /// Who waits for which rank's PMIx data.
    fetches: Vec<(Rank, NodeId, Ticket)>,
    names: Vec<PublishedName>,
}

#[derive(Clone, Debug)]
struct PublishedName {
    name: ByteBuf,
    value: ByteBuf,
    once: bool,
}

/// A PMIx collective that some node has yet to enter.
#[derive(Clone, Debug)]
struct Fence {
    label: ByteBuf,
    /// The ranks that take part. An empty list means all.
    ranks: Vec<Rank>,
    entered: Vec<(NodeId, Ticket)>,
    data: ByteBuf,
}

impl Fence {
    fn has(&self, node: NodeId) -> bool {
        self.entered.iter().any(|&(entered, _)| entered == node)
    }
}

impl Hub {
    pub fn new(world: &World) -> Self {
        Self {
            nodes: world.node_of_each_rank(),
            survive_deaths: world.survive_deaths,
            joined: BTreeSet::new(),
            mpi: Mpi::Unknown,
            ended: BTreeSet::new(),
            lost_nodes: BTreeSet::new(),
            in_barrier: BTreeSet::new(),
            puts: Vec::new(),
            fences: Vec::new(),
            fences_over: 0,
            fetches: Vec::new(),
            names: Vec::new(),
        }
    }

    /// Returns what to send, and to which nodes. An error ends the job.
    pub fn handle(&mut self, from: NodeId, request: HubRequest) -> Result<Replies> {
        let answer = |ticket, value| Ok(vec![(vec![from], HubReply::Answer { ticket, value })]);
        match request {
            HubRequest::Joined(rank, mpi) => {
                self.node_of(rank)?;
                if let Some(&other) = self.joined.first().filter(|_| mpi != self.mpi) {
                    return Err(HubError::MixedLibraries(other, rank));
                }
                self.mpi = mpi;
                self.joined.insert(rank);
                self.check_that_all_can_join().map(|()| Vec::new())
            }
            HubRequest::Barrier { rank, puts } => {
                self.node_of(rank)?;
                self.in_barrier.insert(rank);
                self.puts.extend(puts);
                self.finish_barrier()
            }
            HubRequest::Fence { ticket, label, ranks, data } => {
                ranks.iter().try_for_each(|&rank| self.node_of(rank).map(drop))?;
                match self
                    .fences
                    .iter_mut()
                    .find(|fence| fence.ranks == ranks && fence.label == label && !fence.has(from))
                {
                    Some(fence) => {
                        fence.entered.push((from, ticket));
                        fence.data.extend_from_slice(&data);
                    }
                    None => self.fences.push(Fence { label, ranks, entered: vec![(from, ticket)], data }),
                }
                self.finish_fences()
            }
            HubRequest::Fetch { ticket, rank } => match self.node_of(rank) {
                Ok(owner) if !self.lost_nodes.contains(&owner) => {
                    self.fetches.push((rank, from, ticket));
                    Ok(vec![(vec![owner], HubReply::Supply(rank))])
                }
                _ => answer(ticket, None),
            },
            HubRequest::Supplied { rank, data } => Ok(self.finish_fetches(rank, data)),
            HubRequest::Publish { ticket, name, value, once } => {
                // Such a name is a job root's own, for which another world would wait for ever.
                if name.starts_with(b"\0") && self.names.len() >= MAX_NAMES {
                    return Err(HubError::TooManySpawns);
                }
                let accepted = self.find_name(&name).is_none() && self.names.len() < MAX_NAMES;
                if accepted {
                    self.names.push(PublishedName { name, value, once });
                }
                answer(ticket, accepted.then(ByteBuf::new))
            }
            HubRequest::Lookup { ticket, name } => answer(ticket, self.find_name(&name).map(|at| self.read_name(at))),
            HubRequest::Unpublish { ticket, name } => {
                answer(ticket, self.find_name(&name).map(|at| self.names.swap_remove(at).value))
            }
        }
    }

    /// Notes the end of a rank. Call it also for each living rank of a lost node, with `node_lost`.
    /// An error, such as that others wait for this rank, ends the job.
    pub fn rank_ended(&mut self, rank: Rank, finalized: bool, node_lost: bool) -> Result<Replies> {
        let node = self.node_of(rank)?;
        let mut replies = Vec::new();
        if node_lost {
            self.lost_nodes.insert(node);
            replies.extend(self.finish_fetches(rank, None));
        }
        if !self.ended.insert(rank) {
            return Ok(replies);
        }
        self.check_that_all_can_join()?;
        if self.survive_deaths && !finalized && self.joined.contains(&rank) {
            replies.push((self.living_nodes(), HubReply::Died(rank)));
        }
        replies.extend(self.finish_barrier()?);
        replies.extend(self.finish_fences()?);
        Ok(replies)
    }

    fn node_of(&self, rank: Rank) -> Result<NodeId> {
        self.nodes.get(rank as usize).copied().ok_or(HubError::NoSuchRank(rank))
    }

    fn all_ranks(&self) -> std::ops::Range<Rank> {
        0..self.nodes.len() as Rank
    }

    fn living_nodes(&self) -> Vec<NodeId> {
        let all: BTreeSet<_> = self.nodes.iter().copied().collect();
        all.difference(&self.lost_nodes).copied().collect()
    }

    fn find_name(&self, name: &ByteBuf) -> Option<usize> {
        self.names.iter().position(|published| published.name == *name)
    }

    fn read_name(&mut self, at: usize) -> ByteBuf {
        if self.names[at].once { self.names.swap_remove(at).value } else { self.names[at].value.clone() }
    }

    /// No library gets through `MPI_Init` without all of its ranks, not even one that can survive a death.
    fn check_that_all_can_join(&self) -> Result<()> {
        let absent = self.ended.difference(&self.joined).next();
        match (absent, self.joined.first()) {
            (Some(&absent), Some(&waiting)) => Err(HubError::NeverJoined { absent, waiting }),
            _ => Ok(()),
        }
    }

    /// Whether a collective can end although `absent` are not in it. It is an error if it never can.
    fn can_do_without(&self, absent: impl Iterator<Item = Rank>) -> Result<bool> {
        let mut can = true;
        for rank in absent {
            let ended = self.ended.contains(&rank);
            if ended && !self.survive_deaths {
                return Err(HubError::LeftCollective(rank));
            }
            can &= ended;
        }
        Ok(can)
    }

    fn finish_barrier(&mut self) -> Result<Replies> {
        // Without this shortcut a barrier would take time in the square of its size.
        let too_few = self.ended.is_empty() && self.in_barrier.len() < self.nodes.len();
        if self.in_barrier.is_empty()
            || too_few
            || !self.can_do_without(self.all_ranks().filter(|rank| !self.in_barrier.contains(rank)))?
        {
            return Ok(Vec::new());
        }
        self.in_barrier.clear();
        Ok(vec![(self.living_nodes(), HubReply::BarrierOver { puts: std::mem::take(&mut self.puts) })])
    }

    fn finish_fences(&mut self) -> Result<Replies> {
        let mut replies = Vec::new();
        for fence in std::mem::take(&mut self.fences) {
            let entered: BTreeSet<_> = fence.entered.iter().map(|&(node, _)| node).collect();
            let ranks = if fence.ranks.is_empty() { self.all_ranks().collect() } else { fence.ranks.clone() };
            if !self.can_do_without(ranks.into_iter().filter(|&rank| !entered.contains(&self.nodes[rank as usize])))? {
                self.fences.push(fence);
                continue;
            }
            self.fences_over += 1;
            for &(node, ticket) in fence.entered.iter().filter(|(node, _)| !self.lost_nodes.contains(node)) {
                replies.push((
                    vec![node],
                    HubReply::FenceOver { ticket, data: fence.data.clone(), serial: self.fences_over },
                ));
            }
        }
        Ok(replies)
    }

    fn finish_fetches(&mut self, rank: Rank, value: Option<ByteBuf>) -> Replies {
        let waiting = self.fetches.extract_if(.., |&mut (wanted, ..)| wanted == rank);
        let living = waiting.filter(|(_, node, _)| !self.lost_nodes.contains(node));
        living.map(|(_, node, ticket)| (vec![node], HubReply::Answer { ticket, value: value.clone() })).collect()
    }
}
