//! The ordered list of a node's resources. A new resource gets a line in [`Resources::new`].

use crate::audit::AuditResource;
use crate::corrections::CorrectionsResource;
use crate::descriptors::{
    InotifyResource, ProcFilesResource, TerminalsResource, TimersResource, UnixDatagramsResource,
};
use crate::fabric::{FabricConfig, FabricResource};
use crate::files::{FilesResource, Policy, restore::RollbackPlanner};
use crate::gpu::{GpuConfig, GpuResource};
use crate::ipc::{IpcResource, PosixQueuesResource};
use crate::memory::{HugePagesResource, MemoryResource};
use crate::pipes::PipesResource;
use crate::resource::Resource;
use crate::tcp::Network;
use crate::threads::ThreadsResource;
use anyhow::Result;
use ckpt_storage::Store;

/// What the resources are made from.
pub struct ResourceConfig {
    /// The job's prefix.
    pub store: Store,
    pub file_policy: Policy,
    /// The function that decides which files a restart changes.
    pub rollback_planner: RollbackPlanner,
    /// This node's network, which has met those of the other nodes.
    pub network: Network,
    pub gpu: GpuConfig,
    pub fabric: FabricConfig,
    /// Whether memory that the job has not written is left out of a checkpoint's copy.
    pub tracks_writes: bool,
}

/// Every resource of one node.
pub struct Resources(Vec<Box<dyn Resource>>);

impl Resources {
    pub fn new(config: ResourceConfig) -> Result<Self> {
        let uses_stand_in = config.fabric.plan.uses_stand_in();
        let fabric = uses_stand_in.then(|| FabricResource::new(config.fabric, &config.network)).transpose()?;
        // A GPU's driver pins memory without counting it.
        let tracks_writes = config.tracks_writes && !config.gpu.is_enabled;
        let mut list: Vec<Box<dyn Resource>> = vec![
            // This comes first, so that the others find no device open or mapped.
            Box::new(GpuResource::new(config.gpu)),
            // This comes before all that would harm or overlook what it refuses.
            Box::new(AuditResource::new(config.file_policy.size_limit)),
            Box::new(PipesResource::default()),
            Box::new(FilesResource::new(config.file_policy, config.store, config.rollback_planner)),
            // This comes after `files`, which gives some descriptors other files.
            Box::new(CorrectionsResource::default()),
            // This comes after `files`, which must see the job's mappings before segments are detached,
            // and whose record holds the list of segments.
            Box::new(IpcResource::default()),
            Box::new(PosixQueuesResource::default()),
            Box::new(InotifyResource::default()),
            Box::new(ProcFilesResource::default()),
            Box::new(TerminalsResource::default()),
            Box::new(TimersResource::default()),
            Box::new(UnixDatagramsResource::default()),
            Box::new(config.network),
            // This sees the mappings as those above leave them for CRIU.
            Box::new(MemoryResource::new(tracks_writes)),
            // At a restart, threads and mappings must have their placement before memory is filled in.
            Box::new(ThreadsResource::default()),
            // At a restart, these mappings must exist before they are given a memory policy.
            Box::new(HugePagesResource::default()),
        ];
        if let Some(fabric) = fabric {
            // This comes right after `gpu`, whose kernels may wait for messages.
            list.insert(1, Box::new(fabric));
        }
        Ok(Self(list))
    }

    /// The resources from first to last, which is their order in the steps that lead up to CRIU's work.
    pub fn down(&mut self) -> impl DoubleEndedIterator<Item = &mut Box<dyn Resource>> {
        self.0.iter_mut()
    }

    /// The resources from last to first, which is their order in the steps that follow CRIU's work.
    pub fn up(&mut self) -> impl Iterator<Item = &mut Box<dyn Resource>> {
        self.down().rev()
    }
}
