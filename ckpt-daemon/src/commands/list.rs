//! `ckpt list`.

use super::Common;

#[derive(Clone, Debug, clap::Args)]
pub struct Args {}

/// Returns the exit status.
pub fn run(common: &Common, args: &Args) -> anyhow::Result<u8> {
    unimplemented!()
}
