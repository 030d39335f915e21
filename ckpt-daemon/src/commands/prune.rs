//! `ckpt prune`.

use super::Common;

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// Keep only the newest N checkpoints
    #[arg(long = "ckpoint-keep", value_name = "N", env = "HYDRA_CKPOINT_KEEP")]
    pub keep: Option<usize>,
    /// Show what would be removed, and remove nothing
    #[arg(long)]
    pub dry_run: bool,
}

/// Returns the exit status.
pub fn run(common: &Common, args: &Args) -> anyhow::Result<u8> {
    unimplemented!()
}
