//! Which host each node runs on, as hosts are lost and spares take their place.

use super::{job_state::JobState, notice::Refusal};
use crate::job::Host;
use ckpt_abi::message::NodeId;
use ckpt_restart::place::{HostLoad, place};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};

#[derive(Debug, Default)]
pub struct Placement {
    assigned: BTreeMap<NodeId, Host>,
    usable: Vec<Host>,
    spares: Vec<Host>,
    /// The hosts that are out of use, the one lost longest ago first.
    lost: VecDeque<Host>,
    /// A lost host that is being tried again.
    retried: Option<String>,
    /// After a failure, the hosts whose proxies ran to the last.
    survivors: Option<HashSet<String>>,
}

impl Placement {
    /// Nodes that are not in `assigned` get one of `hosts`.
    pub fn new(assigned: BTreeMap<NodeId, Host>, hosts: &[Host], spares: &[Host]) -> Self {
        let mut usable = hosts.to_vec();
        let mut known: HashSet<&str> = hosts.iter().map(|host| host.name.as_str()).collect();
        usable.extend(assigned.values().filter(|host| known.insert(&host.name)).cloned());
        let spares = spares.iter().filter(|host| known.insert(&host.name)).cloned().collect();
        Self { assigned, usable, spares, ..Self::default() }
    }

    /// Gives each living node of `state` its host.
    pub fn assign(&mut self, state: &mut JobState) -> Result<(), Refusal> {
        let size = |node: NodeId| state.weight_of(node);
        let mut load: HashMap<&str, u32> = HashMap::new();
        for (&node, host) in &self.assigned {
            *load.entry(&host.name).or_default() += size(node);
        }
        let load_of =
            |host: &Host| HostLoad { slots: host.slots, ranks: load.get(host.name.as_str()).copied().unwrap_or(0) };
        let loads: Vec<HostLoad> = self.usable.iter().map(load_of).collect();
        let mut unassigned = state.living_nodes();
        unassigned.retain(|node| !self.assigned.contains_key(node));
        let sizes: Vec<u32> = unassigned.iter().map(|&node| size(node)).collect();
        let chosen = place(&sizes, &loads).ok_or(Refusal::NoHostLeft)?;
        for (node, index) in unassigned.into_iter().zip(chosen) {
            self.assigned.insert(node, self.usable[index].clone());
        }
        for (node, host) in &mut state.hosts {
            host.clone_from(&self.assigned[node]);
        }
        Ok(())
    }

    /// The host that has been left is not used again, as it is failing or wanted back.
    pub fn note_move(&mut self, from: &str, to: &Host) {
        for host in self.assigned.values_mut().filter(|host| host.name == from) {
            host.clone_from(to);
        }
        let is_neither = |host: &Host| host.name != from && host.name != to.name;
        self.usable.retain(is_neither);
        self.spares.retain(is_neither);
        self.lost.retain(is_neither);
        self.usable.push(to.clone());
    }

    /// The hosts in use that may well be dead: spares, and those that were lost before.
    pub fn suspect_hosts(&self) -> BTreeSet<String> {
        let Some(survivors) = &self.survivors else { return BTreeSet::new() };
        let in_use = self.assigned.values().map(|host| &host.name);
        in_use.filter(|name| !survivors.contains(*name)).cloned().collect()
    }

    /// A few of the hosts that the job may use and that have no node, those never lost first.
    pub fn idle_hosts(&self) -> Vec<String> {
        const ENOUGH: usize = 8;
        let in_use: HashSet<&String> = self.assigned.values().map(|host| &host.name).collect();
        let known = self.usable.iter().chain(&self.spares).chain(&self.lost).map(|host| &host.name);
        known.filter(|name| !in_use.contains(name)).take(ENOUGH).cloned().collect()
    }

    /// Whether `lost` is just the host that was tried again, whose loss is no new failure.
    pub fn is_failed_retry(&self, lost: &BTreeSet<String>) -> bool {
        lost.len() == 1 && lost.first() == self.retried.as_ref()
    }

    /// Takes hosts out of use. Their nodes go to spares. Failing that, one host that was lost earlier
    /// is tried again, since it may have come back. Failing that, they join the survivors.
    pub fn lose(&mut self, lost: &BTreeSet<String>, may_retry: bool) {
        self.retried = None;
        self.assigned.retain(|_, host| !lost.contains(&host.name));
        let survivors: HashSet<String> = self.assigned.values().map(|host| host.name.clone()).collect();
        self.usable.append(&mut self.spares);
        let newly_lost: Vec<Host> = self.usable.extract_if(.., |host| lost.contains(&host.name)).collect();
        let idle = self.usable.iter().filter(|host| !survivors.contains(&host.name)).count();
        self.survivors = Some(survivors);

        let is_short = idle < lost.len();
        let all_went_at_once = self.assigned.is_empty() && (lost.len() > 1 || self.lost.is_empty());
        if is_short && all_went_at_once {
            // The fault is then more likely the launcher's or the network's.
            self.usable.extend(newly_lost);
            self.usable.extend(self.lost.drain(..));
            return;
        }
        if is_short
            && (may_retry || self.usable.is_empty())
            && let Some(host) = self.lost.pop_front()
        {
            self.retried = Some(host.name.clone());
            self.usable.push(host);
        }
        self.lost.extend(newly_lost);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::Job;
    use ckpt_abi::message::NodeLayout;

    /// A job on a, b and c loses hosts, a set at a time. Returns where its nodes end up.
    fn after(spares: &str, losses: &[&str]) -> String {
        let named = |names: &str| -> Vec<Host> {
            names.chars().map(|name| Host { name: name.into(), slots: 1, user: None }).collect()
        };
        let mut job = Job::default();
        job.world.nodes = (0..3).map(|rank| NodeLayout { host: String::new(), ranks: vec![rank] }).collect();
        let mut state = JobState::new(job, Default::default(), (0..).zip(named("abc")).collect());
        let mut placement = Placement::new(state.hosts.clone(), &[], &named(spares));
        for lost in losses {
            let lost = lost.chars().map(String::from).collect();
            placement.lose(&lost, !placement.is_failed_retry(&lost));
            placement.assign(&mut state).unwrap();
        }
        state.hosts.into_values().map(|host| host.name).collect()
    }

    #[test]
    fn spares_come_first_then_a_host_lost_earlier_then_the_survivors() {
        assert_eq!(after("x", &["b"]), "axc");
        assert_eq!(after("x", &["b", "c"]), "axb");
        assert_eq!(after("x", &["b", "c", "b"]), "axa");
        assert_eq!(after("", &["ab"]), "ccc");
    }

    #[test]
    fn a_job_that_loses_every_host_is_not_packed_onto_one() {
        assert_eq!(after("", &["abc"]), "abc");
        assert_eq!(after("x", &["abc"]), "xab");
        assert_eq!(after("", &["ab", "c"]), "aaa");
    }
}
