//! Getting a saved node's memory back: the little that CRIU needs first, then the bulk on all cores.

use super::pages::PageRun;
use super::staging::{Staging, block_id};
use super::transfer::{PageReceiver, SENT_PAGES};
use super::{pages, shared};
use crate::coordinator::Progress;
use crate::{freeze::Frozen, parallel, process, record, threads::Placement};
use anyhow::{Context, Result, ensure};
use ckpt_format::memory::SharedPagesRecord;
use ckpt_storage::{CHUNK_BYTES, Extent, ImageReader};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fs::File, io, io::Write, path::Path};

/// Writes the page images that CRIU restores from into the folder `criu_images`.
pub fn write_page_images(image: &ImageReader, job: &Frozen, criu_images: &Path) -> Result<()> {
    shared::write_pages_for_criu(&record::read_optional(image)?, image, criu_images)?;
    parallel::for_each(job.pids().into_iter(), |pid, scratch| {
        let mut file = File::create(pages::image_path(criu_images, pid)?)?;
        for extent in image.extents(&pages::stream_name(pid, false))? {
            file.write_all(read_extent(image, extent, scratch)?)?;
        }
        Ok(())
    })
}

/// Checks that the image has both of each process's streams of pages.
pub fn check_streams(image: &ImageReader, job: &Frozen) -> Result<()> {
    for pid in job.pids() {
        image.extents(&pages::stream_name(pid, false))?;
        extents_by_page_table(image, pid).map(drop)?;
    }
    let shared: SharedPagesRecord = record::read_optional(image)?;
    for pid in shared::ranges_by_process(&shared, |run| run.holders.get(..1).unwrap_or(&[0])).into_keys() {
        ensure!(job.pids().contains(&pid), "shared pages are stored with process {pid}, which the image lacks");
        image.extents(&pages::stream_name(pid, true))?;
    }
    Ok(())
}

/// Proves that [`fill_bulk`] will meet no damage. What has been read waits in `staging`, as far as memory allows.
pub fn verify_bulk(
    image: &ImageReader,
    job: &Frozen,
    staging: Option<&Staging>,
    progress: &dyn Progress,
) -> Result<()> {
    let has_room = AtomicBool::new(true);
    for_each_page_table(image, &job.pids(), progress, |pid, extents, scratch| {
        let staging = staging.filter(|_| has_room.load(Relaxed));
        let used_bytes = stored(extents).map(Extent::length).sum();
        let Some((staging, Ok(mut block))) = staging.map(|staging| (staging, staging.new_block(used_bytes))) else {
            has_room.store(false, Relaxed);
            return stored(extents).try_for_each(|extent| read_extent(image, extent, scratch).map(drop));
        };
        for extent in stored(extents) {
            image.read(extent, block.bytes(&addresses(extent)))?;
        }
        staging.insert(block_id(pid, extents[0].offset()), block);
        Ok(())
    })
}

/// Writes the bulk into the restored, frozen `job`, whose threads have their placement. In a move, `receiver` has most of it.
pub fn fill_bulk(
    image: &ImageReader,
    job: &Frozen,
    staging: &Staging,
    receiver: Option<&PageReceiver>,
    progress: &dyn Progress,
) -> Result<()> {
    let shared: SharedPagesRecord = record::read_optional(image)?;
    for (pid, ranges) in shared::ranges_by_process(&shared, |run| &run.ancestors) {
        discard(job, pid, &ranges).with_context(|| format!("cannot clear the memory of {}", job.describe(pid)))?;
    }
    let mut inherited = shared::ranges_by_process(&shared, |run| &run.holders);
    let mut targets = BTreeMap::new();
    let mut by_placement: BTreeMap<Placement, Vec<i32>> = BTreeMap::new();
    for pid in job.pids() {
        let mut skipped = [job.cpu_id_fields(pid), inherited.remove(&pid).unwrap_or_default()].concat();
        skipped.sort_unstable_by_key(|range| range.start);
        targets.insert(pid, FillTarget { memory: process::Memory::open(pid)?, skipped });
        by_placement.entry(Placement::of(pid)?).or_default().push(pid);
    }
    let write = |pid, address: u64, bytes: &[u8]| {
        targets[&pid]
            .write(address, bytes)
            .with_context(|| format!("cannot fill in the memory of {} at {address:#x}", job.describe(pid)))
    };

    let mut sent: Vec<PageRun> =
        receiver.map(|_| record::read_for_move(image, SENT_PAGES)).transpose()?.unwrap_or_default();
    sent.sort_unstable_by_key(|piece| (piece.pid, piece.range.start));

    // The thread that writes a page first decides its NUMA node, and new threads inherit the placement.
    parallel::for_each(by_placement.iter(), |(placement, pids), _| {
        placement.adopt()?;
        if let Some(receiver) = receiver {
            fill_from_staging(&sent, pids, &receiver.staging, write, progress)?;
        }
        for_each_page_table(image, pids, progress, |pid, extents, scratch| {
            let mut staged = staging.take(block_id(pid, extents[0].offset()));
            stored(extents).try_for_each(|extent| match &mut staged {
                Some(block) => write(pid, extent.offset(), block.bytes(&addresses(extent))),
                None => write(pid, extent.offset(), read_extent(image, extent, scratch)?),
            })
        })
    })
}

