//! A file system in memory that fails on cue, and knows what a power cut would leave.

use crate::{
    backend::{
        Entry, Source,
        disk::{Disk, DiskFile},
    },
    buffer::Buffer,
    lock, names,
};
use ckpt_format::store::PrefixIdentity;
use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, ErrorKind, Write},
    path::Path,
    sync::{Arc, Mutex},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// This operation and all later ones never happen.
    Kill,
    /// From this operation on, nothing can be made or written.
    Full,
    /// The disk is full too, but as on NFS, where writes are lost in silence until the sync.
    FullOnSync,
    /// This operation fails.
    Error,
    /// This operation takes effect, and reports failure, as when a server's reply is lost.
    LateError,
    /// If this operation is a write, only half is taken. The next one fails.
    ShortWrite,
}

#[derive(Clone, Default)]
struct Contents {
    bytes: Vec<u8>,
    entries: BTreeMap<String, usize>,
}

#[derive(Clone, Default)]
struct Inode {
    now: Contents,
    durable: Contents,
}

#[derive(Default)]
struct DiskState {
    inodes: Vec<Inode>,
    /// Whether each operation so far needed disk space.
    operations: Vec<bool>,
    fault: Option<(usize, Fault)>,
    identity: u64,
}

#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<DiskState>>);

impl SimulatedDisk {
    pub fn new(fault: Option<(usize, Fault)>) -> Self {
        Self::holding(vec![Inode::default()], fault)
    }

    /// Every disk has an identity of its own, so that a lease on it looks like a dead process's.
    fn holding(inodes: Vec<Inode>, fault: Option<(usize, Fault)>) -> Self {
        Self(Arc::new(Mutex::new(DiskState { inodes, operations: Vec::new(), fault, identity: names::unique() })))
    }

    /// The numbers of the operations so far at which `fault` could have struck.
    pub fn operations(&self, fault: Fault) -> Vec<usize> {
        let needs_space = matches!(fault, Fault::Full | Fault::FullOnSync | Fault::ShortWrite);
        let operations = lock(&self.0).operations.clone();
        (0..operations.len()).filter(|number| operations[*number] || !needs_space).collect()
    }

    /// The disk as the next process finds it.
    pub fn after_exit(&self) -> Self {
        Self::holding(lock(&self.0).inodes.clone(), None)
    }

    /// Each change that was not synced is on the disk only if `survives` says so.
    pub fn after_power_cut(&self, mut survives: impl FnMut() -> bool) -> Self {
        let settle = |Inode { now, durable }: &Inode| {
            let bytes = if survives() { now.bytes.clone() } else { durable.bytes.clone() };
            let names: BTreeSet<_> = now.entries.keys().chain(durable.entries.keys()).collect();
            let entry =
                |name: &String| Some((name.clone(), *if survives() { now } else { durable }.entries.get(name)?));
            let left = Contents { bytes, entries: names.into_iter().filter_map(entry).collect() };
            Inode { now: left.clone(), durable: left }
        };
        Self::holding(lock(&self.0).inodes.iter().map(settle).collect(), None)
    }

    fn operate<T>(&self, takes_space: bool, effect: impl FnOnce(&mut DiskState) -> io::Result<T>) -> io::Result<T> {
        let mut state = lock(&self.0);
        let number = state.operations.len();
        state.operations.push(takes_space);
        let fail = |code| Err(io::Error::from_raw_os_error(code));
        match state.fault {
            Some((at, Fault::Kill)) if number >= at => fail(libc::ECANCELED),
            Some((at, Fault::Full)) if number >= at && takes_space => fail(libc::ENOSPC),
            Some((at, Fault::Error)) if number == at => fail(libc::EIO),
            Some((at, Fault::LateError)) if number == at => effect(&mut state).and(fail(libc::EIO)),
            Some((at, Fault::ShortWrite)) if number == at + 1 && takes_space => fail(libc::EDQUOT),
            _ => effect(&mut state),
        }
    }
}

impl DiskState {
    fn loses_writes(&self) -> bool {
        matches!(self.fault, Some((at, Fault::FullOnSync)) if self.operations.len() > at)
    }

