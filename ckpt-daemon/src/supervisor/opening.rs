//! Decides what the next session starts from: a new job, a checkpoint, or nothing.

use super::{
    action::{Action, OpenAction, OutputAction, OutputRestore, PrefixAccess, RestoreOccasion, Selection, SessionId},
    context::{Context, Interrupts},
    ending::Conclusion,
    event::{IoResult, Opened, PrefixContents},
    history::SavedImages,
    input_digest::InputMatch,
    job_state::{Checkpoint, JobState},
    notice::{Notice, Refusal, StopReason, Termination},
    same_job::{self, JobDifference},
    stdin::Comparison,
};
use crate::{
    folders::{FolderDoubt, Relocation},
    job::{FinishedJob, Host, InputDigest, Job, SavedOutput, Start, flow_tags},
};
use ckpt_abi::message::{NodeId, NodeLayout};
use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

/// The prefix gets at least this long to answer, which is longer than a dead launcher's lease takes to run out.
const LEASE_WAIT: Duration = Duration::from_secs(60);

/// For a job that had no input, an open pipe that is silent for this long counts as none either.
const EMPTY_INPUT_WAIT: Duration = Duration::from_secs(1);

/// What a session starts from.
#[derive(Debug)]
pub struct SessionStart {
    pub state: JobState,
    /// The checkpoint's images, or `None` for a launch.
    pub images: Option<SavedImages>,
    /// The present length of the file that was the job's stdin, if that still exists.
    pub stdin_file_length: Option<u64>,
}

#[derive(Debug)]
pub enum OpeningResult {
    Start(Box<SessionStart>),
    End(Conclusion),
}

/// The prefix's job, which `--resume` goes on with if this launcher has the same input.
#[derive(Debug)]
enum Resumed {
    Finished { job: Box<FinishedJob>, has_checkpoints: bool, doubt: Option<FolderDoubt> },
    Checkpoint(Box<SessionStart>),
}

impl Resumed {
    fn input(&self) -> Option<InputDigest> {
        match self {
            Self::Finished { job, .. } => job.input,
            Self::Checkpoint(start) => start.state.job.world.stdin_rank.and(start.state.stdin.digest),
        }
    }
}

#[derive(Debug)]
pub struct Opening {
    /// When the prefix or stdin was last asked for something.
    asked_at: Instant,
    /// The checkpoint that is read must be of the job that the command line names.
    checks_command_line: bool,
    /// The status with which the prefix's job has finished.
    finished_status: Option<u8>,
    /// What SIGTERM means may be among the settings in a checkpoint that has not been read yet.
    has_sigterm: bool,
    /// This waits for the comparison of stdin.
    resumed: Option<Resumed>,
    result: Option<OpeningResult>,
}

impl Opening {
    fn new(context: &Context) -> Self {
        Self {
            asked_at: context.now(),
            checks_command_line: false,
            finished_status: None,
            has_sigterm: false,
            resumed: None,
            result: None,
        }
    }

    /// Begins with what the command line asks for.
    pub fn first(context: &mut Context) -> Self {
        if matches!(context.request.start, Start::Run { resume: true, .. }) {
            context.request.settings.on_term.get_or_insert(true);
        }
        let request = &context.request;
        let action = match &request.start {
            Start::Run { job, .. } if !job.checkpoints => new_job_action(job, context),
            &Start::Run { resume, .. } => {
                OpenAction::Prefix(PrefixAccess::Create { trust_owner: resume && request.trust_owner })
            }
            Start::Restart { dry_run: true, .. } => OpenAction::Prefix(PrefixAccess::ReadOnly),
            &Start::Restart { num, .. } => OpenAction::Prefix(PrefixAccess::Existing(num)),
        };
        context.act(Action::Open(action));
        Self { checks_command_line: true, ..Self::new(context) }
    }

    /// Goes back to one of the job's checkpoints.
    pub fn checkpoint(selection: Selection, context: &mut Context) -> Self {
        context.act(Action::Open(OpenAction::Checkpoint(selection)));
        Self::new(context)
    }

