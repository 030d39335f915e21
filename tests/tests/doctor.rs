//! Runs `ckpt doctor` on sound hosts, and on hosts with each fault that it should find.

use ckpt_tests::{Cluster, Mpi, Outcome, Signal, Steps};
use std::fs;

/// Returns the status and the detail of the one check with this host or name.
#[track_caller]
fn finding(outcome: &Outcome, subject: &str) -> (String, String) {
    let report = outcome.json();
    let checks = report["checks"].as_array().unwrap();
    let check = checks.iter().find(|check| check["host"] == subject || check["check"] == subject).unwrap();
    (check["status"].as_str().unwrap().into(), check["detail"].as_str().unwrap().into())
}

#[track_caller]
fn assert_failed(outcome: &Outcome, subject: &str, cause: &str) {
    let (status, detail) = finding(outcome.assert_code(1), subject);
    assert!(status == "failed" && detail.contains(cause), "{status}: {detail}");
}

#[test]
fn sound_hosts_pass_and_nothing_stays_behind() {
    let cluster = Cluster::new(2);
    cluster.write("hosts", "node1:2\nnode2\nnode1\n");
    // A job's own settings must not upset the trials.
    let outcome = cluster.command("ckpt doctor -f hosts --json").env("HYDRA_CKPOINT_NUM", "7").run();
    assert_eq!(outcome.assert_success().json()["ok"], true);
    for subject in ["prefix", "node1", "node2", "network"] {
        assert_eq!(finding(&outcome, subject).0, "ok");
    }
    assert!(finding(&outcome, "space").1.contains("is free"));
    cluster.assert_nothing_left();
    assert_eq!(fs::read_dir(cluster.path("")).unwrap().count(), 1);
}

#[test]
fn a_host_that_forbids_user_namespaces_is_named_and_the_others_pass() {
    let cluster = Cluster::new(2);
    // For node2, this stand-in for ssh runs the proxy in a user namespace that may have no children.
    let rsh = r#"#!/bin/sh
        while [ "${1#node}" = "$1" ]; do shift; done
        [ "$1" = node1 ] && exec ssh "$@"
        shift
        exec unshare --map-current-user --keep-caps sh -c "echo 0 >/proc/sys/user/max_user_namespaces && $*"
    "#;
    cluster.script("rsh", rsh);
    let outcome = cluster.run("ckpt doctor -hosts node1,node2 --launcher-exec ./rsh --json");
    assert_failed(&outcome, "node2", "user namespace");
    assert_eq!(finding(&outcome, "node1").0, "ok");
}

#[test]
fn a_missing_criu_and_one_that_only_starts_are_both_found() {
    let cluster = Cluster::new(0);
    assert_failed(&cluster.run("ckpt doctor --json --criu ./none"), "head", "setup-criu");
    cluster.script("criu", "#!/bin/sh\necho 'Version: 4.2.1'\n");
    assert_failed(&cluster.run("ckpt doctor --json --criu ./criu"), "head", "CRIU");
    cluster.assert_nothing_left();
}

#[test]
fn a_prefix_that_is_unshared_unwritable_or_full_is_found() {
    let cluster = Cluster::new(1);
    let unshared = cluster.command("ckpt doctor --json -hosts node1 --ckpoint-prefix").arg(cluster.local_disk()).run();
    assert_failed(&unshared, "node1", "share");
    cluster
        .run("ckpt doctor --ckpoint-prefix /usr/p")
        .assert_code(1)
        .assert_stdout("prefix  FAILED   cannot write in /usr");
    cluster.small_disk("small", 64 << 10);
    assert_failed(&cluster.run("ckpt doctor --json --ckpoint-prefix small/p"), "space", "ckpt prune");
}

#[test]
fn a_host_that_forbids_ptrace_is_told_so_and_not_to_get_another_criu() {
    let without_ptrace = "import ctypes, os, struct
# A seccomp filter: load the call's number; answer ptrace with EPERM; allow the rest.
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 101), (6, 0, 0, 0x50001), (6, 0, 0, 0x7fff0000)]
program, libc = ctypes.create_string_buffer(b''.join(struct.pack('HBBI', *rule) for rule in rules)), ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0 and libc.prctl(22, 2, struct.pack('HP', 4, ctypes.addressof(program))) == 0
os.execvp('ckpt', ['ckpt', 'doctor', '--json'])";
    let cluster = Cluster::new(0);
    let outcome = cluster.command("python3 -c").arg(without_ptrace).run();
    assert_failed(&outcome, "head", "forbids ptrace");
    assert!(!outcome.stdout.contains("setup-criu"));
}

#[test]
fn an_interrupted_doctor_removes_its_trial_prefixes() {
    let cluster = Cluster::new(1);
    cluster.script("stuck-ssh", "#!/bin/sh\ntouch started\nexec sleep 1000\n");
    let mut doctor = cluster.start("ckpt doctor -hosts node1 --launcher-exec ./stuck-ssh --json");
    doctor.wait_for("the stand-in for ssh", |_| cluster.path("started").exists().then_some(()));
    doctor.signal(Signal::SIGINT);
    assert_failed(&doctor.wait(), "node1", "interrupted");
    let mut left: Vec<_> = fs::read_dir(cluster.path("")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    left.sort();
    assert_eq!(left, ["started", "stuck-ssh"]);
}

#[test]
fn each_lacking_feature_is_named_with_its_cost() {
    let cluster = Cluster::new(0);
    let outcome = cluster.command("ckpt doctor").env("CKPT_DISABLE_KERNEL_FEATURES", "pidfd-getfd,pagemap-scan").run();
    outcome.assert_success().assert_stdout("no pidfd-getfd on every host: ").assert_stdout("makes pauses longer");
}

#[test]
fn the_users_own_program_is_tried() {
    let cluster = Cluster::new(2);
    let doctor = |program: &str| cluster.run(&format!("ckpt doctor --json -hosts node1,node2 --run-for 1 {program}"));
    cluster.hold_at(1);
    assert_eq!(finding(doctor(Steps::new(Mpi::OpenMpi4).path()).assert_success(), "program").0, "ok");
    assert!(finding(&doctor("true"), "program").1.contains("ended before its checkpoint"));
    let unsaveable = "python3 -c 'import time; namespace = open(\"/proc/self/ns/net\"); time.sleep(999)'";
    assert_failed(&doctor(unsaveable), "program", "cannot be saved");
    cluster.assert_nothing_left();
}
