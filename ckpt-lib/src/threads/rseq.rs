//! Restartable sequences, after a move to a kernel on which CRIU could not save them again.

use crate::freeze::{Frozen, inject_syscall};
use crate::sys::kernel;
use anyhow::{Context, Result};

/// These are the size and the signature with which the C library registers a thread.
const AREA_BYTES: u64 = 32;
const SIGNATURE: u64 = 0x5305_3053;
const UNREGISTER: u64 = 1;

/// Has every thread give its `struct rseq` up. The C library sees that, and asks the kernel for its CPU instead.
pub fn unregister_if_unsaveable(job: &Frozen) -> Result<()> {
    if kernel::PTRACE_RSEQ.is_available() {
        return Ok(());
    }
    for thread in job.record.processes.iter().flat_map(|process| &process.threads) {
        if let Some(area) = thread.rseq_area {
            inject_syscall(job, thread.tid, "rseq", libc::SYS_rseq, &[area, AREA_BYTES, UNREGISTER, SIGNATURE])
                .context("checkpoints will fail on this host, whose kernel lacks ptrace-rseq")?;
        }
    }
    Ok(())
}
