//! Deciding which notes a change needs, and what must be kept of a file before the change may be made.

mod keep;
mod operations;

use super::{
    run::UndoRun,
    status::{Found, InodeNumber, inode_key, is_linked_special},
    subject::Subject,
};
use crate::files::ServerClock;
use crate::{
    coordinator::Progress,
    files::{
        identity::FileIdentity,
        ledger::{MIN_APPENDED_BYTES, SharedLedger},
        path::{RealPath, lstat_if_exists},
        policy::ResolvedPolicy,
    },
};
use anyhow::{Error, Result};
use ckpt_abi::changes::Operation;
use ckpt_format::undo::{Before, InodeKey, Intent, Note};
use ckpt_storage::{EpochStore, LogWriter};
use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

/// What is about to happen to one path.
#[derive(Clone, Copy)]
pub enum Change<'a> {
    /// Something is made there.
    Create,
    /// What is there gets this other name, instead or as well.
    NewName(&'a RealPath),
    /// What is there loses the name.
    Remove,
    /// A rollback moves what is there out of the job's reach, and it must not stay linked to that.
    Displace,
    Attributes,
    Append,
    Update,
    Truncate,
    /// A rollback cuts the file to this length.
    Cut(u64),
}

impl Change<'_> {
    fn intent(self) -> Intent {
        match self {
            Self::Create | Self::NewName(_) | Self::Remove | Self::Displace => Intent::Name,
            Self::Attributes => Intent::Attributes,
            Self::Append | Self::Cut(_) => Intent::Append,
            Self::Update | Self::Truncate => Intent::Rewrite,
        }
    }
}

/// What the present epoch's log already says of one file.
#[derive(Default)]
struct NotedInode {
    intents: HashSet<Intent>,
    /// Every checkpoint that could need the file's bytes has them.
    is_in_checkpoints: bool,
    is_linked: bool,
    has_digest: bool,
    /// The bytes have been kept, or need not be.
    has_safe_contents: bool,
}

/// What a checkpoint needs to know of the epoch that it ends.
#[derive(Default)]
pub struct EndedEpoch {
    /// The epoch's folder, if there are other nodes to ask about.
    shared: Option<EpochStore>,
    /// The files that the job has made, or whose former bytes are safe. Once a checkpoint has one, all that need it do.
    secured: HashSet<InodeNumber>,
    /// The files that this node could write other than at their end.
    rewritten: HashSet<InodeKey>,
}

impl EndedEpoch {
    pub fn is_secured(&self, number: InodeNumber) -> bool {
        self.secured.contains(&number)
    }

    /// Whether any node may have changed a large file other than by appending. All nodes must be frozen.
    pub fn was_rewritten(&self, file: InodeKey) -> bool {
        let by_other_node = |epoch: &EpochStore| !matches!(epoch.first(&Subject::Rewritten(file).to_bytes()), Ok(None));
        self.rewritten.contains(&file) || self.shared.as_ref().is_some_and(by_other_node)
    }
}

/// All that is remembered for the length of one epoch.
#[derive(Default)]
struct EpochNotes {
    /// What the job has been about to do to each path.
    paths: HashMap<RealPath, HashSet<Intent>>,
    inodes: HashMap<InodeKey, NotedInode>,
    /// The files that have been made in this epoch, which no checkpoint can need.
    created: HashSet<InodeNumber>,
    ended: EndedEpoch,
    /// The large files among `ended.rewritten` that other nodes have yet to be told of.
    unpublished: Vec<InodeKey>,
    /// What the notes since the last flush were the first of, on this node.
    subjects: Vec<Vec<u8>>,
}

/// Writes one node's notes.
pub struct Recorder {
    policy: ResolvedPolicy,
    ledger: SharedLedger,
    /// This is `None` until a run has begun. Until then changes are only marked in the ledger.
    log: Option<(UndoRun, LogWriter)>,
    /// The prefix is on a network file system, so a note is not safe from this host's end until it is synced.
    syncs_each_note: bool,
    notes: EpochNotes,
    /// The job has opened a file for rewriting that it has not made in the same epoch, or has changed its name.
    has_changed_found_file: bool,
    /// Why something could not be read or kept, until the caller takes it.
    failure: Option<Error>,
}

impl Recorder {
    pub fn new(policy: ResolvedPolicy, ledger: SharedLedger) -> Self {
        Self {
            policy,
            ledger,
            log: None,
            syncs_each_note: false,
            notes: EpochNotes::default(),
            has_changed_found_file: false,
            failure: None,
        }
    }

