//! Rounds against pretend nodes and a pretend clock.

use super::*;
use std::collections::VecDeque;

const STALL_TIMEOUT: Duration = Duration::from_secs(120);
const STEPS: [Phase; 7] =
    [Phase::Prepare, Phase::Pause, Phase::Freeze, Phase::Drain, Phase::Dump, Phase::Resume, Phase::Store];

/// What a node does in place of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Misbehaviour {
    Lost,
    Fails,
    Holds,
    /// Until it is called off.
    Waits,
    Hangs,
}

#[derive(Default)]
struct Scenario {
    nodes: u32,
    stop: bool,
    misbehaviours: Vec<(NodeId, Phase, Misbehaviour)>,
    /// The launcher's own work that fails: `FlushOutput` or `Commit`.
    launcher_fails: Option<Phase>,
    free_bytes: Option<u64>,
    /// Shuffles the order in which answers arrive.
    seed: Option<u64>,
}

#[derive(Debug, Default)]
struct Trace {
    steps: Vec<Phase>,
    end: Option<(RoundOutcome, JobCondition)>,
    committed: Option<Images>,
    /// To and from all nodes.
    messages: usize,
    timeouts: u32,
    stuck: usize,
}

impl Trace {
    fn failure(&self) -> (&[NodeProblem], &JobCondition) {
        match &self.end {
            Some((RoundOutcome::Failed(problems), job)) if self.committed.is_none() => (problems, job),
            _ => panic!("the round should have failed: {self:?}"),
        }
    }
}

fn phase_of(step: &Step) -> Phase {
    match step {
        Step::Pause(_) => Phase::Pause,
        Step::Freeze(_) => Phase::Freeze,
        Step::Drain(_) => Phase::Drain,
        Step::Dump(_) => Phase::Dump,
        Step::Resume(_) => Phase::Resume,
        Step::Store(_) => Phase::Store,
        other => panic!("{other:?} is no step of a round"),
    }
}

fn answer_to(phase: Phase, node: NodeId) -> StepAnswer {
    match phase {
        Phase::SetUpNewHost | Phase::Introduce | Phase::CopyAhead | Phase::Arrive => {
            unreachable!("the simulator tests moves")
        }
        Phase::Prepare => StepAnswer::Prepare(1 << 30),
        Phase::Pause => StepAnswer::Pause(None),
        Phase::Freeze => StepAnswer::Freeze(()),
        Phase::Drain => StepAnswer::Drain(()),
        Phase::Dump => StepAnswer::Dump(()),
        Phase::Resume => StepAnswer::Resume(Duration::from_millis(node.into())),
        Phase::Store => StepAnswer::Store(Stored { image: NodeImage::default(), memory_bytes: 1 << 30 }),
        Phase::FlushOutput | Phase::Commit => panic!("the nodes have no part in {phase:?}"),
    }
}

fn reported(cause: &str) -> Problem {
    Problem::Reported(cause.into())
}

fn failed(node: NodeId, kind: FailureKind) -> Input {
    Input::Failed(node, Failure { cause: "it broke".into(), kind })
}

/// The nodes, which also check that the launcher keeps to the protocol.
struct Nodes<'a> {
    scenario: &'a Scenario,
    living: BTreeSet<NodeId>,
    busy: BTreeSet<NodeId>,
    waiting: Vec<NodeId>,
    inputs: VecDeque<Input>,
    trace: Trace,
}

