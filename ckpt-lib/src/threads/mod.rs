//! The settings of threads that CRIU leaves out, as a [resource](crate::resource): CPU affinity, memory policy, timer
//! slack, I/O priority and personality.
//!
//! Only what the job has set for itself is saved. The rest follows the launcher that restarts it.

mod affinity;
mod allocation;
mod memory_policy;
mod rseq;
mod yama;

pub use affinity::bind_ranks;

use crate::freeze::{Frozen, inject_syscall};
use crate::resource::{FrozenContext, LaunchContext, Resource, RestoreContext, StoreContext};
use crate::sandbox::JOB_ROOT_PID;
use crate::{coordinator::Coordinator, process, record, sys};
use allocation::Move;
use anyhow::{Context, Result};
use ckpt_format::threads::{Allocation, MemoryPolicy, ThreadSettings, ThreadsRecord};
use std::collections::BTreeSet;
use std::fs;

/// The threads of a node's processes.
#[derive(Default)]
pub struct ThreadsResource {
    allocation: Allocation,
    /// The processes that `survey` has seen to have mappings with a policy. Looking takes a walk of all their pages.
    with_area_policies: Vec<i32>,
    saved: ThreadsRecord,
}

impl Resource for ThreadsResource {
    fn launch(&mut self, context: &LaunchContext) -> Result<()> {
        self.allocation = allocation::of_this_node(context.rank_cpus)?;
        Ok(())
    }

    fn survey(&mut self, coordinator: &dyn Coordinator) -> Result<u64> {
        self.with_area_policies = process::tree(JOB_ROOT_PID);
        self.with_area_policies.retain(|&pid| {
            coordinator.advance(0);
            memory_policy::of_areas(pid).is_ok_and(|policies| !policies.is_empty())
        });
        Ok(0)
    }

    fn quiesce(&mut self, context: &FrozenContext) -> Result<()> {
        let job = context.job;
        self.saved = ThreadsRecord::default();
        let own_tid = nix::unistd::gettid().as_raw();
        let inherited = read_settings(own_tid, memory_policy::of_thread(own_tid)?)?;
        for pid in job.pids() {
            let cannot_read = || format!("cannot read the settings of {}", job.describe(pid));
            let started_on = job.rank_of(pid).and_then(|rank| self.allocation.rank_cpus.get(&rank));
            let cpus = Some(started_on.unwrap_or(&self.allocation.cpus).clone());
            let at_start = ThreadSettings { cpus, ..inherited.clone() };
            for tid in process::threads(pid) {
                let now = memory_policy::of_frozen_thread(job, tid).and_then(|policy| read_settings(tid, policy));
                self.saved.threads.extend(changes_since(&at_start, now.with_context(cannot_read)?));
            }
            if self.with_area_policies.contains(&pid) {
                let policies = memory_policy::of_areas(pid).with_context(cannot_read)?;
                self.saved.area_policies.extend(policies.into_iter().map(|(range, policy)| (pid, range, policy)));
            }
        }
        if self.saved != ThreadsRecord::default() {
            self.saved.allocation = self.allocation.clone();
        }
        Ok(())
    }

    fn store(&mut self, context: &mut StoreContext) -> Result<()> {
        record::write_optional(context.image, std::mem::take(&mut self.saved))
    }

    /// No result depends on these settings, so one that this host refuses does not fail the restart.
    fn finish_restore(&mut self, context: &RestoreContext) -> Result<()> {
        let job = context.job;
        self.allocation = allocation::of_this_node(context.rank_cpus)?;
        let saved: ThreadsRecord = record::read_optional(context.image)?;
        let moved = Move { from: &saved.allocation, to: &self.allocation };
        let report = |id, outcome: Result<()>| {
            if let Err(error) = outcome {
                context.coordinator.notify(format!("{} goes on without {error:#}", job.describe(id)));
            }
        };
        for pid in job.pids() {
            let tids = process::threads(pid);
            for settings in saved.threads.iter().filter(|settings| tids.contains(&settings.tid)) {
                for outcome in apply(settings, pid, &moved, job) {
                    report(pid, outcome);
                }
            }
        }
        for (pid, range, policy) in &saved.area_policies {
            let outcome = memory_policy::set_for_area(job, *pid, range, &moved.policy(policy));
            report(*pid, outcome.context("the memory policy of a mapping"));
        }
        if let Err(error) = rseq::unregister_if_unsaveable(job) {
            context.coordinator.notify(format!("{error:#}"));
        }
        yama::allow_within_job(job)
    }
}

