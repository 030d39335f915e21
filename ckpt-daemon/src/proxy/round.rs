//! The steps of a checkpoint round. Storing starts only once the job has resumed, so it adds nothing to the pause.

use super::error::StepError;
use super::permit::Permit;
use super::root_link::PauseAnswer;
use super::state::{Proxy, ProxyState, RunningJob};
use super::uplink::StepCoordinator;
use crate::protocol::step::{DrainDisk, Prepare, Stored};
use anyhow::Context;
use ckpt_abi::message::Rank;
use ckpt_lib::coordinator::{AllGather, Progress};
use ckpt_lib::node::{RunningNode, StoredImage, check_image};
use ckpt_lib::{
    memory::{self, MemoryGuard},
    resource::MemoryBudget,
};
use std::time::Duration;

impl Proxy {
    /// Gets ready while the job runs, and returns an estimate of its memory on this node.
    pub fn prepare(&mut self, step: &Prepare, coordinator: &StepCoordinator) -> Result<u64, StepError> {
        let job = self.state.running_job()?;
        job.end_round();
        let levels = self.levels.as_ref().ok_or(StepError::OutOfTurn)?;
        let mut image = match self.prefix.as_ref().filter(|_| step.is_move) {
            Some(prefix) => prefix.writer(step.attempt, self.id, step.base.as_ref())?,
            None => levels.writer(step.attempt, step.base.as_ref(), coordinator)?,
        };
        self.moving.take_if(|_| !step.is_move);
        if self.shares_chunks() && !step.is_move {
            image.share_chunks(Box::new(coordinator.clone()));
        }
        // A job that stops gains nothing by a short pause, and may have little time. A move stores all in its pause.
        let copy_bytes = if step.stop || step.is_move { 0 } else { self.bytes_for_copies()? };
        let job = self.state.running_job()?;
        let alarm = job.memory_guard.insert(MemoryGuard::start(copy_bytes)?).alarm.clone();
        let budget = MemoryBudget::with_alarm(copy_bytes, alarm);
        Ok(job.guarded(coordinator, |node, coordinator| node.prepare(image, budget, coordinator))?)
    }

    /// Pauses the job root, unless a rank holds checkpoints off, in which case it returns that rank.
    pub fn pause(&mut self) -> Result<Option<Rank>, StepError> {
        // A job root that is suspended could not answer.
        self.uplink.permit.wait();
        let job = self.state.running_job()?;
        match job.link.pause()? {
            PauseAnswer::Paused { rank_pids } => job.rank_pids = rank_pids,
            PauseAnswer::HeldBy(rank) => return Ok(Some(rank)),
        }
        Ok(None)
    }

    pub fn freeze(&mut self, coordinator: &StepCoordinator) -> Result<(), StepError> {
        let job = self.state.running_job()?;
        job.node.before_freeze(coordinator)?;
        let park = || (job.node.park(&job.rank_pids, coordinator), job.node.is_frozen());
        let (parked, _) = self.uplink.permit.change_ranks(park, |(_, is_frozen)| !is_frozen);
        parked?;
        Ok(job.guarded(coordinator, |node, coordinator| node.quiesce(coordinator))?)
    }

    pub fn drain(&mut self, marker: [u8; 32], coordinator: &StepCoordinator) -> Result<(), StepError> {
        Ok(self.state.running_job()?.node.drain(marker, coordinator)?)
    }

    pub fn dump(&mut self, coordinator: &StepCoordinator) -> Result<(), StepError> {
        let job = self.state.running_job()?;
        job.guarded(coordinator, |node, coordinator| node.dump(coordinator))?;
        job.unstored_dump = Some(coordinator.clone());
        Ok(())
    }

