//! Packets, which are the provider's untagged messages.
//!
//! Those cannot be peeked at, so they always land in an inbox of ours. They carry the program's untagged messages
//! and the engines' own.

mod format;
mod reads;
mod untagged;
mod updates;

pub use format::{Control, Source};
pub use updates::{Atomic, Target, word_of};

use super::Engine;
use super::operations::{Op, Role};
use super::provider::{Address, Buffer, Context, Event, Posted, Provider, Refusal, Route};
use crate::libfabric::flags::{SENT, UNTAGGED_SENT};
use ckpt_abi::{fabric::EndpointId, frame};
use format::{Kind, Packet, Sequence};
use reads::Reads;
use std::collections::{BTreeMap, VecDeque};
use untagged::Untagged;
use updates::Updates;

/// MPICH's longest untagged message fits in one.
const PACKET_BYTES: usize = 20 << 10;
const INBOX_PACKETS: usize = 16;

/// A message that waits for the provider to take it. `role` and `context` are those of its operation.
struct Outgoing {
    role: Role,
    context: Context,
    body: Body,
}

enum Body {
    Packet(Vec<u8>),
    Tagged(u64, Buffer),
}

#[derive(Default)]
pub struct Packets {
    /// How many receives are posted.
    inbox: usize,
    /// The number of the next packet to each peer, and of the next from each.
    next_out: BTreeMap<EndpointId, Sequence>,
    next_in: BTreeMap<EndpointId, Sequence>,
    /// The packets whose receives have completed before those of earlier ones.
    early: BTreeMap<(EndpointId, Sequence), Vec<u8>>,
    outbox: BTreeMap<EndpointId, VecDeque<Outgoing>>,
    untagged: Untagged,
    reads: Reads,
    updates: Updates,
}

impl Packets {
    /// Forgets what belongs to a provider that has been closed.
    pub fn start_over(&mut self) {
        self.inbox = 0;
        self.next_out.clear();
        self.next_in.clear();
        self.early.clear();
    }

    pub fn has_work(&self) -> bool {
        self.inbox < INBOX_PACKETS || !self.outbox.is_empty() || self.reads.has_work()
    }
}

impl<P: Provider> Engine<P> {
    /// Sends an empty tagged message, which may overtake others.
    pub fn signal(&mut self, to: EndpointId, tag: u64) {
        self.enqueue(to, Outgoing { role: Role::SilentSend, context: 0, body: Body::Tagged(tag, Buffer::default()) });
        self.flush_outbox();
    }

    pub(super) fn send_control(&mut self, to: EndpointId, control: &Control) {
        self.enqueue(to, self.control_packet(Role::SilentSend, control));
    }

    /// Sends `control` now or not at all.
    pub(super) fn post_control(&mut self, to: EndpointId, control: &Control) -> Posted {
        self.post(to, &mut self.control_packet(Role::SilentSend, control))
    }

    /// Sends `control` although the endpoint is paused, as a part of the trial of a new provider.
    pub(super) fn post_trial(&mut self, to: EndpointId, control: &Control) -> Posted {
        self.post(to, &mut self.control_packet(Role::TrialSend, control))
    }

    pub(super) fn fill_inbox(&mut self) {
        while self.packets.inbox < INBOX_PACKETS && self.post_to_inbox(vec![0; PACKET_BYTES]).is_ok() {}
    }

    /// Nothing is posted while the endpoint is paused, as its counts have been given out.
    pub(super) fn flush_outbox(&mut self) {
        if self.pause.is_some() || !self.packets.has_work() {
            return;
        }
        self.ask_for_chunks();
        let mut outbox = std::mem::take(&mut self.packets.outbox);
        outbox.retain(|&to, queue| {
            while queue.front_mut().is_some_and(|outgoing| self.post(to, outgoing) != Err(Refusal::AGAIN)) {
                queue.pop_front();
            }
            !queue.is_empty()
        });
        self.packets.outbox = outbox;
    }

    pub(super) fn finish_packet(&mut self, op: Op, event: Event) {
        let bytes = self.pool.free(op).bytes;
        self.packets.inbox -= 1;
        let arrived = if event.error == 0 { &bytes[..event.completion.length] } else { &[] };
        if let Some(packet) = format::decode(arrived) {
            self.tally.count(Some(packet.sender));
            if packet.sequence == *self.packets.next_in.entry(packet.sender).or_default() {
                self.take_in_order(packet);
            } else {
                self.packets.early.insert((packet.sender, packet.sequence), arrived.to_vec());
            }
        }
        self.has_work |= self.post_to_inbox(bytes).is_err();
    }

