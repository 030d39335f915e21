//! Bringing a job back: choose a checkpoint, check the hosts, place nodes, roll files back, restore.

pub mod choose;
pub mod place;
pub mod rollback;
