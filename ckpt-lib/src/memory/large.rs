//! Large areas of plain memory, which CRIU is not even shown.
//!
//! Only to list and discard pages, CRIU spends about a seventh of a full dump's time, on one thread.
//! So we list the pages of large areas ourselves and copy them while it works on the rest. The shim
//! in CRIU reports an area as empty if [`LARGE_AREAS`] has a file for it.

use super::pages::PageRun;
use crate::process::{self, Mapping};
use crate::sys::pagemap::{self, AreaPages};
use crate::{criu, sys::kernel};
use anyhow::{Context, Result};
use ckpt_abi::paths::LARGE_AREAS;
use std::fs::File;
use std::ops::Range;
use std::path::Path;

/// The least size of a large area. It is above the usual size of a thread's stack.
const MIN_AREA_BYTES: u64 = 16 << 20;

/// One mapping of one process.
#[derive(Debug)]
pub struct LargeArea {
    pub range: Range<u64>,
    pub pages: AreaPages,
}

/// Lists the large areas of `pid` in the quickest way. The result is exact only if the process stands still.
pub fn list(pid: i32) -> Result<Vec<LargeArea>> {
    if !kernel::PAGEMAP_SCAN.is_available() {
        return list_by_entries(pid);
    }
    let excluded = if kernel::PAGEMAP_SCAN_GUARD.is_available() { pagemap::GUARD } else { 0 };
    list_with(pid, |file, range| Ok(pagemap::scan(file, range, excluded)?))
}

/// Does as [`list`], by [`pagemap::read_entries`].
pub fn list_by_entries(pid: i32) -> Result<Vec<LargeArea>> {
    list_with(pid, |file, range| Ok(pagemap::read_entries(file, range)?))
}

fn list_with(pid: i32, list_pages: impl Fn(&File, &Range<u64>) -> Result<AreaPages>) -> Result<Vec<LargeArea>> {
    let file = File::open(format!("/proc/{pid}/pagemap"))?;
    let with_pages = |range| Ok(LargeArea { pages: list_pages(&file, &range)?, range });
    let areas: Result<_> = ranges(pid)?.into_iter().map(with_pages).collect();
    areas.with_context(|| format!("cannot list the pages of process {pid}"))
}

/// The addresses of the large areas of `pid`.
pub fn ranges(pid: i32) -> Result<Vec<Range<u64>>> {
    Ok(process::mappings(pid)?.into_iter().filter(is_large_and_plain).map(|mapping| mapping.range).collect())
}

/// The pid and the addresses of each area that CRIU's next dump will take for empty.
#[derive(Debug, Default)]
pub struct HiddenAreas(Vec<(i32, Range<u64>)>);

impl HiddenAreas {
    /// Hides the large areas of `pids`.
    pub fn hide(pids: &[i32]) -> Result<Self> {
        criu::empty_folder(Path::new(LARGE_AREAS))?;
        let mut hidden = Vec::new();
        for &pid in pids {
            for range in ranges(pid)? {
                File::create(format!("{LARGE_AREAS}/{pid}-{:x}-{:x}", range.start, range.end))?;
                hidden.push((pid, range));
            }
        }
        Ok(Self(hidden))
    }

    /// Whether `run`, which lies within one mapping, is in one of the areas. A CRIU may list it in spite of the shim.
    pub fn contain(&self, run: &PageRun) -> bool {
        self.0.iter().any(|(pid, area)| *pid == run.pid && area.contains(&run.range.start))
    }
}

/// Whether `mapping` is large, private, anonymous and writable.
/// An executable area does not count, because CRIU borrows the start of one for a moment, for code of its own.
fn is_large_and_plain(mapping: &Mapping) -> bool {
    let Mapping { range, writable, executable, shared, name, .. } = mapping;
    let is_anonymous = name.is_empty() || name == b"[heap]";
    is_anonymous && *writable && !executable && !shared && range.end - range.start >= MIN_AREA_BYTES
}
