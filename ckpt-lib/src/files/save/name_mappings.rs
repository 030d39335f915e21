//! Giving a name to every mapped file that has none.
//!
//! Without privilege CRIU finds a mapped file only by its path. It refuses an unlinked one, and restores a memfd's
//! descriptor and mapping as two different things. So the job is switched over to a named copy, for good and in all
//! processes at once. This serves unlinked shared memory, anonymous shared memory, memfds, and programs and
//! libraries that were replaced while in use.

use super::{
    inventory::Inventory,
    scan::{FileMapping, FilesInUse, OpenFile, path_before_unlink},
};
use crate::{
    coordinator::Progress,
    files::{contents, named_copy},
    freeze::{Frozen, Injector},
    process::{self, PAGE_BYTES},
    sys,
};
use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use ckpt_abi::paths::SHM;
use ckpt_storage::CHUNK_BYTES;
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::{
    collections::{BTreeMap, HashMap, HashSet, hash_map},
    fs::{self, File, Permissions},
    io::{Seek, SeekFrom},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

/// Some processes were switched to the copy and others could not be, so the job must never run again.
#[derive(Debug, thiserror::Error)]
#[error("its processes no longer share the same memory")]
pub struct PartlySwitched;

/// Switches the job from every nameless mapped file, and every memfd, to a file with a name. That is a hard link
/// among the files of `inventory`, such as `sem_open` leaves, or else a new copy. Returns how many files there were.
pub fn name_mappings(
    job: &Frozen,
    in_use: &FilesInUse,
    inventory: &Inventory,
    size_limit: u64,
    progress: &dyn Progress,
) -> Result<usize> {
    let nameless = find_nameless_inodes(in_use);
    let mut switcher = Switcher { job, inventory, injectors: HashMap::new(), size_limit, progress };
    for (&(device, inode), file) in &nameless {
        switcher.give_name(file, inventory.find_hard_link(device, inode)).with_context(|| {
            let path = file.former_path().display();
            format!("cannot save {path}, a file with no name that {} uses", job.describe(file.first_pid()))
        })?;
    }
    Ok(nameless.len())
}

/// The mappings and descriptors of one file that has no name. There is at least one of either.
#[derive(Default)]
struct NamelessInode<'a> {
    mappings: Vec<&'a FileMapping>,
    open_files: Vec<&'a OpenFile>,
}

impl NamelessInode<'_> {
    fn former_path(&self) -> &Path {
        path_before_unlink(self.mappings.first().map_or_else(|| &self.open_files[0].path, |mapping| &mapping.path))
    }

    fn first_pid(&self) -> i32 {
        self.mappings.first().map_or_else(|| self.open_files[0].pid, |mapping| mapping.pid)
    }

    fn is_writable(&self) -> bool {
        self.mappings.iter().any(|mapping| mapping.writable) || self.open_files.iter().any(|open| open.is_writable())
    }

    fn device(&self) -> u64 {
        self.open_files.first().map_or_else(|| self.mappings[0].device, |open| open.metadata.dev())
    }

    /// Returns the file's length, or that of its longest mapping if no descriptor is left to ask.
    fn length(&self) -> u64 {
        match self.open_files.first() {
            Some(open) => open.metadata.len(),
            None => self.mappings.iter().map(|mapping| mapping.length()).max().unwrap_or(0),
        }
    }
}

