//! The flags of completions, and libfabric's own errors.

use super::bindings::*;
use crate::engine::provider::Refusal;

pub const SENT: u64 = (FI_TAGGED | FI_SEND) as u64;
pub const RECEIVED: u64 = (FI_TAGGED | FI_RECV) as u64;
pub const UNTAGGED_SENT: u64 = (FI_MSG | FI_SEND) as u64;
pub const UNTAGGED_RECEIVED: u64 = (FI_MSG | FI_RECV) as u64;
pub const READ: u64 = (FI_RMA | FI_READ) as u64;
pub const UPDATED: u64 = (FI_RMA | FI_WRITE) as u64;
pub const HAS_DATA: u64 = FI_REMOTE_CQ_DATA as u64;
/// A buffer for many messages has taken its last.
pub const BUFFER_RELEASED: u64 = FI_MULTI_RECV as u64;

pub const TRUNCATED: i32 = FI_ETRUNC as i32;
/// A poll is refused like this while a failure is the next thing to read.
pub const FAILURE_WAITS: Refusal = Refusal::of(FI_EAVAIL as i32);
