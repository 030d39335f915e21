//! The engines' own messages, by which one reads another's memory: a parked send, or a registered region.

use super::format::{self, Control, Kind, Source};
use super::{Body, Outgoing};
use crate::engine::operations::{Op, Role};
use crate::engine::provider::{ANY, Address, Buffer, Context, Event, Pattern, Posted, Provider, Refusal, Route};
use crate::engine::{Engine, regions};
use crate::libfabric::flags::{READ, SENT};
use ckpt_abi::{fabric::EndpointId, frame};

impl<P: Provider> Engine<P> {
    /// Reads a region that the peer at `from` has registered.
    pub fn read(&mut self, from: Address, key: u64, offset: u64, buffer: Buffer, context: Context) -> Posted {
        let peer = self.peers.id_of(from).ok_or(Refusal::of(libc::EINVAL))?;
        let mut receipt = Event::done(context, READ);
        receipt.completion.length = buffer.len();
        self.ask(peer, Source::Region { key, offset }, buffer, receipt)
    }

    /// Fetches a parked send. `receipt` is what the program gets once it is here.
    pub(in crate::engine) fn fetch(&mut self, sender: EndpointId, key: u64, buffer: Buffer, receipt: Event) -> Posted {
        self.ask(sender, Source::Parked(key), buffer.part(0, receipt.completion.length), receipt)
    }

    pub(in crate::engine) fn post_reply_receive(&mut self, op: Op) -> Posted {
        let pattern = Pattern { from: ANY, tag: self.reply_tag(self.pool[op].number), ignore: 0 };
        self.provider.receive(pattern, self.pool[op].buffer, op)
    }

    pub(in crate::engine) fn finish_reply(&mut self, op: Op, event: Event) {
        let receive = self.pool.free(op);
        let error = match event.error {
            0 if event.completion.length == receive.buffer.len() => receive.event.error,
            0 => libc::EKEYREJECTED,
            error => error,
        };
        self.report(Event { error, ..receive.event });
    }

    /// Sends `control` although the endpoint is paused, as a part of the trial of a new provider.
    pub(in crate::engine) fn post_trial(&mut self, to: EndpointId, control: &Control) -> Posted {
        self.post(to, &mut self.outgoing(Role::TrialSend, control))
    }

    /// The provider's highest bit sets replies apart. The program is offered only lower ones.
    pub(super) fn reply_tag(&self, number: u64) -> u64 {
        let mask = self.provider.tag_mask();
        (mask ^ mask >> 1) | number
    }

    pub(super) fn take_control(&mut self, bytes: &[u8]) {
        match frame::from_bytes(bytes) {
            Ok(Control::Ask { asker, source, length, number }) => {
                self.peers.learn(&[asker], &mut self.provider);
                let (role, context, buffer) = self.resolve(source);
                let body = Body::Reply(number, buffer.part(0, length as usize));
                self.enqueue(asker.id(), Outgoing { role, context, body });
            }
            Ok(Control::Release(key)) => {
                if let Some(send) = self.parked.remove(&key) {
                    self.report(Event::done(send.context, SENT));
                }
            }
            Ok(Control::Ping) => self.note_ping(),
            Err(_) => self.report(Event::failed(0, 0, libc::EPROTO)),
        }
    }

    /// Returns the role and context for the reply's send, and its bytes. There are none if `source` is unknown.
    fn resolve(&mut self, source: Source) -> (Role, Context, Buffer) {
        match source {
            Source::Parked(key) => match self.parked.remove(&key) {
                Some(send) => (Role::Send, send.context, send.buffer),
                None => (Role::SilentSend, 0, Buffer::default()),
            },
            Source::Region { key, offset } => {
                (Role::SilentSend, 0, regions::find(key).part(offset as usize, usize::MAX))
            }
        }
    }

    fn ask(&mut self, peer: EndpointId, source: Source, buffer: Buffer, receipt: Event) -> Posted {
        if self.peers.route(peer) == Route::Gone {
            self.report(Event { error: libc::ECONNRESET, ..receipt });
            return Ok(());
        }
        let op = self.note_operation(Role::ReplyReceive, Pattern::default(), buffer, receipt.completion.context);
        self.pool[op].peer = Some(peer);
        self.pool[op].event = receipt;
        self.post_reply_receive(op).inspect_err(|_| drop(self.pool.free(op)))?;
        let ask = Control::Ask { asker: self.name, source, length: buffer.len() as u64, number: self.pool[op].number };
        self.enqueue(peer, self.outgoing(Role::SilentSend, &ask));
        self.flush_outbox();
        Ok(())
    }

    fn outgoing(&self, role: Role, control: &Control) -> Outgoing {
        let bytes = frame::to_bytes(control).expect("a control message can be encoded");
        Outgoing { role, context: 0, body: Body::Packet(format::encode(self.name.id(), Kind::Control, &bytes)) }
    }
}