/// Groups by device and inode the mappings that need a name, the descriptors of the same files, and all memfds.
fn find_nameless_inodes(in_use: &FilesInUse) -> BTreeMap<(u64, u64), NamelessInode<'_>> {
    let mut found: BTreeMap<_, NamelessInode> = BTreeMap::new();
    // On Btrfs `stat` gives another device than a mapping has, so a descriptor is matched by its path and inode.
    let mut mapped_device = HashMap::new();
    for mapping in in_use.mappings.iter().filter(|mapping| !mapping.has_name) {
        let is_huge = sys::mmap::huge_page_bytes(mapping.device).is_some();
        if !(is_huge || mapping.is_system_v() || mapping.path_starts_with("/[aio]")) {
            found.entry((mapping.device, mapping.inode)).or_default().mappings.push(mapping);
            mapped_device.insert((&mapping.path, mapping.inode), mapping.device);
        }
    }
    for open in in_use.open_files.iter().filter(|open| !open.has_name && open.metadata.is_file()) {
        let inode = open.metadata.ino();
        let device = mapped_device.get(&(&open.path, inode)).copied().unwrap_or(open.metadata.dev());
        if is_memfd(open) || found.contains_key(&(device, inode)) {
            found.entry((device, inode)).or_default().open_files.push(open);
        }
    }
    found
}

fn is_memfd(open: &OpenFile) -> bool {
    !open.has_name && open.path.as_os_str().as_bytes().starts_with(b"/memfd:")
}

/// A mapping of the named file, which waits at `address` to take the place of `old`.
struct NewMapping<'a> {
    old: &'a FileMapping,
    address: u64,
}

/// A descriptor of the named file, which waits as `sent_fd` to take the place of `old_fd`.
struct NewDescriptor<'a> {
    old: &'a OpenFile,
    old_fd: i32,
    sent_fd: u64,
}

/// Switches the processes of a frozen job from one file to another.
struct Switcher<'a> {
    job: &'a Frozen,
    inventory: &'a Inventory,
    /// Each process gets an injector when it first needs one.
    injectors: HashMap<i32, Injector<'a>>,
    size_limit: u64,
    progress: &'a dyn Progress,
}

