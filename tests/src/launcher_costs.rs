//! Measures what a job of very many nodes costs the real launcher, with `light-proxies` in the place of the nodes.

use crate::{Cluster, ClusterOptions, Job};
use nix::{time::clock_getcpuclockid, unistd::Pid};
use std::time::Duration;

/// What one phase of a job has cost the launcher.
#[derive(Clone, Copy, Debug)]
pub struct LauncherCosts {
    pub phase: &'static str,
    pub cpu_seconds: f64,
    /// What it has sent to the proxies and received from them.
    pub bytes: u64,
    /// The most memory that it has had, up to the end of the phase.
    pub memory_bytes: u64,
}

impl LauncherCosts {
    /// Returns the costs of a launch, a round and a restart. `light_proxies` is that program's path.
    pub fn measure(nodes: usize, light_proxies: &std::path::Path) -> [Self; 3] {
        let cluster = Cluster::with(0, ClusterOptions { without_sshd: true, ..Default::default() });
        cluster.install(light_proxies, "light-proxies");
        let start = |line: &str| cluster.command(line).env("SLURM_JOB_ID", "1").start();
        let hosts = format!("-launcher slurm --launcher-exec ./light-proxies -hosts 'localhost[1-{nodes}]'");
        let mut job = start(&format!("ckpt run --mpi mpich {hosts} -n {nodes} true"));
        let launch = Self::of_phase(&cluster, &mut job, "launch", 0.0);
        let before_round = cpu_seconds(&mut job);
        job.checkpoint();
        let round = Self::of_phase(&cluster, &mut job, "round", before_round);
        cluster.crash(job);
        let mut job = start("restart");
        job.wait_for_stderr("restarted");
        [launch, round, Self::of_phase(&cluster, &mut job, "restart", 0.0)]
    }

    fn of_phase(cluster: &Cluster, job: &mut Job, phase: &'static str, cpu_before: f64) -> Self {
        let line = job.wait_for_stderr(&format!("the {phase} took "));
        let cpu_seconds = cpu_seconds(job) - cpu_before;
        let bytes = line.rsplit(' ').nth(1).and_then(|count| count.parse().ok()).expect("a number of bytes");
        let pid = job.pid();
        let launcher = cluster.processes().into_iter().find(|process| Some(process.pid) == pid).expect("a launcher");
        let kib = launcher.status("VmHWM").and_then(|text| text.trim_end_matches(" kB").parse::<u64>().ok());
        Self { phase, cpu_seconds, bytes, memory_bytes: kib.expect("a size") << 10 }
    }
}

fn cpu_seconds(job: &mut Job) -> f64 {
    let clock = clock_getcpuclockid(Pid::from_raw(job.pid().expect("the launcher runs"))).expect("a clock");
    Duration::from(clock.now().expect("a time")).as_secs_f64()
}
