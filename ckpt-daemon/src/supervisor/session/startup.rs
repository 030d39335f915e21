//! The steps of a launch and of a restart.

use super::{Session, SessionEnd, SessionPhase};
use crate::{
    folders::FolderMap,
    job::Start,
    protocol::{
        message::ToProxy,
        step::{self, FailureKind, SetUp, Step, StepAnswer},
    },
    supervisor::{
        action::{
            Action, OutputAction, OutputRestore, ProgressAction, ProxyAction, RestoreOccasion, SessionId, StoreAction,
        },
        barrier::StepBarrier,
        context::Context,
        event::IoResult,
        job_state::JobState,
        notice::{DryRun, Notice, Refusal},
        problem::{Fault, NodeProblem, Problem, StartupStep},
        round::Input,
    },
};
use ckpt_abi::{
    message::{NodeId, Rank},
    step::is_script,
};
use ckpt_lib::doubt::Doubt;
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{Duration, Instant},
};

/// After a step's first failure, the other nodes get this long to add theirs.
const OTHER_FAILURES: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Startup {
    began: Instant,
    /// The checkpoint's number, or `None` for a launch.
    from: Option<u64>,
    /// Names what this start-up displaces.
    label: String,
    step: StartupStep,
    /// The step is one in which the proxies have no part, and it is not done yet.
    awaits_launcher: bool,
    barrier: StepBarrier,
    answers: BTreeMap<NodeId, StepAnswer>,
    problems: Vec<NodeProblem>,
    found_damage: bool,
    /// After a failure, the other nodes' answers are not waited for beyond this.
    give_up_at: Option<Instant>,
}

impl Startup {
    pub fn new(id: SessionId, state: &JobState, context: &mut Context) -> Self {
        let from = context.history.latest_num();
        if let Some(num) = from {
            context.act(Action::Progress(ProgressAction::BeginRestart(num)));
        }
        Self {
            began: context.now(),
            from,
            label: context.label(id),
            step: StartupStep::SetUp,
            awaits_launcher: false,
            barrier: StepBarrier::new(state.living_nodes(), state.settings.stall_timeout(), context.now()),
            answers: BTreeMap::new(),
            problems: Vec::new(),
            found_damage: false,
            give_up_at: None,
        }
    }

    pub fn step(&self) -> StartupStep {
        self.step
    }

    /// Whether new ranks have been told to start. Restored ones take no messages until all have resumed.
    pub fn is_launching(&self) -> bool {
        self.step == StartupStep::Launch
    }
}

impl Session {
    pub(super) fn send_set_up(&mut self, context: &mut Context) {
        let mut ranks_on_host: HashMap<String, u32> = HashMap::new();
        for (&node, host) in &self.state.hosts {
            *ranks_on_host.entry(host.name.clone()).or_default() += self.state.weight_of(node);
        }
        self.proxies.send_to_all(ToProxy::World(Box::new(self.state.job.world.clone())), context);
        let mut ranks_so_far: HashMap<&str, u32> = HashMap::new();
        for (&node, host) in &self.state.hosts {
            let ranks_before = ranks_so_far.entry(&host.name).or_default();
            let set_up = SetUp {
                image: context.history.latest.as_ref().and_then(|latest| latest.image_of(node)).cloned(),
                ..set_up_step(&self.state, node, *ranks_before, ranks_on_host[&host.name], context)
            };
            *ranks_before += self.state.weight_of(node);
            self.proxies.send(vec![node], ToProxy::Step(Step::SetUp(Box::new(set_up))), context);
        }
    }

    pub(super) fn on_startup_input(&mut self, input: Input, context: &mut Context) {
        let SessionPhase::Starting(startup) = &mut self.phase else { return };
        let now = context.now();
        match input {
            Input::Done(node, answer) if startup.barrier.arrive(node, now) => {
                startup.answers.insert(node, answer);
            }
            Input::Failed(node, failure) if startup.barrier.arrive(node, now) => {
                startup.found_damage |= failure.kind == FailureKind::Damage;
                if failure.kind != FailureKind::CalledOff || startup.problems.is_empty() {
                    return self.fail_startup(node, Problem::Reported(failure.cause), context);
                }
            }
            Input::Share(node, bytes) => startup.barrier.add_part(node, bytes, now),
            Input::Progress => startup.barrier.note_progress(now),
            _ => {}
        }
        if let Some(parts) = startup.barrier.take_gathered().filter(|_| startup.problems.is_empty()) {
            self.proxies.send_to_all(ToProxy::Shared(parts), context);
        }
    }

