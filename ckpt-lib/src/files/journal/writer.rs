//! Making the journal's entries, and appending them to the store.

use crate::files::ServerClock;
use crate::files::{
    contents,
    identity::FileIdentity,
    path::RealPath,
    state::{Contents, FileStamp, FileState, PathState},
};
use anyhow::Result;
use ckpt_abi::written::{Change, Entry};
use ckpt_format::journal::{JournalEntry, contents_note, entries_note};
use ckpt_storage::Store;
use sha2::{Digest, Sha256};
use std::{collections::HashSet, fs::File, io::Read, os::unix::fs::MetadataExt};

/// The job waits while a file is copied, so no larger file is copied.
const MAX_FILE_BYTES: u64 = 16 << 20;
/// One run of a node copies at most this much.
const MAX_RUN_BYTES: u64 = 256 << 20;
/// Each copy waits for the disk, so even a tiny file counts for this much of [`MAX_RUN_BYTES`].
const MIN_COUNTED_BYTES: u64 = 32 << 10;

/// Writes the journal of one run of a node.
pub struct JournalWriter {
    store: Store,
    journal_id: u64,
    /// The value of `--ckpoint-file-limit`.
    size_limit: u64,
    /// The paths that the job has changed already, whose former state is therefore gone.
    already_changed: HashSet<RealPath>,
    /// The name of the note that this run appends to, once it has been chosen.
    note_name: Option<String>,
    /// How much of [`MAX_RUN_BYTES`] is left.
    copy_budget: u64,
    /// Encoded entries that the store has not yet taken.
    pending: Vec<u8>,
    /// Whether the user has been warned since the store last took entries.
    has_warned: bool,
}

impl JournalWriter {
    pub fn new(store: Store, journal_id: u64, size_limit: u64) -> Self {
        Self {
            store,
            journal_id,
            size_limit,
            already_changed: HashSet::new(),
            note_name: None,
            copy_budget: MAX_RUN_BYTES,
            pending: Vec::new(),
            has_warned: false,
        }
    }

    /// Records that the job changed `path` before this writer began.
    pub fn mark_already_changed(&mut self, path: RealPath) {
        self.already_changed.insert(path);
    }

    /// Describes a `change` that the job is about to make to `path`. If it is the first, this reads the path's state
    /// and copies its contents. `last_freeze` serves as the entry's time where no file has a better one.
    pub fn make_entry(&mut self, path: RealPath, change: &Entry, last_freeze: i64) -> JournalEntry {
        let moves = change.change == Change::MoveFolder;
        let mut since = last_freeze;
        let mut changed_meanwhile = false;
        let is_first_change = self.already_changed.insert(path.clone());
        let before = match (is_first_change, change.existed) {
            (false, _) => Ok(None),
            (true, false) => Ok(Some(PathState::Absent { whole: moves })),
            (true, true) => PathState::read(&path, false, || {
                let file = contents::open(&path)?;
                let saved = self.save_file(&file)?;
                // Another node may have let its process change the file meanwhile. That node's entry is then earlier.
                let stamp_after = FileStamp::uncached(&file)?;
                since = stamp_after.ctime_nanoseconds();
                changed_meanwhile = !stamp_after.has_same_length_and_mtime(&saved.stamp);
                Ok(saved)
            }),
        };
        JournalEntry {
            path: path.into(),
            unsure: changed_meanwhile || before.is_err(),
            before: before.unwrap_or_default().map(Into::into),
            since,
            appends: change.change == Change::Append,
            replaces: moves || change.change == Change::Replace,
            moves,
        }
    }

    /// Describes a regular file, and copies its contents to the store if they are within the limits.
    fn save_file(&mut self, file: &File) -> Result<FileState> {
        let metadata = file.metadata()?;
        let stamp = FileStamp::of(&metadata);
        let mut state = FileState {
            mode: metadata.mode(),
            stamp,
            steady: true,
            place: FileIdentity::of(file)?,
            contents: Contents::Unsaved { only_appended: true, tail: contents::tail(file, stamp.length)? },
        };
        if stamp.length > MAX_FILE_BYTES.min(self.size_limit) || stamp.length >= self.copy_budget {
            return Ok(state);
        }
        let mut bytes = Vec::new();
        file.take(stamp.length).read_to_end(&mut bytes)?;
        state.stamp.length = bytes.len() as u64;
        self.copy_budget = self.copy_budget.saturating_sub(state.stamp.length.max(MIN_COUNTED_BYTES));
        let sha256 = Sha256::digest(&bytes).into();
        match self.store.put_note(&contents_note(self.journal_id, &sha256), &bytes) {
            Ok(()) => {
                state.contents = Contents::Note(sha256);
                // The job writes straight after, perhaps within the same tick of the file system's clock.
                state.steady = stamp.time_until_next_tick(ServerClock::of(file)?).is_zero();
            }
            Err(error) => self.warn_once(&error.to_string()),
        }
        Ok(state)
    }

    /// Queues an entry for the next [`Self::flush`].
    pub fn push(&mut self, entry: &JournalEntry) {
        entry.append_to(&mut self.pending);
    }

    pub fn has_pending_entries(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Appends the queued entries to the store. After a failure they stay queued.
    pub fn flush(&mut self) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        // A failure may leave half an entry at the note's end, so the name is kept only after a success.
        let name = match self.note_name.take() {
            Some(name) => name,
            None => self.first_unused_note_name()?,
        };
        self.store.append_note(&name, &self.pending)?;
        self.note_name = Some(name);
        self.pending = Vec::new();
        self.has_warned = false;
        Ok(())
    }

    fn first_unused_note_name(&self) -> Result<String> {
        let mut run = 0;
        loop {
            let name = entries_note(self.journal_id, run);
            if self.store.note(&name)?.is_none_or(|entries| entries.is_empty()) {
                return Ok(name);
            }
            run += 1;
        }
    }

    /// Warns the user at once, as whatever has gone wrong may well end the job before its next checkpoint.
    pub fn warn_once(&mut self, cause: &str) {
        if !self.has_warned {
            self.has_warned = true;
            tracing::warn!(
                "cannot note the files that the job changes, so a restart may not roll all of them back: {cause}"
            );
        }
    }
}
