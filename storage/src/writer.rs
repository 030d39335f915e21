//! Writes one node's image.

use crate::{
    Attempt, CHUNK_BYTES, Error, Extent, ImageId, NodeImage, Result, Store,
    chunk::{self, ChunkName, Digest, HashedChunk},
    index::{Chunk, Index},
    lock,
    pack::{Pack, PackWriter},
};
use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    io,
    sync::{Mutex, OnceLock},
};

/// An image takes chunks from at most this many older packs, so a restart opens few files
/// however long the job has run.
const MAX_OLDER_PACKS: usize = 64;

/// This many chunks are up to 4 GiB, and their names under 1 MiB.
const MAX_NAMES_PER_CLAIM: usize = 1 << 14;

/// Decides which node writes a chunk that several have in one attempt.
pub trait ChunkClaims: Send + Sync {
    /// Returns, for each chunk, the first node that has claimed it.
    fn claim(&self, names: &[ChunkName]) -> Vec<u32>;
}

/// Whether to take chunks from a pack, given how many of them the base uses.
type PackFilter<'a> = &'a dyn Fn(ImageId, &Pack, usize) -> bool;

/// Writes one node's image. Dropping it unfinished removes what it wrote.
pub struct ImageWriter {
    store: Store,
    id: ImageId,
    /// The index of this node's image in the previous checkpoint.
    base: Index,
    /// The base's chunks that can be used again.
    reusable: HashMap<Digest, ImageId>,
    claims: Option<Box<dyn ChunkClaims>>,
    /// The chunks that other nodes have undertaken to write in this attempt.
    left_to_others: Mutex<HashMap<Digest, ImageId>>,
    /// The chunks that some thread has undertaken to write.
    claimed: Mutex<HashSet<Digest>>,
    index: Mutex<Index>,
    pack: Mutex<PackWriter>,
    /// The first failure, which every later call repeats.
    failure: OnceLock<(io::ErrorKind, String)>,
}

impl Store {
    /// Starts an image. `base` is this node's image in the previous checkpoint, whose chunks are not written again.
    pub fn writer(&self, attempt: Attempt, node: u32, base: Option<&NodeImage>) -> Result<ImageWriter> {
        self.filtered_writer(ImageId { attempt, node }, base, &|_, _, _| true)
    }

    /// Like [`Self::writer`], but takes chunks only from those of the base's packs that `may_use` accepts.
    pub(crate) fn filtered_writer(
        &self,
        id: ImageId,
        base: Option<&NodeImage>,
        may_use: PackFilter,
    ) -> Result<ImageWriter> {
        // A base that cannot be read only makes this checkpoint larger.
        let base = base.and_then(|base| self.index(base).ok()).unwrap_or_default();
        let pack = self
            .backend
            .create(&id.pack_key())
            .and_then(PackWriter::new)
            .map_err(self.io_error("write", &id.pack_key()))?;
        Ok(ImageWriter {
            store: self.clone(),
            id,
            reusable: self.reusable_chunks(&base, may_use),
            base,
            claims: None,
            left_to_others: Mutex::default(),
            claimed: Mutex::default(),
            index: Mutex::default(),
            pack: Mutex::new(pack),
            failure: OnceLock::new(),
        })
    }

    /// Finds the base's chunks that are still stored, in packs that are not known to be damaged.
    fn reusable_chunks(&self, base: &Index, may_use: PackFilter) -> HashMap<Digest, ImageId> {
        let mut by_pack = HashMap::<ImageId, (u64, Vec<Digest>)>::new();
        for extent in base.extents() {
            if let Some(Chunk { pack, digest }) = extent.chunk {
                let (bytes, digests) = by_pack.entry(pack).or_default();
                *bytes += u64::from(extent.length);
                digests.push(digest);
            }
        }
        let mut packs: Vec<_> = by_pack.into_iter().collect();
        packs.sort_by_key(|(id, (bytes, _))| (Reverse(*bytes), *id));
        let mut reusable = HashMap::new();
        for (id, (_, digests)) in packs.into_iter().take(MAX_OLDER_PACKS) {
            if let Ok(false) = self.exists(&id.damage_mark_key())
                && let Ok(pack) = Pack::open(self, id)
                && may_use(id, &pack, digests.len())
            {
                let present = digests.into_iter().filter(|digest| pack.table.contains_key(digest));
                reusable.extend(present.map(|digest| (digest, id)));
            }
        }
        reusable
    }
}

