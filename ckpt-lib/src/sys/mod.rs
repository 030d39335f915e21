//! Safe wrappers for raw system calls, and probes of what this kernel can do.
//!
//! No other module of this crate may use `unsafe`.

#![allow(unsafe_code)]

pub mod cpu;
pub mod cuda;
pub mod fabric_trial;
pub mod fs;
pub mod inotify;
pub mod ipc;
pub mod kernel;
pub mod mmap;
pub mod net;
pub mod pagemap;
pub mod process;
pub mod ptrace;
pub mod signal;
pub mod spawn;
pub mod terminal;
pub mod thread;
pub mod timer;
pub mod userfaultfd;
