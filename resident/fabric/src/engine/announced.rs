//! Messages that stay with their sender until a receive has matched them. The receiver then reads them in chunks.
//!
//! This serves those that are longer than the provider takes, and synchronous sends. The provider matches an empty
//! *head*, which has the message's tag and [`HEAD`]. An *announcement*, in a packet before it, tells the rest. Heads with one tag
//! and completion data come from one sender, so they are matched in the order of their announcements.

use super::packets::{Control, Source};
use super::provider::{Address, Buffer, Completion, Context, Event, Posted, Provider, Refusal};
use super::stash::receipt;
use super::{Engine, HEAD, ParkedSend};
use crate::libfabric::flags::SENT;
use ckpt_abi::fabric::{EndpointId, Name};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Announcement {
    pub sender: Name,
    tag: u64,
    data: u32,
    key: u64,
    length: u64,
}

#[derive(Default)]
pub struct Announced {
    unmatched: BTreeMap<(u64, u32), VecDeque<Announcement>>,
    /// The announcements of the heads that the program has claimed, by its context.
    claimed: BTreeMap<Context, Announcement>,
    /// The receives whose heads have come before their announcements, in the order of matching.
    early_heads: Vec<(Completion, Buffer)>,
}

fn key_of(head: &Completion) -> (u64, u32) {
    (head.tag & !HEAD, head.data as u32)
}

impl Announced {
    fn take(&mut self, head: &Completion) -> Option<Announcement> {
        let queue = self.unmatched.get_mut(&key_of(head))?;
        let announcement = queue.pop_front();
        if queue.is_empty() {
            self.unmatched.remove(&key_of(head));
        }
        announcement
    }

    /// Undoes the latest claim.
    pub fn give_back(&mut self, claimant: Context) {
        if let Some(announcement) = self.claimed.remove(&claimant) {
            self.unmatched.entry((announcement.tag, announcement.data)).or_default().push_front(announcement);
        }
    }

    /// Passes a claim on to the receive that takes the message.
    pub fn hand_over(&mut self, claimant: Context, context: Context) {
        if let Some(announcement) = self.claimed.remove(&claimant) {
            self.claimed.insert(context, announcement);
        }
    }
}

impl<P: Provider> Engine<P> {
    /// Sends a message whose completion comes only once it has been received.
    pub fn send_announced(
        &mut self,
        to: Address,
        tag: u64,
        data: Option<u64>,
        buffer: Buffer,
        context: Context,
    ) -> Posted {
        let Some((id, _)) = self.destination(to)? else {
            self.report(Event::done(context, SENT));
            return Ok(());
        };
        let data = data.unwrap_or(0);
        let key = self.next_number();
        let announcement = Announcement { sender: self.name, tag, data: data as u32, key, length: buffer.len() as u64 };
        self.post_control(id, &Control::Announce(announcement))?;
        // The announcement cannot be taken back. It has shown that there is a connection, so this does not take long.
        loop {
            match self.inject(to, tag | HEAD, Some(data), Buffer::default()) {
                Err(Refusal::AGAIN) => self.progress(),
                outcome => {
                    outcome?;
                    self.parked.insert(key, ParkedSend { to: id, buffer, context });
                    return Ok(());
                }
            };
        }
    }

    /// Returns the envelope of the message that a peek has `found`, which may be a head.
    pub(super) fn reveal(&mut self, found: Completion, claimant: Option<Context>) -> Completion {
        if found.tag & HEAD == 0 {
            return found;
        }
        let announcement = loop {
            match self.announced.unmatched.get(&key_of(&found)).and_then(VecDeque::front) {
                Some(&announcement) => break announcement,
                None => self.progress(),
            };
        };
        if let Some(claimant) = claimant {
            self.announced.take(&found);
            self.announced.claimed.insert(claimant, announcement);
        }
        Completion { tag: announcement.tag, length: announcement.length as usize, ..found }
    }

    /// The sender and the tag of the message that was claimed for `claimant`, if it was announced.
    pub fn announced_claim(&self, claimant: Context) -> Option<(EndpointId, u64)> {
        self.announced.claimed.get(&claimant).map(|announcement| (announcement.sender.id(), announcement.tag))
    }

    /// Gives the program the completion of a tagged receive into `buffer`, unless that has taken only a head.
    pub(super) fn report_receive(&mut self, event: Event, buffer: Buffer) {
        let head = event.completion;
        let claimed = self.announced.claimed.remove(&head.context);
        if event.error != 0 || head.tag & HEAD == 0 {
            return self.report(event);
        }
        match claimed.or_else(|| self.announced.take(&head)) {
            Some(announcement) => self.read_announced(announcement, head, buffer),
            None => self.announced.early_heads.push((head, buffer)),
        }
    }

    pub(super) fn take_announcement(&mut self, announcement: Announcement) {
        self.peers.learn(&[announcement.sender], &mut self.provider);
        let key = (announcement.tag, announcement.data);
        match self.announced.early_heads.iter().position(|(head, _)| key_of(head) == key) {
            Some(index) => {
                let (head, buffer) = self.announced.early_heads.remove(index);
                self.read_announced(announcement, head, buffer);
            }
            None => self.announced.unmatched.entry(key).or_default().push_back(announcement),
        }
    }

    fn read_announced(
        &mut self,
        Announcement { sender, tag, key, length, .. }: Announcement,
        head: Completion,
        buffer: Buffer,
    ) {
        let receipt = receipt(Completion { tag, length: length as usize, ..head }, buffer, head.context);
        self.read_from(sender.id(), Source::Parked(key), buffer, receipt);
    }
}
