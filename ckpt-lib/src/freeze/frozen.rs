//! A job whose threads are parked: looking into it, making it run system calls, and thawing it.

use super::backoff::PollBackoff;
use super::caller::Caller;
use super::handover;
use super::interrupted::without_foreign_mark;
use super::tracee::Tracee;
use crate::parallel::on_own_thread;
use crate::process::{self, OpenFd};
use crate::sys::kernel;
use crate::sys::ptrace::{Registers, registers_from_words};
use anyhow::{Context, Result, anyhow};
use ckpt_abi::message::Rank;
use ckpt_format::node::{FrozenJob, FrozenProcess, FrozenThread};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

/// The value of `orig_rax` in a thread that is in no system call.
const NO_SYSCALL: u64 = u64::MAX;

/// Every thread of the job, parked in `pause` with all signals blocked. Nobody traces them.
///
/// Its record is stored with a checkpoint, and then stands for the restored job.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Frozen {
    pub(crate) record: FrozenJob,
    #[serde(skip)]
    open_fds: OnceLock<Vec<OpenFd>>,
}

impl From<FrozenJob> for Frozen {
    fn from(record: FrozenJob) -> Self {
        Self { record, open_fds: OnceLock::new() }
    }
}

impl Frozen {
    /// The living processes, parents first. The job root is among them.
    pub fn pids(&self) -> Vec<i32> {
        self.record.processes.iter().map(|process| process.pid).collect()
    }

    /// Every thread of every process.
    pub fn tids(&self) -> impl Iterator<Item = i32> {
        self.threads().map(|thread| thread.tid)
    }

    /// The bytes of `struct rseq` in which the kernel tells each thread of `pid` its CPU, in order of address.
    /// The kernel may write them only when the CPU changes, so a restart must not put the old values back.
    pub fn cpu_id_fields(&self, pid: i32) -> Vec<Range<u64>> {
        let Some(process) = self.process(pid) else { return Vec::new() };
        let mut areas: Vec<u64> = process.threads.iter().filter_map(|thread| thread.rseq_area).collect();
        areas.sort_unstable();
        // The first range is `cpu_id_start` and `cpu_id`, and the second `node_id` and `mm_cid`.
        areas.into_iter().flat_map(|area| [area..area + 8, area + 20..area + 28]).collect()
    }

    /// The rank that `pid` is, or descends from.
    pub fn rank_of(&self, pid: i32) -> Option<Rank> {
        let rank_with_pid = |pid| self.record.ranks.iter().find(|&&(_, rank_pid)| rank_pid == pid);
        let mut ancestors = std::iter::successors(Some(pid), |&pid| process::parent(pid));
        ancestors.find_map(rank_with_pid).map(|&(rank, _)| rank)
    }

    /// Names a process in a message, as in "rank 3 (pid 1004, lmp)".
    pub fn describe(&self, pid: i32) -> String {
        process::describe_as(pid, self.rank_of(pid))
    }

    /// Makes the process run one system call. A failure of the call comes back as minus its errno.
    pub fn syscall(&self, pid: i32, number: i64, arguments: &[u64]) -> Result<i64> {
        self.in_thread(pid, |caller| caller.raw_call(number, arguments))
            .with_context(|| format!("cannot make {} run system call {number}", self.describe(pid)))
    }

    /// Lets `work` make system calls in the thread `tid`. A pid stands for the main thread.
    pub(crate) fn in_thread<T: Send>(&self, tid: i32, work: impl FnOnce(&mut Caller) -> Result<T> + Send) -> Result<T> {
        let has_thread = |process: &&FrozenProcess| process.threads.iter().any(|thread| thread.tid == tid);
        let process = self.record.processes.iter().find(has_thread).context("no such thread is frozen")?;
        on_own_thread(|| {
            let mut caller = Caller::attach(tid, process.syscall_address, self.record.stall_timeout)?;
            let outcome = work(&mut caller);
            caller.detach()?;
            outcome
        })
    }