    /// Takes a sender's next packet, and the early ones that follow it.
    fn take_in_order(&mut self, packet: Packet) {
        let sender = packet.sender;
        let mut next = packet.sequence.wrapping_add(1);
        self.take_packet(packet);
        while let Some(bytes) = self.packets.early.remove(&(sender, next)) {
            format::decode(&bytes).into_iter().for_each(|packet| self.take_packet(packet));
            next = next.wrapping_add(1);
        }
        self.packets.next_in.insert(sender, next);
    }

    fn post_to_inbox(&mut self, bytes: Vec<u8>) -> Posted {
        let op = self.pool.take(Role::PacketReceive, 0);
        let buffer = self.pool.attach_bytes(op, bytes);
        self.provider.receive_untagged(buffer, op).inspect_err(|_| drop(self.pool.free(op)))?;
        self.packets.inbox += 1;
        Ok(())
    }

    fn take_packet(&mut self, Packet { sender, kind, body, .. }: Packet) {
        match kind {
            Kind::Part => self.take_part(sender, body),
            Kind::Last(data) => self.take_last_part(sender, data, body),
            Kind::Control => self.take_control(body),
        }
    }

    fn take_control(&mut self, bytes: &[u8]) {
        match frame::from_bytes(bytes) {
            Ok(Control::Ask(ask)) => self.take_ask(ask),
            Ok(Control::Announce(announcement)) => self.take_announcement(announcement),
            Ok(Control::Update(update)) => self.take_update(update),
            Ok(Control::Confirm(confirmation)) => self.take_confirmation(confirmation),
            Ok(Control::Release(key)) => self.take_release(key),
            Ok(Control::Ping) => self.note_ping(),
            Err(_) => self.report(Event::failed(0, 0, libc::EPROTO)),
        }
    }

    fn control_packet(&self, role: Role, control: &Control) -> Outgoing {
        let bytes = frame::to_bytes(control).expect("a control message can be encoded");
        Outgoing { role, context: 0, body: Body::Packet(format::encode(self.name.id(), Kind::Control, &bytes)) }
    }

    fn enqueue(&mut self, to: EndpointId, outgoing: Outgoing) {
        self.packets.outbox.entry(to).or_default().push_back(outgoing);
        self.has_work = true;
    }

    /// Hands a message to the provider. It is over, well or badly, unless the caller is told to try again.
    fn post(&mut self, to: EndpointId, outgoing: &mut Outgoing) -> Posted {
        let outcome = match self.peers.route(to) {
            Route::At(real) => self.post_at(to, real, outgoing),
            Route::Foreign => Err(Refusal::AGAIN),
            Route::Gone => {
                self.drop_outgoing(outgoing, 0);
                return Ok(());
            }
        };
        match outcome {
            Ok(()) => self.peers.count_own_send(to),
            Err(Refusal::AGAIN) => self.refused_for = Some(to),
            Err(Refusal(status)) => self.drop_outgoing(outgoing, -status.get() as i32),
        }
        outcome
    }

    fn post_at(&mut self, to: EndpointId, real: Address, outgoing: &mut Outgoing) -> Posted {
        let op = self.pool.take(outgoing.role, outgoing.context);
        match &mut outgoing.body {
            Body::Packet(bytes) => {
                let sequence = self.packets.next_out.entry(to).or_default();
                format::stamp(bytes, *sequence);
                let buffer = self.pool.attach_bytes(op, std::mem::take(bytes));
                self.provider.send_untagged(real, buffer, op).inspect_err(|_| *bytes = self.pool.free(op).bytes)?;
                *sequence = sequence.wrapping_add(1);
                Ok(())
            }
            Body::Tagged(tag, buffer) => {
                self.provider.send(real, *tag, None, *buffer, op).inspect_err(|_| self.pool.free_plain(op))
            }
        }
    }

    fn drop_outgoing(&mut self, outgoing: &Outgoing, error: i32) {
        let error = if self.survives_deaths { 0 } else { error };
        match outgoing.role {
            Role::Send => self.report(Event::failed(outgoing.context, SENT, error)),
            Role::UntaggedSend => self.report(Event::failed(outgoing.context, UNTAGGED_SENT, error)),
            Role::TrialSend => self.finish_trial_send(Event::failed(0, 0, error)),
            _ if error != 0 => self.report(Event::failed(0, UNTAGGED_SENT, error)),
            _ => {}
        }
    }
}
