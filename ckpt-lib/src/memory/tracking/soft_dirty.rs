//! Watching all of a process's memory at once, by soft-dirty bits.
//!
//! The bits alone can mislead. `mremap` moves whole page tables with their bits, so one clean area can take another's
//! place, and any process of the user's can clear them. So a few random pages of each area, its *witnesses*, are made
//! dirty at once. An area is believed only if it has its old bounds, at least half of it is clean, and no witness is.
//! The chance that other bits pass this test is at most 2⁻⁶⁴.

use super::Watch;
use super::piece::Piece;
use crate::memory::large::{self, LargeArea};
use crate::memory::pages::{self, is_within};
use crate::process::{Memory, PAGE_BYTES};
use crate::secret;
use crate::sys::{kernel, pagemap::append};
use anyhow::Result;
use ckpt_storage::ChunkName;
use std::collections::BTreeMap;
use std::ops::Range;

const PAGE: u64 = PAGE_BYTES as u64;
const WITNESSES: usize = 64;
/// Writing this to `/proc/PID/clear_refs` clears the bits.
const CLEAR_SOFT_DIRTY: &str = "4";

#[derive(Debug, Default)]
pub struct SoftDirty {
    areas: Vec<ClearedArea>,
}

/// An area as it was when its bits were last cleared.
#[derive(Debug)]
struct ClearedArea {
    range: Range<u64>,
    /// The pages that were clean then.
    cleared: Vec<Range<u64>>,
    /// Each witness's bytes, by its address. They alone can tell whether the job has written to it.
    /// They are left out if the job will run while it is copied, as it could change them and then change them back.
    witnesses: BTreeMap<u64, Option<ChunkName>>,
}

impl SoftDirty {
    /// Lists the process's large areas, with no page taken for clean that cannot be believed.
    pub fn list(&self, pid: i32) -> Result<Vec<LargeArea>> {
        let memory = Memory::open(pid)?;
        let mut areas = large::list_by_entries(pid)?;
        // KSM may be started at any time.
        let believed = if kernel::merges_pages() { &[] } else { self.areas.as_slice() };
        for LargeArea { range, pages } in &mut areas {
            pages.clean = match believed.iter().find(|area| area.range == *range && area.agrees_with(&pages.clean)) {
                Some(area) => area.with_unchanged_witnesses(&pages.clean, &memory)?,
                None => Vec::new(),
            };
        }
        Ok(areas)
    }

    /// Clears the bits, if what that will save outweighs the faults of the busy pieces.
    pub fn watch(&mut self, pid: i32, pieces: &mut [Piece], watch: Watch) -> Result<()> {
        let unwatched_bytes = |is_quiet: bool| -> u64 {
            pieces.iter().filter(|piece| !piece.is_watched() && piece.is_quiet() == is_quiet).map(Piece::length).sum()
        };
        if pieces.is_empty() || (watch == Watch::Quiet && unwatched_bytes(true) <= unwatched_bytes(false)) {
            return Ok(());
        }
        std::fs::write(format!("/proc/{pid}/clear_refs"), CLEAR_SOFT_DIRTY)?;
        let memory = Memory::open(pid)?;
        let areas = large::list_by_entries(pid)?.into_iter();
        self.areas = areas.map(|area| ClearedArea::with_witnesses(area, &memory, watch)).collect::<Result<_>>()?;
        pieces.iter_mut().for_each(Piece::note_watched);
        Ok(())
    }
}

impl ClearedArea {
    fn with_witnesses(area: LargeArea, memory: &Memory, watch: Watch) -> Result<Self> {
        let cleared = area.pages.clean;
        let mut witnesses = BTreeMap::new();
        for _ in 0..WITNESSES {
            let Some(address) = random_page(&cleared)? else { break };
            let page = read_page(memory, address)?;
            memory.write(address, &page[..1])?;
            witnesses.insert(address, (watch == Watch::Quiet).then(|| ChunkName::of(&page)));
        }
        Ok(Self { range: area.range, cleared, witnesses })
    }

    fn agrees_with(&self, clean: &[Range<u64>]) -> bool {
        let parts = self.cleared.iter().flat_map(|range| pages::split(range.clone(), clean));
        let still_clean: Vec<_> = parts.filter_map(|(part, is_clean)| is_clean.then_some(part)).collect();
        let has_clean_witness = self.witnesses.keys().any(|&page| is_within(&(page..page + PAGE), clean));
        !self.witnesses.is_empty() && !has_clean_witness && 2 * total_bytes(&still_clean) >= total_bytes(&self.cleared)
    }

    fn with_unchanged_witnesses(&self, clean: &[Range<u64>], memory: &Memory) -> Result<Vec<Range<u64>>> {
        let mut ranges = clean.to_vec();
        for (&address, &bytes) in &self.witnesses {
            if Some(ChunkName::of(&read_page(memory, address)?)) == bytes {
                ranges.push(address..address + PAGE);
            }
        }
        ranges.sort_unstable_by_key(|range| range.start);
        let mut joined = Vec::new();
        ranges.into_iter().for_each(|range| append(&mut joined, range));
        Ok(joined)
    }
}

fn total_bytes(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

fn random_page(ranges: &[Range<u64>]) -> Result<Option<u64>> {
    let Some(mut index) = u64::from_ne_bytes(secret::random()?).checked_rem(total_bytes(ranges) / PAGE) else {
        return Ok(None);
    };
    Ok(ranges.iter().find_map(|range| {
        let address = range.start + index * PAGE;
        index = index.saturating_sub((range.end - range.start) / PAGE);
        range.contains(&address).then_some(address)
    }))
}

fn read_page(memory: &Memory, address: u64) -> Result<[u8; PAGE_BYTES]> {
    let mut page = [0; PAGE_BYTES];
    memory.read(address, &mut page)?;
    Ok(page)
}
