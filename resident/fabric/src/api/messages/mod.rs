//! The calls that move data.
//!
//! Their callers pass an endpoint of ours, and keep each buffer until its operation is over. That is what makes the
//! `unsafe` blocks here sound.

pub mod open_mpi_4;
pub mod remote_memory;
pub mod tagged;
pub mod untagged;

use super::endpoint::Handle;
use crate::engine::provider::{Buffer, Posted, Refusal};
use crate::libfabric::bindings::*;
use libc::iovec;

#[inline(always)]
fn status(posted: Posted) -> isize {
    posted.map_or_else(|Refusal(status)| status.get(), |()| 0)
}

fn has(flags: u64, flag: impl Into<u64>) -> bool {
    flags & flag.into() != 0
}

/// Whether a send with these `flags` gets a completion.
fn is_reported(handle: &Handle, flags: u64) -> bool {
    !handle.is_selective || has(flags, FI_COMPLETION)
}

/// The program is told that an operation may have one part at most.
unsafe fn only_part(parts: *const iovec, count: usize) -> Result<Buffer, Refusal> {
    match count {
        0 => Ok(Buffer::default()),
        // SAFETY: there is one part, and the caller keeps its memory.
        1 => Ok(unsafe { Buffer::new((*parts).iov_base, (*parts).iov_len) }),
        _ => Err(Refusal::of(libc::EINVAL)),
    }
}
