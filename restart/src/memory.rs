//! Getting a saved node's memory back: the little that CRIU needs first, then the bulk on all cores.

use anyhow::{Context, Result, ensure};
use ckpt_lib::memory::pages;
use ckpt_lib::{freeze::Frozen, parallel, peers::Peers, process::Memory};
use ckpt_storage::{CHUNK_BYTES, Extent, ImageReader};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use std::collections::BTreeMap;
use std::{fs::File, io::Write, path::Path};

/// What one page table maps.
const TABLE_BYTES: u64 = 2 << 20;

/// Writes the page images that CRIU restores from.
pub fn unpack_pages(image: &ImageReader, job: &Frozen, images: &Path) -> Result<()> {
    parallel::for_each(job.pids().into_iter(), |pid, scratch| {
        let mut file = File::create(pages::image_path(images, pid)?)?;
        let extents = image.extents(&pages::stream_name(pid, false))?;
        extents.iter().try_for_each(|extent| Ok(file.write_all(read(image, extent, scratch)?)?))
    })
}

/// Fills the bulk into the restored, frozen `job`, of which the processes `bound` are bound.
pub fn fill(image: &ImageReader, job: &Frozen, bound: &[(i32, CpuSet)], peers: &dyn Peers) -> Result<()> {
    let open = |pid| Ok((pid, (Memory::open(pid)?, job.cpu_id_fields(pid))));
    let memories = job.pids().into_iter().map(open).collect::<Result<BTreeMap<_, _>>>()?;
    let write = |pid, address: u64, bytes: &[u8]| {
        let (memory, kernels): &(Memory, Vec<_>) = &memories[&pid];
        let parts = pages::split(address..address + bytes.len() as u64, kernels);
        let mut ours = parts.into_iter().filter(|(_, is_kernels)| !is_kernels);
        ours.try_for_each(|(part, _)| {
            memory.write(part.start, &bytes[(part.start - address) as usize..(part.end - address) as usize])
        })
        .with_context(|| format!("cannot fill in the memory of {} at {address:#x}", job.describe(pid)))
    };
    // A page lands on the NUMA node of the thread that writes it first.
    parallel::for_each(bound.iter(), |(pid, cpus), _| {
        sched_setaffinity(Pid::from_raw(0), cpus)?;
        read_bulk(image, &[*pid], peers, write)
    })?;
    let free: Vec<i32> = job.pids().into_iter().filter(|&pid| bound.iter().all(|process| process.0 != pid)).collect();
    read_bulk(image, &free, peers, write)
}

/// Proves that [`fill`] will meet no damage.
pub fn verify(image: &ImageReader, job: &Frozen, peers: &dyn Peers) -> Result<()> {
    read_bulk(image, &job.pids(), peers, |_, _, _| Ok(()))
}

fn read_bulk(
    image: &ImageReader,
    pids: &[i32],
    peers: &dyn Peers,
    use_bytes: impl Fn(i32, u64, &[u8]) -> Result<()> + Sync,
) -> Result<()> {
    let mut stretches = Vec::new();
    for &pid in pids {
        stretches.extend(stretches_of(image, pid)?.map(|extents| (pid, extents)));
    }
    parallel::for_each(stretches.into_iter(), |(pid, extents), scratch| {
        ensure!(!peers.called_off(), "the restart was called off");
        // Fresh memory is zero already, and costs nothing until it is touched.
        for extent in extents.iter().filter(|extent| !extent.is_zero()) {
            use_bytes(pid, extent.offset(), read(image, extent, scratch)?)?;
            peers.progress(extent.length() as u64);
        }
        Ok(())
    })
}

/// The bulk of a process, by the page table that maps it: threads that fill the same one wait for its lock.
fn stretches_of(image: &ImageReader, pid: i32) -> Result<impl Iterator<Item = &[Extent]>> {
    let stream = pages::stream_name(pid, true);
    let extents = if image.streams().contains(&stream.as_str()) { image.extents(&stream)? } else { &[] };
    Ok(extents.chunk_by(|one, next| one.offset() / TABLE_BYTES == next.offset() / TABLE_BYTES))
}

fn read<'a>(image: &ImageReader, extent: &Extent, scratch: &'a mut Vec<u8>) -> Result<&'a [u8]> {
    scratch.resize(CHUNK_BYTES, 0);
    let bytes = &mut scratch[..extent.length()];
    image.read(extent, bytes)?;
    Ok(bytes)
}
