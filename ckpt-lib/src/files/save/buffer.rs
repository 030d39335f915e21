//! Holding chunks in memory during the pause, so that they can be stored after it.

use crate::parallel;
use crate::{coordinator::Progress, files::contents::for_each_chunk, resource::MemoryBudget};
use anyhow::Result;
use ckpt_storage::{HashedChunk, ImageWriter};
use std::sync::{Arc, Mutex, PoisonError};

struct Chunk {
    stream: Arc<str>,
    offset: u64,
    bytes: Vec<u8>,
}

/// Chunks of an image's streams that have been copied and not yet stored. Many threads may add to it at once.
#[derive(Default)]
pub struct ChunkBuffer(Mutex<Vec<Chunk>>);

impl ChunkBuffer {
    /// Holds the bytes in memory if `budget` allows it, and stores them in `image` at once if not.
    pub fn hold_or_store(
        &self,
        stream: &Arc<str>,
        offset: u64,
        bytes: Vec<u8>,
        budget: &MemoryBudget,
        image: &ImageWriter,
        progress: &dyn Progress,
    ) -> Result<()> {
        if !budget.try_take(bytes.len() as u64) {
            return store_chunk(image, stream, offset, &bytes, progress);
        }
        self.hold(stream, offset, bytes, progress);
        Ok(())
    }

    /// The caller has taken the bytes from the budget.
    pub fn hold(&self, stream: &Arc<str>, offset: u64, bytes: Vec<u8>, progress: &dyn Progress) {
        progress.advance(0);
        let mut chunks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        chunks.push(Chunk { stream: stream.clone(), offset, bytes });
    }

    /// Stores every chunk that is held, unless another node does, and frees its memory.
    pub fn store(self, image: &ImageWriter, progress: &dyn Progress) -> Result<()> {
        let chunks = self.0.into_inner().unwrap_or_else(PoisonError::into_inner);
        let hashed = Mutex::new(Vec::new());
        for_each_chunk(&Vec::from_iter(&chunks), |&chunk| {
            progress.ensure_not_called_off()?;
            let bytes = HashedChunk::new(&chunk.bytes);
            parallel::lock(&hashed).push((chunk, bytes));
            progress.advance(0);
            Ok(())
        })?;
        let mut hashed = hashed.into_inner().unwrap_or_else(PoisonError::into_inner);
        // A restart reads a pack fastest in order.
        hashed.sort_unstable_by_key(|(chunk, _)| (&chunk.stream, chunk.offset));
        image.claim(hashed.iter().map(|(_, bytes)| bytes.name()).collect());
        for_each_chunk(&hashed, |&(chunk, bytes)| {
            progress.ensure_not_called_off()?;
            image.put_chunk(&chunk.stream, chunk.offset, bytes)?;
            progress.advance(chunk.bytes.len() as u64);
            Ok(())
        })
    }
}

/// Writes one chunk to the image, unless the round has been called off.
pub fn store_chunk(
    image: &ImageWriter,
    stream: &str,
    offset: u64,
    bytes: &[u8],
    progress: &dyn Progress,
) -> Result<()> {
    progress.ensure_not_called_off()?;
    image.put(stream, offset, bytes)?;
    progress.advance(bytes.len() as u64);
    Ok(())
}
