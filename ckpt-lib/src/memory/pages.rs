//! CRIU's page maps, and the two streams that a process's pages are stored in.
//!
//! Offsets in both are addresses. `memory/PID` is the bulk: private, anonymous and writable. It is
//! taken out of the page map, and filled in after CRIU's restore. `pages/PID` is what is left, which
//! CRIU reads from `pages-N.img`, in order of address and with no gaps.

use crate::criu::image::{Image, Message};
use crate::process::{self, PAGE_BYTES};
use anyhow::{Context, Result, bail, ensure};
use std::ops::Range;
use std::path::{Path, PathBuf};

// Fields and flags of CRIU's `pagemap.proto`.
const HEAD_PAGES_ID: u32 = 1;
const ADDRESS: u32 = 1;
const OLD_PAGE_COUNT: u32 = 2;
const FLAGS: u32 = 4;
const PAGE_COUNT: u32 = 5;
/// CRIU's mark for anonymous pages. It lacks on locked ones, and on all if a stack pointer is at the edge of a page.
const FLAG_LAZY: u64 = 1 << 1;
const FLAG_PRESENT: u64 = 1 << 2;

/// Pages that are to be saved.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub pid: i32,
    pub range: Range<u64>,
    pub bulk: bool,
}

impl Run {
    pub fn length(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }

    pub fn stream(&self) -> String {
        stream_name(self.pid, self.bulk)
    }
}

pub fn stream_name(pid: i32, bulk: bool) -> String {
    format!("{}/{pid}", if bulk { "memory" } else { "pages" })
}

/// The file that CRIU reads the pages of `pid` from.
pub fn image_path(images: &Path, pid: i32) -> Result<PathBuf> {
    let map = Image::read(&map_path(images, pid))?;
    let id = map.entries.first().and_then(|head| head.number(HEAD_PAGES_ID)).context("a page map has no head")?;
    Ok(numbered_path(images, id))
}

/// Before a dump: CRIU numbers one page image for each living process, from 1.
pub fn discard_criu_copy(images: &Path, processes: usize) -> Result<()> {
    Ok((1..=processes as u64).try_for_each(|id| std::os::unix::fs::symlink("/dev/null", numbered_path(images, id)))?)
}

/// After a dump: lists the pages that CRIU would have saved, and takes the bulk out of its maps.
pub fn take_over(images: &Path, pids: &[i32]) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    for &pid in pids {
        let anonymous: Vec<_> = process::mappings(pid)?
            .into_iter()
            .filter(|mapping| mapping.writable && !mapping.shared && mapping.inode == 0)
            .map(|mapping| mapping.range)
            .collect();
        Image::edit(&map_path(images, pid), |entries| {
            ensure!(!entries.is_empty(), "a page map has no head");
            for entry in entries.split_off(1) {
                for (range, bulk) in split(read_entry(&entry)?, &anonymous) {
                    if !bulk {
                        entries.push(with_range(entry.clone(), &range));
                    }
                    runs.push(Run { pid, range, bulk });
                }
            }
            Ok(())
        })?;
        std::fs::remove_file(image_path(images, pid)?)?;
    }
    for entry in std::fs::read_dir(images)? {
        if entry?.file_name().to_string_lossy().starts_with("pagemap-shmem-") {
            bail!("the job has a kind of shared memory that cannot be saved without root");
        }
    }
    Ok(runs)
}

fn map_path(images: &Path, pid: i32) -> PathBuf {
    images.join(format!("pagemap-{pid}.img"))
}

fn numbered_path(images: &Path, id: u64) -> PathBuf {
    images.join(format!("pages-{id}.img"))
}

fn read_entry(entry: &Message) -> Result<Range<u64>> {
    let pages = entry.number(PAGE_COUNT).or(entry.number(OLD_PAGE_COUNT));
    match (entry.number(ADDRESS), pages, entry.number(FLAGS)) {
        (Some(start), Some(pages), Some(flags)) if flags & !FLAG_LAZY == FLAG_PRESENT => {
            Ok(start..start + pages * PAGE_BYTES as u64)
        }
        _ => bail!("this CRIU writes page maps that ckpt does not understand"),
    }
}

fn with_range(mut entry: Message, range: &Range<u64>) -> Message {
    let count_field = if entry.number(PAGE_COUNT).is_some() { PAGE_COUNT } else { OLD_PAGE_COUNT };
    entry.set_number(ADDRESS, range.start);
    entry.set_number(count_field, (range.end - range.start) / PAGE_BYTES as u64);
    entry
}

/// Cuts `range` into the parts that are inside and outside `areas`, which are sorted and disjoint.
pub fn split(range: Range<u64>, areas: &[Range<u64>]) -> Vec<(Range<u64>, bool)> {
    let (mut parts, mut next) = (Vec::new(), range.start);
    let overlapping =
        areas[areas.partition_point(|area| area.end <= range.start)..].iter().take_while(|area| area.start < range.end);
    for area in overlapping {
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
