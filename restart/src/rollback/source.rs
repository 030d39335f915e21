//! Where saved contents come from: the node's image, or its journal.

use anyhow::{Result, bail};
use ckpt_lib::{
    files::{
        contents::{self, Stored},
        flush, journal,
        record::{Contents, FileState},
    },
    peers::Peers,
};
use ckpt_storage::{ImageReader, Store};
use sha2::{Digest, Sha256};
use std::{
    fs::{File, Permissions},
    io::Read,
    os::unix::fs::{FileExt, PermissionsExt},
    time::{Duration, UNIX_EPOCH},
};

pub struct Source<'a> {
    pub image: &'a ImageReader,
    pub store: &'a Store,
    pub journal: u64,
    pub peers: &'a dyn Peers,
}

impl Source<'_> {
    fn stored(&self, stream: &str, saved: &FileState) -> Result<Stored<'_>> {
        Stored::new(self.image, stream, saved.stamp.length, self.peers)
    }

    /// Whether `file` starts with the saved bytes; for an unsaved file, with what is known of them.
    pub fn starts(&self, saved: &FileState, file: &File) -> Result<bool> {
        let length = saved.stamp.length;
        if file.metadata()?.len() < length {
            return Ok(false);
        }
        match &saved.contents {
            Contents::Stream(stream) => self.stored(stream, saved)?.starts(file),
            Contents::Note(digest) => {
                let mut hasher = Sha256::new();
                std::io::copy(&mut file.take(length), &mut hasher)?;
                Ok(hasher.finalize()[..] == digest[..])
            }
            Contents::Unsaved { tail, .. } => Ok(contents::tail(file, length)? == *tail),
        }
    }

    /// Reads the saved bytes, so that damage shows before anything has been changed.
    pub fn verify(&self, saved: &FileState) -> Result<()> {
        match &saved.contents {
            Contents::Stream(stream) => self.stored(stream, saved)?.unpack(|_, _| Ok(())),
            Contents::Note(digest) => journal::contents(self.store, self.journal, digest).map(drop),
            Contents::Unsaved { .. } => Ok(()),
        }
    }

    /// Gives `file` the saved bytes and times, and `mode`.
    pub fn write(&self, saved: &FileState, file: &File, mode: u32) -> Result<()> {
        match &saved.contents {
            Contents::Stream(stream) if file.metadata()?.len() == 0 => self.stored(stream, saved)?.fill(file)?,
            Contents::Stream(stream) => self.stored(stream, saved)?.patch(file)?,
            Contents::Note(digest) => {
                let bytes = journal::contents(self.store, self.journal, digest)?;
                file.write_all_at(&bytes, 0)?;
                file.set_len(bytes.len() as u64)?;
            }
            Contents::Unsaved { .. } => bail!("its contents were not saved"),
        }
        conclude(saved, file, mode)
    }
}

/// Flushes `file`, and sets its mode and time.
pub fn conclude(saved: &FileState, file: &File, mode: u32) -> Result<()> {
    flush(file)?;
    // Only a file's owner may do the rest, and the job may have been writing to somebody else's.
    let _ = file.set_permissions(Permissions::from_mode(mode & 0o777));
    let (seconds, nanoseconds) = saved.stamp.modified;
    if let (Ok(seconds), Ok(nanoseconds @ ..1_000_000_000)) = (seconds.try_into(), nanoseconds.try_into())
        && let Some(time) = UNIX_EPOCH.checked_add(Duration::new(seconds, nanoseconds))
    {
        let _ = file.set_modified(time);
    }
    Ok(())
}
