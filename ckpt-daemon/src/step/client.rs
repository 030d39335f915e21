//! The launcher of one step or spawned world. It is that world's hub, carries its streams, and exits with its status.

use super::{
    connection::Connection,
    events::{self, Event},
    output::{Output, RankOutput, Text},
    parent::Parent,
    proxy::Start,
    site::Site,
};
use crate::{
    job::{EXIT_FAILED, EXIT_TIMED_OUT, Job},
    mpi::{
        self,
        hub::{Hub, HubError, Replies},
    },
    report::{notices, problems, wording},
    supervisor::{job_state::RankExits, problem::Fault},
};
use anyhow::{Result, bail, ensure};
use ckpt_abi::{
    call::SIGTERM_GUARD_VARIABLE,
    message::{Down, Exit, FromRoot, HubReply, MpiStage, NodeId, Rank, ToRoot, Up, World},
};
use crossbeam_channel::{Receiver, Sender};
use nix::sys::signal::Signal;
use std::{
    collections::BTreeSet,
    io,
    time::{Duration, Instant},
};

/// The peers of a killed rank fail too, and may be heard of first. So ranks are killed only this long after a failure.
const KILL_DELAY: Duration = Duration::from_millis(200);
/// How long killed ranks get to deliver their last output.
const LAST_OUTPUT: Duration = Duration::from_secs(5);
const KILLED: Exit = Exit::Signal(libc::SIGKILL);

/// A world to launch.
pub struct Step {
    pub job: Job,
    pub timeout: Option<Duration>,
    /// This is there if a rank has spawned the world.
    pub parent: Option<Parent>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// The step has failed with this status, and its ranks are about to be killed.
    Failed(u8),
    Killed(u8),
}

struct Client {
    world: World,
    connection: Connection,
    output: Output,
    parent: Option<Parent>,
    hub: Hub,
    exits: RankExits,
    phase: Phase,
    /// When the phase is over. For a running step that is its timeout.
    deadline: Option<Instant>,
    /// The nodes whose step roots have not greeted yet.
    starting: BTreeSet<NodeId>,
    /// The nodes on which some rank's end is still to be reported.
    awaited: BTreeSet<NodeId>,
    has_used_mpi: bool,
    was_interrupted: bool,
    unacknowledged_stdin: u64,
    stdin_wanted: Sender<()>,
}

/// Runs the step to its end, and returns the exit status. The process must have no other thread.
pub fn run(Step { mut job, timeout, parent }: Step, site: &Site) -> Result<u8> {
    ensure!(
        !site.survives_deaths,
        "a job with -disable-auto-cleanup cannot start further ranks; give that option to a step of `ckpt script`"
    );
    let job_nodes = site.locate(&mut job.world)?;
    job.world.id = hex::encode(ckpt_lib::secret::random::<8>()?);
    job.world.shield_sigterm = std::env::var_os(SIGTERM_GUARD_VARIABLE).is_some();
    job.checkpoints = site.is_sandboxed;
    mpi::prepare(&mut job, &site.settings())?;
    if site.is_sandboxed {
        mpi::choose_network(&mut job.world, site.uses_stand_in);
    }
    let mut start = Start::new(job.world.clone(), job.binding, job.reports_bindings, site)?;

    let (sender, events) = crossbeam_channel::unbounded();
    let (stdin_wanted, wanted) = crossbeam_channel::unbounded();
    events::watch_signals(sender.clone())?;
    let nodes: BTreeSet<NodeId> = (0..job_nodes.len() as NodeId).collect();
    let mut connection = Connection::open(&site.scratch, job_nodes, sender.clone())?;
    for &node in &nodes {
        start.node = node;
        connection.send(node, &start)?;
    }
    if let Some(parent) = &parent {
        events::read_parent(parent.reader()?, sender.clone());
    } else if job.world.stdin_rank.is_some() {
        events::read_stdin(sender.clone(), wanted);
    }
    let prints_exit_codes = job.output.print_exit_codes;
    let hosts = job.world.nodes.iter().map(|node| node.host.clone()).collect();
    let mut client = Client {
        hub: Hub::new(&job.world),
        world: job.world,
        connection,
        output: Output::start(job.output, hosts, sender),
        parent,
        exits: RankExits::default(),
        phase: Phase::Running,
        deadline: timeout.map(|timeout| Instant::now() + timeout),
        starting: nodes.clone(),
        awaited: nodes,
        has_used_mpi: false,
        was_interrupted: false,
        unacknowledged_stdin: 0,
        stdin_wanted,
    };
    client.serve(&events)?;
    if prints_exit_codes {
        client.say(notices::exit_codes(&client.exits.by_node(&client.world)));
    }
    client.finish(&events)
}

