//! Storing once for the whole job the chunks of files that are not held in memory.
//!
//! Each node hashes what it sees itself, so files that only look alike are never taken for one. It claims many chunks
//! at once, as one node should win them all: every pack that an image refers to must be opened.

use super::buffer::store_chunk;
use crate::parallel;
use crate::{coordinator::Progress, files::contents};
use anyhow::Result;
use ckpt_storage::{ChunkName, ImageWriter};
use std::{
    fs::File,
    sync::{Mutex, PoisonError},
};

struct Chunk<'a> {
    stream: &'a str,
    file: &'a File,
    offset: u64,
    length: usize,
    name: ChunkName,
}

/// Chunks that have been hashed, and are read again if this node is to store them. Many threads may add to it at once.
pub struct UnheldChunks<'a> {
    image: &'a ImageWriter,
    progress: &'a dyn Progress,
    chunks: Mutex<Vec<Chunk<'a>>>,
}

impl<'a> UnheldChunks<'a> {
    pub fn new(image: &'a ImageWriter, progress: &'a dyn Progress) -> Self {
        Self { image, progress, chunks: Mutex::default() }
    }

    /// `bytes` are at `offset` of `file`. Should they change before [`Self::store`], and another node rely on this one
    /// for them, that node's image fails its check.
    pub fn add(&self, stream: &'a str, file: &'a File, offset: u64, bytes: &[u8]) -> Result<()> {
        self.progress.ensure_not_called_off()?;
        let chunk = Chunk { stream, file, offset, length: bytes.len(), name: ChunkName::of(bytes) };
        parallel::lock(&self.chunks).push(chunk);
        self.progress.advance(0);
        Ok(())
    }

    pub fn store(self) -> Result<()> {
        let Self { image, progress, chunks } = self;
        let mut chunks = chunks.into_inner().unwrap_or_else(PoisonError::into_inner);
        chunks.sort_unstable_by_key(|chunk| (chunk.stream, chunk.offset));
        image.claim(chunks.iter().map(|chunk| chunk.name).collect());
        contents::for_each_chunk(&chunks, |&Chunk { stream, file, offset, length, name }| {
            if image.put_by_name(stream, offset, name) {
                progress.advance(length as u64);
                return Ok(());
            }
            store_chunk(image, stream, offset, &contents::read_range(file, offset, length)?, progress)
        })
    }
}
