//! A node's part in a checkpoint round.

use super::resources::Resources;
use super::streams::{images_folder, store_criu_images};
use crate::coordinator::{Coordinator, Progress};
use crate::criu::{self, Criu, ReadyDump};
use crate::freeze::{Freezer, Frozen};
use crate::memory::PageSender;
use crate::resource::{
    EmbeddedRecords, FrozenContext, MemoryBudget, MoveRole, PrepareContext, SaveContext, StoreContext,
};
use crate::sandbox::{self, JOB_ROOT_PID, TimeNamespace};
use crate::{host, memory, parallel, process, record};
use anyhow::{Context, Result, bail};
use ckpt_abi::message::Rank;
use ckpt_format::node::{self as format, Identity, NodeRecord};
use ckpt_storage::{ImageWriter, NodeImage};
use std::time::{Duration, Instant};

/// How many times a round freezes the job while a resource asks for it to run a little longer. The last freeze stands.
const MAX_FREEZE_TRIES: u64 = 40;

/// A node whose processes exist.
///
/// A round calls `prepare`, `freeze`, `drain`, `dump`, `resume` and `store`. One that fails calls `resume` and
/// `end_round`, however far it got. A node that has just been restored is frozen, and takes those two calls as well.
pub struct RunningNode {
    criu: Criu,
    pub(super) resources: Resources,
    pub(super) time: TimeNamespace,
    identity: Identity,
    pub(super) freezer: Freezer,
    /// This exists while the job is frozen.
    pause: Option<Pause>,
    /// When the job began to be held up, which is before it is frozen.
    held_since: Option<Instant>,
    checkpoint: Checkpoint,
}

struct Pause {
    job: Frozen,
    since: Instant,
}

/// How far the checkpoint of the round under way has got.
#[derive(Default)]
enum Checkpoint {
    #[default]
    None,
    Prepared {
        image: ImageWriter,
        dump: ReadyDump,
        budget: MemoryBudget,
    },
    /// All has been copied out of the job. The record still lacks the parts that resources embed in it.
    Dumped {
        image: ImageWriter,
        record: Box<NodeRecord>,
    },
}

/// A node's part of a checkpoint, once it is durable.
#[derive(Debug)]
pub struct StoredImage {
    pub image: NodeImage,
    /// How much of the job's memory it holds.
    pub memory_bytes: u64,
}

impl RunningNode {
    /// Starts the resources. No rank may have run in this sandbox yet.
    pub(super) fn start(
        criu: Criu,
        mut resources: Resources,
        time: TimeNamespace,
        identity: Identity,
        stall_timeout: Duration,
    ) -> Result<Self> {
        for resource in resources.down() {
            resource.start()?;
        }
        let freezer = Freezer::new(JOB_ROOT_PID, stall_timeout);
        Ok(Self {
            criu,
            resources,
            time,
            identity,
            freezer,
            pause: None,
            held_since: None,
            checkpoint: Checkpoint::None,
        })
    }

    /// Notes that `job` has been restored, and stands frozen as after a dump.
    pub(super) fn set_restored(&mut self, job: Frozen) {
        let since = *self.held_since.insert(Instant::now());
        self.pause = Some(Pause { job, since });
    }

    /// Does all that can be done while the job runs, for a checkpoint into `image` that may fill `budget` with
    /// copies. Returns an estimate of the job's memory.
    pub fn prepare(&mut self, image: ImageWriter, budget: MemoryBudget, coordinator: &dyn Coordinator) -> Result<u64> {
        self.end_round();
        let mut growth_bytes = 0;
        for resource in self.resources.down() {
            growth_bytes += resource.survey(coordinator)?;
        }
        budget.take_up_to(growth_bytes);
        criu::empty_folder(&images_folder())?;
        let dump = self.criu.start_dump(JOB_ROOT_PID, &images_folder(), &self.time, coordinator)?;
        let job_bytes = memory::private_bytes(JOB_ROOT_PID) + growth_bytes;
        for resource in self.resources.down() {
            resource.prepare(&PrepareContext { image: &image, job_bytes, budget: &budget, coordinator })?;
        }
        self.checkpoint = Checkpoint::Prepared { image, dump, budget };
        Ok(job_bytes)
    }

