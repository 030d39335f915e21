//! What a saved job may depend on in its host.

use crate::criu::Version;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, fs};

/// Flags of `/proc/cpuinfo` that start so name instructions that a program may have chosen to use.
const INSTRUCTION_SETS: [&str; 27] = [
    "sse",
    "ssse3",
    "pni",
    "avx",
    "amx",
    "apx",
    "fma",
    "f16c",
    "bmi",
    "abm",
    "adx",
    "aes",
    "vaes",
    "pclmulqdq",
    "vpclmulqdq",
    "sha",
    "gfni",
    "popcnt",
    "movbe",
    "movdir",
    "rdrand",
    "rdseed",
    "rdtscp",
    "rdpid",
    "xsave",
    "xop",
    "rtm",
];

/// Stored with each node's image.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    pub cpu_features: BTreeSet<String>,
    /// As `uname -r` gives it.
    pub kernel: String,
    pub criu: Version,
}

impl Facts {
    pub fn of_this_host(criu: Version) -> Result<Self> {
        // Only the first CPU's entry: the kernel takes a while over each.
        let cpus = std::io::BufReader::new(fs::File::open("/proc/cpuinfo")?);
        let mut lines = std::io::BufRead::lines(cpus).map_while(Result::ok);
        let flags = lines.find(|line| line.starts_with("flags")).context("/proc/cpuinfo lists no flags")?;
        let usable = flags.split_whitespace().filter(|flag| INSTRUCTION_SETS.iter().any(|set| flag.starts_with(set)));
        Ok(Self {
            // `xsaves` and `xsaveerptr` are the kernel's business alone.
            cpu_features: usable.filter(|flag| !["xsaves", "xsaveerptr"].contains(flag)).map(str::to_owned).collect(),
            kernel: nix::sys::utsname::uname()?.release().to_string_lossy().into_owned(),
            criu,
        })
    }
}

/// The same for all that run under one kernel, until it reboots.
pub fn boot_id() -> Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id").context("cannot read the boot id")?.trim().to_owned())
}
