//! Turning one node's image and undo log into claims.

use super::{
    claim::{Claim, ContentsClaim, Evidence, NoteEvidence},
    tree::FolderIdentities,
};
use anyhow::{Context, Result};
use ckpt_abi::message::NodeId;
use ckpt_format::{
    files::{FileDetails, WriteAccess},
    undo::{Before, EpochStart, InodeKey, Intent, KeptContents, LogHead, Note, Status},
};
use ckpt_lib::files::{
    Contents, FileState, PathState, RealPath, journal, kernel_id,
    record::FilesRecord,
    restore::{BytesPlace, SavedBytes},
};
use ckpt_storage::{Log, Store};
use std::{
    collections::HashMap,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

/// Some file systems count whole seconds, so only a file that has been unchanged for longer shows every later write.
const COARSEST_TICK_NANOSECONDS: i64 = 1_100_000_000;

/// Makes one node's claims.
pub struct Sources<'a> {
    record: &'a FilesRecord,
    node: NodeId,
    pub folders: FolderIdentities,
    /// The folders that are never touched.
    excluded: Vec<PathBuf>,
    is_prefix: HashMap<PathBuf, bool>,
    pub claims: Vec<Claim>,
    /// The copies that [`ContentsClaim::Saved`] refers to.
    pub copies: Vec<SavedBytes>,
}

impl<'a> Sources<'a> {
    pub fn new(record: &'a FilesRecord, store: &Store, node: NodeId) -> Self {
        // The prefix may have been moved to where the job had files.
        let prefix = store.location().directory().and_then(|prefix| prefix.canonicalize().ok());
        let excluded = record.excluded.iter().map(|folder| folder.to_path_buf()).chain(prefix).collect();
        let folders = FolderIdentities::default();
        Self { record, node, folders, excluded, is_prefix: HashMap::new(), claims: Vec::new(), copies: Vec::new() }
    }

    pub fn excluded(&self) -> &[PathBuf] {
        &self.excluded
    }

    pub fn add_outputs(&mut self) -> Result<()> {
        for (path, state) in &self.record.outputs {
            if !self.is_in_a_prefix(path) {
                let place = if let PathState::File(file) = state { Some(file.place) } else { None };
                let access = self.details(path).map_or(WriteAccess::None, |details| details.access);
                self.add_state(path, state, Evidence::Output { access, place })?;
            }
        }
        Ok(())
    }

    pub fn add_input(&mut self, path: &RealPath, file: &FileState) -> Result<()> {
        self.add_state(path, &PathState::File(file.clone()), Evidence::Input)
    }

    pub fn details(&self, path: &Path) -> Option<FileDetails> {
        self.record.undo.as_ref()?.files.get(path).copied()
    }

    /// Release 0.1.0 saved other jobs' prefixes with a folder of `--ckpoint-save`.
    fn is_in_a_prefix(&mut self, path: &Path) -> bool {
        let mut is_prefix =
            |folder: &Path| *self.is_prefix.entry(folder.into()).or_insert_with(|| Store::is_prefix(folder));
        self.record.undo.is_none() && path.ancestors().any(&mut is_prefix)
    }

    /// Adds the notes of one log. A node that is no longer part of the job may have had other disks than this one.
    pub fn add_log(&mut self, Log { head, notes }: Log) -> Result<()> {
        // A later run's files may have been copied or put back before it began, and so be newer than the checkpoint.
        let running_since = match &self.record.undo {
            Some(undo) if undo.epoch.run == head.epoch.run => Some(undo.time),
            _ => notes.first().map(|note| note.time).filter(|_| head.epoch.start != EpochStart::Rollback),
        };
        for (index, mut note) in notes.into_iter().enumerate() {
            if running_since.is_some_and(|since| removes_new_signal_file(&note, since)) {
                note.before = Before::Absent;
                note.is_linked = false;
            }
            let claim = self.claim_from_note(&head, index, note).context("the undo log is not sound")?;
            if head.node == self.node || head.kernel == kernel_id() || claim.folder.disk.is_none() {
                self.push(claim);
            }
        }
        Ok(())
    }