    /// Freezes the job and quiesces its resources. `ranks` gives the ranks' pids.
    pub fn freeze(&mut self, ranks: &[(Rank, i32)], coordinator: &dyn Coordinator) -> Result<()> {
        self.before_freeze(coordinator)?;
        self.park(ranks, coordinator)?;
        self.quiesce(coordinator)
    }

    /// The first part of [`Self::freeze`], during which the job's threads run.
    pub fn before_freeze(&mut self, coordinator: &dyn Coordinator) -> Result<()> {
        self.held_since.get_or_insert_with(Instant::now);
        self.resources.down().try_for_each(|resource| resource.before_freeze(coordinator))
    }

    /// Whether the job's threads are parked.
    pub fn is_frozen(&self) -> bool {
        self.pause.is_some()
    }

    /// The last part of [`Self::freeze`], which may wait for other nodes.
    pub fn quiesce(&mut self, coordinator: &dyn Coordinator) -> Result<()> {
        let Pause { job, since } = self.pause.as_ref().context("the job is not frozen")?;
        tracing::debug!("parked after {:?}", since.elapsed());
        // The job root has yet to report such a death, and would do so again after every restart.
        if let Some((rank, _)) = job.record.ranks.iter().find(|(_, pid)| process::was_killed(*pid)) {
            bail!("rank {rank} has just been killed");
        }
        for resource in self.resources.down() {
            resource.quiesce(&FrozenContext { job, coordinator })?;
        }
        Ok(())
    }

    /// The second part of [`Self::freeze`]: parks every thread, at a moment when the job can be saved.
    pub fn park(&mut self, ranks: &[(Rank, i32)], coordinator: &dyn Coordinator) -> Result<()> {
        let since = *self.held_since.get_or_insert_with(Instant::now);
        for tries in 1..=MAX_FREEZE_TRIES {
            let job = self.freezer.freeze_tree(ranks.to_vec(), coordinator)?;
            // It is noted at once, so that `resume` thaws it after any error below.
            let pause = self.pause.insert(Pause { job, since });
            if tries == MAX_FREEZE_TRIES || !needs_to_run_on(&mut self.resources, &pause.job)? {
                break;
            }
            if let Some(pause) = self.pause.take() {
                pause.job.thaw()?;
            }
            std::thread::sleep(Duration::from_millis(tries));
            self.before_freeze(coordinator)?;
        }
        Ok(())
    }

    /// Takes in what is in flight between the nodes, which must all be frozen.
    pub fn drain(&mut self, marker: [u8; 32], coordinator: &dyn Coordinator) -> Result<()> {
        let Pause { job, .. } = self.pause.as_ref().context("the job is not frozen")?;
        for resource in self.resources.down() {
            resource.drain(marker, &FrozenContext { job, coordinator })?;
        }
        Ok(())
    }

    /// Lets CRIU dump, and copies everything else out of the job. Once this returns, the job may thaw.
    pub fn dump(&mut self, coordinator: &dyn Coordinator) -> Result<()> {
        self.dump_to(None, coordinator)
    }

    /// Has every resource do its part in parting the nodes that move from those that stay.
    pub(super) fn part(&mut self, role: MoveRole, coordinator: &dyn Coordinator) -> Result<()> {
        let Pause { job, .. } = self.pause.as_ref().context("the job is not frozen")?;
        self.resources.down().try_for_each(|resource| resource.hand_over(role, &FrozenContext { job, coordinator }))
    }

    pub(super) fn dump_to(&mut self, new_host: Option<&PageSender>, coordinator: &dyn Coordinator) -> Result<()> {
        let Pause { job, since } = self.pause.as_ref().context("the job is not frozen")?;
        let Checkpoint::Prepared { image, dump, budget } = std::mem::take(&mut self.checkpoint) else {
            bail!("the round was not prepared");
        };
        let clocks = self.time.read()?;
        let context =
            SaveContext { job, image: &image, criu_images: &images_folder(), budget: &budget, new_host, coordinator };

        let mut externals = Vec::new();
        for resource in self.resources.down() {
            externals.extend(resource.before_dump(&context)?);
        }
        tracing::debug!("network closed after {:?}", since.elapsed());
        parallel::run_beside(
            || run_dump(dump, &externals, job, *since, coordinator),
            |dump_failed| self.resources.down().try_for_each(|resource| resource.during_dump(&context, dump_failed)),
        )?;
        for resource in self.resources.up() {
            resource.save(&context)?;
        }
        tracing::debug!("memory and files copied after {:?}", since.elapsed());

        let record = Box::new(NodeRecord {
            identity: self.identity.clone(),
            host: host::facts_for_job(self.criu.version, &job.pids())?,
            frozen: job.record.clone(),
            clocks,
            next_pid: sandbox::next_pid()?,
            ..NodeRecord::default()
        });
        self.checkpoint = Checkpoint::Dumped { image, record };
        Ok(())
    }

