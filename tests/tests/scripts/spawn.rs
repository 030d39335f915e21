//! `MPI_Comm_spawn`, with each library that has it.

use crate::{HOSTS, script};
use ckpt_tests::{Cluster, Mpi, program, require, tools};

fn spawns_across_hosts_and_is_restarted(mpi: Mpi) {
    let cluster = Cluster::new(4);
    let app = program("spawner", mpi);
    let run = |arguments: &str| cluster.run(&format!("ckpt run {HOSTS} {arguments}"));
    run(&format!("-n 1 {app} 1"))
        .assert_success()
        .assert_stdout("0 (plain) on node1")
        .assert_stdout("1 (plain) on node2");
    run(&format!("-n 3 {app} 1 multiple"))
        .assert_success()
        .assert_stdout("0 (multiple) on node2")
        .assert_stdout("1 (second) on node1");
    run(&format!("--no-ckpoint -n 1 {app} 1 node2")).assert_success().assert_stdout("0 (node2) on node2");
    run(&format!("-n 1 {app} 1 abort")).assert_code(42).assert_stderr("in a spawned world");
    assert!(!run(&format!("-n 1 {app} 1 missing")).assert_stderr("cannot run ./missing").status.success());
    script(&cluster, HOSTS, &format!("mpiexec -n 2 {app} 1")).run().assert_success().assert_stdout("step 1 done");
    cluster.assert_nothing_left();

    cluster.hold_at(0);
    let mut job = cluster.start(&format!("ckpt run {HOSTS} -n 2 {app} 3"));
    cluster.checkpoint_at(&mut job, 1);
    cluster.crash(job);
    cluster.release();
    cluster.run("restart -hosts node3,node4").assert_success().assert_resumed_after(1);
    cluster.assert_nothing_left();
}

#[test]
fn mpich_3() {
    require!(Mpi::Mpich3);
    spawns_across_hosts_and_is_restarted(Mpi::Mpich3);
}

#[test]
fn mpich_5() {
    require!(Mpi::Mpich5);
    spawns_across_hosts_and_is_restarted(Mpi::Mpich5);
}

#[test]
fn open_mpi_4() {
    spawns_across_hosts_and_is_restarted(Mpi::OpenMpi4);
}

#[test]
fn open_mpi_5() {
    require!(Mpi::OpenMpi5);
    spawns_across_hosts_and_is_restarted(Mpi::OpenMpi5);
}

#[test]
fn a_pool_of_mpi4py_futures_is_restarted_on_other_hosts() {
    require!(Mpi::Mpich5);
    let checksum: u64 = (1..=4).flat_map(|step| 0..20 * step).map(|number| number * number).sum();
    for python in [tools::folder().join("mpich5/bin/python"), "/usr/bin/python3".into()] {
        let cluster = Cluster::new(4);
        cluster.install(tools::checkout().join("tests/programs/futures.py"), "sums.py");
        cluster.hold_at(0);
        let mut job = cluster.start(&format!("ckpt run {HOSTS} -usize 3 -n 1 {} sums.py", python.display()));
        cluster.checkpoint_at(&mut job, 2);
        assert!(cluster.host("node2").processes().iter().any(|process| process.name.starts_with("python")));
        cluster.crash(job);
        cluster.release();
        cluster.run("restart -hosts node3,node4").assert_resumed_after(2).assert_checksum(&checksum.to_string());
    }
}

#[test]
fn a_lone_mpich_process_in_a_script_spawns_or_is_told_how_to() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(0);
    let app = program("spawner", Mpi::Mpich5);
    let with_hydra = format!("PATH={}:$PATH {app} 1", tools::folder().join("mpich5/bin").display());
    script(&cluster, "", &with_hydra).run().assert_success().assert_stdout("step 1 done");
    script(&cluster, "", &format!("{app} 1")).run().assert_code(137).assert_stderr("mpiexec -n 1");
}
