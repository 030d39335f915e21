//! One virtual endpoint: all of its state that outlives the real one. It makes no system call and reads no clock.
//!
//! Tagged messages go straight to the provider, which matches them. The engine only counts them, and notes the
//! receives that are open. A round then moves the provider's unexpected messages into the *stash*.
//!
//! | Module | Its job |
//! |---|---|
//! | this one, `fast_path` | Sends and receives of tagged messages |
//! | `completions` | Polling, and what each kind of completion leads to |
//! | `stash` | The messages that have been taken out of the provider's matching, and peeks |
//! | `announced` | Messages that stay with their sender until they are matched |
//! | `packets` | Untagged messages, access to remote memory, and the engines' own messages |
//! | `round`, `drain` | A round's steps, and their arithmetic |
//! | `reopen` | The change from one real endpoint to another |

mod announced;
mod completions;
mod drain;
mod fast_path;
mod operations;
mod packets;
mod peers;
pub mod provider;
pub mod regions;
mod reopen;
mod round;
mod stash;
#[cfg(test)]
mod tests;

pub use operations::Op;
pub use packets::{Atomic, Target, word_of};
pub use round::DrainStep;

use crate::libfabric::flags::{RECEIVED, SENT};
use announced::Announced;
use ckpt_abi::fabric::{EndpointId, Name};
use drain::{LARGE_BYTES, Tally};
use operations::{Pool, Role};
use packets::Packets;
use peers::Peers;
use provider::{Address, Buffer, Context, Event, Pattern, Posted, Provider, Refusal, Route};
use round::Pause;
use stash::Message;
use std::collections::{BTreeMap, VecDeque};

/// The program's tags have this many bits, and the next two are the engine's. psm3 has no more than that.
pub const TAG_BITS: u32 = 58;
/// Marks the head of an announced message. Every receive of the program's ignores it.
pub const HEAD: u64 = 1 << TAG_BITS;
/// Marks a chunk that has been asked for.
pub const REPLY: u64 = HEAD << 1;

/// A send that was announced, or on offer when its provider was closed. Its receiver will read it or release it.
struct ParkedSend {
    to: EndpointId,
    buffer: Buffer,
    context: Context,
}

pub struct Engine<P> {
    pub provider: P,
    name: Name,
    /// Whether the job goes on when a rank dies.
    survives_deaths: bool,
    peers: Peers,
    pool: Pool,
    last_number: u64,
    tally: Tally,
    /// Whether a poll has more to do than to pass the provider's completions on.
    has_work: bool,
    /// The completions that the program has yet to read.
    ready: VecDeque<Event>,
    stash: VecDeque<Message>,
    /// By receiver, tag and number, the large sends after which no other with that receiver and tag has completed.
    offerable: BTreeMap<(EndpointId, u64, u64), Op>,
    parked: BTreeMap<u64, ParkedSend>,
    announced: Announced,
    packets: Packets,
    /// The last peer for which the provider has refused a send.
    refused_for: Option<EndpointId>,
    pause: Option<Pause>,
}

impl<P: Provider> Engine<P> {
    pub fn new(provider: P, name: Name, survives_deaths: bool) -> Self {
        let mut engine = Self {
            provider,
            name,
            survives_deaths,
            peers: Peers::new(),
            pool: Pool::default(),
            last_number: 0,
            tally: Tally::default(),
            has_work: true,
            ready: VecDeque::new(),
            stash: VecDeque::new(),
            offerable: BTreeMap::new(),
            parked: BTreeMap::new(),
            announced: Announced::default(),
            packets: Packets::default(),
            refused_for: None,
            pause: None,
        };
        engine.fill_inbox();
        engine
    }

    pub fn name(&self) -> Name {
        self.name
    }

    /// Gives `names` the program's next addresses.
    pub fn insert(&mut self, names: &[Name]) {
        self.peers.append(names, &mut self.provider);
    }

    pub fn has_foreign_peer(&self) -> bool {
        self.peers.has_foreign_peer()
    }

    /// A peer for which a send has been refused, and none accepted yet.
    pub fn unreached_peer(&self) -> Option<EndpointId> {
        self.refused_for.filter(|id| !self.peers.counts().contains_key(id))
    }

    /// Sends a message whose buffer is free on return, with no completion.
    pub fn inject(&mut self, to: Address, tag: u64, data: Option<u64>, buffer: Buffer) -> Posted {
        let Some((id, real)) = self.destination(to)? else { return Ok(()) };
        if buffer.len() <= self.provider.inject_bytes() {
            let posted = self.provider.inject(real, tag, data, buffer);
            return self.note_send(to, None, posted);
        }
        let op = self.pool.take(Role::SilentSend, 0);
        let copy = self.pool.attach_bytes(op, buffer.bytes().to_vec());
        let posted = self.provider.send(real, tag, data, copy, op);
        self.note_send(to, Some(op), posted)?;
        if buffer.len() > LARGE_BYTES {
            self.withdraw_offers(id, tag, u64::MAX);
        }
        Ok(())
    }

