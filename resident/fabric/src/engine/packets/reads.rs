//! How one engine reads another's memory: a parked send, or a registered region. It asks for one chunk at a time.

use super::format::{Ask, Control, Source};
use super::{Body, Outgoing, Target};
use crate::engine::operations::{Op, Role};
use crate::engine::provider::{
    ANY, Address, Buffer, CHUNK_BYTES, Context, Event, Pattern, Posted, Provider, Refusal, Route,
};
use crate::engine::{Engine, REPLY, regions};
use crate::libfabric::flags::{READ, SENT};
use ckpt_abi::fabric::EndpointId;
use std::collections::{BTreeMap, VecDeque};

struct Read {
    peer: EndpointId,
    source: Source,
    offset: u64,
    /// The part of the buffer that has not been filled.
    rest: Buffer,
    ending: Ending,
}

/// What follows a read.
pub enum Ending {
    /// The program gets this.
    Report(Event),
    /// The read has served the peer's write with this number.
    Confirm(u64),
}

#[derive(Default)]
pub struct Reads {
    /// These have yet to ask for their next chunk.
    waiting: VecDeque<Read>,
    /// These have, by the number of the receive.
    asked: BTreeMap<u64, Read>,
}

impl Reads {
    pub fn has_work(&self) -> bool {
        !self.waiting.is_empty()
    }
}

impl<P: Provider> Engine<P> {
    /// Reads a region that the peer at `from` has registered.
    pub fn read(&mut self, from: Address, Target { key, offset }: Target, buffer: Buffer, context: Context) -> Posted {
        let peer = self.peers.id_of(from).ok_or(Refusal::of(libc::EINVAL))?;
        let mut receipt = Event::done(context, READ);
        receipt.completion.length = buffer.len();
        self.read_from(peer, Source::Region { key, offset }, buffer, receipt);
        self.flush_outbox();
        Ok(())
    }

    /// Reads as many bytes as `receipt` says, which the program gets once they are here.
    pub(in crate::engine) fn read_from(&mut self, peer: EndpointId, source: Source, buffer: Buffer, receipt: Event) {
        self.start_read(peer, source, buffer.part(0, receipt.completion.length), Ending::Report(receipt));
    }

    pub(super) fn start_read(&mut self, peer: EndpointId, source: Source, buffer: Buffer, ending: Ending) {
        self.packets.reads.waiting.push_back(Read { peer, source, offset: 0, rest: buffer, ending });
        self.has_work = true;
    }

    pub(in crate::engine) fn post_reply_receive(&mut self, op: Op) -> Posted {
        let pattern = Pattern { from: ANY, tag: REPLY | self.pool[op].number, ignore: 0 };
        self.provider.receive(pattern, self.pool[op].buffer, op)
    }

    pub(in crate::engine) fn finish_reply(&mut self, op: Op, event: Event) {
        let chunk = self.pool.free(op);
        let Some(mut read) = self.packets.reads.asked.remove(&chunk.number) else { return };
        read.offset += chunk.buffer.len() as u64;
        read.rest = read.rest.part(chunk.buffer.len(), usize::MAX);
        match event.error {
            0 if event.completion.length != chunk.buffer.len() => self.end_read(read, libc::EKEYREJECTED),
            0 if read.rest.len() > 0 => self.packets.reads.waiting.push_back(read),
            error => self.end_read(read, error),
        }
    }

    fn end_read(&mut self, read: Read, error: i32) {
        match read.ending {
            Ending::Report(receipt) => self.report(if error == 0 { receipt } else { Event { error, ..receipt } }),
            Ending::Confirm(number) => self.confirm(read.peer, number, if error == 0 { Ok(0) } else { Err(error) }),
        }
    }

    pub(super) fn ask_for_chunks(&mut self) {
        while let Some(read) = self.packets.reads.waiting.pop_front() {
            if self.peers.route(read.peer) == Route::Gone {
                self.end_read(read, libc::ECONNRESET);
                continue;
            }
            let chunk = read.rest.part(0, CHUNK_BYTES);
            let op = self.note_operation(Role::ReplyReceive, Pattern::default(), chunk, 0);
            if self.post_reply_receive(op).is_err() {
                self.pool.free(op);
                return self.packets.reads.waiting.push_front(read);
            }
            self.pool[op].peer = Some(read.peer);
            let number = self.pool[op].number;
            let is_last = chunk.len() == read.rest.len();
            let ask = Ask {
                asker: self.name,
                source: read.source,
                offset: read.offset,
                length: chunk.len() as u64,
                is_last,
                number,
            };
            self.send_control(read.peer, &Control::Ask(ask));
            self.packets.reads.asked.insert(number, read);
        }
    }

    /// A source that is unknown gives a reply that is too short.
    pub(super) fn take_ask(&mut self, ask: Ask) {
        self.peers.learn(&[ask.asker], &mut self.provider);
        let (buffer, finished_send) = match ask.source {
            Source::Region { key, offset } => (regions::find(key).part(offset as usize, usize::MAX), None),
            Source::Parked(key) => {
                let buffer = self.parked.get(&key).map(|send| send.buffer).unwrap_or_default();
                (buffer, if ask.is_last { self.parked.remove(&key) } else { None })
            }
        };
        let (role, context) = finished_send.map_or((Role::SilentSend, 0), |send| (Role::Send, send.context));
        let body = Body::Tagged(REPLY | ask.number, buffer.part(ask.offset as usize, ask.length as usize));
        self.enqueue(ask.asker.id(), Outgoing { role, context, body });
    }

    pub(super) fn take_release(&mut self, key: u64) {
        if let Some(send) = self.parked.remove(&key) {
            self.report(Event::done(send.context, SENT));
        }
    }
}
