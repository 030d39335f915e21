//! Binds ranks to CPUs. The CPUs are chosen on the rank's host, and again at each restart.

mod topology;

use anyhow::{Context, Result, bail, ensure};
use ckpt_abi::message::Rank;
use serde::{Deserialize, Serialize};
use std::str::FromStr;
pub use topology::Level;
use topology::Topology;

/// How ranks are bound to CPUs, as `-bind-to` and `-map-by` ask.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Binding {
    /// Ranks are not bound.
    #[default]
    None,
    /// Each rank gets one CPU, in the kernel's numbering.
    RoundRobin,
    /// The host's ranks take these sets of CPUs in turn.
    User(Vec<Vec<usize>>),
    /// Consecutive ranks go to consecutive `across` groups, and each takes the next `to` group there.
    Parts { to: Group, across: Group },
    /// Each rank of the world has its own entry.
    ByRank(Vec<RankCores>),
}

/// The cores of one rank, counted among those that the job may use on its host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankCores {
    /// The level and the index of the part of the host that they lie in.
    pub within: (Level, usize),
    /// Their indexes in that part. None stand for all.
    pub cores: Vec<usize>,
}

impl RankCores {
    fn cpus_on(&self, host: &Topology) -> Result<Vec<usize>> {
        let (level, index) = self.within;
        let parts = host.parts(level)?;
        let part = parts.get(index).with_context(|| format!("the job has no {level:?} {index} on this host"))?;
        let mut cores = host.parts(Level::Core)?;
        cores.retain(|core| core.iter().any(|cpu| part.contains(cpu)));
        let core = |&index: &usize| {
            cores
                .get(index)
                .cloned()
                .with_context(|| format!("core {index} is named, and the job has {} there", cores.len()))
        };
        let chosen = self.cores.iter().map(core).collect::<Result<Vec<_>>>()?;
        Ok(if chosen.is_empty() { part.clone() } else { chosen.concat() })
    }
}

/// Counts the parts at `level` that this process may use on this host.
pub fn count_parts(level: Level) -> Result<usize> {
    Ok(Topology::of_this_host()?.parts(level)?.len())
}

/// Returns a line for each of `ranks`, which have these `cpus`.
pub fn describe<'a>(ranks: &'a [Rank], cpus: &'a [Vec<usize>]) -> impl Iterator<Item = String> + 'a {
    ranks.iter().zip(cpus).map(|(rank, cpus)| {
        match Vec::from_iter(cpus.iter().map(usize::to_string)).join(",").as_str() {
            "" => format!("rank {rank} is not bound"),
            cpus => format!("rank {rank} is bound to CPUs {cpus}"),
        }
    })
}

/// A number of neighbouring cores, sockets or the like, as in `core:2`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub level: Level,
    pub count: usize,
}

impl Binding {
    /// Chooses this host's CPUs for `ranks`, which follow `first` other ranks on the host.
    ///
    /// An empty set means no binding. Only CPUs that this process may run on are used.
    pub fn cpu_sets(&self, first: usize, ranks: &[Rank]) -> Result<Vec<Vec<usize>>> {
        let sets = match self {
            Self::None => vec![Vec::new()],
            Self::ByRank(cores) => {
                let host = Topology::of_this_host()?;
                let cpus_of = |&rank: &Rank| {
                    cores[rank as usize].cpus_on(&host).with_context(|| format!("cannot bind rank {rank}"))
                };
                return ranks.iter().map(cpus_of).collect();
            }
            _ => self.sets_on(&Topology::of_this_host()?)?,
        };
        Ok(sets.into_iter().cycle().skip(first).take(ranks.len()).collect())
    }

    /// Lists the sets of CPUs that the host's ranks take in turn.
    fn sets_on(&self, host: &Topology) -> Result<Vec<Vec<usize>>> {
        match self {
            Self::None | Self::ByRank(_) => Ok(vec![Vec::new()]),
            Self::RoundRobin => Ok(host.allowed.iter().map(|&cpu| vec![cpu]).collect()),
            Self::User(sets) => match sets.iter().flatten().find(|cpu| !host.allowed.contains(cpu)) {
                Some(cpu) => bail!("-bind-to names CPU {cpu}, but the job may use only {:?}", host.allowed),
                None => Ok(sets.clone()),
            },
            Self::Parts { to, across } => {
                let parts = host.parts(to.level)?;
                let sets_within = |domain: &[Vec<usize>]| -> Vec<Vec<usize>> {
                    let domain = domain.concat();
                    let within: Vec<_> =
                        parts.iter().filter(|part| part.iter().any(|cpu| domain.contains(cpu))).cloned().collect();
                    within.chunks(to.count).map(<[_]>::concat).collect()
                };
                let domains: Vec<_> = host.parts(across.level)?.chunks(across.count).map(sets_within).collect();
                let turns = domains.iter().map(Vec::len).max().unwrap_or(0);
                Ok((0..turns).flat_map(|turn| domains.iter().filter_map(move |sets| sets.get(turn).cloned())).collect())
            }
        }
    }
}

