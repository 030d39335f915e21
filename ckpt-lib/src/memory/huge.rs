//! Nameless mappings of huge pages (`MAP_HUGETLB`) as a [resource](crate::resource).
//!
//! CRIU cannot save them without privilege, so the shim hides them from it. They stay as they are in the running job.
//! At a restart CRIU leaves a placeholder for each, and the process is made to map the memory anew.

use super::{pages, restore::read_extent};
use crate::criu::images::edit_address_space;
use crate::files::save::ChunkBuffer;
use crate::freeze::{Frozen, Injector, NO_FD, inject_syscall};
use crate::process::{self, Memory, PAGE_BYTES, PageState};
use crate::resource::{CheckContext, Resource, RestoreContext, SaveContext, StoreContext};
use crate::sys::mmap::{create_huge_memfd, huge_page_bytes, huge_size_flag};
use crate::{parallel, record};
use anyhow::{Context, Result};
use ckpt_abi::paths::HIDDEN_DEVICES;
use ckpt_format::memory::{HugeMapping, HugeObject, HugePagesRecord};
use ckpt_storage::is_zero;
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::ops::Range;
use std::sync::Arc;

/// The huge-page mappings of a node's processes.
#[derive(Default)]
pub(crate) struct HugePagesResource {
    saved: HugePagesRecord,
    chunks: ChunkBuffer,
}

impl Resource for HugePagesResource {
    fn before_dump(&mut self, context: &SaveContext) -> Result<Vec<String>> {
        self.saved.objects = find_and_hide(context.job)?;
        Ok(Vec::new())
    }

    fn save(&mut self, context: &SaveContext) -> Result<()> {
        for (index, object) in self.saved.objects.iter().enumerate() {
            copy(object, &stream_name(index).into(), &self.chunks, context)
                .with_context(|| format!("cannot read the huge pages of {}", holder(object, context.job)))?;
            for HugeMapping { pid, range, .. } in &object.mappings {
                edit_address_space(context.criu_images, *pid, |space| space.add_placeholder(range, libc::PROT_NONE))?;
            }
        }
        Ok(())
    }

    fn store(&mut self, context: &mut StoreContext) -> Result<()> {
        std::mem::take(&mut self.chunks).store(context.image, context.coordinator)?;
        record::write_optional(context.image, std::mem::take(&mut self.saved))
    }

    fn end_round(&mut self) {
        self.chunks = ChunkBuffer::default();
    }

    fn verify(&mut self, context: &CheckContext) -> Result<()> {
        let HugePagesRecord { objects } = record::read_optional(context.image)?;
        for index in 0..objects.len() {
            parallel::for_each(context.image.extents(&stream_name(index))?.iter(), |extent, scratch| {
                context.coordinator.advance(0);
                read_extent(context.image, extent, scratch).map(drop)
            })?;
        }
        Ok(())
    }

    fn finish_restore(&mut self, context: &RestoreContext) -> Result<()> {
        let HugePagesRecord { objects } = record::read_optional(context.image)?;
        for (index, object) in objects.iter().enumerate() {
            let stream = stream_name(index);
            if restore(object, &stream, true, context).is_err() {
                let holder = holder(object, context.job);
                restore(object, &stream, false, context)
                    .with_context(|| format!("cannot put back the huge pages of {holder}"))?;
                context.coordinator.notify(format!(
                    "{holder} goes on with ordinary pages, as this host has too few huge ones free (vm.nr_hugepages)"
                ));
            }
        }
        Ok(())
    }
}

fn stream_name(index: usize) -> String {
    format!("huge-pages/{index}")
}

fn holder(object: &HugeObject, job: &Frozen) -> String {
    job.describe(object.mappings.first().map_or(0, |mapping| mapping.pid))
}

fn offsets(mapping: &HugeMapping) -> Range<u64> {
    mapping.offset..mapping.offset + (mapping.range.end - mapping.range.start)
}

/// Lists the job's objects, and tells the shim which devices they are on.
fn find_and_hide(job: &Frozen) -> Result<Vec<HugeObject>> {
    let mut objects = BTreeMap::new();
    let mut devices = BTreeSet::new();
    for pid in job.pids() {
        for mapping in process::mappings(pid)? {
            let Some(page_bytes) = huge_page_bytes(mapping.device) else { continue };
            devices.insert(format!("{:02x}:{:02x}\n", libc::major(mapping.device), libc::minor(mapping.device)));
            let is_reserved = !process::mapping_detail(pid, mapping.range.start, "VmFlags:")?.contains("nr");
            let is_shared = mapping.shared;
            let private_to = (!is_shared).then_some((pid, mapping.range.start));
            let new = HugeObject { page_bytes, is_shared, is_reserved, mappings: Vec::new() };
            let object = objects.entry((mapping.device, mapping.inode, private_to)).or_insert(new);
            let protection = mapping.protection();
            object.mappings.push(HugeMapping { pid, range: mapping.range, offset: mapping.offset, protection });
        }
    }
    if !devices.is_empty() {
        fs::write(HIDDEN_DEVICES, String::from_iter(devices))?;
    }
    Ok(objects.into_values().collect())
}

