//! Parses the values that options take. Each error says what to write instead.

use super::words::split_at_equals;
use crate::{
    hosts::{MAX_RANKS, place::Order},
    job::{
        Starter,
        binding::{Binding, Group, Level},
        settings::Interval,
    },
};
use ckpt_abi::message::Mpi;
use ckpt_lib::fabric::NetworkChoice;
use ckpt_lib::{doubt::Doubt, host::Baseline};
use clap::builder::{OsStringValueParser, PossibleValue, PossibleValuesParser, TypedValueParser};
use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::PathBuf,
    time::{Duration, SystemTime},
};

/// A value, or else a hint that clap prints after the option's name.
type ValueResult<T> = Result<T, String>;

/// The longest time that an option may give. It keeps every sum of a time and a duration in range.
const MAX_DURATION: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

/// Parses a number of seconds, or a time with units such as `1h30m`.
pub fn duration(text: &str) -> ValueResult<Duration> {
    let duration = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => clock_time(text.trim()).or_else(|| humantime::parse_duration(text).ok()),
    };
    let in_range = duration.filter(|duration| (Duration::from_millis(1)..=MAX_DURATION).contains(duration));
    in_range.ok_or_else(|| "give a time between 1ms and 10 years, such as 3600, 90s, 1h30m or 1:30:00".into())
}

/// Parses `HOURS:MM:SS` or `DAYS-HOURS[:MM[:SS]]`. `1:30` is not taken, as batch systems disagree on what it means.
fn clock_time(text: &str) -> Option<Duration> {
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let fields: Vec<&str> = clock.split(':').collect();
    if fields.len() > 3 || (days.is_none() && fields.len() < 3) {
        return None;
    }
    let mut seconds = 0;
    for (field, unit) in [days.unwrap_or("0")].into_iter().chain(fields).zip([86_400, 3600, 60, 1]) {
        seconds += u64::from(field.parse::<u32>().ok()?) * unit;
    }
    Some(Duration::from_secs(seconds))
}

pub fn interval(text: &str) -> ValueResult<Interval> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(Interval::Auto);
    }
    if ["off", "none", "never"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return Ok(Interval::Off);
    }
    duration(text).map(Interval::Every).map_err(|hint| hint + ", or auto or off")
}

/// Parses `--timeout`. As in Hydra, zero or less means no limit.
pub fn timeout(text: &str) -> ValueResult<Duration> {
    if text.parse::<i64>().is_ok_and(|seconds| seconds <= 0) { Ok(Duration::ZERO) } else { duration(text) }
}

/// Parses a Unix time, an RFC 3339 time, or the time that is left from now.
pub fn deadline(text: &str) -> ValueResult<SystemTime> {
    let now = SystemTime::now();
    // A number of seconds that is too large for a duration is a Unix time.
    let seconds = text.trim_start_matches('@').parse().ok().map(Duration::from_secs);
    let time = seconds
        .filter(|&since| since > MAX_DURATION)
        .and_then(|since| SystemTime::UNIX_EPOCH.checked_add(since))
        .or_else(|| humantime::parse_rfc3339(text).ok())
        .or_else(|| duration(text).ok().map(|left| now + left))
        .ok_or("give the time left, such as 4h, a UTC time, such as 2030-01-31T18:00:00Z, or a Unix time")?;
    match time.duration_since(now) {
        Ok(left) if left <= MAX_DURATION => Ok(time),
        Ok(_) => Err("that is more than 10 years away".into()),
        Err(_) => Err("that time has passed".into()),
    }
}

/// Parses a size in bytes. A bare K, M, G or T is a power of 1024, as in Slurm.
pub fn size(text: &str) -> ValueResult<u64> {
    let unit = if text.ends_with(|letter| "kmgtKMGT".contains(letter)) { "iB" } else { "" };
    let size = format!("{text}{unit}").parse::<bytesize::ByteSize>();
    size.map(|size| size.as_u64()).map_err(|_| "give a size such as 512M or 4GiB".into())
}