impl Nodes<'_> {
    fn step(&mut self, phase: Phase) {
        assert!(self.busy.is_empty(), "{phase:?} was sent while {:?} were busy", self.busy);
        self.trace.steps.push(phase);
        self.trace.messages += self.living.len();
        self.busy = self.living.clone();
        for &node in &self.living {
            let misbehaviour = self
                .scenario
                .misbehaviours
                .iter()
                .find(|misbehaviour| (misbehaviour.0, misbehaviour.1) == (node, phase));
            match misbehaviour.map(|misbehaviour| misbehaviour.2) {
                None => self.inputs.push_back(Input::Done(node, answer_to(phase, node))),
                Some(Misbehaviour::Lost) => self.inputs.push_back(Input::Lost(node, Problem::ProxyEnded)),
                Some(Misbehaviour::Fails) => self.inputs.push_back(failed(node, FailureKind::Other)),
                Some(Misbehaviour::Holds) => self.inputs.push_back(Input::Done(node, StepAnswer::Pause(Some(7)))),
                Some(Misbehaviour::Waits) => self.waiting.push(node),
                Some(Misbehaviour::Hangs) => {}
            }
        }
    }

    fn carry_out(&mut self, action: Action) {
        assert!(self.trace.end.is_none(), "{action:?} came after the end");
        let own = |phase| if self.scenario.launcher_fails == Some(phase) { Err(reported("disk full")) } else { Ok(()) };
        match action {
            Action::Move(_) => unreachable!("the simulator tests moves"),
            Action::Step(step) => self.step(phase_of(&step)),
            Action::CallOff => {
                self.inputs.extend(self.waiting.drain(..).map(|node| failed(node, FailureKind::CalledOff)))
            }
            Action::Shared(_) => panic!("nothing was shared"),
            Action::Snapshot => {
                assert!(self.busy.is_empty() && self.trace.steps.last() == Some(&Phase::Pause));
                self.inputs.push_back(Input::Flushed(own(Phase::FlushOutput)));
            }
            Action::Commit(images) => {
                assert_eq!(images.nodes.len(), self.scenario.nodes as usize, "a checkpoint must hold every node");
                self.trace.committed = own(Phase::Commit).ok().map(|()| images);
                self.inputs.push_back(Input::Committed(own(Phase::Commit)));
            }
            Action::Slow(_) | Action::Stuck { .. } => self.trace.stuck += 1,
            Action::Over(outcome, job) => self.trace.end = Some((outcome, job)),
        }
    }
}

fn config(stop: bool, free_bytes: Option<u64>) -> RoundConfig {
    RoundConfig { stop, marker: [1; 32], stall_timeout: STALL_TIMEOUT, space: Space { free_bytes, previous: None } }
}

/// Plays a round to its end, or until it has timed out 20 times.
fn play(scenario: &Scenario) -> Trace {
    let mut now = Instant::now();
    let living: BTreeSet<NodeId> = (0..scenario.nodes).collect();
    let mut round = Round::new(living.clone(), config(scenario.stop, scenario.free_bytes), now);
    let mut nodes = Nodes {
        scenario,
        living,
        busy: BTreeSet::new(),
        waiting: Vec::new(),
        inputs: VecDeque::new(),
        trace: Trace::default(),
    };
    let mut random = scenario.seed.map(fastrand::Rng::with_seed);
    nodes.step(Phase::Prepare);
    while nodes.trace.end.is_none() && nodes.trace.timeouts < 20 {
        let index = random.as_mut().map_or(0, |random| random.usize(..nodes.inputs.len().max(1)));
        let input = nodes.inputs.swap_remove_front(index).unwrap_or_else(|| {
            now += STALL_TIMEOUT;
            nodes.trace.timeouts += 1;
            Input::Tick
        });
        if let Input::Lost(node, _) = input {
            nodes.living.remove(&node);
        }
        if let Input::Done(node, _) | Input::Failed(node, _) | Input::Lost(node, _) = input {
            nodes.busy.remove(&node);
            nodes.trace.messages += 1;
        }
        round.handle(input, now).into_iter().for_each(|action| nodes.carry_out(action));
    }
    nodes.trace
}

fn three_nodes(stop: bool, misbehaviours: &[(NodeId, Phase, Misbehaviour)]) -> Trace {
    play(&Scenario { nodes: 3, stop, misbehaviours: misbehaviours.to_vec(), ..Scenario::default() })
}

#[test]
fn the_job_resumes_before_its_images_are_stored() {
    let trace = three_nodes(false, &[]);
    assert_eq!((&trace.steps[..], trace.end), (&STEPS[..], Some((RoundOutcome::Complete, JobCondition::Running))));
    let images = trace.committed.unwrap();
    assert_eq!((images.memory_bytes, images.pause), (3 << 30, Duration::from_millis(2)));
}

#[test]
fn a_job_that_is_to_stop_never_resumes() {
    let trace = three_nodes(true, &[]);
    assert!(!trace.steps.contains(&Phase::Resume));
    assert_eq!(trace.end, Some((RoundOutcome::Complete, JobCondition::Stopped)));
}

