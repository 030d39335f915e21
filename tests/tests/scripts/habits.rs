//! What users of other launchers type and expect.

use ckpt_tests::{Cluster, Mpi, Steps, program};
use std::fs;

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn launches_in_one_folder_run_at_once_unless_one_asks_for_checkpoints() {
    let cluster = Cluster::new(0);
    let meet = "for n in 1 2 3; do ckpt run sh -c \"touch $n; until [ -e 1 -a -e 2 -a -e 3 ]; do sleep 0.05; done; echo met\" & done; wait";
    assert_eq!(cluster.command("sh -c").arg(meet).run().stdout, "met\nmet\nmet\n");
    assert_eq!(fs::read_dir(cluster.path("")).unwrap().count(), 4, "a prefix was left behind");

    cluster.hold_at(1);
    let mut asking = cluster.start(&format!("ckpt run --ckpoint-interval 1h {}", Steps::new(Mpi::None)));
    asking.wait_for_step(1);
    cluster.run("ckpt run true").assert_code(125).assert_stderr("ckpt script");
    cluster.crash(asking);

    let run = format!("ckpt run {}", Steps::new(Mpi::None));
    let [mut first, mut second] = [(); 2].map(|()| {
        let mut job = cluster.start(&run);
        job.wait_for_step(1);
        job
    });
    cluster.run("ckpt run --ckpoint-interval 1h true").assert_code(125).assert_stderr("ckpt script");
    second.checkpoint();
    first.checkpoint();
    cluster.release();
    second.wait().assert_success().assert_stderr("this job's checkpoints are in");
    first.wait().assert_success();
    cluster.run("ckpt run true").assert_code(125).assert_stderr("ckpt script");
}

#[test]
fn hosts_come_from_pbs_lsf_and_grid_engine() {
    let cluster = Cluster::new(2);
    cluster.write("pbs", "node1\nnode1\nnode2\n");
    cluster.write("sge", "node1 2 all.q@node1 UNDEFINED\nnode2 1 all.q@node2 UNDEFINED\n");
    for (name, value) in [("PBS_NODEFILE", "pbs"), ("LSB_MCPU_HOSTS", "node1 2 node2 1 "), ("PE_HOSTFILE", "sge")] {
        let outcome = cluster.command("ckpt run hostname").env(name, value).run();
        assert_eq!(sorted_lines(&outcome.assert_success().stdout), ["node1", "node1", "node2"], "{name}");
    }
}

#[test]
fn printf_is_live_and_survives_an_abort() {
    let cluster = Cluster::new(0);
    for mpi in [Mpi::OpenMpi4, Mpi::Mpich4] {
        cluster.hold_at(0);
        let mut job = cluster.start(&format!("ckpt run {}", program("unflushed", mpi)));
        job.wait_for_stdout("first");
        cluster.release();
        job.wait().assert_code(134).assert_stdout("last");
    }
}

#[test]
fn rank_files_bindings_and_output_folders_are_served() {
    let cluster = Cluster::new(2);
    cluster.write("ranks", "rank 0=node2 slot=0\nrank 1=node1 slot=0:0\n");
    let outcome =
        cluster.run("ckpt run --rankfile ranks --report-bindings --output-filename out sh -c 'hostname; id >&2'");
    outcome
        .assert_success()
        .assert_stderr("on node2: rank 0 is bound to CPUs 0")
        .assert_stderr("on node1: rank 1 is bound");
    assert_eq!(cluster.read("out/1/rank.0/stdout"), "node2\n");
    assert!(!cluster.read("out/1/rank.1/stderr").is_empty());

    let sockets = cluster.run("sh -c 'lscpu -p=socket | grep -v ^# | sort -u'").stdout.lines().count();
    let outcome = cluster.run("ckpt run -hosts node1,node2 --map-by ppr:2:socket --report-bindings hostname");
    assert_eq!(outcome.assert_success().assert_stderr("rank 1 is bound").stdout.lines().count(), 4 * sockets);
    let outcome = cluster.run("ckpt run -hosts node1:4,node2:4 --nodes=2 --ntasks=2 --cpus-per-task=3 sh -c 'echo $(hostname) $SLURM_CPUS_PER_TASK'");
    assert_eq!(sorted_lines(&outcome.assert_success().stdout), ["node1 3", "node2 3"]);
}

#[test]
fn a_newcomers_words_are_taken_or_get_a_suggestion_that_makes_sense() {
    let cluster = Cluster::new(0);
    let app = Steps::new(Mpi::None);
    cluster.hold_at(1);
    let options = "--checkpoint-interval 01:00:00 --checkpoint-deadline 1-00:00:00 --checkpoint-prefix saved";
    let mut job = cluster.start(&format!("ckpt run {options} {app}"));
    job.wait_for_step(1);
    let seconds_to_next =
        || cluster.run("ckpt status saved --json").assert_success().json()["next_checkpoint_seconds"].as_f64();
    assert!((3000.0..=3600.0).contains(&seconds_to_next().unwrap()));
    cluster.run("ckpt checkpoint saved --stop").assert_success();
    job.wait().assert_code(75);
    cluster.run("ckpt list saved").assert_stdout(&format!("Command: {app}\n")).assert_stdout("Total size: ");

    let mut job = cluster.start("restart saved --ckpoint-interval off");
    job.wait_for_stderr("restarted from");
    assert_eq!(seconds_to_next(), None);

    for (typed, hint) in
        [("resume", "ckpt restart"), ("ls", "ckpt list"), ("stauts", "`status`"), ("./app", "ckpt run ./app")]
    {
        cluster.run(&format!("ckpt {typed}")).assert_code(125).assert_stderr(hint);
    }
    cluster.run("ckpt run --ckpoint-interval 1:30 true").assert_code(125).assert_stderr("1:30:00");
}