    pub fn send(&mut self, to: Address, tag: u64, data: Option<u64>, buffer: Buffer, context: Context) -> Posted {
        if buffer.len() > self.provider.message_bytes() {
            return self.send_announced(to, tag, data, buffer, context);
        }
        let Some((id, real)) = self.destination(to)? else {
            self.report(Event::done(context, SENT));
            return Ok(());
        };
        let is_large = buffer.len() > LARGE_BYTES;
        let role = if is_large { Role::LargeSend } else { Role::Send };
        let op = self.note_operation(role, Pattern { from: to, tag, ignore: 0 }, buffer, context);
        let posted = self.provider.send(real, tag, data, buffer, op);
        self.note_send(to, Some(op), posted)?;
        if is_large {
            self.pool[op].peer = Some(id);
            self.offerable.insert((id, tag, self.pool[op].number), op);
        }
        Ok(())
    }

    /// The stash is searched first, as its messages are older than any that the provider has from the same sender.
    pub fn receive(&mut self, pattern: Pattern, buffer: Buffer, context: Context) -> Posted {
        let pattern = Pattern { ignore: pattern.ignore | HEAD, ..pattern };
        if let Some(index) = self.find_in_stash(pattern) {
            return self.receive_from_stash(index, buffer, context);
        }
        let Some(from) = self.peers.real_source(pattern.from) else {
            self.peers.id_of(pattern.from).ok_or(Refusal::of(libc::EINVAL))?;
            self.note_operation(Role::UnpostedReceive, pattern, buffer, context);
            return Ok(());
        };
        let op = self.note_operation(Role::Receive, pattern, buffer, context);
        self.provider.receive(Pattern { from, ..pattern }, buffer, op).inspect_err(|_| self.pool.free_plain(op))
    }

    /// Cancels a receive, unless a message has matched it.
    pub fn cancel(&mut self, context: Context) {
        let is_open = |role| matches!(role, Role::Receive | Role::UnpostedReceive);
        let found = self.pool.in_use().find(|&op| self.pool[op].context == context && is_open(self.pool[op].role));
        match found {
            Some(op) if self.pool[op].role == Role::Receive => {
                self.pool[op].role = Role::CancelledReceive;
                self.provider.cancel(op);
            }
            Some(op) => {
                self.pool.free(op);
                self.report(Event::failed(context, RECEIVED, libc::ECANCELED));
            }
            None => self.cancel_untagged(context),
        }
    }

    /// Takes the event of a receive that has just been cancelled. There is none if a message had matched it.
    pub fn take_cancellation(&mut self, context: Context) -> Option<Event> {
        loop {
            match self.ready.iter().position(|event| event.completion.context == context) {
                Some(index) if self.ready[index].error == libc::ECANCELED => return self.ready.remove(index),
                None if self.progress() => {}
                _ => return None,
            }
        }
    }

    /// Queues a completion for the program.
    pub fn report(&mut self, event: Event) {
        self.ready.push_back(event);
        self.has_work = true;
    }

    #[inline(always)]
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    fn note_operation(&mut self, role: Role, pattern: Pattern, buffer: Buffer, context: Context) -> Op {
        let op = self.pool.take(role, context);
        self.describe_operation(op, pattern, buffer);
        op
    }

    #[inline(always)]
    fn describe_operation(&mut self, op: Op, pattern: Pattern, buffer: Buffer) {
        self.pool[op].number = self.next_number();
        self.pool[op].pattern = pattern;
        self.pool[op].buffer = buffer;
    }

    /// Returns the peer at `to` and the provider's address for it, or `None` if it is gone.
    /// A message to such a peer vanishes, as it may when a rank dies just after it was sent.
    fn destination(&self, to: Address) -> Result<Option<(EndpointId, Address)>, Refusal> {
        let id = self.peers.id_of(to).ok_or(Refusal::of(libc::EINVAL))?;
        match self.peers.route(id) {
            Route::At(real) => Ok(Some((id, real))),
            Route::Gone => Ok(None),
            Route::Foreign => Err(Refusal::AGAIN),
        }
    }

    /// A large send that can no longer be offered takes the earlier ones with it, as offers must be the last sent.
    fn withdraw_offers(&mut self, to: EndpointId, tag: u64, last_number: u64) {
        while let Some((&key, _)) = self.offerable.range((to, tag, 0)..=(to, tag, last_number)).next() {
            self.offerable.remove(&key);
        }
    }

    /// Counts a send that has been `posted`, or frees the operation of one that has been refused.
    fn note_send(&mut self, to: Address, op: Option<Op>, posted: Posted) -> Posted {
        match posted {
            Ok(()) => self.peers.count_send(to),
            Err(_) => {
                op.into_iter().for_each(|op| drop(self.pool.free(op)));
                self.refused_for = self.peers.id_of(to);
            }
        }
        posted
    }
}