impl ImageWriter {
    /// Stores `data` at `offset` of a stream, hashing and compressing on the calling thread. Streams are sparse, and
    /// any number of threads may write in any order, but ranges must not overlap. Empty `data` only creates the stream.
    pub fn put(&self, stream: &str, mut offset: u64, mut data: &[u8]) -> Result<()> {
        self.check()?;
        if offset.checked_add(data.len() as u64).is_none() {
            return Err(Error::Refused(format!("the stream {stream:?} would end beyond the largest offset")));
        }
        if data.is_empty() {
            lock(&self.index).streams.entry(stream.into()).or_default();
        }
        while !data.is_empty() {
            let (piece, rest) = data.split_at(data.len().min(CHUNK_BYTES - offset as usize % CHUNK_BYTES));
            self.put_chunk(stream, offset, HashedChunk::new(piece))?;
            offset += piece.len() as u64;
            data = rest;
        }
        Ok(())
    }

    /// Does as [`Self::put`] for bytes that cross no multiple of the chunk size.
    pub fn put_chunk(&self, stream: &str, offset: u64, hashed: HashedChunk) -> Result<()> {
        self.check()?;
        let data = hashed.bytes;
        if data.is_empty() || offset as usize % CHUNK_BYTES + data.len() > CHUNK_BYTES {
            return Err(Error::Refused(format!("{} bytes at {offset} of {stream:?} are not one chunk", data.len())));
        }
        let name = hashed.name();
        let chunk = name.digest.map(|digest| self.store_chunk(digest, data)).transpose()?;
        self.add_extent(stream, Extent { offset, length: name.length, chunk, position: 0 });
        Ok(())
    }

    /// Whether the chunk need not be written: it is all zeros, the base has it, or it is left to another node.
    pub fn has(&self, name: ChunkName) -> bool {
        name.digest.is_none_or(|digest| self.stored_elsewhere(digest).is_some())
    }

    /// Puts a chunk by its name alone, and returns whether [it could](Self::has).
    #[must_use]
    pub fn put_by_name(&self, stream: &str, offset: u64, name: ChunkName) -> bool {
        let chunk = name.digest.and_then(|digest| self.stored_elsewhere(digest));
        let is_stored = chunk.is_some() || name.digest.is_none();
        if is_stored {
            self.add_extent(stream, Extent { offset, length: name.length, chunk, position: 0 });
        }
        is_stored
    }

    /// Lets [`Self::claim`] leave chunks to other nodes. The image is then whole only once theirs are finished too.
    pub fn share_chunks(&mut self, claims: Box<dyn ChunkClaims>) {
        self.claims = Some(claims);
    }

    pub fn shares_chunks(&self) -> bool {
        self.claims.is_some()
    }

    /// Settles which node writes each of these chunks. The caller must then put them all.
    pub fn claim(&self, mut names: Vec<ChunkName>) {
        let Some(claims) = &self.claims else { return };
        names.retain(|&name| !self.has(name));
        for names in names.chunks(MAX_NAMES_PER_CLAIM) {
            let of_others = names.iter().zip(claims.claim(names)).filter(|(_, node)| *node != self.id.node);
            let packs = of_others.filter_map(|(name, node)| Some((name.digest?, ImageId { node, ..self.id })));
            lock(&self.left_to_others).extend(packs);
        }
    }

    fn stored_elsewhere(&self, digest: Digest) -> Option<Chunk> {
        let in_base = self.reusable.get(&digest).copied();
        let pack = in_base.or_else(|| lock(&self.left_to_others).get(&digest).copied())?;
        Some(Chunk { pack, digest })
    }