#[test]
fn a_node_lost_or_failing_at_any_step_costs_only_the_checkpoint() {
    for (stop, misbehaviour) in [
        (false, Misbehaviour::Lost),
        (false, Misbehaviour::Fails),
        (true, Misbehaviour::Lost),
        (true, Misbehaviour::Fails),
    ] {
        let steps =
            STEPS.into_iter().filter(|&step| step != Phase::Resume || (misbehaviour == Misbehaviour::Lost && !stop));
        for (step, node) in steps.flat_map(|step| (0..3).map(move |node| (step, node))) {
            let trace = three_nodes(stop, &[(node, step, misbehaviour)]);
            let (problems, job) = trace.failure();
            assert_eq!((problems.len(), problems[0].0, job), (1, Some(node), &JobCondition::Running), "{trace:?}");
            assert_eq!(trace.steps.iter().filter(|&&step| step == Phase::Resume).count(), 1, "{trace:?}");
            assert_eq!(trace.timeouts, 0);
        }
    }
}

#[test]
fn nodes_that_wait_for_a_failed_one_are_called_off_and_not_blamed() {
    let trace = three_nodes(false, &[(0, Phase::Drain, Misbehaviour::Waits), (2, Phase::Drain, Misbehaviour::Fails)]);
    assert_eq!(trace.failure(), (&[(Some(2), reported("it broke"))][..], &JobCondition::Running));
    assert_eq!(trace.timeouts, 0);
}

#[test]
fn a_failed_resume_still_commits() {
    let trace = three_nodes(false, &[(1, Phase::Resume, Misbehaviour::Fails)]);
    assert_eq!(trace.end, Some((RoundOutcome::Complete, JobCondition::Broken(vec![(Some(1), reported("it broke"))]))));
}

#[test]
fn a_failure_of_the_launchers_own_resumes_a_job_that_was_to_stop() {
    for (phase, stop) in
        [(Phase::FlushOutput, false), (Phase::FlushOutput, true), (Phase::Commit, false), (Phase::Commit, true)]
    {
        let trace = play(&Scenario { nodes: 2, stop, launcher_fails: Some(phase), ..Scenario::default() });
        assert_eq!(trace.failure(), (&[(None, reported("disk full"))][..], &JobCondition::Running));
    }
}

#[test]
fn a_critical_section_puts_the_round_off() {
    let trace = three_nodes(true, &[(1, Phase::Pause, Misbehaviour::Holds)]);
    assert_eq!(trace.steps, [Phase::Prepare, Phase::Pause, Phase::Resume]);
    assert_eq!(trace.end, Some((RoundOutcome::Held(7), JobCondition::Running)));
}

#[test]
fn a_disk_that_is_too_full_skips_the_round_unless_the_job_is_to_stop() {
    let scenario = |stop| Scenario { nodes: 2, stop, free_bytes: Some(1 << 30), ..Scenario::default() };
    let trace = play(&scenario(false));
    assert!(matches!(trace.failure().0[0].1, Problem::DiskSpace(_)) && !trace.steps.contains(&Phase::Pause));
    assert!(play(&scenario(true)).committed.is_some());
}

#[test]
fn a_stalled_step_names_its_node() {
    for step in STEPS.into_iter().filter(|&step| step != Phase::Resume) {
        let trace = three_nodes(false, &[(1, step, Misbehaviour::Waits)]);
        let stalled = Problem::RoundStalled(step, STALL_TIMEOUT);
        assert_eq!((trace.failure().0, trace.timeouts), (&[(Some(1), stalled)][..], 1));
    }
}

#[test]
fn a_node_that_hangs_ends_the_job_only_if_that_is_frozen() {
    for step in STEPS {
        let trace = three_nodes(false, &[(1, step, Misbehaviour::Hangs)]);
        assert!(trace.stuck > 0, "a hang is never silent");
        match step {
            Phase::Prepare | Phase::Store => assert_eq!(trace.end, None),
            _ => assert!(
                matches!(trace.failure().1, JobCondition::Broken(_)) && trace.timeouts == STALLS_BEFORE_GIVING_UP
            ),
        }
    }
}

#[test]
fn a_resume_that_stalls_and_then_fails_keeps_its_images() {
    let mut now = Instant::now();
    let mut round = Round::new([0].into(), config(false, None), now);
    while round.phase() != Phase::Resume {
        round.handle(Input::Done(0, answer_to(round.phase(), 0)), now);
    }
    now += STALL_TIMEOUT;
    assert!(matches!(round.handle(Input::Tick, now)[..], [Action::Slow(_)]));
    assert!(matches!(round.handle(failed(0, FailureKind::Other), now)[..], [Action::Step(Step::Store(_))]));
}

