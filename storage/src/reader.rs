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

/// Reads one node's image. Once a long stream is read, a few threads fetch ahead until the reader is dropped.
pub struct ImageReader {
    pub(crate) index: Index,
    /// The path of the index, for messages.
    name: String,
    /// The chunk of each extent, by the extent's position.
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
    /// The packs in which damage has been found, and which are not opened again.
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

    fn missing_chunk(&self, chunk: Chunk) -> Error {
        self.store.damaged(&chunk.pack.pack_key(), "it lacks a chunk that the checkpoint needs")
    }

    fn check(&self, chunk: Chunk) -> Result<()> {
        let pack = self.get(chunk.pack)?;
        if pack.table.contains_key(&chunk.digest) { Ok(()) } else { Err(self.missing_chunk(chunk)) }
    }

    /// Reads the stored form, and returns its offset.
    fn fetch(&self, chunk: Chunk, into: &mut Buffer) -> Result<u64> {
        let pack = self.get(chunk.pack)?;
        let span = pack.table.get(&chunk.digest).ok_or_else(|| self.missing_chunk(chunk))?;
        pack.source
            .read(span.offset, span.length as usize, into)
            .map_err(self.store.read_error(&chunk.pack.pack_key()))?;
        Ok(span.offset)
    }

    /// Reads, decodes and checks a chunk. `stored` is scratch space.
    fn read_once(&self, chunk: Chunk, stored: &mut Buffer, into: &mut [u8]) -> Result<()> {
        let offset = self.fetch(chunk, stored)?;
        if unpack(chunk, stored, into) {
            return Ok(());
        }
        let cause = format!("the chunk at byte {offset} fails its SHA-256 check");
        Err(self.store.damaged(&chunk.pack.pack_key(), &cause))
    }

    /// Like [`Self::read_once`], but tries again after a failure, and marks the pack if it proves to be damaged.
    fn read(&self, chunk: Chunk, stored: &mut Buffer, into: &mut [u8]) -> Result<()> {
        let first_try = self.read_once(chunk, stored, into);
        if first_try.is_ok() || lock(&self.damaged).contains(&chunk.pack) {
            return first_try;
        }
        // A prune may have rewritten the pack since it was opened.
        lock(&self.open).remove(&chunk.pack);
        self.read_once(chunk, stored, into).inspect_err(|error| {
            if error.is_damage() && lock(&self.damaged).insert(chunk.pack) {
                self.store.mark_damaged(chunk.pack, error);
            }
        })
    }
}

/// Decodes a chunk's stored form, and returns whether the result has the chunk's digest.
fn unpack(chunk: Chunk, stored: &[u8], into: &mut [u8]) -> bool {
    chunk::decode(stored, into).is_some() && Digest::of_chunk(into) == chunk.digest
}

/// Tries each place in turn, and returns the first success. If all fail, the error is the first that is not
/// damage, since that copy may well be whole, or else the last.
fn try_nearest_first<P, T>(places: &[P], mut attempt: impl FnMut(&P) -> Result<T>) -> Result<T> {
    let (first, others) = places.split_first().expect("an image is read from at least one place");
    others.iter().fold(attempt(first), |result, place| {
        result.or_else(|earlier| attempt(place).map_err(|later| if earlier.is_damage() { later } else { earlier }))
    })
}

impl Store {
    /// How many bytes of an image's own pack hold the streams that `is_counted` accepts.
    pub fn own_bytes(&self, image: &NodeImage, is_counted: &dyn Fn(&str) -> bool) -> Result<u64> {
        let index = self.index(image)?;
        let extents = index.streams.iter().filter(|(name, _)| is_counted(name)).flat_map(|(_, extents)| extents);
        let own: HashSet<Chunk> =
            extents.filter_map(|extent| extent.chunk).filter(|chunk| Some(chunk.pack) == image.id).collect();
        let Some(id) = image.id.filter(|_| !own.is_empty()) else { return Ok(0) };
        let table = Pack::open(self, id)?.table;
        Ok(own.iter().filter_map(|chunk| table.get(&chunk.digest)).map(|span| u64::from(span.length)).sum())
    }

    /// Opens an image. This fails at once if one of its files is missing or cut short.
    pub fn reader(&self, image: &NodeImage) -> Result<ImageReader> {
        ImageReader::new(std::slice::from_ref(self), image)?.checked()
    }
}

impl ImageReader {
    pub(crate) fn new(stores: &[Store], image: &NodeImage) -> Result<Self> {
        let (index, store) = try_nearest_first(stores, |store| Ok((store.index(image)?, store.clone())))?;
        let name = store.display_path(&image.id.map(|id| id.index_key()).unwrap_or_default());
        let copies: Arc<[_]> = stores
            .iter()
            .map(|store| Packs { store: store.clone(), open: Mutex::default(), damaged: Mutex::default() })
            .collect();
        let chunks: Arc<[_]> = index.extents().map(|extent| extent.chunk).collect();
        let stream_ends = index.streams.values().filter_map(|extents| Some(extents.last()?.position + 1)).collect();
        // A request to S3 takes long whatever its size, so many must be under way.
        let threads = if store.location().directory().is_some() { 6 } else { 32 };
        let wanted = chunks.clone();
        let sources = copies.clone();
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

    /// Fails unless every chunk is listed in some copy of its pack.
    pub(crate) fn checked(self) -> Result<Self> {
        self.index.chunks().try_for_each(|chunk| try_nearest_first(&self.copies, |packs| packs.check(chunk)))?;
        Ok(self)
    }

    /// The names of the image's streams.
    pub fn streams(&self) -> Vec<&str> {
        self.index.streams.keys().map(String::as_str).collect()
    }

    /// A stream's extents, in order of offset.
    pub fn extents(&self, stream: &str) -> Result<&[Extent]> {
        let missing = || Error::Damaged { file: self.name.clone(), cause: format!("it has no stream {stream:?}") };
        self.index.streams.get(stream).map(Vec::as_slice).ok_or_else(missing)
    }

    /// Reads an extent into `into`, which must have its length, and checks its SHA-256. Any number of threads may
    /// call this. It is fastest when each stream is read roughly in order.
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
            false => try_nearest_first(&self.copies, |packs| packs.read(chunk, &mut stored, into)),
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

    /// Reads the whole of a small stream, with zeros in its gaps.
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
