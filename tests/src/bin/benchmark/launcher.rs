//! Compares `ckpt` with Hydra, with no checkpoint taken.

use crate::table::{Table, time};
use ckpt_tests::{Cluster, Mpi, program};

/// Both launchers are given these options, so that the transports are the same.
const TRANSPORTS: &str = "-genv MPIR_CVAR_CH4_NETMOD ofi -genv FI_PROVIDER tcp";

fn launchers() -> [String; 2] {
    ["ckpt run".to_owned(), Mpi::Mpich5.tool("mpiexec")].map(|launcher| format!("{launcher} {TRANSPORTS}"))
}

pub fn compare_messages(pairs: usize) -> Table {
    let cluster = Cluster::new(2);
    let app = program("pingpong", Mpi::Mpich5);
    let mut table = Table::default();
    for _ in 0..pairs {
        for (place, hosts) in [("one host", "node1:2"), ("two hosts", "node1,node2")] {
            let [ours, hydra] = launchers().map(|launcher| {
                let outcome = cluster.run(&format!("{launcher} -hosts {hosts} -n 2 {app}"));
                outcome
                    .assert_success()
                    .stdout
                    .split_whitespace()
                    .map(|seconds| seconds.parse().expect("a number"))
                    .collect::<Vec<f64>>()
            });
            let measures = [("8-byte round trip (us)", 1e6), ("4 MiB round trip (ms)", 1e3), ("run time (s)", 1.0)];
            for (index, (measure, scale)) in measures.into_iter().enumerate() {
                table.add(&format!("{place}: {measure}"), ours[index] * scale, hydra[index] * scale);
            }
        }
    }
    table
}

pub fn compare_launches(pairs: usize) -> Table {
    let cluster = Cluster::new(16);
    let mut table = Table::default();
    cluster.write("hosts", (1..=16).map(|node| format!("node{node}:4\n")).collect::<String>());
    let mpi = format!("{} start-only", program("pingpong", Mpi::Mpich5));
    for (measure, app) in [("64 ranks of true on 16 hosts (s)", "/bin/true"), ("64 MPI ranks on 16 hosts (s)", &mpi)] {
        let run = |launcher: String| time(cluster.command(&format!("{launcher} -f hosts -n 64 {app}")).into_command());
        // The first launch on a host tests its CRIU, which later ones do not, so it is not measured.
        let _warm_up = launchers().map(run);
        for _ in 0..pairs {
            let [ours, hydra] = launchers().map(run);
            table.add(measure, ours, hydra);
        }
    }
    table
}

/// Hydra runs on the first host, as it would in a batch script. The script times its step itself.
pub fn compare_steps(pairs: usize) -> Table {
    const STEPS: u32 = 10;
    let cluster = Cluster::new(2);
    let mut table = Table::default();
    let mpi = format!("{} start-only", program("pingpong", Mpi::Mpich5));
    let hydra = Mpi::Mpich5.tool("mpiexec");
    for (place, hosts) in [("one host", "node1:4"), ("two hosts", "node1:2,node2:2")] {
        for (kind, app) in [("true", "/bin/true"), ("MPI", &mpi)] {
            let step = format!("{hydra} {TRANSPORTS} -hosts {hosts} -n 4 {app}");
            let timed =
                format!("TIMEFORMAT=%R; time for step in $(seq {STEPS}); do {step} >/dev/null 2>&1 || exit; done");
            cluster.script("job.sh", &format!("#!/bin/bash\n{{ {timed}; }} 2>&1\n"));
            let milliseconds = |line: &str| {
                let seconds: f64 =
                    cluster.host("node1").run(line).assert_success().stdout.trim().parse().expect("a time");
                seconds * 1e3 / f64::from(STEPS)
            };
            for _ in 0..pairs {
                let ours = milliseconds(&format!("ckpt script -hosts {hosts} job.sh"));
                table.add(&format!("a step of 4 ranks of {kind} on {place} (ms)"), ours, milliseconds("./job.sh"));
            }
        }
    }
    table
}
