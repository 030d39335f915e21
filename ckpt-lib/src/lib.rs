//! Saving and restoring one node of a job.
//!
//! All of this runs in the node's proxy, which is pid 1 of the sandbox. So pids, paths and
//! `/proc` are as the job sees them.
//!
//! Start with [`resource`], which gives the steps of a checkpoint and of a restart, and [`node`], which takes them.
//!
//! | Modules | Their job |
//! |---|---|
//! | [`memory`], [`files`], [`ipc`], [`tcp`], [`fabric`], [`pipes`], [`gpu`], `descriptors`, `threads`, `corrections` | The resources, each with its save and its restore |
//! | `audit` | Finding what no resource can save |
//! | [`sandbox`], [`job_root`], [`freeze`], [`criu`] | The job's processes: enclosing, starting, holding and dumping them |
//! | [`coordinator`] | What the launcher does for a node during a step |
//! | `sys` | Raw system calls, and probes of the kernel's features |

#![deny(unsafe_code)]

mod audit;
mod compat;
pub mod coordinator;
mod corrections;
pub mod criu;
mod descriptors;
pub mod doubt;
pub mod embedded;
pub mod fabric;
pub mod files;
pub mod freeze;
pub mod gpu;
pub mod host;
pub mod ipc;
pub mod job_root;
pub mod listener;
pub mod memory;
pub mod node;
pub mod parallel;
pub mod pipes;
pub mod process;
pub mod record;
pub mod resource;
pub mod sandbox;
pub mod secret;
pub mod secure;
mod sys;
pub mod tcp;
pub mod this_process;
mod threads;
pub mod traffic_class;
mod watch;

pub use compat::*;
