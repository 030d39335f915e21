//! What a seed decides before a run begins: the job, its settings, and what disturbs it from outside.

use crate::{
    job::{
        Host, Job, Request, Start,
        settings::{Interval, Settings},
    },
    protocol::timing::Timing,
    supervisor::{
        Environment,
        stdin::{FileId, StdinSource},
    },
};
use ckpt_abi::message::{NodeId, NodeLayout, Program, World};
use ckpt_storage::Location;
use fastrand::Rng;
use nix::sys::signal::Signal;
use std::time::{Duration, SystemTime};

/// These are short, so that a run has few ticks.
pub const HEARTBEAT: Duration = Duration::from_secs(4);
pub const TIMING: Timing = Timing(HEARTBEAT);
pub const STALL_TIMEOUT: Duration = Duration::from_secs(3);

pub const SIGNALS: [Signal; 6] =
    [Signal::SIGUSR1, Signal::SIGALRM, Signal::SIGTERM, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTSTP];

#[derive(Clone, Copy, Debug)]
pub enum Disturbance {
    Signal(Signal),
    /// `ckpt checkpoint` calls.
    Command {
        stop: bool,
    },
    /// `ckpt move` calls, for the host of this node. It names that of another node, or else a new one.
    Move(NodeId, Option<NodeId>),
    /// The proxy that a move has started is disturbed.
    NewHost(NodeDisturbance),
    LeaseTaken,
    OutputClosed,
    OutputFails,
    SuspendLauncher(Duration),
    /// The launcher reaches no other host for this long.
    Outage(Duration, PrefixInOutage),
    Node(NodeId, NodeDisturbance),
}

/// What becomes of the prefix in an outage of the launcher's network.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PrefixInOutage {
    InReach,
    OutOfReach,
    /// It is out of reach, and another launcher takes it over.
    Taken,
}

#[derive(Clone, Copy, Debug)]
pub enum NodeDisturbance {
    KillProxy,
    KillJobRoot,
    /// The next answer is that of another step.
    AnswerWrongly,
    /// The host's packets are dropped for this long.
    CutOff {
        time: Duration,
        still_hears: bool,
    },
    /// The connection is reset, and the proxy lives on.
    ResetConnection {
        reconnects_after: Duration,
    },
    /// The proxy and its ranks outlive their dismissal.
    IgnoreDismissal,
    Sigterm,
    KillRank(Signal),
    RankAsksForCheckpoint,
    RankHoldsCheckpointsOff(Duration),
}

