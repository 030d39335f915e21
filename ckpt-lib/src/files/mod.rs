//! The job's files: what goes into a checkpoint beside CRIU's images.
//!
//! In a round the proxy calls [`Files::settle`], dumps with [`Files::externals`], and calls
//! [`Files::capture`]. Before the job thaws, however the round went, it calls [`Files::release`].

mod adopt;
mod capture;
pub mod contents;
mod inventory;
pub mod journal;
pub mod kept;
pub mod lock;
pub mod place;
pub mod record;
mod remote;
mod survey;
mod sysv;

pub use capture::Captured;

use crate::{freeze::Frozen, peers::Peers};
use anyhow::{Context, Result, bail};
use ckpt_storage::{ImageWriter, Store};
use inventory::Inventory;
use journal::Journal;
use record::{FileState, RealPath, State};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeSet, HashSet},
    ffi::OsString,
    fs::{self, Metadata},
    io::ErrorKind,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
};
use survey::Survey;

/// The user's say in which files are saved.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    /// `--ckpoint-save`, absolute.
    pub save: Vec<OsString>,
    /// `--ckpoint-file-limit`: of a larger file only length and change time are recorded.
    pub size_limit: u64,
    /// Never saved or rolled back: the prefix and the local store.
    pub exclude: Vec<OsString>,
}

/// Lives as long as the proxy.
pub struct Files {
    scope: Scope,
    journal: Journal,
    /// A write through a mapping need not show in a file's stamp, so these are read every time.
    ever_mapped: HashSet<RealPath>,
    /// From `settle` until `capture`.
    inventory: Inventory,
    /// From `settle` until `release`.
    segments: Vec<sysv::Held>,
    /// Why the job must not run again.
    fatal: Option<String>,
}

impl Files {
    /// Before the job root starts, or after a restore. The scratch folder must exist.
    pub fn new(policy: Policy, store: Store) -> Result<Self> {
        let excluded = policy.exclude.iter().filter_map(|path| real(Path::new(path))).collect();
        let scope = Scope { save: policy.save, size_limit: policy.size_limit, excluded };
        let journal = Journal::start(store, scope.clone()).context("cannot start the record of the job's files")?;
        Ok(Self {
            scope,
            journal,
            ever_mapped: HashSet::new(),
            inventory: Inventory::default(),
            segments: Vec::new(),
            fatal: None,
        })
    }

    /// With this node frozen: flushes what the job wrote, and makes its mappings and descriptors
    /// fit for an unprivileged CRIU, or fails by name. Every node has done this before any `capture`.
    pub fn settle(&mut self, job: &Frozen, peers: &dyn Peers) -> Result<()> {
        let mut inventory = Inventory::new(&self.journal.pause()?, &self.scope)?;
        let mut survey = Survey::take(job)?;
        kept::sweep(&survey)?;
        let other_name = |device, inode| inventory.other_name(device, inode);
        let adopted = adopt::adopt_all(job, &survey, self.scope.size_limit, &other_name, peers);
        if let Some(error) = adopted.as_ref().err().filter(|error| error.is::<adopt::Torn>()) {
            self.fatal = Some(format!("{error:#}"));
        }
        if adopted? {
            survey = Survey::take(job)?;
        }
        inventory.add(job, &survey, &self.scope)?;
        for (path, output) in &mut inventory.outputs {
            if output.mapped {
                self.ever_mapped.insert(path.clone());
            }
            output.mapped = self.ever_mapped.contains(path);
            if output.in_use {
                contents::open(path)
                    .map_err(Into::into)
                    .and_then(|file| flush(&file))
                    .with_context(|| format!("cannot flush {path}"))?;
                peers.progress(0);
            }
        }
        self.inventory = inventory;
        self.segments = sysv::hold_all(job, &survey)?;
        self.segments.iter_mut().try_for_each(|held| held.detach(job))
    }

    /// After `settle`: the files that CRIU is to leave to us, for its `external` option.
    pub fn externals(&self) -> Vec<String> {
        self.inventory.nameless.keys().cloned().collect()
    }