impl<'a> Switcher<'a> {
    fn injector(&mut self, pid: i32) -> Result<&mut Injector<'a>> {
        Ok(match self.injectors.entry(pid) {
            hash_map::Entry::Occupied(entry) => entry.into_mut(),
            hash_map::Entry::Vacant(entry) => entry.insert(Injector::new(self.job, pid)?),
        })
    }

    fn give_name(&mut self, file: &NamelessInode, hard_link: Option<PathBuf>) -> Result<()> {
        for open in &file.open_files {
            ensure!(open.locks.is_empty(), "it is both mapped and locked");
            ensure!(!(open.is_program() && is_memfd(open)), "it is a memfd that is run as a program");
        }
        if let Some(path) = hard_link {
            return self.switch_to(file, &path);
        }
        let (path, copy) = named_copy::create(file.former_path())?;
        let outcome = self.fill_copy(file, copy).and_then(|()| self.switch_to(file, &path));
        if outcome.is_err() {
            let _ = fs::remove_file(path);
        }
        outcome
    }

    /// Gives `copy` the contents of `file`, and closes it.
    fn fill_copy(&mut self, file: &NamelessInode, copy: File) -> Result<()> {
        let is_in_memory = is_memory_device(file.device());
        let is_code = file.mappings.iter().any(|mapping| mapping.is_executable());
        if !is_in_memory && !is_code && file.length() > self.size_limit {
            bail!("its {} are over --ckpoint-file-limit", ByteSize(file.length()));
        }
        if let Some(open) = file.open_files.first() {
            let original = open.reopen()?;
            let has_links = self.inventory.has_other_name(open)?;
            ensure!(!(has_links && file.is_writable()), "it has another name, which is unknown");
            contents::copy_sparsely(&original, 0, &copy, self.progress)?;
        } else {
            self.fill_copy_from_mappings(file, &copy, is_in_memory)?;
        }
        if !file.is_writable() {
            copy.set_permissions(Permissions::from_mode(0o500))?;
        }
        Ok(())
    }

    /// With no descriptor left, the job can reach no more of the file than it has mapped, so that is all we copy.
    fn fill_copy_from_mappings(&mut self, file: &NamelessInode, copy: &File, is_in_memory: bool) -> Result<()> {
        // Shared mappings come last and so prevail, as a private one may show a process's own changes.
        let mut mappings = file.mappings.clone();
        mappings.sort_by_key(|mapping| mapping.shared);
        let mut seen = HashSet::new();
        mappings.retain(|mapping| seen.insert((mapping.offset, mapping.length(), mapping.shared)));
        let mut length = 0;
        for mapping in mappings {
            let overlaps = length > mapping.offset;
            // Reading a hole in shared memory would fill it.
            let skip_holes = is_in_memory && !has_swapped_pages(mapping)?;
            let end = self.copy_mapping(mapping, copy, skip_holes, overlaps)?;
            length = length.max(end);
        }
        Ok(copy.set_len(length)?)
    }

    /// Writes what `mapping` shows into `copy`, and returns the offset up to which the file is known to reach.
    /// If it `overlaps` what is already in the copy, zeros are written too.
    fn copy_mapping(&mut self, mapping: &FileMapping, copy: &File, skip_holes: bool, overlaps: bool) -> Result<u64> {
        let progress = self.progress;
        let injector = self.injector(mapping.pid)?;
        let pages = mapping.length() as usize / PAGE_BYTES;
        let has_data = if skip_holes { injector.resident_pages(mapping.addresses.clone())? } else { vec![true; pages] };
        let mut end = 0;
        let mut address = mapping.addresses.start;
        for has_data in has_data.chunks(CHUNK_BYTES / PAGE_BYTES) {
            for run in has_data.chunk_by(|a, b| a == b) {
                let offset = mapping.offset + (address - mapping.addresses.start);
                let run_bytes = run.len() * PAGE_BYTES;
                let mut bytes_in_file = run_bytes;
                if run[0] {
                    let bytes = injector.read_mapped(address, run_bytes);
                    if overlaps {
                        copy.write_all_at(&bytes, offset)?;
                    } else {
                        contents::write_sparsely(copy, offset, &bytes)?;
                    }
                    bytes_in_file = bytes.len();
                }
                if bytes_in_file > 0 {
                    end = offset + bytes_in_file as u64;
                }
                address += run_bytes as u64;
            }
            progress.advance(0);
            progress.ensure_not_called_off()?;
        }
        Ok(end)
    }

    /// Replaces every mapping and descriptor of `file` by one of `path`. All that is likely to fail is done first,
    /// beside the old ones, so that a failure leaves the job as it was.
    fn switch_to(&mut self, file: &NamelessInode, path: &Path) -> Result<()> {
        let mappings = self.prepare_mappings(file, path)?;
        let descriptors = self.prepare_descriptors(file, path)?;
        self.replace_all(&mappings, &descriptors).context(PartlySwitched)?;
        self.injectors.values_mut().try_for_each(Injector::close_sent_fds)
    }

    fn replace_all(&mut self, mappings: &[NewMapping], descriptors: &[NewDescriptor]) -> Result<()> {
        for &NewMapping { old, address } in mappings {
            self.injector(old.pid)?.replace_mapping(address, old.length(), old.addresses.start)?;
        }
        for &NewDescriptor { old, old_fd, sent_fd } in descriptors {
            self.injector(old.pid)?.replace_fd(sent_fd, old_fd, old.flags)?;
        }
        Ok(())
    }

    fn prepare_mappings<'f>(&mut self, file: &NamelessInode<'f>, path: &Path) -> Result<Vec<NewMapping<'f>>> {
        let mut sent_fds = HashMap::new();
        let mut prepared = Vec::new();
        for &old in &file.mappings {
            self.progress.advance(0);
            let injector = self.injector(old.pid)?;
            let fd = match sent_fds.entry((old.pid, old.writable)) {
                hash_map::Entry::Occupied(entry) => *entry.get(),
                hash_map::Entry::Vacant(entry) => {
                    let named = File::options().read(true).write(old.writable).open(path)?;
                    *entry.insert(injector.send_fd(&named)?)
                }
            };
            let flags = if old.shared { libc::MAP_SHARED } else { libc::MAP_PRIVATE };
            let address = injector.map(old.length(), old.protection, flags, fd, old.offset)?;
            if !old.shared {
                copy_private_pages(injector, old, address)?;
            }
            prepared.push(NewMapping { old, address });
        }
        Ok(prepared)
    }

    fn prepare_descriptors<'f>(&mut self, file: &NamelessInode<'f>, path: &Path) -> Result<Vec<NewDescriptor<'f>>> {
        let mut descriptions = NewDescriptions::default();
        let mut prepared = Vec::new();
        for &old in &file.open_files {
            let Some(old_fd) = old.fd else { continue };
            let named = descriptions.replacement_for(old, old_fd, path)?;
            let sent_fd = self.injector(old.pid)?.send_fd(named)?;
            prepared.push(NewDescriptor { old, old_fd, sent_fd });
        }
        Ok(prepared)
    }
}

