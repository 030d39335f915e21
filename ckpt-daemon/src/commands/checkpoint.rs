//! `ckpt checkpoint`.

use super::Common;

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// Stop the job once the checkpoint is durable
    #[arg(long)]
    pub stop: bool,
}

/// Returns the exit status.
pub fn run(common: &Common, args: &Args) -> anyhow::Result<u8> {
    unimplemented!()
}
