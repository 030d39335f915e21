//! The launcher's connections: to each proxy, and from `ckpt checkpoint` and `ckpt status`.

pub mod address;
pub mod broadcast;
pub mod command;
pub mod link;
pub mod message;
pub mod step;
pub mod timing;
