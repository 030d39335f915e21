//! A two-level fat tree of Open vSwitch bridges, which all of a cluster's traffic crosses.

use crate::{Cluster, Host, HostOptions, Job};
use std::fs;

const SPINES: [&str; 2] = ["spine1", "spine2"];
const LEAVES: [&str; 2] = ["leaf1", "leaf2"];

/// Open vSwitch keeps its files in the `/run` of its own host.
const FOLDERS: &str = "export OVS_RUNDIR=/run OVS_LOGDIR=/run OVS_DBDIR=/run OVS_SYSCONFDIR=/run";

#[derive(Clone, Copy, Debug, Default)]
pub struct TreeOptions {
    /// The speed of each link between a leaf and a spine, if it is limited.
    pub link_mbits: Option<u32>,
    /// Whether to use the kernel's datapath, which only guests have, and not the one in user space.
    pub is_in_kernel: bool,
}

/// The bridges `leaf1`, `leaf2`, `spine1` and `spine2`, on a host of their own called `switches`.
///
/// Nodes with odd numbers are on `leaf1`, as is the head, and those with even numbers on `leaf2`.
/// The port of one bridge towards another is called like `leaf1-spine2`.
pub struct FatTree {
    pub switches: Host,
    nodes: Vec<Host>,
}

impl FatTree {
    /// Moves the cluster's first `nodes` nodes to the leaves. No packet passes until the bridges are given flows.
    pub fn new(cluster: &Cluster, nodes: usize, options: TreeOptions) -> Self {
        let switches = cluster.add_host("switches", HostOptions::default());
        let tree = Self { switches, nodes: (1..=nodes).map(|node| cluster.host(&format!("node{node}"))).collect() };
        // The host's own link becomes the first leaf's link to the head.
        tree.shell(
            "echo 1 | tee /proc/sys/net/ipv6/conf/default/disable_ipv6 /proc/sys/net/ipv6/conf/eth0/disable_ipv6",
        );
        tree.shell("ip address flush dev eth0");
        let mut ports = vec![("leaf1", "eth0".to_owned())];
        for (node, leaf) in tree.nodes.iter().zip(LEAVES.into_iter().cycle()) {
            node.move_cable(&tree.switches, node.name());
            ports.push((leaf, node.name().to_owned()));
        }
        // The datapath in user space forwards a packet as it is, so its checksum must be filled in already.
        for host in tree.nodes.iter().chain([&cluster.head()]).filter(|_| !options.is_in_kernel) {
            host.root_shell("ethtool --offload eth0 tx off");
        }
        for (leaf, spine) in LEAVES.into_iter().flat_map(|leaf| SPINES.map(|spine| (leaf, spine))) {
            let up = format!("{leaf}-{spine}");
            let down = format!("{spine}-{leaf}");
            tree.lay_cable(&up, &down, options);
            ports.extend([(leaf, up), (spine, down)]);
        }

        tree.shell(
            "ovsdb-tool create /run/conf.db
            ovsdb-server /run/conf.db --remote=punix:/run/db.sock --detach --log-file >/dev/null 2>&1",
        );
        let datapath = if options.is_in_kernel { "system" } else { "netdev" };
        let settings = format!("datapath_type={datapath} protocols=OpenFlow13 fail_mode=secure");
        let bridges = Self::bridges().map(|name| format!(" -- add-br {name} -- set bridge {name} {settings}"));
        let ports = ports.iter().map(|(bridge, port)| format!(" -- add-port {bridge} {port}"));
        tree.shell(&format!("ovs-vsctl --no-wait init{}", String::from_iter(bridges.chain(ports))));
        tree.start_switches();
        tree
    }

    /// Makes the tree, puts a tagger on each node, and starts a controller with these settings.
    pub fn with_taggers(cluster: &Cluster, nodes: usize, settings: &str) -> (Self, Job) {
        let tree = Self::new(cluster, nodes, TreeOptions::default());
        tree.install_taggers();
        let controller = tree.start_controller(settings);
        (tree, controller)
    }

