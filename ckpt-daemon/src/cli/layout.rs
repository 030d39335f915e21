//! Decides where a launch's ranks go, and what they are bound to.

use super::options::JobOptions;
use crate::{
    hosts::{place, rank_file},
    job::{
        Host,
        binding::{Binding, Group, Level, RankCores},
    },
    mpi,
};
use anyhow::{Result, ensure};
use ckpt_abi::message::{NodeLayout, Program, World};
use std::collections::HashSet;

/// The lines of `--rankfile`, if it is given.
pub type RankFile = Option<Vec<(String, RankCores)>>;

pub fn read_rank_file(job: &JobOptions, hosts: &[Host]) -> Result<RankFile> {
    job.rankfile.as_deref().map(|path| rank_file::read(path, hosts)).transpose()
}

/// `own_hosts` is empty unless each program has its own.
pub fn place_ranks(
    job: &JobOptions,
    programs: &[Program],
    hosts: &[Host],
    own_hosts: &[Vec<Host>],
    rank_file: &RankFile,
) -> Result<Vec<NodeLayout>> {
    let ranks: u32 = programs.iter().map(|program| program.ranks).sum();
    let order = job.map_by.unwrap_or_default().order;
    if let Some(lines) = rank_file {
        ensure!(lines.len() >= ranks as usize, "the rank file has no line for rank {}", lines.len());
        let each = lines[..ranks as usize].iter().map(|(name, _)| [Host { name: name.clone(), slots: 1, user: None }]);
        return Ok(place::place_sections(Vec::from_iter(each).iter().map(|host| (&host[..], 1)), order));
    }
    if !own_hosts.is_empty() {
        let sections = own_hosts.iter().zip(programs).map(|(own, program)| (&own[..], program.ranks));
        return Ok(place::place_sections(sections, order));
    }
    if job.nodes.is_none() {
        return Ok(place::place(hosts, ranks, order));
    }
    let count = hosts.len() as u32;
    let share =
        |(host, index): (&Host, u32)| Host { slots: ranks / count + u32::from(index < ranks % count), ..host.clone() };
    let even: Vec<_> = hosts.iter().zip(0..ranks).map(share).collect();
    Ok(place::place(&even, ranks, order))
}

/// Gives a job that may spawn a node on each host that its first ranks leave idle, as far as its universe reaches.
pub fn prepare_for_spawning(world: &mut World, hosts: &[Host]) {
    let may_spawn = match world.universe_size {
        Some(size) => size > world.size(),
        None => world.programs.iter().any(mpi::may_spawn),
    };
    if !may_spawn || world.survive_deaths {
        return;
    }
    world.programs.iter_mut().for_each(mpi::reach_worlds_on_this_host);
    let used: HashSet<_> = world.nodes.iter().map(|node| node.host.clone()).collect();
    let mut wanted_slots = world.universe_size.unwrap_or(u32::MAX);
    for host in crate::hosts::union(hosts.to_vec()) {
        if wanted_slots > 0 && !used.contains(&host.name) {
            world.nodes.push(NodeLayout { host: host.name, ranks: Vec::new() });
        }
        wanted_slots = wanted_slots.saturating_sub(host.slots);
    }
}

/// Combines `-bind-to` with `-map-by`, whose `PE=n` overrides what ranks are bound to.
pub fn binding(job: &JobOptions, world: &World, rank_file: RankFile) -> Result<Binding> {
    if let Some(lines) = rank_file {
        return Ok(Binding::ByRank(lines.into_iter().map(|(_, cores)| cores).collect()));
    }
    let mapping = job.map_by.unwrap_or_default();
    let bound_cpus = match &job.bind_to {
        Some(Binding::Parts { to, .. }) if matches!(to.level, Level::Core | Level::Thread) => {
            Some(Group { count: job.cpus_per_task.map_or(to.count, |cpus| cpus as usize), ..*to })
        }
        _ => None,
    };
    let cores = mapping.cores.or(bound_cpus);
    if let Some((per_part, level)) = mapping.per_part.filter(|_| job.bind_to != Some(Binding::None)) {
        return bind_within_parts(world, per_part as usize, level, cores.map_or(0, |cores| cores.count));
    }
    Ok(match (job.bind_to.clone(), cores) {
        (None | Some(Binding::Parts { .. }), Some(to)) => Binding::Parts { to, across: mapping.across.unwrap_or(to) },
        (Some(Binding::Parts { to, .. }), None) => Binding::Parts { to, across: mapping.across.unwrap_or(to) },
        (other, _) => other.unwrap_or_default(),
    })
}

/// Fills each part with `per_part` consecutive ranks, which get `cores` each, or with none share the whole part.
fn bind_within_parts(world: &World, per_part: usize, level: Level, cores: usize) -> Result<Binding> {
    let parts = crate::job::binding::count_parts(level)?;
    let mut ranks: Vec<_> = world.nodes.iter().flat_map(|node| node.ranks.iter().zip(0..)).collect();
    ranks.sort_unstable();
    let cores_of = |(_, local): (_, usize)| {
        let first = local % per_part * cores;
        RankCores { within: (level, local / per_part % parts), cores: (first..first + cores).collect() }
    };
    Ok(Binding::ByRank(ranks.into_iter().map(cores_of).collect()))
}