#[test]
fn a_slow_node_is_hung_only_after_two_timeouts_even_if_the_round_failed_before() {
    let now = Instant::now();
    let mut round = Round::new([0].into(), config(false, None), now);
    while round.phase() != Phase::Freeze {
        round.handle(Input::Done(0, answer_to(round.phase(), 0)), now);
    }
    assert!(matches!(round.handle(Input::Flushed(Err(reported("disk full"))), now)[..], [Action::CallOff]));
    assert!(matches!(round.handle(Input::Tick, now + STALL_TIMEOUT)[..], [Action::Stuck { are_hung: false, .. }]));
    assert!(matches!(round.handle(Input::Tick, now + STALL_TIMEOUT * 2)[..], [Action::Stuck { are_hung: true, .. }]));
}

#[test]
fn progress_holds_the_deadline_off() {
    let mut now = Instant::now();
    let mut round = Round::new([0, 1].into(), config(false, None), now);
    for _ in 0..100 {
        now += STALL_TIMEOUT / 2;
        assert!(round.handle(Input::Tick, now).is_empty() && round.handle(Input::Progress, now).is_empty());
    }
    assert!(matches!(round.handle(Input::Tick, now + STALL_TIMEOUT)[..], [Action::CallOff]));
}

#[test]
fn shares_are_gathered_in_node_order() {
    let now = Instant::now();
    let mut round = Round::new([0, 1].into(), config(false, None), now);
    assert!(round.handle(Input::Share(1, vec![1].into()), now).is_empty());
    let actions = round.handle(Input::Share(0, vec![0].into()), now);
    assert!(matches!(&actions[..], [Action::Shared(all)] if all.iter().map(|part| part[0]).eq([0, 1])));
}

#[test]
fn a_stall_is_not_blamed_on_a_node_that_waits_in_an_all_gather() {
    let now = Instant::now();
    let mut round = Round::new([0, 1].into(), config(false, None), now);
    round.handle(Input::Share(0, ByteBuf::new()), now);
    round.handle(Input::Tick, now + STALL_TIMEOUT);
    assert!(round.problems.iter().map(|(node, _)| *node).eq([Some(1)]));
}

#[test]
fn any_misbehaviours_in_any_order_end_the_round_truthfully() {
    for seed in 0..3000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let nodes = random.u32(1..5);
        let stop = random.bool();
        let count = random.usize(..4);
        let kinds = [Misbehaviour::Lost, Misbehaviour::Fails, Misbehaviour::Waits];
        let misbehaviour =
            |_| (random.u32(..nodes), STEPS[random.usize(..STEPS.len())], kinds[random.usize(..kinds.len())]);
        let misbehaviours: Vec<_> = (0..count)
            .map(misbehaviour)
            .filter(|&(_, step, kind)| (step, kind) != (Phase::Resume, Misbehaviour::Waits))
            .collect();
        let trace = play(&Scenario { nodes, stop, misbehaviours, seed: Some(seed), ..Scenario::default() });
        let (outcome, job) = trace.end.as_ref().unwrap_or_else(|| panic!("seed {seed} never ends: {trace:?}"));
        assert_eq!(*outcome == RoundOutcome::Complete, trace.committed.is_some(), "seed {seed}");
        assert_eq!(*job == JobCondition::Stopped, !trace.steps.contains(&Phase::Resume), "seed {seed}");
        assert!(*job != JobCondition::Stopped || trace.committed.is_some(), "seed {seed} stops with nothing saved");
    }
}

#[test]
fn ten_thousand_nodes_cost_two_messages_a_step_each() {
    for nodes in [100, 1000, 10_000] {
        let began = Instant::now();
        let trace = play(&Scenario { nodes, seed: Some(1), ..Scenario::default() });
        println!("{nodes} nodes: {} messages in {:?}", trace.messages, began.elapsed());
        assert_eq!(trace.end, Some((RoundOutcome::Complete, JobCondition::Running)));
        assert_eq!(trace.messages, 2 * STEPS.len() * nodes as usize);
    }
    let trace = play(&Scenario {
        nodes: 10_000,
        misbehaviours: vec![(9_999, Phase::Dump, Misbehaviour::Lost)],
        ..Scenario::default()
    });
    assert_eq!(trace.failure().1, &JobCondition::Running);
}
