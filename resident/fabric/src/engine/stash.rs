//! The messages that have been taken out of the provider's matching, by a drain or by the program's own claim.

use super::operations::{Op, Role};
use super::packets::Source;
use super::provider::{ANY, Buffer, Completion, Context, Event, Pattern, Posted, Provider, Refusal};
use super::{Engine, HEAD};
use crate::libfabric::flags::{HAS_DATA, RECEIVED, TRUNCATED};
use ckpt_abi::fabric::EndpointId;

pub struct Message {
    /// This is unknown only if the program has claimed the message from any source.
    pub source: Option<EndpointId>,
    /// The tag, length and data, as a peek gives them.
    pub envelope: Completion,
    /// The context of the program's peek that has claimed it.
    pub claimed_by: Option<Context>,
    pub contents: Contents,
}

/// Where a message's bytes are.
#[derive(Clone, Copy)]
pub enum Contents {
    /// The provider keeps the message for this operation. `key` is its sender's, once a drain has found it on offer.
    Claimed { op: Op, key: Option<u64> },
    /// They are in this operation, or on their way into it.
    Pulled(Op),
    /// The sender has parked them under this key.
    Parked(u64),
    /// The sender has died with them.
    Lost,
}

/// The completion of a receive that takes the message with this `envelope` into `buffer`.
pub fn receipt(envelope: Completion, buffer: Buffer, context: Context) -> Event {
    let length = envelope.length.min(buffer.len());
    let overflow = envelope.length - length;
    let completion = Completion { context, length, buffer: buffer.start::<u8>().expose_provenance(), ..envelope };
    Event { completion, error: if overflow > 0 { TRUNCATED } else { 0 }, overflow }
}

impl<P: Provider> Engine<P> {
    /// Does as [`Provider::peek`], for the program.
    pub fn peek(&mut self, pattern: Pattern, claims: bool, context: Context) -> Posted {
        let found = self.find(pattern, claims.then_some(context))?;
        let event = match found {
            Some(completion) => Event { completion, ..Event::default() }.with_context(context),
            None => Event::failed(context, RECEIVED, libc::ENOMSG),
        };
        self.report(event);
        Ok(())
    }

    /// Returns the envelope of the message that a receive would take. With a `claimant`, it is kept for that.
    pub fn find(&mut self, pattern: Pattern, claimant: Option<Context>) -> Result<Option<Completion>, Refusal> {
        let pattern = Pattern { ignore: pattern.ignore | HEAD, ..pattern };
        let real = self.peers.real_source(pattern.from).map(|from| Pattern { from, ..pattern });
        let found = match (self.find_in_stash(pattern), real) {
            (Some(index), _) => {
                self.stash[index].claimed_by = claimant;
                Some(self.stash[index].envelope)
            }
            (None, Some(real)) if claimant.is_some() => self.claim(real, self.peers.id_of(pattern.from), claimant)?,
            (None, Some(real)) => self.look(real)?,
            (None, None) => None,
        };
        Ok(found.map(|found| self.reveal(found, claimant)))
    }

    /// Receives the message that was claimed for `claimant`.
    pub fn receive_claimed(&mut self, claimant: Context, buffer: Buffer, context: Context) -> Posted {
        let index = self.stash.iter().position(|message| message.claimed_by == Some(claimant));
        self.announced.hand_over(claimant, context);
        self.deliver(index.ok_or(Refusal::of(libc::ENOMSG))?, buffer, context)
            .inspect_err(|_| self.announced.hand_over(context, claimant))
    }

    pub(super) fn find_in_stash(&self, pattern: Pattern) -> Option<usize> {
        let source = self.peers.id_of(pattern.from);
        self.stash.iter().position(|message| {
            (message.envelope.tag ^ pattern.tag) & !pattern.ignore == 0
                && (pattern.from == ANY || message.source == source)
                && message.claimed_by.is_none()
        })
    }

    /// A head gets its announcement at once, as later ones may be matched before its receive is over.
    pub(super) fn receive_from_stash(&mut self, index: usize, buffer: Buffer, context: Context) -> Posted {
        self.reveal(self.stash[index].envelope, Some(context));
        self.deliver(index, buffer, context).inspect_err(|_| self.announced.give_back(context))
    }

