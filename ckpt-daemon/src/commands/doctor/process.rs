//! The `ckpt` commands that a trial runs, and the waits for them.

use anyhow::{Context, Result, bail, ensure};
use std::{
    fs,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};
use tempfile::NamedTempFile;
use tokio::signal::unix::{SignalKind, signal};

/// How long each step of a trial may take. It is longer than the launcher's own deadlines, whose messages say more.
const STEP_TIMEOUT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_LINES_SHOWN: usize = 20;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Makes SIGINT and SIGTERM fail the trials, so that their scratch prefixes are still removed.
pub fn catch_interruptions() -> Result<()> {
    // Handlers are used because a blocked signal would stay blocked in the trial jobs.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let _context = runtime.enter();
    let mut sigint = signal(SignalKind::interrupt())?;
    let mut sigterm = signal(SignalKind::terminate())?;
    thread::spawn(move || {
        runtime.block_on(async {
            tokio::select! {
                _ = sigint.recv() => {}
                _ = sigterm.recv() => {}
            }
        });
        INTERRUPTED.store(true, Ordering::Relaxed);
    });
    Ok(())
}

pub fn scratch_file() -> Result<NamedTempFile> {
    NamedTempFile::with_prefix("ckpt-doctor-").context("cannot make a temporary file")
}

/// A running `ckpt` command. It is killed when this is dropped, and its job ends with it.
pub struct CkptProcess {
    pub child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
    /// How long each wait may take.
    pub timeout: Duration,
}

impl CkptProcess {
    pub fn start(command: &mut Command) -> Result<Self> {
        tracing::debug!("running {command:?}");
        let stdout = scratch_file()?;
        let stderr = scratch_file()?;
        command.stdin(Stdio::piped()).stdout(stdout.reopen()?).stderr(stderr.reopen()?);
        Ok(Self { child: command.spawn().context("cannot run ckpt")?, stdout, stderr, timeout: STEP_TIMEOUT })
    }

    /// Waits for a line of output that begins with `start`, and returns the rest of it.
    pub fn wait_for_line(&mut self, start: &str) -> Result<String> {
        self.wait_for(|running| {
            let ended = running.child.try_wait()?.is_some();
            let output = fs::read_to_string(running.stdout.path())?;
            let line = output.split_inclusive('\n').find_map(|line| line.strip_prefix(start)?.strip_suffix('\n'));
            ensure!(line.is_some() || !ended, running.error_text());
            Ok(line.map(str::to_owned))
        })
    }

    /// Waits for the command to exit, and fails unless its status is `expected`.
    pub fn finish(&mut self, expected: u8) -> Result<()> {
        let status = self.wait_for(|running| Ok(running.child.try_wait()?))?;
        ensure!(status.code() == Some(expected.into()), self.error_text());
        Ok(())
    }

    /// Calls `check` until it returns a value.
    pub fn wait_for<T>(&mut self, mut check: impl FnMut(&mut Self) -> Result<Option<T>>) -> Result<T> {
        let start = Instant::now();
        while start.elapsed() < self.timeout {
            ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
            if let Some(found) = check(self)? {
                return Ok(found);
            }
            thread::sleep(POLL_INTERVAL);
        }
        bail!("there was no answer within {} s; {}", self.timeout.as_secs(), self.error_text())
    }

    /// Returns the lines that the command has written to stderr.
    pub fn messages(&self) -> Vec<String> {
        let text = fs::read(self.stderr.path()).unwrap_or_default();
        String::from_utf8_lossy(&text).lines().map(str::to_owned).collect()
    }

    /// Returns the last of those, as the reason for a failure.
    pub fn error_text(&self) -> String {
        let messages = self.messages();
        let last = &messages[messages.len().saturating_sub(MAX_LINES_SHOWN)..];
        let lines: Vec<_> = last.iter().map(|line| line.trim_start_matches("ckpt: ")).collect();
        if lines.is_empty() { "ckpt gave no reason".to_owned() } else { lines.join("\n") }
    }
}

impl Drop for CkptProcess {
    fn drop(&mut self) {
        // Both calls fail only if the command has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
