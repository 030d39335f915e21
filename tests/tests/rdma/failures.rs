//! A provider that does not open, and a rank that does not answer.

use crate::{IN_USE, STAND_IN, start_four_ranks};
use ckpt_tests::{Cluster, Mpi, Signal, Steps, require};

#[test]
fn a_provider_that_does_not_open_gives_way_to_tcp_at_a_launch_and_at_a_restart() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(2);
    let app = Steps::new(Mpi::Mpich5).with("--steps 2");
    cluster.hold_at(0);
    let mut job =
        cluster.start(&format!("ckpt run --ckpoint-network rdma -genv FI_PROVIDER efa -hosts node1,node2 -n 2 {app}"));
    job.wait_for_stderr("fall back on libfabric's tcp provider (efa: ");
    cluster.checkpoint_at(&mut job, 1);
    cluster.crash(job);
    cluster.release();
    let restarted = cluster.run("restart");
    restarted.assert_stderr("fall back on libfabric's tcp provider").assert_stderr("cannot open the network: efa: ");
    restarted.assert_stderr(IN_USE).assert_resumed_after(1).assert_checksum(&app.checksum(2));
}

#[test]
fn a_job_is_restarted_on_another_provider() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(2);
    let app = Steps::new(Mpi::Mpich5).with("--steps 3 --pattern all --message-kib 100");
    let mut job = start_four_ranks(&cluster, &app.to_string());
    cluster.checkpoint_at(&mut job, 1);
    cluster.crash(job);
    let mut job = cluster.command("restart").env("FI_PROVIDER", "tcp;ofi_rxm").start();
    job.wait_for_stderr("libfabric's tcp;ofi_rxm provider");
    cluster.checkpoint_at(&mut job, 2);
    cluster.crash(job);
    cluster.release();
    cluster.run("restart").assert_stderr(IN_USE).assert_resumed_after(2).assert_checksum(&app.checksum(4));
}

#[test]
fn a_stopped_rank_costs_the_checkpoint_and_not_the_job() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(2);
    let app = Steps::new(Mpi::Mpich5).with("--steps 2");
    cluster.hold_at(1);
    let mut job = cluster.start(&format!("ckpt run {STAND_IN} --ckpoint-timeout 8 -hosts node1,node2 -n 2 {app}"));
    job.wait_for_step(1);
    let rank = cluster.processes_named("steps").pop().unwrap();
    rank.signal(Signal::SIGSTOP);
    let failure = job.try_checkpoint().unwrap_err();
    assert!(failure.contains("rank ") && failure.contains("as it is stopped"), "{failure}");
    rank.signal(Signal::SIGCONT);
    job.checkpoint();
    cluster.release();
    job.wait().assert_checksum(&app.checksum(2));
}
