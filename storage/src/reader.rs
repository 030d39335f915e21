//! Reads one node's image.

use crate::{
    Error, Extent, ImageId, NodeImage, Result, Store,
    buffer::Buffer,
    chunk::{self, Digest},
    index::{Chunk, Index},
    lock,
    pack::Pack,
    read_ahead::{DEPTH, ReadAhead},
};
use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
};

/// The longest stream that [`ImageReader::read_all`] takes into memory.
const READ_ALL_LIMIT: u64 = 1 << 30;

/// Runs a few threads from the first long stream that is read until it is dropped.
pub struct ImageReader {
    pub(crate) index: Index,
    name: String,
    /// By extent's position.
    chunks: Arc<[Option<Chunk>]>,
    /// The position after each stream's last extent.
    stream_ends: Vec<usize>,
    /// The places that may hold a copy, nearest first.
    copies: Arc<[Packs]>,
    ahead: ReadAhead,
}

/// The open packs of one store.
struct Packs {
    store: Store,
    open: Mutex<HashMap<ImageId, Arc<Pack>>>,
    damaged: Mutex<HashSet<ImageId>>,
}

impl Packs {
    fn get(&self, id: ImageId) -> Result<Arc<Pack>> {
        let mut open = lock(&self.open);
        if let Some(pack) = open.get(&id) {
            return Ok(pack.clone());
        }
        let pack = Arc::new(Pack::open(&self.store, id)?);
        open.insert(id, pack.clone());
        Ok(pack)
    }

    fn lacks(&self, chunk: Chunk) -> Error {
        self.store.damaged(&chunk.pack.pack(), "it lacks a chunk that the checkpoint needs")
    }

    fn check(&self, chunk: Chunk) -> Result<()> {
        self.get(chunk.pack)?.table.contains_key(&chunk.digest).then_some(()).ok_or_else(|| self.lacks(chunk))
    }

    /// Reads the stored form, and returns its offset.
    fn fetch(&self, chunk: Chunk, into: &mut Buffer) -> Result<u64> {
        let pack = self.get(chunk.pack)?;
        let span = pack.table.get(&chunk.digest).ok_or_else(|| self.lacks(chunk))?;
        pack.source.read(span.offset, span.length as usize, into).map_err(self.store.unreadable(&chunk.pack.pack()))?;
        Ok(span.offset)
    }

    fn read(&self, chunk: Chunk, stored: &mut Buffer, into: &mut [u8]) -> Result<()> {
        let mut read = || match self.fetch(chunk, stored)? {
            _ if unpack(chunk, stored, into) => Ok(()),
            offset => {
                let cause = format!("the chunk at byte {offset} fails its SHA-256 check");
                Err(self.store.damaged(&chunk.pack.pack(), &cause))
            }
        };
        read().or_else(|error| {
            if lock(&self.damaged).contains(&chunk.pack) {
                return Err(error);
            }
            // A prune may have rewritten the pack since it was opened.
            lock(&self.open).remove(&chunk.pack);
            read().inspect_err(|error| {
                if error.is_damage() && lock(&self.damaged).insert(chunk.pack) {
                    self.store.mark(chunk.pack, error);
                }
            })
        })
    }
}

fn unpack(chunk: Chunk, stored: &[u8], into: &mut [u8]) -> bool {
    chunk::decode(stored, into).is_some() && Digest::of_chunk(into) == chunk.digest
}

/// The first success, or else the last copy's error, unless only an earlier one is more than damage.
fn nearest<P, T>(places: &[P], mut attempt: impl FnMut(&P) -> Result<T>) -> Result<T> {
    let (first, others) = places.split_first().expect("an image is read from at least one place");
    others.iter().fold(attempt(first), |result, place| {
        result.or_else(|earlier| attempt(place).map_err(|later| if earlier.is_damage() { later } else { earlier }))
    })
}

impl Store {
    /// Fails at once if a file of the image is missing or cut short.
    pub fn reader(&self, image: &NodeImage) -> Result<ImageReader> {
        ImageReader::new(std::slice::from_ref(self), image)?.checked()
    }
}