pub fn count(text: &str) -> ValueResult<u32> {
    let count = text.parse().ok().filter(|count| (1..=MAX_RANKS).contains(count));
    count.ok_or_else(|| format!("give a whole number from 1 to {MAX_RANKS}"))
}

/// Parses `-n`. As in Hydra, zero means one rank for each slot.
pub fn ranks(text: &str) -> ValueResult<u32> {
    if text == "0" { Ok(0) } else { count(text) }
}

pub fn port_range(text: &str) -> ValueResult<(u16, u16)> {
    let range = text.split_once([':', ',', '-']).and_then(|(low, high)| low.parse().ok().zip(high.parse().ok()));
    range.filter(|(low, high)| low <= high).ok_or_else(|| "give the first and last port, as in 50000:50100".into())
}

pub fn interface(text: &str) -> ValueResult<String> {
    let valid = (1..libc::IFNAMSIZ).contains(&text.len()) && !text.contains(|c: char| c == '/' || c.is_whitespace());
    valid.then(|| text.to_owned()).ok_or_else(|| "give the name of a network interface, such as eth0".into())
}

pub fn binding(text: &str) -> ValueResult<Binding> {
    text.parse().map_err(|error: anyhow::Error| {
        let causes: Vec<_> = error.chain().rev().map(ToString::to_string).collect();
        causes.join("; ")
    })
}

/// The value of `-map-by`, which in Hydra orders CPUs and in Open MPI also places ranks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mapping {
    /// The order in which ranks are dealt to hosts.
    pub order: Order,
    /// The number of ranks on each host, from `ppr:N:node`.
    pub per_host: Option<u32>,
    /// The number of ranks on each part of a host, from `ppr:N:socket` and its like.
    pub per_part: Option<(u32, Level)>,
    /// The parts of a host over which bound ranks are spread.
    pub across: Option<Group>,
    /// The cores that each rank is bound to, from `PE=n`.
    pub cores: Option<Group>,
}

pub fn mapping(text: &str) -> ValueResult<Mapping> {
    const HINT: &str = "give slot, node, ppr:N:node, ppr:N:socket, or a part of a host such as socket or core:2";
    let text = text.to_ascii_lowercase();
    let mut mapping = Mapping::default();
    let mut policy = Vec::new();
    for part in text.split([':', ',']).filter(|part| !part.is_empty() && *part != "oversubscribe") {
        match part.strip_prefix("pe=") {
            Some(cores) => mapping.cores = Some(Group { level: Level::Core, count: count(cores)? as usize }),
            None => policy.push(part),
        }
    }
    match policy[..] {
        [] | ["slot"] => {}
        ["node"] => mapping.order = Order::ByNode,
        ["ppr", ranks, "node"] => mapping.per_host = Some(count(ranks)?),
        ["ppr", ranks, part] => {
            mapping.per_part = Some((count(ranks)?, part.parse::<Group>().map_err(|_| HINT)?.level))
        }
        _ => mapping.across = Some(policy.join(":").parse().map_err(|_| HINT)?),
    }
    Ok(mapping)
}

/// The value of `-usize`.
#[derive(Clone, Copy, Debug)]
pub enum Universe {
    /// The universe has as many ranks as the hosts have slots (`SYSTEM`).
    Slots,
    /// Ranks are told no size (`INFINITE`).
    Unknown,
    Size(u32),
}

pub fn universe(text: &str) -> ValueResult<Universe> {
    match text.to_ascii_lowercase().as_str() {
        "system" => Ok(Universe::Slots),
        "infinite" => Ok(Universe::Unknown),
        _ => count(text).map(Universe::Size).map_err(|hint| hint + ", SYSTEM or INFINITE"),
    }
}

/// The value of `--stdin`, which is `None` if no rank reads it.
#[derive(Clone, Copy, Debug)]
pub struct StdinRank(pub Option<u32>);

pub fn stdin_rank(text: &str) -> ValueResult<StdinRank> {
    match text {
        "none" => Ok(StdinRank(None)),
        _ => text.parse().map(|rank| StdinRank(Some(rank))).map_err(|_| "give a rank, or none".into()),
    }
}

