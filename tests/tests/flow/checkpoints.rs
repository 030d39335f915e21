//! Tags and routes across checkpoints, restarts and moves.

use crate::{MPI_ON_SPINE1, bytes_in_dscp, start, wait_for_traffic_on};
use ckpt_abi::flow::{Primitive, Tag, VARIABLE};
use ckpt_tests::{
    Cluster, ClusterOptions, Job, Mpi, Steps,
    flow::{FatTree, Sniffer},
    for_each_library,
};

for_each_library! {
    tags_and_routes_follow_the_job: mpich5 = Mpich5, open_mpi4 = OpenMpi4;
    tags_and_routes_follow_the_job_over_ipv6: mpich5 = Mpich5;
}

/// Waits until a whole message has left `host` with the tag of a send from one rank to the other.
/// Such a message must not have DSCP bits too, as it would if its rank had not noticed the tagger.
#[track_caller]
fn wait_for_sends(cluster: &Cluster, job: &mut Job, host: &str, source: u16) {
    let tag = Tag { primitive: Primitive::Send, communicator: 0, source, destination: 1 - source };
    let mut sniffer = Sniffer::on(&cluster.host(host));
    let mut streams = Vec::new();
    job.wait_for(&format!("{tag:?} from {host}"), |_| {
        streams.extend(sniffer.take().into_iter().filter(|stream| stream.tag.is_some()));
        let bytes: usize =
            streams.iter().filter(|stream| stream.tag == Some(tag)).map(|stream| stream.payload_bytes).sum();
        (bytes >= 256 << 10).then_some(())
    });
    let with_dscp: usize = streams.iter().filter(|stream| stream.dscp != 0).map(|stream| stream.payload_bytes).sum();
    assert_eq!(with_dscp, 0, "{streams:?}");
}

fn tags_and_routes_follow_the_job(mpi: Mpi) {
    follow_a_job(mpi, ClusterOptions::default());
}

/// MPICH takes link-local addresses here.
fn tags_and_routes_follow_the_job_over_ipv6(mpi: Mpi) {
    follow_a_job(mpi, ClusterOptions { ipv6_only: true, ..Default::default() });
}

fn follow_a_job(mpi: Mpi, options: ClusterOptions) {
    let cluster = Cluster::with(4, options);
    let (tree, _controller) = FatTree::with_taggers(&cluster, 4, MPI_ON_SPINE1);
    let app = Steps::new(mpi);
    let mut job = start(&cluster, "-hosts node1,node2", &app);
    cluster.checkpoint_at(&mut job, 2);
    wait_for_sends(&cluster, &mut job, "node1", 0);
    wait_for_traffic_on(&tree, &mut job, 0);
    cluster.crash(job);

    // Each rank changes its leaf.
    let mut job = cluster.start("ckpt restart -hosts node4,node3");
    cluster.go_to(&mut job, 3);
    wait_for_sends(&cluster, &mut job, "node4", 0);
    wait_for_sends(&cluster, &mut job, "node3", 1);
    wait_for_traffic_on(&tree, &mut job, 0);

    cluster.run("ckpt move node3 node1").assert_success();
    wait_for_sends(&cluster, &mut job, "node1", 1);
    wait_for_sends(&cluster, &mut job, "node4", 0);
    wait_for_traffic_on(&tree, &mut job, 0);
    cluster.release();
    job.wait().assert_resumed_after(2).assert_checksum(&app.checksum(2));
    cluster.assert_nothing_left();
}

#[test]
fn a_job_goes_from_dscp_to_tags_and_back_as_its_hosts_have_taggers() {
    let cluster = Cluster::new(4);
    let (tree, _controller) = FatTree::with_taggers(&cluster, 4, MPI_ON_SPINE1);
    for node in ["node1", "node2"] {
        cluster.host(node).command("ckpt flow tagger remove eth0").as_root().run().assert_success();
    }
    let app = Steps::new(Mpi::OpenMpi4);
    let mut job = start(&cluster, "-hosts node1,node2", &app);
    cluster.checkpoint_at(&mut job, 2);
    cluster.crash(job);

    let mut job = cluster.start("ckpt restart -hosts node3,node4");
    cluster.go_to(&mut job, 3);
    wait_for_sends(&cluster, &mut job, "node3", 0);
    assert!(!job.stderr().contains("DSCP"));
    cluster.run("ckpt move node3 node1").assert_success();
    job.wait_for_stderr("node1: no tagger is installed");
    cluster.host("node4").command("ckpt flow tagger remove eth0").as_root().run().assert_success();
    for mut sniffer in ["node1", "node4"].map(|node| Sniffer::on(&cluster.host(node))) {
        job.wait_for("sends in DSCP", |_| (bytes_in_dscp(&sniffer.take(), Primitive::Send) > 0).then_some(()));
    }
    wait_for_traffic_on(&tree, &mut job, 0);
    cluster.release();
    job.wait().assert_checksum(&app.checksum(2));
}

#[test]
fn partner_copies_and_a_moves_pages_keep_off_the_spine_that_mpi_uses() {
    const MEMORY: u64 = 32 << 20;
    let cluster = Cluster::new(3);
    let (tree, _controller) = FatTree::with_taggers(&cluster, 3, MPI_ON_SPINE1);
    let app = Steps::new(Mpi::OpenMpi4).with("--memory-mib 32 --message-kib 1");
    let mut job =
        start(&cluster, &format!("-hosts node1,node2 --ckpoint-local {}", cluster.local_disk().display()), &app);
    let [mpis, copies] = tree.spine_bytes_during(|| assert_eq!(job.checkpoint(), 0));
    assert!(copies > 2 * MEMORY && mpis < copies / 20, "{mpis} and {copies} bytes");
    let [mpis, pages] = tree.spine_bytes_during(|| {
        cluster.run("ckpt move node2 node3").assert_success();
    });
    assert!(pages > MEMORY && mpis < pages / 20, "{mpis} and {pages} bytes");
    cluster.release();
    job.wait().assert_checksum(&app.checksum(2));
}

#[test]
fn a_job_that_was_launched_without_tags_is_told_that_it_stays_so() {
    let cluster = Cluster::new(0);
    let app = Steps::new(Mpi::None);
    cluster.hold_at(0);
    let mut job = cluster.command(&format!("ckpt run {app}")).env(VARIABLE, "1").start();
    cluster.checkpoint_at(&mut job, 1);
    cluster.crash(job);
    cluster.release();
    for option in ["--resume", "--ckpoint-num 0"] {
        let outcome = cluster.run(&format!("ckpt run --flow-tags {option} {app}"));
        outcome.assert_success().assert_stderr("the job goes on without flow tags");
    }
}
