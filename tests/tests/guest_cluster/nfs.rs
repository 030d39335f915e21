//! What only a second client, or a server with a clock and quotas of its own, can show.

use crate::{PATIENT, cluster, stop};
use ckpt_tests::{GuestOptions, Mpi, Steps};

/// Each rank holds a lock on its output, and the host of the second loses its power.
fn lose_a_host_that_holds_a_lock(nfs_version: &str, kernels: [&'static str; 2], notice: &str) {
    let cluster = cluster();
    let app = Steps::new(Mpi::Mpich4).with("--steps 4 --message-kib 16 --nap-ms 300");
    let [server, client] = cluster.boot_guests(nfs_version, kernels.map(GuestOptions::with_kernel));
    server.hold_at(2);
    let rank = format!("exec 9>>out.$PMI_RANK; flock 9; echo locked >&9; exec {app}");
    let mut job = server
        .start(&format!("ckpt run -hosts guest1,guest2 -n 2 --max-restarts 1 --ckpoint-heartbeat 20 sh -ec '{rank}'"));
    job.wait_for_step(2);
    server.run("ckpt checkpoint").assert_success();
    drop(client);
    job.wait_for_stderr("restarted from checkpoint 0");
    server.run("flock --nonblock out.1 true").assert_code(1);
    server.hold_at(u64::MAX);
    job.wait().assert_checksum(&app.checksum(2)).assert_stderr(notice);
    assert_eq!(server.run("cat out.*").stdout, "locked\nlocked\n");
}

#[test]
fn a_job_on_nfs_4_outlives_a_host_that_holds_a_lock() {
    lose_a_host_that_holds_a_lock("4.2", ["6.12", "5.10"], "");
}

#[test]
fn a_job_on_nfs_3_outlives_a_host_that_holds_a_lock() {
    lose_a_host_that_holds_a_lock("3", ["6.1", "6.12"], "its server keeps a lock on it");
}

/// These share one boot.
#[test]
fn a_client_copes_with_a_rebuilt_program_the_servers_clock_and_a_quota() {
    let cluster = cluster();
    let app = Steps::new(Mpi::None).with("--steps 3 --nap-ms 300");
    let [server, client] = cluster.boot_guests("4.2", ["6.12", "6.1"].map(GuestOptions::with_kernel));

    server.run(&format!("cp {} app; mkdir checkpoints", app.path())).assert_success();
    client.hold_at(1);
    let mut job = client.start(&format!("ckpt run {PATIENT} ./app --steps 3 --nap-ms 300"));
    job.wait_for_step(1);
    server.run("until [ $(stat -c %h app) = 2 ]; do sleep 1; done; rm app; cp /bin/true app").assert_success();
    stop(&client, job);
    client.hold_at(u64::MAX);
    client.run("restart").assert_resumed_after(1).assert_checksum(&app.checksum(1));
    client.run("cmp app /bin/true; rm -r checkpoints").assert_success();

    for shift in ["+2 hours", "-4 hours"] {
        server.root_shell(&format!("date --set '{shift}'"));
        let script =
            "echo one >>log; echo started; until [ -e /tmp/go ]; do sleep 1; done; echo two >>log; echo new >new";
        let mut job =
            client.start(&format!("rm -rf log new /tmp/go checkpoints; ckpt run {PATIENT} sh -ec '{script}'"));
        job.wait_for_stdout("started");
        client.run("ckpt checkpoint; touch /tmp/go").assert_success();
        job.wait().assert_success();
        assert_eq!(client.run("restart; cat log new").assert_success().stdout, "one\ntwo\nnew\n");
    }

    server.root_shell("setquota -u tester 0 20000 0 0 /var/tmp");
    client.hold_at(1);
    let app = app.with("--memory-mib 32");
    let mut job = client.start(&format!("rm -r checkpoints; ckpt run {PATIENT} {app}"));
    job.wait_for_step(1);
    client.run("ckpt checkpoint").assert_code(125).assert_stderr("lack of disk space");
    server.root_shell("setquota -u tester 0 2000000 0 0 /var/tmp");
    client.run("ckpt checkpoint").assert_success();
    client.hold_at(u64::MAX);
    job.wait().assert_checksum(&app.checksum(1));
}
