//! A pack: the chunks that one node stored in one attempt.
//!
//! ```text
//! stored chunks, end to end | table (a record: digest and stored length of each) | table's length (8)
//! ```

use crate::{
    ImageId, Result, Store,
    backend::{Sink, Source},
    buffer::Buffer,
    chunk::{Digest, STORED_LIMIT},
    envelope::{self, Magic},
    store::within_limit,
};
use std::{
    collections::HashMap,
    io,
    sync::mpsc::{self, Receiver, Sender},
    thread::JoinHandle,
};

pub(crate) const MAGIC: Magic = b"CKPTPACK";
pub(crate) const BLOCK_BYTES: usize = 4 << 20;
const BLOCKS: usize = 4;

/// Where a stored chunk lies in its pack.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub offset: u64,
    pub length: u32,
}

/// A pack that is open for reading.
pub(crate) struct Pack {
    pub source: Box<dyn Source>,
    pub table: HashMap<Digest, Span>,
}

impl Pack {
    pub fn open(store: &Store, id: ImageId) -> Result<Self> {
        let key = id.pack();
        let source = store.backend.open(&key).map_err(store.unreadable(&key))?;
        let cut_short = || store.damaged(&key, "it is cut short, or its end is overwritten");
        let mut bytes = Buffer::default();

        let table_end = source.size().checked_sub(8).ok_or_else(cut_short)?;
        source.read(table_end, 8, &mut bytes).map_err(store.unreadable(&key))?;
        let table_length = u64::from_le_bytes(*bytes.first_chunk().ok_or_else(cut_short)?);
        let table_start = table_end.checked_sub(table_length).filter(|_| table_length <= envelope::LIMIT);
        let table_start = table_start.ok_or_else(cut_short)?;
        source.read(table_start, table_length as usize, &mut bytes).map_err(store.unreadable(&key))?;
        let entries: Vec<(Digest, u32)> = envelope::unseal(MAGIC, &bytes).map_err(store.flawed(&key))?;

        let (mut table, mut offset) = (HashMap::with_capacity(entries.len()), 0);
        for (digest, length) in entries {
            if length as usize > STORED_LIMIT {
                return Err(store.damaged(&key, "its table holds an impossible length"));
            }
            table.insert(digest, Span { offset, length });
            offset += u64::from(length);
        }
        if offset == table_start { Ok(Self { source, table }) } else { Err(cut_short()) }
    }
}

/// Gathers chunks into large blocks, which a thread writes while the next ones fill.
pub(crate) struct PackWriter {
    table: Vec<(Digest, u32)>,
    block: Buffer,
    filled: usize,
    size: u64,
    unmade_blocks: usize,
    full: Option<Sender<Buffer>>,
    empty: Receiver<Buffer>,
    thread: Option<JoinHandle<io::Result<Box<dyn Sink>>>>,
}

impl PackWriter {
    pub fn new(mut sink: Box<dyn Sink>) -> io::Result<Self> {
        let ((full, to_write), (written, empty)) = (mpsc::channel::<Buffer>(), mpsc::channel());
        let thread = std::thread::Builder::new().name("pack writer".into()).spawn(move || {
            for block in to_write {
                sink.write(&block)?;
                let _ = written.send(block);
            }
            Ok(sink)
        })?;
        let (table, block, thread) = (Vec::new(), Buffer::default(), Some(thread));
        Ok(Self { table, block, filled: 0, size: 0, unmade_blocks: BLOCKS, full: Some(full), empty, thread })
    }

    pub fn add(&mut self, digest: Digest, pieces: &[&[u8]]) -> io::Result<()> {
        self.table.push((digest, pieces.iter().map(|piece| piece.len() as u32).sum()));
        pieces.iter().try_for_each(|piece| self.append(piece))
    }

    /// Returns the pack's size once it is durable.
    pub fn finish(mut self) -> io::Result<u64> {
        let table = envelope::seal(MAGIC, &self.table);
        within_limit(&table)?;
        self.append(&table)?;
        self.append(&(table.len() as u64).to_le_bytes())?;
        self.send_block();
        self.join()?.finish()?;
        Ok(self.size)
    }

    fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        self.size += bytes.len() as u64;
        while !bytes.is_empty() {
            if self.filled == self.block.len() {
                self.send_block();
                self.block = self.next_block()?;
            }
            let (now, later) = bytes.split_at(bytes.len().min(BLOCK_BYTES - self.filled));
            self.block[self.filled..][..now.len()].copy_from_slice(now);
            self.filled += now.len();
            bytes = later;
        }
        Ok(())
    }

    fn send_block(&mut self) {
        let mut block = std::mem::take(&mut self.block);
        block.narrow(0, std::mem::take(&mut self.filled));
        if let Some(full) = self.full.as_ref().filter(|_| !block.is_empty()) {
            // If the thread has failed, joining it tells why.
            let _ = full.send(block);
        }
    }

    fn next_block(&mut self) -> io::Result<Buffer> {
        let mut block = match self.empty.try_recv() {
            Ok(block) => block,
            Err(mpsc::TryRecvError::Empty) if self.unmade_blocks > 0 => {
                self.unmade_blocks -= 1;
                Buffer::default()
            }
            Err(_) => self.empty.recv().map_err(|_| self.join().err().unwrap_or_else(stopped))?,
        };
        block.reset(BLOCK_BYTES);
        Ok(block)
    }

    fn join(&mut self) -> io::Result<Box<dyn Sink>> {
        self.full = None;
        self.thread.take().and_then(|thread| thread.join().ok()).ok_or_else(stopped)?
    }
}

impl Drop for PackWriter {
    fn drop(&mut self) {
        let _ = self.join();
    }
}

fn stopped() -> io::Error {
    io::Error::other("the thread that writes it has stopped")
}
