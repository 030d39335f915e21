//! Lists the pages of an area of anonymous memory, from `/proc/PID/pagemap`.

use crate::process::PAGE_BYTES;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

// These are the `PAGE_IS_*` categories of `<linux/fs.h>`.
const REGISTERED: u64 = 1 << 0;
const WRITTEN: u64 = 1 << 1;
const PRESENT: u64 = 1 << 3;
const SWAPPED: u64 = 1 << 4;
const ZERO: u64 = 1 << 5;
const HUGE: u64 = 1 << 6;
pub const GUARD: u64 = 1 << 8;

// These are bits of the file's entries.
const ENTRY_SOFT_DIRTY: u64 = 1 << 55;
const ENTRY_EXCLUSIVE: u64 = 1 << 56;
const ENTRY_GUARD: u64 = 1 << 58;
const ENTRY_FILE: u64 = 1 << 61;
const ENTRY_SWAPPED: u64 = 1 << 62;
const ENTRY_PRESENT: u64 = 1 << 63;

const PAGE: u64 = PAGE_BYTES as u64;
const ENTRY_BYTES: usize = size_of::<u64>();
const REGIONS_PER_CALL: usize = 512;
const ENTRIES_PER_CALL: u64 = 1 << 14;

/// The pages of an area. Each list is in order of address, and no two of its ranges touch.
#[derive(Debug, Default)]
pub struct AreaPages {
    /// These hold something, in memory or in swap.
    pub used: Vec<Range<u64>>,
    /// These are in memory, and the kernel has seen no write since it was told to watch them.
    pub clean: Vec<Range<u64>>,
    /// These are known to be transparent huge pages.
    pub huge: Vec<Range<u64>>,
}

/// The kernel's `struct pm_scan_arg`.
#[repr(C)]
#[derive(Default)]
struct ScanArguments {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

nix::ioctl_readwrite!(pagemap_scan, b'f', 16, ScanArguments);

/// Lists by `PAGEMAP_SCAN` the pages that are in no `excluded` category. A page is clean if a userfaultfd protects it.
pub fn scan(pagemap: &File, area: &Range<u64>, excluded: u64) -> nix::Result<AreaPages> {
    let excluded = ZERO | excluded;
    let mut pages = AreaPages::default();
    let mut regions = vec![[0u64; 3]; REGIONS_PER_CALL];
    let mut start = area.start;
    while start < area.end {
        let mut scan = ScanArguments {
            size: size_of::<ScanArguments>() as u64,
            start,
            end: area.end,
            vec: regions.as_mut_ptr() as u64,
            vec_len: regions.len() as u64,
            category_inverted: excluded,
            category_mask: excluded,
            category_anyof_mask: PRESENT | SWAPPED,
            return_mask: REGISTERED | WRITTEN | PRESENT | HUGE,
            ..ScanArguments::default()
        };
        // SAFETY: the kernel writes at most `vec_len` regions, of three words each.
        let count = unsafe { pagemap_scan(pagemap.as_raw_fd(), &raw mut scan) }? as usize;
        for &[start, end, categories] in &regions[..count] {
            append(&mut pages.used, start..end);
            if categories & (REGISTERED | WRITTEN | PRESENT) == REGISTERED | PRESENT {
                append(&mut pages.clean, start..end);
            }
            if categories & HUGE != 0 {
                append(&mut pages.huge, start..end);
            }
        }
        // Some kernels report a `walk_end` short of the regions that they return.
        start = pages.used.last().map_or(scan.walk_end, |last| last.end.max(scan.walk_end));
    }
    Ok(pages)
}

/// Lists the pages by their entries, as every kernel can. A page is clean if it lacks the soft-dirty bit.
///
/// It must also be the process's alone. The shared page of zeros, which replaces a discarded page, never has that bit.
pub fn read_entries(pagemap: &File, area: &Range<u64>) -> io::Result<AreaPages> {
    let mut pages = AreaPages::default();
    let mut bytes = Vec::new();
    for start in area.clone().step_by((ENTRIES_PER_CALL * PAGE) as usize) {
        let count = ENTRIES_PER_CALL.min((area.end - start) / PAGE);
        bytes.resize(count as usize * ENTRY_BYTES, 0);
        pagemap.read_exact_at(&mut bytes, start / PAGE * ENTRY_BYTES as u64)?;
        for (page, &entry) in (start..).step_by(PAGE_BYTES).zip(bytes.as_chunks().0) {
            let entry = u64::from_ne_bytes(entry);
            if entry & (ENTRY_PRESENT | ENTRY_SWAPPED) == 0 || entry & (ENTRY_FILE | ENTRY_GUARD) != 0 {
                continue;
            }
            append(&mut pages.used, page..page + PAGE);
            if entry & (ENTRY_PRESENT | ENTRY_EXCLUSIVE | ENTRY_SOFT_DIRTY) == ENTRY_PRESENT | ENTRY_EXCLUSIVE {
                append(&mut pages.clean, page..page + PAGE);
            }
        }
    }
    Ok(pages)
}

/// Adds `range` at the end of `ranges`, as a part of the last one if they touch.
pub fn append(ranges: &mut Vec<Range<u64>>, range: Range<u64>) {
    match ranges.last_mut().filter(|last| last.end == range.start) {
        Some(last) => last.end = range.end,
        None => ranges.push(range),
    }
}

/// Tries a scan of this process's first page. A kernel refuses a request or a category that it does not know.
pub fn accepts_scan(excluded: u64) -> bool {
    File::open("/proc/self/pagemap").is_ok_and(|pagemap| scan(&pagemap, &(0..PAGE), excluded).is_ok())
}

/// Whether a page that has just been written has the soft-dirty bit.
pub fn sets_soft_dirty_bits() -> bool {
    let written = std::hint::black_box(Box::new(1));
    let page = std::ptr::from_ref(&*written) as u64 / PAGE;
    let mut entry = [0; ENTRY_BYTES];
    let read = |pagemap: File| pagemap.read_exact_at(&mut entry, page * ENTRY_BYTES as u64);
    File::open("/proc/self/pagemap").and_then(read).is_ok() && u64::from_ne_bytes(entry) & ENTRY_SOFT_DIRTY != 0
}
