//! The checkpoint store: byte streams and an opaque job record in, durable checkpoints out.
//! Every call blocks, and every type is `Send + Sync`.
#![allow(unused, missing_docs)]
// CONTRACT: the owner replaces this file, keeping these names and signatures.

use serde::{Deserialize, Serialize};
use std::{
    ffi::{OsStr, OsString},
    time::{Duration, SystemTime},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the prefix is in use by {0:?}")]
    Leased(Box<Holder>),
    #[error("lease lost")]
    LeaseLost,
}
pub type Result<T> = std::result::Result<T, Error>;

/// Chunks are cut at multiples of this in a stream's offsets.
pub const CHUNK_BYTES: usize = 1 << 20;

/// An absolute directory or `s3://bucket/path`. Carries all that a proxy on another host needs
/// to open it (S3 endpoint and keys too); `Display` and `Debug` show no secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Location;
impl Location {
    pub fn parse(text: &OsStr) -> Result<Self> {
        unimplemented!()
    }
    /// `None` for S3.
    pub fn directory(&self) -> Option<&std::path::Path> {
        unimplemented!()
    }
}
impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        unimplemented!()
    }
}

#[derive(Clone, Debug)]
pub struct Store;
impl Store {
    /// Makes the prefix (private to its owner) if need be, and proves that it can be written.
    pub fn create(location: &Location) -> Result<Self> {
        unimplemented!()
    }
    /// Changes nothing. Another user's prefix is refused unless `trust_owner`.
    pub fn open(location: &Location, trust_owner: bool) -> Result<Self> {
        unimplemented!()
    }
    pub fn location(&self) -> &Location {
        unimplemented!()
    }
    /// The numbers that have a manifest, whole or not, oldest first.
    pub fn numbers(&self) -> Result<Vec<u64>> {
        unimplemented!()
    }
    pub fn manifest(&self, num: u64) -> Result<Manifest> {
        unimplemented!()
    }
    /// `None` where there is no such limit to ask for.
    pub fn free_bytes(&self) -> Result<Option<u64>> {
        unimplemented!()
    }
    /// `contact` is kept in the lease for `holder` to return. Takes over from a dead holder.
    pub fn acquire(&self, contact: Vec<u8>) -> Result<Lease> {
        unimplemented!()
    }
    /// The live holder, if any.
    pub fn holder(&self) -> Result<Option<Holder>> {
        unimplemented!()
    }
    /// On a node: fails unless this host sees the same prefix as the lease's holder.
    pub fn check_shared(&self, generation: u64) -> Result<()> {
        unimplemented!()
    }
    /// `base` is this node's image in the previous checkpoint: its chunks are not written again.
    pub fn writer(&self, attempt: Attempt, node: u32, base: Option<&NodeImage>) -> Result<ImageWriter> {
        unimplemented!()
    }
    pub fn reader(&self, image: &NodeImage) -> Result<ImageReader> {
        unimplemented!()
    }
    /// Reads everything of one checkpoint; `progress` is told of each stretch of bytes.
    pub fn verify(&self, num: u64, progress: &(dyn Fn(u64) + Sync)) -> Result<Vec<Damage>> {
        unimplemented!()
    }
    /// Small named files beside the checkpoints, replaced atomically.
    pub fn put_note(&self, name: &str, bytes: &[u8]) -> Result<()> {
        unimplemented!()
    }
    pub fn note(&self, name: &str) -> Result<Option<Vec<u8>>> {
        unimplemented!()
    }
    pub fn append_note(&self, name: &str, bytes: &[u8]) -> Result<()> {
        unimplemented!()
    }
}

#[derive(Clone, Debug)]
pub struct Damage {
    pub file: String,
    pub cause: String,
}

#[derive(Clone, Debug)]
pub struct Holder {
    pub host: String,
    pub pid: u32,
    pub generation: u64,
    pub contact: Vec<u8>,
    pub expires: SystemTime,
}

/// Renews itself on a thread, and is released when dropped.
#[derive(Debug)]
pub struct Lease;
impl Lease {
    pub fn generation(&self) -> u64 {
        unimplemented!()
    }
    pub fn is_lost(&self) -> bool {
        unimplemented!()
    }
    /// The next checkpoint number: none that was ever committed is used again, pruned or not.
    pub fn begin(&self) -> Result<Attempt> {
        unimplemented!()
    }
    /// Writes the manifest. Once this returns the checkpoint is durable.
    pub fn commit(&self, attempt: Attempt, manifest: &Manifest) -> Result<()> {
        unimplemented!()
    }
    /// Removes what a failed round left.
    pub fn abandon(&self, attempt: Attempt) -> Result<()> {
        unimplemented!()
    }
    /// Keeps the newest `keep` checkpoints; returns the numbers removed.
    pub fn retain(&self, keep: usize) -> Result<Vec<u64>> {
        unimplemented!()
    }
}

/// One try at one checkpoint number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub num: u64,
    pub generation: u64,
    pub serial: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub num: u64,
    pub parent: Option<u64>,
    pub time: SystemTime,
    pub ranks: u32,
    pub memory_bytes: u64,
    pub pause_seconds: f64,
    /// Opaque.
    pub job: Vec<u8>,
    /// By node index.
    pub nodes: Vec<NodeImage>,
}
impl Manifest {
    /// Newly written.
    pub fn stored_bytes(&self) -> u64 {
        unimplemented!()
    }
}

/// A small handle on one node's stored streams, whatever their size.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeImage {
    pub stored_bytes: u64,
}

/// Dropping it unfinished removes what it wrote.
#[derive(Debug)]
pub struct ImageWriter;
impl ImageWriter {
    /// Streams are sparse, and come in any order from any number of threads; ranges never overlap.
    /// Hashes and compresses on the calling thread. Empty `data` just makes the stream exist.
    pub fn put(&self, stream: &str, offset: u64, data: &[u8]) -> Result<()> {
        unimplemented!()
    }
    /// Takes the stream of this name over from `base` unread; false if it has no sound one.
    pub fn carry_over(&self, stream: &str) -> bool {
        unimplemented!()
    }
    /// Returns once everything is durable.
    pub fn finish(self) -> Result<NodeImage> {
        unimplemented!()
    }
}

#[derive(Clone, Debug)]
pub struct Extent;
impl Extent {
    pub fn offset(&self) -> u64 {
        unimplemented!()
    }
    /// At most `CHUNK_BYTES`.
    pub fn length(&self) -> usize {
        unimplemented!()
    }
    pub fn is_zero(&self) -> bool {
        unimplemented!()
    }
}

#[derive(Debug)]
pub struct ImageReader;
impl ImageReader {
    pub fn streams(&self) -> Vec<&str> {
        unimplemented!()
    }
    /// By offset.
    pub fn extents(&self, stream: &str) -> Result<&[Extent]> {
        unimplemented!()
    }
    /// Checked against its SHA-256. `into` has the extent's length. For any number of threads.
    pub fn read(&self, extent: &Extent, into: &mut [u8]) -> Result<()> {
        unimplemented!()
    }
    /// A whole small stream.
    pub fn read_all(&self, stream: &str) -> Result<Vec<u8>> {
        unimplemented!()
    }
}
impl Error {
    /// Stored bytes are missing or wrong, so an older checkpoint may still do.
    pub fn is_damage(&self) -> bool {
        unimplemented!()
    }
}
