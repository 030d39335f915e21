//! `--ckpoint-cpu`, which lives in the programs' variables from the launch on.

use anyhow::{Result, ensure};
use ckpt_abi::message::{Program, World};
use ckpt_lib::host::{self, Baseline, TUNABLES_VARIABLE};
use std::os::unix::ffi::OsStrExt;

/// Adds the variables that keep `program` to `baseline`. What the user has set for a library stays.
pub fn apply(baseline: Baseline, program: &mut Program) {
    let mut tunables = program.variable(TUNABLES_VARIABLE).unwrap_or_default().to_owned();
    if !tunables.is_empty() {
        tunables.push(":");
    }
    tunables.push(baseline.tunables());
    program.env.push((TUNABLES_VARIABLE.into(), tunables));
    for (name, value) in baseline.library_variables() {
        if program.variable(name).is_none() {
            program.env.push((name.into(), value.into()));
        }
    }
}

/// Refuses a host below the job's baseline, on which a library would use instructions that are not there.
pub fn check_this_host(world: &World) -> Result<()> {
    let tunables = world.programs[0].variable(TUNABLES_VARIABLE).unwrap_or_default();
    if let Some(baseline) = Baseline::of_environment(tunables.as_bytes()) {
        ensure!(
            Baseline::of_processor(&host::cpu_features()?) >= Some(baseline),
            "its CPU is below {}; give --ckpoint-cpu a lower level, or choose other hosts",
            baseline.name()
        );
    }
    Ok(())
}
