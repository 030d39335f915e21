//! Tests `ckpt script`, spawned worlds, and what users of other launchers expect.

mod checkpoints;
mod habits;
mod slurm;
mod spawn;
mod steps;
mod torture;

use ckpt_tests::{Cluster, Launch, Mpi, Steps};

const HOSTS: &str = "-hosts node1:2,node2:2";

/// Writes `job.sh`, and prepares `ckpt script` for it.
fn script(cluster: &Cluster, options: &str, text: &str) -> Launch {
    cluster.script("job.sh", &format!("#!/bin/bash\n{text}\n"));
    cluster.command(&format!("ckpt script {options} job.sh"))
}

/// A job script of the usual kind, whose stages are held at the gate's steps 1 to 4, and that appends to its files.
struct Pipeline {
    text: String,
    history: String,
}

impl Pipeline {
    fn new(mpi: Mpi) -> Self {
        let app = |steps: u64| Steps::new(mpi).with(&format!("--steps {steps} --message-kib 64"));
        let (first, second, third) = (app(1), app(3), app(4));
        let text = format!(
            r#"set -e
            echo prepared >>history
            mpiexec -n 4 {first} | tail -1 >>history
            until (($(readlink gate) == -1 || $(readlink gate) >= 2)); do mpiexec -n 3 true; done
            echo between >>history
            {} -np 2 {second} >a & srun -N 2 -n 2 {second} >b; wait
            cat a b >>history
            ckpt run -n 3 {third}
            echo finished >>history"#,
            mpi.tool("mpiexec")
        );
        let both = format!("start\nstep 1 done\nstep 2 done\nstep 3 done\nchecksum {}\n", second.checksum(2)).repeat(2);
        Self { text, history: format!("prepared\nchecksum {}\nbetween\n{both}finished\n", first.checksum(4)) }
    }

    #[track_caller]
    fn assert_right(&self, cluster: &Cluster) {
        assert_eq!(cluster.read("history"), self.history);
    }
}

fn has(cluster: &Cluster, file: &str, text: &str) -> bool {
    std::fs::read_to_string(cluster.path(file)).is_ok_and(|found| found.contains(text))
}
