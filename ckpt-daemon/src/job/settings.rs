//! The settings that are stored with a checkpoint, and that a restart may override.

use crate::folders::FolderMap;
use ckpt_lib::fabric::NetworkChoice;
use serde::{Deserialize, Serialize};
use std::{ffi::OsString, time::Duration};

/// A job's settings. `None` means "not given": a restart then takes the recorded value, and a run the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub interval: Option<Interval>,
    pub keep: Option<usize>,
    pub criu: Option<OsString>,
    /// `--ckpoint-buffer`: the most memory that one node fills with copies in a round.
    pub buffer_bytes: Option<u64>,
    /// `--ckpoint-track`: whether writes to memory are tracked.
    pub track: Option<bool>,
    /// `--ckpoint-local`: the folder on each host's own disk that images go to first.
    pub local: Option<OsString>,
    /// `--ckpoint-save`: the absolute paths that a restart rolls back as a whole.
    pub save: Option<Vec<OsString>>,
    /// `--ckpoint-file-limit`: the size above which a file's contents are not saved.
    pub file_limit: Option<u64>,
    /// `--ckpoint-gpu`: whether the state of GPUs is saved.
    pub gpu: Option<bool>,
    pub network: Option<NetworkChoice>,
    /// `--ckpoint-mtbf`: the mean time between failures, from which `Interval::Auto` is worked out.
    pub mtbf: Option<Duration>,
    /// `--ckpoint-on-term`: SIGTERM means "checkpoint and stop".
    pub on_term: Option<bool>,
    /// `--ckpoint-heartbeat`: a node that is silent for this long is lost.
    pub heartbeat: Option<Duration>,
    /// `--ckpoint-timeout`: a step that makes no progress for this long has failed.
    pub stall_timeout: Option<Duration>,
    pub max_restarts: Option<u32>,
    pub requeue: Option<bool>,
    /// `-launcher`. By default srun inside an allocation, fork for this host, and ssh for others.
    pub starter: Option<Starter>,
    /// `--launcher-exec`: the program that is run in the place of ssh or srun.
    pub launcher_exec: Option<OsString>,
    /// `HYDRA_LAUNCHER_EXTRA_ARGS`: further arguments for that program.
    pub launcher_args: Option<Vec<OsString>>,
    pub iface: Option<String>,
    /// `MPIEXEC_PORT_RANGE`: the lowest and the highest port that the launcher may listen on.
    pub port_range: Option<(u16, u16)>,
}

/// How proxies are started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Starter {
    Fork,
    Ssh,
    Slurm,
}

/// How often checkpoints are taken.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Interval {
    Every(Duration),
    /// The interval comes from Daly's formula.
    Auto,
    /// Checkpoints are taken only on request, whatever the restarted job had.
    Off,
}

impl Settings {
    /// These settings, with those not given taken from `recorded`.
    pub fn or(self, recorded: Self) -> Self {
        Self {
            interval: self.interval.or(recorded.interval),
            keep: self.keep.or(recorded.keep),
            criu: self.criu.or(recorded.criu),
            buffer_bytes: self.buffer_bytes.or(recorded.buffer_bytes),
            track: self.track.or(recorded.track),
            local: self.local.or(recorded.local),
            save: self.save.or(recorded.save),
            file_limit: self.file_limit.or(recorded.file_limit),
            gpu: self.gpu.or(recorded.gpu),
            network: self.network.or(recorded.network),
            mtbf: self.mtbf.or(recorded.mtbf),
            on_term: self.on_term.or(recorded.on_term),
            heartbeat: self.heartbeat.or(recorded.heartbeat),
            stall_timeout: self.stall_timeout.or(recorded.stall_timeout),
            max_restarts: self.max_restarts.or(recorded.max_restarts),
            requeue: self.requeue.or(recorded.requeue),
            starter: self.starter.or(recorded.starter),
            launcher_exec: self.launcher_exec.or(recorded.launcher_exec),
            launcher_args: self.launcher_args.or(recorded.launcher_args),
            iface: self.iface.or(recorded.iface),
            port_range: self.port_range.or(recorded.port_range),
        }
    }

    /// These settings, with their paths as a job knows them whose `folders` have moved.
    pub fn with_job_paths(self, folders: &FolderMap) -> Self {
        let job_path = |path: OsString| folders.job_path(path).into_os_string();
        Self {
            criu: self.criu.map(job_path),
            local: self.local.map(job_path),
            save: self.save.map(|paths| paths.into_iter().map(job_path).collect()),
            launcher_exec: self.launcher_exec.map(job_path),
            ..self
        }
    }

    /// Whether SIGTERM means "checkpoint and stop".
    pub fn stops_on_sigterm(&self) -> bool {
        self.on_term == Some(true)
    }

    pub fn tracks_writes(&self) -> bool {
        self.track != Some(false)
    }

    pub fn saves_gpus(&self) -> bool {
        self.gpu == Some(true)
    }

    pub fn file_limit(&self) -> u64 {
        self.file_limit.unwrap_or(4 << 30)
    }

    pub fn heartbeat(&self) -> Duration {
        self.heartbeat.unwrap_or(Duration::from_secs(30))
    }

    pub fn stall_timeout(&self) -> Duration {
        self.stall_timeout.unwrap_or(Duration::from_secs(120))
    }
}