    /// Goes on in a new log. Returns what the last epoch has found out, and its log.
    pub fn begin_epoch(&mut self, run: UndoRun, log: LogWriter) -> (EndedEpoch, Option<LogWriter>) {
        let is_on_network = |prefix: &Path| !FileIdentity::of_folder(prefix).is_ok_and(|prefix| prefix.disk.is_some());
        self.syncs_each_note = log.epoch().prefix_folder().is_some_and(is_on_network);
        let old_log = self.log.replace((run, log)).map(|(_, log)| log);
        let mut ended = std::mem::take(&mut self.notes).ended;
        ended.shared = old_log.as_ref().filter(|_| run.has_peers).map(|log| log.epoch().clone());
        (ended, old_log)
    }

    pub fn log(&mut self) -> Option<&mut LogWriter> {
        self.log.as_mut().map(|(_, log)| log)
    }

    /// Whether the job may be rolled back to its launch, which would put back a file that it found there.
    pub fn may_restore_files_of_launch(&self) -> bool {
        self.has_changed_found_file && self.log.as_ref().is_some_and(|(run, _)| run.starts_at_launch)
    }

    pub fn take_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }

    /// Records that the job has just made a file.
    pub fn add_created(&mut self, number: InodeNumber) {
        self.notes.created.insert(number);
        self.notes.ended.secured.insert(number);
    }

    /// Records that the job can write anywhere in a file of this length.
    pub fn add_rewritten(&mut self, file: InodeKey, length: u64) {
        if length >= MIN_APPENDED_BYTES && self.notes.ended.rewritten.insert(file) {
            self.notes.unpublished.push(file);
        }
    }

    /// Lets the other nodes see which files this one has rewritten, for [`EndedEpoch::was_rewritten`].
    pub fn publish_rewritten(&mut self) -> Result<()> {
        if let Some((run, log)) = self.log.as_ref().filter(|(run, _)| run.has_peers) {
            for &file in &self.notes.unpublished {
                log.epoch().record_first(&Subject::Rewritten(file).to_bytes(), &run.node.to_string())?;
            }
        }
        self.notes.unpublished.clear();
        Ok(())
    }

    /// Notes that nothing is at `path`, unless it has a note already.
    pub fn note_absent(&mut self, path: &RealPath, progress: &dyn Progress) {
        if self.policy.covers(path) {
            self.note_found(path, Ok(None), Change::Create, progress);
        }
    }

    /// Notes one path, if the log does not say enough of it yet. Returns the file that it has found there.
    pub fn note(&mut self, path: &RealPath, change: Change, progress: &dyn Progress) -> Option<InodeNumber> {
        if !self.policy.covers(path) {
            return None;
        }
        let found = Found::at(path);
        let number = found.as_ref().ok().and_then(|found| Some(found.as_ref()?.number));
        self.note_found(path, found, change, progress);
        number
    }

    /// Notes a change that a rollback makes to the file which the log keeps at `link`, and which was once at `name`.
    pub fn note_kept_file(&mut self, link: &RealPath, name: &RealPath, change: Change, progress: &dyn Progress) {
        self.note_nameless(Found::at(link), name, change, progress);
    }

    /// Notes an operation on the file that a process has open as `link` in `/proc`, and that has lost its name.
    pub fn note_unlinked_file(&mut self, operation: Operation, link: &Path, name: &RealPath, progress: &dyn Progress) {
        let change = if operation == Operation::Attributes { Change::Attributes } else { Change::Truncate };
        self.note_nameless(Found::unlinked(link, name), name, change, progress);
    }

    fn note_nameless(
        &mut self,
        found: Result<Option<Found>>,
        name: &RealPath,
        change: Change,
        progress: &dyn Progress,
    ) {
        match found {
            Ok(Some(found)) if self.policy.covers(name) && self.may_be_needed(&found) => {
                let before = Before::Present(Box::new(found.status.clone()));
                let mut note = Note { is_of_kept_file: true, ..blank_note(name, change.intent(), before) };
                if self.note_inode(name, &found, change, &mut note, progress) {
                    self.push(note);
                }
            }
            Ok(_) => {}
            Err(error) => self.failure = Some(error.context(format!("cannot look at the file that was at {name}"))),
        }
    }

    /// Notes the key that the file at `path` has now, if earlier notes and checkpoints know it by others.
    pub fn note_new_key(&mut self, path: &RealPath, mut former_keys: Vec<InodeKey>) -> Result<()> {
        let Some(metadata) = lstat_if_exists(path)? else { return Ok(()) };
        let key = inode_key(path, &metadata)?;
        former_keys.retain(|&former| former != key);
        if let Some(found) = (!former_keys.is_empty()).then(|| Found::at(path)).transpose()?.flatten() {
            let before = Before::Present(Box::new(found.status));
            self.push(Note { is_of_kept_file: true, former_keys, ..blank_note(path, Intent::Name, before) });
        }
        Ok(())
    }

    /// Whether this is a regular file that a checkpoint may have had.
    fn may_be_needed(&self, found: &Found) -> bool {
        found.status.mode & libc::S_IFMT == libc::S_IFREG && !self.notes.created.contains(&found.number)
    }

    fn note_found(&mut self, path: &RealPath, found: Result<Option<Found>>, change: Change, progress: &dyn Progress) {
        progress.advance(0);
        let before = match &found {
            Ok(Some(found)) => Before::Present(Box::new(found.status.clone())),
            Ok(None) => Before::Absent,
            Err(_) => Before::Unknown,
        };
        let intents = self.notes.paths.entry(path.clone()).or_default();
        let is_first = intents.is_empty();
        let mut is_news = intents.insert(change.intent());
        if is_first {
            self.ledger.lock().mark_changed_by_job(path, &before);
            self.notes.subjects.push(Subject::Path(path).to_bytes());
        }
        let mut note = blank_note(path, change.intent(), before);
        match found {
            Ok(Some(found)) if self.may_be_needed(&found) => {
                is_news |= self.note_inode(path, &found, change, &mut note, progress);
            }
            Ok(Some(found)) if is_news && is_linked_special(&found.status) => {
                self.notes.subjects.push(Subject::Inode(found.status.key).to_bytes());
                note.is_linked = self.keep_special(path, &found.status);
            }
            Ok(_) => {}
            Err(error) => {
                self.failure = Some(error.context(format!("cannot look at {path}")));
                is_news = true;
            }
        }
        if is_news {
            self.push(note);
        }
    }

    fn push(&mut self, note: Note) {
        if let Some(log) = self.log() {
            log.push(&note);
        }
    }

    /// Adds to `note` what a change means for a file that a checkpoint may need. Returns whether any of it is new.
    fn note_inode(
        &mut self,
        path: &RealPath,
        found: &Found,
        change: Change,
        note: &mut Note,
        progress: &dyn Progress,
    ) -> bool {
        let status = &found.status;
        let mut inode = self.notes.inodes.remove(&status.key).unwrap_or_default();
        if inode.intents.is_empty() {
            inode.is_in_checkpoints = self.ledger.lock().is_in_checkpoints(path, status);
            self.notes.subjects.push(Subject::Inode(status.key).to_bytes());
        }
        let is_new_intent = inode.intents.insert(note.intent);
        self.has_changed_found_file |= matches!(note.intent, Intent::Name | Intent::Rewrite);
        // A new file may get the number of one that is removed.
        if matches!(change, Change::Update | Change::Truncate | Change::Remove) {
            self.add_rewritten(status.key, status.length);
        }
        if let Change::NewName(name) = change {
            note.new_name = Some(name.clone().into());
        }
        note.is_linked = self.keep_by_link(path, status, change, &mut inode);
        note.contents = self.keep_contents(path, found, change, &mut inode, progress);
        if note.contents.is_some() {
            self.notes.subjects.push(Subject::Contents(status.key).to_bytes());
        }
        if inode.is_in_checkpoints || inode.has_safe_contents {
            self.notes.ended.secured.insert(found.number);
        }
        self.notes.inodes.insert(status.key, inode);
        is_new_intent || note.new_name.is_some() || note.is_linked || note.contents.is_some()
    }

    /// Stores the notes. Once this has succeeded, the changes may be made.
    pub fn flush(&mut self) -> Result<()> {
        let subjects = std::mem::take(&mut self.notes.subjects);
        let Some((run, log)) = &mut self.log else { return Ok(()) };
        log.flush(self.syncs_each_note, super::now())?;
        // Whichever node gets here first has looked at the path before any node could change it.
        for subject in subjects.iter().filter(|_| run.has_peers) {
            if let Err(error) = log.epoch().record_first(subject, &run.node.to_string()) {
                tracing::debug!("{error}; the hosts' clocks will decide which note is first");
            }
        }
        Ok(())
    }
}

fn blank_note(path: &RealPath, intent: Intent, before: Before) -> Note {
    // A rollback compares only the times of what was there.
    let clock = if before == Before::Absent { ServerClock::default() } else { ServerClock::at(path) };
    Note {
        path: path.clone().into(),
        is_of_kept_file: false,
        time: super::now(),
        clock_lead: clock.lead,
        intent,
        before,
        contents: None,
        is_linked: false,
        former_keys: Vec::new(),
        new_name: None,
    }
}
