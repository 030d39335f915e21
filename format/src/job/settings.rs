//! The options that a restart takes over from the run before it.

use serde::{Deserialize, Serialize};
use std::{ffi::OsString, time::Duration};

/// The options as the user gave them. `None` means that an option was not given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// `--ckpoint-interval`.
    pub interval: Option<Interval>,
    /// `--ckpoint-keep`.
    pub keep: Option<usize>,
    /// The path of the CRIU program.
    pub criu: Option<OsString>,
    /// `--ckpoint-buffer`.
    pub buffer_bytes: Option<u64>,
    /// `--ckpoint-local`.
    pub local: Option<OsString>,
    /// `--ckpoint-save`, as absolute paths.
    pub save: Option<Vec<OsString>>,
    /// `--ckpoint-file-limit`, in bytes.
    pub file_limit: Option<u64>,
    /// `--ckpoint-track`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub track: Option<bool>,
    /// `--ckpoint-gpu`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu: Option<bool>,
    /// `--ckpoint-network`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkChoice>,
    /// The mean time between failures, from which an automatic interval is computed.
    pub mtbf: Option<Duration>,
    /// `--ckpoint-on-term`.
    pub on_term: Option<bool>,
    /// `--ckpoint-heartbeat`: a node that is silent for this long is lost.
    pub heartbeat: Option<Duration>,
    /// `--ckpoint-timeout`: a step that makes no progress for this long has failed.
    pub stall_timeout: Option<Duration>,
    /// How often the launcher may restart the job by itself.
    pub max_restarts: Option<u32>,
    /// Whether a job that stops is put back into Slurm's queue.
    pub requeue: Option<bool>,
    /// `-launcher`.
    pub starter: Option<Starter>,
    /// `-launcher-exec`.
    pub launcher_exec: Option<OsString>,
    /// `HYDRA_LAUNCHER_EXTRA_ARGS`.
    pub launcher_args: Option<Vec<OsString>>,
    /// `-iface`.
    pub iface: Option<String>,
    /// `MPIEXEC_PORT_RANGE`, with both ends included.
    pub port_range: Option<(u16, u16)>,
}

/// How often checkpoints are taken.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Interval {
    /// At this fixed interval.
    Every(Duration),
    /// At the interval that Daly's formula gives.
    Auto,
}

/// How proxies are started.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Starter {
    /// As children of the launcher.
    Fork,
    /// Through `ssh`, or the program that stands in for it.
    Ssh,
    /// Through `srun`.
    Slurm,
}

/// Which network the ranks are to use between hosts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum NetworkChoice {
    /// RDMA if every host can use it, and otherwise TCP.
    Auto,
    /// TCP.
    Tcp,
    /// RDMA, or the job does not start.
    Rdma,
}
