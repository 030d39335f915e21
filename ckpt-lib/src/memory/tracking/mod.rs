//! Knowing which chunks of memory are as they were when last copied. `docs/write-tracking.md` gives the reasons.
//!
//! A *piece* is the used memory of a large area within one chunk's addresses. Its contents are known if the kernel was
//! told to watch it while the job was frozen, it was copied after that, and it has been found clean ever since.
//! Knowledge of a piece is a [`ChunkName`], so it depends on no checkpoint: a failed round or a prune cannot make it wrong.

mod piece;
mod process;
mod soft_dirty;
mod write_protect;

use super::pages::{PageRun, cut_into_chunks};
use super::{families, large};
use crate::coordinator::Progress;
use crate::freeze::Frozen;
use crate::parallel;
use crate::sys::kernel;
use anyhow::Result;
use ckpt_storage::ChunkName;
use process::TrackedProcess;
use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

/// A piece, and its contents if they are known.
pub type ListedPiece = (PageRun, Option<ChunkName>);

/// Which pieces the kernel is told to watch. The first write to each of their pages costs the job a fault.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Watch {
    /// Those that look as they did at the last checkpoint.
    Quiet,
    /// All of them, which are then copied while the job runs.
    All,
}

/// What is known of one node's processes. The default tracks nothing.
#[derive(Debug, Default)]
pub struct WriteTracker {
    is_enabled: bool,
    processes: BTreeMap<i32, TrackedProcess>,
}

impl WriteTracker {
    pub fn new(is_wanted: bool) -> Self {
        Self { is_enabled: is_wanted && kernel::WRITE_TRACKING.is_available(), processes: BTreeMap::new() }
    }

    /// Finds the quiet pieces of `root` and its descendants, while they run. Returns the size of the pieces whose
    /// contents are known and satisfy `is_stored`.
    pub fn survey(&mut self, root: i32, is_stored: impl Fn(ChunkName) -> bool, progress: &dyn Progress) -> Result<u64> {
        self.select(&crate::process::tree(root));
        parallel::for_each(self.processes.values_mut(), |process, _| {
            // The process may have ended, or unmapped memory. Then it is as well to know nothing of it.
            if process.survey().is_err() {
                process.forget();
            }
            progress.advance(0);
            Ok(())
        })?;
        let pieces = self.processes.values().flat_map(TrackedProcess::pieces);
        Ok(pieces.filter(|(_, name)| name.is_some_and(&is_stored)).map(|(run, _)| run.length() as u64).sum())
    }

    /// Lists the pieces of all of the job's processes, and has some watched from now on.
    pub fn list_and_watch(&mut self, job: &Frozen, watch: Watch) -> Result<Vec<ListedPiece>> {
        let pids = job.pids();
        self.select(&pids);
        let mut tracked: BTreeMap<_, _> = self.processes.iter_mut().map(|(&pid, process)| (pid, process)).collect();
        let listed = Mutex::new(BTreeMap::new());
        parallel::for_each(pids.into_iter().map(|pid| (pid, tracked.remove(&pid))), |(pid, process), _| {
            let pieces = match process {
                Some(process) => {
                    process.update_and_watch(job, watch).inspect_err(|_| process.forget())?;
                    process.pieces().collect()
                }
                None => untracked_pieces(pid)?,
            };
            parallel::lock(&listed).insert(pid, pieces);
            Ok(())
        })?;
        Ok(listed.into_inner().unwrap_or_else(PoisonError::into_inner).into_values().flatten().collect())
    }

    /// Notes what pieces have held at some moment since the last [`Self::list_and_watch`].
    pub fn note_contents(&mut self, copied: &[(PageRun, ChunkName)]) {
        for (run, name) in copied {
            if let Some(process) = self.processes.get_mut(&run.pid) {
                process.note_contents(&run.range, *name);
            }
        }
    }

    /// Keeps what is known of those of `pids` that can be tracked, and of no other process.
    fn select(&mut self, pids: &[i32]) {
        if !self.is_enabled {
            return;
        }
        let mut known = std::mem::take(&mut self.processes);
        // Which of a family's pages are stored with which member is decided anew in each round.
        for pid in families::others(pids) {
            self.processes.extend(TrackedProcess::if_trackable(pid, known.remove(&pid)).map(|process| (pid, process)));
        }
    }
}

fn untracked_pieces(pid: i32) -> Result<Vec<ListedPiece>> {
    let used = large::list(pid)?.into_iter().flat_map(|area| area.pages.used);
    Ok(used.flat_map(|run| cut_into_chunks(&run)).map(|range| (PageRun { pid, range, bulk: true }, None)).collect())
}