impl Disturbance {
    /// Whether the launcher may lose work or fail after this.
    pub fn may_cost_work(self, scenario: &Scenario) -> bool {
        match self {
            Self::Signal(Signal::SIGUSR1 | Signal::SIGALRM | Signal::SIGTSTP) | Self::Command { .. } => false,
            Self::Move(..) | Self::NewHost(_) => false,
            Self::Signal(Signal::SIGTERM) => !scenario.stops_on_sigterm(),
            Self::Node(_, NodeDisturbance::RankAsksForCheckpoint | NodeDisturbance::RankHoldsCheckpointsOff(_)) => {
                false
            }
            Self::Node(_, NodeDisturbance::Sigterm) => false,
            Self::Node(_, NodeDisturbance::ResetConnection { reconnects_after }) => reconnects_after > HEARTBEAT / 20,
            Self::Outage(time, prefix) => time > HEARTBEAT * 10 || prefix == PrefixInOutage::Taken,
            _ => true,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    job: Job,
    settings: Settings,
    spare_hosts: u32,
    /// Later launchers are `ckpt restart`, and not `ckpt run --resume`.
    uses_restart: bool,
    deadline: Option<Duration>,
    timeout: Option<Duration>,
    pub in_slurm_job: bool,
    pub allocation: Option<Duration>,
    /// One starter serves all hosts, as srun does.
    pub has_one_starter: bool,
    /// The first node runs on the launcher's own host.
    has_local_node: bool,
    /// How long each rank computes.
    pub work: Duration,
    pub ranks_ignore_signals: bool,
    /// The ranks reach their barrier or their end just as they are paused, which chance alone would seldom bring.
    pub ranks_race_the_pause: bool,
    pub stdin_bytes: u64,
    pub stdin_is_file: bool,
    pub faults_per_thousand: u32,
    pub fault_budget: u32,
    /// Each comes after the event with its number, so most fall where events are dense.
    pub disturbances: Vec<(usize, Disturbance)>,
}

impl Scenario {
    pub fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let job = job(random);
        let node_count = job.world.nodes.len() as NodeId;
        let in_slurm_job = one_in(3, random);
        let span = [40, 150, 400][random.usize(..3)];
        let count = random.usize(..7);
        let mut disturbances = Vec::new();
        let mut event = 0;
        for _ in 0..count {
            // Half of them come right behind the one before.
            event = if random.bool() { event + random.usize(1..25) } else { random.usize(1..span) };
            disturbances.push((event, disturbance(node_count, random)));
        }
        Self {
            seed,
            job,
            settings: settings(random),
            spare_hosts: random.u32(..3),
            uses_restart: one_in(4, random),
            deadline: one_in(5, random).then(|| seconds(0.0, 12.0, random)),
            timeout: one_in(20, random).then(|| seconds(0.0, 8.0, random)),
            in_slurm_job,
            allocation: (in_slurm_job && random.bool()).then(|| seconds(2.0, 14.0, random)),
            has_one_starter: in_slurm_job,
            work: seconds(0.0, 5.0, random),
            ranks_ignore_signals: random.bool(),
            ranks_race_the_pause: one_in(4, random),
            stdin_bytes: [0, 100, 20_000][random.usize(..3)],
            stdin_is_file: !one_in(4, random),
            faults_per_thousand: [0, 5, 20, 80][random.usize(..4)],
            fault_budget: random.u32(1..7),
            has_local_node: random.bool(),
            disturbances,
        }
    }

    /// Only the disturbances that a test adds will trouble this job.
    pub fn without_faults(self) -> Self {
        Self { faults_per_thousand: 0, disturbances: Vec::new(), timeout: None, ..self }
    }

    pub fn world(&self) -> &World {
        &self.job.world
    }

    pub fn is_launchers_host(&self, host: &str) -> bool {
        self.has_local_node && host == self.job.world.nodes[0].host
    }

    pub fn takes_checkpoints(&self) -> bool {
        self.job.checkpoints
    }

    pub fn has_stop_command(&self) -> bool {
        self.disturbances.iter().any(|(_, disturbance)| matches!(disturbance, Disturbance::Command { stop: true }))
    }

    pub fn stops_on_sigterm(&self) -> bool {
        self.job.checkpoints && self.settings.stops_on_sigterm()
    }

    /// Only `--resume` compares a new pipe with the old one, and goes on where the job left it.
    pub fn can_be_resumed(&self) -> bool {
        self.job.checkpoints && (self.stdin_is_file || self.stdin_bytes == 0 || !self.uses_restart)
    }

    pub fn disturbances_after(&self, event: usize) -> impl Iterator<Item = Disturbance> {
        self.disturbances.iter().filter(move |(after, _)| *after == event).map(|&(_, disturbance)| disturbance)
    }

    /// The next launcher's command line.
    pub fn request(&self, has_checkpoint: bool, now: SystemTime) -> Request {
        let host = |name: String| Host { name, slots: 2, user: None };
        let is_restart = has_checkpoint && self.uses_restart;
        Request {
            start: match is_restart {
                true => Start::Restart { num: None, dry_run: false },
                false => Start::Run { job: Box::new(self.job.clone()), resume: self.job.checkpoints },
            },
            prefix: Location::parse_with("/prefix".as_ref(), []).unwrap(),
            hosts: self.job.world.nodes.iter().map(|node| host(node.host.clone())).collect(),
            spare_hosts: (0..self.spare_hosts).map(|spare| host(format!("spare{spare}"))).collect(),
            // A restart finds its settings in the checkpoint.
            settings: if is_restart { Settings::default() } else { self.settings.clone() },
            expected: Default::default(),
            moves: Vec::new(),
            timeout: self.timeout,
            deadline: self.deadline.map(|left| now + left),
            accepted: Default::default(),
            visible_gpus: None,
            providers: None,
            trust_owner: false,
            shares_folder: false,
            quiet: false,
            verbosity: 0,
        }
    }

    pub fn requeues(&self) -> bool {
        self.in_slurm_job && self.settings.requeue == Some(true)
    }

    pub fn environment(&self) -> Environment {
        let file = StdinSource::File { id: FileId { path: "/input".into(), inode: 7, contents: None }, offset: 0 };
        let stdin = if self.stdin_is_file { file } else { StdinSource::Stream };
        Environment { stdin, redirected_files: Vec::new(), in_slurm_job: self.in_slurm_job, nonce: 0 }
    }
}

fn one_in(count: u32, random: &mut Rng) -> bool {
    random.u32(..count) == 0
}

fn seconds(fewest: f32, most: f32, random: &mut Rng) -> Duration {
    Duration::from_secs_f32(fewest + (most - fewest) * random.f32())
}

fn job(random: &mut Rng) -> Job {
    let mut nodes = Vec::new();
    let mut ranks = 0;
    for node in 0..random.u32(1..=4) {
        let first = ranks;
        ranks += random.u32(1..=2);
        nodes.push(NodeLayout { host: format!("host{node}"), ranks: (first..ranks).collect() });
    }
    let world = World {
        programs: vec![Program { argv: vec!["app".into()], ranks, ..Program::default() }],
        nodes,
        stdin_rank: Some(0),
        survive_deaths: one_in(6, random),
        ..World::default()
    };
    Job { world, checkpoints: !one_in(25, random), ..Job::default() }
}

fn settings(random: &mut Rng) -> Settings {
    Settings {
        interval: (!one_in(3, random)).then(|| Interval::Every(seconds(0.3, 3.0, random))),
        keep: random.bool().then(|| random.usize(1..3)),
        local: one_in(4, random).then(|| "/local".into()),
        on_term: Some(!one_in(4, random)),
        heartbeat: Some(HEARTBEAT),
        stall_timeout: Some(STALL_TIMEOUT),
        max_restarts: (!one_in(3, random)).then(|| random.u32(..5)),
        requeue: Some(random.bool()),
        ..Settings::default()
    }
}

fn disturbance(node_count: NodeId, random: &mut Rng) -> Disturbance {
    let node = random.u32(..node_count);
    let on_node = |disturbance| Disturbance::Node(node, disturbance);
    match random.u32(..51) {
        45..50 => Disturbance::Move(node, (random.u32(..4) == 0).then(|| random.u32(..node_count))),
        50 => Disturbance::NewHost(NodeDisturbance::KillProxy),
        0..4 => Disturbance::Signal(SIGNALS[random.usize(..SIGNALS.len())]),
        4..7 => Disturbance::Signal(Signal::SIGTERM),
        7..9 => Disturbance::Signal(Signal::SIGUSR1),
        9..16 => Disturbance::Command { stop: random.bool() },
        16 => Disturbance::LeaseTaken,
        17 if random.bool() => Disturbance::OutputClosed,
        17 => Disturbance::OutputFails,
        18 => Disturbance::SuspendLauncher(seconds(0.0, 6.0, random)),
        19..22 => on_node(NodeDisturbance::KillProxy),
        22 if random.bool() => on_node(NodeDisturbance::AnswerWrongly),
        22 => on_node(NodeDisturbance::KillJobRoot),
        23..27 => on_node(NodeDisturbance::CutOff { time: seconds(0.0, 20.0, random), still_hears: random.bool() }),
        27..29 => {
            let longest = if random.bool() { 0.2 } else { 20.0 };
            on_node(NodeDisturbance::ResetConnection { reconnects_after: seconds(0.0, longest, random) })
        }
        29 => on_node(NodeDisturbance::IgnoreDismissal),
        30 => on_node(NodeDisturbance::Sigterm),
        31..33 => on_node(NodeDisturbance::KillRank(Signal::SIGKILL)),
        33..35 => on_node(NodeDisturbance::KillRank(Signal::SIGSEGV)),
        35..38 => on_node(NodeDisturbance::RankAsksForCheckpoint),
        38..43 => {
            let longest = if random.bool() { 6.0 } else { 50.0 };
            let prefixes = [PrefixInOutage::InReach, PrefixInOutage::OutOfReach, PrefixInOutage::Taken];
            Disturbance::Outage(seconds(0.0, longest, random), prefixes[random.usize(..prefixes.len())])
        }
        _ => on_node(NodeDisturbance::RankHoldsCheckpointsOff(seconds(0.0, 5.0, random))),
    }
}
