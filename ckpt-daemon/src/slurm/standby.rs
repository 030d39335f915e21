//! `ckpt standby NODE`: runs a proxy, and requeues the Slurm job if the launcher's node is lost.
//!
//! Slurm does that itself, except for a job submitted with `--no-kill`. That one stays "running"
//! without its batch script until its time is up.

use super::scontrol;
use crate::{
    job::{EXIT_FAILED, settings::Settings},
    sys::raw::{self, ChildSetUp},
};
use anyhow::{Context, Result};
use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use std::{
    io,
    os::fd::AsFd,
    process::{Command, ExitCode, ExitStatus},
};

/// So that a large job does not swamp the controller, only its first nodes stand by.
const WATCHING_NODES: u32 = 4;
const POLL_MILLISECONDS: u16 = 3000;

/// In the launcher: the name of its own node, if the proxies are to stand by for that node's loss.
pub fn watched_node(settings: &Settings) -> Option<String> {
    std::env::var("SLURMD_NODENAME").ok().filter(|_| settings.requeue == Some(true))
}

pub fn main() -> ExitCode {
    ExitCode::from(run().unwrap_or_else(|error| {
        eprintln!("ckpt: standby: {error:#}");
        EXIT_FAILED
    }))
}

fn run() -> Result<u8> {
    const NOT_FOR_USERS: &str = "this is started by `ckpt run` under Slurm";
    let launcher_node = std::env::args().nth(2).context(NOT_FOR_USERS)?;
    let job = super::job_id().context(NOT_FOR_USERS)?;
    use Signal::{SIGALRM, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
    raw::ignore_signals(&[SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2, SIGALRM])?;
    let status = run_proxy()?;
    let index = std::env::var("SLURM_NODEID").ok().and_then(|index| index.parse::<u32>().ok());
    if status.success() && index.is_some_and(|index| index < WATCHING_NODES) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        // A launcher that lives closes our stdin when it dismisses its proxies.
        while poll(&mut [PollFd::new(io::stdin().as_fd(), PollFlags::POLLIN)], POLL_MILLISECONDS)? == 0 {
            // Errors are left for the next try: this node may be the one that is cut off.
            if !runtime.block_on(scontrol::requeue_if_without(&job, &launcher_node)).unwrap_or(true) {
                break;
            }
        }
    }
    Ok(status.code().map_or(EXIT_FAILED, |code| code as u8))
}

/// Runs the proxy, and passes SIGTERM on to it. With `proctrack/cgroup`, Slurm signals only the top process of each task.
fn run_proxy() -> Result<ExitStatus> {
    let awaited = Signal::SIGTERM | Signal::SIGCHLD;
    awaited.thread_block()?;
    let mut command = Command::new(std::env::current_exe()?);
    ChildSetUp { dies_with_parent: true, ..ChildSetUp::default() }.apply_to(&mut command);
    let mut proxy = command.arg("proxy").spawn()?;
    loop {
        if let Some(status) = proxy.try_wait()? {
            awaited.thread_unblock()?;
            return Ok(status);
        }
        if awaited.wait()? == Signal::SIGTERM {
            kill(Pid::from_raw(proxy.id().cast_signed()), Signal::SIGTERM)?;
        }
    }
}
