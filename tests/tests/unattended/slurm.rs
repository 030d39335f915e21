//! The batch script of docs/slurm.md, as it is printed there, against a real Slurm.

use crate::App;
use ckpt_tests::{Cluster, Mpi, Slurm, require, tools, wait_until};
use std::fs;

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

#[test]
fn a_job_outlives_a_time_limit_a_preemption_and_its_own_node() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(3);
    let slurm = Slurm::start_with(&cluster, "KillWait=300");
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
    // Its launcher is on node1.
    slurm.ask(&format!("scancel {rival}"));
    cluster.host("node1").kill();
    slurm.ask("scontrol update NodeName=node1 State=DOWN Reason=test");
    wait_for_restarts(&slurm, job, 3);
    cluster.release();
    slurm.wait_for_state(job, "COMPLETED");
    app.assert_right();
    cluster.assert_nothing_left();
}

#[test]
fn sigterm_by_any_route_saves_the_job_and_a_cancelled_one_is_not_requeued() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(3);
    let slurm = Slurm::start(&cluster);
    let app = printed_script(&cluster);
    // `sbatch --signal` sends what the first two do. Each job takes up where the last one stopped.
    for (step, route) in (1..).zip(["--signal=TERM", "--batch --signal=TERM", "--full --signal=TERM", ""]) {
        let job = slurm.submit("job.sh");
        app.run_to(step);
        cluster.run(&format!("scancel {route} {job}")).assert_success();
        slurm.wait_for_output(job, "the job is stopped");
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
