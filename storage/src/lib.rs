//! The checkpoint store: byte streams and an opaque job record in, durable checkpoints out.
//! Every call blocks, and every type is `Send + Sync`.
//!
//! A node's streams are cut into chunks, named by their digest. New chunks go into the node's
//! *pack*, and its *index* says which pack holds each chunk of each stream. The *manifest* names
//! every node's index by its SHA-256. They are made durable in that order and removed in the
//! reverse one, so a crash at any instant leaves every listed checkpoint whole.
//!
//! The stored form of these files is in `ckpt_format::store`.

// Only `sys` and the vector code in `chunk` may use `unsafe`.
#![deny(unsafe_code)]

mod backend;
mod buffer;
mod chunk;
mod command;
mod compat;
mod error;
mod index;
mod lease;
mod location;
mod manifest;
mod names;
mod pack;
mod prune;
mod quota;
mod read_ahead;
mod reader;
mod store;
mod sys;
mod tier;
mod undo;
mod verify;
mod writer;

pub use backend::disk::sync_folder;
pub use chunk::{ChunkName, HashedChunk, is_zero};
pub use error::{Error, Result};
pub use index::Extent;
pub use lease::{Holder, LEASE_LIFETIME, Lease};
pub use location::Location;
pub use manifest::{Attempt, ImageId, Manifest, NodeImage};
pub use prune::Pruned;
pub use reader::ImageReader;
pub use store::Store;
pub use tier::{Channel, Level, LocalTier, Progress};
pub use undo::{EpochStore, Log, LogWriter};
pub use verify::{Damage, Verifier};
pub use writer::{ChunkClaims, ImageWriter};

/// Chunks are cut at multiples of this in a stream's offsets. A changed block of 1 MiB that is not
/// aligned costs five chunks; with larger ones it would cost twice its size.
pub const CHUNK_BYTES: usize = 256 << 10;

/// Nothing in this crate is left half changed by a panic, so a poisoned lock is as good as any.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[cfg(test)]
mod tests;
