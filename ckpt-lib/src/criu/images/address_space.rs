//! CRIU's list of the mappings of one process.

use super::generated::images::{AddressSpace, Area};
use crate::sys::mmap::MAP_DROPPABLE;
use anyhow::{Context, Result};
use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

const STATUS_REGULAR: u32 = 1;
const STATUS_HEAP: u32 = 1 << 5;
const STATUS_ANONYMOUS_PRIVATE: u32 = 1 << 9;
const STATUS_GUARD: u32 = 1 << 16;

/// Lets `change` edit the mappings of `pid`, among the images in `folder`.
pub fn edit_address_space<T>(folder: &Path, pid: i32, change: impl FnOnce(&mut AddressSpace) -> T) -> Result<T> {
    let mut result = None;
    super::edit(&folder.join(format!("mm-{pid}.img")), |entries| {
        result = entries.first_mut().map(change);
        Ok(())
    })?;
    result.context("an image of an address space is empty")
}

impl Area {
    fn is_plain(&self) -> bool {
        self.status() & STATUS_ANONYMOUS_PRIVATE != 0 && self.flags() & libc::MAP_GROWSDOWN as u32 == 0
    }
}

impl AddressSpace {
    pub(crate) fn has_guard_region(&self) -> bool {
        self.areas.iter().any(|area| area.status() & STATUS_GUARD != 0)
    }

    pub(crate) fn has_droppable_area(&self) -> bool {
        self.areas.iter().any(|area| area.flags() as i32 & libc::MAP_TYPE == MAP_DROPPABLE)
    }

    /// The addresses of each private, anonymous mapping other than the stack, and whether it is part of the heap.
    pub(crate) fn plain_areas(&self) -> Vec<(Range<u64>, bool)> {
        let plain = self.areas.iter().filter(|area| area.is_plain());
        plain.map(|area| (area.start()..area.end(), area.status() & STATUS_HEAP != 0)).collect()
    }

    /// Cuts the mappings that begin at `starts` at each of `addresses`.
    pub(crate) fn cut_areas(&mut self, starts: &BTreeSet<u64>, addresses: &BTreeSet<u64>) {
        for mut area in std::mem::take(&mut self.areas) {
            if area.is_plain() && starts.contains(&area.start()) {
                for &address in addresses.range(area.start() + 1..area.end()) {
                    self.areas.push(Area { end: Some(address), ..area.clone() });
                    area.set_start(address);
                }
            }
            self.areas.push(area);
        }
    }

    /// Keeps inaccessible mappings from counting as memory while CRIU has them writable.
    pub(crate) fn unreserve_inaccessible_areas(&mut self) {
        for area in self.areas.iter_mut().filter(|area| area.is_plain() && area.protection() == 0) {
            area.set_flags(area.flags() | libc::MAP_NORESERVE as u32);
        }
    }

    /// Adds a mapping of zeros with this `protection`, so that CRIU puts nothing else at these addresses.
    pub(crate) fn add_placeholder(&mut self, range: &Range<u64>, protection: i32) {
        let placeholder = Area {
            start: Some(range.start),
            end: Some(range.end),
            offset: Some(0),
            file_id: Some(0),
            protection: Some(protection as u32),
            flags: Some((libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE) as u32),
            status: Some(STATUS_REGULAR | STATUS_ANONYMOUS_PRIVATE),
            fd: Some(-1),
            ..Area::default()
        };
        // Entries for guard regions follow the last mapping, so this is not a binary search.
        let index = self.areas.iter().position(|area| area.start() > range.start).unwrap_or(self.areas.len());
        self.areas.insert(index, placeholder);
    }
}
