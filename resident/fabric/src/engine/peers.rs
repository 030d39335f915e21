//! Who the program's addresses stand for, how the provider reaches them, and how much each has been sent.

use super::provider::{ANY, Address, Provider, Route};
use ckpt_abi::fabric::{EndpointId, Name};
use std::collections::{BTreeMap, HashMap};

/// What a send needs of one of the program's addresses.
pub struct Entry {
    /// The provider's address, or [`ANY`] if there is none.
    pub real: Address,
    pub sent: u64,
}

struct Peer {
    name: Name,
    route: Route,
    /// How many messages the engine has sent on its own account.
    sent: u64,
}

#[derive(Default)]
pub struct Peers {
    /// These two are indexed by the program's addresses. Several may stand for one peer.
    entries: Vec<Entry>,
    ids: Vec<EndpointId>,
    /// This also has the peers that the program has not inserted, but that have sent something.
    known: BTreeMap<EndpointId, Peer>,
    by_real_address: HashMap<Address, EndpointId>,
}

impl Peers {
    /// Returns the entry of one of the program's addresses, if the provider has a route to it.
    #[inline(always)]
    pub fn reachable(&mut self, address: Address) -> Option<&mut Entry> {
        self.entries.get_mut(address as usize).filter(|entry| entry.real != ANY)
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
        for id in names.iter().map(Name::id) {
            self.entries.push(self.fresh_entry(id));
            self.ids.push(id);
        }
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
        self.entries = self.ids.iter().map(|&id| self.fresh_entry(id)).collect();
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

    fn fresh_entry(&self, id: EndpointId) -> Entry {
        let real = if let Route::At(real) = self.route(id) { real } else { ANY };
        Entry { real, sent: 0 }
    }
}
