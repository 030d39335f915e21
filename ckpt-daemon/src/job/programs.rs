//! Checking, before any rank starts, that this node's programs can be run.

use anyhow::{Context, Result, bail};
use ckpt_abi::{
    message::{NodeId, Program, World},
    paths, search,
};
use nix::unistd::{AccessFlags, access};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Checks each program of which `node` has a rank.
pub fn check(world: &World, node: NodeId) -> Result<()> {
    let mut first = 0;
    for program in &world.programs {
        let ranks = first..first + program.ranks;
        if world.nodes[node as usize].ranks.iter().any(|rank| ranks.contains(rank)) {
            check_program(program)?;
        }
        first = ranks.end;
    }
    Ok(())
}

fn check_program(program: &Program) -> Result<()> {
    let folder = Path::new(&program.wdir);
    access(&folder.join("."), AccessFlags::X_OK)
        .with_context(|| format!("cannot enter the working folder {} (name another with -wdir)", folder.display()))?;
    let name = Path::new(program.argv.first().context("no program was given")?);
    // The proxy has yet to write a script that has no lasting path.
    if name.starts_with(paths::SCRATCH) {
        return Ok(());
    }
    let runnable = |path: &Path| match access(path, AccessFlags::X_OK) {
        Ok(()) if path.is_dir() => Err(nix::Error::EISDIR),
        outcome => outcome,
    };
    if name.as_os_str().as_bytes().contains(&b'/') {
        return runnable(&folder.join(name)).with_context(|| format!("cannot run {}", name.display()));
    }
    let path = program.variable("PATH").map(Into::into).or_else(|| std::env::var_os("PATH"));
    if !search::candidates(name.as_os_str(), folder, path.as_deref()).iter().any(|file| runnable(file).is_ok()) {
        bail!("cannot run {}: it is neither on PATH nor in {}", name.display(), folder.display());
    }
    Ok(())
}
