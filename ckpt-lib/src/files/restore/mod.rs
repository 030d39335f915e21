//! Putting the job's files back as they were at the checkpoint.
//!
//! No file changes until every node has kept all that it is about to displace, and a plan depends only on the store
//! and on what is there. So a crash at any point loses nothing, and the restart can be run again.

mod arrival;
mod attributes;
mod displaced;
mod locked;
mod notes;
mod plan;
mod private_shm;
mod source;
mod steps;
mod substitutes;

pub use plan::{Attributes, BytesAction, Creation, FileRestore, PresentFile, Removal, RollbackPlan, RollbackPlanner};
pub use source::{BytesPlace, ContentsSource, SavedBytes};
pub use substitutes::TemporaryNames;

use super::{
    contents, kernel_id, moving,
    network_fs::refresh_names,
    policy::{Policy, ResolvedPolicy},
    record::{FilesRecord, UndoPosition},
    save::StartingPoint,
    undo::UndoRun,
    verify::check_record,
};
use crate::{
    coordinator::{Coordinator, Notices, all_gather},
    doubt::Doubts,
};
use anyhow::{Result, ensure};
use ckpt_format::undo::{Epoch, RunOrigin};
use ckpt_storage::{ImageReader, Store};
use displaced::DisplacedFiles;
use notes::RollbackLog;
use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

/// How many things of a kind are reported to the user one by one.
const MAX_REPORTED: usize = 10;

/// What a rollback works with, whichever checkpoint it is to.
#[derive(Clone)]
pub struct RollbackConfig {
    pub policy: Policy,
    /// The prefix, which holds the undo log.
    pub store: Store,
    pub planner: RollbackPlanner,
}

/// One node's part of a rollback, decided and not yet carried out.
pub struct Rollback {
    record: FilesRecord,
    plan: RollbackPlan,
    config: RollbackConfig,
    /// In a move, the run of the undo log that the node goes on in.
    continued_run: Option<UndoRun>,
}

impl Rollback {
    /// Reads the files record in `image` and has the planner decide what to change. All nodes must call this at once.
    /// It changes no file, and fails if the planner refuses or if contents that the plan needs are damaged.
    pub fn plan(
        image: &ImageReader,
        config: &RollbackConfig,
        accepted: &Doubts,
        coordinator: &dyn Coordinator,
    ) -> Result<Self> {
        Self::plan_for(check_record(image, coordinator)?, Some(image), config, accepted, coordinator)
    }

    /// Does as [`Self::plan`] for a node that arrives by a move. The plan only gives it the files of its own disks.
    pub(super) fn plan_arrival(
        image: &ImageReader,
        config: &RollbackConfig,
        shares_host: bool,
        accepted: &Doubts,
        coordinator: &dyn Coordinator,
    ) -> Result<Self> {
        let record = FilesRecord { is_of_move: true, ..check_record(image, coordinator)? };
        let rollback = Self::plan_for(record, Some(image), config, accepted, coordinator)?;
        arrival::refuse_changes_to_files_in_use(&rollback.record, &rollback.plan, shares_host)?;
        Ok(Self { continued_run: Some(crate::record::read_for_move(image, moving::UNDO_RUN)?), ..rollback })
    }

    /// Does as [`Self::plan`] for a job that has no checkpoint, and goes back to the epoch of its `launch`.
    pub(super) fn plan_to_launch(
        launch: Epoch,
        config: &RollbackConfig,
        accepted: &Doubts,
        coordinator: &dyn Coordinator,
    ) -> Result<Self> {
        let record = FilesRecord {
            undo: Some(UndoPosition::new(launch, i64::MAX)),
            excluded: ResolvedPolicy::new(config.policy.clone()).excluded,
            ..FilesRecord::default()
        };
        Self::plan_for(record, None, config, accepted, coordinator)
    }

    fn plan_for(
        record: FilesRecord,
        image: Option<&ImageReader>,
        config: &RollbackConfig,
        accepted: &Doubts,
        coordinator: &dyn Coordinator,
    ) -> Result<Self> {
        let source = ContentsSource::new(image, &config.store, record.journal_id, coordinator);
        let plan = (config.planner)(&record, &source, accepted, coordinator)?;
        Ok(Self { record, plan, config: config.clone(), continued_run: None })
    }

    /// Returns a line for each warning, and for each change that the user would see.
    pub fn describe(&self) -> Vec<String> {
        [&self.plan.warnings[..], &self.plan.descriptions].concat()
    }

    /// Names the files that have changed with no note, apart from `launcher_files`, which the launcher sees to.
    pub(super) fn report_unnoted_changes(&self, launcher_files: &BTreeSet<PathBuf>, notices: &dyn Notices) {
        let changed: Vec<_> = self.plan.unnoted_changes.difference(launcher_files).collect();
        let mut names: Vec<String> = changed.iter().take(MAX_REPORTED).map(|path| path.display().to_string()).collect();
        if changed.len() > MAX_REPORTED {
            names.push(format!("and {} more", changed.len() - MAX_REPORTED));
        }
        if !names.is_empty() {
            let names = names.join(", ");
            notices.notify(format!(
                "changed since the checkpoint, and not rolled back, as the job was not seen to do it: {names}"
            ));
        }
    }

