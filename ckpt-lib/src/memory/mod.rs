//! The job's memory as a [resource](crate::resource).
//!
//! CRIU copies pages on one thread, so its copy goes to `/dev/null` and we keep only its page maps.
//! Every core then reads the frozen processes directly. What fits into the buffer is stored while
//! the job runs on; the rest is stored during the pause. No raw page touches a disk or a tmpfs.
//! At a restart CRIU gets only the few pages that it needs, and every core fills in the others.
//! Pages that forked processes have in common take another way, which `shared` describes.
//! Pages that `tracking` knows to be unchanged are not read at all.

pub mod activate;
mod available;
mod buffer;
mod families;
mod guard;
mod huge;
mod large;
pub mod pages;
pub(crate) mod restore;
pub(crate) mod save;
mod shared;
pub(crate) mod staging;
pub(crate) mod tracking;
mod transfer;

#[allow(deprecated)]
pub use crate::compat::memory::{Staged, capture, room};
pub(crate) use available::usable_bytes;
pub use available::{available_bytes, regrowth_bytes, spare_bytes};
pub use buffer::Buffer;
pub(crate) use families::private_bytes;
pub use guard::{Alarm, MemoryGuard};
pub(crate) use huge::HugePagesResource;
pub use transfer::{PageReceiver, PageSender};

use crate::coordinator::Coordinator;
use crate::freeze::Frozen;
use crate::process::Memory;
use crate::resource::{CheckContext, PrepareContext, Resource, RestoreContext, SaveContext, StoreContext};
use crate::sandbox::JOB_ROOT_PID;
use anyhow::{Context, Result};
use save::MemoryCopy;
use staging::Staging;
use std::sync::atomic::AtomicBool;
use tracking::{ListedPiece, Watch, WriteTracker};

/// The private memory of a node's processes.
#[derive(Debug, Default)]
pub(crate) struct MemoryResource {
    /// The buffer waits here from a round that has succeeded until the next.
    idle_buffer: Buffer,
    /// This exists from `prepare` until the round ends.
    copy: Option<MemoryCopy>,
    tracker: WriteTracker,
    /// This holds the pieces of large areas from `watch_writes` until `copy_ahead`.
    watched: Vec<ListedPiece>,
    /// This holds pages from `verify` until `finish_restore`.
    staging: Staging,
    /// Whether the proxy has read or written all of the job's pages.
    pages_were_touched: bool,
    /// Whether [`activate::in_background`] has been started, which is done only once.
    pages_were_activated: bool,
}

impl MemoryResource {
    pub fn new(tracks_writes: bool) -> Self {
        Self { tracker: WriteTracker::new(tracks_writes), ..Self::default() }
    }

    fn copy(&mut self) -> Result<&mut MemoryCopy> {
        self.copy.as_mut().context("the round was not prepared")
    }
}

impl Resource for MemoryResource {
    fn prepare(&mut self, context: &PrepareContext) -> Result<()> {
        let unchanged_bytes = self.tracker.survey(JOB_ROOT_PID, |name| context.image.has(name), context.coordinator)?;
        let changed_bytes = context.job_bytes.saturating_sub(unchanged_bytes);
        // The job goes on growing and writing until it is frozen.
        let wanted = changed_bytes + changed_bytes / 32 + unchanged_bytes / 128 + (2 << 20);
        let length = context.budget.take_up_to(wanted);
        let mut buffer = std::mem::take(&mut self.idle_buffer);
        buffer.resize(length as usize);
        buffer.discard_on(&context.budget.alarm);
        buffer.touch(context.coordinator)?;
        self.copy = Some(MemoryCopy::new(buffer));
        Ok(())
    }

    fn before_dump(&mut self, context: &SaveContext) -> Result<Vec<String>> {
        let copy = self.copy.as_mut().context("the round was not prepared")?;
        copy.hide_from_criu(&mut self.tracker, context)?;
        Ok(Vec::new())
    }

    fn during_dump(&mut self, context: &SaveContext, dump_failed: &AtomicBool) -> Result<()> {
        self.copy()?.copy_large_areas(context, dump_failed)
    }

    fn save(&mut self, context: &SaveContext) -> Result<()> {
        self.copy()?.copy_the_rest(context)
    }

    fn store(&mut self, context: &mut StoreContext) -> Result<()> {
        let copy = self.copy.take().context("the round was not prepared")?;
        context.embedded.memory_bytes = copy.total_bytes();
        self.idle_buffer = copy.store(&mut self.tracker, context.image, context.coordinator)?;
        self.pages_were_touched = true;
        Ok(())
    }

    fn end_round(&mut self) {
        self.copy = None;
        if self.pages_were_touched && !self.pages_were_activated {
            self.pages_were_activated = true;
            activate::in_background(JOB_ROOT_PID);
        }
    }

    fn check(&mut self, context: &CheckContext) -> Result<Vec<String>> {
        restore::write_page_images(context.image, context.job, context.criu_images)?;
        Ok(Vec::new())
    }

    fn verify(&mut self, context: &CheckContext) -> Result<()> {
        restore::verify_bulk(context.image, context.job, Some(&self.staging), context.coordinator)
    }

    fn finish_restore(&mut self, context: &RestoreContext) -> Result<()> {
        let receiver = context.arrival.map(|arrival| &arrival.pages);
        let staging = std::mem::take(&mut self.staging);
        restore::fill_bulk(context.image, context.job, &staging, receiver, context.coordinator)?;
        self.pages_were_touched = true;
        Ok(())
    }

    fn watch_writes(&mut self, job: &Frozen) -> Result<()> {
        let alone = families::others(&job.pids());
        self.watched = self.tracker.list_and_watch(job, Watch::All)?;
        self.watched.retain(|(piece, _)| alone.contains(&piece.pid));
        Ok(())
    }

    fn copy_ahead(&mut self, new_host: &PageSender, coordinator: &dyn Coordinator) -> Result<u64> {
        let watched = std::mem::take(&mut self.watched).into_iter();
        let lacking = watched.filter(|(piece, contents)| !contents.is_some_and(|name| new_host.has(piece, name)));
        let pieces: Vec<_> = lacking.map(|(piece, _)| piece).collect();
        // The job runs, and may have unmapped a piece or ended a process.
        let read = |piece: &pages::PageRun, into: &mut [u8]| {
            Ok(Memory::open(piece.pid).is_ok_and(|memory| memory.read(piece.range.start, into).is_ok()))
        };
        let sent = new_host.send(&pieces, read, coordinator)?;
        self.tracker.note_contents(&sent.contents);
        Ok(sent.sent_bytes)
    }
}
