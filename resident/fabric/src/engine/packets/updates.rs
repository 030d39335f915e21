//! Writes and atomic operations on a peer's registered memory. The peer's engine makes them, and confirms each.

use super::format::{Control, Source};
use super::reads::Ending;
use crate::engine::provider::{Address, Buffer, Context, Event, Posted, Provider, Refusal};
use crate::engine::{Engine, regions};
use crate::libfabric::flags::UPDATED;
use ckpt_abi::fabric::{EndpointId, Name};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

/// A longer write does not travel in its packet. The peer reads it.
const MOST_INLINE_BYTES: usize = 16 << 10;

/// A place in a registered region.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Target {
    pub key: u64,
    pub offset: u64,
}

/// What is done to an unsigned word, with an operand.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Atomic {
    Add,
    Min,
    Max,
    And,
    Or,
    Xor,
    LogicalAnd,
    LogicalOr,
    LogicalXor,
    Swap,
    /// Swaps only a word that has this value.
    CompareSwap(u64),
}

impl Atomic {
    fn combine(self, word: u64, operand: u64) -> u64 {
        match self {
            Self::Add => word.wrapping_add(operand),
            Self::Min => word.min(operand),
            Self::Max => word.max(operand),
            Self::And => word & operand,
            Self::Or => word | operand,
            Self::Xor => word ^ operand,
            Self::LogicalAnd => (word != 0 && operand != 0).into(),
            Self::LogicalOr => (word != 0 || operand != 0).into(),
            Self::LogicalXor => ((word != 0) != (operand != 0)).into(),
            Self::CompareSwap(expected) if word != expected => word,
            Self::Swap | Self::CompareSwap(_) => operand,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Update {
    sender: Name,
    number: u64,
    target: Target,
    length: u64,
    change: Change,
}

#[derive(Debug, Serialize, Deserialize)]
enum Change {
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The bytes are in the sender's region with this key.
    FromRegion(u64),
    Atomic(Atomic, u64),
}

/// The answer to an [`Update`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Confirmation {
    number: u64,
    error: i32,
    /// The word that an atomic operation has found.
    former: u64,
}

struct Unconfirmed {
    context: Context,
    /// The former word goes here.
    result: Buffer,
    /// The region that was registered for the peer to read.
    region: Option<u64>,
}

#[derive(Default)]
pub struct Updates(BTreeMap<u64, Unconfirmed>);

impl<P: Provider> Engine<P> {
    pub fn write(&mut self, to: Address, target: Target, buffer: Buffer, context: Context) -> Posted {
        let peer = self.peers.id_of(to).ok_or(Refusal::of(libc::EINVAL))?;
        let region = (buffer.len() > MOST_INLINE_BYTES).then(|| regions::register(buffer));
        let change = region.map_or_else(|| Change::Bytes(buffer.bytes().to_vec()), Change::FromRegion);
        self.send_update(
            peer,
            target,
            buffer.len(),
            change,
            Unconfirmed { context, result: Buffer::default(), region },
        );
        Ok(())
    }

    /// Changes a word as long as `operand`, and puts its former value into `result`.
    pub fn change_word(
        &mut self,
        to: Address,
        target: Target,
        atomic: Atomic,
        operand: &[u8],
        result: Buffer,
        context: Context,
    ) -> Posted {
        let peer = self.peers.id_of(to).ok_or(Refusal::of(libc::EINVAL))?;
        let change = Change::Atomic(atomic, word_of(operand));
        self.send_update(peer, target, operand.len(), change, Unconfirmed { context, result, region: None });
        Ok(())
    }

    pub(super) fn take_update(&mut self, Update { sender, number, target, length, change }: Update) {
        self.peers.learn(&[sender], &mut self.provider);
        let memory = regions::find(target.key).part(target.offset as usize, length as usize);
        let outcome = match change {
            _ if memory.len() as u64 != length => Err(libc::EKEYREJECTED),
            Change::Bytes(bytes) => {
                memory.fill(&bytes);
                Ok(0)
            }
            Change::FromRegion(key) => {
                return self.start_read(
                    sender.id(),
                    Source::Region { key, offset: 0 },
                    memory,
                    Ending::Confirm(number),
                );
            }
            Change::Atomic(atomic, operand) => apply(atomic, operand, memory).ok_or(libc::EINVAL),
        };
        self.confirm(sender.id(), number, outcome);
    }

    pub(super) fn confirm(&mut self, to: EndpointId, number: u64, outcome: Result<u64, i32>) {
        let confirmation = Confirmation { number, error: outcome.err().unwrap_or(0), former: outcome.unwrap_or(0) };
        self.send_control(to, &Control::Confirm(confirmation));
    }

    pub(super) fn take_confirmation(&mut self, Confirmation { number, error, former }: Confirmation) {
        let Some(update) = self.packets.updates.0.remove(&number) else { return };
        update.region.into_iter().for_each(regions::unregister);
        update.result.fill(&former.to_le_bytes());
        self.report(Event::failed(update.context, UPDATED, error));
    }

    fn send_update(&mut self, to: EndpointId, target: Target, length: usize, change: Change, unconfirmed: Unconfirmed) {
        let number = self.next_number();
        self.packets.updates.0.insert(number, unconfirmed);
        self.send_control(
            to,
            &Control::Update(Update { sender: self.name, number, target, length: length as u64, change }),
        );
        self.flush_outbox();
    }
}

/// Reads a word of up to 8 bytes.
pub fn word_of(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

/// Returns the former value, unless `word` is no aligned word of 4 or 8 bytes.
fn apply(atomic: Atomic, operand: u64, word: Buffer) -> Option<u64> {
    let combine = |word: u64| Some(atomic.combine(word, operand));
    // SAFETY: the memory is registered, and is an aligned word of the type's size.
    unsafe {
        match word.len() {
            4 if word.start::<u32>().is_aligned() => {
                let combine = |word: u32| combine(word.into()).map(|new| new as u32);
                AtomicU32::from_ptr(word.start()).fetch_update(SeqCst, SeqCst, combine).ok().map(u64::from)
            }
            8 if word.start::<u64>().is_aligned() => {
                AtomicU64::from_ptr(word.start()).fetch_update(SeqCst, SeqCst, combine).ok()
            }
            _ => None,
        }
    }
}
