//! The reasons for which a restart is refused although it could run, and the user's choice of which to accept.

use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, fmt};

/// A reason to doubt that a restart will give the right result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Doubt {
    Cpu,
    Kernel,
    Criu,
    Memory,
    LostContents,
    ChangedInput,
    LogGap,
    Sharing,
    ForeignChanges,
    ForeignFiles,
    WriteProtected,
    Unwritable,
    Gpu,
    StaleLock,
}

impl Doubt {
    /// Every doubt, with its name in `--ckpoint-accept` and what a restart does if it is accepted.
    pub const ALL: [(Self, &str, &str); 14] = [
        (Self::Cpu, "cpu", "tries a host whose processor does not suit the job"),
        (Self::Kernel, "kernel", "tries a host whose kernel lacks something that the job uses"),
        (Self::Criu, "criu", "tries a host with an older CRIU"),
        (Self::Memory, "memory", "tries a host with too little free memory"),
        (Self::LostContents, "lost-contents", "gives a file its old length, and leaves its bytes as they are"),
        (Self::ChangedInput, "changed-input", "lets the job read an input as it is now"),
        (Self::LogGap, "log-gap", "rolls back only what is known"),
        (Self::Sharing, "sharing", "lets nodes share a file that they did not, or the reverse"),
        (Self::ForeignChanges, "foreign-changes", "rolls back others' changes to the job's files, and keeps a copy"),
        (Self::ForeignFiles, "foreign-files", "leaves a newer folder in place for the sake of others' files"),
        (Self::WriteProtected, "write-protected", "rolls back what has since been write-protected"),
        (Self::Unwritable, "unwritable", "leaves what cannot be written as it is"),
        (Self::Gpu, "gpu", "tries a host with other GPUs, another driver, or too little free GPU memory"),
        (Self::StaleLock, "stale-lock", "puts a copy in the place of a file that its server keeps locked"),
    ];

    fn row(self) -> (Self, &'static str, &'static str) {
        Self::ALL[self as usize]
    }

    /// Returns the doubt that has this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().find(|(_, known, _)| *known == name).map(|&(doubt, ..)| doubt)
    }

    /// Says what a restart does if the doubt is accepted.
    pub fn effect(self) -> &'static str {
        self.row().2
    }
}

impl fmt::Display for Doubt {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.row().1)
    }
}

/// A set of doubts, such as those that the user accepts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Doubts(BTreeSet<Doubt>);

impl Doubts {
    /// Returns what `--force`, or its absence, accepts.
    pub fn all_if(force: bool) -> Self {
        Doubt::ALL.iter().map(|&(doubt, ..)| doubt).filter(|_| force).collect()
    }

    pub fn contains(&self, doubt: Doubt) -> bool {
        self.0.contains(&doubt)
    }

    pub fn iter(&self) -> impl Iterator<Item = Doubt> {
        self.0.iter().copied()
    }
}

impl FromIterator<Doubt> for Doubts {
    fn from_iter<I: IntoIterator<Item = Doubt>>(doubts: I) -> Self {
        Self(doubts.into_iter().collect())
    }
}

/// Gives the option that accepts these doubts.
impl fmt::Display for Doubts {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<String> = self.iter().map(|doubt| doubt.to_string()).collect();
        write!(formatter, "--ckpoint-accept {}", names.join(","))
    }
}

#[test]
fn each_doubt_has_its_own_row() {
    for (doubt, name, _) in Doubt::ALL {
        assert_eq!((doubt.to_string().as_str(), Doubt::named(name)), (name, Some(doubt)));
    }
}
