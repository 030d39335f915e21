//! Tests each MPI library under `ckpt`: how it is detected, how it moves, and what it gets from its process manager.

use ckpt_tests::{Cluster, HostOptions, Mpi, Outcome, Steps, for_each_library, program, require, tools};

const FOUR_RANKS: &str = "ckpt run -hosts node1:2,node2:2 -n 4";

fn sorted_lines(outcome: &Outcome) -> Vec<&str> {
    let mut lines: Vec<_> = outcome.assert_success().stdout.lines().collect();
    lines.sort_unstable();
    lines
}

/// Replaces both nodes with two in another subnet, and restarts the job there.
fn restart_elsewhere(cluster: &Cluster) -> Outcome {
    cluster.assert_nothing_left();
    for (old, new) in [("node1", "far1"), ("node2", "far2")] {
        cluster.remove_host(old);
        cluster.add_host(new, HostOptions { subnet: 7, ..HostOptions::default() });
    }
    cluster.release();
    cluster.run("restart -hosts far1:2,far2:2")
}

/// Takes two checkpoints of a program that prints as `steps` does, and restarts it from the second.
fn move_job(cluster: &Cluster, command: &str) -> Outcome {
    cluster.hold_at(1);
    let mut job = cluster.start(&format!("{FOUR_RANKS} {command}"));
    job.wait_for_step(1);
    job.checkpoint();
    cluster.hold_at(2);
    job.wait_for_step(2);
    job.checkpoint();
    job.kill();
    let restarted = restart_elsewhere(cluster);
    restarted.assert_resumed_after(2);
    restarted
}

fn moves_to_other_hosts(mpi: Mpi) {
    let app = Steps::new(mpi).with("--pattern mixed");
    move_job(&Cluster::new(2), &app.to_string()).assert_checksum(&app.checksum(4));
}

fn mpi4py_moves_to_other_hosts(python: &str) {
    let cluster = Cluster::new(2);
    cluster.install(tools::checkout().join("tests/programs/diffusion.py"), "diffusion.py");
    let undisturbed = cluster.run(&format!("{FOUR_RANKS} --no-ckpoint {python} diffusion.py"));
    let checksum = undisturbed.assert_stdout(" of 4 ranks").stdout.split_once("checksum ").unwrap().1.trim();
    move_job(&cluster, &format!("{python} diffusion.py")).assert_checksum(checksum);
}

/// Some ranks are in `MPI_Init`, and so in a barrier or fence, when the job is saved.
fn moves_during_init(mpi: Mpi) {
    let cluster = Cluster::new(2);
    cluster.hold_at(0);
    let mut job = cluster.start(&format!("{FOUR_RANKS} {} late", program("manager", mpi)));
    job.wait_for_stdout("waiting");
    job.checkpoint();
    job.kill();
    assert_eq!(restart_elsewhere(&cluster).assert_success().stdout.matches("sum 6").count(), 4);
}

fn names_outlive_a_restart(mpi: Mpi) {
    let cluster = Cluster::new(2);
    cluster.hold_at(0);
    let mut job = cluster.start(&format!("{FOUR_RANKS} {} names", program("manager", mpi)));
    job.wait_for_stdout("published: ");
    job.checkpoint();
    assert_eq!(job.kill().stdout, "before: not found\npublished: atlantic\n");
    assert_eq!(restart_elsewhere(&cluster).assert_success().stdout, "later: atlantic\nwithdrawn: not found\n");
}

fn is_served_by_its_process_manager(mpi: Mpi) {
    let cluster = Cluster::new(2);
    let manager = program("manager", mpi);
    let two_programs = cluster.run(&format!("ckpt run -hosts node1:2,node2 -usize 9 -n 1 {manager} : -n 2 {manager}"));
    assert_eq!(
        sorted_lines(&two_programs),
        [
            "rank 0 of 3, 2 on its node, program 0, universe 9, sum 3",
            "rank 1 of 3, 2 on its node, program 1, universe 9, sum 3",
            "rank 2 of 3, 1 on its node, program 1, universe 9, sum 3",
        ]
    );
    let run = |part: &str| cluster.run(&format!("ckpt run -hosts node1,node2 -n 2 {manager} {part}"));
    assert_eq!(sorted_lines(&run("window")), ["rank 0 was written by 1", "rank 1 was written by 0"]);
    assert_eq!(sorted_lines(&run("connect")), ["rank 0: the other half sums to 1", "rank 1: the other half sums to 0"]);
    run("spawn").assert_code(1).assert_stderr("the spawned ranks have ended without calling MPI_Init");
    run("abort").assert_code(42).assert_stderr("rank 1 on node2 called MPI_Abort");
    if matches!(mpi, Mpi::Mpich5 | Mpi::OpenMpi5) {
        assert_eq!(run("session").assert_success().stdout.matches("sum 1").count(), 4);
    }
    let twice_on_one_host = cluster.run(&format!("ckpt run --no-ckpoint -hosts node1,node2,node1 -n 3 {manager}"));
    assert_eq!(twice_on_one_host.assert_success().stdout.matches("sum 3").count(), 3);
    cluster.assert_nothing_left();
}