/// One new open file description for each old one, so that descriptors which shared a position go on sharing one.
/// An old one is known by the pid and number of its first descriptor.
#[derive(Default)]
struct NewDescriptions(Vec<((i32, i32), File)>);

impl NewDescriptions {
    fn replacement_for(&mut self, old: &OpenFile, old_fd: i32, path: &Path) -> Result<&File> {
        let descriptor = (old.pid, old_fd);
        for index in 0..self.0.len() {
            if sys::fs::is_same_open_file(descriptor, self.0[index].0).context("kcmp failed")? {
                return Ok(&self.0[index].1);
            }
        }
        let mut file = File::options()
            .read(old.flags & libc::O_ACCMODE != libc::O_WRONLY)
            .write(old.is_writable())
            .custom_flags(old.flags & (libc::O_APPEND | libc::O_NONBLOCK))
            .open(path)?;
        file.seek(SeekFrom::Start(old.position))?;
        self.0.push((descriptor, file));
        Ok(&self.0[self.0.len() - 1].1)
    }
}

/// Makes the new private mapping at `new_address` show what `old` does, by writing the pages that differ.
fn copy_private_pages(injector: &Injector, old: &FileMapping, new_address: u64) -> Result<()> {
    for offset in (0..old.length()).step_by(CHUNK_BYTES) {
        let length = (old.length() - offset).min(CHUNK_BYTES as u64) as usize;
        let old_bytes = injector.read_mapped(old.addresses.start + offset, length);
        let new_bytes = injector.read_mapped(new_address + offset, length);
        ensure!(old_bytes.len() == new_bytes.len(), "part of it cannot be read");
        for (index, (old_page, new_page)) in old_bytes.chunks(PAGE_BYTES).zip(new_bytes.chunks(PAGE_BYTES)).enumerate()
        {
            if old_page != new_page {
                injector.memory.write_all_at(old_page, new_address + offset + (index * PAGE_BYTES) as u64)?;
            }
        }
    }
    Ok(())
}

/// Returns whether any page of `mapping` may be in swap. `mincore` cannot tell such a page from a hole.
fn has_swapped_pages(mapping: &FileMapping) -> Result<bool> {
    let host_has_no_swap = fs::read_to_string("/proc/swaps").is_ok_and(|table| table.lines().count() == 1);
    if host_has_no_swap {
        return Ok(false);
    }
    Ok(process::mapping_detail(mapping.pid, mapping.addresses.start, "Swap:")? != "0 kB")
}

/// Returns whether `device` is that of the private `/dev/shm`, or that of memfds and anonymous shared memory.
fn is_memory_device(device: u64) -> bool {
    fs::metadata(SHM).is_ok_and(|shm| shm.dev() == device) || memfd_device() == Some(device)
}

fn memfd_device() -> Option<u64> {
    let memfd = File::from(memfd_create("probe", MFdFlags::MFD_CLOEXEC).ok()?);
    Some(memfd.metadata().ok()?.dev())
}
