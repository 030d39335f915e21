//! The launcher's I/O: carries out the supervisor's actions, and turns what happens into its events.
//!
//! Nothing here decides anything about the job. One tokio thread runs the loop, the sockets, the signals
//! and the child processes. Calls on the prefix, the output and stdin may hang, and go to a `BlockingQueue`.
//! The loop itself waits only while it starts a session's proxies.

mod broadcasts;
mod commands;
mod connection;
mod inbox;
mod job_record;
mod notes;
mod port;
mod prefix;
mod proxies;
mod route;
mod side_prefix;
mod starter;
mod witness;

pub use notes::read_finished;
pub use side_prefix::launch_beside_others;

use crate::{
    job::{Request, Start},
    protocol::message::Callback,
    report::{event_log, notices, status},
    slurm::{self, allocation::AllocationWatch, scontrol, sigterm_guard},
    stdio::{
        console::{Console, Progress},
        input::{self, StdinReader},
        output::Output,
        output_files,
        redirects::{CopyLimit, ReportProgress},
    },
    supervisor::{
        Environment, Supervisor,
        action::{Action, EndStep, OutputAction, ProgressAction, ProxyAction, RestoreOccasion, SessionId},
        event::{Event, ProxyEvent, SessionEvent, Time},
        notice::{Notice, Refusal},
    },
};
use anyhow::{Result, anyhow};
use ckpt_storage::Location;
use commands::Commands;
use inbox::{Inbox, Input, io_result};
use nix::sys::signal::Signal;
use prefix::Prefix;
use proxies::ProxyIo;
use starter::LauncherProcess;
use std::{
    sync::{Arc, OnceLock},
    time::{Instant, SystemTime},
};
use tokio::{sync::mpsc::UnboundedReceiver, task::JoinHandle};

/// Runs the job to its end and returns the exit status. The caller prints an error and exits with 125.
/// Call it on the main thread, since the starters die with the thread that spawns them.
pub fn launch(request: Request) -> Result<u8> {
    let prefix = request.prefix.clone();
    try_launch(request)?.map_err(|refusal| anyhow!(notices::refusal(&refusal, &prefix)))
}

fn try_launch(request: Request) -> Result<Result<u8, Refusal>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(supervise(request));
    // Every wait that is worth making has been made, and a blocked call must not keep the process alive.
    runtime.shutdown_background();
    result
}

async fn supervise(request: Request) -> Result<Result<u8, Refusal>> {
    let compares_stdin = match &request.start {
        Start::Run { job, .. } => job.checkpoints && job.world.stdin_rank.is_some(),
        Start::Restart { .. } => true,
    };
    // A large file takes a while, during which a signal ends the launcher as it would any program.
    let stdin = input::source(compares_stdin)?;
    let (inbox, mut inputs) = Inbox::new();
    catch_signals(&inbox)?;
    let environment = Environment {
        stdin,
        redirected_files: crate::stdio::redirects::paths().into_iter().map(Into::into).collect(),
        in_slurm_job: slurm::job_id().is_some(),
        nonce: u16::from_ne_bytes(ckpt_lib::secret::random()?),
    };
    let mut driver = Driver::new(&request, &environment, inbox)?;
    let mut supervisor = Supervisor::new(request, environment, now());
    loop {
        while let Some(action) = supervisor.poll_action() {
            if let Some(result) = driver.carry_out(action).await {
                return Ok(result);
            }
        }
        if let Some(event) = driver.next_event(&mut inputs, supervisor.poll_timeout()).await {
            supervisor.handle(event, now());
        }
    }
}

fn now() -> Time {
    Time { monotonic: Instant::now(), wall: SystemTime::now() }
}

fn catch_signals(inbox: &Inbox) -> Result<()> {
    for signal in starter::LAUNCHER_SIGNALS {
        let mut arrivals = tokio::signal::unix::signal((signal as i32).into())?;
        let inbox = inbox.clone();
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() {
                inbox.send(Event::Signal(signal));
            }
        });
    }
    Ok(())
}

struct Driver {
    inbox: Inbox,
    /// This event goes before all that wait in the inbox.
    urgent_event: Option<Event>,
    location: Location,
    process: LauncherProcess,
    console: Console,
    progress: Option<Progress>,
    output: Output,
    /// How much redirected output is copied to the prefix if the job finishes.
    final_copy: CopyLimit,
    /// The latest restore of the output. It ends once a failure has been reported.
    output_restore: Option<JoinHandle<()>>,
    stdin: StdinReader,
    prefix: Prefix,
    commands: Commands,
    command_port: Option<Callback>,
    /// A random number that makes this launcher's proxies differ from those of any other.
    token: u64,
    /// The latest session, whose proxies these are.
    session: SessionId,
    proxies: Option<ProxyIo>,
    allocation: Option<AllocationWatch>,
}

