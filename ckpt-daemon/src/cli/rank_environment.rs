//! Works out the environment variables that a program's ranks are given.

use super::{
    options::{JobOptions, LaunchOptions, SectionOptions},
    words::split_at_equals,
};
use crate::job::{Starter, variables::Variables};
use anyhow::{Result, ensure};
use ckpt_lib::gpu::VISIBLE_DEVICES_VARIABLE;
use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

type Assignment = (OsString, OsString);

/// Lists what `--mca`, `-x` and `-genv` set. Where a name comes twice, the later value wins.
pub fn for_job(job: &JobOptions, variables: &Variables) -> Result<Vec<Assignment>> {
    let mut set: Vec<Assignment> = Vec::new();
    for (parameter, value) in &job.mca {
        let mut name = OsString::from("OMPI_MCA_");
        name.push(parameter);
        set.push((name, value.clone()));
    }
    for export in &job.export {
        let (wanted, value) = split_at_equals(export);
        ensure!(!wanted.is_empty(), "-x {} names no variable", export.display());
        if let Some(value) = value {
            set.push((wanted.to_owned(), value.to_owned()));
            continue;
        }
        let matches = |name: &OsStr| match wanted.as_bytes().strip_suffix(b"*") {
            Some(start) => name.as_bytes().starts_with(start),
            None => name == wanted,
        };
        let before = set.len();
        set.extend(variables.0.iter().filter(|(name, _)| matches(name)).cloned());
        if set.len() == before {
            tracing::warn!("-x {} passes nothing on: no such variable is set", wanted.display());
        }
    }
    set.extend(job.cpus_per_task.map(|cpus| ("SLURM_CPUS_PER_TASK".into(), cpus.to_string().into())));
    set.extend(job.genv.iter().cloned());
    Ok(set)
}

/// Lists one program's variables: the launcher's that are passed on, overridden by `for_job` and then by `-env`.
pub fn for_program(
    job: &JobOptions,
    section: &SectionOptions,
    for_job: &[Assignment],
    launch: &LaunchOptions,
    variables: &Variables,
) -> Vec<Assignment> {
    let starter = launch.hosts.launcher;
    // srun gives each host the list of its own GPUs, which is also what a restart goes by.
    let hosts_list_their_gpus = launch.checkpoints.ckpoint_gpu == Some(true)
        && starter != Some(Starter::Ssh)
        && variables.get("SLURM_JOB_ID").is_some();
    let section_decides = section.envall || section.envnone || section.envlist.is_some();
    let pass_none = if section_decides { section.envnone } else { job.genvnone };
    let pass_only = if section_decides { &section.envlist } else { &job.genvlist };
    let inherited = variables.0.iter().filter(|(name, _)| match pass_only {
        Some(list) => list.contains(name),
        None if name == VISIBLE_DEVICES_VARIABLE && hosts_list_their_gpus => false,
        None => !pass_none && is_passed_by_default(name, starter),
    });
    let by_name: BTreeMap<_, _> = inherited.chain(for_job).chain(&section.env).cloned().collect();
    by_name.into_iter().collect()
}

/// Lists those of one program's variables that the command line sets or names.
pub fn named(
    job: &JobOptions,
    section: &SectionOptions,
    for_job: &[Assignment],
    all: &[Assignment],
) -> Vec<Assignment> {
    let listed = job.genvlist.iter().chain(&section.envlist).flatten();
    let names: Vec<_> = for_job.iter().chain(&section.env).map(|(name, _)| name).chain(listed).collect();
    all.iter().filter(|(name, _)| names.contains(&name)).cloned().collect()
}

/// Returns false for a variable that describes where the launcher runs, and would mislead a rank elsewhere.
fn is_passed_by_default(name: &OsStr, starter: Option<Starter>) -> bool {
    let has_prefix = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()));
    if has_prefix(&["SLURM_", "SLURMD_", "SBATCH_"]) {
        // srun gives each host its own values, but over ssh the launcher's are the only ones that ranks can get.
        // SLURM_CPUS_PER_TASK is kept from srun, and programs size their thread pools by it.
        return starter == Some(Starter::Ssh) || name == "SLURM_CPUS_PER_TASK";
    }
    let is_from_outer_job = has_prefix(&["PMI_", "PMIX_"]) && !has_prefix(&["PMIX_MCA_"]);
    !is_from_outer_job && name != "DISPLAY"
}