    fn add_extent(&self, stream: &str, extent: Extent) {
        lock(&self.index).streams.entry(stream.into()).or_default().push(extent);
    }

    /// The attempt and the node that the image belongs to.
    pub fn id(&self) -> ImageId {
        self.id
    }

    /// Whether the base has this stream, and all of its chunks can be used again.
    pub fn can_carry_over(&self, stream: &str) -> bool {
        let Some(extents) = self.base.streams.get(stream) else { return false };
        let is_reusable = |chunk: Chunk| self.reusable.get(&chunk.digest) == Some(&chunk.pack);
        extents.iter().filter_map(|extent| extent.chunk).all(is_reusable)
    }

    /// Takes a stream over from the base without reading it, and returns whether [it could](Self::can_carry_over).
    pub fn carry_over(&self, stream: &str) -> bool {
        if !self.can_carry_over(stream) {
            return false;
        }
        lock(&self.index).streams.insert(stream.into(), self.base.streams[stream].clone());
        true
    }

    /// Starts `stream` with those chunks of the base's stream `from` that lie below `end`, a multiple of the chunk
    /// size. Returns the offsets of the chunks that cannot be used again, which the caller must put, or `None` if the
    /// base has no such stream.
    pub fn carry_over_start(&self, from: &str, stream: &str, end: u64) -> Option<Vec<u64>> {
        let below_end = self.base.streams.get(from)?.iter().filter(|extent| extent.offset < end);
        let is_reusable = |chunk: Chunk| self.reusable.get(&chunk.digest) == Some(&chunk.pack);
        let (carried, missing): (Vec<Extent>, Vec<Extent>) =
            below_end.cloned().partition(|extent| extent.chunk.is_none_or(is_reusable));
        lock(&self.index).streams.entry(stream.into()).or_default().extend(carried);
        Some(missing.iter().map(Extent::offset).collect())
    }

    /// Writes the index, and returns once the whole image is durable.
    pub fn finish(self) -> Result<NodeImage> {
        self.check()?;
        let Self { store, id, index, pack, .. } = self;
        let mut index = std::mem::take(&mut *lock(&index));
        index.streams.values_mut().for_each(|extents| extents.sort_unstable_by_key(Extent::offset));
        if let Some(stream) = index.disordered_stream() {
            return Err(Error::Refused(format!("parts of the stream {stream:?} were stored twice")));
        }
        let pack = pack.into_inner().unwrap_or_else(|poisoned| poisoned.into_inner());
        let bytes = index.encode();
        let write = || {
            let needed = index.packs().contains(&id);
            let pack_bytes = if needed { pack.finish().map_err(store.io_error("write", &id.pack_key()))? } else { 0 };
            store.write(&id.index_key(), &bytes)?;
            let stored_bytes = pack_bytes + bytes.len() as u64;
            Ok(NodeImage { stored_bytes, id: Some(id), index_sha256: Digest::of_file(&bytes), local_copies: 0 })
        };
        write().inspect_err(|_| {
            let _ = store.remove(&id.index_key()).and_then(|()| store.remove(&id.pack_key()));
        })
    }

    fn store_chunk(&self, digest: Digest, data: &[u8]) -> Result<Chunk> {
        if let Some(chunk) = self.stored_elsewhere(digest) {
            return Ok(chunk);
        }
        let is_new = lock(&self.claimed).insert(digest);
        if is_new {
            chunk::encode(data, |pieces| {
                let mut pack = lock(&self.pack);
                if self.failure.get().is_none()
                    && let Err(error) = pack.add(digest, pieces)
                {
                    let _ = self.failure.set((error.kind(), error.to_string()));
                }
            });
        }
        self.check().map(|()| Chunk { pack: self.id, digest })
    }

    fn check(&self) -> Result<()> {
        match self.failure.get() {
            Some((kind, text)) => {
                Err(self.store.io_error("write", &self.id.pack_key())(io::Error::new(*kind, text.clone())))
            }
            None => Ok(()),
        }
    }
}

impl std::fmt::Debug for ImageWriter {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "ImageWriter({})", self.store.display_path(&self.id.pack_key()))
    }
}
