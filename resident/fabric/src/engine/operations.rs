//! The engine's record of each operation that the provider has been given.

use super::provider::{Buffer, Context, Event, Pattern};
use ckpt_abi::fabric::EndpointId;
use std::{mem::MaybeUninit, ptr::NonNull};

const SLOTS_PER_BLOCK: usize = 128;

/// What an operation is for, and so what its completion leads to. The first two need no more than passing on.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
#[repr(u64)]
pub enum Role {
    Send = 0,
    Receive = 1,
    #[default]
    Free,
    /// A send that a round may offer to its receiver.
    LargeSend,
    /// A send of which the program hears nothing.
    SilentSend,
    /// The last packet of an untagged message.
    UntaggedSend,
    /// A packet that must arrive before a newly opened endpoint counts as connected.
    TrialSend,
    /// A receive that the provider does not have, as there is no route to its source.
    UnpostedReceive,
    /// A receive that the program has asked to cancel.
    CancelledReceive,
    /// A receive of a claimed message, straight into the program's buffer.
    ClaimedReceive,
    /// A receive of bytes that a peer has been asked for.
    ReplyReceive,
    /// A receive into the inbox.
    PacketReceive,
    Peek,
    /// A receive of a claimed message into `bytes`.
    Pull,
    /// A pull that a receive of the program's has matched meanwhile.
    AwaitedPull,
    /// A peek or a pull is over, and its result is in `event`.
    Finished,
}

#[derive(Debug, Default)]
pub struct Operation {
    pub role: Role,
    pub context: Context,
    pub buffer: Buffer,
    pub pattern: Pattern,
    /// Operations are numbered in the order of posting.
    pub number: u64,
    pub peer: Option<EndpointId>,
    /// The completion that has come, or the one that the program is to get.
    pub event: Event,
    pub bytes: Vec<u8>,
}

#[repr(C)]
struct Slot {
    /// The provider may use this, by libfabric's `FI_CONTEXT2` mode.
    scratch: MaybeUninit<[u64; 8]>,
    operation: Operation,
    next_free: Option<Op>,
}

/// Stands for an operation of one [`Pool`]. It is the context that the provider gets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Op(NonNull<Slot>);

impl Op {
    pub fn as_context(self) -> Context {
        self.0.as_ptr().expose_provenance()
    }

    pub fn from_context(context: Context) -> Option<Self> {
        NonNull::new(std::ptr::with_exposed_provenance_mut(context)).map(Self)
    }
}

/// Keeps operations at fixed addresses.
#[derive(Default)]
pub struct Pool {
    first_free: Option<Op>,
    blocks: Vec<NonNull<[Slot]>>,
}

impl Pool {
    /// The operation's other fields have whatever an earlier one left, but `peer` and `bytes` are empty.
    pub fn take(&mut self, role: Role, context: Context) -> Op {
        loop {
            match self.try_take(role, context) {
                Some(op) => return op,
                None => self.grow(),
            }
        }
    }

    /// Does as [`Self::take`], unless that would need more memory.
    #[inline(always)]
    pub fn try_take(&mut self, role: Role, context: Context) -> Option<Op> {
        let op = self.first_free?;
        self.first_free = *self.next_free(op);
        self[op].role = role;
        self[op].context = context;
        Some(op)
    }

    /// Frees an operation whose `peer` and `bytes` are empty.
    #[inline(always)]
    pub fn free_plain(&mut self, op: Op) {
        self[op].role = Role::Free;
        *self.next_free(op) = self.first_free;
        self.first_free = Some(op);
    }

    /// Frees any operation, and returns what it held.
    pub fn free(&mut self, op: Op) -> Operation {
        let operation = std::mem::take(&mut self[op]);
        self.free_plain(op);
        operation
    }

    /// Gives `op` some bytes to keep, and returns them as a buffer.
    pub fn attach_bytes(&mut self, op: Op, bytes: Vec<u8>) -> Buffer {
        let kept = &mut self[op].bytes;
        *kept = bytes;
        // SAFETY: the bytes stay where they are until the operation is freed.
        unsafe { Buffer::new(kept.as_mut_ptr(), kept.len()) }
    }

    pub fn in_use(&self) -> impl Iterator<Item = Op> {
        let slots = |block: &NonNull<[Slot]>| {
            // SAFETY: each block has this many slots.
            std::array::from_fn::<_, SLOTS_PER_BLOCK, _>(|index| Op(unsafe { block.cast().add(index) }))
        };
        self.blocks.iter().flat_map(slots).filter(|&op| self[op].role != Role::Free)
    }

    #[inline(always)]
    fn next_free(&mut self, op: Op) -> &mut Option<Op> {
        // SAFETY: the slot lives as long as the pool, which is borrowed.
        unsafe { &mut (*op.0.as_ptr()).next_free }
    }

    fn grow(&mut self) {
        let empty = || Slot { scratch: MaybeUninit::zeroed(), operation: Operation::default(), next_free: None };
        let block = NonNull::from(Vec::from_iter(std::iter::repeat_with(empty).take(SLOTS_PER_BLOCK)).leak());
        self.blocks.push(block);
        for index in (0..SLOTS_PER_BLOCK).rev() {
            // SAFETY: the block has this many slots.
            self.free_plain(Op(unsafe { block.cast().add(index) }));
        }
    }
}

impl std::ops::Index<Op> for Pool {
    type Output = Operation;

    #[inline(always)]
    fn index(&self, op: Op) -> &Operation {
        // SAFETY: the slot lives as long as the pool, which is borrowed. The provider writes only its scratch.
        unsafe { &(*op.0.as_ptr()).operation }
    }
}

impl std::ops::IndexMut<Op> for Pool {
    #[inline(always)]
    fn index_mut(&mut self, op: Op) -> &mut Operation {
        // SAFETY: as above.
        unsafe { &mut (*op.0.as_ptr()).operation }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for block in &self.blocks {
            // SAFETY: `grow` has leaked it from a vector of just this length.
            drop(unsafe { Box::from_raw(block.as_ptr()) });
        }
    }
}
