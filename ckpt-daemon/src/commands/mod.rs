//! The subcommands that work on a prefix or on the installation, rather than launch a job.

pub mod checkpoint;
pub mod doctor;
pub mod flow;
pub mod list;
pub mod move_ranks;
pub mod prune;
pub mod setup_criu;
pub mod status;
pub mod verify;

use anyhow::Context;
use ckpt_storage::{Holder, Location, Store};

/// What every command on a prefix is given besides its own arguments.
#[derive(Clone, Debug)]
pub struct Common {
    pub prefix: Location,
    /// Whether to accept another user's prefix.
    pub trust_owner: bool,
    /// Whether to print JSON on stdout, and nothing else there.
    pub json: bool,
    /// Whether to print only results, warnings and errors.
    pub quiet: bool,
}

fn running_launcher(common: &Common) -> anyhow::Result<Holder> {
    let holder = Store::open(&common.prefix, common.trust_owner)?.holder()?;
    holder
        .with_context(|| format!("no job is running on {}; name the job's prefix with --ckpoint-prefix", common.prefix))
}
