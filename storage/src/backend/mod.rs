//! What the store needs of a place to keep files. Keys are paths relative to the prefix.

pub(crate) mod directory;
pub(crate) mod disk;
pub(crate) mod s3;
mod s3_settings;

use crate::buffer::Buffer;
use serde::{Deserialize, Serialize};
use std::io;

/// A file or folder in a listing.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub name: String,
    pub size: u64,
}

/// Tells a prefix from a copy of it. Hosts may disagree on one of the two, but a copy changes both.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub path: String,
    pub inode: Option<u64>,
}

impl Identity {
    pub fn matches(&self, other: &Self) -> bool {
        self.path == other.path || (self.inode.is_some() && self.inode == other.inode)
    }
}

/// An open file.
pub(crate) trait Source: Send + Sync {
    fn size(&self) -> u64;
    /// Makes `into` exactly these bytes.
    fn read(&self, offset: u64, length: usize, into: &mut Buffer) -> io::Result<()>;
    fn owner(&self) -> Option<u32> {
        None
    }
}

/// A file that is being written from start to end. Dropping it unfinished leaves no trace.
pub(crate) trait Sink: Send {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()>;
    /// Puts the whole file in place, durably and in one step.
    fn finish(self: Box<Self>) -> io::Result<()>;
}

/// A prefix needs all of these. A place that only holds copies of images needs `open` and `create`.
pub(crate) trait Backend: Send + Sync {
    /// Makes the prefix and its folders, if need be.
    fn prepare(&self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn identity(&self) -> io::Result<Identity> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Empty if there is no such folder.
    fn list(&self, _folder: &str) -> io::Result<Vec<Entry>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn open(&self, key: &str) -> io::Result<Box<dyn Source>>;
    fn create(&self, key: &str) -> io::Result<Box<dyn Sink>>;
    /// Replaces a file in one step. A crash may bring the old one back.
    fn overwrite(&self, _key: &str, _bytes: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn append(&self, _key: &str, _bytes: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Makes a new file, durably and in one step. Where the back end can tell, this fails
    /// once the folder `permit` has been removed.
    fn commit(&self, _permit: &str, _key: &str, _bytes: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Makes `folder` with one file in it, in one step. False if it was there already.
    fn claim(&self, _folder: &str, _name: &str, _bytes: &[u8]) -> io::Result<bool> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// A file that is not there counts as removed.
    fn remove(&self, _key: &str) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Likewise for a folder of files.
    fn remove_folder(&self, _folder: &str) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Makes removals from a folder durable.
    fn sync(&self, _folder: &str) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// Turns "not found" into `None`.
pub(crate) fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
