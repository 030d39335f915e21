//! Collectives among several worlds, such as a spawned one and its parent.
//!
//! Each world has a hub of its own, and they share only the name service. So each world first gathers its own members.
//! It then publishes what it has gathered, with its layout, and waits for the same from every other world.

use super::{
    Server, Waiter,
    ffi::{
        self, Completion,
        bindings::{PMIX_ERR_NOT_FOUND, PMIX_RANK_WILDCARD},
        upcalls::{Collective, Request},
    },
    start,
};
use crate::action::Action;
use ckpt_abi::{
    frame,
    message::{Program, Rank, World},
};
use serde_bytes::ByteBuf;
use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

/// How long another world's rank gets to publish its data, which it does as it enters its first collective with ours.
const MODEX_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct OtherWorlds {
    /// The namespaces that libpmix has been told of.
    registered: BTreeSet<String>,
    /// How many collectives there have been, for each hash of a label and its members.
    counts: BTreeMap<u64, u64>,
    /// This node's ranks whose data has yet to be published. It is `None` before the first collective.
    unpublished: Option<BTreeSet<Rank>>,
}

/// A collective among worlds that is under way.
pub struct Exchange {
    completion: Completion,
    /// This is the same in all of its worlds, and new for each collective.
    id: u64,
    /// The namespaces that have not been heard from.
    awaited: BTreeSet<String>,
    data: Vec<u8>,
}

/// What each world publishes for a collective.
type Share = (World, ByteBuf);

impl Server {
    pub(super) fn begin_exchange(&mut self, mut collective: Collective, completion: Completion) -> Action {
        if self.others.unpublished.is_none() {
            let is_coming = |rank: &Rank| self.library.request_modex(&self.process(*rank));
            self.others.unpublished = Some(self.local_ranks.iter().copied().filter(is_coming).collect());
        }
        collective.members.sort_unstable();
        let kind = hash((&collective.label, &collective.members));
        let count = self.others.counts.entry(kind).or_default();
        *count += 1;
        let id = hash((kind, *count));

        let (own, others): (Vec<_>, Vec<_>) =
            collective.members.into_iter().partition(|(namespace, _)| *namespace == self.namespace);
        let awaited = others.into_iter().map(|(namespace, _)| namespace).collect();
        let members = own.into_iter().map(|(_, rank)| rank).collect();
        let request = Request::Collective { label: id.to_le_bytes().into(), members, data: collective.data };
        self.ask_hub(request, Waiter::OwnShare(Exchange { completion, id, awaited, data: Vec::new() }))
    }

    /// Every node that takes part publishes the same share, and the first one's stays.
    pub(super) fn on_own_share(&mut self, mut exchange: Exchange, data: Vec<u8>) -> Vec<Action> {
        exchange.data.clone_from(&data);
        let share: Share = (self.layout.clone(), data.into());
        let value = frame::to_bytes(&share).unwrap_or_default();
        let publish = Request::Publish { name: share_name(exchange.id, &self.namespace), value, once: false };
        let mut actions = vec![self.ask_hub(publish, Waiter::Nobody)];
        actions.extend(self.await_next_share(exchange));
        actions
    }

    pub(super) fn on_other_share(&mut self, mut exchange: Exchange, value: &[u8]) -> Option<Action> {
        let Ok((world, data)) = frame::from_bytes::<Share>(value) else {
            return Some(Action::Fatal("another world's share of a collective cannot be read".into()));
        };
        exchange.data.extend_from_slice(&data);
        self.register_world(&world).or_else(|| self.await_next_share(exchange))
    }

    fn await_next_share(&mut self, mut exchange: Exchange) -> Option<Action> {
        let Some(namespace) = exchange.awaited.pop_first() else {
            let serial = exchange.id >> 16;
            exchange.completion.complete(&self.namespace, ffi::SUCCESS, exchange.data, serial);
            return None;
        };
        // The other world may compute for days before it gets there.
        let lookup = Request::Lookup { name: share_name(exchange.id, &namespace), timeout: Duration::MAX };
        Some(self.ask_hub(lookup, Waiter::OtherShare(exchange)))
    }

    /// Tells libpmix of another world, once. It returns an action only if that fails.
    pub(super) fn register_world(&mut self, world: &World) -> Option<Action> {
        if !self.others.registered.insert(start::namespace(world)) {
            return None;
        }
        let failure = start::register_other_world(&self.library, world).err()?;
        Some(Action::Fatal(format!("cannot tell the ranks of another world: {failure}")))
    }

    /// Publishes a rank's data, if other worlds may want it.
    pub(super) fn publish_modex(&mut self, rank: Rank, data: &[u8]) -> Option<Action> {
        self.others.unpublished.as_mut()?.take(&rank)?;
        let publish = Request::Publish { name: modex_name(&self.namespace, rank), value: data.into(), once: false };
        Some(self.ask_hub(publish, Waiter::Nobody))
    }

    pub(super) fn look_up_modex(&mut self, namespace: &str, rank: Rank, completion: Completion) -> Option<Action> {
        // All that is known of a whole world has been registered.
        if rank == PMIX_RANK_WILDCARD {
            completion.complete(namespace, PMIX_ERR_NOT_FOUND, Vec::new(), 0);
            return None;
        }
        let lookup = Request::Lookup { name: modex_name(namespace, rank), timeout: MODEX_TIMEOUT };
        Some(self.ask_hub(lookup, Waiter::Libpmix(completion)))
    }
}

/// Returns as much of `world` as other worlds need to know.
pub fn layout(world: &World) -> World {
    let programs = world.programs.iter().map(|program| Program { ranks: program.ranks, ..Program::default() });
    World { programs: programs.collect(), ..world.clone() }
}

/// All of a job's roots are the same program, so they agree on this.
fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A program's own names have no NUL in them.
fn share_name(id: u64, namespace: &str) -> Vec<u8> {
    format!("\0share {id:x} {namespace}").into_bytes()
}

fn modex_name(namespace: &str, rank: Rank) -> Vec<u8> {
    format!("\0modex {namespace} {rank}").into_bytes()
}
