//! `ckpt flow tagger`, and the rules of its BPF program.

use ckpt_abi::flow::{Declaration, Primitive, Tag};
use ckpt_tests::{
    Cluster, Host, Job,
    flow::{Sniffer, make_hub},
    wait_until,
};
use std::process::Stdio;

/// Connects to the port that the test listens on, prints the socket's cookie, and sends each line of its input.
const SENDER: &str = r#"
import socket, sys
connection = socket.create_connection(("node2", 5000))
connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
print("cookie", int.from_bytes(connection.getsockopt(socket.SOL_SOCKET, 57, 8), sys.byteorder), flush=True)
for line in sys.stdin.buffer:
    connection.send(line)
"#;
const LISTENER: &str =
    "import socket, signal; s = socket.create_server(('', 5000)); print('ready', flush=True); signal.pause()";
const DECLARER: &str =
    "import socket, sys; socket.socket(type=socket.SOCK_DGRAM).sendto(bytes.fromhex(sys.argv[1]), ('node2', 9))";

fn as_root(host: &Host, arguments: &str) -> ckpt_tests::Outcome {
    host.command(&format!("ckpt flow tagger {arguments}")).as_root().run()
}

/// Has the sender send one packet, and returns its tag.
fn tag_of_next_packet(host: &Host, sender: &mut Job) -> Option<Tag> {
    let mut sniffer = Sniffer::on(host);
    sender.write_stdin("123456789\n");
    let mut found = None;
    wait_until("the packet", || {
        found = sniffer.take().into_iter().find(|stream| stream.destination.port() == 5000 && stream.payload_bytes > 0);
        found.is_some()
    });
    found.unwrap().tag
}

#[test]
fn only_its_owner_can_tag_a_connection_and_unsent_bytes_keep_their_tag() {
    let cluster = Cluster::new(2);
    let node = cluster.host("node1");
    as_root(&node, "install eth0").assert_success();
    make_hub(&cluster, &["node2"]);
    let mut listener = cluster.host("node2").command("/usr/bin/python3 -c").arg(LISTENER).start();
    listener.wait_for_stdout("ready");
    let mut sender = node.command("/usr/bin/python3 -c").arg(SENDER).stdin(Stdio::piped()).start();
    let cookie = sender.wait_for_stdout("cookie").strip_prefix("cookie ").unwrap().parse().unwrap();

    let tag = |primitive| Tag { primitive, communicator: 1, source: 2, destination: 3 };
    let declare = |primitive, unsent| {
        let mut bytes = Declaration { cookie, unsent, tag: tag(primitive) }.to_bytes();
        // Whatever the user gives as the first byte, the tagger writes a tag.
        bytes[Declaration::TAG_OFFSET] = 0x02;
        node.command("/usr/bin/python3 -c").args([DECLARER, &hex::encode(bytes)])
    };
    declare(Primitive::Bcast, 0).as_root().run().assert_success();
    assert_eq!(tag_of_next_packet(&node, &mut sender), None);

    declare(Primitive::Bcast, 0).run().assert_success();
    declare(Primitive::Scan, 0).as_root().run().assert_success();
    assert_eq!(tag_of_next_packet(&node, &mut sender), Some(tag(Primitive::Bcast)));

    declare(Primitive::Reduce, 20).run().assert_success();
    let tags = [(); 3].map(|()| tag_of_next_packet(&node, &mut sender));
    assert_eq!(tags, [Primitive::Bcast, Primitive::Bcast, Primitive::Reduce].map(|primitive| Some(tag(primitive))));

    as_root(&node, "remove eth0").assert_success();
    assert_eq!(tag_of_next_packet(&node, &mut sender), None);
}

#[test]
fn install_and_remove_can_be_repeated_and_leave_other_filters_alone() {
    let cluster = Cluster::new(0);
    let host = cluster.head();
    let filters = || host.root_shell("tc filter show dev eth0 egress");
    host.root_shell("tc qdisc add dev eth0 clsact; tc filter add dev eth0 egress u32 match u32 0 0 classid 1:1");
    let others = filters();
    as_root(&host, "install eth0").assert_success();
    as_root(&host, "install eth0").assert_success();
    assert_eq!(filters().matches("ckpt-tagger").count(), 1);

    host.run("ckpt flow tagger remove eth0").assert_code(125).assert_stderr("only root may");
    as_root(&host, "remove eth0").assert_success().assert_stderr("is removed");
    as_root(&host, "remove eth0").assert_success().assert_stderr("has no tagger");
    assert_eq!(filters(), others);
}

#[test]
fn a_tagger_that_cannot_be_installed_says_why() {
    let cluster = Cluster::new(0);
    let host = cluster.head();
    host.run("ckpt flow tagger install eth0").assert_code(125).assert_stderr("only root may");
    as_root(&host, "install eth9").assert_code(125).assert_stderr("no interface \"eth9\"; it has lo");
    as_root(&host, "install lo").assert_code(125).assert_stderr("no Ethernet interface");
    host.root_shell("tc qdisc add dev eth0 ingress");
    as_root(&host, "install eth0").assert_code(125).assert_stderr("no `ingress` qdisc");
}
