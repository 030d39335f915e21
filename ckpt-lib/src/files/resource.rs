//! The part that the job's files take in each step of a checkpoint round and of a restart.

use super::{
    moving, nfs_programs,
    policy::Policy,
    record::FilesRecord,
    restore::{Rollback, RollbackConfig, RollbackPlanner, TemporaryNames},
    save::{CapturedFiles, FileSaver, StartingPoint},
    undo::{UndoRun, find_launch},
};
use crate::{
    coordinator::all_gather,
    criu::images::{FileLock, remove_file_locks},
    record,
    resource::{
        CheckContext, FrozenContext, LaunchContext, MoveRole, PrepareContext, Resource, RestoreContext, SaveContext,
        StoreContext,
    },
};
use anyhow::{Context, Result};
use ckpt_format::undo::RunOrigin;
use ckpt_storage::Store;

/// The files that a node's processes use, and the node's private `/dev/shm`.
pub struct FilesResource {
    config: RollbackConfig,
    /// This exists from `launch` or `restore` until `start`.
    starting_point: Option<StartingPoint>,
    /// This exists from `start` on.
    saver: Option<FileSaver>,
    /// This exists from `save` until `store`.
    captured: Option<CapturedFiles>,
    /// This exists from `check` until `restore`.
    rollback: Option<Rollback>,
    /// These exist from `restore` until CRIU has opened them.
    temporary_names: Option<TemporaryNames>,
    /// On a node that arrives by a move, this exists from `restore` until `resume`.
    locks_to_take: Option<Vec<FileLock>>,
}

impl FilesResource {
    /// The undo log is kept in `store`. At a restart, `planner` decides which files change.
    pub fn new(policy: Policy, store: Store, planner: RollbackPlanner) -> Self {
        let config = RollbackConfig { policy, store, planner };
        Self {
            config,
            starting_point: None,
            saver: None,
            captured: None,
            rollback: None,
            temporary_names: None,
            locks_to_take: None,
        }
    }

    fn start_saver(&mut self) -> Result<()> {
        let start = self.starting_point.take().context("the job's files have been neither launched nor restored")?;
        self.saver = Some(FileSaver::start(self.config.policy.clone(), self.config.store.clone(), start)?);
        nfs_programs::keep_in_background(self.config.store.location().directory().map(Into::into));
        Ok(())
    }

    fn saver(&mut self) -> Result<&mut FileSaver> {
        self.saver.as_mut().context("the record of the job's files has not been started")
    }
}

impl Resource for FilesResource {
    fn launch(&mut self, context: &LaunchContext) -> Result<()> {
        let LaunchContext { job, accepted, label, coordinator, .. } = *context;
        let store = &self.config.store;
        let mut earlier_launch = None;
        if context.rolls_back {
            let found = if coordinator.this_node() == 0 { find_launch(store, job)? } else { None };
            earlier_launch = all_gather(coordinator, &found)?.into_iter().flatten().next();
        }
        self.starting_point = Some(match earlier_launch {
            Some(launch) => Rollback::plan_to_launch(launch, &self.config, accepted, coordinator)?
                .apply_to_launch(label, coordinator)?,
            None => StartingPoint::new(
                UndoRun::begin(store, RunOrigin::Launch { job }, coordinator)?,
                &FilesRecord::default(),
                Vec::new(),
            ),
        });
        Ok(())
    }

    /// While a move can still fail, the undo log is the old host's.
    fn start(&mut self) -> Result<()> {
        if self.locks_to_take.is_some() { Ok(()) } else { self.start_saver() }
    }

    fn prepare(&mut self, context: &PrepareContext) -> Result<()> {
        self.saver()?.prepare(context.image, context.coordinator)
    }

    fn quiesce(&mut self, context: &FrozenContext) -> Result<()> {
        // Ranks that still run on another node could rename the files that this one has open.
        context.coordinator.barrier()?;
        self.saver()?.quiesce(context.job, context.coordinator).map_err(nfs_programs::explain_stale_handle)
    }

    fn drain(&mut self, _: [u8; 32], _: &FrozenContext) -> Result<()> {
        self.saver()?.begin_epoch();
        Ok(())
    }

    fn before_dump(&mut self, _: &SaveContext) -> Result<Vec<String>> {
        Ok(self.saver()?.external_files())
    }

    fn save(&mut self, context: &SaveContext) -> Result<()> {
        if context.new_host.is_some() {
            record::write_for_move(context.image, moving::UNDO_RUN, &self.saver()?.hand_over_log()?)?;
        }
        self.captured = Some(self.saver()?.capture(context.image, context.budget, context.coordinator)?);
        Ok(())
    }

    fn resume(&mut self, context: &FrozenContext) -> Result<()> {
        if let Some(locks) = self.locks_to_take.take() {
            moving::take_locks(&locks, context.job, context.coordinator)?;
            self.start_saver()?;
        }
        self.saver()?.resume()
    }

    fn store(&mut self, context: &mut StoreContext) -> Result<()> {
        let captured = self.captured.take().context("the job's files have not been saved")?;
        let segments = std::mem::take(&mut context.embedded.segments);
        self.saver()?.store(captured, segments, context.image, context.coordinator)
    }

    fn end_round(&mut self) {
        self.captured = None;
        self.temporary_names = None;
        self.saver.iter_mut().for_each(FileSaver::end_round);
    }

    fn check(&mut self, context: &CheckContext) -> Result<Vec<String>> {
        let CheckContext { image, accepted, coordinator, .. } = *context;
        let rollback = match context.arrival {
            Some(arrival) => Rollback::plan_arrival(image, &self.config, arrival.shares_host, accepted, coordinator)?,
            None => Rollback::plan(image, &self.config, accepted, coordinator)?,
        };
        rollback.report_unnoted_changes(context.launcher_files, context.coordinator);
        Ok(self.rollback.insert(rollback).describe())
    }

    fn restore(&mut self, context: &RestoreContext) -> Result<()> {
        let rollback = self.rollback.take().context("the job's files have not been checked")?;
        let (start, names) = rollback.apply(context.image, context.criu_images, context.label, context.coordinator)?;
        self.starting_point = Some(start);
        self.temporary_names = Some(names);
        self.locks_to_take = context.arrival.map(|_| remove_file_locks(context.criu_images)).transpose()?;
        Ok(())
    }

    fn finish_restore(&mut self, context: &RestoreContext) -> Result<()> {
        self.temporary_names.take().map_or(Ok(()), |names| names.remove(context.coordinator))
    }

    fn hand_over(&mut self, role: MoveRole, context: &FrozenContext) -> Result<()> {
        moving::refuse_shared_unlinked(role, self.saver()?.unlinked_files()?, context.coordinator)
    }
}
