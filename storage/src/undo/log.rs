//! Writing and reading one node's log of one epoch.
//!
//! In a file system a log is one file, which grows. An object cannot grow, so there the head is stored together with
//! the latest notes, which move to an object of their own once they are many. Either way the cost is linear.

use super::EpochStore;
use crate::{Result, backend::found, names};
use ckpt_format::undo::{Epoch, HEAD_BYTES, LogHead, Note};
use std::{
    fs::File,
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
};

/// On an object store, at most this many bytes of notes are written again with each append.
const MAX_TAIL_BYTES: usize = 64 << 10;

/// A log that has been read and checked.
#[derive(Debug)]
pub struct Log {
    pub head: LogHead,
    pub notes: Vec<Note>,
}

/// Appends to a log.
#[derive(Debug)]
pub struct LogWriter {
    epoch: EpochStore,
    head: LogHead,
    medium: Medium,
    /// Encoded notes that the store has not yet taken.
    pending: Vec<u8>,
}

#[derive(Debug)]
enum Medium {
    File(File),
    /// The notes that are in no part yet, and are stored with the head.
    Objects {
        tail: Vec<u8>,
    },
}

fn log_name(node: u32) -> String {
    format!("node{node}")
}

fn part_name(node: u32, part: u64) -> String {
    format!("node{node}.{part}")
}

impl EpochStore {
    /// Makes an empty log, durably. The room for its head is then certain, so a gap can be recorded on a full disk.
    pub fn create_log(&self, head: LogHead) -> Result<LogWriter> {
        let key = self.key(&log_name(head.node));
        let failed = self.store.io_error("write", &key);
        self.make_folders().map_err(&failed)?;
        self.store.write(&key, &head.encode_padded())?;
        if self.path(&key).is_some() {
            for folder in [names::UNDO, ""] {
                self.store.backend.sync(folder).map_err(&failed)?;
            }
        }
        let medium = self.open_medium(&key).map_err(&failed)?;
        Ok(LogWriter { epoch: self.clone(), head, medium, pending: Vec::new() })
    }

    /// Takes over the empty log of a node that is moving to a host with this `kernel`. Nothing is written yet.
    pub fn take_over_log(&self, node: u32, kernel: u64) -> Result<LogWriter> {
        let key = self.key(&log_name(node));
        let log = self.read_log(node)?.filter(|log| log.head.length == 0);
        let head = log.ok_or_else(|| self.store.damaged(&key, "it is missing, or already in use"))?.head;
        let medium = self.open_medium(&key).map_err(self.store.io_error("open", &key))?;
        Ok(LogWriter { epoch: self.clone(), head: LogHead { kernel, ..head }, medium, pending: Vec::new() })
    }

    fn open_medium(&self, key: &str) -> io::Result<Medium> {
        Ok(match self.path(key) {
            Some(path) => Medium::File(File::options().write(true).custom_flags(libc::O_NOFOLLOW).open(path)?),
            None => Medium::Objects { tail: Vec::new() },
        })
    }

    /// Lists the nodes that have a log in this epoch.
    pub fn nodes(&self) -> Result<Vec<u32>> {
        let entries = self.store.list(&self.folder())?;
        let node_of = |name: &str| names::parse_number(name.strip_prefix("node")?)?.try_into().ok();
        Ok(entries.iter().filter_map(|entry| node_of(&entry.name)).collect())
    }

    /// Returns how a node's log is shown to the user.
    pub fn log_display_path(&self, node: u32) -> String {
        self.store.display_path(&self.key(&log_name(node)))
    }

    /// Reads a node's log, if it has one in this epoch.
    pub fn read_log(&self, node: u32) -> Result<Option<Log>> {
        let key = self.key(&log_name(node));
        let Some(bytes) = found(self.read_file(&key)).map_err(self.store.read_error(&key))? else { return Ok(None) };
        let (head, tail) = LogHead::decode_padded(&bytes).map_err(self.store.decode_error(&key))?;
        if (head.epoch, head.node) != (self.epoch, node) {
            return Err(self.store.damaged(&key, "it is the log of another node or epoch"));
        }
        let mut encoded = Vec::new();
        for part in 0..head.parts {
            let key = self.key(&part_name(node, part));
            encoded.extend(self.read_file(&key).map_err(self.store.read_error(&key))?);
        }
        encoded.extend_from_slice(tail);
        let notes = Note::decode_all(&encoded, &head).map_err(self.store.decode_error(&key))?;
        Ok(Some(Log { head, notes }))
    }