    fn find(&self, path: &Path) -> io::Result<usize> {
        path.iter().skip(1).try_fold(0, |folder, name| {
            self.inodes[folder].now.entries.get(name.to_str().unwrap()).copied().ok_or(ErrorKind::NotFound.into())
        })
    }

    /// The entries of a path's folder, and its name there.
    fn place(&mut self, path: &Path) -> io::Result<(&mut BTreeMap<String, usize>, String)> {
        let folder = self.find(path.parent().unwrap())?;
        Ok((&mut self.inodes[folder].now.entries, path.file_name().unwrap().to_str().unwrap().into()))
    }

    fn make(&mut self, path: &Path) -> io::Result<usize> {
        let inode = self.inodes.len();
        let (entries, name) = self.place(path)?;
        entries.insert(name, inode);
        self.inodes.push(Inode::default());
        Ok(inode)
    }

    fn unlink(&mut self, path: &Path) -> io::Result<()> {
        if !self.inodes[self.find(path)?].now.entries.is_empty() {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        self.place(path).map(|(entries, name)| entries.remove(&name)).map(drop)
    }

    fn sync(&mut self, inode: usize) {
        self.inodes[inode].durable = self.inodes[inode].now.clone();
    }
}

impl Disk for SimulatedDisk {
    fn identity(&self, _: &Path) -> io::Result<PrefixIdentity> {
        self.operate(false, |state| Ok(PrefixIdentity { path: state.identity.to_string(), inode: None }))
    }

    fn list(&self, path: &Path) -> io::Result<Vec<Entry>> {
        self.operate(false, |state| {
            let entry = |(name, inode): (&String, &usize)| Entry {
                name: name.clone(),
                size: state.inodes[*inode].now.bytes.len() as u64,
            };
            Ok(state.inodes[state.find(path)?].now.entries.iter().map(entry).collect())
        })
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn Source>> {
        Ok(Box::new(Handle(self.clone(), self.operate(false, |state| state.find(path))?)))
    }

    fn append(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        // A simulated file is always written at its end.
        self.create(path)?.write_all(bytes)
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(Handle(self.clone(), self.operate(true, |state| state.find(path).or_else(|_| state.make(path)))?)))
    }

    fn make_folder(&self, path: &Path) -> io::Result<()> {
        if lock(&self.0).find(path).is_ok() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        self.operate(true, |state| state.make(path).map(drop))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.operate(false, |state| {
            let inode = state.find(from)?;
            if state.find(to).is_ok() {
                state.unlink(to)?;
            }
            state.place(to).map(|(entries, name)| entries.insert(name, inode))?;
            state.place(from).map(|(entries, name)| entries.remove(&name)).map(drop)
        })
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.operate(false, |state| state.unlink(path))
    }

    fn remove_folder(&self, path: &Path) -> io::Result<()> {
        self.remove_file(path)
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        self.operate(false, |state| state.find(path).map(|inode| state.sync(inode)))
    }
}

struct Handle(SimulatedDisk, usize);

impl Source for Handle {
    fn size(&self) -> u64 {
        lock(&self.0.0).inodes[self.1].now.bytes.len() as u64
    }

    fn read(&self, offset: u64, length: usize, into: &mut Buffer) -> io::Result<()> {
        self.0.operate(false, |state| {
            let bytes = state.inodes[self.1].now.bytes.get(offset as usize..offset as usize + length);
            into.reset(length);
            into.copy_from_slice(bytes.ok_or(ErrorKind::UnexpectedEof)?);
            Ok(())
        })
    }
}

impl Write for Handle {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.operate(true, |state| {
            if state.loses_writes() {
                return Ok(bytes.len());
            }
            let short = state.fault == Some((state.operations.len() - 1, Fault::ShortWrite));
            let taken = if short { bytes.len().div_ceil(2) } else { bytes.len() };
            state.inodes[self.1].now.bytes.extend_from_slice(&bytes[..taken]);
            Ok(taken)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl DiskFile for Handle {
    fn sync(&mut self) -> io::Result<()> {
        self.0.operate(true, |state| {
            if state.loses_writes() {
                return Err(io::Error::from_raw_os_error(libc::EDQUOT));
            }
            state.sync(self.1);
            Ok(())
        })
    }
}
