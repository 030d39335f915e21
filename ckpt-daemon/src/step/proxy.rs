//! `ckpt step-proxy`: prepares one node for a step, and then becomes its step root.
//!
//! The job root starts it in the step's scratch folder, with the link to the client as its stdin.

use super::site::Site;
use crate::job::{EXIT_FAILED, binding::Binding, programs};
use anyhow::{Context, Result};
use ckpt_abi::{
    frame,
    message::{FromRoot, Launch, NodeId, Up, World},
    paths, step,
};
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    stat::{Mode, umask},
};
use serde::{Deserialize, Serialize};
use std::{
    convert::Infallible,
    env,
    ffi::OsStr,
    fs::{self, File},
    io,
    os::{fd::AsFd, unix::process::CommandExt},
    process::{Command, ExitCode, Stdio},
};

/// Ranks get these limits from the process that launches them, as after `ulimit -s unlimited` in a script.
const INHERITED_LIMITS: [Resource; 6] = [
    Resource::RLIMIT_STACK,
    Resource::RLIMIT_CORE,
    Resource::RLIMIT_NOFILE,
    Resource::RLIMIT_MEMLOCK,
    Resource::RLIMIT_FSIZE,
    Resource::RLIMIT_CPU,
];

/// The client's first message. A later release may read it after a restart, so a new field needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    pub world: World,
    /// This is an index into the world's own nodes.
    pub node: NodeId,
    binding: Binding,
    reports_bindings: bool,
    is_sandboxed: bool,
    soft_limits: Vec<u64>,
    umask: u32,
}

impl Start {
    /// Takes the limits and the umask from this process, which must have no other thread yet.
    pub fn new(world: World, binding: Binding, reports_bindings: bool, site: &Site) -> Result<Self> {
        let soft_limits = INHERITED_LIMITS.into_iter().map(|resource| Ok(getrlimit(resource)?.0));
        let mask = umask(Mode::all());
        umask(mask);
        Ok(Self {
            world,
            node: 0,
            binding,
            reports_bindings,
            is_sandboxed: site.is_sandboxed,
            soft_limits: soft_limits.collect::<Result<_>>()?,
            umask: mask.bits(),
        })
    }
}

pub fn main() -> ExitCode {
    // Rust's own stdin would read ahead, into what is meant for the step root.
    if let Ok(mut link) = io::stdin().as_fd().try_clone_to_owned().map(File::from) {
        let Err(error) = become_step_root(&mut link);
        let _ = frame::write(&mut link, &FromRoot::Job(Up::Fatal(format!("{error:#}"))));
    }
    ExitCode::from(EXIT_FAILED)
}

fn become_step_root(link: &mut File) -> Result<Infallible> {
    let start: Start = frame::read(link)?.context("the step's client has gone")?;
    programs::check(&start.world, start.node)?;
    let ranks = &start.world.nodes[start.node as usize].ranks;
    let cpus = start.binding.cpu_sets(0, ranks)?;
    if start.reports_bindings {
        for line in crate::job::binding::describe(ranks, &cpus) {
            frame::write(link, &FromRoot::Job(Up::Notice(line)))?;
        }
    }
    for (resource, wanted) in INHERITED_LIMITS.into_iter().zip(start.soft_limits) {
        let (_, hard) = getrlimit(resource)?;
        setrlimit(resource, wanted.min(hard), hard)?;
    }
    umask(Mode::from_bits_truncate(start.umask));

    let scratch = env::current_dir()?;
    let mut command = Command::new(scratch.with_file_name(paths::JOB_ROOT));
    command.arg(step::STEP_ROOT_ARGUMENT).env_clear().envs(env::vars_os().filter(|(name, _)| is_the_hosts(name)));
    // The step root may have to load the libpmix of a module that the script has loaded.
    command.envs(start.world.programs[0].variable("LD_LIBRARY_PATH").map(|folders| ("LD_LIBRARY_PATH", folders)));
    let Start { world, node, is_sandboxed: sandboxed, .. } = start;
    fs::write(step::LAUNCH, frame::to_bytes(&Launch { world, node, cpus, scratch: scratch.into(), sandboxed })?)?;
    crate::sys::raw::copy_stdin_to(&[paths::LINK_IN_FD, paths::LINK_OUT_FD])?;
    Err(command.stdin(Stdio::null()).exec()).context("cannot start the step root")
}

/// Whether a step keeps this variable of the node's. All others come from its client, so that a script can unset them.
fn is_the_hosts(name: &OsStr) -> bool {
    const NAMES: [&str; 6] = ["HOME", "USER", "LD_PRELOAD", "LD_BIND_NOW", "GLIBC_TUNABLES", "CUDA_VISIBLE_DEVICES"];
    name.to_str().is_some_and(|name| NAMES.contains(&name) || name.starts_with("SLURM"))
}
