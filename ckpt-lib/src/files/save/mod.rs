//! Saving the job's files in a checkpoint round.
//!
//! With the job frozen, `scan` lists what it has open and mapped, `name_mappings` gives every mapped file a path,
//! and `inventory` sorts the files into outputs and inputs. After CRIU's dump, `capture` and `outputs` copy them.

mod buffer;
mod capture;
mod inventory;
mod name_mappings;
mod outputs;
mod scan;
mod unheld;
mod unseen;

pub(crate) use buffer::ChunkBuffer;
pub(crate) use capture::CapturedFiles;
pub(crate) use scan::{FileMapping, path_before_unlink};

use super::{
    contents,
    journal::JournalThread,
    ledger::SharedLedger,
    moving::UnlinkedFile,
    named_copy,
    network_fs::flush,
    path::RealPath,
    policy::{Policy, ResolvedPolicy},
    record::{FilesRecord, UndoPosition},
    undo::{self, FormerKeys, UndoRun, UndoServer},
};
use crate::{
    coordinator::{Coordinator, Progress},
    freeze::Frozen,
    resource::MemoryBudget,
};
use anyhow::{Context, Result, bail};
use capture::{Capturer, ChangeLog};
use ckpt_format::{
    files::{ShmSegment, WriteAccess},
    undo::RunOrigin,
};
use ckpt_storage::{ImageWriter, LogWriter, Store};
use inventory::{Inventory, NamelessUse};
use name_mappings::{PartlySwitched, name_mappings};
use scan::FilesInUse;
use std::{collections::HashSet, time::SystemTime};

/// What the saving of a job's files starts from, after a launch or a rollback.
#[derive(Debug, Default)]
pub struct StartingPoint {
    /// With `None`, the undo log begins at the first checkpoint.
    run: Option<UndoRun>,
    /// A node that has moved goes on in the log that its old host has begun.
    old_log: Option<LogWriter>,
    ledger: SharedLedger,
    former_keys: FormerKeys,
    /// Release 0.1.0 launched the job.
    has_journal: bool,
}

impl StartingPoint {
    /// The files are as `record` has them. A launch has an empty record.
    pub(super) fn new(run: UndoRun, record: &FilesRecord, former_keys: FormerKeys) -> Self {
        Self { run: Some(run), ledger: SharedLedger::from_record(record), former_keys, ..Self::default() }
    }

    pub(super) fn after_move(run: UndoRun, old_log: LogWriter, record: &FilesRecord, former_keys: FormerKeys) -> Self {
        Self { old_log: Some(old_log), ..Self::new(run, record, former_keys) }
    }

    pub(super) fn with_journal() -> Self {
        Self { has_journal: true, ..Self::default() }
    }
}

/// What notes the job's changes between checkpoints.
enum Tracker {
    Undo(Box<UndoServer>),
    Journal(JournalThread),
}

/// How far the ledger can be trusted to say what the next checkpoint's base holds.
#[derive(Clone, Copy, PartialEq)]
enum LedgerAge {
    /// It has been stored, and the epoch that began with it is still going on.
    Current,
    /// It has been stored, and the round under way has ended that epoch.
    OneEpoch,
    Older,
}

/// Saves one node's files in each round, and has their changes noted between rounds.
pub(crate) struct FileSaver {
    policy: ResolvedPolicy,
    store: Store,
    tracker: Tracker,
    /// When the job was launched or restarted.
    started: SystemTime,
    ledger: SharedLedger,
    ledger_age: LedgerAge,
    /// The outputs that were mapped for writing at any checkpoint. A write through a mapping need not show in a
    /// file's stamp, so these are read every time.
    ever_mapped: HashSet<RealPath>,
    /// What `quiesce` has found, until `capture` takes it.
    inventory: Inventory,
    /// This exists from `begin_epoch` until `capture`.
    change_log: Option<ChangeLog>,
    /// Why the job must never run again, if `quiesce` has failed halfway through changing it.
    fatal_failure: Option<String>,
}

