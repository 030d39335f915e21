//! An open prefix.

use crate::{
    Error, ImageId, Location, Manifest, NodeImage, Result,
    backend::{Backend, Entry, Source, directory::Directory, disk::RealDisk, found, s3::S3},
    buffer::Buffer,
    chunk::Digest,
    index::Index,
    location::LocationKind,
    names::{self, DataFileKind},
    quota,
};
use ckpt_format::store::MAX_RECORD_BYTES;
use std::{
    fs, io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
    sync::Arc,
};

/// A prefix. Clones share one connection.
#[derive(Clone)]
pub struct Store {
    location: Location,
    pub(crate) backend: Arc<dyn Backend>,
    trust_owner: bool,
}

/// A file that `ckpt` wrote in the data folder.
pub(crate) struct DataFile {
    pub key: String,
    pub id: ImageId,
    pub kind: DataFileKind,
    pub size: u64,
}

impl Store {
    /// Makes the prefix (private to its owner) if need be, and proves that it can be written.
    pub fn create(location: &Location) -> Result<Self> {
        let store = Self::connect(location, false)?;
        if let Some(path) = location.directory().filter(|path| path.exists()) {
            store.check_owner(path)?;
            make_private(path);
        }
        store.backend.prepare().map_err(store.io_error("create the prefix", ""))?;
        let probe = names::temporary(&format!("{}/probe", names::NOTES));
        let written = store.backend.overwrite(&probe, b"probe").and_then(|()| store.backend.remove(&probe));
        written.map_err(store.io_error("write to the prefix", ""))?;
        Ok(store)
    }

    /// Opens a prefix without changing it. Another user's prefix is refused unless `trust_owner`.
    pub fn open(location: &Location, trust_owner: bool) -> Result<Self> {
        let store = Self::connect(location, trust_owner)?;
        if let Some(path) = location.directory() {
            store.check_owner(path)?;
        }
        Ok(store)
    }

    pub(crate) fn connect(location: &Location, trust_owner: bool) -> Result<Self> {
        let refuse = |error: io::Error| Error::BadLocation { prefix: location.to_string(), cause: error.to_string() };
        let backend: Arc<dyn Backend> = match &location.0 {
            LocationKind::Directory(path) => Arc::new(Directory { disk: Arc::new(RealDisk), root: path.into() }),
            LocationKind::S3(bucket) => Arc::new(S3::connect(bucket).map_err(refuse)?),
        };
        Ok(Self::with_backend(location.clone(), backend, trust_owner))
    }

    /// Returns a store that keeps its files in `backend`, and is named as this one in messages.
    pub(crate) fn over(&self, backend: Arc<dyn Backend>) -> Self {
        Self { backend, ..self.clone() }
    }

    pub(crate) fn with_backend(location: Location, backend: Arc<dyn Backend>, trust_owner: bool) -> Self {
        Self { location, backend, trust_owner }
    }

    fn check_owner(&self, path: &Path) -> Result<()> {
        let metadata = found(path.metadata()).map_err(self.io_error("open the prefix", ""))?;
        let metadata = metadata.ok_or_else(|| Error::NoPrefix(self.display_path("")))?;
        if !metadata.is_dir() {
            return Err(Error::BadLocation { prefix: self.display_path(""), cause: "it is not a directory".into() });
        }
        // Root may own the directory itself, as with a container's volume, but not what is in it.
        if metadata.uid() != 0 {
            self.accept_owner("", metadata.uid())?;
        }
        match path.join(names::MANIFESTS).metadata() {
            Ok(metadata) => self.accept_owner("", metadata.uid()),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => self.accept_owner("", metadata.uid()),
            Err(_) => Ok(()),
        }
    }

    fn accept_owner(&self, key: &str, owner: u32) -> Result<()> {
        match self.trust_owner || owner == nix::unistd::geteuid().as_raw() {
            true => Ok(()),
            false => Err(Error::ForeignOwner { file: self.display_path(key), owner }),
        }
    }

    /// Whether `folder` is a prefix, be it this job's or another's.
    pub fn is_prefix(folder: &Path) -> bool {
        names::FOLDERS.iter().all(|name| folder.join(name).is_dir())
    }

    pub fn location(&self) -> &Location {
        &self.location
    }

