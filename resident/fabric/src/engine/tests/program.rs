//! A rank that sends and receives at random, and checks what it gets against MPI's rules of order.

use super::network::Endpoint;
use crate::engine::provider::{ANY, Buffer, CHUNK_BYTES, Context, Event, Pattern, Refusal};
use crate::engine::{Atomic, Engine, Target, drain::LARGE_BYTES, regions};
use crate::libfabric::flags::{FAILURE_WAITS, TRUNCATED};
use fastrand::Rng;
use std::collections::BTreeMap;
use std::mem::MaybeUninit;

pub const LONGEST: usize = 3 * CHUNK_BYTES;
const TAGS: u64 = 3;
pub const WINDOW_BYTES: usize = 40 << 10;

/// A message's completion data says which it is, and decides its bytes. Announced ones differ only in their bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sent {
    pub from: usize,
    pub to: usize,
    pub tag: Option<u64>,
    pub length: usize,
}

/// The receive or claim that has taken a message. `order` is when it was posted.
#[derive(Clone, Copy, Debug)]
pub struct Taken {
    pub message: usize,
    pub order: usize,
    pub pattern: Pattern,
}

enum Open {
    /// The buffer is scribbled on once it is given back.
    Send(Vec<u8>),
    Receive {
        buffer: Vec<u8>,
        order: usize,
        pattern: Pattern,
        promised: Option<usize>,
    },
    Untagged(Vec<u8>),
    Claim {
        order: usize,
        pattern: Pattern,
        length: usize,
    },
    /// The buffer must then hold the peer's window.
    Read(Vec<u8>),
    Update(#[allow(dead_code)] Vec<u8>),
}

pub struct Rank {
    pub engine: Engine<Endpoint>,
    number: usize,
    open: BTreeMap<Context, Open>,
    next_context: Context,
    pub taken: Vec<Taken>,
    pub untagged: Vec<usize>,
    /// The first word is a counter, and the rest never changes.
    pub window: Vec<u64>,
    pub window_key: u64,
    pub additions: Vec<usize>,
    /// The receives that need not keep their order.
    pub excused: Vec<usize>,
}

/// The first four bytes are the message's number.
fn bytes_of(message: usize, length: usize) -> Vec<u8> {
    (message as u32).to_le_bytes().repeat(length.div_ceil(4))[..length].to_vec()
}

fn buffer_of<T>(items: &mut [T]) -> Buffer {
    // SAFETY: each vector is kept in `open` until its operation is over.
    unsafe { Buffer::new(items.as_mut_ptr(), size_of_val(items)) }
}

impl Rank {
    pub fn new(engine: Engine<Endpoint>, number: usize) -> Self {
        let mut window = vec![0x0707_0707_0707_0707; WINDOW_BYTES / 8];
        window[0] = 0;
        let window_key = regions::register(buffer_of(&mut window));
        let (open, taken, untagged, additions, excused) = Default::default();
        Self { engine, number, open, next_context: 1, taken, untagged, window, window_key, additions, excused }
    }

    /// Whether nothing is open but receives that may never be matched.
    pub fn is_idle(&self) -> bool {
        self.open.values().all(|open| matches!(open, Open::Receive { promised: None, .. } | Open::Untagged(_)))
    }

    pub fn send(&mut self, to: usize, random: &mut Rng, log: &mut Vec<Sent>) {
        let length =
            *random.choice(&[4, 100, 30 << 10, LARGE_BYTES + 4, LARGE_BYTES + 4, LARGE_BYTES + 8, LONGEST]).unwrap();
        let tag = (random.u8(..5) > 0).then(|| random.u64(..TAGS));
        let mut bytes = bytes_of(log.len(), length);
        let buffer = buffer_of(&mut bytes);
        let context = self.new_context();
        let data = Some(self.number as u64);
        let is_injected = length <= 100 && random.bool();
        let posted = match tag {
            None => self.engine.send_untagged(to as u64, None, &bytes, (!is_injected).then_some(context)),
            Some(tag) if is_injected => self
                .engine
                .try_inject(to as u64, tag, data, buffer)
                .unwrap_or_else(|| self.engine.inject(to as u64, tag, data, buffer)),
            Some(tag) if random.u8(..8) == 0 => self.engine.send_announced(to as u64, tag, data, buffer, context),
            Some(tag) => self
                .engine
                .try_send(to as u64, tag, data, buffer, context)
                .unwrap_or_else(|| self.engine.send(to as u64, tag, data, buffer, context)),
        };
        if posted.is_ok() {
            log.push(Sent { from: self.number, to, tag, length });
            self.open.extend((!is_injected).then_some((context, Open::Send(bytes))));
        }
    }

    pub fn access_window(&mut self, to: usize, key: u64, random: &mut Rng) {
        let context = self.new_context();
        let mut bytes = vec![7; *random.choice(&[8, WINDOW_BYTES - 8]).unwrap()];
        let target = Target { key, offset: 8 };
        let (posted, open) = match random.u8(..3) {
            0 => {
                bytes.fill(0);
                (self.engine.read(to as u64, target, buffer_of(&mut bytes), context), Open::Read(bytes))
            }
            1 => (self.engine.write(to as u64, target, buffer_of(&mut bytes), context), Open::Update(bytes)),
            _ => {
                self.additions.push(to);
                let counter = Target { key, offset: 0 };
                let one = 1u64.to_le_bytes();
                (
                    self.engine.change_word(to as u64, counter, Atomic::Add, &one, buffer_of(&mut bytes[..8]), context),
                    Open::Update(bytes),
                )
            }
        };
        posted.unwrap();
        self.open.insert(context, open);
    }

