//! Tests jobs with many hosts, and with many connections.

use ckpt_tests::{Cluster, ClusterOptions, LauncherCosts, Mpi, Steps, program_with, require};
use std::{sync::Mutex, time::Duration};

/// Launches, checkpoints, kills, and restarts with the hosts in the opposite order.
fn launch_checkpoint_and_restart(mpi: Mpi, hosts: usize, ranks: usize, pattern: &str, options: &str) {
    static MACHINE: Mutex<()> = Mutex::new(());
    let _one_at_a_time = MACHINE.lock();
    // All the ranks share this machine's few processors with the launcher, which can starve for a while.
    let deadline = Duration::from_secs(600);
    let timeouts = "--ckpoint-heartbeat 300 --ckpoint-timeout 300";
    let cluster = Cluster::with(hosts, ClusterOptions { without_sshd: true, ..Default::default() });
    let app = Steps::new(mpi).with(&format!("--pattern {pattern} --steps 2 --message-kib 16 --memory-mib 0"));
    let mut lines: Vec<_> = (1..=hosts).map(|node| format!("node{node}:{}\n", ranks / hosts)).collect();
    cluster.write("hosts", lines.concat());
    lines.reverse();
    cluster.write("reversed", lines.concat());

    cluster.hold_at(1);
    let run = format!("ckpt run {timeouts} {options} --launcher-exec test-rsh -f hosts -n {ranks} {app}");
    let mut job = cluster.start(&run).with_deadline(deadline);
    cluster.checkpoint_at(&mut job, 1);
    cluster.crash(job);
    assert_eq!(cluster.list()[0]["ranks"], ranks);

    cluster.release();
    let restarted = cluster.start("restart -f reversed").with_deadline(deadline).wait();
    restarted.assert_checksum(&app.checksum(ranks)).assert_resumed_after(1);
    cluster.assert_nothing_left();
}

#[test]
fn a_job_of_256_ranks_on_64_hosts() {
    let drowsy = program_with("drowsy", Mpi::None, &["-shared", "-fPIC"]);
    let options = format!("-genv LD_PRELOAD {drowsy} --mca mpi_yield_when_idle 1");
    // Of the libraries, this one needs the least memory for a rank.
    launch_checkpoint_and_restart(Mpi::OpenMpi4, 64, 256, "ring", &options);
}

#[test]
fn a_job_of_32_ranks_connected_all_to_all() {
    require!(Mpi::Mpich5);
    launch_checkpoint_and_restart(Mpi::Mpich5, 8, 32, "all", "");
}

#[test]
fn the_launchers_traffic_and_memory_grow_no_faster_than_the_nodes() {
    let measure = |nodes| LauncherCosts::measure(nodes, env!("CARGO_BIN_EXE_light-proxies").as_ref());
    for (few, many) in measure(100).into_iter().zip(measure(1000)) {
        // Heartbeats add to the bytes for as long as a phase takes, which is long on a busy machine.
        assert!(many.bytes < 30 * few.bytes && many.memory_bytes < 12 * few.memory_bytes, "{few:?} {many:?}");
    }
}

#[test]
fn proxies_pass_broadcasts_on_and_do_without_that_where_a_firewall_forbids_it() {
    let cluster = Cluster::with(20, ClusterOptions { without_sshd: true, ..Default::default() });
    let run = || cluster.run("ckpt run -v --no-ckpoint --launcher-exec test-rsh -hosts 'node[1-20]' -n 20 echo ran");
    let outcome = run();
    outcome.assert_success().assert_stderr("has come from another proxy");
    assert_eq!(outcome.stdout, "ran\n".repeat(20));

    let head = cluster.head().ipv4();
    for node in 1..=20 {
        cluster.host(&format!("node{node}")).root_shell(&format!(
            "nft add table ip only_head; nft add chain ip only_head input '{{ type filter hook input priority 0; }}'
            nft add rule ip only_head input ip saddr != {head} tcp flags syn drop"
        ));
    }
    let outcome = run();
    outcome.assert_success().assert_stderr("broadcasts no longer come from another proxy");
    assert_eq!(outcome.stdout, "ran\n".repeat(20));
}