    /// The numbers that have a manifest, whole or not, oldest first.
    pub fn numbers(&self) -> Result<Vec<u64>> {
        let entries = self.list(names::MANIFESTS)?;
        let mut numbers: Vec<_> = entries.iter().filter_map(|entry| names::parse_manifest(&entry.name)).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// The size of all the data files that the prefix holds now.
    pub fn data_bytes(&self) -> Result<u64> {
        Ok(self.list(names::DATA)?.iter().map(|entry| entry.size).sum())
    }

    /// Reads the manifest of checkpoint `num`.
    pub fn manifest(&self, num: u64) -> Result<Manifest> {
        let key = names::manifest(num);
        let source = found(self.backend.open(&key)).map_err(self.read_error(&key))?;
        let source = source.ok_or_else(|| Error::NoCheckpoint { prefix: self.display_path(""), num })?;
        // The manifest names everything else by its digest, so no other file's owner need be checked.
        if let Some(owner) = source.owner() {
            self.accept_owner(&key, owner)?;
        }
        let bytes = read_whole(&*source).map_err(self.read_error(&key))?;
        Manifest::decode(num, &bytes).map_err(self.decode_error(&key))
    }

    /// The space that the user can still fill in the prefix: what is free, or what is left of a quota if that is less.
    /// Returns `None` on S3, and where the file system does not say.
    pub fn free_bytes(&self) -> Result<Option<u64>> {
        let Some(path) = self.location.directory() else { return Ok(None) };
        let space = nix::sys::statvfs::statvfs(path).map_err(io::Error::from);
        let space = space.map_err(self.io_error("find the free space of", ""))?;
        let on_disk = (space.blocks() > 0).then(|| space.blocks_available().saturating_mul(space.fragment_size()));
        Ok(on_disk.into_iter().chain(quota::bytes_left(path)).min())
    }

    /// Writes a note, durably and in one step. A note is a small named file that belongs to no checkpoint.
    pub fn put_note(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.write(&note_key(name)?, bytes)
    }

    /// Reads a note, if there is one of this name.
    pub fn note(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let key = note_key(name)?;
        let bytes = found(self.read(&key)).map_err(self.io_error("read", &key))?;
        Ok(bytes.map(|bytes| bytes.to_vec()))
    }

    /// Adds to a note, without waiting for the disk. On S3 this rewrites the note, so only one process may append.
    pub fn append_note(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let key = note_key(name)?;
        self.backend.append(&key, bytes).map_err(self.io_error("write", &key))
    }

    /// Removes every checkpoint, lease and note, for a scratch prefix. Other files are left.
    pub fn destroy(self) -> Result<()> {
        self.clear_undo_log()?;
        self.backend.remove_folder(names::UNDO).map_err(self.io_error("remove", names::UNDO))?;
        for folder in names::FOLDERS {
            for Entry { name, .. } in self.list(folder)? {
                let key = format!("{folder}/{name}");
                let removed =
                    if folder == names::LEASE { self.backend.remove_folder(&key) } else { self.backend.remove(&key) };
                removed.map_err(self.io_error("remove", &key))?;
            }
            self.backend.remove_folder(folder).map_err(self.io_error("remove", folder))?;
        }
        Ok(())
    }

    pub(crate) fn index(&self, image: &NodeImage) -> Result<Index> {
        let Some(id) = image.id else { return Ok(Index::default()) };
        let key = id.index_key();
        let bytes = self.read(&key).map_err(self.read_error(&key))?;
        if Digest::of_file(&bytes) != image.index_sha256 {
            return Err(self.damaged(&key, "it fails its SHA-256 check"));
        }
        Index::decode(&bytes).map_err(self.decode_error(&key))
    }

    pub(crate) fn list(&self, folder: &str) -> Result<Vec<Entry>> {
        self.backend.list(folder).map_err(self.io_error("list", folder))
    }

    pub(crate) fn data_files(&self) -> Result<Vec<DataFile>> {
        let parse = |Entry { name, size }| {
            names::parse_data(&name).map(|(id, kind)| DataFile {
                key: format!("{}/{name}", names::DATA),
                id,
                kind,
                size,
            })
        };
        Ok(self.list(names::DATA)?.into_iter().filter_map(parse).collect())
    }

    pub(crate) fn exists(&self, key: &str) -> Result<bool> {
        Ok(found(self.backend.open(key)).map_err(self.read_error(key))?.is_some())
    }

    pub(crate) fn read(&self, key: &str) -> io::Result<Buffer> {
        read_whole(&*self.backend.open(key)?)
    }

    /// Writes a whole file, durably and in one step.
    pub(crate) fn write(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let written = within_limit(bytes).and_then(|()| {
            let mut sink = self.backend.create(key)?;
            sink.write(bytes)?;
            sink.finish()
        });
        written.map_err(self.io_error("write", key))
    }

    pub(crate) fn remove(&self, key: &str) -> Result<()> {
        self.backend.remove(key).map_err(self.io_error("remove", key))
    }

    /// How a file is shown to the user.
    pub(crate) fn display_path(&self, key: &str) -> String {
        if key.is_empty() { self.location.to_string() } else { format!("{}/{key}", self.location) }
    }

    /// Turns the failure of an `action` on a file into an error that names both.
    pub(crate) fn io_error(&self, action: &'static str, key: &str) -> impl Fn(io::Error) -> Error {
        move |cause| Error::Io { action, file: self.display_path(key), cause }
    }

    /// Tells what is wrong with the file from what is wrong with our access to it.
    pub(crate) fn read_error(&self, key: &str) -> impl Fn(io::Error) -> Error {
        move |cause| match cause.kind() {
            io::ErrorKind::NotFound => self.damaged(key, "it is missing"),
            io::ErrorKind::UnexpectedEof => self.damaged(key, "it is cut short"),
            io::ErrorKind::InvalidData => self.damaged(key, &cause.to_string()),
            _ if matches!(cause.raw_os_error(), Some(libc::EIO | libc::EBADMSG | libc::EUCLEAN)) => {
                self.damaged(key, &cause.to_string())
            }
            _ => self.io_error("read", key)(cause),
        }
    }

    pub(crate) fn damaged(&self, key: &str, cause: &str) -> Error {
        Error::Damaged { file: self.display_path(key), cause: cause.into() }
    }

    /// Turns a failure to decode a file into an error that names it, and tells a newer file from a damaged one.
    pub(crate) fn decode_error(&self, key: &str) -> impl Fn(ckpt_format::Error) -> Error {
        move |error| match error {
            ckpt_format::Error::Newer { found, .. } => Error::Version { file: self.display_path(key), found },
            ckpt_format::Error::Malformed { cause, .. } => self.damaged(key, &cause),
        }
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Store({})", self.location)
    }
}

fn read_whole(source: &dyn Source) -> io::Result<Buffer> {
    if source.size() > MAX_RECORD_BYTES {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it is larger than any that ckpt writes"));
    }
    let mut bytes = Buffer::default();
    source.read(0, source.size() as usize, &mut bytes)?;
    Ok(bytes)
}

/// Refuses to write a record that would be too long to be read back.
pub(crate) fn within_limit(record: &[u8]) -> io::Result<()> {
    match record.len() as u64 <= MAX_RECORD_BYTES {
        true => Ok(()),
        false => Err(io::Error::other("it would be larger than the limit of 1 GiB")),
    }
}

fn note_key(name: &str) -> Result<String> {
    match name.is_empty() || name.starts_with('.') || name.contains(['/', '\0']) {
        true => Err(Error::Refused(format!("{name:?} is no name for a note"))),
        false => Ok(format!("{}/{name}", names::NOTES)),
    }
}

/// Closes a directory to other users, unless it also serves for something else. Our own folders
/// in it are private either way.
fn make_private(path: &Path) {
    let is_ours = |entry: io::Result<fs::DirEntry>| {
        entry.is_ok_and(|entry| names::FOLDERS.iter().chain([&names::UNDO]).any(|folder| entry.file_name() == *folder))
    };
    if let Ok(metadata) = path.metadata()
        && let Ok(mut entries) = fs::read_dir(path)
        && metadata.mode() & libc::S_ISVTX == 0
        && entries.all(is_ours)
    {
        let _ = fs::set_permissions(path, fs::Permissions::from_mode(metadata.mode() & 0o7700));
    }
}
