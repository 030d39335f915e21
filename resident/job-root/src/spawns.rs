//! Runs a client for each world that a rank spawns (see `ckpt_abi::step`).

use crate::{
    action::{Action, SpawnRequest},
    channel::Channel,
    environment,
    output::Output,
    sys,
};
use ckpt_abi::{
    call::SIGTERM_GUARD_VARIABLE,
    frame,
    message::{Exit, Launch, Rank, Stream, Ticket},
    step::{self, FromSpawnClient, ToSpawnClient},
};
use libc::pid_t;
use nix::poll::PollFd;
use serde_bytes::ByteBuf;
use std::{
    collections::BTreeMap,
    io,
    ops::Range,
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::Command,
};

/// The tickets of the PMI and PMIx servers stay below this.
const FIRST_TICKET: Ticket = 1 << 62;

#[derive(Default)]
pub struct Spawns {
    clients: BTreeMap<pid_t, SpawnClient>,
    forwarded_count: u64,
    /// For each request that was passed on to the hub, the client that made it and that client's own ticket.
    forwarded: BTreeMap<Ticket, (pid_t, Ticket)>,
}

struct SpawnClient {
    parent: Rank,
    /// The job's slots that its ranks take, unless they name their hosts.
    slots: Range<u32>,
    /// The request that waits for the world to start.
    unanswered: Option<Ticket>,
    /// This is `None` once the client has closed its end.
    channel: Option<Channel>,
    has_finished: bool,
    exit: Option<Exit>,
}

impl Spawns {
    /// Starts a client, and returns its stdout and stderr, which count as the parent's.
    pub fn start(&mut self, launch: &Launch, request: SpawnRequest) -> io::Result<[(Stream, Output); 2]> {
        let SpawnRequest { rank, ticket, programs } = request;
        let (ours, theirs) = UnixStream::pair()?;
        let (stdout, clients_stdout) = io::pipe()?;
        let (stderr, clients_stderr) = io::pipe()?;
        let scratch = environment::job_scratch(launch);
        let mut command = Command::new(scratch.join(step::CKPT));
        command.arg(step::SPAWN_COMMAND).env(step::JOB_VARIABLE, scratch);
        command.envs(environment::guards_sigterm(launch).then_some((SIGTERM_GUARD_VARIABLE, "1")));
        let child = command.stdin(OwnedFd::from(theirs)).stdout(clients_stdout).stderr(clients_stderr).spawn()?;

        let size = programs.iter().fold(0u32, |sum, spawned| sum.saturating_add(spawned.program.ranks));
        let slots = self.free_slots(launch.world.size(), size);
        let mut channel = Channel::new(ours)?;
        channel.queue_frame(&ToSpawnClient::Start {
            parent: Box::new(launch.world.clone()),
            rank,
            first_slot: slots.start,
            programs,
        });
        let client = SpawnClient {
            parent: rank,
            slots,
            unanswered: Some(ticket),
            channel: Some(channel),
            has_finished: false,
            exit: None,
        };
        self.clients.insert(child.id() as pid_t, client);
        Ok([(Stream::Stdout, Output::new(stdout)?), (Stream::Stderr, Output::new(stderr)?)])
    }

    /// Finds the first `count` slots in a row, from `first` on, that no living world has.
    fn free_slots(&self, mut first: u32, count: u32) -> Range<u32> {
        let mut taken: Vec<_> = self.clients.values().map(|client| &client.slots).collect();
        taken.sort_by_key(|slots| slots.start);
        for slots in taken {
            if slots.start < first.saturating_add(count) {
                first = first.max(slots.end);
            }
        }
        first..first.saturating_add(count)
    }

    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.clients.values().flat_map(|client| &client.channel).flat_map(Channel::readable_and_writable)
    }

    /// Whether a world that `rank` has spawned is still there.
    pub fn has_child_of(&self, rank: Rank) -> bool {
        self.clients.values().any(|client| client.parent == rank)
    }

    /// Each client passes the signal on to its ranks.
    pub fn signal(&self, signal: i32) {
        for (&pid, _) in self.clients.iter().filter(|(_, client)| client.exit.is_none()) {
            sys::kill(pid, signal);
        }
    }

    pub fn note_exit(&mut self, pid: pid_t, exit: Exit) {
        if let Some(client) = self.clients.get_mut(&pid) {
            client.exit = Some(exit);
        }
    }

    /// Passes the hub's answer on, if it is for a spawned world.
    pub fn answer(&mut self, ticket: Ticket, value: Option<&[u8]>) {
        if let Some((pid, ticket)) = self.forwarded.remove(&ticket)
            && let Some(channel) = self.clients.get_mut(&pid).and_then(|client| client.channel.as_mut())
        {
            channel.queue_frame(&ToSpawnClient::Answer { ticket, value: value.map(ByteBuf::from) });
        }
    }

    pub fn serve(&mut self) -> Vec<Action> {
        let mut actions = Vec::new();
        for (&pid, client) in &mut self.clients {
            for message in client.receive() {
                match message {
                    FromSpawnClient::Started(world) => {
                        actions.extend(client.unanswered.take().map(|ticket| Action::Spawned(ticket, Some(world))));
                    }
                    FromSpawnClient::Failed(status) => {
                        let exit = Exit::Code(status.into());
                        actions.push(Action::SpawnEnded { parent: client.parent, exit, has_finished: false });
                    }
                    FromSpawnClient::Finished => client.has_finished = true,
                    FromSpawnClient::Name(mut request) => {
                        let Some(ticket) = step::name_ticket(&mut request) else { continue };
                        self.forwarded_count += 1;
                        let ours = FIRST_TICKET + self.forwarded_count;
                        self.forwarded.insert(ours, (pid, std::mem::replace(ticket, ours)));
                        actions.push(Action::Hub(request));
                    }
                }
            }
        }
        self.clients.retain(|_, client| {
            let Some(exit) = client.exit.filter(|_| client.channel.is_none()) else { return true };
            actions.push(match client.unanswered {
                Some(ticket) => Action::Spawned(ticket, None),
                None => Action::SpawnEnded { parent: client.parent, exit, has_finished: client.has_finished },
            });
            false
        });
        actions
    }
}

impl SpawnClient {
    fn receive(&mut self) -> Vec<FromSpawnClient> {
        let Some(channel) = &mut self.channel else { return Vec::new() };
        let _ = channel.flush();
        let has_closed = channel.receive().is_err();
        let bodies = std::iter::from_fn(|| channel.take_frame().ok().flatten());
        let messages = bodies.filter_map(|body| frame::from_bytes(&body).ok()).collect();
        if has_closed {
            self.channel = None;
        }
        messages
    }
}
