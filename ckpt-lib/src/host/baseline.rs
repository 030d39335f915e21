//! Keeping a job to the features of an older processor, so that it can be restarted on one.
//!
//! Libraries choose their code as they start, and a restart cannot undo that. So they are told through variables.

use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// The variable through which the C library is told.
pub const TUNABLES_VARIABLE: &str = "GLIBC_TUNABLES";

/// A level of the x86-64 ABI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Baseline {
    V2,
    V3,
    V4,
}

/// What each level adds to the one before: its flags in `/proc/cpuinfo`, and its names in the C library.
const ADDITIONS: [(Baseline, &str, &str); 3] = [
    (Baseline::V2, "sse sse2 pni ssse3 sse4_1 sse4_2 popcnt", ""),
    (
        Baseline::V3,
        "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
        "AVX AVX2 BMI1 BMI2 FMA LZCNT MOVBE XSAVE AVX_Fast_Unaligned_Load",
    ),
    // The ABI does not list XSAVEC, but every processor of this level has it.
    (
        Baseline::V4,
        "avx512f avx512bw avx512cd avx512dq avx512vl xsavec",
        "AVX512F AVX512BW AVX512CD AVX512DQ AVX512VL XSAVEC",
    ),
];
/// The C library uses these too, and they are in no level.
const IN_NO_LEVEL: &str = "AVX512ER AVX512PF FMA4 RTM";

/// The variables of libraries that ask the processor themselves, with a value for each level.
const LIBRARY_VARIABLES: [(&str, [&str; 3]); 5] = [
    ("OPENBLAS_CORETYPE", ["Nehalem", "Haswell", "SkylakeX"]),
    ("MKL_ENABLE_INSTRUCTIONS", ["SSE4_2", "AVX2", "AVX512"]),
    ("ONEDNN_MAX_CPU_ISA", ["SSE41", "AVX2", "AVX512_CORE"]),
    ("ATEN_CPU_CAPABILITY", ["default", "avx2", "avx512"]),
    ("OMPI_MCA_op", ["^avx"; 3]),
];

impl Baseline {
    pub const ALL: [Self; 3] = [Self::V2, Self::V3, Self::V4];

    pub fn name(self) -> &'static str {
        ["x86-64-v2", "x86-64-v3", "x86-64-v4"][self as usize]
    }

    /// The highest level that a processor with these flags has.
    pub fn of_processor(flags: &BTreeSet<String>) -> Option<Self> {
        Self::ALL.into_iter().rfind(|level| level.flags().all(|flag| flags.contains(flag)))
    }

    /// The level to which the C library of a process with this environment keeps.
    pub fn of_environment(environment: &[u8]) -> Option<Self> {
        // The C library may have cut the variable up at its colons, so the whole environment is searched.
        let environment = String::from_utf8_lossy(environment);
        Self::ALL
            .into_iter()
            .find(|level| environment.contains(&format!("glibc.cpu.hwcaps={}", level.hidden_features())))
    }

    /// The flags of `/proc/cpuinfo` that a processor of this level has.
    pub(super) fn flags(self) -> impl Iterator<Item = &'static str> {
        ADDITIONS.into_iter().filter(move |(level, ..)| *level <= self).flat_map(|(_, flags, _)| flags.split(' '))
    }

    /// What to add to [`TUNABLES_VARIABLE`]. The first name is that of glibc 2.26 to 2.28.
    pub fn tunables(self) -> String {
        format!("glibc.tune.hwcaps={0}:glibc.cpu.hwcaps={0}", self.hidden_features())
    }

    pub fn library_variables(self) -> impl Iterator<Item = (&'static str, &'static str)> {
        LIBRARY_VARIABLES.into_iter().map(move |(name, values)| (name, values[self as usize]))
    }

    fn hidden_features(self) -> String {
        let above = ADDITIONS.into_iter().filter(|(level, ..)| *level > self).map(|(.., names)| names);
        let names = above.chain([IN_NO_LEVEL]).flat_map(|names| names.split(' '));
        // Before 2.33 some of the names had this ending. The C library passes over those that it does not know.
        names.map(|name| format!("-{name},-{name}_Usable")).collect::<Vec<_>>().join(",")
    }
}

#[test]
fn each_level_is_told_from_the_others() {
    for level in Baseline::ALL {
        let environment = format!("A=1\0{TUNABLES_VARIABLE}={}\0", level.tunables());
        assert_eq!(Baseline::of_environment(environment.as_bytes()), Some(level));
        assert_eq!(Baseline::of_processor(&level.flags().map(Into::into).collect()), Some(level));
    }
    assert_eq!(Baseline::of_environment(b"GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX2\0"), None);
}