    pub fn random_pattern(ranks: usize, random: &mut Rng) -> Pattern {
        let from = if random.bool() { ANY } else { random.u64(..ranks as u64) };
        Pattern { from, tag: random.u64(..TAGS), ignore: if random.bool() { 3 } else { 0 } }
    }

    pub fn receive(&mut self, pattern: Pattern, room: usize) {
        let context = self.new_context();
        let mut buffer = vec![0; room];
        let room = buffer_of(&mut buffer);
        let fast = self.engine.try_receive(pattern, room, context);
        if fast.unwrap_or_else(|| self.engine.receive(pattern, room, context)).is_ok() {
            self.open.insert(context, Open::Receive { buffer, order: context, pattern, promised: None });
        }
    }

    /// A receive that a restart parts from a dead rank's message takes another, out of its turn.
    pub fn excuse(&mut self, unfinished: Buffer) {
        for open in self.open.values() {
            if let Open::Receive { buffer, order, .. } = open
                && buffer.as_ptr() == unfinished.start()
            {
                self.excused.push(*order);
            }
        }
    }

    pub fn receive_untagged(&mut self) {
        if !self.open.values().any(|open| matches!(open, Open::Untagged(_))) {
            let context = self.new_context();
            let mut buffer = vec![0; LONGEST];
            self.engine.receive_untagged(buffer_of(&mut buffer), None, context);
            self.open.insert(context, Open::Untagged(buffer));
        }
    }

    pub fn claim(&mut self, pattern: Pattern) {
        let context = self.new_context();
        let seen = self.engine.find(pattern, None).unwrap();
        let claimed = self.engine.find(pattern, Some(context)).unwrap();
        assert!(seen.is_none() || claimed.is_some(), "a message that was seen cannot be claimed");
        self.open.extend(claimed.map(|found| (context, Open::Claim { order: context, pattern, length: found.length })));
    }

    /// Receives one of the claimed messages, or cancels one of the receives.
    pub fn settle_one(&mut self, random: &mut Rng) {
        let Some(&context) = random.choice(self.open.keys()) else { return };
        match self.open[&context] {
            Open::Claim { order, pattern, length } => {
                let mut buffer = vec![0; length];
                if self.engine.receive_claimed(context, buffer_of(&mut buffer), context).is_ok() {
                    self.open.insert(context, Open::Receive { buffer, order, pattern, promised: Some(length) });
                }
            }
            Open::Receive { promised: None, .. } => self.engine.cancel(context),
            _ => {}
        }
    }

    pub fn poll(&mut self, log: &[Sent]) {
        let mut completions = [MaybeUninit::uninit(); 4];
        match self.engine.poll(&mut completions) {
            Ok(count) => completions[..count].iter().for_each(|completion| {
                // SAFETY: the engine has filled this many.
                self.complete(Event { completion: unsafe { completion.assume_init() }, ..Event::default() }, log)
            }),
            Err(FAILURE_WAITS) => {
                let failure = self.engine.take_failure().unwrap();
                self.complete(failure, log);
            }
            Err(refusal) => assert_eq!(refusal, Refusal::AGAIN),
        }
    }

    fn complete(&mut self, event: Event, log: &[Sent]) {
        let found = event.completion;
        let identify = |buffer: &[u8]| {
            let message = u32::from_le_bytes(*buffer.first_chunk().unwrap()) as usize;
            assert_eq!((log[message].to, log[message].length), (self.number, found.length + event.overflow));
            assert!(buffer[..found.length] == bytes_of(message, found.length), "message {message} has wrong bytes");
            message
        };
        match (self.open.remove(&found.context).expect("a completion comes once"), event.error) {
            // Only a dead rank causes the second.
            (_, libc::ECANCELED | libc::ECONNRESET) => {}
            (Open::Send(mut bytes), 0) => {
                bytes.fill(0xee);
                std::hint::black_box(bytes);
            }
            (Open::Receive { buffer, order, pattern, promised }, 0 | TRUNCATED) => {
                let message = identify(&buffer);
                let Sent { from, tag, length, .. } = log[message];
                assert_eq!(
                    (Some(found.tag), found.data as usize, event.error != 0),
                    (tag, from, length > buffer.len())
                );
                assert!(promised.is_none_or(|promised| promised == length));
                self.taken.push(Taken { message, order, pattern });
            }
            (Open::Untagged(buffer), 0) => self.untagged.push(identify(&buffer)),
            (Open::Read(bytes), 0) => assert!(bytes.iter().all(|&byte| byte == 7)),
            (Open::Update(_), 0) => {}
            (_, error) => panic!("an operation has failed with {error}"),
        }
    }

    fn new_context(&mut self) -> Context {
        self.next_context += 1;
        self.next_context
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        regions::unregister(self.window_key);
    }
}
