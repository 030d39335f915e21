//! Spawns and watches a starter: the process that runs `ckpt proxy` on a host, by fork, ssh or srun.

use super::route::StartMethod;
use crate::{
    job::{Host, settings::Settings},
    protocol::message::{Ticket, VERSION},
    slurm::standby,
    supervisor::event::ProxyEvent,
    sys::raw::ChildSetUp,
};
use anyhow::{Context, Result};
use ckpt_abi::frame;
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    signal::Signal,
};
use nix::unistd::{getpgrp, tcgetpgrp};
use std::{
    ffi::{OsStr, OsString},
    fs::File,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Stdio},
    sync::OnceLock,
    time::Duration,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStderr},
    sync::oneshot,
};

/// The signals that the launcher catches. A terminal sends some of them to a whole process group.
pub const LAUNCHER_SIGNALS: [Signal; 6] =
    [Signal::SIGUSR1, Signal::SIGALRM, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGTSTP];
/// A longer line of a starter's stderr is split.
const LINE_BYTES: u64 = 4096;
/// How long stderr is read after the starter has ended. A child, such as ssh's connection master, may keep it open.
const STDERR_LINGER: Duration = Duration::from_millis(100);
/// srun takes these for options. They would give a proxy one task's share, or clash with ours.
const NOT_FOR_SRUN: [&str; 11] = [
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_TRES_BIND",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_TRES",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_LABELIO",
    "SLURM_DEBUG",
];

/// What starters need to know of the launcher's own process.
pub struct LauncherProcess {
    /// The path of `ckpt`, which is the same on every host.
    pub program: PathBuf,
    /// The limits on open files that the user has set, which ranks get.
    open_files: (u64, u64),
    pub verbosity: u8,
}

impl LauncherProcess {
    /// Raises the launcher's own limit on open files, since each host takes a socket, a pipe and a process descriptor.
    pub fn prepare(verbosity: u8) -> Result<Self> {
        // A launch may be tried a second time.
        static USERS_LIMITS: OnceLock<nix::Result<(u64, u64)>> = OnceLock::new();
        let (soft, hard) = (*USERS_LIMITS.get_or_init(|| getrlimit(Resource::RLIMIT_NOFILE)))?;
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
        let program = std::env::current_exe().context("cannot find ckpt's own path")?;
        Ok(Self { program, open_files: (soft, hard), verbosity })
    }
}

/// The command that starts proxies on `hosts`, of which only srun takes more than one.
pub fn command(method: StartMethod, hosts: &[Host], program: &Path, settings: &Settings) -> Result<Command> {
    match method {
        StartMethod::Fork => {
            let mut command = Command::new(program);
            command.arg("proxy");
            Ok(command)
        }
        StartMethod::Ssh => ssh_command(&hosts[0], program, settings),
        StartMethod::Srun(component) => Ok(srun_command(hosts, component, program, settings)),
    }
}

fn ssh_command(host: &Host, program: &Path, settings: &Settings) -> Result<Command> {
    let mut command = Command::new(settings.launcher_exec.as_deref().unwrap_or(OsStr::new("ssh")));
    // ssh takes the first value of an option, so the user's come first.
    command.args(settings.launcher_args.iter().flatten());
    // A stand-in may know none of ssh's options.
    if settings.launcher_exec.is_none() {
        let seconds = settings.heartbeat().as_secs().max(10);
        command.args(["-x", "-T", "-o", &format!("ConnectTimeout={seconds}")]);
        // ssh refuses our command if the user's settings have one too. Before 7.6 it knows of no such setting.
        command.args(["-o", "IgnoreUnknown=RemoteCommand", "-o", "RemoteCommand=none"]);
        if !can_prompt() {
            command.args(["-o", "BatchMode=yes"]);
        }
    }
    if let Some(user) = &host.user {
        command.args(["-l", user]);
    }
    let quoted_program = shlex::bytes::try_quote(program.as_os_str().as_bytes())?;
    let remote_command = OsString::from_vec([&quoted_program[..], b" proxy"].concat());
    command.arg(&host.name).arg(remote_command);
    Ok(command)
}

/// Whether somebody would see ssh ask for a password. In the background of a terminal it would wait in silence.
fn can_prompt() -> bool {
    let foreground = File::open("/dev/tty").ok().and_then(|terminal| tcgetpgrp(terminal).ok());
    foreground == Some(getpgrp()) || (foreground.is_none() && std::env::var_os("SSH_ASKPASS").is_some())
}

fn srun_command(hosts: &[Host], component: Option<usize>, program: &Path, settings: &Settings) -> Command {
    let mut command = Command::new(settings.launcher_exec.as_deref().unwrap_or(OsStr::new("srun")));
    let names: Vec<&str> = hosts.iter().map(|host| host.name.as_str()).collect();
    command.args(component.map(|index| format!("--het-group={index}")));
    command.args([format!("--nodes={}", names.len()), format!("--ntasks={}", names.len())]);
    command.args([&format!("--nodelist={}", names.join(",")), "--ntasks-per-node=1"]);
    // Each proxy gets all that the job has on its node, even while the step of a lost node lingers.
    command.args(["--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=all"]);
    // What a lost node means is for the launcher to decide.
    command.args(["--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--quiet"]);
    for inherited in NOT_FOR_SRUN {
        command.env_remove(inherited);
        if let Some(index) = component {
            command.env_remove(format!("{inherited}_HET_GROUP_{index}"));
        }
    }
    command.args(settings.launcher_args.iter().flatten()).arg(program);
    // Only the first component has the launcher's node among its own.
    match standby::watched_node(settings).filter(|_| component.unwrap_or(0) == 0) {
        Some(launcher_node) => command.arg("standby").arg(launcher_node),
        None => command.arg("proxy"),
    };
    command
}

