//! The subcommands that work on a prefix or on the installation, rather than launch a job.

pub mod checkpoint;
pub mod doctor;
pub mod list;
pub mod prune;
pub mod setup_criu;
pub mod status;
pub mod verify;

use ckpt_storage::Location;

/// What every command on a prefix is given, besides its own arguments.
#[derive(Clone, Debug)]
pub struct Common {
    pub prefix: Location,
    /// Accept another user's prefix.
    pub trust_owner: bool,
    /// Print JSON on stdout, and nothing else there.
    pub json: bool,
    /// Print only results, warnings and errors.
    pub quiet: bool,
}
