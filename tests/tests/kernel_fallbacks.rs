//! Checkpoints on kernels that lack an optional feature, which `CKPT_DISABLE_KERNEL_FEATURES` pretends.

use ckpt_tests::{Cluster, Mpi, Outcome, Steps, program};

/// Checkpoints and restarts a job that has one large area of memory, and returns the outcome of its first run.
fn checkpoint_and_restart_without(features: &str) -> Outcome {
    let cluster = Cluster::new(0);
    let app = Steps::new(Mpi::None).with("--memory-mib 48");
    let command = |line: &str| cluster.command(line).env("CKPT_DISABLE_KERNEL_FEATURES", features);
    cluster.hold_at(2);
    let mut job = command(&format!("ckpt run -v {app}")).start();
    job.wait_for_step(2);
    job.checkpoint();
    cluster.release();
    let first_run = job.wait();
    first_run.assert_checksum(&app.checksum(1));
    command("restart").run().assert_resumed_after(2).assert_checksum(&app.checksum(1));
    first_run
}

#[test]
fn without_pagemap_scan_pages_are_listed_by_their_entries() {
    checkpoint_and_restart_without("pagemap-scan").assert_stderr("doing without the kernel's pagemap-scan");
}

#[test]
fn a_job_is_saved_without_the_other_optional_features() {
    checkpoint_and_restart_without("pagemap-scan-guard,syscall-number-marks,ptrace-rseq")
        .assert_stderr("doing without the kernel's ptrace-rseq");
}

#[test]
fn without_a_way_to_choose_ids_system_v_objects_still_get_theirs() {
    let cluster = Cluster::new(0);
    let app = program("holds/ipc", Mpi::None);
    cluster.hold_at(1);
    let mut job = cluster.start(&format!("ckpt run {app} system_v_semaphores"));
    job.wait_for_step(1);
    job.checkpoint();
    cluster.crash(job);
    cluster.release();
    let restarted = cluster.command("restart -v").env("CKPT_DISABLE_KERNEL_FEATURES", "ipc-next-id").run();
    restarted.assert_success().assert_stderr("doing without the kernel's ipc-next-id");
}

#[test]
fn without_pidfd_getfd_connections_between_nodes_still_come_back() {
    let cluster = Cluster::new(0);
    let app = Steps::new(Mpi::OpenMpi4).with("--pattern all");
    let command = |line: &str| cluster.command(line).env("CKPT_DISABLE_KERNEL_FEATURES", "pidfd-getfd");
    cluster.hold_at(0);
    let mut job = command(&format!("ckpt run -v -launcher fork -hosts one:2,two -n 3 {app}")).start();
    cluster.checkpoint_at(&mut job, 2);
    cluster.release();
    job.wait().assert_checksum(&app.checksum(3)).assert_stderr("doing without the kernel's pidfd-getfd");
    command("restart").run().assert_resumed_after(2).assert_checksum(&app.checksum(3));
}

#[test]
fn a_kernel_without_a_required_feature_is_refused_at_launch_by_name() {
    let cluster = Cluster::new(0);
    for feature in ["checkpoint-restore", "time-namespaces"] {
        let run = |line: &str| cluster.command(line).env("CKPT_DISABLE_KERNEL_FEATURES", feature).run();
        let refused = run("ckpt run echo ran");
        refused.assert_code(125).assert_stderr(&format!("its kernel lacks {feature}")).assert_stderr("--no-ckpoint");
        assert!(refused.stdout.is_empty() && !refused.stderr.contains("setup-criu"));
        run("ckpt run --no-ckpoint echo ran").assert_success().assert_stdout("ran");
    }
}

#[test]
fn a_kernel_is_refused_only_for_what_the_job_uses() {
    let cluster = Cluster::new(0);
    let script = "import mmap, sys
if sys.argv[1] == 'droppable':
    area = mmap.mmap(-1, 4096, flags=0x08)  # MAP_DROPPABLE
print('started', flush=True)
sys.stdin.read()";
    for (prefix, status) in [("plain", 0), ("droppable", 125)] {
        let run = cluster.command(&format!("ckpt run --ckpoint-prefix {prefix} python3 -c")).args([script, prefix]);
        let mut job = run.stdin(std::process::Stdio::piped()).start();
        job.wait_for_stdout("started");
        job.checkpoint();
        cluster.crash(job);
        let restart = cluster.command(&format!("restart --ckpoint-prefix {prefix}"));
        let restarted = restart.env("CKPT_DISABLE_KERNEL_FEATURES", "droppable-memory,guard-regions").run();
        assert_eq!(restarted.assert_code(status).stderr.contains("its kernel lacks droppable-memory"), status != 0);
    }
}