/// Copies each huge page of the object once, from the first mapping that has it.
fn copy(object: &HugeObject, stream: &Arc<str>, chunks: &ChunkBuffer, context: &SaveContext) -> Result<()> {
    // An object of nothing but zeros has no chunk, and still needs its stream.
    context.image.put(stream, 0, &[])?;
    let mut copied = BTreeSet::new();
    for mapping in &object.mappings {
        let memory = Memory::open(mapping.pid)?;
        let address_of = |offset: u64| mapping.range.start + (offset - mapping.offset);
        let mut pieces = Vec::new();
        for offset in offsets(mapping).step_by(object.page_bytes as usize).filter(|&offset| copied.insert(offset)) {
            let address = address_of(offset);
            // A shared page may have been written by a process that is gone, so only a read can tell.
            let has_page = match object.is_shared {
                true => memory.read_unpinned(address, &mut [0]).is_ok(),
                false => memory.page_states(&(address..address + PAGE_BYTES as u64))? != [PageState::Absent],
            };
            pieces.extend(pages::cut_into_chunks(&(offset..offset + object.page_bytes)).filter(|_| has_page));
        }
        let read = if object.is_shared { Memory::read } else { Memory::read_keeping_shared };
        parallel::for_each(pieces.into_iter(), |piece, _| {
            let mut bytes = vec![0; (piece.end - piece.start) as usize];
            read(&memory, address_of(piece.start), &mut bytes)?;
            context.coordinator.advance(0);
            if is_zero(&bytes) {
                return Ok(());
            }
            chunks.hold_or_store(stream, piece.start, bytes, context.budget, context.image, context.coordinator)
        })?;
    }
    Ok(())
}

/// Maps the object in the place of whatever is at its addresses, and fills it.
fn restore(object: &HugeObject, stream: &str, with_huge_pages: bool, context: &RestoreContext) -> Result<()> {
    let RestoreContext { job, image, coordinator, .. } = *context;
    map(object, with_huge_pages, job)?;
    let memories: Vec<_> = object.mappings.iter().map(|mapping| Memory::open(mapping.pid)).collect::<Result<_>>()?;
    parallel::for_each(image.extents(stream)?.iter(), |extent, scratch| {
        let mut mappings = object.mappings.iter().zip(&memories);
        let (mapping, memory) = mappings
            .find(|(mapping, _)| offsets(mapping).contains(&extent.offset()))
            .context("a page is not mapped")?;
        memory.write(mapping.range.start + (extent.offset() - mapping.offset), read_extent(image, extent, scratch)?)?;
        coordinator.advance(extent.length() as u64);
        Ok(())
    })?;
    for HugeMapping { pid, range, protection, .. } in &object.mappings {
        let arguments = [range.start, range.end - range.start, *protection as u64];
        inject_syscall(job, *pid, "mprotect", libc::SYS_mprotect, &arguments)?;
    }
    Ok(())
}

/// Makes all the object's mappings, empty and writable.
fn map(object: &HugeObject, with_huge_pages: bool, job: &Frozen) -> Result<()> {
    let mut flags = libc::MAP_FIXED | if object.is_reserved { 0 } else { libc::MAP_NORESERVE };
    let mut shared_file = None;
    if object.is_shared {
        let file = match with_huge_pages {
            true => create_huge_memfd(object.page_bytes)?,
            false => File::from(memfd_create("huge-pages", MFdFlags::MFD_CLOEXEC)?),
        };
        file.set_len(object.mappings.iter().map(|mapping| offsets(mapping).end).max().unwrap_or(0))?;
        shared_file = Some(file);
        flags |= libc::MAP_SHARED;
    } else {
        flags |= libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        flags |= if with_huge_pages { libc::MAP_HUGETLB | huge_size_flag(object.page_bytes) as i32 } else { 0 };
    }
    let protection = (libc::PROT_READ | libc::PROT_WRITE) as u64;
    for HugeMapping { pid, range, offset, .. } in &object.mappings {
        let mut injector = Injector::new(job, *pid)?;
        let (fd, offset) = match &shared_file {
            Some(file) => (injector.send_fd(file)?, *offset),
            None => (NO_FD, 0),
        };
        let arguments = [range.start, range.end - range.start, protection, flags as u64, fd, offset];
        inject_syscall(job, *pid, "mmap", libc::SYS_mmap, &arguments).or_else(|error| {
            // A failed call has removed the placeholder, and nothing else must take its place.
            let placeholder = (libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
            inject_syscall(job, *pid, "mmap", libc::SYS_mmap, &[arguments[0], arguments[1], 0, placeholder, NO_FD, 0])?;
            Err(error)
        })?;
    }
    Ok(())
}