    pub(super) fn on_lost_in_startup(&mut self, node: NodeId, problem: Problem, context: &mut Context) {
        let SessionPhase::Starting(startup) = &mut self.phase else { return };
        startup.barrier.arrive(node, context.now());
        // A proxy that has given its reason may then end.
        if !startup.problems.iter().any(|(failed, _)| *failed == Some(node)) {
            self.fail_startup(node, problem, context);
        }
    }

    fn fail_startup(&mut self, node: NodeId, problem: Problem, context: &mut Context) {
        let SessionPhase::Starting(startup) = &mut self.phase else { return };
        startup.problems.push((Some(node), problem));
        if startup.give_up_at.is_none() {
            startup.give_up_at = Some(context.now() + OTHER_FAILURES);
            self.proxies.send_to_all(ToProxy::CallOff, context);
        }
    }

    pub(super) fn tick_startup(&mut self, context: &Context) {
        let SessionPhase::Starting(startup) = &mut self.phase else { return };
        if !startup.barrier.is_stalled(context.now()) || !startup.problems.is_empty() {
            return;
        }
        if startup.step == StartupStep::RollBackOutput {
            self.end.get_or_insert(SessionEnd::Refused(Refusal::OutputRollbackHangs));
            return;
        }
        if matches!(startup.step, StartupStep::NoteStart | StartupStep::NoteBranch) {
            self.end.get_or_insert(SessionEnd::Refused(Refusal::PrefixSilent(self.state.settings.stall_timeout())));
            return;
        }
        let stalled = Problem::StartupStalled(startup.step, self.state.settings.stall_timeout());
        startup.problems.extend(startup.barrier.late().map(|node| (Some(node), stalled.clone())));
        startup.give_up_at = Some(context.now());
    }

    /// Goes on to the next step once every node has answered, or ends the session if one has failed.
    pub(super) fn advance_startup(&mut self, context: &mut Context) {
        let SessionPhase::Starting(startup) = &mut self.phase else { return };
        if self.end.is_some() && self.grace.is_none() {
            return;
        }
        let is_complete = startup.barrier.is_complete();
        // The next step may change files that are another launcher's by now.
        let may_go_on = is_complete && !startup.awaits_launcher && !self.proxies.outage.holds_the_job_up();
        match startup.give_up_at {
            Some(deadline) if is_complete || context.now() >= deadline => self.abandon_startup(),
            None if may_go_on => self.next_startup_step(context),
            _ => {}
        }
    }

    fn abandon_startup(&mut self) {
        let SessionPhase::Starting(startup) = &mut self.phase else { return };
        let problems = std::mem::take(&mut startup.problems);
        // In the other steps, a node's failure may be only an echo of another's.
        if matches!(startup.step, StartupStep::SetUp | StartupStep::Check) {
            self.unfit.extend(problems.iter().filter_map(|(node, _)| *node));
        }
        let problems = self.proxies.locate(problems);
        self.grace = None;
        self.end.get_or_insert(match startup.from.filter(|_| startup.found_damage) {
            Some(num) => SessionEnd::Damaged(num, problems),
            None => SessionEnd::Failed(Fault::Startup { problems, refused: true }),
        });
    }

    pub(super) fn on_start_noted(&mut self, result: IoResult<()>, context: &mut Context) {
        context.start_is_noted = result.is_ok();
        self.on_own_step_done(result.map_err(|cause| Refusal::Io(format!("{cause}; no rank was started"))));
    }

    pub(super) fn on_output_rolled_back(&mut self, result: IoResult<()>) {
        self.on_own_step_done(result.map_err(Refusal::OutputRollbackFailed));
    }

