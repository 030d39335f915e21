//! Putting the job's files back as they were at the checkpoint.
#![allow(unused)]
// CONTRACT: the owner replaces this file, keeping these names and signatures.
use anyhow::Result;
use ckpt_lib::peers::Peers;
use ckpt_storage::ImageReader;
use std::path::Path;

/// What a restart would do to files, from this node.
pub struct Plan;
impl Plan {
    /// On all nodes at once. Changes nothing; refuses with the difference where the restart cannot work.
    pub fn make(image: &ImageReader, store: &ckpt_storage::Store, force: bool, peers: &dyn Peers) -> Result<Self> {
        unimplemented!()
    }
    /// One line for each change that the user would see.
    pub fn describe(&self) -> Vec<String> {
        unimplemented!()
    }
    /// On all nodes at once, after all have a plan and their memory is known to be whole enough to try.
    /// Fills the private `/dev/shm` too, and edits CRIU's `images` to match. `label` is unique to this
    /// restart and the same on all nodes. Returns once every node's files are in place.
    pub fn apply(&self, image: &ImageReader, images: &Path, label: &str, peers: &dyn Peers) -> Result<()> {
        unimplemented!()
    }
    /// After CRIU's restore, with the job still frozen.
    pub fn finish(self, job: &ckpt_lib::freeze::Frozen) -> Result<()> {
        unimplemented!()
    }
}
