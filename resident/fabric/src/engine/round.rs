//! An endpoint's part in a round. The provider stays open throughout, so a round may be given up at any point.
//!
//! Once every endpoint is paused and drained, each message is in its receiver's buffer or stash, or on offer. The
//! engine then needs nothing more of the provider, and a restart can give it another.

use super::Engine;
use super::drain::{LARGE_BYTES, Offers};
use super::operations::Op;
use super::provider::{ANY, Address, Event, Pattern, Provider, Route};
use super::reopen::Trial;
use super::stash::Contents;
use ckpt_abi::fabric::{EndpointId, Incoming, Name, Offer, Sent};
use std::collections::{BTreeMap, BTreeSet};

/// Some providers search past every claimed message at each peek, so claims are pulled a few at a time.
const CLAIMS_PER_STEP: usize = 32;

#[derive(Default)]
pub struct Pause {
    /// The completions of large sends.
    pub withheld: Vec<(Op, Event)>,
    pub offers: Offers,
    /// The peers whose unexpected messages are taken.
    sources: BTreeSet<EndpointId>,
    /// Where in the stash the messages are that the provider still keeps.
    claims: Vec<usize>,
    /// The sender and key of each offer that had been received when the provider was closed.
    pub unneeded: Vec<(EndpointId, u64)>,
    pub trial: Trial,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DrainStep {
    Moved,
    /// Nothing has come, and this many messages are missing.
    Idle(i64),
    Done,
}

impl<P: Provider> Engine<P> {
    /// What the endpoint has sent in this epoch, and what of that it can offer.
    pub fn sent(&self) -> Vec<Sent> {
        let offer = |(&(_, tag, key), &op): (&(_, u64, u64), &Op)| Offer {
            tag,
            key,
            length: self.pool[op].buffer.len() as u64,
        };
        let offers = |to| self.offerable.range((to, 0, 0)..=(to, u64::MAX, u64::MAX)).map(offer).collect();
        self.peers.counts().into_iter().map(|(to, count)| Sent { to, count, offers: offers(to) }).collect()
    }

    /// From now until [`Self::resume`] the engine sends nothing, and the program must not call it.
    pub fn pause(&mut self) {
        self.pause = Some(Pause::default());
    }

    pub fn resume(&mut self) {
        for (op, event) in self.pause.take().into_iter().flat_map(|pause| pause.withheld) {
            self.finish_large_send(op, event);
        }
        self.has_work = true;
    }

    /// `incoming` is what all paused endpoints have sent to this one.
    pub fn begin_drain(&mut self, incoming: &[Incoming]) {
        let names: Vec<Name> = incoming.iter().map(|incoming| incoming.from).collect();
        self.peers.learn(&names, &mut self.provider);
        self.tally.expect(incoming);
        // What a dead rank has sent is in no count, and is taken as far as it has come.
        let maybe_dead = self.peers.ids().filter(|&id| self.survives_deaths && !self.tally.awaits(Some(id)));
        let sources = self.tally.debtors().chain(maybe_dead).collect();
        let mut claims = Vec::new();
        for (index, message) in self.stash.iter_mut().enumerate() {
            if let Contents::Claimed { key, .. } = &mut message.contents {
                *key = None;
                claims.push(index);
            }
        }
        let pause = self.pause.get_or_insert_default();
        pause.offers = Offers::new(incoming);
        pause.sources = sources;
        pause.claims = claims;
    }

    /// Call this until it is done. After that, peers may still need [`Self::progress`] for their own drains.
    pub fn drain(&mut self) -> DrainStep {
        let Some(pause) = &mut self.pause else { return DrainStep::Idle(0) };
        let sources = std::mem::take(&mut pause.sources);
        let mut claims = std::mem::take(&mut pause.claims);
        let offers = std::mem::take(&mut pause.offers);

        let mut has_moved = self.progress();
        let stashed = self.stash.len();
        let is_swept = self.claim_unexpected(&sources);
        has_moved |= self.stash.len() > stashed;
        claims.extend(stashed..self.stash.len());

        let must_pull = |engine: &Self, index: usize| !engine.may_stay(index, &offers);
        let mut is_settled = self.pull_where(&mut claims, must_pull);
        let awaited_claims = claims.iter().filter(|&&index| self.tally.awaits(self.stash[index].source)).count();
        let missing = self.tally.missing() - awaited_claims as i64;
        if missing == 0 && is_settled {
            self.assign_keys(&claims, &offers);
            let before = claims.len();
            is_settled = self.pull_where(&mut claims, Self::is_awaited_without_key) && claims.len() == before;
        }

        let pause = self.pause.get_or_insert_default();
        pause.sources = sources;
        pause.claims = claims;
        pause.offers = offers;
        match () {
            () if has_moved => DrainStep::Moved,
            () if missing == 0 && is_settled && is_swept => DrainStep::Done,
            () => DrainStep::Idle(missing),
        }
    }

