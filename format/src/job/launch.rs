//! The job as it was first launched.

use super::NamedVariables;
use crate::Rank;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;

/// What the command line of the first launch asked for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// The programs, and the ranks of each node.
    pub world: World,
    /// How ranks are bound to CPUs.
    pub binding: Binding,
    /// Each rank's cores, from a rank file or `ppr`. If there are any, they take the place of `binding`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rank_cores: Vec<RankCores>,
    /// Where the ranks' output goes.
    pub output: OutputOptions,
    /// False under `--no-ckpoint`.
    pub checkpoints: bool,
    /// The variables of the command line. Release 0.1.0 did not record them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variables: Option<NamedVariables>,
}

/// The description of `MPI_COMM_WORLD`, which is the same on every node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct World {
    /// A unique name, from which the PMI key-value space and the PMIx namespace take theirs.
    pub id: String,
    /// The sections of the command line, which take consecutive ranks.
    pub programs: Vec<Program>,
    /// Every node of the first launch, by its index.
    pub nodes: Vec<NodeLayout>,
    /// The MPI library, as far as it was known at launch.
    pub mpi: Mpi,
    /// `-usize`.
    pub universe_size: Option<u32>,
    /// The rank that reads the launcher's standard input.
    pub stdin_rank: Option<Rank>,
    /// `-disable-auto-cleanup`: the job goes on when a rank dies.
    pub survive_deaths: bool,
    /// A SIGTERM from outside the job means "checkpoint and stop", so it must not reach ranks.
    #[serde(rename = "shield_sigterm")]
    pub guard_sigterm: bool,
}

/// One section of the command line.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// Names and values that are laid over the node's own environment, in order.
    pub env: Vec<(OsString, OsString)>,
    /// The absolute working directory.
    pub wdir: OsString,
    /// How many ranks run it.
    pub ranks: u32,
}

/// Where one node's ranks were first placed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeLayout {
    /// The host of the first launch, which is the only name that the ranks ever see.
    pub host: String,
    /// The node's ranks, in ascending order.
    pub ranks: Vec<Rank>,
}

/// The family of an MPI library, which decides its process-manager interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Mpi {
    /// It is not known, as when a script or an interpreter is launched.
    #[default]
    Unknown,
    /// MPICH and its relatives, which speak PMI-1.
    Mpich,
    /// Open MPI, which speaks PMIx.
    OpenMpi,
}

/// `-bind-to`, with `-map-by`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Binding {
    /// Ranks are not bound.
    #[default]
    None,
    /// Each rank gets one CPU, in the kernel's numbering.
    RoundRobin,
    /// The user has listed the CPUs for each of a host's ranks.
    User(Vec<Vec<usize>>),
    /// Ranks are bound to parts of the machine's topology.
    #[serde(rename = "Parts")]
    Topology {
        /// Each rank takes the next such group.
        to: CpuGroup,
        /// Consecutive ranks go to consecutive groups of this kind.
        across: CpuGroup,
    },
}

/// A number of neighbouring cores, sockets or the like.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CpuGroup {
    /// The kind of part.
    pub level: TopologyLevel,
    /// How many parts make one group.
    pub count: usize,
}

/// A kind of part of a machine.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum TopologyLevel {
    /// A hardware thread.
    Thread,
    /// A core.
    Core,
    /// The CPUs that share a cache of this level.
    Cache(u8),
    /// A NUMA node.
    Numa,
    /// A processor package.
    Socket,
    /// The whole host.
    Machine,
}

/// Where the ranks' output goes. The patterns hold Hydra's placeholders, such as `%r`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputOptions {
    /// The pattern that is put before each line.
    pub prepend: Option<OsString>,
    /// The pattern of the absolute path for standard output.
    pub stdout_file: Option<OsString>,
    /// The pattern of the absolute path for standard error.
    pub stderr_file: Option<OsString>,
    /// Standard error goes where standard output does.
    pub merge_stderr: bool,
    /// Every rank's exit code is printed at the end.
    pub print_exit_codes: bool,
}

/// The cores of one rank, counted among those that the job may use on its host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankCores {
    /// The level and the index of the part of the host that they lie in.
    pub within: (TopologyLevel, usize),
    /// Their indexes in that part. None stand for all.
    pub cores: Vec<usize>,
}
