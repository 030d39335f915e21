//! Puts causes, exits and times into words.

use crate::protocol::message::ProviderInUse;
use ckpt_abi::message::Exit;
use nix::sys::signal::Signal;
use std::{collections::HashMap, ffi::OsString, time::Duration};

/// A line names at most this many hosts for a cause, and this many causes.
const HOSTS_NAMED: usize = 4;
const CAUSES_NAMED: usize = 4;

/// One line for many causes, each with the hosts where it arose. The same cause is given once.
pub fn causes<'a>(causes: impl IntoIterator<Item = (Option<&'a str>, &'a str)>) -> String {
    let mut groups: Vec<(&str, Vec<&str>)> = Vec::new();
    let mut index: HashMap<&str, usize> = HashMap::new();
    for (host, cause) in causes {
        let group = *index.entry(cause).or_insert(groups.len());
        if group == groups.len() {
            groups.push((cause, Vec::new()));
        }
        groups[group].1.extend(host);
    }
    let more = groups.len().saturating_sub(CAUSES_NAMED);
    let line = |(cause, on): (&str, Vec<&str>)| match cause.trim().replace('\n', "; ") {
        cause if on.is_empty() => cause,
        cause => format!("on {}: {cause}", hosts(on)),
    };
    let mut lines: Vec<String> = groups.into_iter().take(CAUSES_NAMED).map(line).collect();
    lines.extend((more > 0).then(|| format!("and {more} more")));
    lines.join("; ")
}

/// Names the first few hosts, and counts the rest.
pub fn hosts<'a, S: AsRef<str> + ?Sized + 'a>(names: impl IntoIterator<Item = &'a S>) -> String {
    let mut names: Vec<&str> = names.into_iter().map(AsRef::as_ref).collect();
    names.sort_unstable();
    names.dedup();
    match names.len().saturating_sub(HOSTS_NAMED) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names[..HOSTS_NAMED].join(", ")),
    }
}

/// Writes ascending numbers as `0-3,8`.
pub fn ranges(numbers: &[u32]) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(",")
}

pub fn exit(exit: Exit) -> String {
    match exit {
        Exit::Code(code) => format!("exited with status {code}"),
        Exit::Signal(number) => match Signal::try_from(number) {
            Ok(signal) => format!("was killed by signal {number} ({signal})"),
            Err(_) => format!("was killed by signal {number}"),
        },
    }
}

/// The kind of network that is in use.
pub fn network(provider: Option<&ProviderInUse>) -> &'static str {
    match provider.map(|provider| provider.name.as_str()) {
        Some(name) if ckpt_lib::fabric::RDMA_PROVIDERS.contains(&name) => "rdma",
        Some("shm") => "shm",
        _ => "tcp",
    }
}

/// A command line as it could be typed, with a colon between its sections.
pub fn command_line(sections: &[Vec<OsString>]) -> String {
    let section = |argv: &Vec<OsString>| {
        let words: Vec<_> = argv.iter().map(|word| word.to_string_lossy()).collect();
        shlex::try_join(words.iter().map(AsRef::as_ref)).unwrap_or_else(|_| words.join(" "))
    };
    sections.iter().map(section).collect::<Vec<_>>().join(" : ")
}

/// A length of time, rounded to the second.
pub fn span(seconds: f64) -> String {
    humantime::format_duration(Duration::from_secs(seconds.round() as u64)).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_cause_is_given_once() {
        let same = ["f", "e", "d", "c", "b", "a", "a"].map(|host| (Some(host), "no CRIU"));
        let line = causes(same.into_iter().chain([(Some("g"), "disk\nfull"), (None, "too late")]));
        assert_eq!(line, "on a, b, c, d and 2 more: no CRIU; on g: disk; full; too late");
    }

    #[test]
    fn runs_of_ranks_are_ranges() {
        assert_eq!(ranges(&[0, 1, 2, 5, 7, 8]), "0-2,5,7-8");
    }
}
