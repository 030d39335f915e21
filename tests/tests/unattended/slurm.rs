//! Runs the batch script of docs/slurm.md, as it is printed there, against a real Slurm.

use crate::App;
use ckpt_tests::{Cluster, Mpi, Slurm, SlurmRelease, Steps, require, tools, wait_until};
use std::fs;

/// Makes a test of each function for each release.
macro_rules! on_both_releases {
    ($($name:ident),+ $(,)?) => {
        $(mod $name {
            #[test]
            fn installed() {
                super::$name(super::SlurmRelease::Installed);
            }

            #[test]
            fn newest() {
                super::$name(super::SlurmRelease::Newest);
            }
        })+
    };
}
pub(crate) use on_both_releases;

on_both_releases!(
    a_job_outlives_a_time_limit_a_preemption_and_its_own_node,
    sigterm_by_any_route_saves_the_job_and_a_cancelled_one_is_not_requeued,
    sigterm_to_every_process_saves_the_job,
    sbatch_signal_and_an_unforeseen_time_limit_save_and_requeue_the_job,
    the_warning_of_a_preemption_saves_the_job_within_its_grace_time,
    a_heterogeneous_job_has_ranks_on_all_its_components,
    ranks_move_to_an_idle_node_of_the_allocation_and_are_saved_there,
    nodes_that_slurm_takes_away_one_after_another_cost_one_restart_each,
);

fn printed_script<'a>(cluster: &'a Cluster) -> App<'a> {
    let page = fs::read_to_string(tools::checkout().join("docs/slurm.md")).unwrap();
    cluster.script("job.sh", page.split("```").find_map(|block| block.strip_prefix("bash\n")).unwrap());
    cluster.hold_at(1);
    App::new(cluster, 8)
}

#[track_caller]
fn wait_for_restarts(slurm: &Slurm<'_>, job: u32, count: usize) {
    wait_until(&format!("restart {count}"), || slurm.output(job).matches("restarted from").count() >= count);
}

fn a_job_outlives_a_time_limit_a_preemption_and_its_own_node(release: SlurmRelease) {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(3);
    let slurm = Slurm::start_with(&cluster, release, "KillWait=300");
    let app = printed_script(&cluster);
    let job = slurm.submit("--time=1 job.sh");
    app.run_to(2);
    assert_eq!(slurm.field(job, "NodeList"), "node[1-2]");
    slurm.ask("scontrol update NodeName=node1 State=DRAIN Reason=test");
    slurm.ask(&format!("scontrol update JobId={job} EndTime=now+20"));
    slurm.wait_for_output(job, "the time limit is near");
    wait_until("the requeue", || slurm.field(job, "Restarts") == "1");
    slurm.ask(&format!("scontrol update JobId={job} TimeLimit=60"));
    wait_for_restarts(&slurm, job, 1);
    assert_eq!(slurm.field(job, "NodeList"), "node[2-3]");

    app.run_to(4);
    slurm.ask("scontrol update NodeName=node1 State=RESUME");
    let rival = slurm.submit("--partition high --exclusive -w node3 --wrap 'sleep 1000'");
    wait_for_restarts(&slurm, job, 2);
    assert_eq!(slurm.field(job, "NodeList"), "node[1-2]");
    assert_eq!(slurm.output(job).matches("the job is stopped").count(), 2);

    app.run_to(6);
    // The job's launcher is on node1.
    slurm.ask(&format!("scancel {rival}"));
    slurm.ask("scontrol update NodeName=node1 State=DRAIN Reason=test");
    cluster.host("node1").kill();
    slurm.ask("scontrol update NodeName=node1 State=DOWN Reason=test");
    wait_for_restarts(&slurm, job, 3);
    cluster.release();
    slurm.wait_for_state(job, "COMPLETED");
    app.assert_right();
    cluster.assert_nothing_left();
}

fn ranks_move_to_an_idle_node_of_the_allocation_and_are_saved_there(release: SlurmRelease) {
    let cluster = Cluster::new(3);
    let slurm = Slurm::start_with(&cluster, release, "");
    let app = Steps::new(Mpi::Mpich4).with("--steps 4");
    cluster.script("job.sh", &format!("#!/bin/sh\nexec ckpt run --resume -ppn 2 -n 4 {app}\n"));
    cluster.hold_at(2);
    let job = slurm.submit("--nodes=3 --ntasks-per-node=2 job.sh");
    slurm.wait_for_output(job, "step 2 done");
    cluster.run("ckpt move node2 head").assert_code(125).assert_stderr("the job goes on");
    cluster.run("ckpt move node2 node3").assert_success();
    cluster.hold_at(3);
    slurm.wait_for_output(job, "step 3 done");
    slurm.ask(&format!("scancel --full --signal=TERM {job}"));
    slurm.wait_for_output(job, "the job is stopped");
    cluster.release();
    let job = slurm.submit("--nodes=3 --ntasks-per-node=2 job.sh");
    slurm.wait_for_state(job, "COMPLETED");
    assert!(slurm.output(job).contains("restarted from") && slurm.output(job).contains(&app.checksum(4)));
}