    /// Ends a step in which the proxies have no part.
    pub(super) fn on_own_step_done(&mut self, result: Result<(), Refusal>) {
        let SessionPhase::Starting(startup) = &mut self.phase else { return };
        match result {
            Ok(()) => startup.awaits_launcher = false,
            Err(refusal) => {
                self.end.get_or_insert(SessionEnd::Refused(refusal));
            }
        }
    }

    /// A launch is `SetUp`, `Meet`, `NoteStart`, `Launch`, with `RollBackOutput` before the last if the job has run
    /// before. A restart is `SetUp`, `Meet`, `Check`, `NoteStart`, `Restore`, `RollBackOutput`, `NoteBranch`, `Resume`.
    ///
    /// So the note that the job has finished is withdrawn after all that may refuse it, and before any file changes.
    /// Newer checkpoints are abandoned only once this one has been restored, and before any rank runs.
    fn next_startup_step(&mut self, context: &mut Context) {
        let SessionPhase::Starting(startup) = &mut self.phase else { return };
        let answers = std::mem::take(&mut startup.answers);
        let is_dry_run = matches!(context.request.start, Start::Restart { dry_run: true, .. });
        let label = startup.label.clone();
        let must_note_start = context.takes_checkpoints() && !context.start_is_noted;
        let restore = |occasion, context: &mut Context| {
            let restore = OutputRestore {
                saved: self.state.output.clone(),
                folders: context.folders.clone(),
                label: label.clone(),
                occasion,
            };
            context.act(Action::Output(OutputAction::Restore(Box::new(restore))));
        };
        let (next, step) = match (startup.step, startup.from) {
            (StartupStep::SetUp, _) => {
                if self.state.job.world.shield_sigterm {
                    context.proxy(ProxyAction::GuardSrun);
                }
                (StartupStep::Meet, Some(meet_step(&self.state, answers)))
            }
            (StartupStep::Meet, None) | (StartupStep::Check, _) if must_note_start => (StartupStep::NoteStart, None),
            (StartupStep::Meet | StartupStep::NoteStart, None) if self.is_recovery => {
                (StartupStep::RollBackOutput, None)
            }
            (StartupStep::NoteStart, None) => {
                restore(RestoreOccasion::Launch, context);
                (StartupStep::Launch, Some(launch_step(&self.state, self.is_recovery, &label, context)))
            }
            (StartupStep::Meet | StartupStep::RollBackOutput, None) => {
                (StartupStep::Launch, Some(launch_step(&self.state, self.is_recovery, &label, context)))
            }
            (StartupStep::Meet, Some(_)) => {
                (StartupStep::Check, Some(check_step(&self.state, self.follows_lost_host, context)))
            }
            (StartupStep::Check, Some(num)) if is_dry_run => {
                context.act(Action::PrintDryRun(dry_run(num, &self.state, context.folders.clone(), answers)));
                self.end = Some(SessionEnd::Exit(0));
                return;
            }
            (StartupStep::Check | StartupStep::NoteStart, _) => {
                (StartupStep::Restore, Some(step::Restore { label: label.clone() }.into()))
            }
            (StartupStep::Restore, _) => (StartupStep::RollBackOutput, None),
            (StartupStep::RollBackOutput, Some(num)) if !context.history.is_own(num) => (StartupStep::NoteBranch, None),
            (StartupStep::RollBackOutput, Some(_)) | (StartupStep::NoteBranch, _) => {
                (StartupStep::Resume, Some(step::Resume.into()))
            }
            (StartupStep::Launch | StartupStep::Resume, _) => return self.complete_startup(context),
        };
        tracing::debug!("start-up: {next:?}");
        startup.step = next;
        startup.awaits_launcher = step.is_none();
        let nodes = if step.is_some() { self.state.living_nodes() } else { Vec::new() };
        startup.barrier = StepBarrier::new(nodes, self.state.settings.stall_timeout(), context.now());
        match (step, next, startup.from) {
            (Some(step), ..) => self.proxies.send_to_all(ToProxy::Step(step), context),
            (None, StartupStep::NoteStart, from) => context.store(StoreAction::NoteStart(from)),
            (None, StartupStep::NoteBranch, Some(num)) => context.store(StoreAction::NoteBranch(num)),
            (None, ..) => restore(RestoreOccasion::Rollback, context),
        }
    }

