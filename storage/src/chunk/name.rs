//! A chunk's name, by which it can be put into an image again without its bytes.

use super::{Digest, is_zero};
use serde::{Deserialize, Serialize};

/// Stands for the bytes of at most one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ChunkName {
    pub(crate) length: u32,
    /// This is `None` if the bytes are all zero.
    pub(crate) digest: Option<Digest>,
}

impl ChunkName {
    /// Hashes `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self { length: bytes.len() as u32, digest: (!is_zero(bytes)).then(|| Digest::of_chunk(bytes)) }
    }

    pub fn is_zero(&self) -> bool {
        self.digest.is_none()
    }
}

/// Bytes that have been hashed.
#[derive(Clone, Copy, Debug)]
pub struct HashedChunk<'a> {
    pub(crate) bytes: &'a [u8],
    name: ChunkName,
}

impl<'a> HashedChunk<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, name: ChunkName::of(bytes) }
    }

    pub fn name(&self) -> ChunkName {
        self.name
    }
}
