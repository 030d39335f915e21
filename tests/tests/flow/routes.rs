//! The paths that the controller gives to packets.

use crate::{MPI_ON_SPINE1, start, wait_for_traffic_on};
use ckpt_tests::{
    Cluster, Job, Mpi, Steps,
    flow::{FatTree, TreeOptions, install_tagger},
    program, wait_until,
};
use serde_json::Value;
use std::fs;

#[test]
fn the_short_demo_has_each_primitive_on_its_own_spine() {
    let folder = tempfile::tempdir().unwrap();
    let demo = format!("{} --short {}", env!("CARGO_BIN_EXE_flow-demo"), folder.path().display());
    Job::outside_cluster(&demo).wait().assert_success();
    let result: Value = serde_json::from_slice(&fs::read(folder.path().join("result.json")).unwrap()).unwrap();
    let number = |key: &str| result[key].as_f64().unwrap();
    assert!(number("bcast_share_spine1") >= 0.95 && number("reduce_share_spine2") >= 0.95, "{result:#}");
    assert!(number("latency_ratio") > 0.0);
    let plot = fs::read_to_string(folder.path().join("spines.svg")).unwrap();
    assert!(["ECMP", "MPI_Bcast", "MPI_Reduce", "spine1", "spine2"].iter().all(|text| plot.contains(text)));
}

#[test]
fn a_primitive_in_dscp_is_routed_like_a_tag() {
    let cluster = Cluster::new(2);
    let tree = FatTree::new(&cluster, 2, TreeOptions::default());
    let controller = tree.start_controller(MPI_ON_SPINE1);
    let mut job = start(&cluster, "-hosts node1,node2", &Steps::new(Mpi::OpenMpi4));
    wait_for_traffic_on(&tree, &mut job, 0);
    drop(controller);
    let _controller = tree.start_controller(&MPI_ON_SPINE1.replace("spine1", "spine2"));
    wait_for_traffic_on(&tree, &mut job, 1);
}

#[test]
fn a_collectives_flows_are_spread_and_their_entries_expire() {
    let cluster = Cluster::new(4);
    let settings = "idle_seconds = 3\n[primitives]\ndefault.module = 'ecmp'\nalltoall.module = 'spread'";
    let (tree, _controller) = FatTree::with_taggers(&cluster, 4, settings);
    let app = program("phases", Mpi::OpenMpi4);
    let mut job =
        cluster.start(&format!("ckpt run --flow-tags -hosts node1,node2,node3,node4 {app} exchange 1024 1000000"));
    // Ranks 0 and 1 swap their data, as do 2 and 3.
    let uplinks = |leaf: &str, pairs: [(usize, usize); 2]| {
        let address = |rank: usize| cluster.host(&format!("node{}", rank + 1)).ipv4();
        let flows = tree.flows(leaf);
        pairs.map(|(from, to)| {
            let addresses = format!("nw_src={},nw_dst={} ", address(from), address(to));
            Some(flows.iter().find(|flow| flow.contains(&addresses))?.rsplit(':').next()?.to_owned())
        })
    };
    for (leaf, pairs) in [("leaf1", [(0, 1), (2, 3)]), ("leaf2", [(1, 0), (3, 2)])] {
        let [one, other] = job.wait_for("routes", |_| Some(uplinks(leaf, pairs)).filter(|both| !both.contains(&None)));
        assert_ne!(one, other, "{:#?}", tree.flows(leaf));
    }
    cluster.write("stop", "");
    job.wait().assert_success();
    wait_until("the routes to expire", || !tree.flows("leaf1").concat().contains("nw_src"));
}

#[test]
fn untagged_connections_take_both_spines() {
    let cluster = Cluster::new(2);
    let (tree, _controller) = FatTree::with_taggers(&cluster, 2, MPI_ON_SPINE1);
    let connect = "import socket\nfor _ in range(200): socket.socket().connect_ex(('node2', 1))";
    let bytes = tree.spine_bytes_during(|| {
        cluster.host("node1").command("/usr/bin/python3 -c").arg(connect).run().assert_success();
    });
    assert!(bytes.iter().all(|&share| share * 5 > bytes[0] + bytes[1]), "{bytes:?}");
}

#[test]
fn tables_stay_under_their_limit_and_the_job_goes_on() {
    let cluster = Cluster::new(6);
    let (tree, mut controller) = FatTree::with_taggers(&cluster, 6, "max_flows = 64");
    let app = Steps::new(Mpi::OpenMpi4).with("--pattern mixed --message-kib 4 --steps 6");
    let hosts = "node1:2,node2:2,node3,node4,node5,node6";
    let mut job = cluster.start(&format!("ckpt run --flow-tags -hosts {hosts} {app}"));
    job.wait_for("its end", |job| {
        FatTree::bridges().for_each(|bridge| assert!(tree.flows(bridge).len() <= 64, "{:#?}", tree.flows(bridge)));
        job.stdout().contains("checksum").then_some(())
    });
    job.wait().assert_checksum(&app.checksum(8));
    controller.wait_for_stderr("raise max_flows");
}

#[test]
fn the_controller_refuses_bad_settings_and_reads_them_as_any_editor_saves_them() {
    let cluster = Cluster::new(0);
    cluster.write("typo.toml", "[primitives]\nbroadcast.module = 'spread'\n");
    cluster
        .run("ckpt flow controller --config typo.toml")
        .assert_code(125)
        .assert_stderr("typo.toml: \"broadcast\" is no primitive");
    cluster
        .run("ckpt flow -q controller -config=none.toml")
        .assert_code(125)
        .assert_stderr("none.toml: cannot read it");

    cluster.write("windows.toml", b"\xef\xbb\xbf# caf\xe9\r\n[primitives]\r\nbcast.module = 'spread'");
    let mut controller = cluster.start("ckpt flow controller --config windows.toml --listen [::1]:7000");
    controller.wait_for_stderr("switches on [::1]:7000");
    cluster
        .run("ckpt flow controller --listen [::1]:7000")
        .assert_code(125)
        .assert_stderr("cannot listen on [::1]:7000");
}

#[test]
fn a_switch_with_less_room_than_the_limit_makes_the_controller_lower_it() {
    let cluster = Cluster::new(4);
    let (tree, mut controller) = FatTree::with_taggers(&cluster, 4, "max_flows = 256");
    tree.shell(
        "ovs-vsctl -- --id=@small create Flow_Table flow_limit=12 overflow_policy=refuse \
         -- set bridge leaf1 flow_tables:1=@small flow_tables:2=@small",
    );
    let app = Steps::new(Mpi::OpenMpi4).with("--pattern all --message-kib 4");
    let mut job = start(&cluster, "-hosts node1,node2,node3,node4", &app);
    controller.wait_for_stderr("max_flows is lowered to 64");
    cluster.release();
    job.wait().assert_checksum(&app.checksum(4));
}

#[test]
fn hosts_that_share_a_port_through_an_ordinary_bridge_get_each_others_tagged_packets() {
    let cluster = Cluster::new(4);
    let _network = FatTree::with_taggers(&cluster, 2, "");
    for node in ["node3", "node4"].map(|name| cluster.host(name)) {
        node.root_shell("ethtool --offload eth0 tx off");
        install_tagger(&node);
    }
    let app = Steps::new(Mpi::OpenMpi4);
    cluster.run(&format!("ckpt run --flow-tags -hosts node2,node3,node4 {app}")).assert_checksum(&app.checksum(3));
}
