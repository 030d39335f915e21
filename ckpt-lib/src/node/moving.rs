//! A running node's part in a move. On the new host, the node is restored as at a restart.

use super::round::RunningNode;
use crate::coordinator::Coordinator;
use crate::memory::PageSender;
use crate::resource::{IntroduceContext, MoveRole};
use anyhow::Result;
use ckpt_storage::NodeImage;

impl RunningNode {
    /// Learns where the nodes will be. All proxies do this at once, the new ones too.
    pub fn introduce(&mut self, context: &IntroduceContext) -> Result<()> {
        self.resources.down().try_for_each(|resource| resource.introduce(context))
    }

    /// Freezes this node for a moment, to begin a pass of [`Self::copy_ahead`].
    /// After an error in the outer result the job must never run again.
    pub fn watch_writes(&mut self, coordinator: &dyn Coordinator) -> Result<Result<()>> {
        let job = match self.freezer.freeze_tree(Vec::new(), coordinator) {
            Ok(job) => job,
            Err(error) => return Ok(Err(error)),
        };
        let watched = self.resources.down().try_for_each(|resource| resource.watch_writes(&job));
        job.thaw()?;
        Ok(watched)
    }

    /// Sends what the new host lacks while the job runs, and returns how many bytes that was.
    pub fn copy_ahead(&mut self, new_host: &PageSender, coordinator: &dyn Coordinator) -> Result<u64> {
        self.resources.down().map(|resource| resource.copy_ahead(new_host, coordinator)).sum()
    }

    /// Takes the place of the dump on a node that leaves. Returns the image of all that `new_host` has not been sent.
    pub fn leave(&mut self, new_host: &PageSender, coordinator: &dyn Coordinator) -> Result<NodeImage> {
        self.part(MoveRole::Leaving, coordinator)?;
        self.dump_to(Some(new_host), coordinator)?;
        Ok(self.store(coordinator)?.image)
    }

    /// Takes the place of the dump on a node that stays.
    pub fn stay(&mut self, coordinator: &dyn Coordinator) -> Result<()> {
        self.part(MoveRole::Staying, coordinator)
    }

    /// Has a node that stays join the others on their new host when it resumes.
    pub fn note_move(&mut self) {
        self.resources.down().for_each(|resource| resource.note_move());
    }
}