pub fn starter() -> impl TypedValueParser<Value = Starter> {
    PossibleValuesParser::new(["ssh", "fork", "slurm"]).map(|name| match name.as_str() {
        "ssh" => Starter::Ssh,
        "fork" => Starter::Fork,
        _ => Starter::Slurm,
    })
}

pub fn mpi() -> impl TypedValueParser<Value = Mpi> {
    let names = [
        PossibleValue::new("auto"),
        PossibleValue::new("mpich").aliases(["pmi", "pmi1"]),
        PossibleValue::new("openmpi").aliases(["ompi", "open-mpi", "pmix"]),
    ];
    PossibleValuesParser::new(names).map(|name| match name.as_str() {
        "auto" => Mpi::Unknown,
        "mpich" | "pmi" | "pmi1" => Mpi::Mpich,
        _ => Mpi::OpenMpi,
    })
}

/// Parses `NAME=VALUE`.
pub fn assignment() -> impl TypedValueParser<Value = (OsString, OsString)> {
    OsStringValueParser::new().try_map(|text| match split_at_equals(&text) {
        (name, Some(value)) if !name.is_empty() => Ok((name.to_owned(), value.to_owned())),
        _ => Err("give a variable's name and then its value"),
    })
}

pub fn baseline() -> impl TypedValueParser<Value = Baseline> {
    let names = PossibleValuesParser::new(Baseline::ALL.map(Baseline::name));
    names.try_map(|name| Baseline::ALL.into_iter().find(|level| level.name() == name).ok_or("there is no such level"))
}

pub fn network() -> impl TypedValueParser<Value = NetworkChoice> {
    PossibleValuesParser::new(["auto", "tcp", "rdma"]).map(|name| match name.as_str() {
        "tcp" => NetworkChoice::Tcp,
        "rdma" => NetworkChoice::Rdma,
        _ => NetworkChoice::Auto,
    })
}

pub fn doubt() -> impl TypedValueParser<Value = Doubt> {
    let names = PossibleValuesParser::new(Doubt::ALL.map(|(_, name, _)| name));
    names.try_map(|name| Doubt::named(&name).ok_or("there is no such doubt"))
}

/// Parses `OLD=NEW` into two absolute paths.
pub fn folder_move() -> impl TypedValueParser<Value = (PathBuf, PathBuf)> {
    let folder = |text: &OsStr| {
        let path = std::path::absolute(text).map_err(|_| "name two folders, as in /scratch/17=/scratch/18")?;
        // The sandbox has its own versions of these.
        let is_system = ["/dev", "/proc", "/sys"].iter().any(|top| path.starts_with(top));
        if is_system || path.parent().is_none() {
            return Err("/, /dev, /proc and /sys cannot be mapped");
        }
        Ok(path)
    };
    OsStringValueParser::new().try_map(move |text| {
        let (old, new) = split_at_equals(&text);
        Ok::<_, &str>((folder(old)?, folder(new.unwrap_or_default())?))
    })
}

/// Words that are quoted as in a shell.
#[derive(Clone, Debug)]
pub struct Words(pub Vec<OsString>);

pub fn words() -> impl TypedValueParser<Value = Words> {
    OsStringValueParser::new().try_map(|text| {
        let words = shlex::bytes::split(text.as_bytes()).ok_or("a quote is not closed");
        words.map(|words| Words(words.into_iter().map(OsString::from_vec).collect()))
    })
}

/// Accepts text in which every `%` starts a known field.
pub fn pattern() -> impl TypedValueParser<Value = OsString> {
    OsStringValueParser::new().try_map(|text| {
        let mut bytes = text.as_bytes().iter();
        while bytes.any(|&byte| byte == b'%') {
            let is_padded_rank = matches!(bytes.as_slice(), [b'1'..=b'9', b'r', ..]);
            if !is_padded_rank && !bytes.next().is_some_and(|field| b"rgphts%".contains(field)) {
                return Err("after % comes r (rank), h (host), p (node), g (group), t (time), s (stream) or %");
            }
        }
        Ok(text)
    })
}
