//! Restarts on an older kernel and an older processor.

use crate::{PATIENT, cluster, stop};
use ckpt_tests::{GuestOptions, Mpi, Steps};

#[test]
fn an_older_host_takes_a_job_with_a_baseline_and_refuses_others_before_any_file_changes() {
    let cluster = cluster();
    let app = Steps::new(Mpi::Mpich4).with("--steps 3 --message-kib 16 --nap-ms 300");
    let options = [GuestOptions { kernel: "6.12", cpu: "Haswell" }, GuestOptions { kernel: "5.10", cpu: "Nehalem" }];
    let [newer, older] = cluster.boot_guests("4.2", options);
    let save = |options: &str| {
        newer.hold_at(1);
        let rank = format!("exec 9>log; echo before >&9; exec {app}");
        let mut job = newer.start(&format!("rm -rf checkpoints; ckpt run {PATIENT} {options} -n 2 sh -c '{rank}'"));
        job.wait_for_step(1);
        stop(&newer, job);
        older.hold_at(u64::MAX);
    };

    save("");
    older
        .run("echo after >>log; restart -hosts guest2")
        .assert_code(125)
        .assert_stderr("its CPU lacks")
        .assert_stderr("--ckpoint-cpu");
    assert_eq!(older.run("cat log").stdout, "before\nafter\n");
    older
        .run("ckpt run --ckpoint-prefix other --ckpoint-cpu x86-64-v3 true")
        .assert_code(125)
        .assert_stderr("its CPU is below");

    // Two nodes have connections between them.
    save("--ckpoint-cpu x86-64-v2 -launcher fork -hosts one,two");
    older.hold_at(2);
    let mut job = older.start("restart -hosts guest2");
    job.wait_for_step(2);
    stop(&older, job);
    older.hold_at(u64::MAX);
    older.run("restart").assert_resumed_after(2).assert_checksum(&app.checksum(2));

    let report = older.run("ckpt doctor -hosts guest1,guest2");
    report.assert_success().assert_stdout("x86-64-v2").assert_stdout("ptrace-rseq");
}
