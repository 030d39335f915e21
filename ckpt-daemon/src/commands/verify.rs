//! `ckpt verify`.

use super::Common;

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// Verify only this checkpoint
    #[arg(long = "ckpoint-num", value_name = "N")]
    pub num: Option<u64>,
}

/// Returns the exit status.
pub fn run(common: &Common, args: &Args) -> anyhow::Result<u8> {
    unimplemented!()
}