    /// Lets the job run on after a round, however far that got, or after a restore. Returns how long it stood frozen.
    pub fn resume(&mut self, coordinator: &StepCoordinator) -> Result<Duration, StepError> {
        if matches!(self.state, ProxyState::Restored(..)) {
            return self.resume_restored(coordinator);
        }
        let job = self.state.running_job()?;
        job.node.resume_resources(coordinator)?;
        let pause = thaw_node(&mut job.node, &self.uplink.permit, coordinator)?;
        job.link.resume()?;
        let round_has_failed = job.unstored_dump.as_ref().is_none_or(Progress::is_called_off);
        if round_has_failed {
            job.end_round();
        }
        Ok(pause)
    }

    /// Makes the dump durable.
    pub fn store(&mut self, nodes: &dyn AllGather) -> Result<Stored, StepError> {
        let job = self.state.running_job()?;
        let levels = self.levels.as_ref().ok_or(StepError::OutOfTurn)?;
        let coordinator = job.unstored_dump.take().ok_or_else(|| anyhow::anyhow!("nothing was dumped"))?;
        let stored = job.guarded(&coordinator, |node, coordinator| node.store(coordinator));
        job.memory_guard = None;
        let StoredImage { mut image, memory_bytes } = stored?;
        levels.secure(&mut image, &coordinator)?;
        if self.shares_chunks() {
            // The image needs other nodes' packs.
            nodes.barrier()?;
        }
        check_image(&levels.reader(&image)?, &coordinator).context("the checkpoint would not restart")?;
        Ok(Stored { image, memory_bytes })
    }

    /// Empties the host's own disk once the job is over. Returns the cause, if something is still undrained.
    pub fn drain_disk(&self, stage: DrainDisk, coordinator: &StepCoordinator) -> Result<(), String> {
        let Some(levels) = &self.levels else { return Ok(()) };
        levels.drain_disk(stage, coordinator).map_err(|error| format!("{error:#}"))
    }

    /// Whether one node stores a chunk that several have. An image on a host's own disk must be whole by itself.
    fn shares_chunks(&self) -> bool {
        self.set_up.world.nodes.len() > 1 && self.set_up.settings.local.is_none()
    }

    /// This node's share of the host's spare memory, within `--ckpoint-buffer`.
    fn bytes_for_copies(&self) -> anyhow::Result<u64> {
        let share = (memory::spare_bytes()? as f64 * self.memory_share()) as u64;
        let share = share.saturating_sub(memory::regrowth_bytes());
        Ok(self.set_up.settings.buffer_bytes.map_or(share, |bound| bound.min(share)))
    }

    /// Nodes that share a host see the same free memory at the same moment, so they divide it by their ranks.
    pub fn memory_share(&self) -> f64 {
        let ranks = self.ranks().len().max(1) as u32;
        f64::from(ranks) / f64::from(self.set_up.ranks_on_host.max(ranks))
    }
}

impl RunningJob {
    pub(super) fn end_round(&mut self) {
        self.unstored_dump = None;
        self.memory_guard = None;
        self.node.end_round();
    }

    /// Does a part of the round that takes memory, and that is called off if memory runs short.
    pub(super) fn guarded<T>(
        &mut self,
        coordinator: &StepCoordinator,
        work: impl FnOnce(&mut RunningNode, &StepCoordinator) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let alarm = &self.memory_guard.as_ref().context("the round was not prepared")?.alarm;
        work(&mut self.node, &coordinator.guarded_by(alarm)).map_err(|error| match alarm.is_raised() {
            true => anyhow::anyhow!(
                "the job's memory ran short, so the checkpoint gave its own back; if that recurs, ask for more memory, \
                 as with sbatch --mem, or set --ckpoint-buffer 0"
            ),
            false => error,
        })
    }
}

/// Resuming the network may wait for other nodes beyond the end of the permit, so the thaw asks for one anew.
pub fn thaw_node(node: &mut RunningNode, permit: &Permit, coordinator: &StepCoordinator) -> anyhow::Result<Duration> {
    permit.change_ranks(|| node.thaw(), |_| true)?;
    node.after_thaw(coordinator)
}
