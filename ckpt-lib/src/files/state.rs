//! What is at a path, as a checkpoint or the journal describes it.
//!
//! These types derive serde's traits only as a part of the public interface. What is stored is `ckpt_format`'s types.

use super::{
    identity::FileIdentity,
    path::{RealPath, lstat_if_exists},
    server_clock::ServerClock,
};
use crate::sys;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::{
    ffi::OsString,
    fs::{self, File, Metadata},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
    time::Duration,
};

/// What is at a path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PathState {
    /// Nothing is there.
    Absent {
        /// Everything that appears below the path counts as the job's, so a rollback moves it all away.
        whole: bool,
    },
    Folder {
        mode: u32,
        /// Everything in the folder counts as the job's, so a rollback moves away what is newer.
        whole: bool,
    },
    File(FileState),
    /// A symbolic link with this target.
    Symlink(OsString),
    Fifo {
        mode: u32,
    },
    /// Another name of this file. It occurs only in the private `/dev/shm`.
    HardLink(RealPath),
}

impl PathState {
    /// Describes what is at `path` now, and calls `save_file` if that is a regular file.
    /// Returns `None` for a device, and for a socket, which CRIU binds again.
    pub(super) fn read(
        path: &Path,
        whole: bool,
        save_file: impl FnOnce() -> Result<FileState>,
    ) -> Result<Option<Self>> {
        let Some(metadata) = lstat_if_exists(path)? else { return Ok(Some(Self::Absent { whole })) };
        Ok(match metadata.file_type() {
            kind if kind.is_file() => Some(Self::File(save_file()?)),
            kind if kind.is_dir() => Some(Self::Folder { mode: metadata.mode(), whole }),
            kind if kind.is_symlink() => Some(Self::Symlink(fs::read_link(path)?.into())),
            kind if kind.is_fifo() => Some(Self::Fifo { mode: metadata.mode() }),
            _ => None,
        })
    }
}

/// The state of a regular file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileState {
    pub mode: u32,
    pub stamp: FileStamp,
    /// Whether any later write is sure to change the stamp. A write through a mapping may not, and neither may one
    /// in the same tick of the file system's clock.
    pub steady: bool,
    /// The disk and inode that the file had.
    pub place: FileIdentity,
    pub contents: Contents,
}

impl FileState {
    /// Returns whether the file's bytes were saved, in the image or in the journal.
    pub fn has_saved_contents(&self) -> bool {
        !matches!(self.contents, Contents::Unsaved { .. })
    }
}

/// Where a file's saved bytes are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Contents {
    /// They are in this stream of the node's image.
    Stream(String),
    /// The journal copied them into a note of the store, which is named after this SHA-256.
    Note([u8; 32]),
    /// They were not saved, as the file was too large.
    Unsaved {
        /// The job has opened the file for writing only with `O_APPEND`.
        only_appended: bool,
        /// The SHA-256 of the file's last bytes, from [`tail`](super::contents::tail).
        tail: [u8; 32],
    },
}

/// The attributes that tell, without reading a file, that it has not changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileStamp {
    pub inode: u64,
    pub length: u64,
    /// The mtime, in seconds and nanoseconds.
    pub modified: (i64, i64),
    /// The ctime, in seconds and nanoseconds.
    pub changed: (i64, i64),
}

impl FileStamp {
    /// Takes the stamp from a file's metadata.
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            length: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    /// Asks the server for the stamp, where a network file system would answer from its cache.
    pub(crate) fn uncached(file: &File) -> Result<Self> {
        sys::fs::refresh_attributes(file);
        Ok(Self::of(&file.metadata()?))
    }

    /// Compares less than `==` does, so that renaming a file, or copying it with its times, does not count as a change.
    pub fn has_same_length_and_mtime(&self, other: &Self) -> bool {
        self.length == other.length && self.modified == other.modified
    }

    /// Returns how long it will be until a write is sure to give the file a new ctime.
    /// Some file systems count whole seconds, and the others the kernel's ticks.
    pub(super) fn time_until_next_tick(&self, clock: ServerClock) -> Duration {
        let tick = Duration::from_millis(if self.changed.1 == 0 { 1100 } else { 20 });
        let age = clock.now().saturating_sub(self.ctime_nanoseconds());
        tick.saturating_sub(Duration::from_nanos(age.max(0) as u64))
    }

    /// Returns the ctime in nanoseconds since 1970.
    pub(super) fn ctime_nanoseconds(&self) -> i64 {
        let (seconds, nanoseconds) = self.changed;
        seconds.saturating_mul(1_000_000_000).saturating_add(nanoseconds)
    }
}

#[test]
fn a_file_is_as_new_as_its_servers_clock_says() {
    const HOUR: i64 = 3_600_000_000_000;
    let stamp_at = |time: i64| FileStamp { inode: 1, length: 0, modified: (0, 0), changed: (time / 1_000_000_000, 0) };
    for clock in [-HOUR, 0, HOUR].map(|lead| ServerClock { lead }) {
        assert!(!stamp_at(clock.now() + HOUR / 60).time_until_next_tick(clock).is_zero());
        assert!(stamp_at(clock.now() - HOUR / 60).time_until_next_tick(clock).is_zero());
    }
}