    /// With every node frozen, after CRIU's dump: secures all that the job could change (the whole
    /// private `/dev/shm` too), in memory up to `room` bytes and straight to `image` beyond that.
    pub fn capture(&mut self, _job: &Frozen, image: &ImageWriter, room: u64, peers: &dyn Peers) -> Result<Captured> {
        let inventory = std::mem::take(&mut self.inventory);
        capture::Capture::new(image, room, &self.scope, peers).take(inventory, &self.segments, self.journal.id())
    }

    /// Undoes what `settle` did only for the dump. An error means that the job is lost.
    pub fn release(&mut self, job: &Frozen) -> Result<()> {
        self.inventory = Inventory::default();
        if let Some(cause) = &self.fatal {
            bail!("{cause}");
        }
        self.segments.drain(..).try_for_each(|held| held.reattach(job))
    }
}

/// Lets other hosts see what this one has written. NFS also reports a full disk only now.
pub fn flush(file: &fs::File) -> Result<()> {
    if place::Place::of(file)?.disk.is_none() {
        file.sync_data()?;
    }
    Ok(())
}

/// An NFS client remembers for up to a minute what a name stood for, or that it stood for nothing.
/// Opening the folder makes it notice what other hosts have done there.
pub fn refresh_names<'a>(paths: impl IntoIterator<Item = &'a RealPath>) {
    let folders: BTreeSet<_> = paths.into_iter().flat_map(|path| path.ancestors().skip(1)).collect();
    folders.into_iter().for_each(|folder| drop(fs::read_dir(folder)));
}

/// A [`Policy`], applied to paths as the kernel reports them.
#[derive(Clone)]
struct Scope {
    save: Vec<OsString>,
    size_limit: u64,
    excluded: Vec<RealPath>,
}

impl Scope {
    fn covers(&self, path: &Path) -> bool {
        !record::is_system(path) && !self.excluded.iter().any(|top| path.starts_with(top))
    }

    fn saved(&self) -> Vec<RealPath> {
        self.save.iter().filter_map(|path| real(Path::new(path))).collect()
    }

    /// `top` and all that is below it.
    fn walk(&self, top: &Path) -> impl Iterator<Item = Result<RealPath>> {
        let wanted = |entry: &walkdir::DirEntry| self.covers(entry.path()) && entry.file_name() != DISPLACED;
        let entries = walkdir::WalkDir::new(top).follow_root_links(false).into_iter().filter_entry(wanted);
        entries.filter_map(|entry| match entry {
            Ok(entry) => Some(RealPath::new(entry.into_path())),
            Err(error) if error.io_error().is_some_and(is_absence) => None,
            Err(error) => Some(Err(error.into())),
        })
    }
}

/// Where a rollback keeps what it displaces from a folder, if the prefix is not on a file system.
pub const DISPLACED: &str = ".ckpt-displaced";

/// `path` with its links resolved, as far as it exists.
fn real(path: &Path) -> Option<RealPath> {
    let (existing, real) = path.ancestors().find_map(|above| Some((above, above.canonicalize().ok()?)))?;
    RealPath::new(
        real.components().chain(path.strip_prefix(existing).ok()?.components()).collect::<std::path::PathBuf>(),
    )
    .ok()
}

fn is_absence(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// What is at `path`, not following a link there; `None` if nothing is.
pub fn look_at(path: &Path) -> Result<Option<Metadata>> {
    match fs::symlink_metadata(path) {
        Ok(status) => Ok(Some(status)),
        Err(error) if is_absence(&error) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// `None` for a socket, which CRIU binds again, or a device. `file` describes a regular file.
fn state_of(path: &Path, whole: bool, file: impl FnOnce() -> Result<FileState>) -> Result<Option<State>> {
    let Some(status) = look_at(path)? else { return Ok(Some(State::Absent { whole })) };
    Ok(match status.file_type() {
        kind if kind.is_file() => Some(State::File(file()?)),
        kind if kind.is_dir() => Some(State::Folder { mode: status.mode(), whole }),
        kind if kind.is_symlink() => Some(State::Symlink(fs::read_link(path)?.into())),
        kind if kind.is_fifo() => Some(State::Fifo { mode: status.mode() }),
        _ => None,
    })
}
