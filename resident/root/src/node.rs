//! The job root's main loop.

use crate::{
    calls::Calls,
    channel,
    environment::{self, Environment},
    family,
    link::Link,
    pmi::{self, Action},
    rank::{self, Life, RankProcess},
};
use ckpt_link::{
    call::{Answer, Call, SIGTERM_STAND_IN},
    message::{Down, Exit, FromRoot, HubReply, HubRequest, Launch, MpiStage, OUTPUT_WINDOW, Rank, Stream, ToRoot, Up},
};
use nix::{
    poll::{PollFd, PollFlags},
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        signalfd::SignalFd,
    },
};
use std::{
    io,
    os::fd::AsFd,
    path::Path,
    time::{Duration, Instant},
};

/// How often the loop turns while anything waits on the clock.
const TICK_MILLISECONDS: u16 = 50;
/// How long the children of a rank that has succeeded get to finish its output.
const LINGER: Duration = Duration::from_secs(1);

pub struct Node {
    launch: Launch,
    link: Link,
    exits: SignalFd,
    calls: Calls,
    ranks: Vec<RankProcess>,
    pmi: pmi::Server,
    /// Bytes of output that the launcher has not acknowledged.
    in_flight: u64,
    /// The rank whose output is read first. It moves on, so that a talkative one cannot fill every window.
    first_speaker: usize,
}

impl Node {
    pub fn new(launch: Launch, link: Link, exits: SignalFd) -> io::Result<Self> {
        let calls = Calls::listen(Path::new(&launch.scratch))?;
        let pmi = pmi::Server::new(&launch.world);
        Ok(Self { launch, link, exits, calls, ranks: Vec::new(), pmi, in_flight: 0, first_speaker: 0 })
    }

    /// Starts the ranks, and serves them until the link closes.
    pub fn run(mut self) -> io::Result<()> {
        if let Err(error) = self.start_ranks() {
            self.link.tell(Up::Fatal(error.to_string()));
        }
        loop {
            self.link.flush()?;
            self.wait()?;
            self.serve_calls();
            while let Some(message) = self.link.receive()? {
                self.obey(message)?;
            }
            // Reaping comes first, so that all that a dead rank said is heard before its end is reported.
            self.reap()?;
            self.serve_pmi();
            self.carry_streams();
            self.report_exits();
            self.ranks.iter_mut().for_each(RankProcess::deliver_death_notice);
        }
    }

    fn start_ranks(&mut self) -> io::Result<()> {
        let file_limit = getrlimit(Resource::RLIMIT_NOFILE)?;
        let layout = &self.launch.world.nodes[self.launch.node as usize];
        let needed = 256 + 8 * layout.ranks.len() as u64;
        setrlimit(Resource::RLIMIT_NOFILE, needed.clamp(file_limit.0, file_limit.1), file_limit.1)?;
        rank::reserve_pmi_descriptor()?;
        for (local, &rank) in layout.ranks.iter().enumerate() {
            let (_, program) =
                self.launch.world.program_of(rank).ok_or_else(|| io::Error::other("a rank has no program"))?;
            let environment = Environment::new(&self.launch, program, rank, local);
            let process =
                RankProcess::start(&self.launch, program, local, &environment, file_limit).map_err(|error| {
                    let name = program.argv.first().map(|name| name.to_string_lossy()).unwrap_or_default();
                    io::Error::other(format!("cannot start {name} as rank {rank}: {error}"))
                })?;
            self.ranks.push(process);
        }
        Ok(())
    }

    fn wait(&self) -> io::Result<()> {
        let mut wakers: Vec<_> = self.link.wakers().chain(self.calls.wakers()).collect();
        wakers.push(PollFd::new(self.exits.as_fd(), PollFlags::POLLIN));
        let mut on_the_clock = false;
        for process in &self.ranks {
            wakers.extend(process.pmi.as_ref().map(|pmi| pmi.writable().unwrap_or(pmi.readable())));
            wakers.extend(process.input.waker());
            if self.in_flight < OUTPUT_WINDOW {
                wakers.extend(process.outputs.iter().filter_map(|(_, output)| output.waker()));
                on_the_clock |= process.outputs.iter().any(|(_, output)| output.is_waiting());
            }
            on_the_clock |= process.owed_death_notice || matches!(process.life, Life::Ended(..));
        }
        channel::wait(&mut wakers, on_the_clock.then_some(TICK_MILLISECONDS))
    }

