//! What the store needs of a place to keep files. Keys are paths relative to the prefix.

pub(crate) mod directory;
pub(crate) mod disk;
pub(crate) mod s3;

use crate::buffer::Buffer;
use ckpt_format::store::PrefixIdentity;
use std::io;

/// A file or folder in a listing.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub name: String,
    pub size: u64,
}

/// A file that is open for reading.
pub(crate) trait Source: Send + Sync {
    fn size(&self) -> u64;
    /// Reads exactly `length` bytes at `offset`, and resizes `into` to them.
    fn read(&self, offset: u64, length: usize, into: &mut Buffer) -> io::Result<()>;
    /// The uid that owns the file, where there is such a thing.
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

/// A place to keep files. A prefix needs every method; a partner host's disk needs only `open` and `create`.
pub(crate) trait Backend: Send + Sync {
    /// Makes the prefix and its folders, if need be.
    fn prepare(&self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Returns what tells this prefix from a copy of it.
    fn identity(&self) -> io::Result<PrefixIdentity> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Lists a folder. One that does not exist is empty.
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
    /// once the folder `lease_folder` has been removed.
    fn commit(&self, _lease_folder: &str, _key: &str, _bytes: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Makes `folder` with one file in it, in one step. Returns false if the folder was there already.
    fn claim(&self, _folder: &str, _name: &str, _bytes: &[u8]) -> io::Result<bool> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Removes a file. One that is not there counts as removed.
    fn remove(&self, _key: &str) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Removes a folder and the files in it. One that is not there counts as removed.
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
