//! Writing and reading the files record, by way of the stored types in `ckpt-format`.

use super::{
    identity::FileIdentity,
    lock::Lock,
    path::RealPath,
    record::{FilesRecord, InputFile, NamelessFile, UndoPosition},
    state::{Contents, FileStamp, FileState, PathState},
};
use anyhow::{Context, Error, Result};
use ckpt_format::{Record as _, files as stored};
use ckpt_storage::{ImageReader, ImageWriter};
use std::collections::BTreeMap;

impl FilesRecord {
    /// Reads and validates the record in a node's image.
    /// One that a later release wrote gives [`ckpt_format::Error::Newer`].
    pub(crate) fn read(image: &ImageReader) -> Result<Self> {
        let stored = stored::FilesRecord::decode(&image.read_all(stored::STREAM)?)?;
        Self::from_stored(stored).context("the checkpoint's record of the job's files is not sound")
    }

    /// Writes the record to a node's image. Format 1 keeps the `ipc` resource's `segments` inside it.
    pub(super) fn write(self, segments: Vec<stored::ShmSegment>, image: &ImageWriter) -> Result<()> {
        self.validate().context("the record of the job's files would not restart")?;
        Ok(image.put(stored::STREAM, 0, &self.into_stored(segments).encode())?)
    }

    fn into_stored(self, segments: Vec<stored::ShmSegment>) -> stored::FilesRecord {
        stored::FilesRecord {
            undo: self.undo.map(|UndoPosition { epoch, time, files, unlinked }| stored::UndoPosition {
                epoch,
                time,
                unlinked,
                files: to_stored_map(files),
            }),
            journal: self.journal_id,
            private_shm: to_stored_map(self.private_shm),
            outputs: to_stored_map(self.outputs),
            inputs: to_stored_map(self.inputs),
            written_by_others: self.written_by_others.into_iter().map(Into::into).collect(),
            deleted: self.nameless.into_iter().map(|(name, file)| (name, file.into())).collect(),
            segments,
            needed_folders: self.required_folders.into_iter().map(Into::into).collect(),
            locks: self.locks.into_iter().map(|(path, lock)| (path.into(), lock.into())).collect(),
            excluded: self.excluded.into_iter().map(Into::into).collect(),
        }
    }

    fn from_stored(stored: stored::FilesRecord) -> Result<Self> {
        let record = Self {
            is_of_move: false,
            undo: stored.undo.map(UndoPosition::try_from).transpose()?,
            journal_id: stored.journal,
            private_shm: try_map(stored.private_shm, |(path, state)| Ok((path.try_into()?, state.try_into()?)))?,
            outputs: try_map(stored.outputs, |(path, state)| Ok((path.try_into()?, state.try_into()?)))?,
            inputs: try_map(stored.inputs, |(path, input)| Ok((path.try_into()?, input.into())))?,
            written_by_others: try_map(stored.written_by_others, RealPath::try_from)?,
            nameless: try_map(stored.deleted, |(name, file)| Ok((name, file.try_into()?)))?,
            required_folders: try_map(stored.needed_folders, RealPath::try_from)?,
            locks: try_map(stored.locks, |(path, lock)| Ok((path.try_into()?, lock.into())))?,
            excluded: try_map(stored.excluded, RealPath::try_from)?,
        };
        record.validate()?;
        Ok(record)
    }
}

fn to_stored_map<Live: Into<Stored>, Stored>(map: BTreeMap<RealPath, Live>) -> BTreeMap<stored::PathBytes, Stored> {
    map.into_iter().map(|(path, value)| (path.into(), value.into())).collect()
}

fn try_map<A, B, C: FromIterator<B>>(items: impl IntoIterator<Item = A>, convert: fn(A) -> Result<B>) -> Result<C> {
    items.into_iter().map(convert).collect()
}

impl TryFrom<stored::UndoPosition> for UndoPosition {
    type Error = Error;
    fn try_from(stored::UndoPosition { epoch, time, files, unlinked }: stored::UndoPosition) -> Result<Self> {
        Ok(Self { epoch, time, unlinked, files: try_map(files, |(path, details)| Ok((path.try_into()?, details)))? })
    }
}

impl From<PathState> for stored::PathState {
    fn from(state: PathState) -> Self {
        match state {
            PathState::Absent { whole } => Self::Absent { recursive: whole },
            PathState::Folder { mode, whole } => Self::Folder { mode, recursive: whole },
            PathState::File(file) => Self::File(file.into()),
            PathState::Symlink(target) => Self::Symlink(target),
            PathState::Fifo { mode } => Self::Fifo { mode },
            PathState::HardLink(target) => Self::HardLink(target.into()),
        }
    }
}

