//! Moves that fail. The job must go on where it was.

use crate::{FOUR_RANKS, assert_ends_well, move_ranks, start};
use ckpt_abi::paths::WORK;
use ckpt_tests::{Cluster, HostOptions, Mpi, Steps, tools, wait_until};

/// Returns the option for a CRIU that restores no node while `/tmp/wait` exists, so that a move cannot succeed too early.
fn criu_that_can_wait(cluster: &Cluster) -> String {
    let wait = format!("while [ -e /tmp/wait ] && [ -e {WORK}/images/core-1000.img ]; do sleep 0.05; done");
    let criu = cluster.script("criu", &format!("#!/bin/sh\n{wait}\nexec {} \"$@\"\n", tools::criu().display()));
    format!("--criu {}", criu.display())
}

#[test]
fn a_wrong_host_is_refused_with_the_cause() {
    let cluster = Cluster::new(2);
    cluster.run("ckpt move --ckpoint-prefix . node1 node2").assert_code(125).assert_stderr("no job is running");
    let app = Steps::new(Mpi::Mpich4).with("--steps 3");
    let job = start(&cluster, FOUR_RANKS, &app);
    let by_address = format!("node1 {}", cluster.host("node1").ipv4());
    for (hosts, cause) in [
        ("node7 node2", "the job has no ranks there, but on node1, node2; the job goes on"),
        ("node1 node1", "the two hosts are the same"),
        (&by_address, "the new host is this one, by another name"),
        ("node1 nowhere.invalid", "the move from node1 to nowhere.invalid failed"),
        ("node1 'node[2-3]'", "names 2 hosts"),
        ("node1 'a;b'", "is not a host name"),
    ] {
        cluster.run(&format!("ckpt move {hosts}")).assert_code(125).assert_stderr(cause);
    }
    assert_ends_well(&cluster, job, &app, 4);
}

#[test]
fn the_new_host_may_die_in_any_step() {
    let cluster = Cluster::new(2);
    let app = Steps::new(Mpi::Mpich4).with("--pattern all --memory-mib 32 --steps 8");
    let mut job = start(&cluster, &format!("{} {FOUR_RANKS}", criu_that_can_wait(&cluster)), &app);
    for (step, name) in (3..).zip(["Introduce", "CopyAhead", "HandOver", "Arrive"]) {
        let new_host = cluster.add_host("new", HostOptions::default());
        std::fs::write(new_host.path("/tmp/wait"), "").unwrap();
        let earlier = job.stderr().matches(&format!("move: {name}")).count();
        let mut command = cluster.start("ckpt move node2 new");
        job.wait_for(name, |job| (job.stderr().matches(&format!("move: {name}")).count() > earlier).then_some(()));
        new_host.kill();
        command.wait().assert_code(125).assert_stderr("the job goes on");
        cluster.remove_host("new");
        cluster.go_to(&mut job, step);
    }
    std::fs::remove_file(cluster.host("node1").path("/tmp/wait")).unwrap();
    job.checkpoint();
    cluster.add_host("new", HostOptions::default());
    move_ranks(&cluster, "node2", "new");
    wait_until("the move to be logged", || {
        cluster.read("checkpoints/notes/events.jsonl").contains(r#""event":"move""#)
    });
    assert_ends_well(&cluster, job, &app, 4);
}

#[test]
fn a_new_host_that_falls_silent_is_not_taken_for_an_outage_of_the_launchers_network() {
    let cluster = Cluster::new(1);
    let app = Steps::new(Mpi::Mpich4).with("--steps 4");
    let mut job = start(&cluster, &format!("{} --ckpoint-heartbeat 5s -n 2", criu_that_can_wait(&cluster)), &app);
    std::fs::write(cluster.host("node1").path("/tmp/wait"), "").unwrap();
    let mut command = cluster.start("ckpt move head node1");
    job.wait_for_stderr("move: Arrive");
    cluster.host("node1").cut_off();
    command.wait().assert_code(125).assert_stderr("the job goes on");
    cluster.go_to(&mut job, 3);
    assert!(!cluster.read("checkpoints/notes/events.jsonl").contains("outage"));
    cluster.remove_host("node1");
    assert_ends_well(&cluster, job, &app, 2);
}

#[test]
fn a_job_is_rolled_back_if_the_old_host_dies_before_the_new_one_has_taken_over() {
    let cluster = Cluster::new(2);
    let app = Steps::new(Mpi::Mpich4).with("--steps 4");
    let mut job = start(&cluster, &format!("{} --max-restarts 1 {FOUR_RANKS}", criu_that_can_wait(&cluster)), &app);
    job.checkpoint();
    let new_host = cluster.add_host("new", HostOptions { own_tmp: true, ..HostOptions::default() });
    std::fs::write(new_host.path("/tmp/wait"), "").unwrap();
    let mut command = cluster.start("ckpt move node2 new");
    job.wait_for_stderr("move: Arrive");
    cluster.host("node2").kill();
    command.wait().assert_code(125);
    job.wait_for_stderr("restarted from checkpoint 0");
    assert_ends_well(&cluster, job, &app, 4);
}