/// Gives `write`, on all cores, those of `pieces` that belong to `pids`. They are in order of pid and address.
fn fill_from_staging(
    pieces: &[PageRun],
    pids: &[i32],
    staging: &Staging,
    write: impl Fn(i32, u64, &[u8]) -> Result<()> + Sync,
    progress: &dyn Progress,
) -> Result<()> {
    let block_of = |piece: &PageRun| block_id(piece.pid, piece.range.start);
    let groups = pieces.chunk_by(|one, next| block_of(one) == block_of(next));
    parallel::for_each(groups.filter(|group| pids.contains(&group[0].pid)), |group, _| {
        progress.ensure_not_called_off()?;
        let mut block = staging.take(block_of(&group[0])).context("some of the job's memory has not arrived")?;
        group.iter().try_for_each(|piece| write(piece.pid, piece.range.start, block.bytes(&piece.range)))?;
        progress.advance(0);
        Ok(())
    })
}

/// Takes from a process the pages that it had only for its descendants to inherit.
fn discard(job: &Frozen, pid: i32, ranges: &[Range<u64>]) -> Result<()> {
    let memory = process::Memory::open(pid)?;
    job.in_thread(pid, |caller| {
        for range in ranges.iter().flat_map(pages::cut_into_chunks) {
            let length = range.end - range.start;
            // The kernel refuses this for locked memory.
            if caller.call(libc::SYS_madvise, &[range.start, length, libc::MADV_DONTNEED as u64])?.is_err() {
                memory.write(range.start, &vec![0; length as usize])?;
            }
        }
        Ok(())
    })
}

/// A restored process whose memory is being filled in.
struct FillTarget {
    memory: process::Memory,
    /// These bytes are in place: the kernel has written them, or they are shared with other processes.
    skipped: Vec<Range<u64>>,
}

impl FillTarget {
    fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        for (part, is_skipped) in pages::split(address..address + bytes.len() as u64, &self.skipped) {
            if !is_skipped {
                let offsets = (part.start - address) as usize..(part.end - address) as usize;
                self.memory.write(part.start, &bytes[offsets])?;
            }
        }
        Ok(())
    }
}

/// Gives `work`, on all cores, each group of extents of the bulk of `pids`, with its pid and a scratch buffer.
fn for_each_page_table(
    image: &ImageReader,
    pids: &[i32],
    progress: &dyn Progress,
    work: impl Fn(i32, &[Extent], &mut Vec<u8>) -> Result<()> + Sync,
) -> Result<()> {
    let mut groups = Vec::new();
    for &pid in pids {
        groups.extend(extents_by_page_table(image, pid)?.map(|extents| (pid, extents)));
    }
    parallel::for_each(groups.into_iter(), |(pid, extents), scratch| {
        progress.ensure_not_called_off()?;
        work(pid, extents, scratch)?;
        progress.advance(stored(extents).map(|extent| extent.length() as u64).sum());
        Ok(())
    })
}

/// Fresh memory is zero already, and costs nothing until it is touched.
fn stored(extents: &[Extent]) -> impl Iterator<Item = &Extent> {
    extents.iter().filter(|extent| !extent.is_zero())
}

fn addresses(extent: &Extent) -> Range<u64> {
    extent.offset()..extent.offset() + extent.length() as u64
}

/// Groups the bulk of a process by the page table that maps it, as threads that fill the same one wait for its lock.
fn extents_by_page_table(image: &ImageReader, pid: i32) -> Result<impl Iterator<Item = &[Extent]>> {
    let stream = pages::stream_name(pid, true);
    let extents = if image.streams().contains(&stream.as_str()) { image.extents(&stream)? } else { &[] };
    let is_one_chunk = |extent: &Extent| pages::cut_into_chunks(&addresses(extent)).count() == 1;
    ensure!(extents.iter().all(is_one_chunk), "the stream {stream:?} is not cut into chunks");
    Ok(extents.chunk_by(move |one, next| block_id(pid, one.offset()) == block_id(pid, next.offset())))
}

pub(super) fn read_extent<'a>(image: &ImageReader, extent: &Extent, scratch: &'a mut Vec<u8>) -> Result<&'a [u8]> {
    scratch.resize(CHUNK_BYTES, 0);
    let bytes = &mut scratch[..extent.length()];
    image.read(extent, bytes)?;
    Ok(bytes)
}
