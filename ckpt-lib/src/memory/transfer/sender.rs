//! The old host's end. It remembers what it has sent, so that no piece travels twice unchanged.

use super::{Reply, Request};
use crate::coordinator::Progress;
use crate::memory::pages::PageRun;
use crate::parallel::{self, lock};
use crate::secure::SecureStream;
use anyhow::{Context, Result, anyhow};
use ckpt_abi::frame;
use ckpt_storage::{CHUNK_BYTES, ChunkName};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::TcpStream;
use std::sync::{Mutex, PoisonError};

/// This many pieces are sent before the new host's answer is awaited.
const PIECES_PER_REPLY: usize = 16;

type Connection = SecureStream<TcpStream>;

/// Opens a connection to the [`PageReceiver`](super::PageReceiver), with deadlines on its reads and writes.
pub type Connect = dyn Fn() -> io::Result<Connection> + Send + Sync;

/// After an error it must not be used again.
pub struct PageSender {
    connect: Box<Connect>,
    idle: Mutex<Vec<Connection>>,
    /// What the new host holds at each pid and address, and where that ends.
    sent: Mutex<BTreeMap<(i32, u64), (u64, ChunkName)>>,
}

/// What became of some pieces.
#[derive(Default)]
pub(in crate::memory) struct SentPieces {
    /// Those that could be read, each with what it held. The new host now has that, unless it is all zeros.
    pub contents: Vec<(PageRun, ChunkName)>,
    /// How many bytes have travelled.
    pub sent_bytes: u64,
}

impl PageSender {
    pub fn new(connect: Box<Connect>) -> Self {
        Self { connect, idle: Mutex::default(), sent: Mutex::default() }
    }

    /// Whether a piece with these contents need not be sent.
    pub(in crate::memory) fn has(&self, piece: &PageRun, name: ChunkName) -> bool {
        name.is_zero() || lock(&self.sent).get(&(piece.pid, piece.range.start)) == Some(&(piece.range.end, name))
    }

    /// Sends those of `pieces` that the new host lacks, on all cores. `read` returns false to leave a piece out.
    pub(in crate::memory) fn send(
        &self,
        pieces: &[PageRun],
        read: impl Fn(&PageRun, &mut [u8]) -> Result<bool> + Sync,
        progress: &dyn Progress,
    ) -> Result<SentPieces> {
        let outcome = Mutex::new(SentPieces::default());
        parallel::for_each(pieces.chunks(PIECES_PER_REPLY), |pieces, scratch| {
            scratch.resize(CHUNK_BYTES, 0);
            let mut connection = self.connection()?;
            for piece in pieces {
                progress.ensure_not_called_off()?;
                let bytes = &mut scratch[..piece.length()];
                if !read(piece, bytes)? {
                    continue;
                }
                let name = ChunkName::of(bytes);
                if !self.has(piece, name) {
                    write_piece(&mut connection, piece, bytes).context("cannot send memory to the new host")?;
                    self.note_sent(piece, name);
                    lock(&outcome).sent_bytes += bytes.len() as u64;
                }
                lock(&outcome).contents.push((piece.clone(), name));
                progress.advance(bytes.len() as u64);
            }
            let reply =
                confirm(&mut connection).context("the new host does not confirm the memory that it was sent")?;
            reply.map_err(|cause| anyhow!("the new host cannot hold the job: {cause}"))?;
            lock(&self.idle).push(connection);
            Ok(())
        })?;
        Ok(outcome.into_inner().unwrap_or_else(PoisonError::into_inner))
    }

    fn connection(&self) -> Result<Connection> {
        let idle = lock(&self.idle).pop();
        idle.map_or_else(&self.connect, Ok).context("cannot reach the new host")
    }

    /// The piece takes the place of those that it overlaps.
    fn note_sent(&self, piece: &PageRun, name: ChunkName) {
        let PageRun { pid, ref range, .. } = *piece;
        let mut sent = lock(&self.sent);
        while let Some((&earlier, &(end, _))) = sent.range((pid, 0)..(pid, range.end)).next_back()
            && end > range.start
        {
            sent.remove(&earlier);
        }
        sent.insert((pid, range.start), (range.end, name));
    }
}

fn write_piece(connection: &mut Connection, piece: &PageRun, bytes: &[u8]) -> io::Result<()> {
    frame::write(connection, &Request::Piece { pid: piece.pid, address: piece.range.start, length: bytes.len() })?;
    connection.write_all(bytes)
}

fn confirm(connection: &mut Connection) -> io::Result<Reply> {
    frame::write(connection, &Request::Confirm)?;
    frame::read(connection)?.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}

#[test]
fn a_piece_that_has_been_partly_overwritten_is_sent_again() {
    let sender = PageSender::new(Box::new(|| Err(io::ErrorKind::NotConnected.into())));
    let piece = |range| PageRun { pid: 7, range, bulk: true };
    let name = ChunkName::of(b"any");
    for range in [0..2, 2..4, 4..6, 6..8, 3..5] {
        sender.note_sent(&piece(range), name);
    }
    let held = [0..2, 2..4, 3..5, 4..6, 6..8].map(|range| sender.has(&piece(range), name));
    assert_eq!(held, [true, false, true, false, true]);
}
