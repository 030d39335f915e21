//! Copying the frozen job's pages, on all cores, into the buffer or straight into the image.

use super::buffer::Buffer;
use super::large::HiddenAreas;
use super::pages::{self, PageRun, cut_into_chunks};
use super::tracking::{Watch, WriteTracker};
use super::transfer::SENT_PAGES;
use super::{families, shared};
use crate::coordinator::Progress;
use crate::resource::SaveContext;
use crate::{criu, parallel, process::Memory, record};
use anyhow::{Context, Result, ensure};
use ckpt_format::memory::SharedPagesRecord;
use ckpt_storage::{CHUNK_BYTES, ChunkName, HashedChunk, ImageWriter};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

/// One round's copy of the job's memory. Each piece is in the image, lies in the buffer, or is known by its name.
///
/// Call `hide_from_criu` before CRIU's dump, `copy_large_areas` during it, `copy_the_rest` after it, and `store`
/// once the job has thawed.
#[derive(Debug, Default)]
pub struct MemoryCopy {
    buffer: Buffer,
    /// The pieces that lie in the buffer, one after another.
    buffered: Vec<PageRun>,
    /// The pieces that are as the base has them.
    unchanged: Vec<(PageRun, ChunkName)>,
    stored: StoredPieces,
    /// In a move, the pieces that the new host holds in place of the image.
    on_new_host: Vec<(PageRun, ChunkName)>,
    total_bytes: u64,
    /// The memory of each frozen process, by pid.
    sources: BTreeMap<i32, Memory>,
    hidden_areas: HiddenAreas,
    /// The pages of those areas that have yet to be copied.
    large_runs: Vec<PageRun>,
    families: Vec<families::Family>,
    shared: SharedPagesRecord,
    /// The folder that CRIU has dumped into.
    criu_images: PathBuf,
}

/// The pieces that have been put into the image, with their names. Many threads add to it at once.
#[derive(Debug, Default)]
struct StoredPieces(Mutex<Vec<(PageRun, ChunkName)>>);

impl StoredPieces {
    fn put(&self, piece: &PageRun, bytes: &[u8], image: &ImageWriter, progress: &dyn Progress) -> Result<()> {
        let hashed = HashedChunk::new(bytes);
        image.put_chunk(&piece.stream(), piece.range.start, hashed)?;
        parallel::lock(&self.0).push((piece.clone(), hashed.name()));
        progress.advance(bytes.len() as u64);
        Ok(())
    }
}

impl MemoryCopy {
    pub fn new(buffer: Buffer) -> Self {
        Self { buffer, ..Self::default() }
    }

    /// The size of all pieces that the image will have.
    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    /// Makes CRIU's next dump discard the pages that it reads, and skip the large areas altogether.
    pub fn hide_from_criu(&mut self, tracker: &mut WriteTracker, context: &SaveContext) -> Result<()> {
        let pids = context.job.pids();
        for &pid in &pids {
            self.sources.insert(pid, Memory::open(pid)?);
        }
        criu::images::discard_pages(context.criu_images, pids.len())?;
        self.criu_images = context.criu_images.to_owned();
        self.families = families::among(&pids);
        for (piece, contents) in tracker.list_and_watch(context.job, Watch::Quiet)? {
            match (contents, context.new_host) {
                (Some(name), None) if context.image.has(name) => self.unchanged.push((piece, name)),
                (Some(name), Some(new_host)) if new_host.has(&piece, name) => self.on_new_host.push((piece, name)),
                _ => self.large_runs.push(piece),
            }
        }
        self.total_bytes = self.unchanged.iter().map(|(piece, _)| piece.length() as u64).sum();
        tracing::debug!("{} bytes of memory are unchanged", self.total_bytes);
        // Watching may have joined adjacent areas, so their bounds are read only now.
        self.hidden_areas = HiddenAreas::hide(&pids)?;
        Ok(())
    }

    /// Copies the large areas, but for those of families, which wait until all their pages are known.
    pub fn copy_large_areas(&mut self, context: &SaveContext, dump_failed: &AtomicBool) -> Result<()> {
        let in_families = families::members(&self.families);
        let runs: Vec<_> = self.large_runs.extract_if(.., |run| !in_families.contains(&run.pid)).collect();
        self.copy(&runs, context, dump_failed)?;
        let copied_bytes: usize = runs.iter().map(PageRun::length).sum();
        tracing::debug!("copied {copied_bytes} bytes of large areas while CRIU dumped");
        Ok(())
    }

    /// Copies the pages that CRIU's page maps list.
    pub fn copy_the_rest(&mut self, context: &SaveContext) -> Result<()> {
        let mut runs = pages::extract_from_pagemaps(context.criu_images, &context.job.pids())?;
        runs.retain(|run| !(run.bulk && self.hidden_areas.contain(run)));
        runs.append(&mut self.large_runs);
        let runs = self.without_repeats(runs, context)?;
        self.copy(&runs, context, &AtomicBool::new(false))?;
        self.sources.clear();
        if context.new_host.is_some() {
            // Fresh memory is zero already.
            let to_fill = self.on_new_host.iter().filter(|(_, name)| !name.is_zero()).map(|(piece, _)| piece);
            record::write_for_move(context.image, SENT_PAGES, &Vec::from_iter(to_fill))?;
        }
        Ok(())
    }

