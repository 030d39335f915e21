//! Tries the user's own program: a launch, a checkpoint, a restart, and a checkpoint of the restarted job.

use super::{
    Finding, Status,
    process::CkptProcess,
    trial::{Trial, host_file_with_slots},
};
use crate::job::{EXIT_STOPPED, Host};
use anyhow::{Context, Result, bail};
use std::{
    ffi::OsString,
    process::Command,
    time::{Duration, Instant},
};

/// How often a job that is starting is asked whether it runs.
const STATUS_INTERVAL: Duration = Duration::from_millis(200);

/// The program that the doctor was given.
pub struct UsersProgram {
    pub argv: Vec<OsString>,
    pub ranks: Option<u32>,
    /// The hosts, with their slots.
    pub hosts: Vec<Host>,
    /// How long it runs before each checkpoint.
    pub run_for: Duration,
}

/// How a run of the program has ended, if all went well.
#[derive(PartialEq)]
enum Ending {
    Checkpointed,
    Finished,
}

impl UsersProgram {
    pub(super) fn check(&self, trial: &Trial) -> Vec<Finding> {
        let name = self.argv[0].display();
        let mut warnings = Vec::new();
        let (status, detail) = match self.checkpoint_and_restart(trial, &mut warnings) {
            Ok(Ending::Checkpointed) => (Status::Ok, format!("checkpointed and restarted {name}")),
            Ok(Ending::Finished) => (
                Status::Warning,
                format!("{name} ended before its checkpoint; give it more to do, or a shorter --run-for"),
            ),
            Err(error) => (Status::Failed, format!("{error:#}")),
        };
        // A failure quotes the launcher already.
        warnings.retain(|_| status != Status::Failed);
        let warnings = warnings.into_iter().map(|warning| (Status::Warning, warning));
        let finding = |(status, detail)| Finding { check: "program", host: None, status, detail };
        std::iter::once((status, detail)).chain(warnings).map(finding).collect()
    }

    /// Returns how the first run has ended.
    fn checkpoint_and_restart(&self, trial: &Trial, warnings: &mut Vec<String>) -> Result<Ending> {
        let hosts = host_file_with_slots(self.hosts.clone())?;
        let mut run = trial.command("run");
        run.args(["--configfile=/dev/null", "--stdin=none", "--outfile-pattern=/dev/null", "-f"]).arg(hosts.path());
        run.args(self.ranks.map(|ranks| format!("--np={ranks}"))).args(trial.options).args(&self.argv);
        let ending = self.run_and_stop(&mut run, trial, warnings).context("in the first run")?;
        if ending == Ending::Checkpointed {
            self.run_and_stop(&mut trial.command("restart"), trial, warnings).context("after the restart")?;
        }
        Ok(ending)
    }

    /// Runs the launcher `command`, and stops its job with a checkpoint. What it warns of is added to `warnings`.
    fn run_and_stop(&self, command: &mut Command, trial: &Trial, warnings: &mut Vec<String>) -> Result<Ending> {
        let mut launcher = start_without_timeout(command)?;
        let mut running_since = None;
        let ended_early = launcher.wait_for(|launcher| {
            if running_since.is_none() && is_running(trial)? {
                running_since = Some(Instant::now());
            }
            let status = launcher.child.try_wait()?;
            let is_due = running_since.is_some_and(|since| since.elapsed() >= self.run_for);
            Ok((status.is_some() || is_due).then_some(status))
        })?;
        if ended_early.is_none()
            && let Err(error) = start_without_timeout(trial.command("checkpoint").arg("--stop"))?.finish(0)
            && !has_finished_or_is_ending(trial, &mut launcher)?
        {
            return Err(error);
        }
        let status = launcher.wait_for(|launcher| Ok(launcher.child.try_wait()?))?;
        for message in launcher.messages() {
            let warning = message.strip_prefix("ckpt: warning: ").map(str::to_owned);
            warnings.extend(warning.filter(|warning| !warnings.contains(warning)));
        }
        match status.code() {
            Some(0) => Ok(Ending::Finished),
            Some(code) if code == i32::from(EXIT_STOPPED) => Ok(Ending::Checkpointed),
            _ => bail!("the job has failed ({status}): {}", launcher.error_text()),
        }
    }
}

/// A large job may take any time, and its launcher has deadlines of its own.
fn start_without_timeout(command: &mut Command) -> Result<CkptProcess> {
    let mut process = CkptProcess::start(command)?;
    process.timeout = Duration::MAX;
    Ok(process)
}

fn has_finished_or_is_ending(trial: &Trial, launcher: &mut CkptProcess) -> Result<bool> {
    Ok(launcher.child.try_wait()?.is_some() || !is_running(trial)?)
}

fn is_running(trial: &Trial) -> Result<bool> {
    std::thread::sleep(STATUS_INTERVAL);
    let printed = trial.command("status").arg("--json").output().context("cannot run ckpt")?.stdout;
    let status: serde_json::Value = serde_json::from_slice(&printed).unwrap_or_default();
    Ok(matches!(status["state"].as_str(), Some("running" | "checkpointing")))
}