impl Driver {
    fn new(request: &Request, environment: &Environment, inbox: Inbox) -> Result<Self> {
        let console = Console::new(request.quiet);
        let store = Arc::new(OnceLock::new());
        let is_plain_run = matches!(request.start, Start::Run { resume: false, .. });
        Ok(Self {
            location: request.prefix.clone(),
            process: LauncherProcess::prepare(request.verbosity)?,
            urgent_event: None,
            output_restore: None,
            progress: None,
            output: Output::new(&console, store.clone()),
            final_copy: if is_plain_run { CopyLimit::IfShort } else { CopyLimit::All },
            stdin: StdinReader::new(&environment.stdin),
            prefix: Prefix::new(request, &environment.stdin, store, console.clone(), inbox.clone()),
            commands: Commands::default(),
            command_port: None,
            token: u64::from_ne_bytes(ckpt_lib::secret::random()?),
            session: SessionId::default(),
            proxies: None,
            allocation: None,
            console,
            inbox,
        })
    }

    /// Waits for one input. Returns `None` if it was nothing that the supervisor needs to know.
    async fn next_event(&mut self, inputs: &mut UnboundedReceiver<Input>, timeout: Instant) -> Option<Event> {
        if self.urgent_event.is_some() {
            return self.urgent_event.take();
        }
        let Ok(input) = tokio::time::timeout_at(timeout.into(), inputs.recv()).await else { return Some(Event::Timer) };
        match input? {
            Input::Event(event) => match &mut self.proxies {
                Some(proxies) => proxies.serve_broadcasts(event),
                None => Some(event),
            },
            Input::Command(question, caller) => Some(Event::Command(self.commands.add(caller), question)),
            Input::ProxyCall(call) => self.proxies.as_mut()?.admit(call),
            Input::CommandPortOpen(callback) => {
                self.command_port = Some(callback);
                None
            }
        }
    }

    /// Returns the launcher's result if the action is to exit.
    async fn carry_out(&mut self, action: Action) -> Option<Result<u8, Refusal>> {
        let inbox = self.inbox.clone();
        match action {
            Action::Open(action) => self.prefix.open(action),
            Action::Store(action) => self.prefix.carry_out(action, self.session),
            Action::Proxy(action) => {
                let event = match action {
                    ProxyAction::StartMore(_) => SessionEvent::NewHostFailed,
                    _ => SessionEvent::Failed,
                };
                if let Err(error) = self.act_on_proxies(action).await {
                    inbox.send_for(self.session, event(format!("{error:#}")));
                }
            }
            Action::Output(action) => self.act_on_output(action),
            Action::ReadStdin { offset } => {
                self.stdin.read(offset, move |read| {
                    inbox.send(Event::Stdin { offset, bytes: read.map_err(|error| error.to_string()) });
                });
            }
            Action::WatchAllocation => {
                let report = move |end| inbox.send(Event::AllocationEnd(io_result(end)));
                self.allocation = slurm::job_id().map(|job| AllocationWatch::start(job, report));
            }
            Action::RefreshAllocation => self.allocation.as_ref()?.refresh(),
            Action::GuardBatchShell => {
                let guarded =
                    sigterm_guard::guard_batch_shell(move || inbox.send(Event::Signal(Signal::SIGTERM))).await;
                self.console.warn(notices::batch_shell_not_guarded(&guarded.err()?));
            }
            Action::Notify(notice) => self.notify(&notice),
            Action::Progress(action) => self.show_progress(action),
            Action::PrintDryRun(dry_run) => {
                self.console.print(move || {
                    status::dry_run(&dry_run, output_files::changes(&dry_run.output_lengths, &dry_run.folders))
                });
            }
            Action::Reply(command, reply) => self.commands.reply(command, status::answer(reply, &self.location)),
            Action::Finish(step) => self.finish(step),
            Action::Exit(result) => return Some(result),
        }
        None
    }

    async fn act_on_proxies(&mut self, action: ProxyAction) -> Result<()> {
        if let ProxyAction::Start(launch) = &action {
            self.session = launch.session;
            let token = self.token.wrapping_add(launch.session.0.into());
            self.proxies = Some(ProxyIo::new(launch, token, self.command_port.clone(), self.inbox.clone()));
        }
        let Some(proxies) = &mut self.proxies else { return Ok(()) };
        match action {
            ProxyAction::Start(launch) | ProxyAction::StartMore(launch) => {
                let mut starters = Vec::new();
                let result = proxies.start(&launch, &self.process, &mut starters).await;
                let spawned = SessionEvent::Proxy(ProxyEvent::StartersSpawned(starters));
                self.urgent_event = Some(Event::Session(self.session, spawned));
                result?;
            }
            ProxyAction::Send(nodes, message) => proxies.send(&nodes, &message)?,
            ProxyAction::Dismiss(node) => proxies.dismiss(node),
            ProxyAction::Disconnect(nodes) => {
                self.prefix.note_given_up(nodes.into_iter().map(|node| proxies.disconnect(node)).collect());
            }
            ProxyAction::CallWitnesses(hosts) => proxies.call_witnesses(hosts),
            ProxyAction::DismissAll => proxies.dismiss_all(),
            ProxyAction::GuardSrun => {
                if let Err(error) = proxies.guard_srun().await {
                    self.console.warn(notices::srun_not_guarded(&error));
                }
            }
            ProxyAction::ReleaseSrun => proxies.release_srun(),
            ProxyAction::KillStarter(index) => proxies.kill_starter(index),
        }
        Ok(())
    }