    fn claim_from_note(&mut self, head: &LogHead, index: usize, note: Note) -> Result<Claim> {
        let Note {
            path,
            is_of_kept_file,
            time,
            clock_lead,
            intent,
            before,
            contents,
            is_linked,
            former_keys,
            new_name,
        } = note;
        let path = RealPath::try_from(path)?;
        let new_name = new_name.map(RealPath::try_from).transpose()?;
        let status = if let Before::Present(status) = &before { Some(status) } else { None };
        let length = status.map_or(0, |status| status.length);
        let contents = contents.map(|contents| match contents {
            KeptContents::Inline(bytes) => {
                self.add_copy(SavedBytes { length, place: BytesPlace::Inline(bytes.into_vec()) })
            }
            KeptContents::Image(image) => {
                self.add_copy(SavedBytes { length, place: BytesPlace::Kept(head.epoch, image) })
            }
            KeptContents::Digest(digest) => ContentsClaim::Digest(digest),
            KeptContents::CutTo(length) => ContentsClaim::CutTo(length),
            KeptContents::InCheckpoints | KeptContents::Lost => ContentsClaim::Unknown,
        });
        let server_time = time.saturating_add(clock_lead);
        let is_steady = status
            .is_some_and(|status| server_time.saturating_sub(nanoseconds(status.changed)) > COARSEST_TICK_NANOSECONDS);
        let place = (head.node, index);
        let evidence = Evidence::Note(NoteEvidence {
            epoch: Some(head.epoch),
            place,
            time,
            intent,
            is_linked,
            new_name,
            is_of_kept_file,
        });
        let evidence =
            if former_keys.is_empty() { evidence } else { Evidence::NewKey { epoch: head.epoch, former_keys } };
        let folder = self.folders.above(&path)?;
        Ok(Claim {
            path,
            node: self.node,
            folder,
            evidence,
            state: before,
            has_key: true,
            is_steady,
            is_whole: false,
            contents,
        })
    }

    /// Adds the journal of a job that release 0.1.0 launched. It has one entry for a path, however often that changed.
    pub fn add_journal(&mut self, store: &Store) -> Result<()> {
        for (path, history) in journal::read(store, self.record.journal_id)? {
            let intent = match (history.replaced, history.only_appended) {
                (true, _) => Intent::Name,
                (false, true) => Intent::Append,
                (false, false) => Intent::Rewrite,
            };
            let place = (self.node, 0);
            let note = NoteEvidence {
                epoch: None,
                place,
                time: history.since,
                intent,
                is_linked: false,
                new_name: None,
                is_of_kept_file: false,
            };
            let mut claim = match history.before.filter(|_| !history.unsure) {
                Some(state) => self.claim_from_state(&path, &state, Evidence::Note(note))?,
                None if history.unsure => self.blank_claim(&path, Evidence::Note(note))?,
                None => self.blank_claim(&path, Evidence::NoFormerState(intent))?,
            };
            claim.is_whole |= history.moved;
            if !history.only_appended {
                claim.contents.get_or_insert(ContentsClaim::Unknown);
            }
            self.push(claim);
        }
        Ok(())
    }

    fn add_state(&mut self, path: &RealPath, state: &PathState, evidence: Evidence) -> Result<()> {
        let claim = self.claim_from_state(path, state, evidence)?;
        self.push(claim);
        Ok(())
    }

    fn blank_claim(&mut self, path: &RealPath, evidence: Evidence) -> Result<Claim> {
        Ok(Claim {
            path: path.clone(),
            node: self.node,
            folder: self.folders.above(path)?,
            evidence,
            state: Before::Unknown,
            has_key: false,
            is_steady: true,
            is_whole: false,
            contents: None,
        })
    }

