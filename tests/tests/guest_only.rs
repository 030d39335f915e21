//! Tests that change the whole machine or need its NUMA nodes. `scripts/test-guests.sh` runs them as a guest's root.

use ckpt_tests::{Cluster, ClusterOptions, Job, Mpi, Slurm, SlurmRelease, Steps, program};
use std::fs;

const SCOPE: &str = "/proc/sys/kernel/yama/ptrace_scope";

fn cluster() -> Cluster {
    assert!(std::env::var_os("CKPT_GUEST_PROGRAMS").is_some(), "this must run in a guest: see tests/guest/boot.sh");
    Cluster::with(0, ClusterOptions { without_sshd: true, ..Default::default() })
}

fn crash_at(cluster: &Cluster, step: u64, mut job: Job) {
    cluster.checkpoint_at(&mut job, step);
    cluster.crash(job);
    cluster.release();
}

fn start(cluster: &Cluster, line: &str) -> Job {
    cluster.hold_at(0);
    cluster.start(line)
}

#[test]
fn a_program_on_overlayfs_that_resets_its_environment() {
    let cluster = cluster();
    let app = Steps::new(Mpi::None).with("--steps 3");
    cluster.mkdir("lower");
    cluster.install(app.path(), "lower/app");
    let work = cluster.path("");
    cluster.head().root_shell(&format!(
        "cd {work:?}; mkdir -m 755 upper merged; mount -t tmpfs -o mode=755 tmpfs upper; mkdir -m 755 upper/files upper/work
        mount -t overlay -o lowerdir=lower,upperdir=upper/files,workdir=upper/work overlay merged"
    ));
    crash_at(&cluster, 2, start(&cluster, "ckpt run env -i merged/app --steps 3"));
    cluster.run("restart").assert_resumed_after(2).assert_checksum(&app.checksum(1));
}

#[test]
fn ranks_read_each_others_memory_after_a_move_to_yama() {
    let cluster = cluster();
    fs::write(SCOPE, "0").unwrap();
    crash_at(
        &cluster,
        1,
        start(&cluster, &format!("ckpt run {} sibling_reads_sibling", program("holds/peek", Mpi::None))),
    );
    fs::write(SCOPE, "1").unwrap();
    let restarted = cluster.run("restart");
    fs::write(SCOPE, "0").unwrap();
    restarted.assert_success().assert_resumed_after(1);
}

#[test]
fn a_host_whose_pids_end_below_the_jobs_is_refused() {
    const PID_MAX: &str = "/proc/sys/kernel/pid_max";
    let cluster = cluster();
    let app = Steps::new(Mpi::None).with("--steps 2");
    crash_at(&cluster, 1, start(&cluster, &format!("ckpt run {app}")));
    let usual = fs::read(PID_MAX).unwrap();
    fs::write(PID_MAX, "1001").unwrap();
    let refused = cluster.run("restart");
    fs::write(PID_MAX, usual).unwrap();
    refused.assert_code(125).assert_stderr("kernel.pid_max is 1001");
}

/// These are slow, and only the longer script runs them.
mod long {
    use super::*;
    use ckpt_tests::flow::{FatTree, TreeOptions};

    #[test]
    fn the_kernels_open_vswitch_routes_by_flow_tags() {
        let cluster = Cluster::with(2, ClusterOptions { without_sshd: true, ..Default::default() });
        let tree = FatTree::new(&cluster, 2, TreeOptions { is_in_kernel: true, ..Default::default() });
        tree.install_taggers();
        let _controller = tree.start_controller("primitives.default = { module = 'pin', spine = 'spine2' }");
        let app = Steps::new(Mpi::OpenMpi4).with("--steps 4 --message-kib 4096");
        let line = format!("ckpt run --no-ckpoint --flow-tags --launcher-exec test-rsh -hosts node1,node2 {app}");
        let [first, second] = tree.spine_bytes_during(|| {
            assert!(!cluster.run(&line).assert_checksum(&app.checksum(2)).stderr.contains("DSCP"));
        });
        assert!(second > 32 << 20 && first < second / 100, "{first} and {second} bytes");
    }

