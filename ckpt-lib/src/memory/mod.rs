//! Getting the job's memory into the store.
//!
//! CRIU copies pages on one thread, so its copy goes to `/dev/null` and we keep only its page maps.
//! Every core then reads the frozen processes directly. What fits into the buffer is stored while
//! the job runs on; the rest is stored on the spot. No raw page touches a disk or a tmpfs.

pub mod activate;
mod buffer;
mod large;
pub mod pages;
pub mod room;

pub use buffer::Buffer;

use crate::{freeze::Frozen, parallel, peers::Peers, process::Memory};
use anyhow::{Context, Result, ensure};
use ckpt_storage::{CHUNK_BYTES, ImageWriter};
use pages::Run;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The job's memory on its way out: each piece has been stored, or lies in the buffer.
#[derive(Debug)]
pub struct Staged {
    /// They lie in the buffer one after another.
    pieces: Vec<Run>,
    buffer: Buffer,
    /// Of all pieces.
    pub bytes: u64,
}

/// Copies the memory of `job` while `dump` has CRIU write the rest of it to `images`.
/// Once this returns, the job may thaw.
pub fn capture(
    job: &Frozen,
    images: &Path,
    dump: impl FnOnce() -> Result<()>,
    buffer: Buffer,
    image: &ImageWriter,
    peers: &dyn Peers,
) -> Result<Staged> {
    let (pids, mut staged, dump_failed) =
        (job.pids(), Staged { pieces: Vec::new(), buffer, bytes: 0 }, AtomicBool::new(false));
    let memories = pids.iter().map(|&pid| Ok((pid, Memory::open(pid)?))).collect::<Result<BTreeMap<_, _>>>()?;
    let read = |piece: &Run, into: &mut [u8]| {
        ensure!(!peers.called_off() && !dump_failed.load(Relaxed), "the round was called off");
        memories[&piece.pid].read(piece.range.start, into).with_context(|| {
            format!("cannot read the memory of {} at {:#x}", job.describe(piece.pid), piece.range.start)
        })
    };
    pages::discard_criu_copy(images, pids.len())?;
    let large = large::Areas::find(&pids)?;
    large.claim()?;
    std::thread::scope(|scope| {
        let copying = scope.spawn(|| staged.copy(&large.runs, &read, image, peers));
        dump().inspect_err(|_| dump_failed.store(true, Relaxed))?;
        copying.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;
    let mut rest = pages::take_over(images, &pids)?;
    rest.retain(|run| !(run.bulk && large.cover(run)));
    staged.copy(&rest, &read, image, peers)?;
    Ok(staged)
}

impl Staged {
    fn copy(
        &mut self,
        runs: &[Run],
        read: &(impl Fn(&Run, &mut [u8]) -> Result<()> + Sync),
        image: &ImageWriter,
        peers: &dyn Peers,
    ) -> Result<()> {
        let free = &mut self.buffer.bytes()[self.pieces.iter().map(Run::length).sum()..];
        let mut room = free.len();
        let (fitting, streamed): (Vec<Run>, Vec<Run>) = runs
            .iter()
            .flat_map(|run| cut(&run.range).map(|range| Run { range, ..*run }))
            .partition(|piece| room.checked_sub(piece.length()).inspect(|&left| room = left).is_some());

        parallel::for_each(streamed.iter(), |piece, scratch| {
            scratch.resize(CHUNK_BYTES, 0);
            read(piece, &mut scratch[..piece.length()])?;
            put(piece, &scratch[..piece.length()], image, peers)
        })?;
        parallel::for_each(slots(&fitting, free), |(piece, slot), _| {
            read(piece, slot).inspect(|()| peers.progress(0))
        })?;
        self.pieces.extend(fitting);
        self.bytes += runs.iter().map(|run| run.length() as u64).sum::<u64>();
        Ok(())
    }

    /// Returns the buffer, for the next round.
    pub fn store(mut self, image: &ImageWriter, peers: &dyn Peers) -> Result<Buffer> {
        parallel::for_each(slots(&self.pieces, self.buffer.bytes()), |(piece, slot), _| {
            ensure!(!peers.called_off(), "the round was called off");
            put(piece, slot, image, peers)
        })?;
        self.buffer.give_back();
        Ok(self.buffer)
    }
}

fn put(piece: &Run, bytes: &[u8], image: &ImageWriter, peers: &dyn Peers) -> Result<()> {
    image.put(&piece.stream(), piece.range.start, bytes)?;
    peers.progress(bytes.len() as u64);
    Ok(())
}

fn slots<'a>(pieces: &'a [Run], mut rest: &'a mut [u8]) -> impl Iterator<Item = (&'a Run, &'a mut [u8])> + Send {
    pieces.iter().map(move |piece| (piece, rest.split_off_mut(..piece.length()).expect("only what fits is staged")))
}

/// Cuts at fixed addresses, so that a heap that grows shifts no chunk.
fn cut(range: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
    const CHUNK: u64 = CHUNK_BYTES as u64;
    let Range { start, end } = *range;
    (start / CHUNK..end.div_ceil(CHUNK)).map(move |index| (index * CHUNK).max(start)..((index + 1) * CHUNK).min(end))
}

#[test]
fn runs_are_cut_at_the_same_addresses_wherever_they_start() {
    const CHUNK: u64 = CHUNK_BYTES as u64;
    let pieces: Vec<_> = cut(&(CHUNK - 4096..2 * CHUNK + 8192)).collect();
    assert_eq!(pieces, [CHUNK - 4096..CHUNK, CHUNK..2 * CHUNK, 2 * CHUNK..2 * CHUNK + 8192]);
}
