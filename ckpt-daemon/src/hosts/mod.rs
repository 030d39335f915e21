//! Works out which hosts a job may use, and which ranks go where.

pub mod allocation;
mod entry;
pub mod file;
pub mod place;
mod ranges;
pub mod rank_file;
pub mod slurm;
pub mod text_file;

use crate::job::Host;
use anyhow::{Context, Result, ensure};
use entry::HostEntry;
pub use entry::parse_list;
use std::collections::HashMap;

/// The most entries in a host list.
pub const MAX_HOSTS: usize = 1 << 16;
/// The most ranks in a job, and so the most slots on a host.
pub const MAX_RANKS: u32 = 1 << 20;

/// Returns this machine, with one slot.
pub fn this_host() -> Result<Host> {
    let name = nix::unistd::gethostname().context("cannot get this host's name")?;
    let name = name.into_string().ok().filter(|name| entry::is_name(name)).unwrap_or_else(|| "localhost".into());
    Ok(Host { name, slots: 1, user: None })
}

/// Turns entries into hosts: gives a bare host one slot, joins neighbours of one name, and drops hosts with no slots.
pub fn normalize(entries: Vec<HostEntry>) -> Result<Vec<Host>> {
    ensure!(entries.len() <= MAX_HOSTS, "it names more than the limit of {MAX_HOSTS} hosts");
    let mut hosts: Vec<Host> = Vec::new();
    for HostEntry { name, slots, user } in entries {
        match (hosts.last_mut(), slots.unwrap_or(1)) {
            (_, 0) => {}
            (Some(last), slots) if last.name == name => {
                last.slots = (last.slots + slots).min(MAX_RANKS);
                last.user = last.user.take().or(user);
            }
            (_, slots) => hosts.push(Host { name, slots, user }),
        }
    }
    ensure!(!hosts.is_empty(), "it names no host that has a slot");
    Ok(hosts)
}

/// Lists each host once, in the order of their first mention. The slots of one that comes again add up.
pub fn union(hosts: impl IntoIterator<Item = Host>) -> Vec<Host> {
    let mut all: Vec<Host> = Vec::new();
    let mut index_of = HashMap::new();
    for host in hosts {
        match index_of.get(&host.name).and_then(|&index: &usize| all.get_mut(index)) {
            Some(known) => known.slots = (known.slots + host.slots).min(MAX_RANKS),
            None => {
                index_of.insert(host.name.clone(), all.len());
                all.push(host);
            }
        }
    }
    all
}

/// Picks the `chosen` hosts out of those `listed` in a host file, which supplies the slots and users they leave out.
pub fn choose(chosen: Vec<HostEntry>, listed: &[Host]) -> Result<Vec<Host>> {
    let completed = chosen.into_iter().map(|entry| {
        let host = listed.iter().find(|host| host.name == entry.name);
        let host = host.with_context(|| format!("{} is in -hosts but not in the host file", entry.name))?;
        Ok(HostEntry { slots: entry.slots.or(Some(host.slots)), user: entry.user.or(host.user.clone()), ..entry })
    });
    normalize(completed.collect::<Result<_>>()?)
}

/// Writes hosts as in `a:2,user@b:1`, for tests to compare.
#[cfg(test)]
pub fn describe(hosts: &[Host]) -> String {
    let describe = |host: &Host| match &host.user {
        Some(user) => format!("{user}@{}:{}", host.name, host.slots),
        None => format!("{}:{}", host.name, host.slots),
    };
    hosts.iter().map(describe).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
pub mod tests;

/// Parses `[user@]name`, which must stand for exactly one host.
pub fn parse_one(text: &str) -> Result<Host> {
    match <[_; 1]>::try_from(normalize(entry::parse_list(text)?)?) {
        Ok([host]) => Ok(host),
        Err(hosts) => anyhow::bail!("{text:?} names {} hosts, and not one", hosts.len()),
    }
}
