//! Tests `--flow-tags` and `ckpt flow`, against Open vSwitch.

mod checkpoints;
mod faults;
mod routes;
mod tagger;
mod tags;

use ckpt_abi::flow::Primitive;
use ckpt_tests::{
    Cluster, Job, Steps,
    flow::{FatTree, Stream},
};

/// The messages of [`Steps`] are sends, and it counts its steps by `MPI_Iallreduce`.
const MPI_ON_SPINE1: &str = r#"
[primitives]
default = { module = "pin", spine = "spine1" }
checkpoint = { module = "pin", spine = "spine2" }
"#;

/// Starts `app` with tags, and holds it at step 1, where its ranks keep sending messages.
fn start(cluster: &Cluster, options: &str, app: &Steps) -> Job {
    cluster.hold_at(1);
    let mut job = cluster.start(&format!("ckpt run --flow-tags {options} {app}"));
    job.wait_for_step(1);
    job
}

/// Waits for a stretch of a held job's traffic of which this spine, counted from 0, carries nearly all.
#[track_caller]
fn wait_for_traffic_on(tree: &FatTree, job: &mut Job, spine: usize) {
    const STRETCH: u64 = 4 << 20;
    let mut start = tree.spine_bytes();
    job.wait_for(&format!("its traffic to take spine{}", spine + 1), |_| {
        let now = tree.spine_bytes();
        let bytes = [now[0] - start[0], now[1] - start[1]];
        let total = bytes[0] + bytes[1];
        if total < STRETCH {
            return None;
        }
        start = now;
        (bytes[spine] * 100 >= total * 99).then_some(())
    });
}

fn bytes_tagged(streams: &[Stream], primitive: Primitive) -> usize {
    let tagged = streams.iter().filter(|stream| stream.tag.is_some_and(|tag| tag.primitive == primitive));
    tagged.map(|stream| stream.payload_bytes).sum()
}

fn bytes_in_dscp(streams: &[Stream], primitive: Primitive) -> usize {
    streams.iter().filter(|stream| stream.dscp == primitive.dscp()).map(|stream| stream.payload_bytes).sum()
}
