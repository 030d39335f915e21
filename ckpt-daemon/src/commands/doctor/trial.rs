//! Real jobs, launched through this very binary, so that the doctor tries just what a user would.

use crate::job::{EXIT_STOPPED, Host};
use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use std::{
    ffi::{OsStr, OsString},
    fs,
    io::Write,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};
use tempfile::NamedTempFile;

/// Longer than the launcher's own deadlines, whose messages say more.
const PATIENCE: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(10);

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Makes SIGINT and SIGTERM fail the trials, so that their scratch prefixes are still removed.
pub fn catch_interruptions() -> Result<()> {
    extern "C" fn note(_: i32) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { sigaction(signal, &SigAction::new(SigHandler::Handler(note), SaFlags::SA_RESTART, SigSet::empty())) }?;
    }
    Ok(())
}

pub struct Trial<'a> {
    pub ckpt: PathBuf,
    /// A prefix of the trial's own.
    pub prefix: OsString,
    /// The user's options for reaching hosts and finding CRIU.
    pub options: &'a [OsString],
}

impl Trial<'_> {
    /// Launches, checkpoints, stops and restarts the probe. Returns the host's memory in bytes.
    pub fn restore_on(&self, host: &Host) -> Result<u64> {
        let hosts = host_file(std::slice::from_ref(host))?;
        let mut first = self.launch(&hosts, &[])?;
        let ready = first.line("ready ").context("the launch failed")?;
        let (token, memory) = ready.split_once(' ').context("the probe's first line is cut short")?;

        let asked = Running::start(self.command("checkpoint").arg("--stop"))?.finish(0);
        asked.and_then(|()| first.finish(EXIT_STOPPED)).context("the checkpoint failed")?;

        let mut second = Running::start(self.command("restart").arg("-f").arg(hosts.path()).args(self.options))?;
        // A launcher that has already failed reads nothing, and its own message is the one to show.
        let _ = second.child.stdin.take().map(|mut stdin| stdin.write_all(b"go on\n"));
        let alive = second.finish(0).and_then(|()| second.line("alive ")).context("the restart failed")?;
        ensure!(alive == token, "the restart ran the probe again, rather than restoring it");
        Ok(memory.parse()?)
    }

    /// A launch proves that each host can rejoin its connections with the others.
    pub fn join(&self, hosts: &[Host]) -> Result<()> {
        let hosts = host_file(hosts)?;
        self.launch(&hosts, &["--stdin=none"])?.finish(0)
    }

    fn launch(&self, hosts: &NamedTempFile, more: &[&str]) -> Result<Running> {
        let mut command = self.command("run");
        command.args(["--configfile=/dev/null", "--wdir=/", "--mpi=mpich", "-f"]).arg(hosts.path());
        Running::start(command.args(more).args(self.options).arg(&self.ckpt).arg("probe"))
    }

    fn command(&self, name: &str) -> Command {
        let mut command = Command::new(&self.ckpt);
        command.arg(name).args(["--quiet".as_ref(), "--ckpoint-prefix".as_ref(), self.prefix.as_os_str()]);
        // Those that bear on a trial are among `options` already.
        let is_setting = |name: &OsStr| name.as_bytes().starts_with(b"HYDRA_") || name == "MPIEXEC_TIMEOUT";
        for (name, _) in std::env::vars_os().filter(|(name, _)| is_setting(name)) {
            command.env_remove(name);
        }
        command
    }
}

/// One slot on each host.
fn host_file(hosts: &[Host]) -> Result<NamedTempFile> {
    let mut file = scratch_file()?;
    for Host { name, user, .. } in hosts {
        writeln!(file, "{name} {}", user.as_ref().map(|user| format!("user={user}")).unwrap_or_default())?;
    }
    Ok(file)
}

fn scratch_file() -> Result<NamedTempFile> {
    NamedTempFile::with_prefix("ckpt-doctor-").context("cannot make a temporary file")
}

/// A `ckpt` that is killed when this is dropped, and takes its job with it.
struct Running {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    fn start(command: &mut Command) -> Result<Self> {
        tracing::debug!("running {command:?}");
        let (stdout, stderr) = (scratch_file()?, scratch_file()?);
        command.stdin(Stdio::piped()).stdout(stdout.reopen()?).stderr(stderr.reopen()?);
        Ok(Self { child: command.spawn().context("cannot run ckpt")?, stdout, stderr })
    }

    /// The rest of the line of output that begins with `start`.
    fn line(&mut self, start: &str) -> Result<String> {
        self.wait_for(|running| {
            let ended = running.child.try_wait()?.is_some();
            let output = fs::read_to_string(running.stdout.path())?;
            let line = output.split_inclusive('\n').find_map(|line| line.strip_prefix(start)?.strip_suffix('\n'));
            ensure!(line.is_some() || !ended, running.complaint());
            Ok(line.map(str::to_owned))
        })
    }

    fn finish(&mut self, expected: u8) -> Result<()> {
        let status = self.wait_for(|running| Ok(running.child.try_wait()?))?;
        ensure!(status.code() == Some(expected.into()), self.complaint());
        Ok(())
    }

    fn wait_for<T>(&mut self, mut check: impl FnMut(&mut Self) -> Result<Option<T>>) -> Result<T> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
            if let Some(found) = check(self)? {
                return Ok(found);
            }
            thread::sleep(POLL);
        }
        bail!("there was no answer within {} s; {}", PATIENCE.as_secs(), self.complaint())
    }

    fn complaint(&self) -> String {
        let text = fs::read(self.stderr.path()).unwrap_or_default();
        let lines: Vec<_> =
            String::from_utf8_lossy(&text).lines().map(|line| line.trim_start_matches("ckpt: ").to_owned()).collect();
        if lines.is_empty() { "ckpt gave no reason".to_owned() } else { lines.join("\n") }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
