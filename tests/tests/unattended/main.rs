//! Tests that jobs finish by themselves despite lost ranks and nodes, time limits and preemption.

mod faults;
mod outage;
mod recovery;
mod slurm;
mod slurm_memory;

use ckpt_tests::{Cluster, Mpi, Steps, wait_until};
use std::fs;

/// The script `./app`, for a job of four ranks that appends its output to files, which a rollback must put right.
struct App<'a> {
    cluster: &'a Cluster,
    program: Steps,
    steps: u64,
}

impl<'a> App<'a> {
    fn new(cluster: &'a Cluster, steps: u64) -> Self {
        let program = Steps::new(Mpi::Mpich5).with(&format!("--steps {steps} --message-kib 64 --nap-ms 30"));
        cluster.script("app", &format!("#!/bin/sh\nexec {program} >>out.$PMI_RANK\n"));
        Self { cluster, program, steps }
    }

    fn output(&self) -> String {
        fs::read_to_string(self.cluster.path("out.0")).unwrap_or_default()
    }

    #[track_caller]
    fn run_to(&self, step: u64) {
        self.cluster.hold_at(step);
        wait_until(&format!("step {step}"), || self.output().contains(&format!("step {step} done")));
    }

    #[track_caller]
    fn assert_right(&self) {
        let steps: String = (1..=self.steps).map(|step| format!("step {step} done\n")).collect();
        assert_eq!(self.output(), format!("start\n{steps}checksum {}\n", self.program.checksum(4)));
    }
}
