//! Tests that a checkpoint never gets a job killed for its memory under Slurm's `task/cgroup`.

use crate::slurm::on_both_releases;
use ckpt_tests::{Cluster, Mpi, Slurm, SlurmRelease, Steps, program, program_with};
use std::fs;

on_both_releases!(a_job_that_fills_its_memory_is_saved_or_told_why_not, a_job_that_grows_during_a_round_comes_first);

fn a_job_that_fills_its_memory_is_saved_or_told_why_not(release: SlurmRelease) {
    let cluster = Cluster::new(3);
    let slurm = Slurm::start_with(&cluster, release, "");
    let app = Steps::new(Mpi::None).with("--memory-mib 400 --steps 2 --nap-ms 200");
    cluster.script("job.sh", &format!("#!/bin/sh\nckpt run --resume {app}\necho status $?\n"));
    cluster.hold_at(1);

    let job = slurm.submit("--mem=300M job.sh");
    slurm.wait_for_output(job, "status 137");

    let job = slurm.submit("--mem=430M job.sh");
    slurm.wait_for_output(job, "step 1 done");
    cluster.run("ckpt checkpoint").assert_code(125).assert_stderr("of memory is left to the job");
    cluster.release();
    slurm.wait_for_output(job, "status 0");
    fs::remove_dir_all(cluster.path("checkpoints")).unwrap();

    cluster.hold_at(1);
    let job = slurm.submit("--mem=480M job.sh");
    slurm.wait_for_output(job, "step 1 done");
    cluster.run("ckpt checkpoint").assert_success();
    cluster.run("ckpt checkpoint --stop").assert_success();
    slurm.wait_for_output(job, "status 75");
    cluster.release();
    slurm.wait_for_output(slurm.submit("--mem=480M job.sh"), &format!("checksum {}", app.checksum(1)));
}

/// The round's copy of the first 300 MiB is stuck in memory, while the job takes 600 more out of 1000.
fn a_job_that_grows_during_a_round_comes_first(release: SlurmRelease) {
    let cluster = Cluster::new(3);
    let slurm = Slurm::start_with(&cluster, release, "");
    let slow_disk = program_with("slow_disk", Mpi::None, &["-shared", "-fPIC"]);
    let app = program("grows", Mpi::None);
    let run = format!("LD_PRELOAD={slow_disk} SLOW_DISK_HOLD=$PWD/hold ckpt run -v {app} 300 600 0");
    cluster.script("job.sh", &format!("#!/bin/sh\n{run}\necho status $?\n"));
    let hold = cluster.write("hold", "");
    cluster.hold_at(1);
    let job = slurm.submit("--mem=1000M job.sh");
    slurm.wait_for_output(job, "step 1 done");

    let mut request = cluster.start("ckpt checkpoint");
    slurm.wait_for_output(job, "network resumed");
    cluster.hold_at(2);
    slurm.wait_for_output(job, "step 2 done");
    fs::remove_file(hold).unwrap();
    request.wait().assert_code(125).assert_stderr("the job's memory ran short");
    assert_eq!(cluster.checkpoints(), [0; 0]);

    cluster.run("ckpt checkpoint").assert_success();
    cluster.release();
    slurm.wait_for_output(job, "status 0");
    slurm.wait_for_output(slurm.submit("--mem=1000M --wrap restart"), "all there");
}
