//! A file's bytes, chunk by chunk: out to an image, back in, and compared. Holes cost nothing.

use crate::{parallel, peers::Peers};
use anyhow::{Result, ensure};
use ckpt_storage::{CHUNK_BYTES, Extent, ImageReader, is_zero};
use nix::{
    errno::Errno,
    unistd::{Whence, lseek},
};
use sha2::{Digest, Sha256};
use std::{
    fs::File,
    io::ErrorKind,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

pub(super) const PAGE: usize = crate::process::PAGE_BYTES;
const CHUNK: u64 = CHUNK_BYTES as u64;

/// Never waits, be it for a lease or because the path has just become a FIFO.
pub fn open(path: &Path) -> std::io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// Does `work` for every item; on all cores, if there are enough to be worth the threads.
pub(super) fn in_parallel<T: Sync>(items: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    if items.len() < 8 {
        items.iter().try_for_each(work)
    } else {
        parallel::for_each(items.iter(), |item, _| work(item))
    }
}

/// The offsets of the chunks below `length` that are not all hole. Moves the file's position.
fn chunks_with_data(file: &File, length: u64) -> Vec<u64> {
    let mut offsets = Vec::new();
    let mut next = 0;
    while next < length {
        match lseek(file, next as i64, Whence::SeekData) {
            Ok(data) if data as u64 >= length => break,
            Err(Errno::ENXIO) => break,
            Ok(data) => next = next.max(data as u64 / CHUNK * CHUNK),
            Err(_) => {} // The file system cannot tell.
        }
        offsets.push(next);
        next += CHUNK;
    }
    offsets
}

/// What lies past the file's end reads as zeros.
fn read_range(file: &File, offset: u64, length: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    match file.read_exact_at(&mut bytes, offset) {
        Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(error.into()),
        _ => Ok(bytes),
    }
}

/// Gives `take` the file's first `length` bytes, less zeros at the end of each chunk, in any order.
pub(super) fn read(file: &File, length: u64, take: impl Fn(u64, Vec<u8>) -> Result<()> + Sync) -> Result<()> {
    in_parallel(&chunks_with_data(file, length), |&offset| {
        let mut bytes = read_range(file, offset, CHUNK.min(length - offset) as usize)?;
        let Some(last) = bytes.chunks(PAGE).rposition(|page| !is_zero(page)) else { return Ok(()) };
        bytes.truncate((last + 1) * PAGE);
        bytes.shrink_to_fit();
        take(offset, bytes)
    })
}

/// Writes into a part of `file` that is still a hole, and leaves pages of zeros so.
pub(super) fn write_sparsely(file: &File, offset: u64, bytes: &[u8]) -> Result<()> {
    let pages: Vec<bool> = bytes.chunks(PAGE).map(is_zero).collect();
    let mut start = 0;
    for run in pages.chunk_by(|a, b| a == b) {
        let end = bytes.len().min(start + run.len() * PAGE);
        if !run[0] {
            file.write_all_at(&bytes[start..end], offset + start as u64)?;
        }
        start = end;
    }
    Ok(())
}

/// The SHA-256 of the page before `length`: a cheap sign that a file has only grown.
pub fn tail(file: &File, length: u64) -> Result<[u8; 32]> {
    let start = length.saturating_sub(PAGE as u64);
    Ok(Sha256::digest(read_range(file, start, (length - start) as usize)?).into())
}

/// A file's contents in an image.
pub struct Stored<'a> {
    image: &'a ImageReader,
    /// At most one for each chunk, at its start.
    extents: &'a [Extent],
    length: u64,
    peers: &'a dyn Peers,
}

impl<'a> Stored<'a> {
    pub fn new(image: &'a ImageReader, stream: &str, length: u64, peers: &'a dyn Peers) -> Result<Self> {
        let extents = image.extents(stream)?;
        let fits = |extent: &Extent| {
            extent.offset().is_multiple_of(CHUNK)
                && extent.length() as u64 <= CHUNK.min(length.saturating_sub(extent.offset()))
        };
        ensure!(
            i64::try_from(length).is_ok() && extents.iter().all(fits),
            "the stream {stream:?} does not fit its record"
        );
        Ok(Self { image, extents, length, peers })
    }

    /// Gives `take` every stored stretch, in any order.
    pub fn unpack(&self, take: impl Fn(u64, &[u8]) -> Result<()> + Sync) -> Result<()> {
        in_parallel(self.extents, |extent| {
            let mut bytes = vec![0; extent.length()];
            self.image.read(extent, &mut bytes)?;
            self.peers.progress(bytes.len() as u64);
            take(extent.offset(), &bytes)
        })
    }

    /// Fills an empty file.
    pub fn fill(&self, file: &File) -> Result<()> {
        file.set_len(self.length)?;
        self.unpack(|offset, bytes| write_sparsely(file, offset, bytes))
    }

    /// Whether `file` starts with these contents. Nothing is unpacked.
    pub fn starts(&self, file: &File) -> Result<bool> {
        let same = AtomicBool::new(file.metadata()?.len() >= self.length);
        in_parallel(&self.chunks_to_compare(file), |&offset| {
            if same.load(Relaxed) && !self.chunk_matches(file, offset)? {
                same.store(false, Relaxed);
            }
            Ok(())
        })?;
        Ok(same.into_inner())
    }

    /// Makes `file` hold these contents, writing only the chunks that differ.
    pub fn patch(&self, file: &File) -> Result<()> {
        file.set_len(self.length)?;
        in_parallel(&self.chunks_to_compare(file), |&offset| {
            if !self.chunk_matches(file, offset)? {
                let mut bytes = vec![0; self.chunk_length(offset)];
                if let Some(extent) = self.extent_at(offset) {
                    self.image.read(extent, &mut bytes[..extent.length()])?;
                }
                file.write_all_at(&bytes, offset)?;
            }
            Ok(())
        })
    }

    fn chunks_to_compare(&self, file: &File) -> Vec<u64> {
        let mut offsets = chunks_with_data(file, self.length);
        offsets.extend(self.extents.iter().filter(|extent| extent.length() > 0).map(Extent::offset));
        offsets.sort_unstable();
        offsets.dedup();
        offsets
    }

    fn chunk_matches(&self, file: &File, offset: u64) -> Result<bool> {
        let bytes = read_range(file, offset, self.chunk_length(offset))?;
        self.peers.progress(0);
        Ok(self.extent_at(offset).map_or_else(
            || is_zero(&bytes),
            |extent| self.image.matches(extent, &bytes[..extent.length()]) && is_zero(&bytes[extent.length()..]),
        ))
    }

    fn chunk_length(&self, offset: u64) -> usize {
        CHUNK.min(self.length - offset) as usize
    }

    fn extent_at(&self, offset: u64) -> Option<&Extent> {
        self.extents.binary_search_by_key(&offset, Extent::offset).ok().map(|index| &self.extents[index])
    }
}

/// Copies `from`, starting at `start`, into the empty file `to`.
pub fn copy(from: &File, start: u64, to: &File, peers: &dyn Peers) -> Result<()> {
    let length = from.metadata()?.len();
    to.set_len(length.saturating_sub(start))?;
    let mut offsets = chunks_with_data(from, length);
    offsets.retain(|offset| offset + CHUNK > start);
    in_parallel(&offsets, |&offset| {
        let first = offset.max(start);
        let bytes = read_range(from, first, length.min(offset + CHUNK).saturating_sub(first) as usize)?;
        peers.progress(0);
        write_sparsely(to, first - start, &bytes)
    })
}
