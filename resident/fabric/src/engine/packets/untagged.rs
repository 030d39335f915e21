//! The program's untagged messages, which travel in packets and are matched here.

use super::format::{self, HEADER_BYTES, Kind};
use super::{Body, Outgoing, PACKET_BYTES};
use crate::engine::Engine;
use crate::engine::operations::Role;
use crate::engine::provider::{Address, Buffer, Completion, Context, Event, Posted, Provider, Refusal};
use crate::engine::stash::receipt;
use crate::libfabric::flags::{BUFFER_RELEASED, HAS_DATA, UNTAGGED_RECEIVED};
use ckpt_abi::fabric::EndpointId;
use std::collections::{BTreeMap, VecDeque};

const PART_BYTES: usize = PACKET_BYTES - HEADER_BYTES;
/// Messages that share a buffer begin at multiples of this.
const ALIGNMENT: usize = 16;

struct Receive {
    buffer: Buffer,
    context: Context,
    /// If set, the buffer takes further messages until less than this is left of it.
    least_room: Option<usize>,
}

#[derive(Default)]
pub struct Untagged {
    receives: VecDeque<Receive>,
    /// The messages that no receive has taken, with their completion data.
    unexpected: VecDeque<(Option<u32>, Vec<u8>)>,
    /// What has come of each sender's unfinished message.
    parts: BTreeMap<EndpointId, Vec<u8>>,
}

impl<P: Provider> Engine<P> {
    /// Sends a copy of `bytes`. The program gets a completion only if it gives a `context`.
    ///
    /// Such a send waits in the outbox if need be. Any other is refused, as the program need not poll after it.
    pub fn send_untagged(&mut self, to: Address, data: Option<u32>, bytes: &[u8], context: Option<Context>) -> Posted {
        let id = self.peers.id_of(to).ok_or(Refusal::of(libc::EINVAL))?;
        self.flush_outbox();
        if context.is_none() && self.packets.outbox.contains_key(&id) {
            return Err(Refusal::AGAIN);
        }
        let count = bytes.len().div_ceil(PART_BYTES).max(1);
        for index in 0..count {
            let part = &bytes[index * PART_BYTES..bytes.len().min((index + 1) * PART_BYTES)];
            let is_last = index + 1 == count;
            let kind = if is_last { Kind::Last(data) } else { Kind::Part };
            let role = if is_last && context.is_some() { Role::UntaggedSend } else { Role::SilentSend };
            let body = Body::Packet(format::encode(self.name.id(), kind, part));
            let mut outgoing = Outgoing { role, context: context.unwrap_or(0), body };
            if index > 0 || context.is_some() {
                self.enqueue(id, outgoing);
            } else if self.post(id, &mut outgoing) == Err(Refusal::AGAIN) {
                return Err(Refusal::AGAIN);
            }
        }
        self.flush_outbox();
        Ok(())
    }

    /// With `least_room`, this is libfabric's `FI_MULTI_RECV`.
    pub fn receive_untagged(&mut self, buffer: Buffer, least_room: Option<usize>, context: Context) {
        self.packets.untagged.receives.push_back(Receive { buffer, context, least_room });
        while !self.packets.untagged.receives.is_empty()
            && let Some((data, bytes)) = self.packets.untagged.unexpected.pop_front()
        {
            self.deliver_untagged(data, &bytes);
        }
    }

    /// Takes the next message and its completion data, for a program that posts no receives.
    pub fn take_untagged(&mut self) -> Option<(Option<u32>, Vec<u8>)> {
        self.packets.untagged.unexpected.pop_front()
    }

    pub(in crate::engine) fn cancel_untagged(&mut self, context: Context) {
        let receives = &mut self.packets.untagged.receives;
        if let Some(index) = receives.iter().position(|receive| receive.context == context) {
            receives.remove(index);
            self.report(Event::failed(context, UNTAGGED_RECEIVED, libc::ECANCELED));
        }
    }

    pub(super) fn take_part(&mut self, sender: EndpointId, bytes: &[u8]) {
        self.packets.untagged.parts.entry(sender).or_default().extend(bytes);
    }

    pub(super) fn take_last_part(&mut self, sender: EndpointId, data: Option<u32>, bytes: &[u8]) {
        match self.packets.untagged.parts.remove(&sender) {
            Some(mut whole) => {
                whole.extend(bytes);
                self.deliver_untagged(data, &whole);
            }
            None => self.deliver_untagged(data, bytes),
        }
    }

    fn deliver_untagged(&mut self, data: Option<u32>, bytes: &[u8]) {
        let untagged = &mut self.packets.untagged;
        let Some(receive) = untagged.receives.front_mut() else {
            return untagged.unexpected.push_back((data, bytes.to_vec()));
        };
        let flags = UNTAGGED_RECEIVED | if data.is_some() { HAS_DATA } else { 0 };
        let envelope =
            Completion { flags, length: bytes.len(), data: data.unwrap_or(0).into(), ..Completion::default() };
        let mut event = receipt(envelope, receive.buffer, receive.context);
        receive.buffer.fill(bytes);
        receive.buffer = receive.buffer.part(bytes.len().next_multiple_of(ALIGNMENT), usize::MAX);
        if receive.least_room.is_none_or(|least| receive.buffer.len() < least.max(1)) {
            event.completion.flags |= if receive.least_room.is_some() { BUFFER_RELEASED } else { 0 };
            untagged.receives.pop_front();
        }
        self.report(event);
    }
}
