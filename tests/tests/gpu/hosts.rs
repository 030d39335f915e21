//! Restarts on other GPUs and other hosts, and the doctor's look at a host.

use crate::{GIB, GpuCluster};
use ckpt_tests::HostOptions;

/// Returns the host's restores in order of rank, and forgets its calls.
fn restores(cluster: &GpuCluster, host: &str) -> Vec<String> {
    let mut calls = cluster.take_calls(host);
    calls.retain(|line| line.starts_with("restore"));
    calls.sort();
    calls
}

#[test]
fn a_restart_follows_cuda_visible_devices_on_this_host_and_on_another() {
    let cluster = GpuCluster::new(1);
    let checksum = cluster.checksum(1);
    let mut job = cluster.launch("-genv CUDA_VISIBLE_DEVICES 0", "", 1);
    job.checkpoint();
    cluster.crash(job);
    cluster.take_calls("head");

    let mut job = cluster.command("restart").env("CUDA_VISIBLE_DEVICES", "1").start();
    cluster.checkpoint_at(&mut job, 2);
    cluster.crash(job);
    assert_eq!(restores(&cluster, "head"), ["restore 0 on 11"; 2]);

    cluster.release();
    for (visible, restore) in [("0", "restore 0 on 20"), ("GPU-1515", "restore 0 on 21")] {
        let restart = cluster.command("restart -hosts node1").env("CUDA_VISIBLE_DEVICES", visible).run();
        restart.assert_resumed_after(2).assert_checksum(&checksum);
        assert_eq!(restores(&cluster, "node1"), [restore]);
    }
}

#[test]
fn two_nodes_fit_on_one_host_only_if_its_gpus_hold_both() {
    let cluster = GpuCluster::new(2);
    let checksum = cluster.checksum(4);
    let mut job = cluster.launch("-hosts node1:2,node2:2", "", 1);
    job.checkpoint();
    cluster.crash(job);
    cluster.release();
    cluster.set("head", "devices", &format!("10 H100 {}\n11 H100 {GIB}", 12 << 20));
    let refused = cluster.run("restart -hosts head:4");
    refused.assert_code(125).assert_stderr("need 16.0 MiB on GPU 0, and it has 12.0 MiB free");
    cluster.set("head", "devices", &format!("10 H100 {GIB}\n11 H100 {GIB}"));
    cluster.run("restart -hosts head:4").assert_resumed_after(1).assert_checksum(&checksum);
    assert_eq!(
        restores(&cluster, "head"),
        ["restore 0 on 10", "restore 1 on 11", "restore 2 on 10", "restore 3 on 11"]
    );
}

#[test]
fn ranks_move_to_a_host_of_the_job_only_if_its_gpus_hold_those_that_stay_too() {
    let cluster = GpuCluster::new(2);
    let checksum = cluster.checksum(4);
    let mut job = cluster.launch("-hosts node1:2,node2:2", "", 1);
    cluster.set("node1", "devices", &format!("20 H100 {}\n21 H100 {GIB}", 12 << 20));
    let refused = cluster.run("ckpt move node2 node1");
    refused.assert_code(125).assert_stderr("need 16.0 MiB on GPU 0").assert_stderr("the job goes on");
    cluster.set("node1", "devices", &format!("20 H100 {GIB}\n21 H100 {GIB}"));
    cluster.take_calls("node1");
    cluster.run("ckpt move node2 node1").assert_success();
    assert_eq!(
        restores(&cluster, "node1"),
        ["restore 0 on 20", "restore 1 on 21", "restore 2 on 20", "restore 3 on 21"]
    );
    cluster.release();
    job.wait().assert_checksum(&checksum);
}

#[test]
fn a_host_whose_gpus_or_driver_differ_is_refused_before_anything_is_restored() {
    let cluster = GpuCluster::new(1);
    let checksum = cluster.checksum(2);
    let mut job = cluster.launch("-n 2", "", 1);
    job.checkpoint();
    cluster.crash(job);
    cluster.release();

    cluster.add_host("bare", HostOptions::default());
    cluster.run("restart -hosts bare:2").assert_code(125).assert_stderr("bare").assert_stderr("this host has none");
    for (version, devices, cause) in [
        ("580.1.2", format!("20 A100 {GIB}\n21 H100 {GIB}"), "was an H100, not an A100"),
        ("580.1.2", format!("20 H100 {GIB}"), "could open 2 GPUs, and it offers 1"),
        ("590.4", format!("20 H100 {GIB}\n21 H100 {GIB}"), "driver (590.4) is not the checkpoint's (580.1.2)"),
    ] {
        cluster.set("node1", "version", version);
        cluster.set("node1", "devices", &devices);
        let refused = cluster.run("restart --dry-run -hosts node1:2");
        refused.assert_code(125).assert_stderr(cause).assert_stderr("--ckpoint-accept gpu");
    }
    assert_eq!(restores(&cluster, "node1"), [""; 0]);
    let forced = cluster.run("restart -hosts node1:2 --ckpoint-accept gpu");
    forced.assert_stderr("restarting by force").assert_resumed_after(1).assert_checksum(&checksum);
}

#[test]
fn where_the_driver_reports_no_process_all_memory_in_use_is_taken_for_the_jobs() {
    let cluster = GpuCluster::new(0);
    cluster.set("head", "padding", "hidden");
    let mut job = cluster.launch("", "", 1);
    job.checkpoint();
    job.wait_for_stderr("does not report the ranks' GPU memory");
    cluster.crash(job);
    cluster.set("head", "devices", &format!("10 A100 {GIB}\n11 A100 {GIB}"));
    cluster.run("restart").assert_code(125).assert_stderr("GPU 0 was an H100");
}

#[test]
fn a_driver_before_580_restarts_on_another_host_only_in_the_same_positions() {
    let cluster = GpuCluster::new(1);
    let checksum = cluster.checksum(1);
    for host in ["head", "node1"] {
        cluster.set(host, "version", "570.86");
    }
    let mut job = cluster.launch("", "", 1);
    job.checkpoint();
    cluster.crash(job);
    cluster.release();
    let refused = cluster.command("restart -hosts node1").env("CUDA_VISIBLE_DEVICES", "1").run();
    refused.assert_code(125).assert_stderr("only drivers from 580 on");
    cluster.run("restart -hosts node1").assert_resumed_after(1).assert_checksum(&checksum);
}

#[test]
fn the_doctor_tries_each_hosts_gpu() {
    let cluster = GpuCluster::new(3);
    cluster.set("node2", "restore.0", "801");
    cluster.host("node3").root_shell("rm /dev/nvidiactl");
    let report = cluster.with_driver("ckpt doctor --json -hosts node1,node2,node3").run().assert_code(1).json();
    let gpu_checks: Vec<_> = report["checks"].as_array().unwrap().iter().filter(|row| row["check"] == "gpu").collect();
    let expected = [("ok", "on a GPU"), ("failed", "CUDA_ERROR_NOT_SUPPORTED"), ("warning", "AMD")];
    assert_eq!(gpu_checks.len(), expected.len());
    for (check, (status, words)) in gpu_checks.into_iter().zip(expected) {
        assert!(check["status"] == status && check["detail"].as_str().unwrap().contains(words), "{check}");
    }
    assert_eq!(restores(&cluster, "node1"), ["restore 0 on 20"; 2]);
    cluster.assert_nothing_left();
}