impl FromStr for Binding {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.to_ascii_lowercase();
        // Open MPI's qualifiers change nothing here, because ranks may always share a CPU.
        let text = text.trim_end_matches(":overload-allowed").trim_end_matches(":if-supported");
        if let Some(list) = text.strip_prefix("user:") {
            let sets = list.split(',').map(|set| set.split('+').map(str::parse).collect());
            return sets.collect::<Result<_, _>>().map(Self::User).context("write CPU numbers as in user:0+2,1+3");
        }
        Ok(match text {
            "none" => Self::None,
            "rr" => Self::RoundRobin,
            _ => {
                let group = text.parse().context("none, rr and user:LIST are served too")?;
                Self::Parts { to: group, across: group }
            }
        })
    }
}

impl FromStr for Group {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, count) = text.split_once(':').unwrap_or((text, "1"));
        let level = match name {
            "hwthread" => Level::Thread,
            "core" => Level::Core,
            "l1cache" => Level::Cache(1),
            "l2cache" => Level::Cache(2),
            "l3cache" => Level::Cache(3),
            "numa" => Level::Numa,
            "socket" | "package" => Level::Socket,
            "machine" | "board" => Level::Machine,
            _ => bail!("{name:?} is none of hwthread, core, l1cache, l2cache, l3cache, numa, socket and machine"),
        };
        let count = count.parse().unwrap_or(0);
        ensure!(count > 0, "{text:?} needs a count of 1 or more after its colon");
        Ok(Self { level, count })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    /// Describes a host with two sockets of two cores of two threads. Linux numbers every core once, and then again.
    fn two_sockets() -> Result<tempfile::TempDir> {
        let root = tempfile::tempdir()?;
        for cpu in 0..8 {
            let folder = root.path().join(format!("cpu{cpu}"));
            let core = cpu % 4;
            let socket = core / 2;
            for name in ["topology", "cache/index0", &format!("node{socket}")] {
                fs::create_dir_all(folder.join(name))?;
            }
            fs::write(folder.join("topology/thread_siblings_list"), format!("{core},{}\n", core + 4))?;
            fs::write(folder.join("topology/physical_package_id"), format!("{socket}\n"))?;
            fs::write(folder.join("cache/index0/level"), "3\n")?;
            fs::write(folder.join("cache/index0/shared_cpu_list"), ["0-1,4-5\n", "2-3,6-7\n"][socket])?;
        }
        Ok(root)
    }

    fn check(binding: Binding, allowed: &[usize]) -> Result<Vec<Vec<usize>>> {
        let root = two_sockets()?;
        binding.sets_on(&Topology { root: root.path().into(), allowed: allowed.to_vec() })
    }

    const ALL: &[usize] = &[0, 1, 2, 3, 4, 5, 6, 7];

    fn sets(text: &str, allowed: &[usize]) -> Vec<Vec<usize>> {
        check(text.parse().unwrap(), allowed).unwrap()
    }

    #[test]
    fn each_level_follows_the_topology() {
        assert_eq!(sets("core", ALL), [[0, 4], [1, 5], [2, 6], [3, 7]]);
        assert_eq!(sets("hwthread", ALL).concat(), [0, 4, 1, 5, 2, 6, 3, 7]);
        assert_eq!(sets("rr", ALL).concat(), ALL);
        for text in ["socket", "NUMA", "l3cache", "core:2", "package:overload-allowed"] {
            assert_eq!(sets(text, ALL), [[0, 4, 1, 5], [2, 6, 3, 7]], "{text}");
        }
    }

    #[test]
    fn mapping_by_socket_alternates_between_sockets() {
        let binding = Binding::Parts { to: "core".parse().unwrap(), across: "socket".parse().unwrap() };
        assert_eq!(check(binding, ALL).unwrap(), [[0, 4], [2, 6], [1, 5], [3, 7]]);
    }

    #[test]
    fn a_ranks_cores_are_counted_within_its_part() {
        let root = two_sockets().unwrap();
        let host = Topology { root: root.path().into(), allowed: ALL.to_vec() };
        let cpus = |within, cores: &[usize]| RankCores { within, cores: cores.to_vec() }.cpus_on(&host).ok();
        assert_eq!(cpus((Level::Socket, 1), &[]), Some(vec![2, 6, 3, 7]));
        assert_eq!(cpus((Level::Socket, 1), &[1]), Some(vec![3, 7]));
        assert_eq!(cpus((Level::Machine, 0), &[1, 2]), Some(vec![1, 5, 2, 6]));
        assert_eq!((cpus((Level::Socket, 2), &[]), cpus((Level::Socket, 0), &[2])), (None, None));
    }

    #[test]
    fn only_allowed_cpus_are_used() {
        assert_eq!(sets("core", &[1, 2, 5]), [vec![1, 5], vec![2]]);
        assert_eq!(sets("user:1+2,5", &[1, 2, 5]), [vec![1, 2], vec![5]]);
        let refusal = check("user:0,3".parse().unwrap(), &[0, 1]).unwrap_err();
        assert!(refusal.to_string().contains("CPU 3"), "{refusal}");
    }

    #[test]
    fn what_cannot_be_served_is_refused() {
        for text in ["gpu", "core:0", "core:x", "user:", "user:a", ""] {
            assert!(text.parse::<Binding>().is_err(), "{text}");
        }
        assert!(check("l2cache".parse().unwrap(), ALL).is_err());
    }

    #[test]
    fn later_nodes_on_a_host_carry_on_where_earlier_ones_stopped() {
        assert_eq!(
            Binding::RoundRobin.cpu_sets(0, &[0; 5]).unwrap()[3..],
            Binding::RoundRobin.cpu_sets(3, &[0; 2]).unwrap()
        );
    }
}
