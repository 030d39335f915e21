//! What a process inside a job needs to know of it to start a step. The proxy leaves that in the scratch folder.

use crate::job::{Host, settings::Settings};
use anyhow::{Context, Result};
use ckpt_abi::{
    frame,
    message::{NodeId, NodeLayout, World},
    paths, step,
};
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, File},
    io::Write,
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt, symlink},
    },
    path::{Path, PathBuf},
};

const FILE: &str = "site";

/// A later release reads this from a restarted job, so a new field needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    /// Each node's first host, which is the only name that the job knows, and its slots.
    pub nodes: Vec<(String, u32)>,
    pub this_node: NodeId,
    pub is_sandboxed: bool,
    pub is_script: bool,
    pub survives_deaths: bool,
    pub iface: Option<String>,
    pub saves_gpus: bool,
    /// Whether ranks get the stand-in libfabric.
    #[serde(default)]
    pub uses_stand_in: bool,
    #[serde(skip)]
    pub scratch: PathBuf,
}

impl Site {
    /// Writes this into a new job's scratch folder, with the links by which the job finds `ckpt`.
    pub fn install(&self, world: &World) -> Result<()> {
        fs::write(self.scratch.join(FILE), frame::to_bytes(self)?)?;
        let ckpt = if self.is_sandboxed { Path::new(paths::WORK).join(step::CKPT) } else { std::env::current_exe()? };
        symlink(ckpt, self.scratch.join(step::CKPT))?;
        if !self.is_script {
            return Ok(());
        }
        let launchers = self.scratch.join(step::LAUNCHERS);
        fs::create_dir(&launchers)?;
        for name in ["ckpt", "mpiexec", "mpirun", "srun"] {
            symlink(Path::new("..").join(step::CKPT), launchers.join(name))?;
        }
        let program = &world.programs[0];
        if let Some(text) = program.variable(step::SCRIPT_VARIABLE).filter(|text| !text.is_empty()) {
            let copy = program.argv.iter().find(|word| Path::new(word).starts_with(paths::SCRATCH));
            let mut options = File::options();
            options.write(true).create_new(true).mode(0o700);
            options.open(copy.context("the script has no name")?)?.write_all(text.as_bytes())?;
        }
        Ok(())
    }

    /// Makes a sandbox's link lead to this `ckpt`. It lies where no checkpoint saves it, as a restart may have another.
    pub fn link_this_program() -> Result<()> {
        Ok(symlink(std::env::current_exe()?, Path::new(paths::WORK).join(step::CKPT))?)
    }

    /// Returns the job that this process is part of, if any.
    pub fn find() -> Option<Self> {
        let scratch = PathBuf::from(std::env::var_os(step::JOB_VARIABLE).unwrap_or(paths::SCRATCH.into()));
        // Outside a job, anybody could have put a folder of that name into `/dev/shm`.
        scratch.symlink_metadata().ok().filter(|folder| folder.uid() == nix::unistd::geteuid().as_raw())?;
        let site = frame::from_bytes(&fs::read(scratch.join(FILE)).ok()?).ok()?;
        Some(Self { scratch, ..site })
    }

    /// Does as [`Self::find`], except in a job that has no checkpoints and no script. A launch in there is a job of its own.
    pub fn for_launches() -> Option<Self> {
        Self::find().filter(|site| site.is_sandboxed || site.is_script)
    }

    /// The job's hosts. Where one carries several nodes, the first of them takes its steps.
    pub fn hosts(&self) -> Vec<Host> {
        let hosts = self.nodes.iter().map(|(name, slots)| Host { name: name.clone(), slots: *slots, user: None });
        crate::hosts::union(hosts)
    }

    /// The job's settings, as far as they decide a step's variables.
    pub fn settings(&self) -> Settings {
        Settings { iface: self.iface.clone(), gpu: Some(self.saves_gpus), ..Settings::default() }
    }

    /// Gives the world's nodes the job's names and joins those that are one. Returns each one's node of the job.
    pub fn locate(&self, world: &mut World) -> Result<Vec<NodeId>> {
        let mut job_nodes = Vec::new();
        let mut layouts: Vec<NodeLayout> = Vec::new();
        for NodeLayout { host, ranks } in world.nodes.drain(..).filter(|layout| !layout.ranks.is_empty()) {
            let node = self.node_named(&host)?;
            match job_nodes.iter().position(|&known| known == node) {
                Some(index) => layouts[index].ranks.extend(ranks),
                None => {
                    job_nodes.push(node);
                    layouts.push(NodeLayout { host: self.nodes[node as usize].0.clone(), ranks });
                }
            }
        }
        for layout in &mut layouts {
            layout.ranks.sort_unstable();
        }
        world.nodes = layouts;
        Ok(job_nodes)
    }

    /// A host may be named with its domain or without.
    pub fn node_named(&self, name: &str) -> Result<NodeId> {
        let is_within =
            |long: &str, short: &str| long.strip_prefix(short).is_some_and(|domain| domain.starts_with('.'));
        let find = |matches: &dyn Fn(&str) -> bool| self.nodes.iter().position(|(host, _)| matches(host));
        let is_here = ["localhost", "127.0.0.1", &crate::protocol::address::host_name()].contains(&name);
        let found = find(&|host| host == name).or_else(|| find(&|host| is_within(host, name) || is_within(name, host)));
        found.map(|index| index as NodeId).or(is_here.then_some(self.this_node)).with_context(|| {
            format!(
                "{name} is none of the job's hosts, which are {}; no rank was started. Name it where the job is launched",
                crate::report::wording::hosts(self.nodes.iter().map(|(host, _)| host))
            )
        })
    }
}
