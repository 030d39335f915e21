//! What the engine needs of a real endpoint, and the values that pass through both.

use super::operations::Op;
use ckpt_abi::fabric::Name;
use std::{mem::MaybeUninit, num::NonZeroIsize, ptr, slice};

/// An index into an address vector, the program's or the provider's.
pub type Address = u64;
/// The source of a receive that takes any.
pub const ANY: Address = u64::MAX;

/// Every provider takes a message of this length. Soft-RoCE takes no more.
pub const CHUNK_BYTES: usize = if cfg!(test) { 100 << 10 } else { 8 << 20 };

/// The program's own pointer for an operation, which comes back in its completion.
pub type Context = usize;

/// Why an operation was not posted: minus an errno, as libfabric returns it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Refusal(pub NonZeroIsize);

impl Refusal {
    /// The caller is to poll and try again.
    pub const AGAIN: Self = Self::of(libc::EAGAIN);

    pub const fn of(errno: i32) -> Self {
        Self(NonZeroIsize::new(-(errno as isize)).unwrap())
    }
}

pub type Posted = Result<(), Refusal>;

/// Memory that an operation reads or writes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    address: usize,
    length: usize,
}

impl Buffer {
    /// # Safety
    /// The memory must stay valid, and be left alone, until the operation that is given it is over.
    pub unsafe fn new<T>(start: *const T, length: usize) -> Self {
        Self { address: start.expose_provenance(), length }
    }

    pub fn start<T>(self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.address)
    }

    pub fn len(self) -> usize {
        self.length
    }

    /// The part from `offset` on that has at most `length` bytes.
    pub fn part(self, offset: usize, length: usize) -> Self {
        let offset = offset.min(self.length);
        Self { address: self.address + offset, length: length.min(self.length - offset) }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the caller of `new` vouches for the memory. An empty buffer may be null.
        if self.length == 0 { &[] } else { unsafe { slice::from_raw_parts(self.start(), self.length) } }
    }

    /// Copies in as much of `bytes` as fits.
    pub fn fill(self, bytes: &[u8]) {
        // SAFETY: the caller of `new` vouches for the memory, and `bytes` are not part of it.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.start(), bytes.len().min(self.length)) }
    }
}

/// This has the layout of libfabric's `fi_cq_tagged_entry`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Completion {
    pub context: Context,
    pub flags: u64,
    pub length: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
}

/// The end of an operation, good or bad.
#[derive(Clone, Copy, Debug, Default)]
pub struct Event {
    pub completion: Completion,
    /// An errno, or 0.
    pub error: i32,
    /// How many bytes of a truncated message did not fit.
    pub overflow: usize,
}

impl Event {
    pub fn done(context: Context, flags: u64) -> Self {
        Self::failed(context, flags, 0)
    }

    pub fn failed(context: Context, flags: u64, error: i32) -> Self {
        Self { completion: Completion { context, flags, ..Completion::default() }, error, overflow: 0 }
    }

    pub fn with_context(self, context: Context) -> Self {
        Self { completion: Completion { context, ..self.completion }, ..self }
    }
}

/// How a provider reaches a peer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    At(Address),
    /// The peer did not take part in the last restart.
    Gone,
    /// The peer has opened another provider.
    Foreign,
}

/// Which tagged messages a receive takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pattern {
    pub from: Address,
    pub tag: u64,
    /// The bits of the tag that may differ.
    pub ignore: u64,
}

/// A reliable endpoint that matches the messages of one sender in order. Completions give an [`Op`] as their context.
pub trait Provider {
    /// The longest message that [`Self::inject`] takes.
    fn inject_bytes(&self) -> usize;
    /// The longest message that [`Self::send`] takes.
    fn message_bytes(&self) -> usize;
    /// The bits that a tag may have.
    fn tag_mask(&self) -> u64;
    fn insert(&mut self, names: &[Name]) -> Vec<Route>;

    /// Sends a message at once, with no completion.
    fn inject(&mut self, to: Address, tag: u64, data: Option<u64>, buffer: Buffer) -> Posted;
    fn send(&mut self, to: Address, tag: u64, data: Option<u64>, buffer: Buffer, op: Op) -> Posted;
    fn receive(&mut self, pattern: Pattern, buffer: Buffer, op: Op) -> Posted;
    /// Looks for an unexpected message, and completes with its envelope or with `ENOMSG`.
    /// A message that it `claims` can be received only by [`Self::receive_claimed`], with the same `op`.
    fn peek(&mut self, pattern: Pattern, claims: bool, op: Op) -> Posted;
    fn receive_claimed(&mut self, pattern: Pattern, buffer: Buffer, op: Op) -> Posted;
    fn send_untagged(&mut self, to: Address, buffer: Buffer, op: Op) -> Posted;
    fn receive_untagged(&mut self, buffer: Buffer, op: Op) -> Posted;
    fn cancel(&mut self, op: Op);

    /// Fills the start of `completions`, and returns how many that is. It is refused while a failure comes first.
    fn poll(&mut self, completions: &mut [MaybeUninit<Completion>]) -> Result<usize, Refusal>;
    /// Takes one completion or failure, with the source of a message if that is known.
    fn next_event(&mut self) -> Option<(Event, Option<Address>)>;
}
