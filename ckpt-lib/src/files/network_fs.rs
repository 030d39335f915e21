//! Working on network file systems, whose caches may hide one host's changes from another.

use super::{identity::FileIdentity, path::RealPath};
use anyhow::Result;
use nix::unistd::{AccessFlags, eaccess};
use std::{
    collections::BTreeSet,
    fs::{self, File, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

/// Returns the metadata of what is at `path`, as the server has it. A symbolic link there is not followed.
pub fn fresh_metadata(path: &Path) -> io::Result<Metadata> {
    crate::sys::fs::refresh_attributes_at(path);
    fs::symlink_metadata(path)
}

/// Lets other hosts see what this one has written to `file`. NFS also reports a full disk only now.
/// It does nothing for a file on a local disk.
pub fn flush(file: &File) -> Result<()> {
    if FileIdentity::of(file)?.disk.is_none() {
        file.sync_data()?;
    }
    Ok(())
}

/// Makes this host notice what other hosts have created, removed or renamed on the way to `paths`.
///
/// An NFS client remembers for up to a minute what a name stood for, or that it stood for nothing.
/// Opening the folder makes it ask the server again.
pub fn refresh_names<'a>(paths: impl IntoIterator<Item = &'a RealPath>) {
    let folders: BTreeSet<_> = paths.into_iter().flat_map(|path| path.ancestors().skip(1)).collect();
    for folder in folders {
        // The folder may be missing or unreadable, which whoever uses the path will find out.
        let _ = fs::read_dir(folder);
    }
}

/// Lists the folders on the way to `path` that are on `device` and that the user can write in. The outermost comes
/// first, as it is the least likely to be one that the job looks into.
pub fn writable_folders(path: &Path, device: u64) -> impl Iterator<Item = &Path> {
    let is_usable = move |folder: &&Path| {
        folder.symlink_metadata().is_ok_and(|found| found.is_dir() && found.dev() == device)
            && eaccess(*folder, AccessFlags::W_OK | AccessFlags::X_OK).is_ok()
    };
    path.ancestors().collect::<Vec<_>>().into_iter().rev().filter(is_usable)
}

/// Returns a hidden name in `folder` that no other process picks.
pub fn scratch_name(folder: &Path) -> io::Result<PathBuf> {
    Ok(folder.join(format!(".ckpt-{}", hex::encode(crate::secret::random::<8>()?))))
}