    /// A file is read to its end, and not to the length that it had when opened, as a running job may be appending.
    fn read_file(&self, key: &str) -> io::Result<Vec<u8>> {
        match self.path(key) {
            Some(path) => std::fs::read(path),
            None => Ok(self.store.read(key)?.to_vec()),
        }
    }
}

impl LogWriter {
    pub fn epoch(&self) -> &EpochStore {
        &self.epoch
    }

    /// Queues a note for the next [`Self::flush`].
    pub fn push(&mut self, note: &Note) {
        note.append_to(&mut self.pending, self.head.length);
    }

    /// How many bytes of notes are queued.
    pub fn pending_bytes(&self) -> usize {
        self.pending.len()
    }

    /// Appends the queued notes, which closes any gap. After a failure they stay queued.
    /// With `sync` they are safe from a crash of this host, and otherwise only from a kill.
    pub fn flush(&mut self, sync: bool, now: i64) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let key = self.key();
        let mut head =
            LogHead { length: self.head.length + self.pending.len() as u64, has_gap: false, alive: now, ..self.head };
        let failed = self.epoch.store.io_error("write", &key);
        match &mut self.medium {
            Medium::File(file) => {
                file.write_all_at(&self.pending, HEAD_BYTES as u64 + self.head.length).map_err(&failed)?;
                if sync {
                    file.sync_data().map_err(&failed)?;
                }
                file.write_all_at(&head.encode_padded(), 0).map_err(&failed)?;
            }
            Medium::Objects { tail } => {
                let backend = &self.epoch.store.backend;
                let mut new_tail = [&tail[..], &self.pending].concat();
                if new_tail.len() > MAX_TAIL_BYTES {
                    backend
                        .overwrite(&self.epoch.key(&part_name(head.node, head.parts)), &new_tail)
                        .map_err(&failed)?;
                    head.parts += 1;
                    new_tail.clear();
                }
                backend.overwrite(&key, &[&head.encode_padded()[..], &new_tail].concat()).map_err(&failed)?;
                *tail = new_tail;
            }
        }
        self.head = head;
        self.pending = Vec::new();
        Ok(())
    }

    /// Makes all that has been appended safe from a crash of this host.
    pub fn sync(&self) -> Result<()> {
        let Medium::File(file) = &self.medium else { return Ok(()) };
        file.sync_data().map_err(self.epoch.store.io_error("sync", &self.key()))
    }

    /// Records, durably, that the job is going on although the queued notes have not been stored.
    pub fn record_gap(&mut self) -> Result<()> {
        if self.head.has_gap {
            return Ok(());
        }
        self.replace_head(LogHead { has_gap: true, ..self.head })
    }

    /// Records, durably, that the job has run a program whose changes are not announced.
    pub fn record_unseen_program(&mut self) -> Result<()> {
        if self.head.has_unseen_program {
            return Ok(());
        }
        self.replace_head(LogHead { has_unseen_program: true, ..self.head })
    }

    /// Records, durably, that the node is still running.
    pub fn record_alive(&mut self, now: i64) -> Result<()> {
        self.replace_head(LogHead { alive: now, ..self.head })
    }

    /// Records, durably, that the node's notes go on in the epoch `next`.
    pub fn record_next(&mut self, next: Epoch) -> Result<()> {
        self.replace_head(LogHead { next: Some(next), ..self.head })
    }

    fn replace_head(&mut self, head: LogHead) -> Result<()> {
        let key = self.key();
        let written = match &self.medium {
            Medium::File(file) => file.write_all_at(&head.encode_padded(), 0).and_then(|()| file.sync_data()),
            Medium::Objects { tail } => {
                self.epoch.store.backend.overwrite(&key, &[&head.encode_padded()[..], tail].concat())
            }
        };
        written.map_err(self.epoch.store.io_error("write", &key))?;
        self.head = head;
        Ok(())
    }

    fn key(&self) -> String {
        self.epoch.key(&log_name(self.head.node))
    }
}