fn sigterm_by_any_route_saves_the_job_and_a_cancelled_one_is_not_requeued(release: SlurmRelease) {
    send_sigterm_by_each_route(release, "");
}

/// Without cgroups, Slurm signals every process, and srun among them.
fn sigterm_to_every_process_saves_the_job(release: SlurmRelease) {
    send_sigterm_by_each_route(release, "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none");
}

fn send_sigterm_by_each_route(release: SlurmRelease, settings: &str) {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(3);
    let slurm = Slurm::start_with(&cluster, release, settings);
    let app = printed_script(&cluster);
    // Each job takes up where the last one stopped.
    for (step, route) in (1..).zip(["--signal=TERM", "--batch --signal=TERM", "--full --signal=TERM", ""]) {
        let job = slurm.submit("job.sh");
        app.run_to(step);
        cluster.run(&format!("scancel {route} {job}")).assert_success();
        slurm.wait_for_output(job, "the job is stopped");
        assert!(!slurm.output(job).contains("cannot keep SIGTERM"));
        if route.is_empty() {
            slurm.wait_for_output(job, "was cancelled, and is not requeued");
            slurm.wait_for_state(job, "CANCELLED");
            assert_eq!(slurm.field(job, "Restarts"), "0");
        } else {
            wait_until("the requeue", || slurm.field(job, "Restarts") == "1");
            slurm.ask(&format!("scancel {job}"));
            slurm.wait_for_state(job, "CANCELLED");
        }
        cluster.assert_nothing_left();
    }
    cluster.release();
    let job = slurm.submit("--nodes=1 job.sh");
    slurm.wait_for_state(job, "COMPLETED");
    app.assert_right();
}

/// The launcher is not told of either end: it next asks for the time limit in ten minutes.
fn sbatch_signal_and_an_unforeseen_time_limit_save_and_requeue_the_job(release: SlurmRelease) {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(3);
    let slurm = Slurm::start_with(&cluster, release, "KillWait=300");
    let app = printed_script(&cluster);
    for (step, signal) in [(1, "TERM@600"), (2, "B:TERM@600")] {
        let job = slurm.submit(&format!("--signal={signal} job.sh"));
        app.run_to(step);
        slurm.ask(&format!("scontrol update JobId={job} EndTime=now+500"));
        wait_until("the requeue", || slurm.field(job, "Restarts") == "1");
        assert_eq!(slurm.output(job).matches("the job is stopped").count(), 1);
        slurm.ask(&format!("scancel {job}"));
        slurm.wait_for_state(job, "CANCELLED");
    }

    let job = slurm.submit("job.sh");
    app.run_to(4);
    slurm.ask(&format!("scontrol update JobId={job} EndTime=now+1"));
    slurm.wait_for_output(job, "DUE TO TIME LIMIT");
    slurm.wait_for_output(job, "the job is stopped");
    wait_until("the requeue", || slurm.field(job, "Restarts") == "1");
    slurm.ask(&format!("scontrol update JobId={job} TimeLimit=60"));
    cluster.release();
    slurm.wait_for_state(job, "COMPLETED");
    assert!(slurm.output(job).contains("restarted from checkpoint 2"));
    app.assert_right();
}

/// The grace time is longer than the test waits, so only the warning can have stopped the job.
fn the_warning_of_a_preemption_saves_the_job_within_its_grace_time(release: SlurmRelease) {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(3);
    let slurm = Slurm::start_with(&cluster, release, "");
    slurm.ask("scontrol update PartitionName=low GraceTime=3600");
    let app = printed_script(&cluster);
    let job = slurm.submit("job.sh");
    app.run_to(2);
    slurm.submit("--partition high --exclusive --nodes=3 --wrap true");
    wait_for_restarts(&slurm, job, 1);
    cluster.release();
    slurm.wait_for_state(job, "COMPLETED");
    app.assert_right();
}

