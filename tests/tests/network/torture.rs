//! Takes checkpoints at random moments, and runs chains of restarts from random ones onto random hosts.
//!
//! `CKPT_TORTURE_CHECKPOINTS` and `CKPT_TORTURE_RESTARTS` set how many, and `CKPT_TORTURE_SEED` sets the seed.

use crate::Stack;
use ckpt_tests::{Cluster, ClusterOptions, Job, Mpi, Signal, Steps, program, require, setting, wait_until};
use fastrand::Rng;
use std::{fs, thread, time::Duration};

const HOSTS: usize = 4;
const STEPS: u64 = 5;
/// How many restarts follow each other in one chain.
const CHAIN: usize = 5;
const STACKS: [Stack; 4] = [Stack::MpichOfi, Stack::OpenMpi5, Stack::MpichUcx, Stack::OpenMpi4];
const STAND_IN_STACKS: [Stack; 4] = [
    Stack::StandIn(Mpi::Mpich5),
    Stack::StandIn(Mpi::OpenMpi5),
    Stack::StandIn(Mpi::Mpich4),
    Stack::StandIn(Mpi::OpenMpi4),
];
const PATTERNS: [&str; 6] = ["mixed", "ring", "all", "shift", "collective", "fanin"];

struct Torture {
    cluster: Cluster,
    random: Rng,
    /// How many checkpoints each run takes before it is let run to its end.
    per_run: usize,
    checkpoints: usize,
    restarts: usize,
}

impl Torture {
    /// Runs a launch and then a chain of restarts, each from a checkpoint that the run before it took.
    fn run_chain(&mut self, stack: Stack) {
        let (nodes, per_node) = self.pick(&[(2, 1), (3, 1), (2, 2)]);
        let ranks = nodes * per_node;
        let (app, checksum) = self.pick_program(stack, ranks);
        let hosts = self.hosts(nodes);

        self.cluster.hold_at(0);
        let mut job = stack.run(&self.cluster, &format!("{hosts} -ppn {per_node} -n {ranks} {app}")).start();
        for link in 1.. {
            let (held, ending) = self.checkpoint_at_random(&mut job);
            job.wait().assert_checksum(&checksum);
            let count = self.random.usize(1..=nodes);
            let hosts = self.hosts(count);
            if link > CHAIN {
                // This checkpoint is from the job's last moments, which may be after it has printed its result.
                if let Some(last) = self.random.choice(ending) {
                    let outcome = self.cluster.run(&format!("restart --ckpoint-num {last} {hosts}"));
                    outcome.assert_success();
                    assert!(!outcome.stdout.contains("checksum") || outcome.stdout.contains(&checksum));
                    self.restarts += 1;
                }
                break;
            }
            let checkpoint = self.pick(&held);
            self.cluster.hold_at(0);
            job = self.cluster.start(&format!("restart --ckpoint-num {checkpoint} {hosts}"));
            self.restarts += 1;
        }
        self.cluster.assert_nothing_left();
        fs::remove_dir_all(self.cluster.path("checkpoints")).unwrap();
    }

    /// Returns a command line, and the checksum that it must print.
    fn pick_program(&mut self, stack: Stack, ranks: usize) -> (String, String) {
        if matches!(stack, Stack::StandIn(_)) && self.random.u8(..3) > 0 {
            let kinds = [("matching", ""), ("matching", "threads"), ("families", "")];
            let (name, mode) = self.pick(&kinds[..if ranks < 3 { 2 } else { 3 }]);
            let app = format!("{} {STEPS} {mode}", program(name, stack.mpi()));
            self.cluster.release();
            let checksum = self.cluster.native_checksum(stack.mpi(), ranks, &app);
            return (app, checksum);
        }
        // UCX hangs in a many-to-one pattern under its own launcher too.
        let patterns = if stack == Stack::MpichUcx { &PATTERNS[1..5] } else { &PATTERNS[..] };
        let pattern = self.pick(patterns);
        let kib = self.pick(&[1, 64, 1024]);
        let app = Steps::new(stack.mpi()).with(&format!("--steps {STEPS} --pattern {pattern} --message-kib {kib}"));
        (app.to_string(), app.checksum(ranks))
    }

    /// Checkpoints the job until it ends. It returns the checkpoints from while the job was held, and those from after.
    fn checkpoint_at_random(&mut self, job: &mut Job) -> (Vec<u64>, Vec<u64>) {
        // Checkpoints start as soon as there is a rank, so that the first ones fall in MPI_Init.
        job.wait_for("a rank", |_| {
            ["steps", "matching", "families"].iter().find_map(|name| self.cluster.processes_named(name).pop())
        });
        let mut held = Vec::new();
        for _ in 0..self.per_run {
            self.sleep_at_random();
            held.push(job.checkpoint());
            self.cluster.hold_at(self.random.u64(..STEPS));
        }
        self.cluster.release();
        while job.is_running() {
            self.sleep_at_random();
            let earlier = job.rounds().len();
            job.signal(Signal::SIGUSR1);
            wait_until("a checkpoint or the job's end", || job.rounds().len() > earlier || !job.is_running());
        }
        job.wait();
        let mut ending = Vec::new();
        for round in job.rounds().into_iter().skip(held.len()) {
            match round {
                Ok(checkpoint) => ending.push(checkpoint),
                Err(line) => assert!(line.contains("the job ended first"), "{line}"),
            }
        }
        self.checkpoints += held.len() + ending.len();
        (held, ending)
    }

    /// Picks the moment of the next checkpoint. Nothing is being waited for.
    fn sleep_at_random(&mut self) {
        thread::sleep(Duration::from_micros(self.random.u64(..40_000)));
    }

    fn hosts(&mut self, count: usize) -> String {
        let mut names: Vec<_> = (1..=HOSTS).map(|host| format!("node{host}")).collect();
        self.random.shuffle(&mut names);
        format!("--launcher-exec test-rsh -hosts {}", names[..count].join(","))
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }
}

#[test]
fn no_wrong_answer_and_no_hang() {
    torture(&STACKS);
}

#[test]
fn no_wrong_answer_and_no_hang_over_the_stand_in() {
    torture(&STAND_IN_STACKS);
}

fn torture(stacks: &[Stack]) {
    require!(Mpi::Mpich5, Mpi::OpenMpi5, Mpi::OpenMpi4);
    let checkpoints = setting("CKPT_TORTURE_CHECKPOINTS", 100usize);
    let restarts = setting("CKPT_TORTURE_RESTARTS", 20usize);
    let seed = setting("CKPT_TORTURE_SEED", 1);
    let mut torture = Torture {
        cluster: Cluster::with(HOSTS, ClusterOptions { without_sshd: true, ..Default::default() }),
        random: Rng::with_seed(seed),
        per_run: (checkpoints * CHAIN / (restarts.max(1) * (CHAIN + 1))).max(1),
        checkpoints: 0,
        restarts: 0,
    };
    for &stack in stacks.iter().cycle() {
        if torture.checkpoints >= checkpoints && torture.restarts >= restarts {
            break;
        }
        torture.run_chain(stack);
        println!("seed {seed}: {} checkpoints and {} restarts so far", torture.checkpoints, torture.restarts);
    }
}
