//! Jobs across emulated guests, each with a kernel of its own, that share their files by NFS.

mod mixed;
mod nfs;
mod rdma;
mod torture;

use ckpt_tests::{Cluster, Guest, Job};

/// An emulated host can be silent for a long time.
const PATIENT: &str = "--ckpoint-heartbeat 120";

/// Returns a cluster that has only a head, from which the guests are reached.
fn cluster() -> Cluster {
    Cluster::new(0)
}

/// Stops the job with a checkpoint.
#[track_caller]
fn stop(guest: &Guest, mut job: Job) {
    guest.run("ckpt checkpoint --stop").assert_success();
    job.wait().assert_code(75);
}