fn a_heterogeneous_job_has_ranks_on_all_its_components(release: SlurmRelease) {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(3);
    let slurm = Slurm::start_with(&cluster, release, "");
    let app = App::new(&cluster, 4);
    cluster.script("job.sh", "#!/bin/sh\nckpt run --resume ./app\necho status $?\n");
    let components = "--nodes=1 --ntasks=2 -w node1 : --nodes=2 --ntasks=2 -w node2,node3 job.sh";
    cluster.hold_at(0);
    let job = slurm.submit(components);
    app.run_to(2);
    let mut hosts: Vec<_> = cluster.processes_named("steps").into_iter().map(|rank| rank.host).collect();
    hosts.sort();
    assert_eq!(hosts, ["node1", "node1", "node2", "node3"]);
    cluster.run(&format!("scancel --signal=TERM {job}")).assert_success();
    slurm.wait_for_output(job, "status 75");
    cluster.release();
    slurm.wait_for_output(slurm.submit(components), "status 0");
    app.assert_right();
}

#[test]
fn open_mpi_jobs_of_an_array_keep_apart_and_outlive_a_preemption_that_cancels() {
    let cluster = Cluster::new(3);
    let slurm = Slurm::start_with(&cluster, SlurmRelease::Installed, "PreemptMode=CANCEL");
    let app = |task: u32| Steps::new(Mpi::OpenMpi4).with(&format!("--steps {}", 4 + task));
    let run = format!("ckpt run --resume --requeue {} --steps $((4 + SLURM_ARRAY_TASK_ID))", app(0).path());
    cluster.script("job.sh", &format!("#!/bin/sh\n{run}\n"));
    cluster.hold_at(2);
    slurm.submit("--array=1-2 --nodes=3 --ntasks-per-node=1 --requeue --output=task%a job.sh");
    let output = |task: u32| fs::read_to_string(cluster.path(format!("task{task}"))).unwrap_or_default();
    let wait_for_both = |text: &str| wait_until(text, || output(1).contains(text) && output(2).contains(text));
    wait_for_both("step 2 done");
    slurm.submit("--partition high --exclusive --nodes=3 --wrap true");
    wait_for_both("restarted from checkpoint 0");
    cluster.release();
    for task in [1, 2] {
        let end = format!("checksum {}", app(task).checksum(3));
        wait_until(&end, || output(task).contains(&end));
        assert_eq!(output(task).lines().filter(|line| *line == "start").count(), 1);
        assert!(cluster.path(format!("checkpoints-{task}/manifests")).exists());
    }
}

#[test]
fn the_last_task_of_an_array_is_requeued_alone_and_ranks_see_their_share_of_cpus() {
    let cluster = Cluster::new(3);
    let slurm = Slurm::start(&cluster);
    let run = "ckpt run --resume --requeue sh -c 'echo cpus $SLURM_CPUS_PER_TASK; exec sleep 1000'";
    cluster.script("job.sh", &format!("#!/bin/sh\nexport SLURM_EXACT=1 SLURM_DEBUG=1\n{run}\n"));
    let last = slurm.submit("--array=1-2 --cpus-per-task=2 --requeue --output=slurm-%j.out job.sh");
    let first = last + 1;
    for job in [first, last] {
        slurm.wait_for_output(job, "cpus 2");
    }
    slurm.ask(&format!("scancel --batch --signal=TERM {last}_2"));
    wait_for_restarts(&slurm, last, 1);
    assert_eq!((slurm.field(first, "JobState"), slurm.field(first, "Restarts")), ("RUNNING".into(), "0".into()));
}

fn nodes_that_slurm_takes_away_one_after_another_cost_one_restart_each(release: SlurmRelease) {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(3);
    let slurm = Slurm::start_with(&cluster, release, "");
    let app = App::new(&cluster, 4);
    cluster.script("job.sh", "#!/bin/sh\nckpt run -n 4 --max-restarts 2 ./app\necho status $?\n");
    cluster.hold_at(1);
    let job = slurm.submit("--nodes 3 --ntasks-per-node 2 --no-kill job.sh");
    for (count, node) in [(1, "node2"), (2, "node3")] {
        app.run_to(count as u64);
        cluster.run("ckpt checkpoint").assert_success();
        cluster.host(node).kill();
        slurm.ask(&format!("scontrol update NodeName={node} State=DOWN Reason=test"));
        wait_for_restarts(&slurm, job, count);
    }
    cluster.release();
    slurm.wait_for_output(job, "status 0");
    app.assert_right();
}