    /// Goes back to the start of a job that has no checkpoint.
    pub fn relaunch(state: Box<JobState>, context: &Context) -> Self {
        Self { result: Some(launch(*state)), ..Self::new(context) }
    }

    pub fn defer_sigterm(&mut self) {
        self.has_sigterm = true;
    }

    pub fn on_opened(&mut self, opened: IoResult<Opened>, context: &mut Context) {
        self.asked_at = context.now();
        let result = match opened {
            Ok(Opened::InUse { pid, host, shares_folder }) => Err(Refusal::PrefixInUse { pid, host, shares_folder }),
            Ok(Opened::Prefix(contents)) => self.on_prefix(contents, context),
            Ok(Opened::NewJob(job, relocation)) => {
                context.folders = relocation.map.clone();
                context.request.settings = context.settings().clone().with_job_paths(&context.folders);
                accept_relocation(relocation, context).map(|()| Some(launch(new_job_state(*job, context))))
            }
            Ok(Opened::Checkpoint { checkpoint, stdin_file_length, relocation }) => {
                self.on_checkpoint(*checkpoint, stdin_file_length, relocation, context)
            }
            Err(cause) => Err(Refusal::Io(cause)),
        };
        self.set_result(result);
    }

    fn set_result(&mut self, result: Result<Option<OpeningResult>, Refusal>) {
        self.result = result.unwrap_or_else(|refusal| Some(OpeningResult::End(Conclusion::refused(refusal))));
    }

    /// Returns `None` if there is more to read.
    fn on_prefix(&mut self, contents: PrefixContents, context: &mut Context) -> Result<Option<OpeningResult>, Refusal> {
        context.lease_generation = contents.lease_generation;
        let finished = contents.finished.as_ref().ok().and_then(Option::as_ref);
        self.finished_status = finished.map(|finished| finished.status);
        let action = match (&context.request.start, contents.newest_checkpoint) {
            (&Start::Restart { num, .. }, _) => OpenAction::Checkpoint(Selection::Requested(num)),
            (Start::Run { job, resume: false }, None) => new_job_action(job, context),
            (Start::Run { resume: false, .. }, Some(_)) if finished.is_some() => {
                return Err(Refusal::PrefixHoldsFinishedJob);
            }
            (Start::Run { resume: false, .. }, Some(newest)) => return Err(Refusal::PrefixHoldsCheckpoints { newest }),
            (Start::Run { job, resume: true }, newest) => match contents.finished.map_err(Refusal::Io)? {
                Some(finished) => {
                    let Relocation { map, doubt, .. } = contents.relocation;
                    same_job::check_command(finished.command.clone(), job, &map)?;
                    context.folders = map;
                    self.resumed = Some(Resumed::Finished { job: finished, has_checkpoints: newest.is_some(), doubt });
                    return Ok(None);
                }
                None if newest.is_some() => OpenAction::Checkpoint(Selection::Requested(None)),
                None => new_job_action(job, context),
            },
        };
        context.act(Action::Open(action));
        Ok(None)
    }

