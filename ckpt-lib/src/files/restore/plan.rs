//! What a restart will do to the job's files, as plain data. `ckpt-restart` decides it, and this crate carries it out.

use super::source::{ContentsSource, SavedBytes};
use crate::{
    coordinator::Coordinator,
    doubt::Doubts,
    files::{path::RealPath, record::FilesRecord, undo::FormerKeys},
};
use anyhow::Result;
use std::{collections::BTreeSet, ffi::OsString, path::PathBuf};

/// A function that decides one node's part of a rollback, or refuses the restart. It changes no file.
/// All nodes call it at once.
pub type RollbackPlanner = fn(
    record: &FilesRecord,
    source: &ContentsSource,
    accepted: &Doubts,
    coordinator: &dyn Coordinator,
) -> Result<RollbackPlan>;

/// One node's part of a rollback. The changes are listed in the order in which they are made.
#[derive(Debug, Default)]
pub struct RollbackPlan {
    /// The folders that are made writable first. Each is removed later, or is among `attributes`.
    pub folders_to_unlock: BTreeSet<RealPath>,
    /// The regular files that are put back.
    pub files: Vec<FileRestore>,
    /// Whatever is not a folder, and is moved away.
    pub removals: Vec<Removal>,
    /// The folders that are then empty and are removed, innermost first.
    pub folders_to_remove: Vec<RealPath>,
    /// The folders, symbolic links and other special files that are made.
    pub creations: Vec<(RealPath, Creation)>,
    /// The modes and times that are set on what is not a regular file.
    pub attributes: Vec<(RealPath, Attributes)>,
    /// The files that are then replaced by copies, which leaves the locks on them behind.
    pub locked_files: BTreeSet<RealPath>,
    /// The undo log must note these changes, as another checkpoint may need what they replace.
    pub needs_notes: bool,
    pub former_keys: FormerKeys,
    /// The inputs that are in place, as they were.
    pub intact_inputs: BTreeSet<RealPath>,
    /// The inputs that have changed or are missing, and of which the job gets a private copy.
    pub copied_inputs: BTreeSet<RealPath>,
    /// The files of this node's that another node puts back, with the lengths that they must then have at least.
    pub restored_by_other_nodes: Vec<(RealPath, u64)>,
    /// The paths of this node's that it, or another node, may change.
    pub claimed_paths: BTreeSet<RealPath>,
    /// The files in the job's folders that have changed since the checkpoint with no note.
    pub unnoted_changes: BTreeSet<PathBuf>,
    /// A line for each change that the user would see.
    pub descriptions: Vec<String>,
    /// What the user is told of the doubts that have been accepted.
    pub warnings: Vec<String>,
}

impl RollbackPlan {
    pub(super) fn changes_nothing(&self) -> bool {
        self.files.is_empty()
            && self.removals.is_empty()
            && self.folders_to_remove.is_empty()
            && self.creations.is_empty()
            && self.attributes.is_empty()
    }
}

/// How one regular file gets its bytes, its attributes and all of its names back.
#[derive(Debug)]
pub struct FileRestore {
    /// The name by which the user knows it.
    pub name: RealPath,
    /// It is to have none of the names that are known, and is wanted only under others.
    pub loses_known_names: bool,
    /// Where the file is now, or `None` if it is made anew.
    pub present: Option<PresentFile>,
    /// The names that it is to have and lacks.
    pub missing_names: Vec<RealPath>,
    pub bytes: BytesAction,
    /// The length that it is to have.
    pub length: u64,
    pub attributes: Attributes,
}

/// A file that still exists, under whatever name.
#[derive(Debug)]
pub struct PresentFile {
    pub path: RealPath,
    /// The path is not the user's: it is a link that the undo log keeps, or what an unfinished rollback has left.
    pub is_kept: bool,
    /// Where it waits for its place to be cleared, unless `path` is a name that it is to keep.
    pub staging: Option<RealPath>,
    /// The other names that it has and is to lose.
    pub stray_names: Vec<RealPath>,
    /// The offset from which a copy of it is kept, and the surviving folder, as in a [`Removal`].
    pub displaced_from: Option<(u64, PathBuf)>,
}

/// How a file gets its old bytes.
#[derive(Debug)]
pub enum BytesAction {
    /// It has them.
    Keep,
    /// It only gets its old length.
    Resize,
    /// They are written in place, so that its links and striping stay.
    Write(SavedBytes),
}

/// Something that is moved away.
#[derive(Debug)]
pub struct Removal {
    pub path: RealPath,
    /// The nearest folder above the path that the rollback does not remove. If the prefix is not on a file system,
    /// what is displaced is kept in there.
    pub surviving_folder: PathBuf,
}

/// Something other than a regular file that is made.
#[derive(Debug)]
pub enum Creation {
    Folder,
    Symlink(OsString),
    /// A FIFO or a socket, with this `st_mode`.
    Special(u32),
    /// Another name for the symbolic link, FIFO or socket that the undo log keeps at this path.
    HardLink(PathBuf),
}

/// A mode, and the times that are known, in seconds and nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    pub mode: u32,
    pub modified: Option<(i64, i64)>,
    pub accessed: Option<(i64, i64)>,
}
