//! Saving one node: sandbox, quiesce, CRIU, memory and files.
//!
//! All of this runs in the node's proxy, which is pid 1 of the sandbox. So pids, paths and
//! `/proc` are as the job sees them.

pub mod criu;
pub mod embedded;
pub mod files;
pub mod freeze;
pub mod network;
pub mod peers;
pub mod record;
pub mod secret;