impl FileSaver {
    /// Call this before the job root starts, or after a restore. The sandbox's scratch folder must exist.
    pub fn start(policy: Policy, store: Store, start: StartingPoint) -> Result<Self> {
        let policy = ResolvedPolicy::new(policy);
        let StartingPoint { run, old_log, ledger, former_keys, has_journal } = start;
        let tracker = if has_journal {
            JournalThread::start(store.clone(), policy.clone()).map(Tracker::Journal)
        } else {
            UndoServer::start(store.clone(), policy.clone(), ledger.clone(), run, old_log, former_keys)
                .map(Box::new)
                .map(Tracker::Undo)
        };
        Ok(Self {
            policy,
            store,
            tracker: tracker.context("cannot start the record of the job's files")?,
            started: SystemTime::now(),
            ledger,
            ledger_age: LedgerAge::Older,
            ever_mapped: HashSet::new(),
            inventory: Inventory::default(),
            change_log: None,
            fatal_failure: None,
        })
    }

    /// Does, while the job runs, all the work that grows with the number of unchanged files. All nodes call it at once.
    pub fn prepare(&mut self, image: &ImageWriter, coordinator: &dyn Coordinator) -> Result<()> {
        let Tracker::Undo(server) = &mut self.tracker else { return Ok(()) };
        if server.run().is_none() {
            server.set_run(UndoRun::begin(&self.store, RunOrigin::Launch { job: 0 }, coordinator)?);
        }
        server.prepare_epoch(image.id().attempt, image.can_carry_over(ckpt_format::files::STREAM))?;
        self.ledger.find_changes(image, coordinator)
    }

    /// Makes the frozen job's mappings and descriptors fit for an unprivileged CRIU, or fails with the name of what
    /// is not. It also flushes what the job wrote, so every node must have done this before any calls `capture`.
    pub fn quiesce(&mut self, job: &Frozen, progress: &dyn Progress) -> Result<()> {
        let mut in_use = FilesInUse::scan(job)?;
        let mut inventory = self.start_inventory(&in_use, progress)?;
        named_copy::remove_unused(in_use.paths())?;
        match name_mappings(job, &in_use, &inventory, self.policy.size_limit, progress) {
            Ok(0) => {}
            Ok(_) => in_use = FilesInUse::scan(job)?,
            Err(error) => {
                if error.is::<PartlySwitched>() {
                    self.fatal_failure = Some(format!("{error:#}"));
                }
                return Err(error);
            }
        }
        inventory.add_files_in_use(job, &in_use, &self.policy)?;
        for (path, output) in &mut inventory.outputs {
            if output.mapped {
                self.ever_mapped.insert(path.clone());
            }
            output.mapped = self.ever_mapped.contains(path);
            if output.access != WriteAccess::None {
                flush_path(path).with_context(|| format!("cannot flush {path}"))?;
                progress.advance(0);
            }
        }
        self.inventory = inventory;
        Ok(())
    }

    /// Lists the outputs that the pause must look at, apart from those that are new to us and open.
    fn start_inventory(&self, in_use: &FilesInUse, progress: &dyn Progress) -> Result<Inventory> {
        let server = match &self.tracker {
            Tracker::Undo(server) => server,
            Tracker::Journal(journal) => return Inventory::from_write_log(&journal.mark_checkpoint()?, &self.policy),
        };
        server.pause(progress)?;
        let ledger = self.ledger.lock();
        for (program, cause) in unseen::find_programs(in_use, &ledger, &self.policy) {
            server.warn_of_unseen(program, cause);
        }
        let mut paths: Vec<RealPath> = ledger.paths_to_examine().cloned().collect();
        // An output that the job is reading must not pass for an input.
        let outputs_in_use = in_use.paths().filter(|path| ledger.entry(path).is_some());
        paths.extend(outputs_in_use.filter_map(|path| RealPath::new(path).ok()));
        let nameless = in_use.nameless_inodes();
        if !nameless.is_empty() {
            paths.extend(ledger.paths_of_inodes(&nameless).cloned());
        }
        Inventory::new(paths, &self.policy, &self.store)
    }

