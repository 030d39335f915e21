//! Finds out whether the process that wrote a lease still lives.

use nix::{errno::Errno, sys::signal::kill, unistd::Pid};
use serde::{Deserialize, Serialize};
use std::fs;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Process {
    pub pid: u32,
    /// In clock ticks since boot, which tells it from a later process with the same pid.
    pub started: u64,
    /// The boot and the namespaces in which the two numbers mean something. Empty if unknown.
    pub scope: String,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Life {
    Alive,
    /// By a signal or a debugger.
    Stopped,
    Dead,
    Unknown,
}

struct Stat {
    pid: u32,
    ending: bool,
    stopped: bool,
    started: u64,
}

fn stat(process: &str) -> Option<Stat> {
    const PF_EXITING: u64 = 4;
    let text = String::from_utf8_lossy(&fs::read(format!("/proc/{process}/stat")).ok()?).into_owned();
    // Numbered as in proc(5). The second field is the program's name, and may hold anything.
    let after_name: Vec<_> = text.rsplit_once(')')?.1.split_whitespace().collect();
    let field = |number: usize| after_name.get(number - 3)?.parse::<u64>().ok();
    let killed = field(31)? & 1 << (libc::SIGKILL - 1) != 0;
    let ending = matches!(after_name[0], "Z" | "X") || field(9)? & PF_EXITING != 0 || killed;
    Some(Stat {
        pid: text.split(' ').next()?.parse().ok()?,
        ending,
        stopped: matches!(after_name[0], "T" | "t"),
        started: field(22)?,
    })
}

impl Process {
    pub fn current() -> Self {
        let pid = std::process::id();
        // A /proc of another pid namespace would tell of other processes.
        let known = stat("self").filter(|stat| stat.pid == pid).and_then(|stat| {
            let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
            let pids = fs::read_link("/proc/self/ns/pid").ok()?;
            let clocks = fs::read_link("/proc/self/ns/time").unwrap_or_default();
            Some((stat.started, format!("{} {} {}", boot.trim(), pids.display(), clocks.display())))
        });
        let (started, scope) = known.unwrap_or_default();
        Self { pid, started, scope }
    }

    /// True if it ran under this kernel since its boot, and so by this clock.
    pub fn shares_our_clock(&self) -> bool {
        !self.scope.is_empty() && self.scope.split(' ').next() == Self::current().scope.split(' ').next()
    }

    pub fn life(&self) -> Life {
        let pid = i32::try_from(self.pid).unwrap_or(0);
        if pid == 0 || self.scope.is_empty() || self.scope != Self::current().scope {
            return Life::Unknown;
        }
        match stat(&pid.to_string()) {
            Some(stat) if stat.ending || stat.started != self.started => Life::Dead,
            Some(stat) if stat.stopped => Life::Stopped,
            Some(_) => Life::Alive,
            // /proc may hide other users' processes.
            None if kill(Pid::from_raw(pid), None) == Err(Errno::ESRCH) => Life::Dead,
            None => Life::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use nix::sys::wait::{Id, WaitPidFlag, waitid};
    use std::process::{Command, Stdio};

    #[test]
    fn a_killed_process_is_dead_before_it_is_reaped() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let started = stat(&child.id().to_string()).unwrap().started;
        let process = Process { pid: child.id(), started, ..Process::current() };
        assert_eq!(process.life(), Life::Alive);
        assert_eq!(Process { started: started + 1, ..process.clone() }.life(), Life::Dead);
        assert_eq!(Process { scope: "another host".into(), ..process.clone() }.life(), Life::Unknown);

        kill(Pid::from_raw(child.id() as i32), nix::sys::signal::SIGSTOP).unwrap();
        waitid(Id::Pid(Pid::from_raw(child.id() as i32)), WaitPidFlag::WSTOPPED).unwrap();
        assert_eq!(process.life(), Life::Stopped);

        child.kill().unwrap();
        waitid(Id::Pid(Pid::from_raw(child.id() as i32)), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
        assert_eq!(process.life(), Life::Dead);
        child.wait().unwrap();
        assert_eq!(process.life(), Life::Dead);
    }
}
