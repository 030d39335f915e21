//! Faults of the network and of the controller, none of which may cost a job more than time.

use crate::{MPI_ON_SPINE1, start, wait_for_traffic_on};
use ckpt_tests::{Cluster, Mpi, Steps, flow::FatTree};

#[test]
fn a_job_outlives_lost_links_and_returns_to_its_spine() {
    let cluster = Cluster::new(2);
    let (tree, _controller) = FatTree::with_taggers(&cluster, 2, MPI_ON_SPINE1);
    let app = Steps::new(Mpi::OpenMpi4);
    let mut job = start(&cluster, "-hosts node1,node2", &app);
    // The second fault loses every frame in one direction, while both ports stay up.
    let drop_all =
        "nft 'table netdev cut { chain out { type filter hook egress device spine1-leaf2 priority 0; drop; }; }'";
    let faults =
        [("ip link set spine1-leaf2 down", "ip link set spine1-leaf2 up"), (drop_all, "nft delete table netdev cut")];
    for (step, (fault, repair)) in (2..).zip(faults) {
        wait_for_traffic_on(&tree, &mut job, 0);
        tree.shell(fault);
        wait_for_traffic_on(&tree, &mut job, 1);
        cluster.go_to(&mut job, step);
        tree.shell(repair);
    }
    wait_for_traffic_on(&tree, &mut job, 0);
    cluster.release();
    job.wait().assert_checksum(&app.checksum(2));
}

#[test]
fn a_job_outlives_a_restarted_controller_and_restarted_switches() {
    let cluster = Cluster::new(2);
    let (tree, mut controller) = FatTree::with_taggers(&cluster, 2, MPI_ON_SPINE1);
    let app = Steps::new(Mpi::OpenMpi4);
    let mut job = start(&cluster, "-hosts node1,node2", &app);

    // With no controller, hosts still find each other, and a checkpoint makes new connections.
    controller.kill();
    cluster.host("node1").root_shell("ip neighbour flush all");
    cluster.checkpoint_at(&mut job, 2);
    wait_for_traffic_on(&tree, &mut job, 0);

    let mut controller = tree.start_controller(&MPI_ON_SPINE1.replace("spine1", "spine2"));
    wait_for_traffic_on(&tree, &mut job, 1);
    tree.shell("pid=$(cat /run/ovs-vswitchd.pid); kill -KILL $pid; tail --pid=$pid -s 0.01 -f /dev/null");
    controller.wait_for_stderr("switch spine1 is disconnected");
    tree.start_switches();
    cluster.go_to(&mut job, 3);
    wait_for_traffic_on(&tree, &mut job, 1);

    // One switch loses its controller and its flows, while the others go on.
    tree.shell("ovs-vsctl del-controller spine2");
    wait_for_traffic_on(&tree, &mut job, 0);
    tree.shell("ovs-vsctl set-controller spine2 tcp:127.0.0.1:6653");
    wait_for_traffic_on(&tree, &mut job, 1);
    cluster.release();
    job.wait().assert_checksum(&app.checksum(2));
    assert!(!controller.stderr().contains("refused a request"));
}

#[test]
fn a_packet_with_an_unknown_tag_is_delivered() {
    let cluster = Cluster::new(2);
    let _network = FatTree::with_taggers(&cluster, 2, "");
    let [node1, node2] = ["node1", "node2"].map(|name| cluster.host(name));
    // No primitive has the number 14. The controller has not heard of the second host yet either.
    for ip in [node2.ipv4().to_string(), node2.ipv6().to_string()] {
        node1.root_shell(&format!("ip neighbour replace {ip} lladdr ce:e1:23:45:67:89 dev eth0"));
    }
    // A host's real address may look like a tag too.
    node1.root_shell("ip link set eth0 address ce:30:00:00:00:01");
    for name in ["node2", "node2-v6"] {
        node1.run(&format!("ssh {name} hostname")).assert_success().assert_stdout("node2");
    }
}

/// Poses as switches that send a short length, another version, a cut message, and then noise in good frames.
const BROKEN_SWITCHES: &str = r#"
import random, socket, struct
random.seed(1)
def message(kind, body=b"", version=4):
    return struct.pack("!BBHI", version, kind, 8 + len(body), 0) + body
greeting = message(0) + message(6, struct.pack("!Q16x", 99))
noise = b"".join(message(random.randrange(1, 30), random.randbytes(random.randrange(200))) for _ in range(5000))
for sent in [greeting + b"\4\12\0\3\0\0\0\0", message(0, version=1), greeting + message(10, bytes(40))[:20], greeting + noise]:
    with socket.create_connection(("127.0.0.1", 6653)) as switch:
        switch.sendall(sent)
        switch.shutdown(socket.SHUT_WR)
        while switch.recv(65536):
            pass
"#;

#[test]
fn malformed_messages_disturb_neither_the_controller_nor_a_job() {
    let cluster = Cluster::new(2);
    let (tree, mut controller) = FatTree::with_taggers(&cluster, 2, MPI_ON_SPINE1);
    let app = Steps::new(Mpi::OpenMpi4);
    let mut job = start(&cluster, "-hosts node1,node2", &app);
    tree.switches.command("/usr/bin/python3 -c").arg(BROKEN_SWITCHES).run().assert_success();
    for cause in ["malformed header", "does not speak OpenFlow 1.3", "ended within a message", "a message is ignored"] {
        controller.wait_for_stderr(cause);
    }
    tree.shell("ip link set spine1-leaf1 down");
    wait_for_traffic_on(&tree, &mut job, 1);
    cluster.release();
    job.wait().assert_checksum(&app.checksum(2));
    assert!(controller.is_running());
}
