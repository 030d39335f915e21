//! Where each MAC address is, and which one each IP address has.

use crate::{
    openflow::Mac,
    packet::{BROADCAST, Packet},
    topology::Endpoint,
};
use std::{cmp::Reverse, collections::BTreeMap, net::IpAddr, time::Instant};

pub struct Hosts {
    /// The port by which each MAC address is reached.
    ports: BTreeMap<Mac, (Endpoint, Instant)>,
    /// All the ports that each has sent from. A host with bonded links has several.
    senders: BTreeMap<Host, ((), Instant)>,
    macs: BTreeMap<IpAddr, (Mac, Instant)>,
    /// Beyond this many entries of any kind, the one that was heard of longest ago is forgotten.
    limit: usize,
}

/// A host's network interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host {
    pub mac: Mac,
    pub port: Endpoint,
}

impl Hosts {
    pub fn new(limit: usize) -> Self {
        Self { ports: BTreeMap::new(), senders: BTreeMap::new(), macs: BTreeMap::new(), limit }
    }

    /// Learns from a packet that has come in at `port`. Returns whether it is news.
    ///
    /// A known host moves only when it announces itself, as it does after a migration or a change of its active link.
    pub fn learn(&mut self, packet: &Packet, port: Endpoint, now: Instant) -> bool {
        let mac = packet.source;
        let is_new_sender = remember(&mut self.senders, Host { mac, port }, (), self.limit, now);
        let may_move = packet.claimed_ip.is_some() || packet.destination == BROADCAST || !self.ports.contains_key(&mac);
        let has_moved = may_move && remember(&mut self.ports, mac, port, self.limit, now);
        let has_new_ip = packet.claimed_ip.is_some_and(|ip| remember(&mut self.macs, ip, mac, self.limit, now));
        is_new_sender || has_moved || has_new_ip
    }

    /// Forgets the hosts at other ports. The next packet of such a host, from any port, is then reported.
    pub fn retain_at(&mut self, is_kept: impl Fn(Endpoint) -> bool) {
        self.ports.retain(|_, (port, _)| is_kept(*port));
        self.senders.retain(|sender, _| is_kept(sender.port) && self.ports.contains_key(&sender.mac));
    }

    pub fn senders(&self) -> impl Iterator<Item = Host> {
        self.senders.keys().copied()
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

    /// Lists the IP addresses whose hosts are known. Those that were heard of last come first.
    pub fn addresses(&self) -> Vec<(IpAddr, Host)> {
        let mut addresses: Vec<_> = self.macs.keys().filter_map(|&ip| Some((ip, self.with_ip(ip)?))).collect();
        addresses.sort_by_cached_key(|(ip, _)| Reverse(self.macs[ip].1));
        addresses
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
