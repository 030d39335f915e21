//! Routes an MPI job's packets by the call that they serve. `docs/flow.md` is the manual.
//!
//! The [`tagger`] writes a tag into each of a job's packets. [`serve`] runs the OpenFlow controller, which routes by
//! the tags as a [`Config`] says. The tag itself is in `ckpt_abi::flow`, since ranks make it.

#![deny(unsafe_code)]

mod config;
mod controller;
mod load;
mod modules;
mod openflow;
mod packet;
mod server;
pub mod tagger;
mod topology;

pub use config::Config;
pub use server::serve;
