//! A provider that keeps messages in order from each sender to each receiver, and does all else at random moments.

use crate::engine::operations::Op;
use crate::engine::provider::*;
use crate::libfabric::flags::{FAILURE_WAITS, HAS_DATA, RECEIVED, SENT, TRUNCATED};
use ckpt_abi::fabric::Name;
use fastrand::Rng;
use std::collections::{BTreeMap, VecDeque};
use std::{cell::RefCell, mem::MaybeUninit, rc::Rc};

/// How one kind of provider behaves.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    pub inject_bytes: usize,
    /// A longer message is read from the sender's buffer when it is matched, and only then is its send complete.
    pub eager_bytes: usize,
    pub message_bytes: usize,
    /// Whether nothing is read of a connection behind a long message that has not been received.
    pub blocks: bool,
}

enum Payload {
    Copied(Vec<u8>),
    AtSender(Buffer, Op),
}

struct Message {
    from: usize,
    /// An untagged message has none.
    tag: Option<u64>,
    data: Option<u64>,
    payload: Payload,
    claimed_by: Option<Op>,
}

struct Receive {
    pattern: Option<Pattern>,
    buffer: Buffer,
    op: Op,
}

#[derive(Default)]
struct Port {
    is_dead: bool,
    receives: Vec<Receive>,
    unexpected: Vec<Message>,
    /// These have been matched, and end in any order.
    transfers: Vec<(Message, Receive)>,
    /// The completions of sends, which may be seen late and in any order.
    late: Vec<Op>,
    events: VecDeque<(Event, Option<Address>)>,
}

pub struct Network {
    random: Rng,
    traits: Traits,
    ports: Vec<Port>,
    wires: BTreeMap<(usize, usize), VecDeque<Message>>,
}

/// An endpoint's id is the number of its port.
pub struct Endpoint {
    pub network: Rc<RefCell<Network>>,
    pub port: usize,
}

impl Message {
    fn len(&self) -> usize {
        match &self.payload {
            Payload::Copied(bytes) => bytes.len(),
            Payload::AtSender(buffer, _) => buffer.len(),
        }
    }

    fn matches(&self, pattern: Option<Pattern>) -> bool {
        let agrees = match (self.tag, pattern) {
            (Some(tag), Some(pattern)) => {
                (tag ^ pattern.tag) & !pattern.ignore == 0 && [ANY, self.from as u64].contains(&pattern.from)
            }
            (tag, pattern) => tag.is_none() && pattern.is_none(),
        };
        agrees && self.claimed_by.is_none()
    }

    fn envelope(&self, op: Op) -> Completion {
        let flags = RECEIVED | if self.data.is_some() { HAS_DATA } else { 0 };
        let (tag, data) = (self.tag.unwrap_or(0), self.data.unwrap_or(0));
        Completion { context: op.as_context(), flags, length: self.len(), buffer: 0, data, tag }
    }
}

impl Network {
    pub fn new(seed: u64, traits: Traits, is_dead: &[bool]) -> Rc<RefCell<Self>> {
        let ports = is_dead.iter().map(|&is_dead| Port { is_dead, ..Port::default() }).collect();
        Rc::new(RefCell::new(Self { random: Rng::with_seed(seed), traits, ports, wires: BTreeMap::new() }))
    }

    /// What the port has put on the wire is lost from some point on, and its memory can no longer be read.
    pub fn kill(&mut self, port: usize) {
        self.ports[port].is_dead = true;
        for (_, wire) in self.wires.iter_mut().filter(|((from, _), _)| *from == port) {
            wire.truncate(self.random.usize(..=wire.len()));
        }
    }

    /// The buffers of the receives at `port` that have matched a message and not got it.
    pub fn unfinished_receives(&self, port: usize) -> Vec<Buffer> {
        self.ports[port].transfers.iter().map(|(_, receive)| receive.buffer).collect()
    }

    /// Lets a little happen at `port`.
    fn advance(&mut self, port: usize) {
        let from = self.random.usize(..self.ports.len());
        let is_long = |message: &Message| message.from == from && matches!(message.payload, Payload::AtSender(..));
        let is_claimed = |message: &Message| message.claimed_by.is_some() && is_long(message);
        let is_blocked = self.traits.blocks && self.ports[port].unexpected.iter().any(is_claimed);
        if !is_blocked && let Some(message) = self.wires.entry((from, port)).or_default().pop_front() {
            let own = &mut self.ports[port];
            match own.receives.iter().position(|receive| message.matches(receive.pattern)) {
                Some(index) => own.transfers.push((message, own.receives.remove(index))),
                None => own.unexpected.push(message),
            }
        }
        if let Some(index) = self.random.choice(0..self.ports[port].transfers.len()) {
            self.transfer(port, index);
        }
        if let Some(index) = self.random.choice(0..self.ports[port].late.len()).filter(|_| self.random.bool()) {
            let op = self.ports[port].late.remove(index);
            self.ports[port].events.push_back((Event::done(op.as_context(), SENT), None));
        }
    }

    /// An empty message is over as soon as it is matched. Others take their time.
    fn transfer(&mut self, port: usize, index: usize) {
        let transfers = &self.ports[port].transfers;
        let index = transfers.iter().position(|(message, _)| message.len() == 0).unwrap_or(index);
        if matches!(transfers[index].0.payload, Payload::AtSender(..)) && self.ports[transfers[index].0.from].is_dead {
            return;
        }
        let (message, Receive { buffer, op, .. }) = self.ports[port].transfers.remove(index);
        match &message.payload {
            Payload::Copied(bytes) => buffer.fill(bytes),
            Payload::AtSender(source, send) => {
                buffer.fill(source.bytes());
                self.ports[message.from].late.push(*send);
            }
        }
        let overflow = message.len().saturating_sub(buffer.len());
        let completion = Completion { length: message.len() - overflow, ..message.envelope(op) };
        let event = Event { completion, error: if overflow > 0 { TRUNCATED } else { 0 }, overflow };
        self.ports[port].events.push_back((event, Some(message.from as u64)));
    }

