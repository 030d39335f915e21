//! Adopts, finds and kills the job root's descendants.

use crate::sys::{self, Disposition};
use ckpt_abi::{call::SIGTERM_STAND_IN, paths};
use libc::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int, pid_t};
use nix::sys::{
    prctl,
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};
use std::{collections::BTreeSet, fs, io};

/// Makes this process the subreaper of the job, and returns a descriptor that is readable when a child has ended.
///
/// It sets the signal mask that threads inherit, so it must be called before any thread starts.
pub fn become_subreaper() -> io::Result<SignalFd> {
    prctl::set_child_subreaper(true)?;
    // Batch systems signal every process of a job. What such a signal means is for the launcher to decide.
    for signal in [SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM_STAND_IN] {
        sys::set_disposition(signal, Disposition::Ignore);
    }
    sys::set_disposition(libc::SIGCHLD, Disposition::Default);
    let sigchld = SigSet::from(Signal::SIGCHLD);
    sigchld.thread_set_mask()?;
    Ok(SignalFd::with_flags(&sigchld, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?)
}

/// Lists `top` and its descendants, parents first.
pub fn process_tree(top: pid_t) -> Vec<pid_t> {
    let mut found = vec![top];
    let mut visited = 0;
    while let Some(&parent) = found.get(visited) {
        visited += 1;
        // A process that has ended meanwhile has no threads to list.
        let Ok(threads) = fs::read_dir(format!("/proc/{parent}/task")) else { continue };
        for thread in threads.flatten() {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            found.extend(children.split_whitespace().filter_map(|pid| pid.parse::<pid_t>().ok()));
        }
    }
    found
}

/// Names the programs that this process's descendants run, each once, apart from step roots.
pub fn program_names() -> Vec<String> {
    let name_of = |pid| Some(fs::read_to_string(format!("/proc/{pid}/comm")).ok()?.trim_end().to_owned());
    let names: BTreeSet<_> = process_tree(std::process::id() as pid_t).into_iter().filter_map(name_of).collect();
    names.into_iter().filter(|name| name != paths::JOB_ROOT).collect()
}

/// Whether the process has a handler for `signal`.
pub fn has_handler(pid: pid_t, signal: c_int) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let Some(mask) = status.lines().find_map(|line| line.strip_prefix("SigCgt:")) else { return false };
    u64::from_str_radix(mask.trim(), 16).is_ok_and(|mask| mask & (1 << (signal - 1)) != 0)
}

/// Kills and reaps every descendant, including those that are forked meanwhile.
pub fn kill_all() {
    loop {
        let descendants = process_tree(std::process::id() as pid_t).split_off(1);
        if descendants.is_empty() {
            return;
        }
        for pid in descendants {
            sys::kill(pid, libc::SIGKILL);
        }
        sys::wait_for_child();
        while sys::try_reap_child().is_some() {}
    }
}