    /// Pulls each sender's oldest claimed message. This is for a drain that has stalled, as some providers read
    /// nothing of a connection past a message that has not been received.
    pub fn unblock(&mut self) {
        let claims = self.pause.as_mut().map(|pause| std::mem::take(&mut pause.claims));
        let mut claims = claims.unwrap_or_default();
        let oldest: BTreeMap<_, _> = claims.iter().rev().map(|&index| (self.stash[index].source, index)).collect();
        let is_oldest = |engine: &Self, index: usize| {
            let source = engine.stash[index].source;
            oldest[&source] == index && engine.tally.awaits(source)
        };
        self.pull_where(&mut claims, is_oldest);
        self.pause.get_or_insert_default().claims = claims;
    }

    /// Moves unexpected messages into the stash. A directed peek tells their source. Returns false if one was refused.
    fn claim_unexpected(&mut self, sources: &BTreeSet<EndpointId>) -> bool {
        let any_from = |from: Address, engine: &Self| Pattern { from, tag: 0, ignore: engine.provider.tag_mask() };
        match self.look(any_from(ANY, self)) {
            Ok(Some(_)) => {}
            outcome => return outcome.is_ok(),
        }
        for &source in sources {
            let Route::At(from) = self.peers.route(source) else { continue };
            for _ in 0..CLAIMS_PER_STEP {
                match self.claim(any_from(from, self), Some(source), None) {
                    Ok(Some(_)) => {}
                    Ok(None) => break,
                    Err(_) => return false,
                }
            }
        }
        true
    }

    /// Whether the claimed message at `index` need not be pulled, as far as can be told before all have come.
    fn may_stay(&self, index: usize, offers: &Offers) -> bool {
        let message = &self.stash[index];
        let length = message.envelope.length;
        match message.source {
            Some(source) if !self.tally.awaits(Some(source)) => length > LARGE_BYTES,
            // The program may receive later messages before one that it has claimed, so that is not among the last.
            Some(source) => message.claimed_by.is_none() && offers.may_include(source, message.envelope.tag, length),
            None => false,
        }
    }

    fn is_awaited_without_key(&self, index: usize) -> bool {
        let message = &self.stash[index];
        matches!(message.contents, Contents::Claimed { key: None, .. }) && self.tally.awaits(message.source)
    }

    /// Pulls the chosen `claims` in order, and removes them from the list. Returns false if one was refused.
    fn pull_where(&mut self, claims: &mut Vec<usize>, is_chosen: impl Fn(&Self, usize) -> bool) -> bool {
        let mut is_refused = false;
        claims.retain(|&index| {
            if is_refused || !is_chosen(self, index) {
                return true;
            }
            is_refused = self.pull(index).is_err();
            is_refused
        });
        !is_refused
    }

    /// Finds out which offers the `claims` are, now that they are all the unmatched large messages.
    fn assign_keys(&mut self, claims: &[usize], offers: &Offers) {
        let mut groups: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        for &index in claims {
            let message = &self.stash[index];
            groups.entry((message.source, message.envelope.tag)).or_default().push(index);
        }
        for ((source, tag), indices) in groups {
            let lengths = Vec::from_iter(indices.iter().map(|&index| self.stash[index].envelope.length));
            let keys = source.map(|source| offers.keys_of_last(source, tag, &lengths)).unwrap_or_default();
            for (&index, &found) in indices.iter().rev().zip(keys.iter().rev()) {
                if let Contents::Claimed { key, .. } = &mut self.stash[index].contents {
                    *key = Some(found);
                }
            }
        }
    }
}