    pub fn bridges() -> impl Iterator<Item = &'static str> {
        LEAVES.into_iter().chain(SPINES)
    }

    /// Joins two ports. To limit their rate, it puts a hop between them that repeats each frame.
    ///
    /// All of the datapath's ports send through one socket, which a queue on one of them would fill. A mirrored frame
    /// no longer counts against that socket.
    fn lay_cable(&self, one: &str, other: &str, options: TreeOptions) {
        let Some(mbits) = options.link_mbits else {
            self.shell(&format!("ip link add {one} up type veth peer name {other}; ip link set {other} up"));
            return;
        };
        for port in [one, other] {
            self.shell(&format!(
                "ip link add {port} up type veth peer name {port}-x
                ip link set {port}-x up
                tc qdisc add dev {port}-x root tbf rate {mbits}mbit burst 32kb latency 20ms
                tc qdisc add dev {port}-x clsact"
            ));
        }
        for (from, to) in [(one, other), (other, one)] {
            self.shell(&format!(
                "tc filter add dev {from}-x ingress u32 match u32 0 0 action mirred egress mirror dev {to}-x"
            ));
        }
    }

    /// Runs a script as root, with Open vSwitch's commands at hand, and returns its stdout.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        self.switches.root_shell(&format!("{FOLDERS}\n{script}"))
    }

    /// Starts the daemon that is all four switches. Its priority keeps ranks that spin from starving it.
    pub fn start_switches(&self) {
        self.shell("nice -n -19 ovs-vswitchd --detach --pidfile --log-file >/dev/null 2>&1");
        self.switches.mark_processes_as_services();
    }

    pub fn install_taggers(&self) {
        self.nodes.iter().for_each(super::install_tagger);
    }

    /// Starts a controller as the cluster's user, and returns once it knows the whole tree.
    pub fn start_controller(&self, settings: &str) -> Job {
        fs::write(self.switches.path("/run/flow.toml"), settings).unwrap();
        self.shell("chmod 644 /run/flow.toml");
        let mut controller = self.switches.start("ckpt flow controller -v --config /run/flow.toml");
        controller.wait_for_stderr("listening for OpenFlow 1.3 switches on 127.0.0.1:6653");
        self.switches.mark_processes_as_services();
        if self.shell("ovs-vsctl get-controller leaf1").is_empty() {
            let settings = "max_backoff=1000 connection_mode=out-of-band";
            let connect =
                |name| format!(" -- set-controller {name} tcp:127.0.0.1:6653 -- set controller {name} {settings}");
            self.shell(&format!("ovs-vsctl{}", String::from_iter(Self::bridges().map(connect))));
        }
        controller.wait_for_stderr("switches: 4, links between them: 4");
        controller
    }

    /// Gives the bridges, in place of a controller, one flow for each node's address. They use only `spine1`.
    pub fn install_static_flows(&self) {
        for bridge in ["leaf1", "leaf2", "spine1"] {
            let mut flows = String::from("priority=0,actions=flood\n");
            for (node, leaf) in self.nodes.iter().zip(LEAVES.into_iter().cycle()) {
                let port = match bridge {
                    "spine1" => format!("spine1-{leaf}"),
                    _ if bridge == leaf => node.name().to_owned(),
                    _ => format!("{bridge}-spine1"),
                };
                let mac = fs::read_to_string(node.path("/sys/class/net/eth0/address")).unwrap();
                flows += &format!("priority=1,dl_dst={},actions=output:{port}\n", mac.trim());
            }
            self.shell(&format!("ovs-ofctl -O OpenFlow13 add-flows {bridge} - <<END\n{flows}END"));
        }
    }

    /// Lists the entries of all of a bridge's tables.
    pub fn flows(&self, bridge: &str) -> Vec<String> {
        self.shell(&format!("ovs-ofctl -O OpenFlow13 --no-stats dump-flows {bridge}")).lines().map(Into::into).collect()
    }

    /// Counts the bytes that each spine has forwarded.
    pub fn spine_bytes(&self) -> [u64; 2] {
        let sent = |spine: &str, leaf: &str| -> u64 {
            let counter = self.switches.path(format!("/sys/class/net/{spine}-{leaf}/statistics/tx_bytes"));
            fs::read_to_string(counter).unwrap().trim().parse().unwrap()
        };
        SPINES.map(|spine| LEAVES.iter().map(|leaf| sent(spine, leaf)).sum())
    }

    /// Counts the bytes that each spine forwards while `work` runs.
    pub fn spine_bytes_during(&self, work: impl FnOnce()) -> [u64; 2] {
        let before = self.spine_bytes();
        work();
        let after = self.spine_bytes();
        [after[0] - before[0], after[1] - before[1]]
    }
}