impl TryFrom<stored::PathState> for PathState {
    type Error = Error;
    fn try_from(state: stored::PathState) -> Result<Self> {
        Ok(match state {
            stored::PathState::Absent { recursive } => Self::Absent { whole: recursive },
            stored::PathState::Folder { mode, recursive } => Self::Folder { mode, whole: recursive },
            stored::PathState::File(file) => Self::File(file.into()),
            stored::PathState::Symlink(target) => Self::Symlink(target),
            stored::PathState::Fifo { mode } => Self::Fifo { mode },
            stored::PathState::HardLink(target) => Self::HardLink(target.try_into()?),
        })
    }
}

impl From<FileState> for stored::FileState {
    fn from(file: FileState) -> Self {
        let FileStamp { inode, length, modified, changed } = file.stamp;
        Self {
            mode: file.mode,
            stamp: stored::FileStamp { inode, length, modified, changed },
            stamp_is_reliable: file.steady,
            identity: stored::FileIdentity { disk: file.place.disk, inode: file.place.inode },
            contents: match file.contents {
                Contents::Stream(name) => stored::Contents::Stream(name),
                Contents::Note(sha256) => stored::Contents::Note(sha256),
                Contents::Unsaved { only_appended, tail } => {
                    stored::Contents::Unsaved { only_appended, tail_sha256: tail }
                }
            },
        }
    }
}

impl From<stored::FileState> for FileState {
    fn from(file: stored::FileState) -> Self {
        let stored::FileStamp { inode, length, modified, changed } = file.stamp;
        Self {
            mode: file.mode,
            stamp: FileStamp { inode, length, modified, changed },
            steady: file.stamp_is_reliable,
            place: FileIdentity { disk: file.identity.disk, inode: file.identity.inode },
            contents: match file.contents {
                stored::Contents::Stream(name) => Contents::Stream(name),
                stored::Contents::Note(sha256) => Contents::Note(sha256),
                stored::Contents::Unsaved { only_appended, tail_sha256 } => {
                    Contents::Unsaved { only_appended, tail: tail_sha256 }
                }
            },
        }
    }
}

impl From<InputFile> for stored::InputFile {
    fn from(input: InputFile) -> Self {
        Self { file: input.file.into(), put_back: input.put_back }
    }
}

impl From<stored::InputFile> for InputFile {
    fn from(input: stored::InputFile) -> Self {
        Self { file: input.file.into(), put_back: input.put_back }
    }
}

impl From<NamelessFile> for stored::DeletedFile {
    fn from(nameless: NamelessFile) -> Self {
        match nameless {
            NamelessFile::Alias(path) => Self::Alias(path.into()),
            NamelessFile::Unlinked { folder, name, file } => {
                Self::Unlinked { folder: folder.map(Into::into), name, file: file.into() }
            }
        }
    }
}

impl TryFrom<stored::DeletedFile> for NamelessFile {
    type Error = Error;
    fn try_from(deleted: stored::DeletedFile) -> Result<Self> {
        Ok(match deleted {
            stored::DeletedFile::Alias(path) => Self::Alias(path.try_into()?),
            stored::DeletedFile::Unlinked { folder, name, file } => {
                Self::Unlinked { folder: folder.map(RealPath::try_from).transpose()?, name, file: file.into() }
            }
        })
    }
}

impl From<Lock> for stored::FileLock {
    fn from(lock: Lock) -> Self {
        Self { exclusive: lock.exclusive, range: lock.range }
    }
}

impl From<stored::FileLock> for Lock {
    fn from(lock: stored::FileLock) -> Self {
        Self { exclusive: lock.exclusive, range: lock.range }
    }
}

#[test]
fn the_live_types_lose_nothing_of_a_released_record() {
    let golden = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../format/golden/0.1.0");
    for job in ["files", "shared-memory", "mpich", "open-mpi"] {
        let bytes = std::fs::read(golden.join(job).join("files-0.bin")).unwrap();
        let released = stored::FilesRecord::decode(&bytes).unwrap();
        let live = FilesRecord::from_stored(released.clone()).unwrap();
        assert_eq!(live.into_stored(released.segments.clone()), released, "for the job {job}");
    }
}