    #[test]
    fn ranks_that_read_each_others_memory_are_refused_by_a_host_that_forbids_it() {
        let cluster = cluster();
        let app = Steps::new(Mpi::Mpich4).with("--steps 2 --nap-ms 200");
        fs::write(SCOPE, "0").unwrap();
        crash_at(&cluster, 1, start(&cluster, &format!("ckpt run -n 2 {app}")));
        fs::write(SCOPE, "2").unwrap();
        let refused = cluster.run("restart");
        fs::write(SCOPE, "0").unwrap();
        refused.assert_code(125).assert_stderr("forbids cross-memory attach");
    }

    #[test]
    fn slurm_with_cgroup_v2_signals_the_job_and_limits_its_memory() {
        let app = Steps::new(Mpi::None).with("--steps 2 --memory-mib 64 --nap-ms 500");
        for release in [SlurmRelease::Installed, SlurmRelease::Newest] {
            let cluster = Cluster::with(3, ClusterOptions { without_sshd: true, ..Default::default() });
            let slurm = Slurm::start_with(&cluster, release, "");
            cluster.script("job.sh", &format!("#!/bin/sh\nckpt run --resume {app}\necho status $?\n"));
            cluster.hold_at(1);
            let job = slurm.submit("--mem=200M job.sh");
            slurm.wait_for_output(job, "step 1 done");
            cluster.run("ckpt checkpoint").assert_success();
            slurm.ask(&format!("scancel --signal=TERM {job}"));
            slurm.wait_for_output(job, "status 75");
            cluster.release();
            slurm.wait_for_output(slurm.submit("--mem=70M job.sh"), "of memory, and it has");
            slurm.wait_for_output(slurm.submit("--mem=200M job.sh"), &format!("checksum {}", app.checksum(1)));
        }
    }
}

#[test]
fn a_memory_binding_follows_the_job_to_the_other_numa_node() {
    let cluster = cluster();
    let command = cluster.command("taskset -c 0 ckpt run numactl --membind 0 sh -c");
    let mut job = command.arg("echo started; read -r line; numactl --show").stdin(std::process::Stdio::piped()).start();
    job.wait_for_stdout("started");
    job.checkpoint();
    cluster.crash(job);
    cluster.run("taskset -c 1 restart").assert_success().assert_stdout("membind: 1 \n");
}

/// The guest serves a folder to itself, and the job has its prefix and its output there.
fn a_job_on_nfs(version: &str) {
    let cluster = cluster();
    let mounted = cluster.mkdir("nfs");
    let exported = cluster.mkdir("exported");
    let programs = std::env::var("CKPT_GUEST_PROGRAMS").unwrap();
    let head = cluster.head();
    head.root_shell(&format!(
        "set -- {programs} head {exported:?} {mounted:?} {version}\n{}",
        include_str!("../guest/nfs.sh")
    ));
    head.mark_processes_as_services();

    let script = "exec 3>>nfs/log 4<>nfs/unlinked; rm nfs/unlinked; flock 3; echo one >&3; echo kept >&4
        echo started; read -r line || true; echo two >&3; cat nfs/log /proc/self/fd/4";
    let prefix = "--ckpoint-prefix nfs/checkpoints";
    let command = cluster.command(&format!("ckpt run {prefix} sh -ec")).arg(script);
    let mut job = command.stdin(std::process::Stdio::piped()).start();
    job.wait_for_stdout("started");
    job.checkpoint();
    job.close_stdin();
    let uninterrupted = job.wait().assert_success().stdout.replace("started\n", "");
    assert_eq!(uninterrupted, "one\ntwo\nkept\n");
    assert_eq!(cluster.run(&format!("restart {prefix}")).assert_success().stdout, uninterrupted);
    head.root_shell(&format!("umount {mounted:?}; echo 0 >/proc/fs/nfsd/threads"));
}

#[test]
fn a_job_on_nfs_3() {
    a_job_on_nfs("3");
}

#[test]
fn a_job_on_nfs_4() {
    a_job_on_nfs("4.2");
}
