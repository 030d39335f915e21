//! Keeps Slurm's SIGTERM from the two processes that would end the job before its checkpoint.
//!
//! Slurm may signal every process of a batch job. srun answers by killing its tasks, and the
//! script's shell dies, at which Slurm kills the rest. So srun is started with the signal blocked.
//! That is not enough for releases that take it with `sigwait`, as 22.05 does, and the shell is running already.
//! Those are held with ptrace, by a thread whose end lets them go.

use anyhow::{Context, Result, ensure};
use nix::{
    sys::{
        ptrace,
        signal::Signal,
        wait::{Id, WaitPidFlag, WaitStatus, waitid},
    },
    unistd::{Pid, getppid},
};
use std::{fs, thread};
use tokio::sync::oneshot;

/// Lets srun go when dropped.
pub struct SrunGuard {
    _release: oneshot::Sender<()>,
}

/// Stops the thread of srun that waits for signals, if it has one. The others go on carrying its tasks' output.
pub async fn guard_srun(pid: u32) -> Result<Option<SrunGuard>> {
    // While a thread is in `sigwait`, the signals that it waits for are not blocked.
    let takes_sigterm = |task: &fs::DirEntry| {
        fs::read_to_string(task.path().join("status")).is_ok_and(|status| !has_sigterm(&status, &["SigBlk:"]))
    };
    let Some(task) = fs::read_dir(format!("/proc/{pid}/task"))?.flatten().find(takes_sigterm) else { return Ok(None) };
    let call = fs::read_to_string(task.path().join("syscall"))?;
    ensure!(call.starts_with(&format!("{} ", libc::SYS_rt_sigtimedwait)), "it has unblocked the signal");
    let task = task.file_name().to_string_lossy().parse()?;
    let (release, released) = oneshot::channel();
    trace(Pid::from_raw(task), move |task| {
        if ptrace::interrupt(task).is_ok() {
            let _ = released.blocking_recv();
        }
    })
    .await?;
    Ok(Some(SrunGuard { _release: release }))
}

/// If the parent is a batch script that SIGTERM would kill, puts that off until the launcher has
/// ended, and calls `on_sigterm`.
pub async fn guard_batch_shell(on_sigterm: impl FnOnce() + Send + 'static) -> Result<()> {
    let shell = getppid();
    let is_script = std::env::var("SLURM_TASK_PID").is_ok_and(|pid| pid == shell.to_string());
    if !is_script || has_sigterm(&fs::read_to_string(format!("/proc/{shell}/status"))?, &["SigIgn:", "SigCgt:"]) {
        return Ok(());
    }
    trace(shell, move |shell| {
        // WNOWAIT leaves the signal with the shell, which gets it when this process ends.
        while let Ok(WaitStatus::PtraceEvent(_, signal, event)) =
            waitid(Id::Pid(shell), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT)
        {
            if (signal, event) == (Signal::SIGTERM, 0) {
                on_sigterm();
                loop {
                    thread::park();
                }
            }
            if ptrace::cont(shell, (event == 0).then_some(signal)).is_err() {
                break;
            }
        }
    })
    .await
}

/// Whether SIGTERM is in any of these `masks` of a `/proc/PID/status`.
fn has_sigterm(status: &str, masks: &[&str]) -> bool {
    let masks = status.lines().filter_map(|line| masks.iter().find_map(|name| line.strip_prefix(name)));
    let mut masks = masks.filter_map(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    let sigterm_bit = 1 << (libc::SIGTERM - 1);
    masks.any(|mask| mask & sigterm_bit != 0)
}

/// Attaches from a new thread, which then runs `tracer`. A pooled thread would not end, and so never let go.
async fn trace(task: Pid, tracer: impl FnOnce(Pid) + Send + 'static) -> Result<()> {
    let (report, attached) = oneshot::channel();
    thread::Builder::new().name("sigterm guard".into()).spawn(move || {
        let seized = ptrace::seize(task, ptrace::Options::empty());
        if report.send(seized).is_ok() && seized.is_ok() {
            tracer(task);
        }
    })?;
    attached.await?.context("ptrace")
}
