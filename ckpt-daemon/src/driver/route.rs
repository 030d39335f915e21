//! Finds out how each host is reached, and at which addresses its proxy can reach the launcher.

use crate::{
    hosts::slurm::components,
    job::{Host, Starter, settings::Settings, variables::Variables},
    protocol::address::{self, LOOPBACK},
    slurm::{self, standby},
};
use anyhow::{Result, ensure};
use ckpt_abi::message::NodeId;
use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

/// How a starter gets `ckpt proxy` running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartMethod {
    Fork,
    Ssh,
    /// The number is that of the hosts' component, in a heterogeneous job.
    Srun(Option<usize>),
}

/// A host, and the nodes that it carries.
pub type HostNodes = (Host, Vec<NodeId>);

/// The hosts of one starter. Only srun has more than one.
pub struct StarterGroup {
    pub method: StartMethod,
    pub hosts: Vec<HostNodes>,
}

pub struct Route {
    /// The launcher's addresses, the likeliest first.
    pub addresses: Vec<IpAddr>,
    pub groups: Vec<StarterGroup>,
}

/// This may wait for a name server.
pub fn find(nodes: &BTreeMap<NodeId, Host>, suspect_hosts: &BTreeSet<String>, settings: &Settings) -> Result<Route> {
    let hosts = group_by_host(nodes);
    let own_addresses = address::outward(None)?;
    let is_local = |host: &Host| host.user.is_none() && address::is_local(&host.name, &own_addresses);
    let remote_host = hosts.iter().map(|(host, _)| host).find(|host| !is_local(host));
    let starter = choose_starter(&hosts, remote_host.is_some(), settings)?;
    let forks_local_hosts = std::env::var_os("HYDRA_LAUNCHER_AUTOFORK").is_none_or(|value| value != "0");

    let mut addresses = address::outward(settings.iface.as_deref())?;
    match remote_host.filter(|_| starter != Starter::Fork) {
        Some(host) => address::prefer_route_to(&mut addresses, &host.name),
        None if settings.iface.is_none() && forks_local_hosts => addresses.clear(),
        None => {}
    }
    addresses.push(LOOPBACK);

    let own_starter = |entry: HostNodes| {
        let forks = starter == Starter::Fork || (forks_local_hosts && is_local(&entry.0));
        StarterGroup { method: if forks { StartMethod::Fork } else { StartMethod::Ssh }, hosts: vec![entry] }
    };
    let groups = match starter {
        Starter::Slurm => srun_groups(hosts, suspect_hosts, settings)?,
        Starter::Fork | Starter::Ssh => hosts.into_iter().map(own_starter).collect(),
    };
    Ok(Route { addresses, groups })
}

fn group_by_host(nodes: &BTreeMap<NodeId, Host>) -> Vec<HostNodes> {
    let mut by_name: BTreeMap<&str, HostNodes> = BTreeMap::new();
    for (&node, host) in nodes {
        let (_, nodes) = by_name.entry(&host.name).or_insert((host.clone(), Vec::new()));
        nodes.push(node);
    }
    by_name.into_values().collect()
}

/// Without `-launcher`, srun is used inside an allocation and ssh outside one.
fn choose_starter(hosts: &[HostNodes], has_remote_host: bool, settings: &Settings) -> Result<Starter> {
    let in_allocation = slurm::job_id().is_some();
    // srun knows hosts only by Slurm's names, which `localhost` is not.
    let own_node = std::env::var("SLURMD_NODENAME").ok();
    let slurm_knows_hosts = has_remote_host || hosts.iter().all(|(host, _)| Some(&host.name) == own_node.as_ref());
    let prefers_srun = in_allocation && settings.launcher_exec.is_none() && slurm_knows_hosts;
    let starter = settings.starter.unwrap_or(if prefers_srun { Starter::Slurm } else { Starter::Ssh });
    ensure!(
        starter != Starter::Slurm || in_allocation,
        "-launcher slurm needs a Slurm allocation; no rank was started. Outside one, use -launcher ssh"
    );
    Ok(starter)
}

/// A suspect host gets an srun of its own: srun refuses a whole step for one dead node, and would not say which.
/// So does each component of a heterogeneous job. So does the launcher's node if others stand by for its loss, as Slurm 26.05
/// kills the whole step of a lost node.
fn srun_groups(
    hosts: Vec<HostNodes>,
    suspect_hosts: &BTreeSet<String>,
    settings: &Settings,
) -> Result<Vec<StarterGroup>> {
    let mut apart = suspect_hosts.clone();
    apart.extend(standby::watched_node(settings));
    let mut component_of = BTreeMap::new();
    for (index, component) in components(&Variables::of_this_process(), Some(1))?.into_iter().enumerate() {
        for host in component {
            component_of.entry(host.name).or_insert(index);
        }
    }
    let mut groups: BTreeMap<_, Vec<HostNodes>> = BTreeMap::new();
    for (host, nodes) in hosts {
        let key = (component_of.get(&host.name).copied(), apart.get(&host.name));
        groups.entry(key).or_default().push((host, nodes));
    }
    Ok(groups
        .into_iter()
        .map(|((component, _), hosts)| StarterGroup { method: StartMethod::Srun(component), hosts })
        .collect())
}
