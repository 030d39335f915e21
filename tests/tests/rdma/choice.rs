//! Which network a job gets, and how the user is told.

use crate::{STAND_IN, start_four_ranks};
use ckpt_tests::{Cluster, Mpi, Steps, require};

const TWO_HOSTS: &str = "-hosts node1,node2 -n 2";

#[test]
fn hosts_without_a_device_use_tcp_unless_the_job_insists() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(2);
    let app = Steps::new(Mpi::Mpich5).with("--steps 1");
    let run = |options: &str| cluster.run(&format!("ckpt run {options} {TWO_HOSTS} {app}"));
    assert_eq!(run("").assert_checksum(&app.checksum(2)).stderr, "");
    run("-genv FI_PROVIDER verbs").assert_checksum(&app.checksum(2)).assert_stderr("since node1 has no RDMA device");
    run("--ckpoint-network rdma").assert_code(125).assert_stderr("node1 has no RDMA device");
    run("-genv FI_PROVIDER cxi").assert_code(125).assert_stderr("FI_PROVIDER=cxi");
    cluster.assert_nothing_left();
}

#[test]
fn status_says_which_network_is_in_use() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(2);
    let app = Steps::new(Mpi::Mpich5);
    let job = start_four_ranks(&cluster, &app.to_string());
    cluster.run("ckpt status").assert_stdout("network          tcp (libfabric's tcp provider)");
    let status = cluster.run("ckpt status --json").json();
    assert_eq!([&status["network"], &status["provider"]], ["tcp", "tcp"]);
    cluster.crash(job);
}

#[test]
fn the_steps_of_a_script_get_the_stand_in_before_and_after_a_restart() {
    require!(Mpi::Mpich5, Mpi::OpenMpi5);
    let cluster = Cluster::new(2);
    let [first, second] = [Mpi::Mpich5, Mpi::OpenMpi5].map(|mpi| Steps::new(mpi).with("--steps 2"));
    cluster.script(
        "job.sh",
        &format!("#!/bin/sh -e\nmpiexec -n 2 {first} --steps 0\nmpiexec -n 2 {first}\nmpiexec -n 2 {second}\n"),
    );
    cluster.hold_at(0);
    let mut job = cluster
        .command("ckpt script --ckpoint-network rdma -hosts node1,node2 job.sh")
        .env("FI_PROVIDER", "tcp")
        .start();
    cluster.checkpoint_at(&mut job, 1);
    job.wait_for_stderr(crate::IN_USE);
    cluster.crash(job);
    cluster.release();
    let restarted = cluster.run("restart -hosts node2,node1");
    assert_eq!(restarted.assert_success().stdout.matches(&first.checksum(2)).count(), 2);
}

#[test]
fn a_library_that_does_without_libfabric_stays_on_tcp_and_gets_a_notice() {
    require!(Mpi::Mpich3);
    let cluster = Cluster::new(2);
    let app = Steps::new(Mpi::Mpich3).with("--steps 2");
    cluster.hold_at(1);
    let mut job = cluster.start(&format!("ckpt run {STAND_IN} {TWO_HOSTS} {app}"));
    job.wait_for_stderr("has not asked for libfabric, so ranks talk over TCP");
    job.checkpoint();
    cluster.crash(job);
    cluster.release();
    cluster.run("restart").assert_resumed_after(1).assert_checksum(&app.checksum(2));
}

#[test]
fn an_open_mpi_without_libfabric_runs_over_tcp() {
    let cluster = Cluster::new(2);
    let app = Steps::new(Mpi::OpenMpi4).with("--steps 2");
    let components = "/usr/lib/x86_64-linux-gnu/openmpi/lib/openmpi3";
    cluster
        .run(&format!("sh -c 'mkdir components && ln -s {components}/*.so components && rm components/*ofi*'"))
        .assert_success();
    let path = format!("-genv OMPI_MCA_mca_base_component_path {}", cluster.path("components").display());
    let outcome = cluster.run(&format!("ckpt run {STAND_IN} {path} {TWO_HOSTS} {app}"));
    assert!(!outcome.assert_checksum(&app.checksum(2)).stderr.contains("libfabric's"));
}

#[test]
fn a_job_with_flow_tags_is_told_that_they_mark_only_tcp() {
    let cluster = Cluster::new(2);
    let app = Steps::new(Mpi::OpenMpi4).with("--steps 2");
    let outcome = cluster.run(&format!("ckpt run --flow-tags {STAND_IN} {TWO_HOSTS} {app}"));
    outcome.assert_checksum(&app.checksum(2)).assert_stderr("--flow-tags marks only TCP");
}