    /// Returns `None` if stdin has yet to be compared.
    fn on_checkpoint(
        &mut self,
        checkpoint: Checkpoint,
        stdin_file_length: Option<u64>,
        relocation: Relocation,
        context: &mut Context,
    ) -> Result<Option<OpeningResult>, Refusal> {
        let Checkpoint { manifest, mut state } = checkpoint;
        context.folders = relocation.map.clone();
        let mut settings = context.settings().clone();
        if self.checks_command_line {
            settings = settings.with_job_paths(&context.folders);
        }
        state.settings = settings.or(state.settings);
        context.request.settings = state.settings.clone();
        context.history.cost = context.history.cost.or(state.cost);
        let images = SavedImages { manifest, nodes: state.living_nodes() };
        let start = Box::new(SessionStart { state, images: Some(images), stdin_file_length });
        if !self.checks_command_line {
            return Ok(Some(OpeningResult::Start(start)));
        }

        let state = &start.state;
        let has_flow_tags = flow_tags::are_on(&state.job.world);
        if context.request.expected.flow_tags.is_some_and(|asked| asked != has_flow_tags) {
            context.notify(Notice::FlowTagsKept(has_flow_tags));
        }
        if let Start::Run { job, .. } = &context.request.start {
            same_job::check_command(state.job.command_line(), job, &context.folders)?;
            accept_relocation(relocation, context)?;
            self.resumed = Some(Resumed::Checkpoint(start));
            return Ok(None);
        }
        context.request.expected.check(&state.job).map_err(Refusal::OtherJob)?;
        if state.job.world.stdin_rank.is_some() {
            same_job::check_restarted_input(&state.stdin, context)?;
        }
        accept_relocation(relocation, context)?;
        if let Some(status) = self.finished_status {
            context.notify(Notice::RestartingFinishedJob(status));
        }
        Ok(Some(OpeningResult::Start(start)))
    }

    /// Reads stdin until it is known to be the resumed job's input or not, and then decides.
    fn compare_input(&mut self, context: &mut Context) {
        let Some(resumed) = self.resumed.take() else { return };
        let now = context.now();
        let silent_for = now - self.asked_at;
        let timeout = context.settings().stall_timeout();
        let expected = resumed.input();
        let input = match expected.map(|expected| (expected.length, context.stdin.compare(&expected, now))) {
            None => None,
            Some((_, Comparison::Done(input))) => Some(input),
            Some((0, Comparison::Waiting)) if silent_for >= EMPTY_INPUT_WAIT => Some(InputMatch::Same),
            Some((_, Comparison::Waiting)) if silent_for >= timeout => {
                return self.set_result(Err(Refusal::StdinSilent(timeout)));
            }
            Some((_, step)) => {
                if let Comparison::Read { offset } = step {
                    self.asked_at = now;
                    context.act(Action::ReadStdin { offset });
                }
                self.resumed = Some(resumed);
                return;
            }
        };
        self.asked_at = now;
        let Start::Run { job: asked, .. } = context.request.start.clone() else { return };
        self.set_result(match resumed {
            Resumed::Finished { job, has_checkpoints, doubt } => {
                let mut differences = same_job::differences_from_finished(&job, &asked, input, context);
                differences.extend(doubt.map(JobDifference::Folder));
                resume_finished(*job, &asked, differences, has_checkpoints, context)
            }
            Resumed::Checkpoint(start) => resume_checkpoint(start, &asked, input, context).map(Some),
        });
    }

    /// Returns the result once there is one.
    pub fn advance(&mut self, context: &mut Context) -> Option<OpeningResult> {
        self.compare_input(context);
        let conclusion = match self.result.take() {
            Some(OpeningResult::End(conclusion)) => conclusion,
            Some(start) => match self.reason_not_to_start(context) {
                Some(conclusion) => conclusion,
                None => return Some(start),
            },
            None => self.reason_not_to_wait(context)?,
        };
        Some(OpeningResult::End(conclusion))
    }

    fn reason_not_to_wait(&self, context: &mut Context) -> Option<Conclusion> {
        if let Some(termination) = context.termination {
            return Some(Conclusion::terminated(termination, context).with_busy_prefix());
        }
        let timeout = context.settings().stall_timeout().max(LEASE_WAIT);
        (context.now() - self.asked_at >= timeout).then(|| Conclusion::refused(Refusal::PrefixSilent(timeout)))
    }

    fn reason_not_to_start(&self, context: &mut Context) -> Option<Conclusion> {
        if self.has_sigterm && context.takes_checkpoints() && context.settings().stops_on_sigterm() {
            context.requests.force_stop(StopReason::Sigterm, context.now());
        } else if self.has_sigterm {
            context.interrupts = context.interrupts.max(Interrupts::Once);
            context.terminate(Termination::Signal(libc::SIGTERM));
        }
        if let Some(termination) = context.termination {
            return Some(Conclusion::terminated(termination, context));
        }
        let reason = context.requests.stop_reason()?;
        context.notify(Notice::StoppingBeforeStart(reason));
        Some(Conclusion::forced_stop())
    }
}