for_each_library! {
    moves_to_other_hosts: open_mpi_4 = OpenMpi4, open_mpi_5 = OpenMpi5, mpich_3 = Mpich3, mpich_4 = Mpich4;
    moves_during_init: open_mpi_4 = OpenMpi4, open_mpi_5 = OpenMpi5;
    names_outlive_a_restart: open_mpi_4 = OpenMpi4, open_mpi_5 = OpenMpi5, mpich_5 = Mpich5;
    is_served_by_its_process_manager: open_mpi_4 = OpenMpi4, open_mpi_5 = OpenMpi5, mpich_3 = Mpich3, mpich_5 = Mpich5;
}

#[test]
fn mpi4py_on_mpich_moves_to_other_hosts() {
    require!(Mpi::Mpich5);
    mpi4py_moves_to_other_hosts(&Mpi::Mpich5.tool("python"));
}

#[test]
fn mpi4py_on_open_mpi_moves_to_other_hosts() {
    mpi4py_moves_to_other_hosts("/usr/bin/python3");
}

#[test]
fn open_mpi_5_under_a_script_needs_no_flag() {
    require!(Mpi::OpenMpi5);
    let cluster = Cluster::new(2);
    cluster.script("wrapper", "#!/bin/sh\necho \"local $OMPI_COMM_WORLD_LOCAL_RANK\"\n\"$@\"\n");
    let outcome =
        cluster.run(&format!("ckpt run -hosts node1:2,node2 -n 3 ./wrapper {}", program("manager", Mpi::OpenMpi5)));
    assert_eq!(outcome.assert_success().assert_stdout("local 1").stdout.matches("sum 3").count(), 3);
}

#[test]
fn ranks_that_would_run_alone_are_an_error() {
    let cluster = Cluster::new(0);
    let mpich = program("manager", Mpi::Mpich4);
    let open_mpi = program("manager", Mpi::OpenMpi4);
    for (arguments, message) in [
        (format!("--mpi mpich -n 2 {open_mpi}"), "each rank would run alone"),
        (format!("-n 2 env -u PMI_FD -u PMI_RANK -u PMI_SIZE {mpich} window"), "ran as an MPI job of its own"),
        (format!("-n 1 {mpich} : -n 1 {open_mpi}"), "cannot form one job"),
        (format!("-n 1 env {mpich} : -n 1 env {open_mpi}"), "cannot form one job"),
        (format!("-n 1 {open_mpi} : -n 1 true"), "rank 1 ended without calling MPI_Init"),
    ] {
        cluster.run(&format!("ckpt run {arguments}")).assert_code(125).assert_stderr(message);
    }
    cluster.run(&format!("ckpt run --mpi openmpi -n 2 {mpich}")).assert_success().assert_stdout("rank 1 of 2");
}

#[test]
fn a_transport_that_cannot_be_saved_needs_no_ckpoint() {
    let cluster = Cluster::new(0);
    let show = "sh -c 'echo \"$UCX_TLS/$OMPI_MCA_pml/$TMPDIR\"'";
    let refused = cluster.run(&format!("ckpt run -genv UCX_TLS rc {show}"));
    assert_eq!(refused.assert_code(125).assert_stderr("UCX_TLS=rc").stdout, "");
    let run = |options: &str| cluster.command(&format!("ckpt run {options} {show}")).env("TMPDIR", "/tmp").run();
    assert_eq!(run("--no-ckpoint -genv UCX_TLS rc").assert_success().stdout, "rc///tmp\n");
    assert_eq!(run("-genv UCX_TLS sm,self").assert_success().stdout, "posix,self/ob1//tmp\n");
}

#[test]
fn a_scratch_folder_with_an_awkward_path_does_no_harm() {
    let cluster = Cluster::new(0);
    let folder = cluster.mkdir(format!("a b:{}", "c".repeat(100)));
    let command = format!("ckpt run --no-ckpoint -n 2 env {}", program("manager", Mpi::OpenMpi4));
    cluster.command(&command).env("TMPDIR", &folder).run().assert_success().assert_stdout("rank 1 of 2");
    cluster.assert_nothing_left();
    assert_eq!(folder.read_dir().unwrap().count(), 0);
}

#[test]
fn ranks_keep_the_users_preload_and_yield_when_crowded() {
    let cluster = Cluster::new(0);
    let show = "sh -c 'echo \"${LD_PRELOAD##*:} ${OMPI_MCA_mpi_yield_when_idle-spin}\"'";
    for (ranks, expected) in [(1, "libm.so.6 spin\n"), (2, "libm.so.6 1\nlibm.so.6 1\n")] {
        let command = format!("taskset -c 0 ckpt run -genv LD_PRELOAD libm.so.6 -n {ranks} {show}");
        assert_eq!(cluster.run(&command).assert_success().stdout, expected);
    }
}
