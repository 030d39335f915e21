//! Joins the job roots' PMI and PMIx servers: barriers, fences, the name service, and news of deaths.
//!
//! It does no I/O, and is saved in the job record, so a checkpoint may fall in the middle of a barrier.

mod record;
#[cfg(test)]
mod tests;

use ckpt_abi::message::{HubReply, HubRequest, Mpi, NodeId, Rank, Ticket, World};
use serde_bytes::ByteBuf;
use std::collections::{BTreeMap, BTreeSet};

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
    ranks_of_node: BTreeMap<NodeId, Vec<Rank>>,
    survive_deaths: bool,
    /// The ranks that have greeted their process manager.
    joined: BTreeSet<Rank>,
    /// The MPI library of the ranks that have joined.
    mpi: Mpi,
    ended: BTreeSet<Rank>,
    /// A rank that has ended without joining.
    never_joined: Option<Rank>,
    lost_nodes: BTreeSet<NodeId>,
    in_barrier: BTreeSet<Rank>,
    /// The keys and values that ranks have put since the last barrier.
    puts: Vec<(ByteBuf, ByteBuf)>,
    /// The PMIx collectives under way, oldest first.
    fences: Vec<Fence>,
    /// How many fences have ended, which gives each its serial number.
    fences_over: u64,
    /// Who waits for which rank's PMIx data.
    fetches: BTreeMap<Rank, Vec<(NodeId, Ticket)>>,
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
    entered: BTreeMap<NodeId, Ticket>,
    /// Those of its living ranks whose nodes have not entered.
    awaited: BTreeSet<Rank>,
    data: ByteBuf,
}

