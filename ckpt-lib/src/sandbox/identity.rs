//! The user namespace, in which everybody keeps their uid.

use super::fork_alone;
use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{Pid, getegid, geteuid};
use std::{fs, io::Read};

pub fn enter_user_namespace() -> Result<()> {
    let (uid, gid) = (geteuid(), getegid());
    let mapped = if uid.is_root() { unshare_with_every_id()? } else { unshare_user().map(|()| false)? };
    if !mapped {
        fs::write("/proc/self/setgroups", "deny")
            .and_then(|()| fs::write("/proc/self/gid_map", format!("{gid} {gid} 1")))
            .and_then(|()| fs::write("/proc/self/uid_map", format!("{uid} {uid} 1")))
            .context("cannot map the user into a user namespace")?;
    }
    Ok(())
}

fn unshare_user() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWUSER).context("cannot make a user namespace")
}

/// Root keeps its reach over other users' files only if their ids are mapped too. That takes a
/// helper outside the namespace. Returns false where root is not allowed to.
fn unshare_with_every_id() -> Result<bool> {
    let (mut unshared, announce) = std::io::pipe()?;
    let target = Pid::this();
    let Some(helper) = fork_alone()? else {
        drop(announce);
        let map = |name: &str| {
            let ours = fs::read_to_string(format!("/proc/self/{name}"))?;
            fs::write(format!("/proc/{target}/{name}"), identity_map(&ours))
        };
        let done = unshared.read(&mut [0]).and_then(|_| map("gid_map")).and_then(|()| map("uid_map"));
        std::process::exit(done.is_err().into());
    };
    let entered = unshare_user();
    drop(announce);
    let status = waitpid(helper, None)?;
    entered.map(|()| matches!(status, WaitStatus::Exited(_, 0)))
}

/// Maps each id that `ours` makes valid to itself.
fn identity_map(ours: &str) -> String {
    let ranges = ours.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [first, _, count] => Some(format!("{first} {first} {count}\n")),
        _ => None,
    });
    ranges.collect()
}

#[test]
fn a_container_root_maps_only_the_ids_that_it_has() {
    assert_eq!(identity_map("  0  1000  1\n  1  100000  65536\n"), "0 0 1\n1 1 65536\n");
}