fn timer_slack_file(tid: i32) -> String {
    format!("/proc/{tid}/timerslack_ns")
}

fn read_settings(tid: i32, policy: MemoryPolicy) -> Result<ThreadSettings> {
    Ok(ThreadSettings {
        tid,
        cpus: Some(affinity::of_thread(tid)?),
        policy: Some(policy),
        timer_slack: Some(fs::read_to_string(timer_slack_file(tid))?.trim().parse()?),
        io_priority: sys::thread::io_priority(tid).ok(),
        personality: Some(u32::from_str_radix(fs::read_to_string(format!("/proc/{tid}/personality"))?.trim(), 16)?),
    })
}

/// Keeps the settings that differ from those `at_start`, if there are any.
fn changes_since(at_start: &ThreadSettings, now: ThreadSettings) -> Option<ThreadSettings> {
    fn if_changed<T: PartialEq>(now: Option<T>, at_start: &Option<T>) -> Option<T> {
        if now == *at_start { None } else { now }
    }
    let changes = ThreadSettings {
        tid: now.tid,
        cpus: if_changed(now.cpus, &at_start.cpus),
        policy: if_changed(now.policy, &at_start.policy),
        timer_slack: if_changed(now.timer_slack, &at_start.timer_slack),
        io_priority: if_changed(now.io_priority, &at_start.io_priority),
        personality: if_changed(now.personality, &at_start.personality),
    };
    (changes != ThreadSettings { tid: now.tid, ..ThreadSettings::default() }).then_some(changes)
}

/// Gives a thread of `pid` each of its settings, and returns how that went.
fn apply(settings: &ThreadSettings, pid: i32, moved: &Move, job: &Frozen) -> impl Iterator<Item = Result<()>> {
    let tid = settings.tid;
    let set_cpus = |cpus| affinity::set(tid, &moved.cpus(cpus, job.rank_of(pid))).context("its CPU affinity");
    let set_policy =
        |policy| memory_policy::set_for_thread(job, tid, &moved.policy(policy)).context("its memory policy");
    let set_slack = |nanos: u64| fs::write(timer_slack_file(tid), nanos.to_string()).context("its timer slack");
    let set_priority = |priority| sys::thread::set_io_priority(tid, priority).context("its I/O priority");
    let set_personality = |flags: u32| {
        inject_syscall(job, tid, "personality", libc::SYS_personality, &[flags.into()])
            .map(drop)
            .context("its personality")
    };
    let outcomes = [
        settings.cpus.as_deref().map(set_cpus),
        settings.policy.as_ref().map(set_policy),
        settings.timer_slack.map(set_slack),
        settings.io_priority.map(set_priority),
        settings.personality.map(set_personality),
    ];
    outcomes.into_iter().flatten()
}

/// What decides the NUMA nodes of the pages that a process touches.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Placement {
    /// The CPUs of all its threads.
    cpus: Vec<usize>,
    /// That of its main thread.
    policy: MemoryPolicy,
}

impl Placement {
    pub fn of(pid: i32) -> Result<Self> {
        let mut cpus = BTreeSet::new();
        for tid in process::threads(pid) {
            cpus.extend(affinity::of_thread(tid)?);
        }
        Ok(Self { cpus: cpus.into_iter().collect(), policy: memory_policy::of_thread(pid)? })
    }

    /// Gives it to the calling thread.
    pub fn adopt(&self) -> Result<()> {
        affinity::set(0, &self.cpus)?;
        memory_policy::set_for_this_thread(&self.policy);
        Ok(())
    }
}
