//! The memory that holds a copy of the job's until it is stored.

use crate::{parallel, peers::Peers, process::PAGE_BYTES};
use anyhow::Result;
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};
use std::{ffi::c_void, num::NonZeroUsize, ptr::NonNull};

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Kept from round to round, since fresh pages cost more than the copy into them does.
#[derive(Debug, Default)]
pub struct Buffer {
    mapping: Option<(NonNull<c_void>, usize)>,
    length: usize,
}

// SAFETY: the mapping is this value's alone, like a `Vec`'s.
unsafe impl Send for Buffer {}

impl Buffer {
    /// Makes it `length` bytes long, with every page in place, so that the pause pays for no fault.
    /// It stays empty if `ulimit -v` or strict overcommit forbid that, and the round streams.
    pub fn claim(&mut self, length: usize, peers: &dyn Peers) -> Result<()> {
        if self.mapping.is_none_or(|(_, capacity)| capacity < length) {
            *self = Self::default();
            // Addresses are free, and a job tends to grow.
            let Some(capacity) = NonZeroUsize::new((length * 2).next_multiple_of(HUGE_PAGE_BYTES)) else {
                return Ok(());
            };
            let (access, flags) =
                (ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE);
            // SAFETY: a new mapping, at an address that the kernel picks.
            let Ok(start) = (unsafe { mmap_anonymous(None, capacity, access, flags) }) else { return Ok(()) };
            self.mapping = Some((start, capacity.get()));
            self.advise(MmapAdvise::MADV_HUGEPAGE);
            self.advise(MmapAdvise::MADV_DONTFORK);
        }
        self.length = length;
        parallel::for_each(self.bytes().chunks_mut(16 * HUGE_PAGE_BYTES), |stretch, _| {
            stretch.iter_mut().step_by(PAGE_BYTES).for_each(|byte| *byte = 0);
            peers.progress(0);
            Ok(())
        })
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        match self.mapping {
            // SAFETY: `length` is within the mapping, which `self` keeps and lends only here.
            Some((start, _)) => unsafe { std::slice::from_raw_parts_mut(start.as_ptr().cast(), self.length) },
            None => &mut [],
        }
    }

    /// Lets the kernel take the pages whenever anybody needs them.
    pub fn give_back(&mut self) {
        self.length = 0;
        self.advise(MmapAdvise::MADV_FREE);
    }

    /// Only speed depends on advice, so a kernel may refuse it.
    fn advise(&mut self, advice: MmapAdvise) {
        if let Some((start, capacity)) = self.mapping {
            // SAFETY: the mapping is ours, and holds nothing that is read before it is written again.
            let _ = unsafe { madvise(start, capacity, advice) };
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some((start, capacity)) = self.mapping {
            // SAFETY: no borrow of the mapping outlives `self`.
            let _ = unsafe { munmap(start, capacity) };
        }
    }
}