    fn obey(&mut self, message: ToRoot) -> io::Result<()> {
        match message {
            ToRoot::Pause => return self.pause(),
            // A round that fails resumes every node, however far it got.
            ToRoot::Resume { .. } => {}
            ToRoot::Launch(_) => return Err(io::Error::other("was told to launch twice")),
            ToRoot::Job(Down::Signal(signal)) => {
                let shielded = signal == libc::SIGTERM && environment::shields_sigterm(&self.launch);
                for process in self.ranks.iter().filter(|process| process.life == Life::Running) {
                    family::signal(-process.pid, if shielded { SIGTERM_STAND_IN } else { signal });
                }
            }
            ToRoot::Job(Down::Stdin(bytes)) => self.ranks.iter_mut().for_each(|process| process.input.queue(&bytes)),
            ToRoot::Job(Down::StdinEnd) => self.ranks.iter_mut().for_each(|process| process.input.end()),
            ToRoot::Job(Down::OutputAck(bytes)) => self.in_flight = self.in_flight.saturating_sub(bytes),
            ToRoot::Job(Down::CheckpointOver { complete }) => {
                self.calls.finish_checkpoint(if complete { &Answer::Done } else { &Answer::Failed });
            }
            ToRoot::Job(Down::Hub(reply)) => self.hear_hub(reply),
        }
        Ok(())
    }

    fn pause(&mut self) -> io::Result<()> {
        if let Some(rank) = self.calls.holder() {
            self.link.send(&FromRoot::Held { rank });
            return Ok(());
        }
        self.calls.capture();
        let living = self.ranks.iter().filter(|process| process.life == Life::Running);
        self.link.send(&FromRoot::Paused { pids: living.map(|process| (process.rank, process.pid)).collect() });
        let restarted = match self.link.wait()? {
            ToRoot::Resume { restarted } => restarted,
            other => return Err(io::Error::other(format!("expected to resume, but was sent {other:?}"))),
        };
        let now = Instant::now();
        self.ranks
            .iter_mut()
            .flat_map(|process| &mut process.outputs)
            .for_each(|(_, output)| output.restart_clock(now));
        if restarted {
            self.link.renew()?;
            self.in_flight = 0;
            self.ranks.iter_mut().for_each(|process| process.input.restarted());
            self.calls.finish_checkpoint(&Answer::Restarted);
        }
        Ok(())
    }

    fn hear_hub(&mut self, reply: HubReply) {
        let actions = match reply {
            HubReply::BarrierOver { puts } => self.pmi.barrier_over(puts),
            HubReply::Answer { ticket, value } => {
                self.pmi.answer(ticket, value.as_ref().map(|value| &value[..])).into_iter().collect()
            }
            HubReply::Died(rank) => {
                self.pmi.note_death(rank);
                self.ranks.iter_mut().for_each(|process| process.owed_death_notice = true);
                Vec::new()
            }
            HubReply::FenceOver { .. } | HubReply::Supply(_) => Vec::new(),
        };
        actions.into_iter().for_each(|action| self.act(action));
    }

    fn serve_calls(&mut self) {
        self.calls.serve(|rank, call, caller| match call {
            Call::Checkpoint => {
                caller.wait_for_checkpoint();
                self.link.tell(Up::CheckpointWanted);
            }
            Call::Hold => caller.hold(rank),
            Call::OpenMpi { .. } => caller.answer(&Answer::Failed),
            Call::RanMpi => caller.answer(&Answer::Done),
        });
    }