fn new_job_action(job: &Job, context: &Context) -> OpenAction {
    let mut job = job.clone();
    job.world.shield_sigterm = job.checkpoints && context.settings().stops_on_sigterm();
    OpenAction::NewJob(Box::new(job))
}

/// Puts each node of a new job on the host that its layout names.
fn new_job_state(job: Job, context: &Context) -> JobState {
    let listed: HashMap<&str, &Host> = context.request.hosts.iter().map(|host| (host.name.as_str(), host)).collect();
    let host_of = |layout: &NodeLayout| match listed.get(layout.host.as_str()) {
        Some(&host) => host.clone(),
        None => Host { name: layout.host.clone(), slots: layout.ranks.len() as u32, user: None },
    };
    let hosts = (0 as NodeId..).zip(job.world.nodes.iter().map(host_of)).collect();
    JobState::new(job, context.settings().clone(), hosts)
}

fn launch(state: JobState) -> OpeningResult {
    OpeningResult::Start(Box::new(SessionStart { state, images: None, stdin_file_length: None }))
}

/// Another job is started as by `ckpt run`, which never mixes its checkpoints with others. Returns `None` for that.
fn resume_finished(
    finished: FinishedJob,
    asked: &Job,
    differences: Vec<JobDifference>,
    has_checkpoints: bool,
    context: &mut Context,
) -> Result<Option<OpeningResult>, Refusal> {
    if differences.is_empty() {
        context.act(Action::Output(OutputAction::Restore(Box::new(OutputRestore {
            saved: SavedOutput { redirected: finished.redirected, ..SavedOutput::default() },
            folders: context.folders.clone(),
            label: context.label(SessionId::default()),
            occasion: RestoreOccasion::Finished,
        }))));
        context.notify(Notice::AlreadyFinished(finished.status));
        return Ok(Some(OpeningResult::End(Conclusion::exit(finished.status))));
    }
    if has_checkpoints {
        return Err(Refusal::PrefixOfAnotherJob { differences, has_finished: true });
    }
    context.notify(Notice::StartingAnotherJob(differences));
    context.act(Action::Open(new_job_action(asked, context)));
    Ok(None)
}

/// A script may pass its own job id in a variable, and may get another number of slots, so those only give a warning.
fn resume_checkpoint(
    start: Box<SessionStart>,
    asked: &Job,
    input: Option<InputMatch>,
    context: &mut Context,
) -> Result<OpeningResult, Refusal> {
    let saved = &start.state.job;
    let variables = same_job::changed_variables(saved.variables.as_ref(), asked, &context.folders);
    if let Some(stdin) = same_job::stdin_difference(&start.state, input, context) {
        let variables = (!variables.is_empty()).then_some(JobDifference::Variables(variables));
        let differences = [stdin].into_iter().chain(variables).collect();
        return Err(Refusal::PrefixOfAnotherJob { differences, has_finished: false });
    }
    if !variables.is_empty() {
        context.notify(Notice::VariablesKept(variables));
    }
    if saved.world.size() != asked.world.size() {
        context.notify(Notice::RankCountKept { saved: saved.world.size(), asked: asked.world.size() });
    }
    Ok(OpeningResult::Start(start))
}

fn accept_relocation(relocation: Relocation, context: &mut Context) -> Result<(), Refusal> {
    if let Some(doubt) = relocation.doubt {
        return Err(Refusal::FolderInDoubt(doubt));
    }
    for old in relocation.unrelated {
        context.notify(Notice::UnrelatedFolderMapped(old));
    }
    for (old, new) in relocation.map.pairs().filter(|(old, new)| old != new) {
        context.notify(Notice::FolderMoved { old: old.into(), new: new.into() });
    }
    Ok(())
}