impl ImageReader {
    pub(crate) fn new(stores: &[Store], image: &NodeImage) -> Result<Self> {
        let (index, store) = nearest(stores, |store| Ok((store.index(image)?, store.clone())))?;
        let name = store.name(&image.id.map(|id| id.index()).unwrap_or_default());
        let copies: Arc<[_]> = stores
            .iter()
            .map(|store| Packs { store: store.clone(), open: Mutex::default(), damaged: Mutex::default() })
            .collect();
        let chunks: Arc<[_]> = index.extents().map(|extent| extent.chunk).collect();
        let stream_ends = index.streams.values().filter_map(|extents| Some(extents.last()?.position + 1)).collect();
        // A request to S3 takes long whatever its size, so many must be under way.
        let threads = if store.location().directory().is_some() { 6 } else { 32 };
        let (wanted, sources) = (chunks.clone(), copies.clone());
        let fetch = move |position: usize, into: &mut Buffer| {
            wanted[position].is_some_and(|chunk| sources.iter().any(|packs| packs.fetch(chunk, into).is_ok()))
        };
        Ok(Self {
            index,
            name,
            ahead: ReadAhead::new(chunks.len(), threads, Box::new(fetch)),
            chunks,
            stream_ends,
            copies,
        })
    }

    pub(crate) fn checked(self) -> Result<Self> {
        self.index.chunks().try_for_each(|chunk| nearest(&self.copies, |packs| packs.check(chunk)))?;
        Ok(self)
    }

    pub fn streams(&self) -> Vec<&str> {
        self.index.streams.keys().map(String::as_str).collect()
    }

    /// By offset.
    pub fn extents(&self, stream: &str) -> Result<&[Extent]> {
        let missing = || Error::Damaged { file: self.name.clone(), cause: format!("it has no stream {stream:?}") };
        self.index.streams.get(stream).map(Vec::as_slice).ok_or_else(missing)
    }

    /// Checked against its SHA-256. `into` has the extent's length. For any number of threads;
    /// fastest when each stream is read roughly in order.
    pub fn read(&self, extent: &Extent, into: &mut [u8]) -> Result<()> {
        if into.len() != extent.length() {
            return Err(Error::Refused(format!("{} bytes were asked of an extent of {}", into.len(), extent.length)));
        }
        let Some(chunk) = extent.chunk else {
            into.fill(0);
            return Ok(());
        };
        let (mut stored, fetched) = self.ahead.take(extent.position, self.following(extent));
        let result = match fetched && unpack(chunk, &stored, into) {
            true => Ok(()),
            false => nearest(&self.copies, |packs| packs.read(chunk, &mut stored, into)),
        };
        self.ahead.give_back(stored);
        result
    }

    /// Whether `data` is what the extent holds, going by its digest. Reads nothing.
    pub fn matches(&self, extent: &Extent, data: &[u8]) -> bool {
        data.len() == extent.length()
            && extent.chunk.map_or_else(|| chunk::is_zero(data), |chunk| chunk.digest == Digest::of_chunk(data))
    }

    /// The positions of the next chunks of the same stream.
    fn following(&self, extent: &Extent) -> impl Iterator<Item = usize> {
        let next_stream = self.stream_ends.partition_point(|end| *end <= extent.position);
        let end = self.stream_ends.get(next_stream).copied().unwrap_or_default();
        (extent.position + 1..end).take(DEPTH).filter(|position| self.chunks[*position].is_some())
    }

    /// A whole small stream, with zeros in its gaps.
    pub fn read_all(&self, stream: &str) -> Result<Vec<u8>> {
        let extents = self.extents(stream)?;
        let length = extents.last().map_or(0, Extent::end);
        if length > READ_ALL_LIMIT {
            let cause = format!("its stream {stream:?} has {length} bytes, over the limit of 1 GiB for such a record");
            return Err(Error::Damaged { file: self.name.clone(), cause });
        }
        let mut bytes = vec![0; length as usize];
        for extent in extents.iter().filter(|extent| !extent.is_zero()) {
            self.read(extent, &mut bytes[extent.offset as usize..][..extent.length()])?;
        }
        Ok(bytes)
    }
}

impl std::fmt::Debug for ImageReader {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "ImageReader({})", self.name)
    }
}
