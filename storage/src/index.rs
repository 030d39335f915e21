//! A node's index: its streams, and the chunk behind each stretch of them.

use crate::{
    CHUNK_BYTES, ImageId,
    chunk::Digest,
    envelope::{self, Flaw, Magic},
};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

pub(crate) const MAGIC: Magic = b"CKPTINDX";

/// A chunk and the image whose pack holds it. Only the pack knows where, so it can be rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Chunk {
    pub pack: ImageId,
    pub digest: Digest,
}

/// A stretch of a stream.
#[derive(Clone, Debug)]
pub struct Extent {
    pub(crate) offset: u64,
    pub(crate) length: u32,
    /// `None` for zeros.
    pub(crate) chunk: Option<Chunk>,
    /// The place among all of the image's extents.
    pub(crate) position: usize,
}

impl Extent {
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// At most `CHUNK_BYTES`.
    pub fn length(&self) -> usize {
        self.length as usize
    }

    pub fn is_zero(&self) -> bool {
        self.chunk.is_none()
    }

    pub(crate) fn end(&self) -> u64 {
        self.offset + u64::from(self.length)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Index {
    pub streams: BTreeMap<String, Vec<Extent>>,
}

/// Offset, length, and the chunk with its pack's place in the list of packs.
pub(crate) type StoredExtent = (u64, u32, Option<(usize, Digest)>);

#[derive(Serialize, Deserialize)]
pub(crate) struct Stored {
    pub packs: Vec<ImageId>,
    pub streams: BTreeMap<String, Vec<StoredExtent>>,
}

impl Index {
    pub fn extents(&self) -> impl Iterator<Item = &Extent> {
        self.streams.values().flatten()
    }

    pub fn chunks(&self) -> impl Iterator<Item = Chunk> {
        self.extents().filter_map(|extent| extent.chunk)
    }

    pub fn packs(&self) -> BTreeSet<ImageId> {
        self.chunks().map(|chunk| chunk.pack).collect()
    }

    /// The name of a stream whose extents are out of order or overlap.
    pub fn disordered_stream(&self) -> Option<&str> {
        let in_order = |extents: &[Extent]| extents.windows(2).all(|pair| pair[0].end() <= pair[1].offset);
        self.streams.iter().find(|(_, extents)| !in_order(extents)).map(|(name, _)| name.as_str())
    }

    pub fn encode(&self) -> Vec<u8> {
        let packs: Vec<_> = self.packs().into_iter().collect();
        let store = |extent: &Extent| {
            let chunk = extent.chunk.map(|chunk| (packs.partition_point(|pack| *pack < chunk.pack), chunk.digest));
            (extent.offset, extent.length, chunk)
        };
        let streams = self.streams.iter().map(|(name, extents)| (name.clone(), extents.iter().map(store).collect()));
        let streams = streams.collect();
        envelope::seal(MAGIC, &Stored { packs, streams })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Flaw> {
        let stored: Stored = envelope::unseal(MAGIC, bytes)?;
        let (mut index, mut position) = (Self::default(), 0);
        for (name, entries) in stored.streams {
            let mut extents = Vec::with_capacity(entries.len());
            for (offset, length, chunk) in entries {
                if length == 0 || length as usize > CHUNK_BYTES || offset.checked_add(length.into()).is_none() {
                    return Err("it holds an impossible length".into());
                }
                let chunk = match chunk {
                    Some((pack, digest)) => {
                        Some(Chunk { pack: *stored.packs.get(pack).ok_or("it refers to an unlisted pack")?, digest })
                    }
                    None => None,
                };
                extents.push(Extent { offset, length, chunk, position });
                position += 1;
            }
            index.streams.insert(name, extents);
        }
        match index.disordered_stream() {
            Some(_) => Err("its extents overlap".into()),
            None => Ok(index),
        }
    }
}