    /// Lets the job run on, and returns how long it was held up. After an error it must never run again.
    pub fn resume(&mut self, coordinator: &dyn Coordinator) -> Result<Duration> {
        self.resume_resources(coordinator)?;
        self.thaw()?;
        self.after_thaw(coordinator)
    }

    /// The first part of [`Self::resume`], which may wait for other nodes. The job stays frozen.
    pub fn resume_resources(&mut self, coordinator: &dyn Coordinator) -> Result<()> {
        // After an error the pause is not put back, so that nothing can thaw the job.
        let Some(pause) = self.pause.take() else { return Ok(()) };
        for resource in self.resources.up() {
            resource.resume(&FrozenContext { job: &pause.job, coordinator })?;
        }
        tracing::debug!("network resumed after {:?}", pause.since.elapsed());
        self.pause = Some(pause);
        Ok(())
    }

    /// The second part of [`Self::resume`].
    pub fn thaw(&mut self) -> Result<()> {
        self.pause.take().map_or(Ok(()), |pause| pause.job.thaw())
    }

    /// The last part of [`Self::resume`], during which the job's threads run.
    pub fn after_thaw(&mut self, coordinator: &dyn Coordinator) -> Result<Duration> {
        let Some(since) = self.held_since.take() else { return Ok(Duration::ZERO) };
        for resource in self.resources.up() {
            resource.after_thaw(coordinator)?;
        }
        Ok(since.elapsed())
    }

    /// Makes the dumped checkpoint durable while the job runs on. It ends the round, whatever the outcome.
    pub fn store(&mut self, coordinator: &dyn Coordinator) -> Result<StoredImage> {
        let stored = self.write_image(coordinator);
        self.end_round();
        stored
    }

    fn write_image(&mut self, coordinator: &dyn Coordinator) -> Result<StoredImage> {
        let Checkpoint::Dumped { image, record } = std::mem::take(&mut self.checkpoint) else {
            bail!("nothing was dumped");
        };
        let mut embedded = EmbeddedRecords::default();
        for resource in self.resources.up() {
            resource.store(&mut StoreContext { image: &image, embedded: &mut embedded, coordinator })?;
        }
        store_criu_images(&image)?;
        let EmbeddedRecords { shrunk_pipes, tcp, memory_bytes, .. } = embedded;
        record::write(&image, format::STREAM, &NodeRecord { shrunk_pipes, tcp, memory_bytes, ..*record })?;
        coordinator.ensure_not_called_off()?;
        Ok(StoredImage { image: image.finish()?, memory_bytes })
    }

    /// Drops whatever the round still holds: its unfinished image, its copies, and a CRIU that has not begun.
    pub fn end_round(&mut self) {
        self.checkpoint = Checkpoint::None;
        for resource in self.resources.up() {
            resource.end_round();
        }
    }
}

fn needs_to_run_on(resources: &mut Resources, job: &Frozen) -> Result<bool> {
    for resource in resources.down() {
        if resource.needs_to_run_on(job)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Runs CRIU's dump, and names the rank at fault if it fails.
pub(crate) fn run_dump(
    dump: ReadyDump,
    externals: &[String],
    job: &Frozen,
    frozen_since: Instant,
    progress: &dyn Progress,
) -> Result<()> {
    let mut outcome = dump.dump_tree(externals, progress);
    if let Err(error) = &mut outcome
        && let Some(failure) = error.downcast_mut::<criu::Failed>()
    {
        failure.blame(job);
    }
    tracing::debug!("CRIU done after {:?}", frozen_since.elapsed());
    outcome
}
