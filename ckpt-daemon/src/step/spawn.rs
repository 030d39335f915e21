//! `ckpt spawn-client`: launches the world that a rank has asked for with `MPI_Comm_spawn`.
//!
//! The parent's job root starts it, with a socket to itself as stdin.

use super::{
    client::{self, Step},
    site::Site,
};
use crate::{
    hosts::{self, MAX_RANKS, place},
    job::{EXIT_FAILED, Job},
};
use anyhow::{Context, Result, bail, ensure};
use ckpt_abi::{
    frame,
    message::{HubRequest, NodeId, NodeLayout, Program, Rank, Ticket, World},
    step::{self, FromSpawnClient, SpawnedProgram, ToSpawnClient},
};
use serde_bytes::ByteBuf;
use std::{
    collections::HashMap,
    io,
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
    process::ExitCode,
};

/// The connection to the job root of the rank that has spawned this world.
pub struct Parent {
    stream: UnixStream,
    last_ticket: Ticket,
    /// For each request that waits for the parent's name service, its node and that node's own ticket.
    name_requests: HashMap<Ticket, (NodeId, Ticket)>,
}

impl Parent {
    pub fn reader(&self) -> io::Result<UnixStream> {
        self.stream.try_clone()
    }

    pub fn note_started(&mut self, world: &World) -> io::Result<()> {
        frame::write(&mut self.stream, &FromSpawnClient::Started(Box::new(world.clone())))
    }

    pub fn note_failed(&mut self, status: u8) -> io::Result<()> {
        frame::write(&mut self.stream, &FromSpawnClient::Failed(status))
    }

    pub fn note_finished(&mut self) -> io::Result<()> {
        frame::write(&mut self.stream, &FromSpawnClient::Finished)
    }

    /// Passes a request for the name service on to the parent's, and gives any other request back.
    pub fn take_name_request(&mut self, node: NodeId, mut request: HubRequest) -> io::Result<Option<HubRequest>> {
        let Some(ticket) = step::name_ticket(&mut request) else { return Ok(Some(request)) };
        self.last_ticket += 1;
        self.name_requests.insert(self.last_ticket, (node, std::mem::replace(ticket, self.last_ticket)));
        frame::write(&mut self.stream, &FromSpawnClient::Name(request)).map(|()| None)
    }

    /// Returns the node that an answer is for, with its own ticket.
    pub fn answer(&mut self, message: ToSpawnClient) -> Option<(NodeId, Ticket, Option<ByteBuf>)> {
        let ToSpawnClient::Answer { ticket, value } = message else { return None };
        self.name_requests.remove(&ticket).map(|(node, ticket)| (node, ticket, value))
    }
}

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
    let parent = Parent { stream, last_ticket: 0, name_requests: HashMap::new() };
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