    fn claim_from_state(&mut self, path: &RealPath, state: &PathState, evidence: Evidence) -> Result<Claim> {
        let mut claim = self.blank_claim(path, evidence)?;
        claim.is_whole = matches!(state, PathState::Absent { whole: true } | PathState::Folder { whole: true, .. });
        let status = match state {
            PathState::Absent { .. } => return Ok(Claim { state: Before::Absent, ..claim }),
            PathState::HardLink(_) => return Ok(claim),
            PathState::Folder { mode, .. } | PathState::Fifo { mode } => bare_status(*mode),
            PathState::Symlink(target) => {
                Status { target: Some(target.as_bytes().to_vec().into()), ..bare_status(libc::S_IFLNK) }
            }
            PathState::File(file) => self.describe_file(file, &mut claim),
        };
        Ok(Claim { state: Before::Present(Box::new(status)), ..claim })
    }

    fn describe_file(&mut self, file: &FileState, claim: &mut Claim) -> Status {
        let details = self.details(&claim.path);
        let mut status = Status {
            key: details.map_or(InodeKey { volume: 0, inode: file.stamp.inode, born: 0 }, |details| details.key),
            links: details.map_or(1, |details| details.links),
            length: file.stamp.length,
            modified: file.stamp.modified,
            changed: file.stamp.changed,
            ..bare_status(file.mode)
        };
        claim.has_key = details.is_some();
        claim.is_whole = details.is_some_and(|details| details.is_named_by_user);
        claim.is_steady = file.steady;
        claim.contents = SavedBytes::of(file).map(|copy| self.add_copy(copy));
        if let Contents::Unsaved { only_appended, tail } = file.contents {
            status.tail_sha256 = Some(tail);
            let may_be_rewritten = details.map_or(!only_appended, |details| details.access == WriteAccess::Anywhere);
            let digest = details.and_then(|details| details.digest);
            claim.contents = digest.map(ContentsClaim::Digest).or(may_be_rewritten.then_some(ContentsClaim::Unknown));
        }
        status
    }

    fn add_copy(&mut self, copy: SavedBytes) -> ContentsClaim {
        self.copies.push(copy);
        ContentsClaim::Saved(self.copies.len() - 1)
    }

    /// Drops a claim inside an excluded folder, and one that would replace a folder above it.
    fn push(&mut self, claim: Claim) {
        let touches = |folder: &PathBuf| {
            claim.path.starts_with(folder) || (folder.starts_with(&claim.path) && !claim.is_folder())
        };
        if !self.excluded.iter().any(touches) {
            self.claims.push(claim);
        }
    }
}

/// Returns the status of something of which only the mode is known.
fn bare_status(mode: u32) -> Status {
    Status {
        key: InodeKey { volume: 0, inode: 0, born: 0 },
        mode,
        links: 1,
        length: 0,
        accessed: (0, 0),
        modified: (0, 0),
        changed: (0, 0),
        target: None,
        tail_sha256: None,
    }
}

fn nanoseconds((seconds, nanoseconds): (i64, i64)) -> i64 {
    seconds.saturating_mul(1_000_000_000).saturating_add(nanoseconds)
}

/// Whether `note` is of the removal of an empty file that was made after `since`, as users make one to stop a program.
///
/// It was not there at the checkpoint, and would stop the job again after every restart. A file with bytes in it may be
/// an input that the job has consumed, and is put back.
fn removes_new_signal_file(note: &Note, since: i64) -> bool {
    let Before::Present(status) = &note.before else { return false };
    let is_empty_file = status.mode & libc::S_IFMT == libc::S_IFREG && status.length == 0 && status.links == 1;
    let is_removal = note.intent == Intent::Name && note.new_name.is_none() && note.former_keys.is_empty();
    let is_gone = || Path::new(OsStr::from_bytes(&note.path)).symlink_metadata().is_err();
    // A server's lead is measured from a stamp that may be cut to whole seconds.
    let greatest_lead = if note.clock_lead == 0 { 0 } else { note.clock_lead.saturating_add(1_000_000_000) };
    let is_new = status.key.born != 0 && status.key.born > since.saturating_add(greatest_lead);
    is_empty_file && is_new && is_removal && !note.is_of_kept_file && is_gone()
}
