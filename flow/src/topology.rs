//! The graph of switches, and the shortest paths through it.

use crate::openflow::{PortNumber, SwitchId};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
};

/// The most paths between two switches that a module is offered.
const MAX_PATHS: usize = 256;

/// A port of a switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Endpoint {
    pub switch: SwitchId,
    pub port: PortNumber,
}

/// One direction of a cable between two switches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    pub from: Endpoint,
    pub to: SwitchId,
    /// A link that may be broken is used only where there is no other way.
    pub is_doubtful: bool,
}

impl Link {
    fn length(&self) -> u32 {
        if self.is_doubtful { 1000 } else { 1 }
    }
}

/// The ports by which a packet leaves each switch on its way.
pub type Path = Vec<Endpoint>;

#[derive(Debug, Default)]
pub struct Topology {
    pub names: BTreeMap<SwitchId, String>,
    pub links: Vec<Link>,
    /// For a switch and a destination, the links that start a shortest path. No mixture of such links makes a loop.
    next_links: BTreeMap<(SwitchId, SwitchId), Vec<Link>>,
}

impl Topology {
    pub fn new(names: BTreeMap<SwitchId, String>, links: Vec<Link>) -> Self {
        let mut links_to: BTreeMap<SwitchId, Vec<Link>> = BTreeMap::new();
        for &link in &links {
            links_to.entry(link.to).or_default().push(link);
        }
        let mut next_links: BTreeMap<_, Vec<Link>> = BTreeMap::new();
        for &destination in links_to.keys() {
            let distances = distances_to(destination, &links_to);
            let is_shortest = |link: &&Link| {
                let rest = distances.get(&link.to);
                rest.is_some_and(|rest| distances[&link.from.switch] == rest + link.length())
            };
            for &link in links.iter().filter(is_shortest) {
                next_links.entry((link.from.switch, destination)).or_default().push(link);
            }
        }
        Self { names, links, next_links }
    }

    /// The ports of `from` that start a shortest path to `to`.
    pub fn next_ports(&self, from: SwitchId, to: SwitchId) -> Vec<PortNumber> {
        self.next_links.get(&(from, to)).into_iter().flatten().map(|link| link.from.port).collect()
    }

    /// Lists the shortest paths between two different switches.
    pub fn paths(&self, from: SwitchId, to: SwitchId) -> Vec<Path> {
        let mut paths = Vec::new();
        let mut unfinished = vec![(from, Path::new())];
        while let Some((switch, path)) = unfinished.pop().filter(|_| paths.len() < MAX_PATHS) {
            for link in self.next_links.get(&(switch, to)).into_iter().flatten() {
                let longer = [&path[..], &[link.from]].concat();
                if link.to == to {
                    paths.push(longer);
                } else {
                    unfinished.push((link.to, longer));
                }
            }
        }
        paths.sort();
        paths
    }

    /// The hops of a path to `to` at which there is more than one way to go.
    pub fn forks(&self, path: &Path, to: SwitchId) -> Path {
        path.iter().copied().filter(|hop| self.next_ports(hop.switch, to).len() > 1).collect()
    }

    /// Whether `name` is the switch's name, or its datapath id in hexadecimal.
    pub fn is_called(&self, switch: SwitchId, name: &str) -> bool {
        let id = SwitchId::from_str_radix(name.trim_start_matches("0x"), 16);
        self.names.get(&switch).is_some_and(|own| own == name) || id == Ok(switch) && name.len() >= 16
    }
}

/// Dijkstra's algorithm, against the direction of the links.
fn distances_to(destination: SwitchId, links_to: &BTreeMap<SwitchId, Vec<Link>>) -> BTreeMap<SwitchId, u32> {
    let mut distances = BTreeMap::new();
    let mut nearest = BinaryHeap::from([Reverse((0, destination))]);
    while let Some(Reverse((distance, switch))) = nearest.pop() {
        if distances.contains_key(&switch) {
            continue;
        }
        distances.insert(switch, distance);
        let arriving = links_to.get(&switch).into_iter().flatten();
        nearest.extend(arriving.map(|link| Reverse((distance + link.length(), link.from.switch))));
    }
    distances
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn paths_are_loop_free_equally_long_and_found_wherever_links_lead(
            cables in vec((0..6u64, 0..6u64, any::<bool>()), 0..20),
        ) {
            let link = |(port, &(from, to, is_doubtful))| Link { from: Endpoint { switch: from, port }, to, is_doubtful };
            let links: Vec<Link> = (0..).zip(&cables).map(link).collect();
            let topology = Topology::new(BTreeMap::new(), links.clone());
            let mut reached = vec![0];
            while let Some(link) = links.iter().find(|link| reached.contains(&link.from.switch) && !reached.contains(&link.to)) {
                reached.push(link.to);
            }
            for to in 1..6 {
                let paths = topology.paths(0, to);
                prop_assert_eq!(paths.is_empty(), !reached.contains(&to));
                let length = |path: &Path| path.iter().map(|hop| links[hop.port as usize].length()).sum::<u32>();
                for path in &paths {
                    prop_assert_eq!(length(path), length(&paths[0]));
                    let mut visited = vec![0];
                    for hop in path {
                        prop_assert_eq!(Some(&hop.switch), visited.last());
                        prop_assert!(!visited.contains(&links[hop.port as usize].to));
                        visited.push(links[hop.port as usize].to);
                    }
                    prop_assert_eq!(visited.last(), Some(&to));
                }
            }
        }
    }
}
