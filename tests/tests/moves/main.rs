//! Tests `ckpt move`.

mod failures;
mod files;
mod jobs;

use ckpt_tests::{Cluster, Job, Steps, wait_until};
use serde_json::Value;

const FOUR_RANKS: &str = "-hosts node1:2,node2:2 -n 4";

/// Starts `app`, and holds it at step 2, where its ranks keep sending messages.
fn start(cluster: &Cluster, options: &str, app: &Steps) -> Job {
    cluster.hold_at(2);
    let mut job = cluster.start(&format!("ckpt run -v {options} {app}"));
    job.wait_for_step(2);
    job
}

/// Returns the command's result, once nothing of the job is left on the old host.
#[track_caller]
fn move_ranks(cluster: &Cluster, from: &str, to: &str) -> Value {
    let moved = cluster.run(&format!("ckpt move --json {from} {to}")).assert_success().json();
    wait_until("the old host to be empty", || cluster.host(from).processes().is_empty());
    moved
}

/// The job must give the result of an uninterrupted run, and take no step twice.
#[track_caller]
fn assert_ends_well(cluster: &Cluster, mut job: Job, app: &Steps, ranks: usize) {
    cluster.release();
    let outcome = job.wait();
    outcome.assert_checksum(&app.checksum(ranks));
    assert!(outcome.steps().windows(2).all(|pair| pair[1] == pair[0] + 1), "{:?}", outcome.steps());
    cluster.assert_nothing_left();
}