    /// Carries the plan out, fills the private `/dev/shm`, and edits the images in `criu_images` to match.
    ///
    /// All nodes must call this at once, with the same `label`, which is unique to this restart. It returns when
    /// every node's files are in place. Keep the names until CRIU has restored the processes.
    pub fn apply(
        &self,
        image: &ImageReader,
        criu_images: &Path,
        label: &str,
        coordinator: &dyn Coordinator,
    ) -> Result<(StartingPoint, TemporaryNames)> {
        let source = ContentsSource::new(Some(image), &self.config.store, self.record.journal_id, coordinator);
        private_shm::restore(&self.record, &source)?;
        let mut log = self.change_files(Some(image), label, coordinator)?;
        let names = substitutes::create(self, criu_images, label, &source, &mut log, coordinator)?;
        Ok((self.starting_point(&log)?, names))
    }

    /// Carries out a plan that goes back to the job's launch.
    pub(super) fn apply_to_launch(&self, label: &str, coordinator: &dyn Coordinator) -> Result<StartingPoint> {
        self.starting_point(&self.change_files(None, label, coordinator)?)
    }

    fn starting_point(&self, log: &RollbackLog) -> Result<StartingPoint> {
        let former_keys = self.plan.former_keys.clone();
        if let Some((run, undo)) = self.continued_run.zip(self.record.undo.as_ref()) {
            let old_log = self.config.store.epoch(undo.epoch).take_over_log(run.node, kernel_id())?;
            return Ok(StartingPoint::after_move(run, old_log, &self.record, former_keys));
        }
        Ok(log.run.map_or_else(StartingPoint::with_journal, |run| StartingPoint::new(run, &self.record, former_keys)))
    }

    /// Makes the plan's changes to the user's files.
    fn change_files(
        &self,
        image: Option<&ImageReader>,
        label: &str,
        coordinator: &dyn Coordinator,
    ) -> Result<RollbackLog<'_>> {
        let Self { record, plan, config, .. } = self;
        // A move leaves the job's files as they are, so it has nothing to note and begins no run.
        let origin = record.undo.as_ref().filter(|_| !record.is_of_move).map(|undo| RunOrigin::Rollback(undo.epoch));
        let run = origin.map(|origin| UndoRun::begin(&config.store, origin, coordinator)).transpose()?;
        let has_changes = all_gather(coordinator, &plan.changes_nothing())?.contains(&false);
        let mut log = RollbackLog::new(config, run);
        if has_changes {
            log.note_plan(plan, coordinator)?;
        }
        self.keep_displaced(label, coordinator)?;
        // The report is a barrier too: past it, every node has kept what it displaces.
        self.report_changes(coordinator)?;
        if has_changes {
            let source = ContentsSource::new(image, &config.store, record.journal_id, coordinator);
            let steps: [&dyn Fn() -> Result<()>; 4] = [
                &|| steps::stage(plan, &source, coordinator),
                &|| steps::clear(plan, coordinator),
                &|| steps::create(plan, &source, coordinator),
                &|| steps::finish(plan, coordinator),
            ];
            for step in steps {
                step()?;
                coordinator.barrier()?;
                refresh_names(&plan.claimed_paths);
            }
        }
        locked::replace_all(&plan.locked_files, coordinator)?;
        for (path, length) in &plan.restored_by_other_nodes {
            check_restored_by_other_node(path, *length)?;
        }
        Ok(log)
    }

    /// Keeps whatever the changes will destroy, and tells the user where it is, even after a failure.
    fn keep_displaced(&self, label: &str, coordinator: &dyn Coordinator) -> Result<()> {
        let prefix = self.config.store.location().directory();
        let mut displaced = DisplacedFiles::new(prefix, label, coordinator.this_node(), coordinator);
        let outcome = steps::keep_displaced(&self.plan, &mut displaced);
        let folders = displaced.folders_used();
        for folder in folders.iter().take(MAX_REPORTED) {
            coordinator.notify(format!("what the rollback displaced is kept in {}", folder.display()));
        }
        if folders.len() > MAX_REPORTED {
            coordinator.notify(format!("and in {} more folders of that name", folders.len() - MAX_REPORTED));
        }
        outcome
    }

    /// Waits for every node. Together they print only the first few changes, however many nodes there are.
    fn report_changes(&self, coordinator: &dyn Coordinator) -> Result<()> {
        let node = coordinator.this_node();
        let changes = &self.plan.descriptions;
        let counts = all_gather(coordinator, &(node, changes.len()))?;
        let on_earlier_nodes: usize = counts.iter().filter(|(other, _)| *other < node).map(|(_, count)| count).sum();
        let total: usize = counts.iter().map(|(_, count)| count).sum();

        for warning in self.plan.warnings.iter().take(MAX_REPORTED) {
            coordinator.notify(warning.clone());
        }
        for change in changes.iter().take(MAX_REPORTED.saturating_sub(on_earlier_nodes)) {
            coordinator.notify(change.clone());
        }
        let has_first_unreported = (on_earlier_nodes..on_earlier_nodes + changes.len()).contains(&MAX_REPORTED);
        if has_first_unreported {
            coordinator.notify(format!("and {} more of the job's files", total - MAX_REPORTED));
        }
        Ok(())
    }
}

/// Checks that another node's rollback of a shared file shows on this host too.
fn check_restored_by_other_node(path: &Path, length: u64) -> Result<()> {
    let metadata = contents::open(path).and_then(|file| file.metadata());
    ensure!(
        metadata.is_ok_and(|metadata| metadata.len() >= length),
        "{} seemed to be shared between the hosts, but another host's rollback of it does not show here",
        path.display()
    );
    Ok(())
}
