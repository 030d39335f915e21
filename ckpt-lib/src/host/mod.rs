//! What a saved job may depend on in its host.

mod baseline;

pub use crate::compat::host::*;
pub use baseline::{Baseline, TUNABLES_VARIABLE};

use crate::criu::Version;
use crate::sys::{cpu, kernel};
use anyhow::{Context, Result};
use ckpt_format::node::HostFacts;
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};

/// A flag of `/proc/cpuinfo` that starts with one of these names instructions that a program may have chosen to use.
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

/// These flags match the list above, but only the kernel uses what they name.
const KERNEL_ONLY_FLAGS: [&str; 2] = ["xsaves", "xsaveerptr"];

/// With a value, this makes the loader find all of a program's functions at its start.
const BIND_NOW: &[u8] = b"LD_BIND_NOW=";

/// Describes this host, on which the given version of CRIU is used.
pub fn facts(criu: Version) -> Result<HostFacts> {
    let kernel = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
    Ok(HostFacts {
        cpu_features: cpu_features()?,
        hidden_cpu_features: BTreeSet::new(),
        xsave_bytes: Some(cpu::loader_xsave_bytes()),
        kernel,
        criu: criu.into(),
    })
}

/// Does as [`facts`], and leaves out what the processes `pids` have been kept from depending on.
pub(crate) fn facts_for_job(criu: Version, pids: &[i32]) -> Result<HostFacts> {
    let mut facts = facts(criu)?;
    let mut baselines = Vec::new();
    let mut binds_lazily = false;
    for pid in pids {
        let environment = fs::read(format!("/proc/{pid}/environ"))?;
        baselines.push(Baseline::of_environment(&environment));
        let mut variables = environment.split(|&byte| byte == 0);
        binds_lazily |= !variables.any(|variable| variable.len() > BIND_NOW.len() && variable.starts_with(BIND_NOW));
    }
    if let Some(baseline) = baselines.iter().copied().collect::<Option<Vec<_>>>().into_iter().flatten().max() {
        (facts.cpu_features, facts.hidden_cpu_features) =
            facts.cpu_features.into_iter().partition(|feature| baseline.flags().any(|flag| flag == feature));
    }
    // The compact form of the instruction writes only the registers that are in use.
    let is_compact = facts.cpu_features.contains("xsavec") && !baselines.contains(&Some(Baseline::V3));
    if !binds_lazily || is_compact || !facts.cpu_features.contains("xsave") {
        facts.xsave_bytes = None;
    }
    Ok(facts)
}

/// Names each feature with a fallback that this kernel lacks, and says what that costs. Call it in a sandbox.
pub fn lacking_kernel_features() -> impl Iterator<Item = (&'static str, &'static str)> {
    let lacking = kernel::WITH_FALLBACK.iter().filter(|feature| !feature.is_available());
    lacking.map(|feature| (feature.name, feature.if_lacking))
}

/// Whether ranks can read each other's memory without asking for that.
pub fn has_cross_memory_attach() -> bool {
    kernel::CROSS_MEMORY_ATTACH.is_available()
}

/// Whether there is no way to let ranks read each other's memory.
pub fn forbids_cross_memory_attach() -> bool {
    kernel::yama_scope() >= 2
}

/// The flags of `/proc/cpuinfo` that name instructions which a program may have chosen to use.
pub fn cpu_features() -> Result<BTreeSet<String>> {
    // Only the first CPU's entry is read, because the kernel takes a while over each.
    let mut lines = BufReader::new(File::open("/proc/cpuinfo")?).lines().map_while(Result::ok);
    let flags = lines.find(|line| line.starts_with("flags")).context("/proc/cpuinfo lists no flags")?;
    let is_for_programs =
        |flag: &&str| INSTRUCTION_SETS.iter().any(|set| flag.starts_with(set)) && !KERNEL_ONLY_FLAGS.contains(flag);
    Ok(flags.split_whitespace().filter(is_for_programs).map(str::to_owned).collect())
}

/// An id that is the same for all that runs under one kernel, until it reboots.
pub fn boot_id() -> Result<String> {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").context("cannot read the boot id")?;
    Ok(id.trim().to_owned())
}
