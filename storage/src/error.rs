//! What can go wrong, in the user's terms.

use crate::Holder;
use std::io;

/// Every message is complete: it names the file and includes the system's own words.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the prefix is in use by {0}")]
    Leased(Box<Holder>),
    #[error("this launcher has lost its lease: another process has taken the prefix over")]
    LeaseLost,
    #[error("cannot {action} {file}: {cause}{}", remedy(cause))]
    Io { action: &'static str, file: String, cause: io::Error },
    /// Stored bytes are missing or wrong.
    #[error("{file} is damaged: {cause}")]
    Damaged { file: String, cause: String },
    /// A later release wrote the file. This is not damage.
    #[error(
        "{file} has format version {found}, and this release reads version {}; use the release of ckpt that wrote it, \
         or a later one",
        ckpt_format::store::VERSION
    )]
    Version { file: String, found: u32 },
    #[error("there is no checkpoint {num} in {prefix}")]
    NoCheckpoint { prefix: String, num: u64 },
    #[error("the prefix {0} does not exist; name the job's prefix with --ckpoint-prefix")]
    NoPrefix(String),
    #[error("cannot use {prefix:?} as a prefix: {cause}")]
    BadLocation { prefix: String, cause: String },
    #[error(
        "{file} belongs to another user (uid {owner}), and restoring a checkpoint runs whatever is in it; \
         use a prefix of your own, or pass --trust-owner to accept that user's checkpoints"
    )]
    ForeignOwner { file: String, owner: u32 },
    #[error("this host does not see the launcher's {0}; the prefix must be on a file system that all hosts share")]
    NotShared(String),
    /// The request cannot be met, for the reason given.
    #[error("{0}")]
    Refused(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Whether stored bytes are missing or wrong, in which case an older checkpoint may still do.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged { .. })
    }

    pub(crate) fn is_disk_full(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if means_full(cause))
    }

    pub(crate) fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }
}

fn means_full(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::StorageFull => {
            "; the disk is full: free some space, run `ckpt prune`, or keep fewer checkpoints with --ckpoint-keep"
        }
        io::ErrorKind::QuotaExceeded => {
            "; your quota is used up: remove files, run `ckpt prune`, or keep fewer checkpoints with --ckpoint-keep"
        }
        _ => "",
    }
}
