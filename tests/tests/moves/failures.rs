//! Moves that fail. The job must go on where it was.

use crate::{FOUR_RANKS, assert_ends_well, go_to, move_ranks, start};
use ckpt_abi::paths::WORK;
use ckpt_tests::{Cluster, HostOptions, Mpi, Steps, tools, wait_until};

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
    // The new host's CRIU can be made to wait once its trial is over, so that no move succeeds before the host has died.
    let wait = format!("while [ -e /tmp/wait ] && [ -e {WORK}/images/core-1000.img ]; do sleep 0.05; done");
    let criu = cluster.script("criu", &format!("#!/bin/sh\n{wait}\nexec {} \"$@\"\n", tools::criu().display()));
    let mut job = start(&cluster, &format!("--criu {} {FOUR_RANKS}", criu.display()), &app);
    for (step, name) in (3..).zip(["Introduce", "CopyAhead", "HandOver", "Arrive"]) {
        let new_host = cluster.add_host("new", HostOptions::default());
        std::fs::write(new_host.path("/tmp/wait"), "").unwrap();
        let earlier = job.stderr().matches(&format!("move: {name}")).count();
        let mut command = cluster.start("ckpt move node2 new");
        job.wait_for(name, |job| (job.stderr().matches(&format!("move: {name}")).count() > earlier).then_some(()));
        new_host.kill();
        command.wait().assert_code(125).assert_stderr("the job goes on");
        cluster.remove_host("new");
        go_to(&cluster, &mut job, step);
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
