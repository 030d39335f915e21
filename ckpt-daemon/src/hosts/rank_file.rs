//! Reads Open MPI's rank files, which have lines such as `rank 0=node1 slot=1:0-3`.

use super::{MAX_RANKS, entry, text_file};
use crate::job::{
    Host,
    binding::{Level, RankCores},
};
use anyhow::{Context, Result, bail, ensure};
use std::{collections::BTreeMap, path::Path};

/// No host has more cores than this.
const MAX_CORES: usize = 1 << 16;

/// Returns each rank's host and cores, in the order of the ranks. `+nN` stands for the Nth of the `listed` hosts.
pub fn read(path: &Path, listed: &[Host]) -> Result<Vec<(String, RankCores)>> {
    let ranks = text_file::read(path).and_then(|bytes| parse(&bytes, listed));
    ranks.with_context(|| format!("rank file {}", path.display()))
}

fn parse(bytes: &[u8], listed: &[Host]) -> Result<Vec<(String, RankCores)>> {
    let mut ranks = BTreeMap::new();
    for (number, line) in text_file::lines(bytes)? {
        let line = String::from_utf8_lossy(line).split('#').next().unwrap_or_default().replace('=', " ");
        let mut add = || match line.split_whitespace().collect::<Vec<_>>()[..] {
            [] => Ok(()),
            [word, rank, host, ref rest @ ..] if word.eq_ignore_ascii_case("rank") => {
                let rank =
                    rank.parse::<u32>().ok().filter(|&rank| rank < MAX_RANKS).context("the rank is no number")?;
                let cores = match rest {
                    [] => parse_cores("*")?,
                    [word, cores] if ["slot", "slots"].contains(&word.to_ascii_lowercase().as_str()) => {
                        parse_cores(cores)?
                    }
                    _ => bail!("after the host comes slot=CORES or slot=SOCKET:CORES"),
                };
                ensure!(ranks.insert(rank, (host_name(host, listed)?, cores)).is_none(), "rank {rank} comes again");
                Ok(())
            }
            _ => bail!("write one rank a line, as in `rank 0=node1 slot=0-3`"),
        };
        add().with_context(|| format!("line {number}"))?;
    }
    let missing = (0..).find(|rank| !ranks.contains_key(rank)).unwrap_or_default();
    ensure!(missing > 0 && missing as usize == ranks.len(), "it has no line for rank {missing}");
    Ok(ranks.into_values().collect())
}

fn host_name(text: &str, listed: &[Host]) -> Result<String> {
    let Some(index) = text.strip_prefix("+n") else {
        ensure!(entry::is_name(text), "{text:?} is not a host name");
        return Ok(text.into());
    };
    let host = index.parse().ok().and_then(|index: usize| listed.get(index));
    Ok(host.with_context(|| format!("{text} is none of the job's {} hosts", listed.len()))?.name.clone())
}

fn parse_cores(text: &str) -> Result<RankCores> {
    let number = |text: &str| text.parse().ok().filter(|&number: &usize| number < MAX_CORES);
    let parse = || {
        let (within, list) = match text.split_once(':') {
            Some((socket, list)) => ((Level::Socket, number(socket)?), list),
            None => ((Level::Machine, 0), text),
        };
        let mut cores = Vec::new();
        for range in list.split(',').filter(|_| list != "*") {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let range = number(first)?..=number(last)?;
            cores.extend(Some(range).filter(|range| !range.is_empty() && cores.len() < MAX_CORES)?);
        }
        Some(RankCores { within, cores })
    };
    parse().with_context(|| format!("{text:?} names no cores: write 3, 0-3,8 or, for those of one socket, 1:0-3"))
}

#[test]
fn ranks_come_in_any_order_and_all_must_come() {
    let listed = [Host { name: "first".into(), slots: 1, user: None }];
    let ranks = parse(b"\xef\xbb\xbfrank 1 = +n0 slot=1:0-1,3 # one\r\nrank 0=b slot=2\n", &listed).unwrap();
    assert_eq!(ranks[0], ("b".into(), RankCores { within: (Level::Machine, 0), cores: vec![2] }));
    assert_eq!(ranks[1], ("first".into(), RankCores { within: (Level::Socket, 1), cores: vec![0, 1, 3] }));
    for bad in ["", "rank 1=a", "rank 0=a\nrank 0=b", "rank 0=-a", "rank 0=+n1", "rank 0=a slot=3-1", "node1"] {
        assert!(parse(bad.as_bytes(), &listed).is_err(), "{bad:?}");
    }
}
