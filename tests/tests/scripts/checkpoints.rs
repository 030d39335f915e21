//! A checkpoint holds the shell and all its steps.

use crate::{HOSTS, Pipeline, has, script};
use ckpt_tests::{Cluster, HostOptions, Mpi, Signal, Steps, require, wait_until};

fn goes_on_from_each_stage_on_other_hosts(mpi: Mpi) {
    let cluster = Cluster::new(2);
    let pipeline = Pipeline::new(mpi);
    cluster.hold_at(0);
    let mut job = script(&cluster, HOSTS, &pipeline.text).start();
    job.wait_for("the first step", |_| (cluster.processes_named("steps").len() == 4).then_some(()));
    job.checkpoint();
    for (step, file, text) in [(1, "history", "checksum"), (2, "b", "step 2 done")] {
        cluster.hold_at(step);
        job.wait_for(text, |_| has(&cluster, file, text).then_some(()));
        job.checkpoint();
    }
    cluster.crash(job);
    for name in ["node1", "node2"] {
        cluster.remove_host(name);
        cluster.add_host(&format!("new-{name}"), HostOptions { subnet: 1, ..HostOptions::default() });
    }
    cluster.release();
    for (num, hosts) in [(2, "new-node1,new-node2"), (0, "new-node2,new-node1"), (1, "new-node1")] {
        cluster
            .run(&format!("restart --ckpoint-num {num} -hosts {hosts}"))
            .assert_stdout("step 4 done")
            .assert_success();
        pipeline.assert_right(&cluster);
    }
    cluster.assert_nothing_left();
}

#[test]
fn an_mpich_script_goes_on_from_each_stage_on_other_hosts() {
    require!(Mpi::Mpich5);
    goes_on_from_each_stage_on_other_hosts(Mpi::Mpich5);
}

#[test]
fn an_open_mpi_script_goes_on_from_each_stage_on_other_hosts() {
    goes_on_from_each_stage_on_other_hosts(Mpi::OpenMpi4);
}

#[test]
fn a_stop_holds_the_script_back_and_resume_finishes_it_once() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(2);
    let pipeline = Pipeline::new(Mpi::Mpich5);
    let submit = || script(&cluster, &format!("--resume {HOSTS}"), &pipeline.text);
    cluster.hold_at(3);
    let mut job = submit().start();
    job.wait_for_step(3);
    cluster.run("ckpt status").assert_success().assert_stdout("job.sh");
    job.signal(Signal::SIGTERM);
    job.wait().assert_code(75);
    assert!(!has(&cluster, "history", "finished"));
    cluster.release();
    submit().run().assert_success().assert_resumed_after(3);
    submit().run().assert_success().assert_stderr("already finished");
    pipeline.assert_right(&cluster);
}

#[test]
fn a_killed_rank_and_a_lost_host_are_rolled_back() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(2);
    let pipeline = Pipeline::new(Mpi::Mpich5);
    cluster.hold_at(3);
    let mut job = script(&cluster, &format!("--max-restarts 2 {HOSTS}"), &pipeline.text).start();
    job.wait_for_step(3);
    job.checkpoint();
    let restarts = |job: &ckpt_tests::Job| job.stderr().matches("restarted from checkpoint 0").count();
    cluster.processes_named("steps").iter().find(|rank| rank.host == "node2").unwrap().signal(Signal::SIGKILL);
    job.wait_for("the first restart", |job| (restarts(job) == 1).then_some(()));
    cluster.host("node1").kill();
    job.wait_for("the second restart", |job| (restarts(job) == 2).then_some(()));
    cluster.release();
    job.wait().assert_success();
    pipeline.assert_right(&cluster);
}

#[test]
fn a_script_asks_for_its_own_checkpoint() {
    let cluster = Cluster::new(0);
    script(&cluster, "", "echo one; ckpt checkpoint; echo two $?").run().assert_success().assert_stdout("two 0");
    assert_eq!(cluster.run("restart").assert_success().stdout, "two 0\n");
}

#[test]
fn a_launcher_inside_an_ordinary_job_is_saved_with_it() {
    let cluster = Cluster::new(2);
    let app = Steps::new(Mpi::Mpich4).with("--steps 3");
    let rank = format!("[ $PMI_RANK = 1 ] || {} -hosts node1,node2 {app}", Mpi::Mpich4.tool("mpiexec"));
    cluster.hold_at(0);
    let mut job = cluster.command("ckpt run -hosts node1,node2 sh -c").arg(rank).start();
    cluster.checkpoint_at(&mut job, 2);
    wait_until("a rank on node2", || cluster.processes_named("steps").iter().any(|rank| rank.host == "node2"));
    cluster.crash(job);
    cluster.release();
    cluster.run("restart").assert_resumed_after(2).assert_checksum(&app.checksum(2));
}

#[test]
fn resume_knows_a_script_by_any_path_and_notices_an_edit() {
    let cluster = Cluster::new(0);
    let submit = |text: &str| script(&cluster, "--resume", text).run();
    submit("echo old").assert_stdout("old");
    cluster.command("ckpt script --resume").arg(cluster.path("job.sh")).run().assert_stderr("already finished");
    submit("#SBATCH --time=5\necho old").assert_stderr("already finished");
    submit("echo new >kept; exit 1").assert_code(1).assert_stderr("another text in its script");
    submit("cat kept; ckpt checkpoint; echo first; exit 1").assert_code(1).assert_stdout("new");
    submit("echo second").assert_code(1).assert_stdout("first").assert_stderr("the script has been edited");
}
