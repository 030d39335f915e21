//! Whether this host's kernel has all that a saved job holds. An older one often has.

use crate::criu::images;
use crate::doubt::{Doubt, Doubts};
use crate::resource::CheckContext;
use crate::sys::{kernel, ptrace::registers_from_words};
use anyhow::{Result, ensure};
use std::collections::BTreeSet;

/// The calls in which a thread can wait, and that not every supported kernel has.
const NEWER_CALLS: [(i64, &str); 3] =
    [(libc::SYS_epoll_pwait2, "epoll_pwait2"), (libc::SYS_futex_waitv, "futex_waitv"), (455, "futex_wait")];

pub fn check(context: &CheckContext) -> Result<()> {
    let highest_pid = context.job.tids().max().unwrap_or(0) as u32;
    ensure!(
        highest_pid < kernel::pid_max(),
        "the job has the pid {highest_pid}, and kernel.pid_max is {} here. Choose other hosts, or have that raised",
        kernel::pid_max()
    );

    let lacking = Vec::from_iter(lacking_features(context)?).join(", ");
    if lacking.is_empty() {
        return Ok(());
    }
    let shortfall = format!("its kernel lacks {lacking}, which the job uses");
    ensure!(
        context.accepted.contains(Doubt::Kernel),
        "{shortfall}. Choose hosts with a kernel like the checkpoint's ({}), or try anyway with {} or --force",
        context.node_record.host.kernel,
        Doubts::from_iter([Doubt::Kernel])
    );
    context.coordinator.notify(format!("restarting by force, although {shortfall}"));
    Ok(())
}

fn lacking_features(context: &CheckContext) -> Result<BTreeSet<&'static str>> {
    let mut lacking = BTreeSet::new();
    for process in &context.job.record.processes {
        for thread in &process.threads {
            let waits_in = i64::from(registers_from_words(thread.registers).orig_rax as i32);
            let call = NEWER_CALLS.iter().find(|(number, _)| *number == waits_in && !kernel::has_system_call(waits_in));
            lacking.extend(call.map(|(_, name)| name));
        }
        if kernel::GUARD_REGIONS.is_available() && kernel::DROPPABLE_MEMORY.is_available() {
            continue;
        }
        let (has_guards, has_droppable) = images::edit_address_space(context.criu_images, process.pid, |space| {
            (space.has_guard_region(), space.has_droppable_area())
        })?;
        for (is_used, feature) in [(has_guards, &kernel::GUARD_REGIONS), (has_droppable, &kernel::DROPPABLE_MEMORY)] {
            lacking.extend((is_used && !feature.is_available()).then_some(feature.name));
        }
    }
    if !kernel::has_system_call(libc::SYS_pidfd_open) {
        images::edit_files(context.criu_images, |files| {
            lacking.extend(files.iter().any(|file| file.pidfd.is_some()).then_some("pidfd_open"));
            Ok(())
        })?;
    }
    Ok(lacking)
}