    /// Adds to the pause what a `prepare` has found that came after `quiesce`.
    pub fn examine_changes_found(&mut self) {
        for path in self.ledger.lock().paths_to_examine() {
            self.inventory.outputs.entry(path.clone()).or_default();
        }
    }

    /// Ends the undo log's epoch, and begins the one that was prepared. Every node must be frozen, and must do this.
    pub fn begin_epoch(&mut self) {
        self.ledger_age = if self.ledger_age == LedgerAge::Current { LedgerAge::OneEpoch } else { LedgerAge::Older };
        self.change_log = match &mut self.tracker {
            Tracker::Undo(server) => server
                .begin_epoch()
                .map(|(epoch, ended)| ChangeLog::Undo(UndoPosition::new(epoch, undo::now()), Box::new(ended))),
            Tracker::Journal(journal) => Some(ChangeLog::Journal(journal.journal_id())),
        };
    }

    /// Returns, after `quiesce`, the files that CRIU is to leave to us, as its `external` option names them.
    pub fn external_files(&self) -> Vec<String> {
        self.inventory.nameless.keys().cloned().collect()
    }

    /// Lists, after `quiesce`, the open files of a disk that have no name.
    pub(super) fn unlinked_files(&self) -> Result<Vec<UnlinkedFile>> {
        let mut files = Vec::new();
        for nameless in self.inventory.nameless.values() {
            if let NamelessUse::Unlinked { former_path, file, writable, .. } = nameless
                && let Some(key) = capture::key_of_unlinked(former_path, file)?
            {
                files.push(UnlinkedFile {
                    key,
                    former_path: former_path.display().to_string(),
                    is_writable: *writable,
                });
            }
        }
        Ok(files)
    }

    /// Returns the run in which the node's new host is to go on with the undo log.
    pub fn hand_over_log(&mut self) -> Result<UndoRun> {
        let Tracker::Undo(server) = &mut self.tracker else {
            bail!("a job that ckpt 0.1.0 has launched cannot move; use a checkpoint and a restart");
        };
        server.finish_ended_epoch();
        server.run().context("the undo log has not begun")
    }

    /// Copies every file that the job has changed, and the whole private `/dev/shm`: into memory as far as `budget`
    /// goes, and straight to `image` beyond that. Call it after CRIU's dump, with every node frozen.
    pub fn capture(
        &mut self,
        image: &ImageWriter,
        budget: &MemoryBudget,
        coordinator: &dyn Coordinator,
    ) -> Result<CapturedFiles> {
        let capturer = Capturer {
            image,
            budget,
            policy: &self.policy,
            coordinator,
            ledger: &self.ledger,
            change_log: self.change_log.take().context("the undo log has not begun a new epoch")?,
            started: self.started,
            follows_last_checkpoint: self.ledger_age == LedgerAge::OneEpoch,
            streams: HashSet::new(),
            captured: CapturedFiles::default(),
        };
        self.ledger_age = LedgerAge::Older;
        capturer.capture(std::mem::take(&mut self.inventory))
    }

    /// Call this before the job thaws, however the round went. An error means that the job must never run again.
    pub fn resume(&mut self) -> Result<()> {
        self.inventory = Inventory::default();
        self.change_log = None;
        if let Tracker::Undo(server) = &mut self.tracker {
            let writable = self.ledger.lock().writable_anywhere();
            server.resume(writable);
        }
        match &self.fatal_failure {
            Some(cause) => bail!("{cause}"),
            None => Ok(()),
        }
    }

    /// Writes what `capture` has copied, with the `ipc` resource's `segments`, while the job runs on.
    pub fn store(
        &mut self,
        captured: CapturedFiles,
        segments: Vec<ShmSegment>,
        image: &ImageWriter,
        progress: &dyn Progress,
    ) -> Result<()> {
        captured.store(segments, image, progress)?;
        self.ledger_age = LedgerAge::Current;
        Ok(())
    }

    pub fn end_round(&mut self) {
        if let Tracker::Undo(server) = &mut self.tracker {
            server.discard_prepared_epoch();
        }
    }
}

fn flush_path(path: &RealPath) -> Result<()> {
    flush(&contents::open(path)?)
}
