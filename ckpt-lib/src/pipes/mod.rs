//! The capacity of the job's pipes as a [resource](crate::resource). CRIU saves their contents.
//!
//! CRIU copies each pipe through one of the same size. A user over `fs.pipe-user-pages-soft`, as
//! about 200 Open MPI ranks on a host are, gets only the smallest pipes, and the dump would fail.
//! So the pipes are kept small while CRIU works.

pub(crate) mod capacity;

pub use crate::compat::pipes::*;

use crate::resource::{CheckContext, FrozenContext, Resource, SaveContext, StoreContext};
use anyhow::Result;
use capacity::ShrunkPipe;

/// The pipes and FIFOs that a node's processes have open.
#[derive(Debug, Default)]
pub(crate) struct PipesResource {
    /// These are small now, and `resume` grows them back.
    shrunk: Vec<ShrunkPipe>,
    /// These were small in the last dump.
    saved: Vec<ShrunkPipe>,
}

impl Resource for PipesResource {
    fn quiesce(&mut self, context: &FrozenContext) -> Result<()> {
        self.shrunk = capacity::shrink_all(context.job);
        Ok(())
    }

    fn save(&mut self, _: &SaveContext) -> Result<()> {
        self.saved = self.shrunk.clone();
        Ok(())
    }

    fn resume(&mut self, context: &FrozenContext) -> Result<()> {
        capacity::grow_back(&self.shrunk, |pid, fd| context.job.borrow_fd(pid, fd).ok());
        self.shrunk.clear();
        Ok(())
    }

    fn store(&mut self, context: &mut StoreContext) -> Result<()> {
        context.embedded.shrunk_pipes = std::mem::take(&mut self.saved);
        Ok(())
    }

    fn check(&mut self, context: &CheckContext) -> Result<Vec<String>> {
        self.shrunk = context.node_record.shrunk_pipes.clone();
        Ok(Vec::new())
    }
}
