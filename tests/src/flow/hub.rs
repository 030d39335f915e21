//! A network that delivers tagged packets with no controller, and much faster than Open vSwitch in user space.

use crate::{Cluster, system::output_of};

/// Has the cluster's switch send every frame to all hosts, and these hosts take frames for any MAC address.
pub fn make_hub(cluster: &Cluster, hosts: &[&str]) {
    output_of(cluster.head().setup().on_switch("ip").args("link set net0 type bridge ageing_time 0".split(' ')));
    for host in hosts.iter().map(|name| cluster.host(name)) {
        host.root_shell(&format!(
            "nft 'table netdev last_hop {{ chain in {{
                type filter hook ingress device eth0 priority 0
                ip daddr {} meta pkttype set host
            }}; }}'",
            host.ipv4()
        ));
    }
}
