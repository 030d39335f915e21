//! The control connection between the launcher and each proxy.

pub mod message;
