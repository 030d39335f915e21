//! The record whose presence makes a checkpoint exist.

use crate::{
    chunk::Digest,
    envelope::{self, Flaw, Magic},
};
use serde::{Deserialize, Serialize};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub(crate) const MAGIC: Magic = b"CKPTMANI";

/// One try at one checkpoint number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Attempt {
    pub num: u64,
    pub generation: u64,
    pub serial: u64,
}

/// Names the files that one node wrote in one attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ImageId {
    pub attempt: Attempt,
    pub node: u32,
}

/// One checkpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub num: u64,
    pub parent: Option<u64>,
    pub time: SystemTime,
    pub ranks: u32,
    pub memory_bytes: u64,
    pub pause_seconds: f64,
    /// Opaque.
    #[serde(with = "serde_bytes")]
    pub job: Vec<u8>,
    /// By node index.
    pub nodes: Vec<NodeImage>,
}

/// A small handle on one node's stored streams, whatever their size. The default has no streams.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeImage {
    /// Newly written.
    pub stored_bytes: u64,
    pub id: Option<ImageId>,
    pub index_sha256: Digest,
    /// How many nodes' own disks held the image when it was committed. With none, the prefix did.
    pub local_copies: u8,
}

impl Manifest {
    /// Newly written.
    pub fn stored_bytes(&self) -> u64 {
        self.nodes.iter().fold(0, |sum, node| sum.saturating_add(node.stored_bytes))
    }

    pub(crate) fn decode(num: u64, bytes: &[u8]) -> Result<Self, Flaw> {
        let manifest: Self = envelope::unseal(MAGIC, bytes)?;
        manifest.check(num)?;
        Ok(manifest)
    }

    /// A checksum proves nothing about who wrote the file, so values that would trip a reader are refused.
    pub(crate) fn check(&self, num: u64) -> Result<(), &'static str> {
        const YEAR_9000: Duration = Duration::from_secs(7030 * 365 * 86_400);
        if self.num != num || self.nodes.iter().filter_map(|node| node.id).any(|id| id.attempt.num > num) {
            Err("it describes another checkpoint")
        } else if !self.time.duration_since(UNIX_EPOCH).is_ok_and(|age| age < YEAR_9000) {
            Err("its time is out of range")
        } else if !(0.0..1e9).contains(&self.pause_seconds) {
            Err("its pause is out of range")
        } else {
            Ok(())
        }
    }
}
