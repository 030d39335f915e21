//! Launches real jobs through this very binary, so that the doctor tries just what a user would.

use super::{
    probe::HostFeatures,
    process::{CkptProcess, scratch_file},
};
use crate::job::{EXIT_STOPPED, Host};
use anyhow::{Context, Result, bail, ensure};
use std::{
    ffi::{OsStr, OsString},
    io::Write,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    process::Command,
};
use tempfile::NamedTempFile;

/// What the probe has found on a host.
pub struct HostReport {
    pub memory_bytes: u64,
    /// The probe's word for the make of its GPUs.
    pub gpus: String,
}

/// One trial job.
pub struct Trial<'a> {
    /// The path of this binary.
    pub ckpt: PathBuf,
    /// A prefix that no other trial uses.
    pub prefix: OsString,
    /// The user's options for reaching hosts and finding CRIU.
    pub options: &'a [OsString],
}

impl Trial<'_> {
    /// Launches, checkpoints, stops and restarts the probe, and returns what it says of the host.
    pub fn restore_on(&self, host: &Host) -> Result<HostReport> {
        let hosts = host_file(std::slice::from_ref(host))?;
        let mut first = self.launch(&hosts, &[], &[])?;
        let ready = first.wait_for_line("ready ").context("the launch failed")?;
        let [token, memory, gpus] = ready.split(' ').collect::<Vec<_>>()[..] else {
            bail!("the probe's first line is cut short");
        };
        self.stop_and_restart(first, &hosts, token)?;
        Ok(HostReport { memory_bytes: memory.parse()?, gpus: gpus.to_owned() })
    }

    pub fn features_of(&self, host: &Host) -> Result<HostFeatures> {
        let hosts = host_file(std::slice::from_ref(host))?;
        let line = self.launch(&hosts, &["--no-ckpoint"], &["--features"])?.wait_for_line("features ")?;
        Ok(serde_json::from_str(&line)?)
    }

    /// Does as [`Self::restore_on`], with a probe that uses a GPU. The outer error says why it could not even be started.
    pub fn restore_on_gpu(&self, host: &Host) -> Result<Result<()>> {
        let hosts = host_file(std::slice::from_ref(host))?;
        let mut first = self.launch(&hosts, &["--ckpoint-gpu"], &["--gpu"])?;
        let token = first.wait_for_line("ready ")?;
        // The job goes on after this checkpoint, so the driver puts the state back both without and with a restart.
        Ok(self.checkpoint(&mut first, &[]).and_then(|()| self.stop_and_restart(first, &hosts, &token)))
    }

    /// Asks `launcher` for a checkpoint. If that fails, the job is ended.
    pub fn checkpoint(&self, launcher: &mut CkptProcess, options: &[&str]) -> Result<()> {
        let asked = CkptProcess::start(self.command("checkpoint").args(options))?.finish(0);
        if asked.is_err() {
            // The probe exits at the end of its input. A job that has failed before that knows the cause best.
            launcher.child.stdin = None;
            launcher.finish(0).context("the job failed at a checkpoint")?;
        }
        asked.context("the checkpoint failed")
    }

    /// Ends the job with a checkpoint.
    pub fn stop(&self, mut launcher: CkptProcess) -> Result<()> {
        self.checkpoint(&mut launcher, &["--stop"])?;
        launcher.finish(EXIT_STOPPED).context("the checkpoint failed")
    }

    fn stop_and_restart(&self, first: CkptProcess, hosts: &NamedTempFile, token: &str) -> Result<()> {
        self.stop(first)?;

        let mut second = CkptProcess::start(self.command("restart").arg("-f").arg(hosts.path()).args(self.options))?;
        if let Some(mut stdin) = second.child.stdin.take() {
            // A launcher that has already failed reads nothing, and its own message is the one to show.
            let _ = stdin.write_all(b"go on\n");
        }
        let alive = second.finish(0).and_then(|()| second.wait_for_line("alive ")).context("the restart failed")?;
        ensure!(alive == token, "the restart ran the probe again, rather than restoring it");
        Ok(())
    }

    /// Launches one job on all the hosts. Every launch proves that each can rejoin its connections with the others.
    pub fn launch_on_all(&self, hosts: &[Host]) -> Result<()> {
        let hosts = host_file(hosts)?;
        self.launch(&hosts, &["--stdin=none", "--ckpoint-network=tcp"], &[])?.finish(0)
    }

    pub fn launch(&self, hosts: &NamedTempFile, more: &[&str], for_probe: &[&str]) -> Result<CkptProcess> {
        let mut command = self.command("run");
        command.args(["--configfile=/dev/null", "--wdir=/", "--mpi=mpich", "-f"]).arg(hosts.path());
        CkptProcess::start(command.args(more).args(self.options).arg(&self.ckpt).arg("probe").args(for_probe))
    }

    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(&self.ckpt);
        command.arg(name).args(["--quiet".as_ref(), "--ckpoint-prefix".as_ref(), self.prefix.as_os_str()]);
        // The user's variables are removed. Those that bear on a trial are among `options` already.
        let is_setting = |name: &OsStr| name.as_bytes().starts_with(b"HYDRA_") || name == "MPIEXEC_TIMEOUT";
        for (name, _) in std::env::vars_os().filter(|(name, _)| is_setting(name)) {
            command.env_remove(name);
        }
        command
    }
}

/// Writes a host file that gives each host one slot.
pub fn host_file(hosts: &[Host]) -> Result<NamedTempFile> {
    host_file_with_slots(hosts.iter().map(|host| Host { slots: 1, ..host.clone() }))
}

pub fn host_file_with_slots(hosts: impl IntoIterator<Item = Host>) -> Result<NamedTempFile> {
    let mut file = scratch_file()?;
    for Host { name, slots, user } in hosts {
        writeln!(file, "{name} slots={slots} {}", user.map(|user| format!("user={user}")).unwrap_or_default())?;
    }
    Ok(file)
}