    /// Gives the stash's message at `index` to a receive. After a refusal it is still there.
    fn deliver(&mut self, index: usize, buffer: Buffer, context: Context) -> Posted {
        let Message { source, envelope, contents, .. } = self.stash[index];
        let receipt = receipt(envelope, buffer, context);
        match (contents, source) {
            (Contents::Claimed { op, .. }, _) => {
                self.provider.receive_claimed(self.pool[op].pattern, buffer, op)?;
                self.pool[op].role = Role::ClaimedReceive;
                self.pool[op].context = context;
                self.pool[op].buffer = buffer;
            }
            (Contents::Pulled(op), _) => {
                let pull = &mut self.pool[op];
                let error = (pull.role == Role::Finished).then_some(pull.event.error);
                pull.role = Role::AwaitedPull;
                pull.context = context;
                pull.buffer = buffer;
                pull.event = receipt;
                if let Some(error) = error {
                    self.finish_pull(op, error);
                }
            }
            (Contents::Parked(key), Some(sender)) => self.read_from(sender, Source::Parked(key), buffer, receipt),
            (Contents::Parked(_) | Contents::Lost, _) => {
                self.report(Event::failed(context, RECEIVED, libc::ECONNRESET))
            }
        }
        self.stash.remove(index);
        Ok(())
    }

    /// Has the provider keep the first message that matches `pattern`, and puts that at the end of the stash.
    pub(super) fn claim(
        &mut self,
        pattern: Pattern,
        source: Option<EndpointId>,
        claimed_by: Option<Context>,
    ) -> Result<Option<Completion>, Refusal> {
        let Some((op, envelope)) = self.peek_provider(pattern, true)? else { return Ok(None) };
        self.pool[op].pattern = pattern;
        self.pool[op].peer = source;
        self.stash.push_back(Message { source, envelope, claimed_by, contents: Contents::Claimed { op, key: None } });
        Ok(Some(envelope))
    }

    /// Returns the envelope of the provider's first message that matches `pattern`.
    pub(super) fn look(&mut self, pattern: Pattern) -> Result<Option<Completion>, Refusal> {
        let Some((op, envelope)) = self.peek_provider(pattern, false)? else { return Ok(None) };
        self.pool.free(op);
        Ok(Some(envelope))
    }

    /// Starts to receive the claimed message at `index` into memory of our own.
    pub(super) fn pull(&mut self, index: usize) -> Posted {
        let Message { envelope, contents: Contents::Claimed { op, .. }, .. } = self.stash[index] else { return Ok(()) };
        let buffer = self.pool.attach_bytes(op, vec![0; envelope.length]);
        self.provider.receive_claimed(self.pool[op].pattern, buffer, op)?;
        self.pool[op].role = Role::Pull;
        self.stash[index].contents = Contents::Pulled(op);
        Ok(())
    }

    pub(super) fn finish_pull(&mut self, op: Op, error: i32) {
        if self.pool[op].role == Role::Pull {
            self.pool[op].role = Role::Finished;
            self.pool[op].event.error = error;
            return;
        }
        let pull = self.pool.free(op);
        pull.buffer.fill(&pull.bytes);
        self.report_receive(if error == 0 { pull.event } else { Event { error, ..pull.event } }, pull.buffer);
    }

    /// Providers answer a peek from what they have, so waiting for it takes no time, and leaves none open at a round.
    fn peek_provider(&mut self, pattern: Pattern, claims: bool) -> Result<Option<(Op, Completion)>, Refusal> {
        let op = self.pool.take(Role::Peek, 0);
        let outcome = self.provider.peek(pattern, claims, op).and_then(|()| {
            while self.pool[op].role == Role::Peek {
                self.progress();
            }
            match self.pool[op].event {
                Event { error: 0, completion, .. } => Ok(completion),
                Event { error, .. } => Err(Refusal::of(error)),
            }
        });
        match outcome {
            Ok(found) => Ok(Some((op, Completion { flags: RECEIVED | found.flags & HAS_DATA, buffer: 0, ..found }))),
            Err(refusal) => {
                self.pool.free(op);
                if refusal == Refusal::of(libc::ENOMSG) { Ok(None) } else { Err(refusal) }
            }
        }
    }
}