impl Hub {
    pub fn new(world: &World) -> Self {
        let nodes = world.node_of_each_rank();
        Self {
            ranks_of_node: ranks_of_each_node(&nodes),
            nodes,
            survive_deaths: world.survive_deaths,
            joined: BTreeSet::new(),
            mpi: Mpi::Unknown,
            ended: BTreeSet::new(),
            never_joined: None,
            lost_nodes: BTreeSet::new(),
            in_barrier: BTreeSet::new(),
            puts: Vec::new(),
            fences: Vec::new(),
            fences_over: 0,
            fetches: BTreeMap::new(),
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
                let is_next =
                    |fence: &Fence| fence.ranks == ranks && fence.label == label && !fence.entered.contains_key(&from);
                let Some(fence) = self.fences.iter_mut().find(|fence| is_next(fence)) else {
                    return self.begin_fence(label, ranks, BTreeMap::from([(from, ticket)]), data);
                };
                fence.entered.insert(from, ticket);
                fence.data.extend_from_slice(&data);
                for rank in self.ranks_of_node.get(&from).into_iter().flatten() {
                    fence.awaited.remove(rank);
                }
                Ok(self.finish_fences())
            }
            HubRequest::Fetch { ticket, rank } => match self.node_of(rank) {
                Ok(owner) if !self.lost_nodes.contains(&owner) => {
                    self.fetches.entry(rank).or_default().push((from, ticket));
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
        self.never_joined = self.never_joined.or((!self.joined.contains(&rank)).then_some(rank));
        self.check_that_all_can_join()?;
        if self.survive_deaths && !finalized && self.joined.contains(&rank) {
            replies.push((self.living_nodes(), HubReply::Died(rank)));
        }
        replies.extend(self.finish_barrier()?);
        for fence in &mut self.fences {
            if fence.awaited.remove(&rank) && !self.survive_deaths {
                return Err(HubError::LeftCollective(rank));
            }
        }
        replies.extend(self.finish_fences());
        Ok(replies)
    }

    fn node_of(&self, rank: Rank) -> Result<NodeId> {
        self.nodes.get(rank as usize).copied().ok_or(HubError::NoSuchRank(rank))
    }

    fn all_ranks(&self) -> std::ops::Range<Rank> {
        0..self.nodes.len() as Rank
    }

    fn living_nodes(&self) -> Vec<NodeId> {
        self.ranks_of_node.keys().copied().filter(|node| !self.lost_nodes.contains(node)).collect()
    }

    fn find_name(&self, name: &ByteBuf) -> Option<usize> {
        self.names.iter().position(|published| published.name == *name)
    }

    fn read_name(&mut self, at: usize) -> ByteBuf {
        if self.names[at].once { self.names.swap_remove(at).value } else { self.names[at].value.clone() }
    }

    /// No library gets through `MPI_Init` without all of its ranks, not even one that can survive a death.
    fn check_that_all_can_join(&self) -> Result<()> {
        match (self.never_joined, self.joined.first()) {
            (Some(absent), Some(&waiting)) => Err(HubError::NeverJoined { absent, waiting }),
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
        let may_wait = self.ended.is_empty() || self.survive_deaths;
        let too_few = may_wait && self.in_barrier.len() + self.ended.len() < self.nodes.len();
        if self.in_barrier.is_empty()
            || too_few
            || !self.can_do_without(self.all_ranks().filter(|rank| !self.in_barrier.contains(rank)))?
        {
            return Ok(Vec::new());
        }
        self.in_barrier.clear();
        Ok(vec![(self.living_nodes(), HubReply::BarrierOver { puts: std::mem::take(&mut self.puts) })])
    }

    fn begin_fence(
        &mut self,
        label: ByteBuf,
        ranks: Vec<Rank>,
        entered: BTreeMap<NodeId, Ticket>,
        data: ByteBuf,
    ) -> Result<Replies> {
        let mut awaited = self.absent_ranks(&ranks, &entered);
        self.can_do_without(awaited.iter().copied())?;
        awaited.retain(|rank| !self.ended.contains(rank));
        self.fences.push(Fence { label, ranks, entered, awaited, data });
        Ok(self.finish_fences())
    }

    /// Those of a fence's `ranks` whose nodes have not `entered`.
    fn absent_ranks(&self, ranks: &[Rank], entered: &BTreeMap<NodeId, Ticket>) -> BTreeSet<Rank> {
        let ranks = if ranks.is_empty() { self.all_ranks().collect() } else { ranks.to_vec() };
        ranks.into_iter().filter(|&rank| self.node_of(rank).is_ok_and(|node| !entered.contains_key(&node))).collect()
    }

    /// Nodes that run one program mostly have the same ticket, and so get one message.
    fn finish_fences(&mut self) -> Replies {
        let mut replies = Vec::new();
        for fence in self.fences.extract_if(.., |fence| fence.awaited.is_empty()) {
            self.fences_over += 1;
            let mut nodes_by_ticket: BTreeMap<Ticket, Vec<NodeId>> = BTreeMap::new();
            for (node, ticket) in fence.entered.into_iter().filter(|(node, _)| !self.lost_nodes.contains(node)) {
                nodes_by_ticket.entry(ticket).or_default().push(node);
            }
            for (ticket, nodes) in nodes_by_ticket {
                replies
                    .push((nodes, HubReply::FenceOver { ticket, data: fence.data.clone(), serial: self.fences_over }));
            }
        }
        replies
    }

    fn finish_fetches(&mut self, rank: Rank, value: Option<ByteBuf>) -> Replies {
        let waiting = self.fetches.remove(&rank).into_iter().flatten();
        let living = waiting.filter(|(node, _)| !self.lost_nodes.contains(node));
        living.map(|(node, ticket)| (vec![node], HubReply::Answer { ticket, value: value.clone() })).collect()
    }
}

/// `nodes` has each rank's node.
fn ranks_of_each_node(nodes: &[NodeId]) -> BTreeMap<NodeId, Vec<Rank>> {
    let mut ranks: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (rank, &node) in (0..).zip(nodes) {
        ranks.entry(node).or_default().push(rank);
    }
    ranks
}
