//! Who the program's addresses stand for, how the provider reaches them, and how much each has been sent.

use super::provider::{ANY, Address, Provider, Route};
use ckpt_abi::fabric::{EndpointId, Name};
use std::collections::{BTreeMap, HashMap};

/// Stands in for the provider's address where there is none.
const NO_ROUTE: Address = ANY - 1;

/// What a send needs of one of the program's addresses.
#[derive(Clone, Copy)]
pub struct Entry {
    pub real: Address,
    pub sent: u64,
}

struct Peer {
    name: Name,
    route: Route,
    /// How many messages the engine has sent on its own account.
    sent: u64,
}

pub struct Peers {
    /// These two are indexed by the program's addresses. Several may stand for one peer.
    entries: Vec<Entry>,
    ids: Vec<EndpointId>,
    /// The provider's address for [`ANY`], and then for each of the program's.
    sources: Vec<Address>,
    /// This also has the peers that the program has not inserted, but that have sent something.
    known: BTreeMap<EndpointId, Peer>,
    by_real_address: HashMap<Address, EndpointId>,
}

impl Peers {
    pub fn new() -> Self {
        Self {
            entries: Vec::new(),
            ids: Vec::new(),
            sources: vec![ANY],
            known: BTreeMap::new(),
            by_real_address: HashMap::new(),
        }
    }

    /// Returns the entry of an address to which a message has been sent in this epoch.
    #[inline(always)]
    pub fn in_use(&mut self, address: Address) -> Option<&mut Entry> {
        self.entries.get_mut(address as usize).filter(|entry| entry.sent > 0)
    }

    /// Returns the provider's address for the source of a receive, if it has a route to that.
    #[inline(always)]
    pub fn real_source(&self, from: Address) -> Option<Address> {
        Some(self.source_or_none(from)).filter(|&real| real != NO_ROUTE)
    }

    #[inline(always)]
    fn source_or_none(&self, from: Address) -> Address {
        self.sources.get(from.wrapping_add(1) as usize).copied().unwrap_or(NO_ROUTE)
    }

    pub fn count_send(&mut self, to: Address) {
        self.entries[to as usize].sent += 1;
    }

    pub fn id_of(&self, address: Address) -> Option<EndpointId> {
        self.ids.get(address as usize).copied()
    }

    pub fn id_of_real(&self, real: Address) -> Option<EndpointId> {
        self.by_real_address.get(&real).copied()
    }

    pub fn route(&self, id: EndpointId) -> Route {
        self.known.get(&id).map_or(Route::Gone, |peer| peer.route)
    }

    pub fn ids(&self) -> impl Iterator<Item = EndpointId> {
        self.known.keys().copied()
    }

    pub fn has_foreign_peer(&self) -> bool {
        self.known.values().any(|peer| peer.route == Route::Foreign)
    }

    /// Gives `names` the program's next addresses.
    pub fn append(&mut self, names: &[Name], provider: &mut impl Provider) {
        self.learn(names, provider);
        names.iter().for_each(|name| self.push_address(name.id()));
    }

    /// Makes sure that the provider has been asked for a route to each of `names`.
    pub fn learn(&mut self, names: &[Name], provider: &mut impl Provider) {
        let is_new = |name: &&Name| !self.known.contains_key(&name.id());
        let new: BTreeMap<_, _> = names.iter().filter(is_new).map(|name| (name.id(), *name)).collect();
        let new = Vec::from_iter(new.into_values());
        for (&name, route) in new.iter().zip(provider.insert(&new)) {
            if let Route::At(real) = route {
                self.by_real_address.insert(real, name.id());
            }
            self.known.insert(name.id(), Peer { name, route, sent: 0 });
        }
    }

    /// Asks a new provider for all routes, and counts from zero.
    pub fn relearn(&mut self, provider: &mut impl Provider) {
        let names = Vec::from_iter(std::mem::take(&mut self.known).into_values().map(|peer| peer.name));
        self.by_real_address.clear();
        self.learn(&names, provider);
        self.entries.clear();
        self.sources.truncate(1);
        std::mem::take(&mut self.ids).into_iter().for_each(|id| self.push_address(id));
    }

    pub fn count_own_send(&mut self, id: EndpointId) {
        self.known.entry(id).and_modify(|peer| peer.sent += 1);
    }

    /// How many messages each peer has been sent. Those with none are left out.
    pub fn counts(&self) -> BTreeMap<EndpointId, u64> {
        let own = self.known.iter().map(|(&id, peer)| (id, peer.sent));
        let programs = self.ids.iter().zip(&self.entries).map(|(&id, entry)| (id, entry.sent));
        let mut counts = BTreeMap::new();
        for (id, sent) in own.chain(programs).filter(|&(_, sent)| sent > 0) {
            *counts.entry(id).or_default() += sent;
        }
        counts
    }

    fn push_address(&mut self, id: EndpointId) {
        let real = if let Route::At(real) = self.route(id) { real } else { NO_ROUTE };
        self.entries.push(Entry { real, sent: 0 });
        self.sources.push(real);
        self.ids.push(id);
    }
}
