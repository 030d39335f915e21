//! Cross-memory attach on a host with Yama, which lets a process read only its descendants' memory.
//!
//! MPI libraries ask for an exception as they start, if they see Yama at all. A restart loses that, and may be the
//! job's first time on such a host.

use crate::freeze::{Frozen, inject_syscall};
use crate::sandbox::JOB_ROOT_PID;
use crate::sys::kernel;
use anyhow::Result;

/// Lets the job root's descendants read each other's memory, where Yama would not and allows exceptions.
pub fn allow_within_job(job: &Frozen) -> Result<()> {
    if kernel::yama_scope() == 1 {
        for pid in job.pids() {
            inject_syscall(job, pid, "prctl", libc::SYS_prctl, &[libc::PR_SET_PTRACER as u64, JOB_ROOT_PID as u64])?;
        }
    }
    Ok(())
}
