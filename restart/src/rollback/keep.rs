//! Keeping what a rollback displaces. It is durable in its new place before the old one changes.

use anyhow::{Context, Result};
use ckpt_lib::{
    files::{DISPLACED, contents, look_at},
    peers::Peers,
};
use ckpt_storage::sync_folder;
use nix::sys::stat::Mode;
use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, File, Permissions},
    io::ErrorKind,
    os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

/// The folder in the prefix under which every restart keeps what it displaced.
pub const FOLDER: &str = "displaced";

pub struct Keeper<'a> {
    /// `None` if the prefix is not on a file system. Things then stay in a hidden folder of their `home`.
    top: Option<PathBuf>,
    label: &'a str,
    peers: &'a dyn Peers,
    /// Where to tell the user to look.
    pub used: BTreeSet<PathBuf>,
}

impl<'a> Keeper<'a> {
    pub fn new(prefix: Option<&Path>, label: &'a str, peers: &'a dyn Peers) -> Self {
        let top = prefix.map(|prefix| prefix.join(FOLDER).join(label));
        Self { top, label, peers, used: BTreeSet::new() }
    }

    /// Moves `path` away with all that is in it, unless it has gone already with its folder.
    pub fn take(&mut self, path: &Path, home: &Path) -> Result<()> {
        if look_at(path)?.is_none() {
            return Ok(());
        }
        let to = self.place_for(path, home, "")?;
        match fs::rename(path, &to) {
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                self.copy_tree(path, &to)?;
                sync_folder_of(&to)?;
                if fs::symlink_metadata(path)?.is_dir() {
                    fs::remove_dir_all(path)?
                } else {
                    fs::remove_file(path)?
                }
                Ok(())
            }
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => sync_folder_of(&to),
        }
    }

    /// Keeps the file's bytes from `start` on.
    pub fn copy(&mut self, path: &Path, home: &Path, start: u64) -> Result<()> {
        let suffix = if start == 0 { String::new() } else { format!(".from-{start}") };
        let to = self.place_for(path, home, &suffix)?;
        self.copy_file(path, start, &to)?;
        sync_folder_of(&to)
    }

    fn place_for(&mut self, path: &Path, home: &Path, suffix: &str) -> Result<PathBuf> {
        let (folder, name) = path.parent().zip(path.file_name()).context("it has no name")?;
        let (top, below) = match &self.top {
            Some(top) => {
                (top.clone(), Path::new(&format!("node{}", self.peers.node())).join(folder.strip_prefix("/")?))
            }
            None => (home.join(DISPLACED).join(self.label), folder.strip_prefix(home)?.to_owned()),
        };
        let folder = top.join(below);
        let missing: Vec<_> = folder.ancestors().take_while(|above| !above.exists()).collect();
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder)
            .with_context(|| format!("cannot make {}", folder.display()))?;
        missing.into_iter().try_for_each(sync_folder_of)?;
        self.used.insert(top);
        let mut name = name.to_owned();
        name.push(suffix);
        while look_at(&folder.join(&name))?.is_some() {
            name.push("~");
        }
        Ok(folder.join(name))
    }

    fn copy_file(&self, from: &Path, start: u64, to: &Path) -> Result<()> {
        let original = contents::open(from)?;
        let status = original.metadata()?;
        let copy = File::options().write(true).create_new(true).mode(0o600).open(to)?;
        let copied = contents::copy(&original, start, &copy, self.peers).and_then(|()| {
            copy.set_permissions(Permissions::from_mode(status.mode() & 0o777))?;
            copy.set_modified(status.modified()?)?;
            Ok(copy.sync_all()?)
        });
        if copied.is_err() {
            let _ = fs::remove_file(to); // Half a copy must not pass for the file.
        }
        copied.with_context(|| format!("cannot keep a copy as {}", to.display()))
    }

    fn copy_tree(&self, from: &Path, to: &Path) -> Result<()> {
        let kind = fs::symlink_metadata(from)?.file_type();
        if kind.is_dir() {
            DirBuilder::new().mode(0o700).create(to)?;
            for entry in fs::read_dir(from)? {
                let name = entry?.file_name();
                self.copy_tree(&from.join(&name), &to.join(&name))?;
            }
            sync_folder(to)?;
        } else if kind.is_file() {
            self.copy_file(from, 0, to)?;
        } else if kind.is_symlink() {
            symlink(fs::read_link(from)?, to)?;
        } else if kind.is_fifo() {
            nix::unistd::mkfifo(to, Mode::S_IRUSR | Mode::S_IWUSR)?;
        }
        Ok(())
    }
}

fn sync_folder_of(path: &Path) -> Result<()> {
    Ok(sync_folder(path.parent().unwrap_or(path))?)
}
