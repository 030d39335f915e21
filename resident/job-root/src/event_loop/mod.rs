//! The job root's event loop, which starts the ranks and then serves them until the link closes.
//!
//! It is one plain `poll`, and not epoll or mio. `poll` keeps no state in the kernel, so there is none for CRIU to
//! save, and none that goes stale when a restart replaces the link's pipes. Flow control also changes the set of
//! descriptors on most turns, and a level-triggered `poll` lets a turn leave data unread.

mod process_manager;

use crate::{
    calls::CallServer,
    channel, descendants,
    environment::{self, Environment},
    link::Link,
    pmi, pmix,
    rank::{ProcessState, RankProcess},
    spawns::Spawns,
    steps::StepServer,
    sys,
};
use ckpt_abi::{
    call::{Answer, PMIX_VARIABLE, SIGTERM_STAND_IN},
    frame,
    message::{Down, Exit, FromRoot, Launch, Mpi, MpiStage, OUTPUT_WINDOW, Rank, Stream, ToRoot, Up},
    step,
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

/// How often the loop turns while something waits for a deadline and not for a descriptor.
const TICK_MILLISECONDS: u16 = 50;
/// How long the children of a rank that has succeeded are given to finish writing its output.
const OUTPUT_GRACE: Duration = Duration::from_secs(1);

/// How long the processes that a script has left in the background are given to end. A batch system gives them none.
const BACKGROUND_GRACE: Duration = Duration::from_secs(5);

/// All the state of one node's job root.
pub struct JobRoot {
    launch: Launch,
    link: Link,
    /// This signalfd is readable when a child has ended.
    child_exits: SignalFd,
    calls: CallServer,
    /// A step root has none, as its ranks' steps go to the node's own job root.
    steps: Option<StepServer>,
    spawns: Spawns,
    ranks: Vec<RankProcess>,
    pmi: pmi::Server,
    /// The PMIx server is started for the first rank that uses Open MPI.
    pmix: Option<pmix::Server>,
    /// The ranks whose PMIx data other nodes have asked for. Requests wait here until there is a PMIx server.
    modex_requests: Vec<Rank>,
    /// How many bytes of output the launcher has not acknowledged.
    unacknowledged_output: u64,
    /// Picks the rank whose output is read first. It rotates, so that one rank cannot fill every output window.
    rotation: usize,
}

impl JobRoot {
    pub fn new(mut launch: Launch, link: Link, child_exits: SignalFd) -> io::Result<Self> {
        // Nodes that are there only for later worlds come last, and this world's ranks are not told of them.
        if !launch.world.nodes[launch.node as usize].ranks.is_empty() {
            launch.world.nodes.retain(|node| !node.ranks.is_empty());
        }
        // The directory in which the job root was started may not exist on the host where it is restarted.
        std::env::set_current_dir(&launch.scratch)?;
        let calls = CallServer::listen(Path::new(&launch.scratch))?;
        let steps = (!crate::is_step_root()).then(|| StepServer::listen(launch.node, Path::new(&launch.scratch)));
        let pmi = pmi::Server::new(&launch.world);
        Ok(Self {
            launch,
            link,
            child_exits,
            calls,
            steps: steps.transpose()?,
            spawns: Spawns::default(),
            ranks: Vec::new(),
            pmi,
            pmix: None,
            modex_requests: Vec::new(),
            unacknowledged_output: 0,
            rotation: 0,
        })
    }

    /// Starts the ranks, and serves them until the link closes.
    pub fn run(mut self) -> io::Result<()> {
        if let Err(error) = self.start_ranks() {
            self.link.send_to_launcher(Up::Fatal(error.to_string()));
        }
        let outcome = self.serve();
        // Where `/dev/shm` outlasts the ranks, libpmix must remove the files that they have left in it.
        if !self.launch.sandboxed || crate::is_step_root() {
            descendants::kill_all();
            if let Some(pmix) = self.pmix {
                pmix.stop();
            }
        }
        outcome
    }

    fn serve(&mut self) -> io::Result<()> {
        loop {
            self.serve_calls();
            while let Some(message) = self.link.receive()? {
                self.handle_message(message)?;
            }
            // Reaping comes first, so that all of a dead rank's requests are read before its exit is reported.
            self.reap()?;
            self.serve_pmi_and_pmix();
            if let Some(steps) = &mut self.steps {
                steps.serve(&mut self.link);
            }
            self.carry_streams();
            self.report_exits();
            for process in &mut self.ranks {
                process.send_death_signal();
            }
            // Waiting comes last, because the first messages may have been read together with `Launch`.
            self.link.flush()?;
            self.wait()?;
        }
    }

    fn start_ranks(&mut self) -> io::Result<()> {
        let file_limit = getrlimit(Resource::RLIMIT_NOFILE)?;
        let layout = &self.launch.world.nodes[self.launch.node as usize];
        let (soft_limit, hard_limit) = file_limit;
        let needed = 256 + 8 * layout.ranks.len() as u64;
        setrlimit(Resource::RLIMIT_NOFILE, needed.clamp(soft_limit, hard_limit), hard_limit)?;
        sys::reserve_pmi_fd()?;
        // The environment is copied first, because starting libpmix changes it.
        let inherited: Vec<_> = std::env::vars_os().collect();
        for (local_rank, &rank) in layout.ranks.iter().enumerate() {
            let (_, program) =
                self.launch.world.program_of(rank).ok_or_else(|| io::Error::other("a rank has no program"))?;
            let mut environment = Environment::new(&self.launch, &inherited, program, rank, local_rank);
            if self.launch.world.mpi == Mpi::OpenMpi {
                let libraries = Vec::from_iter(environment.get(PMIX_VARIABLE).map(Into::into));
                let variables = process_manager::pmix_environment(&mut self.pmix, &self.launch, rank, &libraries);
                environment.0.extend(variables.map_err(io::Error::other)?);
            }
            let process =
                RankProcess::start(&self.launch, program, local_rank, &environment, file_limit).map_err(|error| {
                    let name = program.argv.first().map(|name| name.to_string_lossy()).unwrap_or_default();
                    io::Error::other(format!("cannot start {name} as rank {rank}: {error}"))
                })?;
            self.ranks.push(process);
        }
        Ok(())
    }

    /// Blocks until there may be something to do.
    fn wait(&self) -> io::Result<()> {
        let mut entries: Vec<_> = self.link.poll_fds().chain(self.calls.poll_fds()).collect();
        entries.extend(self.steps.iter().flat_map(StepServer::poll_fds).chain(self.spawns.poll_fds()));
        entries.push(PollFd::new(self.child_exits.as_fd(), PollFlags::POLLIN));
        entries.extend(self.pmix.as_ref().map(pmix::Server::poll_fd));
        let mut needs_tick = self.pmix.as_ref().is_some_and(pmix::Server::needs_tick);
        for process in &self.ranks {
            entries.extend(process.pmi.as_ref().map(channel::Channel::writable_or_else_readable));
            entries.extend(process.input.poll_fd());
            if self.unacknowledged_output < OUTPUT_WINDOW {
                entries.extend(process.outputs.iter().filter_map(|(_, output)| output.poll_fd()));
                needs_tick |= process.outputs.iter().any(|(_, output)| output.has_partial_line());
            }
            needs_tick |= process.needs_death_signal || matches!(process.state, ProcessState::Reaped(..));
        }
        channel::poll(&mut entries, needs_tick.then_some(TICK_MILLISECONDS))
    }

    fn handle_message(&mut self, message: ToRoot) -> io::Result<()> {
        match message {
            ToRoot::Pause => self.pause()?,
            // A round that fails resumes every node, even one that has not paused.
            ToRoot::Resume { .. } => {}
            ToRoot::Launch(_) => return Err(io::Error::other("was told to launch twice")),
            ToRoot::Job(message) => self.handle_launcher_message(message)?,
        }
        Ok(())
    }

    fn handle_launcher_message(&mut self, message: Down) -> io::Result<()> {
        match message {
            Down::Signal(signal) => self.signal_ranks(signal),
            Down::Stdin(bytes) => {
                for process in &mut self.ranks {
                    process.input.queue(&bytes);
                }
            }
            Down::StdinEnd => {
                for process in &mut self.ranks {
                    process.input.end();
                }
            }
            Down::OutputAck(bytes) => self.unacknowledged_output = self.unacknowledged_output.saturating_sub(bytes),
            Down::CheckpointOver { complete: true } => self.calls.finish_checkpoint(&Answer::Done),
            Down::CheckpointOver { complete: false } => self.calls.finish_checkpoint(&Answer::Failed),
            Down::Hub(reply) => self.handle_hub_reply(reply),
            Down::Relay { from, packet } => {
                if let Some(steps) = &mut self.steps {
                    steps.deliver(from, frame::from_bytes(&packet)?, &mut self.link);
                }
            }
        }
        Ok(())
    }

    /// Sends a signal to the process group of every running rank.
    fn signal_ranks(&self, signal: i32) {
        let is_guarded = signal == libc::SIGTERM && environment::guards_sigterm(&self.launch);
        let signal = if is_guarded { SIGTERM_STAND_IN } else { signal };
        for process in self.running_ranks() {
            sys::kill(-process.pid, signal);
        }
        self.spawns.signal(signal);
    }

    /// Keeps the link empty until the proxy says to resume. Every image holds the job root inside this function.
    fn pause(&mut self) -> io::Result<()> {
        if let Some(rank) = self.calls.rank_with_hold() {
            self.link.send(&FromRoot::Held { rank });
            return Ok(());
        }
        self.calls.mark_waiting_calls_in_image();
        let pids = self.running_ranks().map(|process| (process.rank, process.pid)).collect();
        self.link.send(&FromRoot::Paused { pids });
        let restarted = match self.link.receive_blocking()? {
            ToRoot::Resume { restarted } => restarted,
            other => return Err(io::Error::other(format!("expected to resume, but was sent {other:?}"))),
        };
        let now = Instant::now();
        for (_, output) in self.ranks.iter_mut().flat_map(|process| &mut process.outputs) {
            output.reset_timeout(now);
        }
        if restarted {
            self.link.after_restart()?;
            self.unacknowledged_output = 0;
            for process in &mut self.ranks {
                process.input.after_restart();
            }
            self.calls.finish_checkpoint(&Answer::Restarted);
        }
        Ok(())
    }

    fn running_ranks(&self) -> impl Iterator<Item = &RankProcess> {
        self.ranks.iter().filter(|process| process.state == ProcessState::Running)
    }

    fn process(&mut self, rank: Rank) -> Option<&mut RankProcess> {
        self.ranks.iter_mut().find(|process| process.rank == rank)
    }

    /// Writes pending stdin to the ranks, and forwards their output while the window has room.
    fn carry_streams(&mut self) {
        let now = Instant::now();
        let count = self.ranks.len();
        self.rotation += 1;
        for index in (0..count).map(|offset| (self.rotation + offset) % count) {
            let process = &mut self.ranks[index];
            let written = process.input.flush();
            if written > 0 {
                self.link.send_to_launcher(Up::StdinAck(written as u64));
            }
            for (stream, output) in &mut process.outputs {
                if self.unacknowledged_output < OUTPUT_WINDOW {
                    self.unacknowledged_output +=
                        forward_output(&mut self.link, process.rank, *stream, output.read(now));
                }
            }
            process.outputs.retain(|(_, output)| output.is_open());
        }
    }

    /// Forwards all that the rank has written, even if the output window is full.
    fn drain_output(&mut self, rank: Rank) {
        let process = self.ranks.iter_mut().filter(|process| process.rank == rank);
        for (stream, output) in process.flat_map(|process| &mut process.outputs) {
            self.unacknowledged_output += forward_output(&mut self.link, rank, *stream, output.drain());
        }
    }

    /// Reaps every child that has ended, and notes the exit of those that are ranks.
    fn reap(&mut self) -> io::Result<()> {
        while self.child_exits.read_signal()?.is_some() {}
        while let Some((pid, exit)) = sys::try_reap_child() {
            let mut running = self.ranks.iter_mut().filter(|process| process.state == ProcessState::Running);
            if let Some(process) = running.find(|process| process.pid == pid) {
                process.state = ProcessState::Reaped(exit, Instant::now());
            }
            self.spawns.note_exit(pid, exit);
            if let Some(steps) = &mut self.steps {
                steps.note_exit(pid);
            }
        }
        Ok(())
    }

    /// Tells the launcher of each reaped rank, after the last of its output.
    fn report_exits(&mut self) {
        for index in 0..self.ranks.len() {
            let RankProcess { rank, state, stage, ran_mpi, spawned_failure, ref outputs, .. } = self.ranks[index];
            let ProcessState::Reaped(exit, when) = state else {
                continue;
            };
            let succeeded = exit == Exit::Code(0) && stage != MpiStage::Initialized;
            if succeeded && when.elapsed() < OUTPUT_GRACE && outputs.iter().any(|(_, output)| output.is_open()) {
                continue;
            }
            let ended_well = succeeded || (matches!(exit, Exit::Code(_)) && stage == MpiStage::Finalized);
            if ended_well && self.spawns.has_child_of(rank) {
                continue;
            }
            let background =
                if step::is_script(&self.launch.world) { descendants::program_names() } else { Vec::new() };
            if succeeded && !background.is_empty() {
                if when.elapsed() < BACKGROUND_GRACE {
                    continue;
                }
                self.link.send_to_launcher(Up::Notice(format!(
                    "the script has ended, so what it has left in the background is killed: {}. To let that finish, end \
                     the script with `wait`",
                    background.join(", ")
                )));
            }
            let exit = spawned_failure.filter(|_| succeeded).unwrap_or(exit);
            self.drain_output(rank);
            self.ranks[index].state = ProcessState::Reported;
            if ran_mpi && succeeded && stage == MpiStage::NotStarted && self.launch.world.size() > 1 {
                self.link.send_to_launcher(Up::Fatal(format!(
                    "rank {rank} ran as an MPI job of its own, without the other ranks, so its results are not to be trusted. \
                     Its library speaks neither PMI-1 nor PMIx, or a wrapper has removed their variables"
                )));
            }
            self.link.send_to_launcher(Up::Exited { rank, exit, mpi: stage });
        }
    }
}

/// Sends output to the launcher, and returns how many bytes it was.
fn forward_output(link: &mut Link, rank: Rank, stream: Stream, bytes: Vec<u8>) -> u64 {
    let count = bytes.len() as u64;
    if count > 0 {
        link.send_to_launcher(Up::Output { rank, stream, bytes: bytes.into() });
    }
    count
}
