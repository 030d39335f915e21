//! Saving one node: sandbox, quiesce, CRIU, memory and files.
//!
//! All of this runs in the node's proxy, which is pid 1 of the sandbox. So pids, paths and
//! `/proc` are as the job sees them.

pub mod criu;
pub mod embedded;
pub mod files;
pub mod freeze;
pub mod host;
pub mod job_root;
pub mod memory;
pub mod network;
pub mod node;
pub mod parallel;
pub mod peers;
pub mod pipes;
pub mod process;
pub mod record;
pub mod sandbox;
pub mod secret;