    fn end_empty_transfers(&mut self, port: usize) {
        while self.ports[port].transfers.iter().any(|(message, _)| message.len() == 0) {
            self.transfer(port, 0);
        }
    }
}

impl Endpoint {
    fn with<T>(&self, action: impl FnOnce(&mut Network) -> T) -> T {
        let network = &mut self.network.borrow_mut();
        let outcome = action(network);
        network.end_empty_transfers(self.port);
        outcome
    }

    fn post(&self, to: Address, tag: Option<u64>, data: Option<u64>, buffer: Buffer, op: Option<Op>) -> Posted {
        self.with(|network| {
            assert!(buffer.len() <= network.traits.message_bytes);
            if network.random.u8(..8) == 0 {
                return Err(Refusal::AGAIN);
            }
            let payload = match op.filter(|_| buffer.len() > network.traits.eager_bytes) {
                Some(op) => Payload::AtSender(buffer, op),
                None => {
                    network.ports[self.port].late.extend(op);
                    Payload::Copied(buffer.bytes().to_vec())
                }
            };
            let message = Message { from: self.port, tag, data, payload, claimed_by: None };
            network.wires.entry((self.port, to as usize)).or_default().push_back(message);
            Ok(())
        })
    }

    fn post_receive(&self, receive: Receive) -> Posted {
        self.with(|network| {
            let own = &mut network.ports[self.port];
            match own.unexpected.iter().position(|message| message.matches(receive.pattern)) {
                Some(index) => own.transfers.push((own.unexpected.remove(index), receive)),
                None => own.receives.push(receive),
            }
        });
        Ok(())
    }
}

impl Provider for Endpoint {
    fn inject_bytes(&self) -> usize {
        self.with(|network| network.traits.inject_bytes)
    }

    fn message_bytes(&self) -> usize {
        self.with(|network| network.traits.message_bytes)
    }

    fn tag_mask(&self) -> u64 {
        u64::MAX
    }

    fn insert(&mut self, names: &[Name]) -> Vec<Route> {
        let route = |network: &Network, port: u64| {
            if network.ports[port as usize].is_dead { Route::Gone } else { Route::At(port) }
        };
        self.with(|network| names.iter().map(|name| route(network, name.id().0)).collect())
    }

    fn inject(&mut self, to: Address, tag: u64, data: Option<u64>, buffer: Buffer) -> Posted {
        assert!(buffer.len() <= self.inject_bytes());
        self.post(to, Some(tag), data, buffer, None)
    }

    fn send(&mut self, to: Address, tag: u64, data: Option<u64>, buffer: Buffer, op: Op) -> Posted {
        self.post(to, Some(tag), data, buffer, Some(op))
    }

    fn receive(&mut self, pattern: Pattern, buffer: Buffer, op: Op) -> Posted {
        self.post_receive(Receive { pattern: Some(pattern), buffer, op })
    }

    fn peek(&mut self, pattern: Pattern, claims: bool, op: Op) -> Posted {
        self.with(|network| {
            let own = &mut network.ports[self.port];
            let event = match own.unexpected.iter_mut().find(|message| message.matches(Some(pattern))) {
                Some(message) => {
                    message.claimed_by = claims.then_some(op);
                    Event { completion: message.envelope(op), ..Event::default() }
                }
                None => Event::failed(op.as_context(), RECEIVED, libc::ENOMSG),
            };
            own.events.push_back((event, None));
        });
        Ok(())
    }

    fn receive_claimed(&mut self, pattern: Pattern, buffer: Buffer, op: Op) -> Posted {
        self.with(|network| {
            if network.random.u8(..8) == 0 {
                return Err(Refusal::AGAIN);
            }
            let own = &mut network.ports[self.port];
            let index = own.unexpected.iter().position(|message| message.claimed_by == Some(op)).unwrap();
            own.transfers.push((own.unexpected.remove(index), Receive { pattern: Some(pattern), buffer, op }));
            Ok(())
        })
    }

    fn send_untagged(&mut self, to: Address, buffer: Buffer, op: Op) -> Posted {
        self.post(to, None, None, buffer, Some(op))
    }

    fn receive_untagged(&mut self, buffer: Buffer, op: Op) -> Posted {
        self.post_receive(Receive { pattern: None, buffer, op })
    }

    fn cancel(&mut self, op: Op) {
        self.with(|network| {
            let own = &mut network.ports[self.port];
            if let Some(index) = own.receives.iter().position(|receive| receive.op == op) {
                own.receives.remove(index);
                own.events.push_back((Event::failed(op.as_context(), RECEIVED, libc::ECANCELED), None));
            }
        });
    }

    fn poll(&mut self, completions: &mut [MaybeUninit<Completion>]) -> Result<usize, Refusal> {
        self.with(|network| network.advance(self.port));
        self.with(|network| {
            let events = &mut network.ports[self.port].events;
            let count = events.iter().take(completions.len()).take_while(|(event, _)| event.error == 0).count();
            for (place, (event, _)) in completions.iter_mut().zip(events.drain(..count)) {
                place.write(event.completion);
            }
            if count > 0 { Ok(count) } else { Err(if events.is_empty() { Refusal::AGAIN } else { FAILURE_WAITS }) }
        })
    }

    fn next_event(&mut self) -> Option<(Event, Option<Address>)> {
        self.with(|network| network.advance(self.port));
        self.with(|network| network.ports[self.port].events.pop_front())
    }
}
