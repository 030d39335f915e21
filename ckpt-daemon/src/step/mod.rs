//! Worlds that a job starts from inside: the steps of its script, and what its ranks spawn.
//!
//! `client` is the launcher of one such world, and `proxy` prepares each of its nodes. Both run inside the job, and a
//! checkpoint saves them like any other process. `ckpt_abi::step` has the messages.

pub mod client;
mod connection;
mod events;
pub mod output;
mod parent;
pub mod proxy;
pub mod site;
pub mod slots;
pub mod spawn;
