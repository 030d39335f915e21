//! Deciding which of the job's files a restart changes, or why it is refused. Nothing here changes a file.
//!
//! A path's state at a checkpoint is what some node's image has for it, or else what its first note in the undo log
//! says. [`plan_rollback`] compares that with what is there now, and gives the difference as data, which
//! `ckpt_lib::files::restore` carries out. A path is put back exactly, or the restart is refused.
//!
//! | Module | Its question |
//! |---|---|
//! | `claim` | What does one node know of one path? |
//! | `sources` | Which claims do this node's image and undo log give? |
//! | `log` | What do all nodes' logs say as a whole? |
//! | `claims` | Of all nodes' claims on a path or a file, which is true? |
//! | `tree` | What is at a path now, and what should be? |
//! | `locate` | Where is a regular file now, after all its renames? |
//! | `regular_files` | What must be done to give it its bytes and names back? |
//! | `other_paths` | What must be removed, and which folders and links made? |
//! | `inputs` | Which of the files that the job only reads have changed? |
//! | `locks` | Does another process, or a host that is lost, hold a lock that the job needs? |
//! | `unnoted` | Which files have changed with no note? |
//! | `refusal` | What stands in the way, and which doubt would the user have to accept? |
//! | `permissions` | May the user make a change? |
//! | `planner` | Which of all that is this node's to do? |
//! | `plan` | In which order are these asked? Start reading there. |

mod claim;
mod claims;
mod inputs;
mod linked_specials;
mod locate;
mod locks;
mod log;
mod other_paths;
mod permissions;
mod plan;
mod planner;
mod refusal;
mod regular_files;
mod sources;
mod tree;
mod unnoted;

pub use crate::compat::rollback::*;
pub use plan::plan_rollback;
