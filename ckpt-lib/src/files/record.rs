//! What a node's image says about its files, and the checks that it must pass when it is read.

use super::{
    lock::Lock,
    path::{self, is_system_path},
    state::{self, PathState},
};
use anyhow::{Context, Result, ensure};
use ckpt_abi::paths::{SHM, WORK};
use ckpt_format::{
    files::FileDetails,
    undo::{Epoch, InodeKey},
};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, ffi::OsString, path::Path};

pub use crate::compat::files::record::*;
pub use path::RealPath;
pub use state::{Contents, FileState};

/// One node's files at a checkpoint.
#[derive(Clone, Debug, Default)]
pub struct FilesRecord {
    /// The checkpoint's place in the [undo log](super::undo), unless release 0.1.0 launched the job.
    pub undo: Option<UndoPosition>,
    /// Names the [journal](super::journal) that such a job has instead.
    pub journal_id: u64,
    /// Everything in the node's private `/dev/shm`.
    pub private_shm: BTreeMap<RealPath, PathState>,
    /// The paths that a restart rolls back to these states, and the folders on the way to them.
    pub outputs: BTreeMap<RealPath, PathState>,
    /// The files that the job only reads or runs.
    pub inputs: BTreeMap<RealPath, InputFile>,
    /// The inputs that something outside the job keeps writing. The job goes on with them as a restart finds them.
    pub written_by_others: Vec<RealPath>,
    /// The open files whose path no longer leads to them, by the name that CRIU's images give them.
    pub nameless: BTreeMap<String, NamelessFile>,
    /// The folders without which CRIU cannot restore, such as working folders and those of Unix sockets.
    pub required_folders: Vec<RealPath>,
    /// The locks that the job holds.
    pub locks: Vec<(RealPath, Lock)>,
    /// The folders that a restart must never touch, such as the prefix.
    pub excluded: Vec<RealPath>,
    /// The node is moving. So the job stands frozen, has changed nothing since this record, and still holds its locks.
    pub is_of_move: bool,
}

/// What ties a checkpoint to the undo log.
#[derive(Clone, Debug)]
pub struct UndoPosition {
    /// The epoch that began with the checkpoint.
    pub epoch: Epoch,
    /// The host's clock at that moment, in nanoseconds since 1970.
    pub time: i64,
    /// More about each regular file among the outputs and inputs.
    pub files: BTreeMap<RealPath, FileDetails>,
    /// Which file each [`NamelessFile::Unlinked`] is, by its name in CRIU's images.
    pub unlinked: BTreeMap<String, InodeKey>,
}

impl UndoPosition {
    pub(super) fn new(epoch: Epoch, time: i64) -> Self {
        Self { epoch, time, files: BTreeMap::new(), unlinked: BTreeMap::new() }
    }
}

/// A file that the job has open or mapped, and cannot write.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InputFile {
    pub file: FileState,
    /// Whether a restart puts the file back if it has vanished. That is so for open data and for temporary files,
    /// but not for a program, which the user may have removed on purpose.
    pub put_back: bool,
}

/// How a restart gives a descriptor its file again, when the path that it was opened by no longer leads to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum NamelessFile {
    /// The file has a hard link at this path.
    Alias(RealPath),
    /// The file is made again: in the `folder` that it was in, or in memory if that is `None`.
    Unlinked { folder: Option<RealPath>, name: OsString, file: FileState },
}

impl FilesRecord {
    /// Fails if restoring the record could write somewhere other than at the paths that it lists.
    pub(super) fn validate(&self) -> Result<()> {
        for (path, state) in &self.private_shm {
            self.validate_private(path, state)?;
        }
        for path in self.outputs.keys().chain(self.inputs.keys()) {
            ensure!(!is_system_path(path), "it lists {path}");
            check_leads_through_folders(&self.outputs, path)?;
        }
        ensure!(!self.outputs.values().any(|state| matches!(state, PathState::HardLink(_))), "it lists a hard link");
        Ok(())
    }

    /// Lists every regular file that the record has.
    pub(super) fn files(&self) -> impl Iterator<Item = &FileState> {
        let named = self.private_shm.values().chain(self.outputs.values()).filter_map(|state| match state {
            PathState::File(file) => Some(file),
            _ => None,
        });
        let unlinked = self.nameless.values().filter_map(|nameless| match nameless {
            NamelessFile::Unlinked { file, .. } => Some(file),
            NamelessFile::Alias(_) => None,
        });
        named.chain(unlinked).chain(self.inputs.values().map(|input| &input.file))
    }

    fn validate_private(&self, path: &RealPath, state: &PathState) -> Result<()> {
        let parent = path.parent().context("it lists / as private")?;
        let is_in_folder =
            parent == Path::new(SHM) || matches!(self.private_shm.get(parent), Some(PathState::Folder { .. }));
        ensure!(is_in_folder && !path.starts_with(WORK), "{path} is not in a recorded folder of {SHM}");
        if let PathState::HardLink(target) = state {
            let has_target = matches!(self.private_shm.get(target), Some(PathState::File(_)));
            ensure!(has_target, "{path} is linked to no recorded file");
        }
        Ok(())
    }
}

/// Fails if `path` would be reached through a symbolic link that `states` itself puts in place.
pub fn check_leads_through_folders(states: &BTreeMap<RealPath, PathState>, path: &RealPath) -> Result<()> {
    let is_link = |above: &Path| matches!(states.get(above), Some(PathState::Symlink(_)));
    ensure!(!path.ancestors().skip(1).any(is_link), "{path} leads through a recorded symbolic link");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FOLDER: PathState = PathState::Folder { mode: 0o700, whole: false };
    const FIFO: PathState = PathState::Fifo { mode: 0o600 };

    fn states(entries: &[(&str, PathState)]) -> BTreeMap<RealPath, PathState> {
        entries.iter().map(|(path, state)| (RealPath::new(*path).unwrap(), state.clone())).collect()
    }

    #[test]
    fn private_paths_stay_in_the_private_folder() {
        let check = |entries: &[_]| FilesRecord { private_shm: states(entries), ..Default::default() }.validate();
        check(&[("/dev/shm/a", FOLDER), ("/dev/shm/a/b", FIFO)]).unwrap();
        check(&[("/home/a", FIFO)]).unwrap_err();
        check(&[("/dev/shm", FOLDER)]).unwrap_err();
        check(&[(WORK, FOLDER)]).unwrap_err();
        check(&[("/dev/shm/a", PathState::Symlink("/home".into())), ("/dev/shm/a/b", FIFO)]).unwrap_err();
        check(&[("/dev/shm/a", PathState::HardLink(RealPath::new("/home/a").unwrap()))]).unwrap_err();
    }

    #[test]
    fn outputs_lead_through_no_recorded_link() {
        let check = |entries: &[_]| FilesRecord { outputs: states(entries), ..Default::default() }.validate();
        check(&[("/job", FOLDER), ("/job/a", PathState::Symlink("/home".into()))]).unwrap();
        check(&[("/job/a", PathState::Symlink("/home".into())), ("/job/a/b/c", FIFO)]).unwrap_err();
        check(&[("/proc/self/root/a", FIFO)]).unwrap_err();
    }
}