    fn complete_startup(&mut self, context: &mut Context) {
        let SessionPhase::Starting(startup) = std::mem::replace(&mut self.phase, SessionPhase::Running) else { return };
        self.has_started = true;
        let hosts = self.state.hosts.values().map(|host| host.name.clone()).collect();
        let took = context.now() - startup.began;
        context.act(Action::Progress(ProgressAction::End));
        let ranks = (!is_script(&self.state.job.world)).then(|| self.state.living_rank_count());
        context.notify(match startup.from {
            Some(num) => Notice::Restarted { num, ranks, hosts, took },
            None => Notice::Launched { command: self.state.job.command_line(), hosts, took },
        });
        context.history.saved_at = context.now();
        if let Some(request) = context.requests.pending_mut() {
            request.held_since = None;
        }
        self.schedule_next_round(context.now(), Duration::ZERO, context);
    }
}

pub(super) fn set_up_step(
    state: &JobState,
    node: NodeId,
    ranks_before: u32,
    ranks_on_host: u32,
    context: &Context,
) -> SetUp {
    SetUp {
        world: Default::default(),
        node,
        is_arriving: false,
        binding: state.job.binding.clone(),
        ranks_before,
        ranks_on_host,
        settings: state.settings.clone(),
        visible_gpus: context.request.visible_gpus.clone(),
        providers: context.request.providers.clone(),
        prefix: state.job.checkpoints.then(|| (context.request.prefix.clone(), context.lease_generation)),
        image: None,
    }
}

fn launch_step(state: &JobState, is_recovery: bool, label: &str, context: &Context) -> Step {
    let resumes = matches!(context.request.start, Start::Run { resume: true, .. });
    // Nobody has had the time to edit the job's files between its failure and this launcher's next try.
    let accepted = context.request.accepted.iter().chain(is_recovery.then_some(Doubt::ForeignChanges)).collect();
    step::Launch {
        slots: state.hosts.values().map(|host| host.slots).collect(),
        reports_bindings: state.job.reports_bindings,
        job: state.job.fingerprint(),
        rolls_back: is_recovery || resumes,
        accepted,
        label: label.into(),
    }
    .into()
}

fn check_step(state: &JobState, follows_lost_host: bool, context: &Context) -> Step {
    let mut launcher_files: BTreeSet<_> = context.environment.redirected_files.iter().cloned().collect();
    launcher_files.extend(state.output.redirected.iter().map(|file| file.path.clone()));
    launcher_files.extend(state.output.file_lengths.iter().map(|(path, _)| path.clone()));
    // A lock that nobody gives up, moments after a host of the job was lost, is that host's.
    let accepted = context.request.accepted.iter().chain(follows_lost_host.then_some(Doubt::StaleLock)).collect();
    step::Check { accepted, launcher_files }.into()
}

fn meet_step(state: &JobState, answers: BTreeMap<NodeId, StepAnswer>) -> Step {
    let mut contacts = vec![None; state.job.world.nodes.len()];
    for (node, answer) in answers {
        if let StepAnswer::SetUp(contact) = answer {
            contacts[node as usize] = Some(contact);
        }
    }
    step::Meet { contacts }.into()
}

fn dry_run(num: u64, state: &JobState, folders: FolderMap, answers: BTreeMap<NodeId, StepAnswer>) -> DryRun {
    let mut ranks_by_host: BTreeMap<String, Vec<Rank>> = BTreeMap::new();
    for (&node, host) in &state.hosts {
        ranks_by_host.entry(host.name.clone()).or_default().extend(state.ranks_of(node));
    }
    for ranks in ranks_by_host.values_mut() {
        ranks.sort_unstable();
    }
    let mut file_changes = BTreeSet::new();
    for answer in answers.into_values() {
        if let StepAnswer::Check(changes) = answer {
            file_changes.extend(changes);
        }
    }
    DryRun { num, ranks_by_host, file_changes, output_lengths: state.output.file_lengths.clone(), folders }
}
