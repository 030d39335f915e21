//! A prefix in a file system. It relies on `rename` and `fsync` alone: no locks, no hard links.

use super::{
    Backend, Entry, Sink, Source,
    disk::{Disk, DiskFile},
    found,
};
use crate::names;
use ckpt_format::store::PrefixIdentity;
use std::{
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::Arc,
};

pub(crate) struct Directory {
    pub disk: Arc<dyn Disk>,
    pub root: PathBuf,
}

impl Directory {
    /// Opens the file `temporary`, which becomes `key` when it is finished.
    fn stage(&self, temporary: &str, key: &str) -> io::Result<Box<TemporaryFile>> {
        let temporary = self.root.join(temporary);
        let file = self.disk.create(&temporary)?;
        Ok(Box::new(TemporaryFile {
            disk: self.disk.clone(),
            file: Some(file),
            temporary,
            target: self.root.join(key),
        }))
    }

    /// Makes a folder and its missing parents, durably.
    fn make_folders(&self, path: &Path) -> io::Result<()> {
        let Some(parent) = path.parent() else { return Ok(()) };
        let mut made = self.disk.make_folder(path);
        if made.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            self.make_folders(parent)?;
            made = self.disk.make_folder(path);
        }
        match made {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            Err(error) => Err(error),
            Ok(()) => match self.disk.sync_folder(parent) {
                // One may be allowed to write in a folder and not to open it.
                Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
                other => other,
            },
        }
    }

    fn empty_and_remove(&self, folder: &str) -> io::Result<()> {
        for entry in self.list(folder)? {
            self.remove(&format!("{folder}/{}", entry.name))?;
        }
        found(self.disk.remove_folder(&self.root.join(folder))).map(drop)
    }
}

impl Backend for Directory {
    fn prepare(&self) -> io::Result<()> {
        names::FOLDERS.iter().try_for_each(|folder| self.make_folders(&self.root.join(folder)))?;
        // Whoever made the folders may have been killed before syncing them.
        self.disk.sync_folder(&self.root)
    }

    fn identity(&self) -> io::Result<PrefixIdentity> {
        self.disk.identity(&self.root)
    }

    fn list(&self, folder: &str) -> io::Result<Vec<Entry>> {
        Ok(found(self.disk.list(&self.root.join(folder)))?.unwrap_or_default())
    }

    fn open(&self, key: &str) -> io::Result<Box<dyn Source>> {
        self.disk.open(&self.root.join(key))
    }

    fn create(&self, key: &str) -> io::Result<Box<dyn Sink>> {
        Ok(self.stage(&names::temporary(key), key)?)
    }

    fn overwrite(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        let mut staged = self.stage(&names::temporary(key), key)?;
        staged.write(bytes)?;
        staged.sync_and_rename()
    }

    fn append(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        self.disk.append(&self.root.join(key), bytes)
    }

    fn commit(&self, lease_folder: &str, key: &str, bytes: &[u8]) -> io::Result<()> {
        if found(self.open(key))?.is_some() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        let mut staged = self.stage(&names::temporary(&format!("{lease_folder}/commit")), key)?;
        staged.write(bytes)?;
        staged.finish()
    }

    fn claim(&self, folder: &str, name: &str, bytes: &[u8]) -> io::Result<bool> {
        let temporary = names::temporary(folder);
        let target = self.root.join(folder);
        let path = self.root.join(&temporary);
        self.disk.make_folder(&path)?;
        // A folder cannot be renamed over one that holds a file, so only one claimant wins.
        let claimed =
            self.overwrite(&format!("{temporary}/{name}"), bytes).and_then(|()| self.disk.rename(&path, &target));
        let Err(error) = claimed else { return self.disk.sync_folder(parent(&target)).map(|()| true) };
        let _ = self.empty_and_remove(&temporary);
        match error.kind() {
            // "Not found" means that the winner has already removed our temporary folder.
            ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists | ErrorKind::NotFound => Ok(false),
            _ => Err(error),
        }
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        found(self.disk.remove_file(&self.root.join(key))).map(drop)
    }

    fn remove_folder(&self, folder: &str) -> io::Result<()> {
        let aside = names::temporary(folder.split('.').next().unwrap_or(folder));
        if found(self.disk.rename(&self.root.join(folder), &self.root.join(&aside)))?.is_some() {
            // The name is gone, which is what counts. NFS keeps a file that is still open somewhere.
            let _ = self.empty_and_remove(&aside);
        }
        Ok(())
    }

    fn sync(&self, folder: &str) -> io::Result<()> {
        self.disk.sync_folder(&self.root.join(folder))
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// A file that is written under a temporary name. It is removed on drop, unless it has been renamed.
struct TemporaryFile {
    disk: Arc<dyn Disk>,
    file: Option<Box<dyn DiskFile>>,
    temporary: PathBuf,
    target: PathBuf,
}

impl TemporaryFile {
    fn file(&mut self) -> &mut dyn DiskFile {
        self.file.as_deref_mut().expect("the file is open until it is renamed")
    }

    fn sync_and_rename(&mut self) -> io::Result<()> {
        // NFS reports a full disk only here, and an empty file must never replace a good one.
        self.file().sync()?;
        // NFS shows other hosts what was written only once the file is closed.
        self.file = None;
        self.disk.rename(&self.temporary, &self.target)?;
        self.temporary.clear();
        Ok(())
    }
}

impl Sink for TemporaryFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file().write_all(bytes)
    }

    fn finish(mut self: Box<Self>) -> io::Result<()> {
        self.sync_and_rename()?;
        self.disk.sync_folder(parent(&self.target))
    }
}

impl Drop for TemporaryFile {
    fn drop(&mut self) {
        self.file = None;
        if !self.temporary.as_os_str().is_empty() {
            let _ = self.disk.remove_file(&self.temporary);
        }
    }
}
