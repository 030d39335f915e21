//! Converts the hub to and from its stored form.

use super::{Fence, Hub, PublishedName, ranks_of_each_node};
use crate::job::record::{mpi_from_record, mpi_to_record};
use ckpt_format::job as stored;

impl From<Hub> for stored::Hub {
    fn from(hub: Hub) -> Self {
        let fence = |Fence { label, ranks, entered, data, .. }| stored::Fence {
            label,
            ranks,
            entered: entered.into_iter().collect(),
            data,
        };
        let fetches_of =
            |(rank, waiting): (_, Vec<_>)| waiting.into_iter().map(move |(node, ticket)| (rank, node, ticket));
        let name = |PublishedName { name, value, once }| stored::PublishedName { name, value, once };
        Self {
            nodes: hub.nodes,
            survive_deaths: hub.survive_deaths,
            joined: hub.joined,
            mpi: mpi_to_record(hub.mpi),
            ended: hub.ended,
            lost_nodes: hub.lost_nodes,
            in_barrier: hub.in_barrier,
            puts: hub.puts,
            fences: hub.fences.into_iter().map(fence).collect(),
            fences_over: hub.fences_over,
            fetches: hub.fetches.into_iter().flat_map(fetches_of).collect(),
            names: hub.names.into_iter().map(name).collect(),
        }
    }
}

impl From<stored::Hub> for Hub {
    fn from(hub: stored::Hub) -> Self {
        let name = |stored::PublishedName { name, value, once }| PublishedName { name, value, once };
        let mut this = Self {
            ranks_of_node: ranks_of_each_node(&hub.nodes),
            never_joined: hub.ended.difference(&hub.joined).next().copied(),
            nodes: hub.nodes,
            survive_deaths: hub.survive_deaths,
            joined: hub.joined,
            mpi: mpi_from_record(hub.mpi),
            ended: hub.ended,
            lost_nodes: hub.lost_nodes,
            in_barrier: hub.in_barrier,
            puts: hub.puts,
            fences: Vec::new(),
            fences_over: hub.fences_over,
            fetches: Default::default(),
            names: hub.names.into_iter().map(name).collect(),
        };
        for stored::Fence { label, ranks, entered, data } in hub.fences {
            let entered = entered.into_iter().collect();
            let awaited = this.absent_ranks(&ranks, &entered).difference(&this.ended).copied().collect();
            this.fences.push(Fence { label, ranks, entered, awaited, data });
        }
        for (rank, node, ticket) in hub.fetches {
            this.fetches.entry(rank).or_default().push((node, ticket));
        }
        this
    }
}
