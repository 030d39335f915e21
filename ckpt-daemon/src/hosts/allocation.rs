//! Reads the hosts that a batch system has given the job: Slurm, PBS or Torque, LSF, or Grid Engine.

use super::{entry, file, normalize, slurm, text_file, union};
use crate::job::{Host, variables::Variables};
use anyhow::{Context, Result};
use std::path::Path;

/// Returns no hosts outside an allocation. If `per_host` is given, the caller sets the slots.
pub fn hosts(variables: &Variables, per_host: Option<u32>) -> Result<Vec<Host>> {
    if let Some(hosts) = slurm::allocation(variables, per_host)? {
        return Ok(hosts);
    }
    let Some((name, value)) = variables.first(&["PBS_NODEFILE", "LSB_MCPU_HOSTS", "PE_HOSTFILE"]) else {
        return Ok(Vec::new());
    };
    let listed = match name.as_str() {
        // It has a line for each slot.
        "PBS_NODEFILE" => file::read(Path::new(value)),
        "LSB_MCPU_HOSTS" => with_counts(value.to_string_lossy().split_whitespace()),
        _ => grid_engine_hosts(Path::new(value)),
    };
    Ok(union(listed.context(name)?))
}

/// Each line has a host, its slots, its queue and its processors.
fn grid_engine_hosts(path: &Path) -> Result<Vec<Host>> {
    let bytes = text_file::read(path).with_context(|| path.display().to_string())?;
    let lines: Vec<_> = text_file::lines(&bytes)?.into_iter().map(|(_, line)| String::from_utf8_lossy(line)).collect();
    with_counts(lines.iter().flat_map(|line| line.split_whitespace().take(2)))
}

/// Reads words that are a host and its slots in turn.
fn with_counts<'a>(mut words: impl Iterator<Item = &'a str>) -> Result<Vec<Host>> {
    let mut entries = Vec::new();
    while let Some(host) = words.next() {
        let slots = words.next().with_context(|| format!("{host} has no number of slots"))?;
        entries.extend(entry::parse(&format!("{host}:{slots}"))?);
    }
    normalize(entries)
}

#[test]
fn each_batch_system_gives_its_hosts_and_slots() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |name: &str, value: &std::ffi::OsStr| {
        hosts(&Variables(vec![(name.into(), value.into())]), None).map(|hosts| super::describe(&hosts))
    };
    let read_file = |name, text: &str| {
        std::fs::write(&file, text).unwrap();
        read(name, file.path().as_ref()).unwrap()
    };
    assert_eq!(read_file("PBS_NODEFILE", "a\nb\na\na\n"), "a:3,b:1");
    assert_eq!(read_file("PE_HOSTFILE", "a 2 all.q@a UNDEFINED\r\nb 4 all.q@b 0,1\n\n"), "a:2,b:4");
    assert_eq!(read("LSB_MCPU_HOSTS", "a 2 b 1 ".as_ref()).unwrap(), "a:2,b:1");
    assert!(read("LSB_MCPU_HOSTS", "a 2 b".as_ref()).is_err());
}
