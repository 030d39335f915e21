//! Where each MAC address is, and which one each IP address has.

use crate::{openflow::Mac, topology::Endpoint};
use std::{collections::BTreeMap, net::IpAddr, time::Instant};

pub struct Hosts {
    ports: BTreeMap<Mac, (Endpoint, Instant)>,
    macs: BTreeMap<IpAddr, (Mac, Instant)>,
    /// Beyond this many addresses of either kind, the one that was heard of longest ago is forgotten.
    limit: usize,
}

/// A host's network interface.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    pub mac: Mac,
    pub port: Endpoint,
}

impl Hosts {
    pub fn new(limit: usize) -> Self {
        Self { ports: BTreeMap::new(), macs: BTreeMap::new(), limit }
    }

    /// Returns whether this is news.
    pub fn learn(&mut self, host: Host, ip: Option<IpAddr>, now: Instant) -> bool {
        let has_moved = remember(&mut self.ports, host.mac, host.port, self.limit, now);
        let has_new_ip = ip.is_some_and(|ip| remember(&mut self.macs, ip, host.mac, self.limit, now));
        has_moved || has_new_ip
    }

    /// Forgets the hosts at other ports.
    pub fn retain_at(&mut self, is_kept: impl Fn(Endpoint) -> bool) {
        self.ports.retain(|_, (port, _)| is_kept(*port));
    }

    pub fn with_mac(&self, mac: Mac) -> Option<Host> {
        self.ports.get(&mac).map(|&(port, _)| Host { mac, port })
    }

    pub fn with_ip(&self, ip: IpAddr) -> Option<Host> {
        self.with_mac(self.macs.get(&ip)?.0)
    }

    pub fn all(&self) -> impl Iterator<Item = Host> {
        self.ports.iter().map(|(&mac, &(port, _))| Host { mac, port })
    }

    /// Lists the IP addresses whose hosts are known, those of IPv4 first.
    pub fn addresses(&self) -> impl Iterator<Item = (IpAddr, Host)> {
        self.macs.keys().filter_map(|&ip| Some((ip, self.with_ip(ip)?)))
    }
}

/// Returns whether the key had no value or another.
fn remember<K: Ord + Copy, V: PartialEq + Copy>(
    table: &mut BTreeMap<K, (V, Instant)>,
    key: K,
    value: V,
    limit: usize,
    now: Instant,
) -> bool {
    let earlier = table.insert(key, (value, now));
    if table.len() > limit
        && let Some((&oldest, _)) = table.iter().min_by_key(|(_, (_, heard_at))| heard_at)
    {
        table.remove(&oldest);
    }
    earlier.is_none_or(|(earlier, _)| earlier != value)
}
