//! Reading and editing CRIU's image files. No other module knows their names or their layout.
//!
//! An image file is two magic numbers, and then protobuf messages that each follow their 32-bit length.
//! The types of the messages are generated from `images.proto`.

mod address_space;
mod generated {
    include!(concat!(env!("OUT_DIR"), "/criu_images/mod.rs"));
}
mod pagemap;
#[cfg(test)]
mod tests;

pub(crate) use address_space::edit_address_space;
pub use generated::images::{
    Core, Credentials, FileEntry, InetSocket, RegularFile, ResourceLimit, SocketOptions, UnixSocket,
};
pub(crate) use generated::images::{FileLock, PosixTimer};
pub(crate) use pagemap::{Pagemap, create_parent_pages, discard_pages, has_shared_memory_pagemap};

use anyhow::{Context, Result, bail};
use protobuf::Message;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Every image that we edit starts with a common magic number and one of its own.
const MAGIC_BYTES: usize = 8;

/// Lets `change` edit the table of the job's open files, among the images in `folder`.
pub fn edit_files(folder: &Path, change: impl FnOnce(&mut [FileEntry]) -> Result<()>) -> Result<()> {
    edit(&folder.join("files.img"), change)
}

/// Lets `change` edit the state of the thread `tid`, among the images in `folder`.
pub fn edit_core(folder: &Path, tid: i32, change: impl FnOnce(&mut Core) -> Result<()>) -> Result<()> {
    edit(&folder.join(format!("core-{tid}.img")), |entries| {
        change(entries.first_mut().context("a thread's image is empty")?)
    })
}

/// Keeps CRIU from giving terminals their former owners. That of `/dev/ptmx` has no id in the sandbox.
pub(crate) fn forget_terminal_owners(folder: &Path) -> Result<()> {
    let path = folder.join("tty-info.img");
    if !path.exists() {
        return Ok(());
    }
    edit(&path, |terminals: &mut [generated::images::Terminal]| {
        for terminal in terminals {
            terminal.clear_uid();
            terminal.clear_gid();
        }
        Ok(())
    })
}

/// Returns the job's file locks, which CRIU then does not take.
pub(crate) fn remove_file_locks(folder: &Path) -> Result<Vec<FileLock>> {
    let path = folder.join("filelocks.img");
    if !path.exists() {
        return Ok(Vec::new());
    }
    let locks = decode_all(&ImageFile::read(&path)?.messages).with_context(|| cannot_read(&path))?;
    fs::remove_file(path)?;
    Ok(locks)
}

/// Has CRIU open another file in place of each one for which `substitute` gives a path.
pub(crate) fn substitute_files(
    folder: &Path,
    mut substitute: impl FnMut(&RegularFile) -> Option<PathBuf>,
) -> Result<()> {
    edit_files(folder, |entries| {
        for file in entries.iter_mut().filter_map(|entry| entry.regular.as_mut()) {
            if let Some(path) = substitute(file) {
                file.substitute(&path);
            }
        }
        Ok(())
    })
}

impl RegularFile {
    /// Has CRIU open `path` instead.
    pub(crate) fn substitute(&mut self, path: &Path) {
        self.name = Some(path.as_os_str().as_bytes().to_vec());
        self.external = None;
        self.skip_comparison();
    }

    /// Turns off CRIU's comparison of the file with the one that it has dumped.
    pub(crate) fn skip_comparison(&mut self) {
        self.size = None;
        self.mode = None;
        self.build_id.clear();
    }
}

impl InetSocket {
    /// The [`Self::state`] of a socket that neither listens nor is connected: the kernel's `TCP_CLOSE`.
    pub const STATE_CLOSED: u32 = 7;

    pub fn is_tcp(&self) -> bool {
        self.socket_type() == libc::SOCK_STREAM as u32 && self.protocol() == libc::IPPROTO_TCP as u32
    }

    pub fn is_udp(&self) -> bool {
        self.socket_type() == libc::SOCK_DGRAM as u32 && self.protocol() == libc::IPPROTO_UDP as u32
    }
}

impl UnixSocket {
    /// The [`Self::shutdown`] of a socket that can neither read nor write.
    pub const SHUTDOWN_BOTH: u32 = 3;

    /// Whether the entry only stands for the far end of a connection that leaves the job.
    pub fn is_external(&self) -> bool {
        const FLAG_EXTERNAL: u32 = 1;
        self.flags() & FLAG_EXTERNAL != 0
    }

    pub fn is_datagram(&self) -> bool {
        self.socket_type() == libc::SOCK_DGRAM as u32
    }
}

/// Edits an image whose messages are all of one type.
fn edit<M: Message>(path: &Path, change: impl FnOnce(&mut [M]) -> Result<()>) -> Result<()> {
    let mut file = ImageFile::read(path)?;
    let mut entries: Vec<M> = decode_all(&file.messages).with_context(|| cannot_read(path))?;
    change(&mut entries)?;
    file.messages = encode_all(&entries)?;
    file.write(path)
}

fn decode_all<M: Message>(messages: &[Vec<u8>]) -> protobuf::Result<Vec<M>> {
    messages.iter().map(|bytes| M::parse_from_bytes(bytes)).collect()
}

fn encode_all<M: Message>(messages: &[M]) -> protobuf::Result<Vec<Vec<u8>>> {
    messages.iter().map(Message::write_to_bytes).collect()
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read CRIU's image {}", path.display())
}

/// An image file, cut into messages that are still encoded.
#[derive(Debug)]
struct ImageFile {
    magic: [u8; MAGIC_BYTES],
    messages: Vec<Vec<u8>>,
}

impl ImageFile {
    fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| cannot_read(path))?;
        Self::parse(&bytes).with_context(|| cannot_read(path))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let (&magic, mut rest) = bytes.split_first_chunk().context("it has no magic number")?;
        let mut messages = Vec::new();
        while !rest.is_empty() {
            let Some((message, after)) = split_first_message(rest) else {
                bail!("entry {} is cut short", messages.len());
            };
            messages.push(message.to_vec());
            rest = after;
        }
        Ok(Self { magic, messages })
    }

    fn write(&self, path: &Path) -> Result<()> {
        let mut bytes = self.magic.to_vec();
        for message in &self.messages {
            bytes.extend(u32::try_from(message.len())?.to_le_bytes());
            bytes.extend(message);
        }
        fs::write(path, bytes).with_context(|| format!("cannot write {}", path.display()))
    }
}

fn split_first_message(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (&length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u32::from_le_bytes(length) as usize)
}