    /// The descriptors of all processes. They are listed once, so one that a resource has replaced may show its
    /// former target.
    pub(crate) fn open_fds(&self) -> Result<&[OpenFd]> {
        if let Some(listed) = self.open_fds.get() {
            return Ok(listed);
        }
        let mut all = Vec::new();
        for pid in self.pids() {
            let cannot_list = || format!("cannot list the descriptors of {}", self.describe(pid));
            all.extend(process::open_fds(pid).with_context(cannot_list)?);
        }
        Ok(self.open_fds.get_or_init(|| all))
    }

    /// Duplicates one of the process's descriptors into the proxy.
    pub fn borrow_fd(&self, pid: i32, fd: i32) -> Result<OwnedFd> {
        let borrowed = match kernel::PIDFD_GETFD.is_available() {
            true => process::borrow_fd(pid, fd).map_err(Into::into),
            false => handover::send_to_proxy(self, pid, fd),
        };
        borrowed.with_context(|| format!("cannot borrow descriptor {fd} of {}", self.describe(pid)))
    }

    /// Does as [`Self::borrow_fd`]. The duplicate shares its flags and offset with the job's.
    pub(crate) fn borrow(&self, open: &OpenFd) -> Result<OwnedFd> {
        self.borrow_fd(open.pid, open.fd)
    }

    /// Lets the job run on. Processes that were killed meanwhile are left to their parents.
    pub fn thaw(self) -> Result<()> {
        // The tracer's end lets go of all threads at once. Were they detached one by one, the first to spin would
        // take the CPU from the tracer.
        let tracer = on_own_thread(|| self.unpark_all().map(|()| nix::unistd::gettid()))?;
        // A thread is joined a moment before it has let go, and the next tracer would be refused.
        let mut backoff = PollBackoff::new(self.record.stall_timeout);
        while !process::has_ended(tracer.as_raw()) && backoff.wait().is_ok() {}
        Ok(())
    }

    pub(super) fn threads(&self) -> impl DoubleEndedIterator<Item = &FrozenThread> {
        self.record.processes.iter().flat_map(|process| &process.threads)
    }

    fn process(&self, pid: i32) -> Option<&FrozenProcess> {
        self.record.processes.iter().find(|process| process.pid == pid)
    }

    /// Gives every thread its registers and signal mask back, and leaves it stopped.
    fn unpark_all(&self) -> Result<()> {
        for tid in self.tids() {
            if let Err(error) = Tracee::seize(tid) {
                self.fail_unless_ended(tid, error)?;
            }
        }
        let mut backoff = PollBackoff::new(self.record.stall_timeout);
        // The order is reversed because the end of a main thread is reported only after the other threads'.
        for thread in self.threads().rev() {
            backoff.reset();
            let stopped = Tracee { tid: thread.tid }.wait_until_stopped(&mut backoff);
            if let Err(error) = stopped.and_then(|()| unpark(thread)) {
                self.fail_unless_ended(thread.tid, error)?;
            }
        }
        Ok(())
    }

    fn fail_unless_ended(&self, tid: i32, error: Errno) -> Result<()> {
        if error == Errno::ESRCH || process::has_ended(tid) {
            return Ok(());
        }
        Err(anyhow!("cannot thaw {}: {error}", self.describe(tid)))
    }
}

/// Gives a stopped tracee the registers and signal mask that it had before it was parked.
pub fn unpark(thread: &FrozenThread) -> nix::Result<()> {
    let tracee = Tracee { tid: thread.tid };
    tracee.set_registers(without_foreign_mark(registers_from_words(thread.registers)))?;
    tracee.set_signal_mask(thread.blocked_signals)
}

/// Changes `registers` so that the thread makes the system call `number` from the instruction at `syscall_address`.
pub fn about_to_call(registers: Registers, syscall_address: u64, number: i64) -> Registers {
    Registers { rip: syscall_address, rax: number as u64, orig_rax: NO_SYSCALL, ..registers }
}
