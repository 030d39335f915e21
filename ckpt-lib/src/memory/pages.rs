//! The two streams that a process's pages are stored in, and which pages go into which.
//!
//! Offsets in both are addresses. `memory/PID` is the *bulk*: private, anonymous and writable. It is
//! taken out of CRIU's page map, and filled in after CRIU's restore. `pages/PID` is what is left, which
//! CRIU reads from its page image.

pub use crate::compat::memory::pages::*;

use crate::criu::images::{self, Pagemap};
use crate::process;
use anyhow::{Result, ensure};
use ckpt_storage::CHUNK_BYTES;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::path::{Path, PathBuf};

/// Adjacent pages of one process that are to be saved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PageRun {
    pub pid: i32,
    pub range: Range<u64>,
    /// Whether they are part of the bulk.
    pub bulk: bool,
}

impl PageRun {
    /// Its size in bytes.
    pub fn length(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }

    /// The stream that it is stored in.
    pub fn stream(&self) -> String {
        stream_name(self.pid, self.bulk)
    }
}

/// The stream that holds the bulk of `pid`, or else its other pages.
pub fn stream_name(pid: i32, bulk: bool) -> String {
    format!("{}/{pid}", if bulk { "memory" } else { "pages" })
}

/// The file, in the folder `criu_images`, that CRIU reads the pages of `pid` from.
pub fn image_path(criu_images: &Path, pid: i32) -> Result<PathBuf> {
    Ok(Pagemap::read(criu_images, pid)?.pages_path)
}

/// Lists the pages that CRIU's dump would have saved, and takes the bulk out of its page maps.
pub(crate) fn extract_from_pagemaps(criu_images: &Path, pids: &[i32]) -> Result<Vec<PageRun>> {
    let mut runs = Vec::new();
    for &pid in pids {
        let bulk_areas = bulk_areas(pid)?;
        let mut pagemap = Pagemap::read(criu_images, pid)?;
        for entry in std::mem::take(&mut pagemap.entries) {
            for (range, bulk) in split(entry.range()?, &bulk_areas) {
                if !bulk {
                    pagemap.entries.push(entry.narrowed_to(&range));
                }
                runs.push(PageRun { pid, range, bulk });
            }
        }
        // This is only the link to `/dev/null`.
        std::fs::remove_file(&pagemap.pages_path)?;
        pagemap.write()?;
    }
    ensure!(
        !images::has_shared_memory_pagemap(criu_images)?,
        "the job has a kind of shared memory that cannot be saved without root"
    );
    Ok(runs)
}

pub(crate) fn is_bulk(mapping: &process::Mapping) -> bool {
    mapping.writable && !mapping.shared && mapping.inode == 0
}

fn bulk_areas(pid: i32) -> Result<Vec<Range<u64>>> {
    let mut mappings = process::mappings(pid)?;
    mappings.retain(is_bulk);
    Ok(mappings.into_iter().map(|mapping| mapping.range).collect())
}

/// Cuts at fixed addresses, so that a heap that grows shifts no chunk.
pub(crate) fn cut_into_chunks(range: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
    const CHUNK: u64 = CHUNK_BYTES as u64;
    let Range { start, end } = *range;
    (start / CHUNK..end.div_ceil(CHUNK)).map(move |index| (index * CHUNK).max(start)..((index + 1) * CHUNK).min(end))
}

/// Whether one of `areas`, which are sorted and disjoint, holds all of `range`.
pub(super) fn is_within(range: &Range<u64>, areas: &[Range<u64>]) -> bool {
    let first_not_before = areas.get(areas.partition_point(|area| area.end <= range.start));
    first_not_before.is_some_and(|area| area.start <= range.start && range.end <= area.end)
}

/// Cuts `range` into the parts that are inside and outside `areas`, which are sorted and disjoint.
/// Each part comes with whether it is inside.
pub fn split(range: Range<u64>, areas: &[Range<u64>]) -> Vec<(Range<u64>, bool)> {
    let mut parts = Vec::new();
    let mut next = range.start;
    let first_overlapping = areas.partition_point(|area| area.end <= range.start);
    for area in areas[first_overlapping..].iter().take_while(|area| area.start < range.end) {
        let inside = area.start.max(next)..area.end.min(range.end);
        parts.push((next..inside.start, false));
        next = inside.end;
        parts.push((inside, true));
    }
    parts.push((next..range.end, false));
    parts.retain(|(part, _)| !part.is_empty());
    parts
}

#[test]
fn a_split_covers_each_address_once_and_labels_it_rightly() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..2000 {
        let mut edges: Vec<u64> = (0..8).map(|_| random.u64(..40)).collect();
        edges.sort();
        let areas: Vec<_> = edges.chunks(2).map(|pair| pair[0]..pair[1]).filter(|area| !area.is_empty()).collect();
        let range = random.u64(..20)..random.u64(20..40);
        let labels = split(range.clone(), &areas)
            .into_iter()
            .flat_map(|(part, inside)| part.map(move |address| (address, inside)));
        assert!(labels.eq(range.map(|address| (address, areas.iter().any(|area| area.contains(&address))))));
    }
}

#[test]
fn runs_are_cut_at_the_same_addresses_wherever_they_start() {
    const CHUNK: u64 = CHUNK_BYTES as u64;
    let pieces: Vec<_> = cut_into_chunks(&(CHUNK - 4096..2 * CHUNK + 8192)).collect();
    assert_eq!(pieces, [CHUNK - 4096..CHUNK, CHUNK..2 * CHUNK, 2 * CHUNK..2 * CHUNK + 8192]);
}
