//! The arithmetic of a drain: whether all that was sent has arrived, and which messages may stay with their senders.

use ckpt_abi::fabric::{EndpointId, Incoming, Offer};
use std::collections::{BTreeMap, HashMap};

/// Only a message longer than this is offered. Providers buffer shorter ones at the receiver anyway.
pub const LARGE_BYTES: usize = 64 << 10;

#[derive(Debug, Default)]
struct Sender {
    sent: u64,
    received: u64,
    /// Whether `sent` is known. It is not for a sender that has died.
    is_counted: bool,
    is_closed: bool,
}

/// Counts the messages that an endpoint has received in this epoch, against those that were sent to it.
#[derive(Debug, Default)]
pub struct Tally {
    /// The messages whose senders were not looked up. Only their sum matters, unless a sender dies.
    pub unattributed: u64,
    senders: BTreeMap<EndpointId, Sender>,
}

impl Tally {
    pub fn count(&mut self, source: Option<EndpointId>) {
        match source {
            Some(id) => self.senders.entry(id).or_default().received += 1,
            None => self.unattributed += 1,
        }
    }

    /// Takes in a round's counts. A sender that is not among them, and has not been closed, has died.
    pub fn expect(&mut self, incoming: &[Incoming]) {
        for sender in self.senders.values_mut() {
            sender.is_counted = sender.is_closed;
        }
        for Incoming { from, is_closed, sent } in incoming {
            let sender = self.senders.entry(from.id()).or_default();
            *sender = Sender { sent: sent.count, received: sender.received, is_counted: true, is_closed: *is_closed };
        }
    }

    /// Whether the drain waits for the messages of `source`.
    pub fn awaits(&self, source: Option<EndpointId>) -> bool {
        source.is_none_or(|id| self.senders.get(&id).is_some_and(|sender| sender.is_counted))
    }

    /// The senders that may have sent more than has been received.
    pub fn debtors(&self) -> impl Iterator<Item = EndpointId> {
        self.senders.iter().filter(|(_, sender)| sender.is_counted && sender.sent > sender.received).map(|(&id, _)| id)
    }

    /// How many messages have been sent and not received.
    pub fn missing(&self) -> i64 {
        let counted = self.senders.values().filter(|sender| sender.is_counted);
        counted.map(|sender| sender.sent as i64 - sender.received as i64).sum::<i64>() - self.unattributed as i64
    }
}

/// The large messages whose contents their senders still have, by sender and tag.
#[derive(Debug, Default)]
pub struct Offers(HashMap<(EndpointId, u64), Vec<Offer>>);

impl Offers {
    pub fn new(incoming: &[Incoming]) -> Self {
        let mut by_tag: HashMap<_, Vec<_>> = HashMap::new();
        for Incoming { from, sent, .. } in incoming {
            for &offer in &sent.offers {
                by_tag.entry((from.id(), offer.tag)).or_default().push(offer);
            }
        }
        Self(by_tag)
    }

    pub fn may_include(&self, source: EndpointId, tag: u64, length: usize) -> bool {
        length > LARGE_BYTES && self.0.contains_key(&(source, tag))
    }

    /// `lengths` are those of all unmatched large messages with this source and tag, oldest first. Returns the keys
    /// of the last few of them, which are on offer.
    ///
    /// Messages with one source and tag are matched in order, so the unmatched ones are the last that were sent.
    /// The offers are the last that were sent too. So the two lists agree from their ends.
    pub fn keys_of_last(&self, source: EndpointId, tag: u64, lengths: &[usize]) -> Vec<u64> {
        let offers = self.0.get(&(source, tag)).map_or(&[][..], Vec::as_slice);
        let count = offers.len().min(lengths.len());
        let offers = &offers[offers.len() - count..];
        let agree =
            offers.iter().zip(&lengths[lengths.len() - count..]).all(|(offer, &length)| offer.length == length as u64);
        offers.iter().filter(|_| agree).map(|offer| offer.key).collect()
    }

    /// Each offer's sender and key.
    pub fn all(&self) -> impl Iterator<Item = (EndpointId, u64)> {
        self.0.iter().flat_map(|(&(source, _), offers)| offers.iter().map(move |offer| (source, offer.key)))
    }
}
