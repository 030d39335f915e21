//! The job's files as a [resource](crate::resource): what a checkpoint saves of them, and how a restart puts them back.
//!
//! | Module | Its job |
//! |---|---|
//! | `resource` | Maps the steps of a round and of a restart to the modules below. Start reading there. |
//! | `save` | Finds the files that the frozen job uses, and copies them into the image. |
//! | [`undo`] | Notes, between checkpoints, what a path was like before the job changed it. |
//! | [`journal`] | Does so for a job that release 0.1.0 launched. |
//! | `ledger` | Remembers what the last checkpoint saved, so that a pause looks only at what has changed. |
//! | `verify` | Checks that a checkpoint's files, and the log that follows it, can be restored. |
//! | [`restore`] | Carries out a [`RollbackPlan`](restore::RollbackPlan). `ckpt-restart` makes the plan. |
//! | `moving` | Keeps a move from parting or changing what the nodes share, and passes locks on. |
//! | `network_fs`, `server_clock`, `nfs_programs` | Deal with a file server's caches, its clock, and its forgetting of removed programs. |
//! | [`record`], `state` | The types that all of these share. |
//! | `encoding` | Converts those types to and from the stored ones in `ckpt-format`. |

pub mod contents;
mod encoding;
mod identity;
pub mod journal;
mod ledger;
pub mod lock;
mod moving;
pub(crate) mod named_copy;
mod network_fs;
mod nfs_programs;
pub(crate) mod path;
mod policy;
pub mod record;
mod resource;
pub mod restore;
pub(crate) mod save;
mod server_clock;
mod state;
#[cfg(test)]
mod tests;
pub mod undo;
mod verify;

pub use crate::sys::fs::mount_id;
pub use identity::{FileIdentity, kernel_id};
pub use network_fs::{flush, refresh_names};
pub use path::{RealPath, lstat_if_exists};
pub use policy::{DISPLACED, Policy};
pub use resource::FilesResource;
pub use save::StartingPoint;
pub use server_clock::ServerClock;
pub use state::{Contents, FileStamp, FileState, PathState};
pub(crate) use verify::{UndoVerifier, as_damage, check_record};

#[allow(deprecated)]
pub use crate::compat::files::{Captured, Files, kept, look_at, place};