    /// Finds the pages that are shared, and leaves each only to its first holder.
    fn without_repeats(&mut self, runs: Vec<PageRun>, context: &SaveContext) -> Result<Vec<PageRun>> {
        for family in &self.families {
            let found = shared::find_shared_runs(family, &runs, &self.sources, context.job, context.coordinator)?;
            self.shared.families.extend((!found.is_empty()).then_some(found));
        }
        let repeats = shared::ranges_by_process(&self.shared, |run| &run.holders[1..]);
        let mut kept = Vec::new();
        for run in runs {
            let parts = pages::split(run.range.clone(), repeats.get(&run.pid).map_or(&[], Vec::as_slice));
            kept.extend(
                parts.into_iter().filter(|(_, is_repeat)| !is_repeat).map(|(range, _)| PageRun { range, ..run }),
            );
        }
        Ok(kept)
    }

    /// Writes the pieces to the image, and tells `tracker` what they held. Returns the buffer, for the next round.
    pub fn store(mut self, tracker: &mut WriteTracker, image: &ImageWriter, progress: &dyn Progress) -> Result<Buffer> {
        for (piece, name) in &self.unchanged {
            ensure!(image.put_by_name(&piece.stream(), piece.range.start, *name), "the base has lost a chunk");
            progress.advance(piece.length() as u64);
        }
        parallel::for_each(slots(&self.buffered, self.buffer.bytes()), |(piece, slot), _| {
            progress.ensure_not_called_off()?;
            self.stored.put(piece, slot, image, progress)
        })?;
        // A buffer that was taken back has read as zeros, which are not what the pieces held.
        progress.ensure_not_called_off()?;
        tracker.note_contents(&self.stored.0.into_inner().unwrap_or_else(PoisonError::into_inner));
        self.buffer.give_back();
        shared::describe_to_criu(&self.shared, &self.families, &self.criu_images)?;
        record::write_optional(image, self.shared)?;
        Ok(self.buffer)
    }

    fn copy(&mut self, runs: &[PageRun], context: &SaveContext, dump_failed: &AtomicBool) -> Result<()> {
        let &SaveContext { job, image, coordinator, .. } = context;
        let sources = &self.sources;
        let in_families = families::members(&self.families);
        let read = |piece: &PageRun, into: &mut [u8]| {
            coordinator.ensure_not_called_off()?;
            ensure!(!dump_failed.load(Relaxed), "CRIU's dump has failed");
            let address = piece.range.start;
            let read = if in_families.contains(&piece.pid) { Memory::read_keeping_shared } else { Memory::read };
            read(&sources[&piece.pid], address, into)
                .with_context(|| format!("cannot read the memory of {} at {address:#x}", job.describe(piece.pid)))
        };
        let mut pieces = cut_into_pieces(runs);
        if let Some(new_host) = context.new_host {
            // CRIU needs a family's pages before the processes exist, and takes them from the image.
            let to_send =
                Vec::from_iter(pieces.extract_if(.., |piece| piece.bulk && !in_families.contains(&piece.pid)));
            let sent = new_host.send(&to_send, |piece, into| read(piece, into).map(|()| true), coordinator)?;
            tracing::debug!("sent {} bytes of memory in the pause", sent.sent_bytes);
            self.on_new_host.extend(sent.contents);
        }
        self.total_bytes += pieces.iter().map(|piece| piece.length() as u64).sum::<u64>();
        let used_bytes: usize = self.buffered.iter().map(PageRun::length).sum();
        let free_space = &mut self.buffer.bytes()[used_bytes..];
        let (fitting, streamed) = partition_by_fit(pieces, free_space.len());

        parallel::for_each(streamed.iter(), |piece, scratch| {
            scratch.resize(CHUNK_BYTES, 0);
            let bytes = &mut scratch[..piece.length()];
            read(piece, bytes)?;
            self.stored.put(piece, bytes, image, coordinator)
        })?;
        parallel::for_each(slots(&fitting, free_space), |(piece, slot), _| {
            read(piece, slot)?;
            coordinator.advance(0);
            Ok(())
        })?;
        self.buffered.extend(fitting);
        Ok(())
    }
}

/// Cuts `runs` into pieces of at most a chunk.
fn cut_into_pieces(runs: &[PageRun]) -> Vec<PageRun> {
    runs.iter().flat_map(|run| cut_into_chunks(&run.range).map(|range| PageRun { range, ..*run })).collect()
}

/// Returns the pieces that fit into `free_bytes`, and the others.
fn partition_by_fit(pieces: Vec<PageRun>, mut free_bytes: usize) -> (Vec<PageRun>, Vec<PageRun>) {
    pieces.into_iter().partition(|piece| {
        let fits = piece.length() <= free_bytes;
        if fits {
            free_bytes -= piece.length();
        }
        fits
    })
}

/// Pairs each piece with its place in `space`.
fn slots<'a>(
    pieces: &'a [PageRun],
    mut space: &'a mut [u8],
) -> impl Iterator<Item = (&'a PageRun, &'a mut [u8])> + Send {
    pieces.iter().map(move |piece| (piece, space.split_off_mut(..piece.length()).expect("only what fits is buffered")))
}
