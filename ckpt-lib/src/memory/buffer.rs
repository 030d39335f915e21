//! The memory that holds a copy of the job's until it is stored.

use super::Alarm;
use crate::sys::mmap::AnonymousMapping;
use crate::{coordinator::Progress, parallel, process::PAGE_BYTES};
use anyhow::Result;
use std::num::NonZeroUsize;

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// A buffer that is kept from round to round, since fresh pages cost more than the copy into them does.
#[derive(Debug, Default)]
pub struct Buffer {
    mapping: Option<AnonymousMapping>,
    /// How much of the mapping this round may use.
    length: usize,
}

impl Buffer {
    /// Makes it `length` bytes long, with every page in place, so that the pause pays for no fault.
    /// It stays empty if `ulimit -v` or strict overcommit forbid that, and the round then streams all pages.
    pub fn populate(&mut self, length: usize, progress: &dyn Progress) -> Result<()> {
        self.resize(length);
        self.touch(progress)
    }

    /// The first half of [`Self::populate`], which takes no memory.
    pub(super) fn resize(&mut self, length: usize) {
        if self.mapping.as_ref().is_none_or(|mapping| mapping.length() < length) {
            // The old mapping goes first, so that the two never count against a limit together.
            self.mapping = None;
            // Twice the length is mapped, because untouched pages cost nothing and a job tends to grow.
            let capacity = (length * 2).next_multiple_of(HUGE_PAGE_BYTES);
            self.mapping = NonZeroUsize::new(capacity).and_then(|capacity| AnonymousMapping::new(capacity).ok());
        }
        self.length = length;
    }

    /// Has `alarm` free the pages, even if the round is waiting for a disk at that moment.
    pub(super) fn discard_on(&self, alarm: &Alarm) {
        if let Some(mapping) = &self.mapping {
            alarm.on_raise(mapping.discarder());
        }
    }

    /// The second half of [`Self::populate`].
    pub(super) fn touch(&mut self, progress: &dyn Progress) -> Result<()> {
        parallel::for_each(self.bytes().chunks_mut(4 * HUGE_PAGE_BYTES), |part, _| {
            progress.ensure_not_called_off()?;
            for page in part.chunks_mut(PAGE_BYTES) {
                page[0] = 0;
            }
            progress.advance(0);
            Ok(())
        })
    }

    /// The bytes that have been claimed.
    pub fn bytes(&mut self) -> &mut [u8] {
        match &mut self.mapping {
            Some(mapping) => &mut mapping.bytes()[..self.length],
            None => &mut [],
        }
    }

    /// Empties it, and lets the kernel take the pages whenever anybody needs them.
    pub fn give_back(&mut self) {
        self.length = 0;
        if let Some(mapping) = &mut self.mapping {
            mapping.free_lazily();
        }
    }
}
