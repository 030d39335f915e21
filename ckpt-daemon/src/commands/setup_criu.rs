//! `ckpt setup-criu`: the set-up script, carried in the binary so that every kind of install has it.

use crate::job::EXIT_FAILED;
use anyhow::{Context, Result};
use std::{path::Path, process::Command};

const SCRIPT: &str = include_str!("../../../scripts/setup-criu.sh");

/// The script prints the path of the new CRIU, or why there is none.
pub fn run(folder: Option<&Path>) -> Result<u8> {
    let folder = folder.map(std::path::absolute).transpose().context("cannot find the folder for CRIU")?;
    let status = Command::new("bash").args(["-c", SCRIPT, "setup-criu"]).args(folder).status();
    if !status.context("cannot run bash, which setup-criu needs")?.success() {
        return Ok(EXIT_FAILED);
    }
    tracing::info!("CRIU is installed; `ckpt doctor` tries it");
    Ok(0)
}