    fn act_on_output(&mut self, action: OutputAction) {
        let inbox = self.inbox.clone();
        let session = self.session;
        match action {
            OutputAction::Write(output) => {
                let written = SessionEvent::OutputWritten { node: output.node, bytes: output.bytes.len() as u64 };
                self.output.write(output, move |result| {
                    inbox.report_output(result);
                    inbox.send_for(session, written);
                });
            }
            OutputAction::Flush(round) => {
                self.final_copy = CopyLimit::All;
                let flushed = self.output.flush(self.output_progress());
                tokio::spawn(async move {
                    inbox.send_for(session, SessionEvent::OutputFlushed(round, io_result(flushed.await)));
                });
            }
            OutputAction::Restore(restore) => {
                let is_awaited = restore.occasion == RestoreOccasion::Rollback;
                let restored = self.output.restore(*restore, self.output_progress());
                self.output_restore = Some(tokio::spawn(async move {
                    let result = restored.await;
                    if is_awaited {
                        inbox.send_for(session, SessionEvent::OutputRolledBack(io_result(result)));
                    } else {
                        inbox.report_output(result);
                    }
                }));
            }
        }
    }

    fn output_progress(&self) -> ReportProgress {
        let inbox = self.inbox.clone();
        let session = self.session;
        Arc::new(move || inbox.send_for(session, SessionEvent::OutputProgress))
    }

    fn notify(&self, notice: &Notice) {
        match notices::message(notice, &self.location) {
            Some(notices::Message::Info(text)) => self.console.say(text),
            Some(notices::Message::Warning(text)) => self.console.warn(text),
            None => {}
        }
        if let Some(entry) = event_log::entry(notice, &self.location, slurm::job_id()) {
            self.prefix.log(entry);
        }
    }

    fn show_progress(&mut self, action: ProgressAction) {
        match action {
            ProgressAction::BeginRestart(num) => {
                self.progress = Some(self.console.progress(format!("restart from {num}")))
            }
            ProgressAction::BeginCheckpoint(num) => {
                self.progress = Some(self.console.progress(format!("checkpoint {num}")))
            }
            ProgressAction::BeginMove => self.progress = Some(self.console.progress("move".into())),
            ProgressAction::Update { activity, bytes, expected_bytes } => {
                if let Some(progress) = &mut self.progress {
                    progress.show(status::activity(activity), bytes, expected_bytes, Instant::now());
                }
            }
            ProgressAction::End => self.progress = None,
        }
    }

    fn finish(&mut self, step: EndStep) {
        let inbox = self.inbox.clone();
        let finished = move || inbox.send(Event::Finished(step));
        match step {
            EndStep::StoreQueue => self.prefix.when_idle(finished),
            EndStep::Retention => self.prefix.when_retention_is_idle(finished),
            EndStep::ReleaseLease => self.prefix.release(finished),
            EndStep::Replies => self.commands.when_replied(finished),
            EndStep::Output(sink) => {
                let inbox = self.inbox.clone();
                let flushed = self.output.flush_sink(sink);
                let restore = self.output_restore.take();
                tokio::spawn(async move {
                    if let Some(restore) = restore {
                        let _ = restore.await;
                    }
                    inbox.report_output(flushed.await);
                    finished();
                });
            }
            EndStep::CopyOutput => {
                let copied = self.output.copy_final(self.final_copy);
                let prefix = self.prefix.clone();
                tokio::spawn(async move {
                    prefix.set_final_output(copied.await);
                    finished();
                });
            }
            EndStep::Requeue => {
                let console = self.console.clone();
                tokio::spawn(async move {
                    requeue(&console).await;
                    finished();
                });
            }
        }
    }
}

async fn requeue(console: &Console) {
    let Some(job) = slurm::job_id() else { return };
    match scontrol::requeue(&job).await {
        Ok(scontrol::Requeue::Cancelled) => console.say(format!("Slurm job {job} was cancelled, and is not requeued")),
        Ok(scontrol::Requeue::DoneBySlurm) => console.say(format!("Slurm job {job} has been requeued by Slurm")),
        Ok(scontrol::Requeue::DoneByUs) => console.say(format!("Slurm job {job} is requeued")),
        Err(error) => console.warn(format!("cannot requeue Slurm job {job}: {error:#}; submit it again")),
    }
}
