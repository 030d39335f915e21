//! The messages, files and paths that `ckpt` and its code inside an image agree on.
//!
//! A checkpoint holds the job root and the preloaded library of the release that took it, and a
//! later release must be able to talk to them. So everything here is a stored format: add to it,
//! and never change what is there.

pub mod addresses;
pub mod call;
pub mod changes;
pub mod corrections;
pub mod fabric;
pub mod flow;
pub mod frame;
pub mod message;
pub mod paths;
pub mod search;
pub mod step;
pub mod written;

/// The version of this interface. The job root states it first, and the proxy serves every version up to its own.
///
/// Version 2 announces changes of files by [`changes`], where version 1 used [`written`].
pub const VERSION: u32 = 2;