/// Dropping this kills the process.
pub struct RunningStarter {
    srun_pid: Option<u32>,
    /// While this is kept, so is srun's stdin, which tells `ckpt standby` that the launcher lives.
    keep_input: Option<oneshot::Sender<()>>,
    /// The receiver is dropped once the process has ended.
    keep_alive: oneshot::Sender<()>,
}

impl RunningStarter {
    /// The pid, if this is an srun that has not ended.
    pub fn srun_pid(&self) -> Option<u32> {
        self.srun_pid.filter(|_| !self.keep_alive.is_closed())
    }

    pub fn close_input(&mut self) {
        self.keep_input = None;
    }
}

/// Runs `command` with the ticket on its stdin. Its lines and its end go to `report`, under `index`.
pub fn spawn(
    mut command: Command,
    method: StartMethod,
    ticket: &Ticket,
    process: &LauncherProcess,
    index: usize,
    report: impl Fn(ProxyEvent) + Clone + Send + 'static,
) -> Result<RunningStarter> {
    tracing::debug!("starting {command:?}");
    let input = [frame::encode(&VERSION)?, frame::encode(ticket)?].concat();
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    // The terminal's signals are for the launcher to pass on. ssh may need the terminal to ask for
    // a password, so it stays in our group and ignores them.
    if method != StartMethod::Ssh {
        command.process_group(0);
    }
    let is_srun = matches!(method, StartMethod::Srun(_));
    let set_up = ChildSetUp {
        open_files: Some(process.open_files),
        dies_with_parent: method != StartMethod::Fork,
        ignored_signals: if method == StartMethod::Ssh { &LAUNCHER_SIGNALS } else { &[] },
        // `sigterm_guard` says why.
        blocked_signal: is_srun.then_some(Signal::SIGTERM),
    };
    set_up.apply_to(&mut command);
    let program = command.get_program().to_owned();
    let mut command = tokio::process::Command::from(command);
    let mut child = command.kill_on_drop(true).spawn().with_context(|| format!("cannot run {program:?}"))?;
    let mut stdin = child.stdin.take().context("the starter has no stdin")?;
    let stderr = child.stderr.take().context("the starter has no stderr")?;
    let srun_pid = child.id().filter(|_| is_srun);

    let (keep_input, input_released) = oneshot::channel();
    tokio::spawn(async move {
        // A starter that does not read its ticket is reported when it ends.
        if stdin.write_all(&input).await.is_ok() {
            let _ = input_released.await;
        }
    });
    let reading = tokio::spawn(report_lines(stderr, index, report.clone()));
    let (keep_alive, dropped) = oneshot::channel();
    tokio::spawn(async move {
        let status = wait_or_kill(child, dropped).await;
        let _ = tokio::time::timeout(STDERR_LINGER, reading).await;
        report(ProxyEvent::StarterEnded(index, status));
    });
    Ok(RunningStarter { srun_pid, keep_input: is_srun.then_some(keep_input), keep_alive })
}

async fn report_lines(stderr: ChildStderr, index: usize, report: impl Fn(ProxyEvent)) {
    let mut stderr = BufReader::new(stderr);
    let mut bytes = Vec::new();
    while let Ok(1..) = (&mut stderr).take(LINE_BYTES).read_until(b'\n', &mut bytes).await {
        let text = String::from_utf8_lossy(&bytes);
        let line = text.trim();
        if !line.is_empty() {
            // A proxy's own messages get this prefix again when the launcher prints them.
            report(ProxyEvent::StarterLine(index, line.strip_prefix("ckpt: ").unwrap_or(line).to_owned()));
        }
        bytes.clear();
    }
}

async fn wait_or_kill(mut child: Child, dropped: oneshot::Receiver<()>) -> Option<ExitStatus> {
    tokio::select! {
        status = child.wait() => return status.ok(),
        _ = dropped => {}
    }
    let _ = child.start_kill();
    child.wait().await.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_remote_shell_gets_the_path_back_unchanged() {
        let path = OsStr::from_bytes(b"/a b/it's $HOME/\"x\"\n`y`\xff/ckpt");
        let host = Host { name: "far".into(), slots: 1, user: Some("me".into()) };
        let settings = Settings { launcher_exec: Some("stand-in".into()), ..Settings::default() };
        let command = command(StartMethod::Ssh, &[host], path.as_ref(), &settings).unwrap();
        let args: Vec<&OsStr> = command.get_args().collect();
        assert_eq!(args[..3], ["-l", "me", "far"]);
        let script: OsString = ["printf '%s|' ".as_ref(), args[3]].into_iter().collect();
        let printed = Command::new("sh").arg("-c").arg(script).output().unwrap().stdout;
        assert_eq!(printed, [path.as_bytes(), b"|proxy|"].concat());
    }
}
