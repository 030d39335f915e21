//! `ckpt spawn-client`: launches the world that a rank has asked for with `MPI_Comm_spawn`.
//!
//! The parent's job root starts it, with a socket to itself as stdin.

use super::{
    client::{self, Step},
    parent::Parent,
    site::Site,
};
use crate::{
    hosts::{self, MAX_RANKS, place},
    job::{EXIT_FAILED, Job},
};
use anyhow::{Context, Result, bail, ensure};
use ckpt_abi::{
    frame,
    message::{NodeLayout, Program, Rank, World},
    step::{SpawnedProgram, ToSpawnClient},
};
use std::{
    io,
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
    process::ExitCode,
};

pub fn main() -> ExitCode {
    ExitCode::from(run().unwrap_or_else(|error| {
        eprintln!("ckpt: cannot spawn: {error:#}");
        EXIT_FAILED
    }))
}

fn run() -> Result<u8> {
    let site = Site::find().context("this is started by a job, for MPI_Comm_spawn")?;
    let mut stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Some(ToSpawnClient::Start { parent, rank, first_slot, programs }) = frame::read(&mut stream)? else {
        bail!("the job root has asked for nothing");
    };
    let job = Job { world: spawned_world(&parent, rank, first_slot, programs, &site)?, ..Job::default() };
    let parent = Parent::new(stream);
    client::run(Step { job, timeout: None, parent: Some(parent) }, &site)
}

/// Ranks for which no host is named take the job's slots in order, from `first_slot` on.
fn spawned_world(
    parent: &World,
    rank: Rank,
    first_slot: u32,
    programs: Vec<SpawnedProgram>,
    site: &Site,
) -> Result<World> {
    let (_, parents_program) = parent.program_of(rank).context("the parent is no rank")?;
    let mut world = World { universe_size: parent.universe_size, ..World::default() };
    for SpawnedProgram { program, hosts: named } in programs {
        let first = world.size();
        ensure!(!program.argv.is_empty() && program.ranks > 0, "a program has no name or no ranks");
        ensure!(program.ranks <= MAX_RANKS - first, "the world has more than the limit of {MAX_RANKS} ranks");
        let (hosts, skipped) = match named {
            Some(list) => (hosts::parse_list(&list).and_then(hosts::normalize).context("the info key host")?, 0),
            None => (site.hosts(), first_slot.min(MAX_RANKS) + first),
        };
        for NodeLayout { host, ranks } in place::place(&hosts, skipped + program.ranks, place::Order::BySlot) {
            let ranks = ranks.into_iter().filter_map(|slot| Some(slot.checked_sub(skipped)? + first));
            world.nodes.push(NodeLayout { host, ranks: ranks.collect() });
        }
        world.programs.push(Program {
            env: parents_program.env.iter().cloned().chain(program.env).collect(),
            wdir: Path::new(&parents_program.wdir).join(&program.wdir).into(),
            ..program
        });
    }
    world.programs.iter_mut().for_each(crate::mpi::reach_worlds_on_this_host);
    Ok(world)
}
