//! A node before it has any process, and its first launch.

use super::resources::{ResourceConfig, Resources};
use super::round::RunningNode;
use crate::criu::Criu;
use crate::job_root::JobRootEnds;
use crate::resource::LaunchContext;
use crate::sandbox::TimeNamespace;
use anyhow::Result;
use ckpt_abi::paths;
use ckpt_format::node::Identity;
use std::path::Path;
use std::time::Duration;

/// A sandbox with no job in it yet.
pub struct EmptyNode {
    pub(super) criu: Criu,
    pub(super) resources: Resources,
    pub(super) stall_timeout: Duration,
}

impl EmptyNode {
    /// A thread that takes `stall_timeout` to stop will fail a round.
    pub fn new(criu: Criu, config: ResourceConfig, stall_timeout: Duration) -> Result<Self> {
        Ok(Self { criu, resources: Resources::new(config)?, stall_timeout })
    }

    pub fn criu(&self) -> &Criu {
        &self.criu
    }

    /// Starts a new job root on `pipes`. It starts the ranks when it is told to. All nodes do this at once.
    pub fn launch(mut self, pipes: JobRootEnds, context: &LaunchContext) -> Result<RunningNode> {
        for resource in self.resources.down() {
            resource.launch(context)?;
        }
        let hostname = nix::unistd::gethostname()?;
        let identity = Identity { link_version: ckpt_abi::VERSION, pipe_inodes: pipes.inodes()?, hostname };
        let time = TimeNamespace::new(None)?;
        let node = RunningNode::start(self.criu, self.resources, time, identity, self.stall_timeout)?;
        pipes.start(Path::new(paths::SCRATCH), Some(&node.time))?;
        Ok(node)
    }
}
