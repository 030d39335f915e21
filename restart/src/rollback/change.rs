//! One change to the user's files: saying it and doing it.

use super::{
    compare::{Action, is_unsaved},
    keep::Keeper,
    source::{Source, conclude},
};
use anyhow::{Result, bail};
use ckpt_lib::files::record::{RealPath, State};
use nix::sys::stat::Mode;
use std::{
    fmt,
    fs::{self, DirBuilder, File, Permissions},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

pub struct Change {
    pub path: RealPath,
    pub wanted: State,
    pub action: Action,
    /// The nearest folder above it that is not itself to go.
    pub home: PathBuf,
}

impl Change {
    /// The first half: takes away what is in the way, and keeps a copy of what will be overwritten.
    pub fn clear(&self, keeper: &mut Keeper) -> Result<()> {
        match (self.action, &self.wanted) {
            (Action::Replace, _) => keeper.take(&self.path, &self.home),
            (Action::Rewrite { length_now: 1.. }, _) => keeper.copy(&self.path, &self.home, 0),
            (Action::Resize { length_now }, State::File(saved)) if length_now > saved.stamp.length => {
                keeper.copy(&self.path, &self.home, saved.stamp.length)
            }
            _ => Ok(()),
        }
    }

    /// The second half, once every node has done the first.
    pub fn put_back(&self, source: &Source) -> Result<()> {
        let path = &self.path;
        match (self.action, &self.wanted) {
            (Action::RemoveFolder, _) => remove_empty_tree(path),
            (_, State::Absent { .. }) => {}
            (Action::Make | Action::Replace, wanted) => {
                // Its folder may be another node's to make, and that node will set the mode.
                DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
                make(path, wanted, source)?;
            }
            (Action::AllowWriting, State::File(saved)) => {
                fs::set_permissions(path, Permissions::from_mode(saved.mode & 0o777))?
            }
            (action, State::File(saved)) => {
                let file = File::options().read(true).write(true).custom_flags(libc::O_NOFOLLOW).open(path)?;
                if matches!(action, Action::Resize { .. }) {
                    file.set_len(saved.stamp.length)?;
                    conclude(saved, &file, saved.mode)?;
                } else {
                    source.write(saved, &file, saved.mode)?;
                }
            }
            (action, wanted) => bail!("{action:?} does not apply to {wanted:?}"),
        }
        Ok(())
    }
}

/// Makes what `state` describes. Nothing may be there but a folder that is wanted.
pub fn make(path: &Path, state: &State, source: &Source) -> Result<()> {
    match state {
        State::Absent { .. } => {}
        State::Folder { mode, .. } => {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            fs::set_permissions(path, Permissions::from_mode(mode & 0o3777))?;
        }
        State::File(saved) => {
            let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
            if is_unsaved(saved) {
                file.set_len(saved.stamp.length)?
            } else {
                source.write(saved, &file, saved.mode)?
            }
        }
        State::Symlink(target) => symlink(target, path)?,
        State::Fifo { mode } => nix::unistd::mkfifo(path, Mode::from_bits_truncate(mode & 0o777))?,
        State::HardLink(first) => fs::hard_link(first, path)?,
    }
    Ok(())
}

/// A folder that holds something which is not the job's stays, with all of its folders.
fn remove_empty_tree(top: &Path) {
    let entries: Vec<_> =
        walkdir::WalkDir::new(top).follow_root_links(false).contents_first(true).into_iter().flatten().collect();
    if entries.iter().all(|entry| entry.file_type().is_dir()) {
        for entry in entries {
            let _ = fs::remove_dir(entry.path()); // Another node may be at the same work.
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = &self.path;
        write!(formatter, "{path}: ")?;
        match (self.action, &self.wanted) {
            (Action::Rewrite { length_now } | Action::Resize { length_now }, State::File(saved)) => {
                match saved.stamp.length {
                    length if length == length_now => write!(formatter, "rolled back"),
                    length => write!(formatter, "rolled back from {length_now} to {length} bytes"),
                }
            }
            (Action::AllowWriting, _) => write!(formatter, "made writable again"),
            (Action::RemoveFolder, _) => write!(formatter, "removed if empty, as it is newer than the checkpoint"),
            (_, State::Absent { .. }) => write!(formatter, "moved away, as it is newer than the checkpoint"),
            (Action::Make, _) => write!(formatter, "put back, as it is missing"),
            _ => write!(formatter, "put back, as something else is in its place"),
        }
    }
}