    fn serve_pmi(&mut self) {
        let mut actions = Vec::new();
        for process in &mut self.ranks {
            let Some(socket) = &mut process.pmi else { continue };
            // A rank that does not read its replies is not listened to, which bounds what is kept for it.
            let _ = socket.flush();
            let closed = (socket.unsent() == 0 || process.life != Life::Running) && socket.receive().is_err();
            while let Some(line) = pmi::wire::take_line(&mut socket.received) {
                actions.extend(self.pmi.handle_line(process.rank, &line));
            }
            if closed {
                process.pmi = None;
            }
        }
        actions.into_iter().for_each(|action| self.act(action));
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Reply(rank, line) => {
                if let Some(socket) = self.process(rank).and_then(|process| process.pmi.as_mut()) {
                    socket.queue(&line);
                    socket.queue(b"\n");
                }
            }
            Action::Hub(request) => self.link.ask_hub(request),
            Action::Stage(rank, stage) => {
                let before = self.process(rank).map(|process| std::mem::replace(&mut process.stage, stage));
                if before == Some(MpiStage::NotStarted) {
                    self.link.ask_hub(HubRequest::Joined(rank));
                }
            }
            Action::Abort(rank, code) => {
                self.drain_output(rank);
                self.link.tell(Up::Abort { rank, code });
            }
            Action::RefusedSpawn(rank) => self.link.tell(Up::Notice(format!(
                "rank {rank} called MPI_Comm_spawn, which ckpt does not support, and was given an error. \
                 Start all the programs at once instead, joined by ':'"
            ))),
            Action::Fatal(cause) => self.link.tell(Up::Fatal(cause)),
        }
    }

    fn process(&mut self, rank: Rank) -> Option<&mut RankProcess> {
        self.ranks.iter_mut().find(|process| process.rank == rank)
    }

    fn carry_streams(&mut self) {
        let now = Instant::now();
        let count = self.ranks.len();
        self.first_speaker += 1;
        for index in (0..count).map(|offset| (self.first_speaker + offset) % count) {
            let process = &mut self.ranks[index];
            match process.input.flush() {
                0 => {}
                bytes => self.link.tell(Up::StdinAck(bytes as u64)),
            }
            for (stream, output) in &mut process.outputs {
                if self.in_flight < OUTPUT_WINDOW {
                    self.in_flight += forward(&mut self.link, process.rank, *stream, output.read(now));
                }
            }
        }
    }

    /// Passes on all that the rank has written, whatever the window.
    fn drain_output(&mut self, rank: Rank) {
        let process = self.ranks.iter_mut().filter(|process| process.rank == rank);
        for (stream, output) in process.flat_map(|process| &mut process.outputs) {
            self.in_flight += forward(&mut self.link, rank, *stream, output.drain());
        }
    }

    fn reap(&mut self) -> io::Result<()> {
        while self.exits.read_signal()?.is_some() {}
        while let Some((pid, exit)) = family::reap() {
            if let Some(process) =
                self.ranks.iter_mut().find(|process| process.pid == pid && process.life == Life::Running)
            {
                process.life = Life::Ended(exit, Instant::now());
            }
        }
        Ok(())
    }

    fn report_exits(&mut self) {
        for index in 0..self.ranks.len() {
            let RankProcess { rank, life: Life::Ended(exit, when), stage, ref outputs, .. } = self.ranks[index] else {
                continue;
            };
            let succeeded = exit == Exit::Code(0) && stage != MpiStage::Initialized;
            if succeeded && when.elapsed() < LINGER && outputs.iter().any(|(_, output)| output.is_open()) {
                continue;
            }
            self.drain_output(rank);
            self.ranks[index].life = Life::Reported;
            self.link.tell(Up::Exited { rank, exit, mpi: stage });
        }
    }
}

/// Sends output to the launcher, and says how much.
fn forward(link: &mut Link, rank: Rank, stream: Stream, bytes: Vec<u8>) -> u64 {
    let count = bytes.len() as u64;
    if count > 0 {
        link.tell(Up::Output { rank, stream, bytes: bytes.into() });
    }
    count
}
