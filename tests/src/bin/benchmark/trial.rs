//! Two busy ranks that report their own pauses, and the ways in which they are measured.

use crate::table::time;
use ckpt_tests::{Cluster, Job, Mpi, program};
use std::time::{Duration, Instant};
use std::{fs, os::unix::fs::symlink};

const POST_TIMEOUT: Duration = Duration::from_secs(900);
/// The input of LAMMPS, which makes the file `running` once it is under way.
const MELT: &str = "units lj\natom_style atomic\nlattice fcc 0.8442\nregion box block 0 60 0 60 0 60\ncreate_box 1 box\n\
    create_atoms 1 box\nmass 1 1.0\nvelocity all create 3.0 87287\npair_style lj/cut 2.5\npair_coeff 1 1 1.0 1.0 2.5\n\
    fix 1 all nve\nrun 20\nshell touch running\nrun 1000000\n";

pub enum Workload {
    Field {
        mib: u64,
    },
    /// Only this much of the field changes: between checkpoints, or else in each second.
    QuietField {
        mib: u64,
        changed_kib: u64,
        each_second: bool,
    },
    Lammps,
}

/// What one trial measures. All but `first_bytes` are in seconds.
#[derive(Default)]
pub struct Figures {
    /// The longest time for which a rank stood still.
    pub pause: f64,
    /// The time from the request until the checkpoint was durable.
    pub durable: f64,
    /// The part of that time in which a rank did not compute.
    pub lost: f64,
    /// The size of the first checkpoint.
    pub first_bytes: f64,
    /// The time that a restart took with nothing in the page cache.
    pub restart: f64,
}

/// One job, on a cluster of its own. `./rank` starts a rank.
pub struct Trial<'a> {
    pub cluster: Cluster,
    pub workload: &'a Workload,
    /// The number of the period that the ranks are measuring (see `tests/programs/field.c`).
    epoch: u32,
}

impl<'a> Trial<'a> {
    /// The cluster has this many hosts beside its head.
    pub fn new(workload: &'a Workload, hosts: usize) -> Self {
        let cluster = Cluster::as_root(hosts);
        let field = program("field", Mpi::None);
        let run_field = |mib: &u64| format!("rank=${{1:-$PMI_RANK}}\nexec {field} {} $rank 3>>log.$rank", mib / 2);
        let rank = match workload {
            Workload::Field { mib } => run_field(mib),
            Workload::QuietField { mib, changed_kib, each_second } => {
                let pace = if *each_second { "FIELD_EACH_SECOND=1" } else { "" };
                format!("export FIELD_KIB={} {pace}\n{}", changed_kib / 2, run_field(mib))
            }
            Workload::Lammps => format!("{field} 0 $OMPI_COMM_WORLD_RANK &\nexec lmp -in melt -log none -screen none"),
        };
        cluster.write("melt", MELT);
        cluster.script("rank", &format!("#!/bin/sh\n{rank}\n"));
        Self { cluster, workload, epoch: 0 }
    }

    /// Waits until all that changes has been rewritten, and takes a checkpoint with `command`.
    pub fn round(&mut self, command: &str) -> Figures {
        self.point_at_epoch("change");
        self.next_epoch();
        self.poll("swept");
        if matches!(self.workload, Workload::Lammps) {
            ckpt_tests::wait_until("LAMMPS to run", || self.cluster.path("running").exists());
        }
        time(self.cluster.command("sync").into_command());
        let name = if matches!(self.workload, Workload::Lammps) { "lmp" } else { "field" };
        let ranks = self.cluster.processes_named(name);
        let cpu_seconds = || ranks.iter().map(|rank| cpu_seconds(rank.pid)).sum::<f64>() / ranks.len() as f64;
        self.next_epoch();
        let cpu_before = cpu_seconds();
        let durable = time(self.cluster.command(command).into_command());
        let lost = durable - (cpu_seconds() - cpu_before);
        Figures { pause: self.next_epoch(), durable, lost, ..Figures::default() }
    }

    /// Runs `command` with `folder` out of the page cache, and returns the seconds until both ranks run.
    pub fn cold_start(&mut self, folder: &str, command: &str) -> (f64, Job) {
        time(self.cluster.command("sync").into_command());
        let evict = format!("find {folder} -type f -exec dd if={{}} iflag=nocache count=0 status=none ';'");
        time(self.cluster.command(&evict).into_command());
        let start = Instant::now();
        let job = self.cluster.start(command);
        self.next_epoch();
        (start.elapsed().as_secs_f64(), job)
    }

    /// Starts the next epoch, and returns the longest gap that a rank saw in the one that has ended.
    pub fn next_epoch(&mut self) -> f64 {
        self.epoch += 1;
        self.point_at_epoch("epoch");
        self.poll("gap").into_iter().map(|seconds| seconds.parse().expect("seconds")).fold(0.0, f64::max)
    }

    fn point_at_epoch(&self, link: &str) {
        let _ = fs::remove_file(self.cluster.path(link));
        symlink(self.epoch.to_string(), self.cluster.path(link)).expect("a link");
    }

    /// Waits for both ranks to post `name` for this epoch, and returns what follows its number.
    fn poll(&self, name: &str) -> [String; 2] {
        let start = Instant::now();
        [0, 1].map(|rank| {
            loop {
                let posted = fs::read_link(self.cluster.path(format!("{name}.{rank}"))).unwrap_or_default();
                let mut words = posted.to_str().unwrap_or_default().split(' ');
                if words.next() == Some(&self.epoch.to_string()) {
                    return words.collect();
                }
                assert!(start.elapsed() < POST_TIMEOUT, "rank {rank} does not post {name}");
                std::thread::sleep(Duration::from_millis(2));
            }
        })
    }
}

fn cpu_seconds(pid: i32) -> f64 {
    let statistics = fs::read_to_string(format!("/proc/{pid}/schedstat")).expect("the rank runs");
    statistics.split(' ').next().and_then(|nanos| nanos.parse::<f64>().ok()).expect("a number") / 1e9
}