impl Client {
    fn serve(&mut self, events: &Receiver<Event>) -> Result<()> {
        while !self.awaited.is_empty() {
            let event = match self.deadline {
                Some(deadline) if deadline <= Instant::now() => None,
                Some(deadline) => events.recv_deadline(deadline).ok(),
                None => Some(events.recv()?),
            };
            match (event, self.phase) {
                (Some(event), _) => self.handle(event)?,
                (None, Phase::Running) => self.fail_saying("the step has run past its timeout".into(), EXIT_TIMED_OUT),
                (None, Phase::Failed(status)) => {
                    self.signal_ranks(Signal::SIGKILL)?;
                    self.phase = Phase::Killed(status);
                    self.deadline = Some(Instant::now() + LAST_OUTPUT);
                }
                (None, Phase::Killed(_)) => break,
            }
        }
        Ok(())
    }

    fn finish(mut self, events: &Receiver<Event>) -> Result<u8> {
        if self.parent.is_some() && !self.has_used_mpi {
            let cause =
                "the spawned ranks have ended without calling MPI_Init, for which their parent would wait for ever";
            self.fail_saying(cause.into(), self.exits.status.max(1));
        }
        self.output.finish();
        if let Phase::Failed(status) | Phase::Killed(status) = self.phase {
            return Ok(status);
        }
        for event in events.try_iter() {
            if let Event::WriteFailed(error) = event {
                return write_failure_status(&error).ok_or(error);
            }
        }
        if let Some(parent) = &mut self.parent {
            parent.note_finished()?;
        }
        Ok(self.exits.status)
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::FromRoot(node, FromRoot::Hello { .. }) => {
                self.starting.remove(&node);
                if let Some(parent) = self.parent.as_mut().filter(|_| self.starting.is_empty()) {
                    parent.note_started(&self.world)?;
                }
            }
            Event::FromRoot(node, FromRoot::Job(message)) => self.handle_message(node, message)?,
            Event::FromRoot(_, FromRoot::Paused { .. } | FromRoot::Held { .. }) => {}
            Event::RootEnded(node) => {
                if let Some(rank) = self.living_rank_of(node).filter(|_| self.awaited.contains(&node)) {
                    self.connection.report_killed(node, rank)?;
                    self.fail(Fault::JobRoot { host: self.host(node), reason: "its step root has died".into() });
                    self.awaited.remove(&node);
                }
            }
            Event::JobEnded => bail!("the job has ended under its step"),
            Event::Stdin(bytes) => {
                self.unacknowledged_stdin += bytes.len() as u64;
                let reader = self.world.stdin_rank.map_or(0, |rank| self.world.node_of_each_rank()[rank as usize]);
                self.send(reader, if bytes.is_empty() { Down::StdinEnd } else { Down::Stdin(bytes.into()) })?;
            }
            Event::Signal(signal @ (Signal::SIGUSR1 | Signal::SIGUSR2)) => self.signal_ranks(signal)?,
            Event::Signal(signal) => {
                let is_repeated = std::mem::replace(&mut self.was_interrupted, true) && signal == Signal::SIGINT;
                self.signal_ranks(if is_repeated { Signal::SIGKILL } else { signal })?;
            }
            Event::Written(node, bytes) => self.send(node, Down::OutputAck(bytes))?,
            Event::WriteFailed(error) => match write_failure_status(&error) {
                Some(status) => self.begin_to_end(status),
                None => self.fail_saying(format!("{error:#}"), EXIT_FAILED),
            },
            Event::FromParent(message) => {
                if let Some((node, ticket, value)) = self.parent.as_mut().and_then(|parent| parent.answer(message)) {
                    self.send(node, Down::Hub(HubReply::Answer { ticket, value }))?;
                }
            }
        }
        Ok(())
    }

    fn handle_message(&mut self, node: NodeId, message: Up) -> Result<()> {
        match message {
            Up::Output { rank, stream, bytes } => {
                self.output.write(Text::Rank(RankOutput { rank, node, stream, bytes: bytes.into_vec() }));
            }
            Up::StdinAck(bytes) => {
                self.unacknowledged_stdin = self.unacknowledged_stdin.saturating_sub(bytes);
                if self.unacknowledged_stdin == 0 {
                    let _ = self.stdin_wanted.send(());
                }
            }
            Up::Exited { rank, exit, mpi } => self.on_rank_exit(node, rank, exit, mpi)?,
            Up::Abort { rank, code } => self.fail(Fault::Aborted { host: self.host(node), rank, code }),
            Up::SpawnFailed { rank, status } => self.fail(Fault::SpawnFailed { host: self.host(node), rank, status }),
            Up::Notice(text) => self.say(wording::causes([(Some(self.host(node).as_str()), text.as_str())])),
            Up::Fatal(reason) => {
                self.fail(Fault::JobRoot { host: self.host(node), reason });
                // Some of its ranks may never have started.
                self.awaited.remove(&node);
            }
            Up::Hub(request) => {
                self.has_used_mpi = true;
                let own_request = match &mut self.parent {
                    Some(parent) => parent.take_name_request(node, request)?,
                    None => Some(request),
                };
                if let Some(request) = own_request {
                    let replies = self.hub.handle(node, request);
                    self.send_hub_replies(replies)?;
                }
            }
            // These go to the node's own job root.
            Up::CheckpointWanted | Up::Relay { .. } | Up::StepRankKilled { .. } => {}
        }
        Ok(())
    }

    fn on_rank_exit(&mut self, node: NodeId, rank: Rank, exit: Exit, mpi: MpiStage) -> Result<()> {
        self.exits.record(rank, exit, mpi);
        if self.living_rank_of(node).is_none() {
            self.awaited.remove(&node);
        }
        let is_our_doing = self.was_interrupted || matches!(self.phase, Phase::Killed(_));
        if exit == KILLED && !is_our_doing && !self.world.survive_deaths {
            self.connection.report_killed(node, rank)?;
        }
        if self.phase != Phase::Running {
            return Ok(());
        }
        if matches!(exit, Exit::Signal(_)) || mpi == MpiStage::Initialized {
            let fault = Fault::RankDied { host: self.host(node), rank, exit };
            if !self.world.survive_deaths {
                self.fail(fault);
                return Ok(());
            }
            self.say(format!("{}; the other ranks go on", problems::program_fault(&fault)));
        }
        let replies = self.hub.rank_ended(rank, mpi == MpiStage::Finalized, false);
        self.send_hub_replies(replies)
    }

    fn send_hub_replies(&mut self, replies: Result<Replies, HubError>) -> Result<()> {
        match replies {
            Ok(replies) => {
                for (nodes, reply) in replies {
                    nodes.into_iter().try_for_each(|node| self.send(node, Down::Hub(reply.clone())))?;
                }
            }
            Err(error) => self.fail(Fault::Deadlock { error, status: self.exits.status }),
        }
        Ok(())
    }

    fn fail(&mut self, fault: Fault) {
        // After an interrupt, a fault is only the way in which the step ends.
        if self.was_interrupted {
            return self.begin_to_end(fault.exit_status());
        }
        self.fail_saying(problems::program_fault(&fault), fault.exit_status());
    }

    fn fail_saying(&mut self, cause: String, status: u8) {
        if self.phase == Phase::Running {
            self.say(if self.parent.is_some() { format!("in a spawned world: {cause}") } else { cause });
        }
        self.begin_to_end(status);
    }

    fn begin_to_end(&mut self, status: u8) {
        if self.phase == Phase::Running {
            self.phase = Phase::Failed(status);
            if let Some(parent) = self.parent.as_mut().filter(|_| self.starting.is_empty()) {
                // If this fails, the parent's job root has gone, and there is nobody to tell.
                let _ = parent.note_failed(status);
            }
            // Ranks that were sent the user's signal may be busy saving something.
            self.deadline = Some(Instant::now() + if self.was_interrupted { LAST_OUTPUT } else { KILL_DELAY });
        }
    }

    fn signal_ranks(&mut self, signal: Signal) -> io::Result<()> {
        self.awaited.clone().into_iter().try_for_each(|node| self.send(node, Down::Signal(signal as i32)))
    }

    fn send(&mut self, node: NodeId, message: Down) -> io::Result<()> {
        self.connection.send(node, &ToRoot::Job(message))
    }

    fn say(&self, text: String) {
        self.output.write(Text::Message(text));
    }

    fn host(&self, node: NodeId) -> String {
        self.world.nodes[node as usize].host.clone()
    }

    fn living_rank_of(&self, node: NodeId) -> Option<Rank> {
        self.world.nodes[node as usize].ranks.iter().copied().find(|rank| !self.exits.ended.contains_key(rank))
    }
}

/// A step whose reader has gone ends in silence, as any program in a pipeline does.
fn write_failure_status(error: &anyhow::Error) -> Option<u8> {
    let is_broken_pipe = error.downcast_ref::<io::Error>()?.kind() == io::ErrorKind::BrokenPipe;
    is_broken_pipe.then_some(128 + libc::SIGPIPE as u8)
}
