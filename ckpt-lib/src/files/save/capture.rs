//! Copying the job's files while it is frozen, and storing them once it runs on.

use super::{
    buffer::{ChunkBuffer, store_chunk},
    inventory::{InputUse, Inventory, NamelessUse},
    unheld::UnheldChunks,
};
use crate::{
    coordinator::{Coordinator, Progress},
    files::{
        contents,
        identity::FileIdentity,
        ledger::{Examined, LedgerEntry, SharedLedger},
        named_copy,
        path::{RealPath, is_system_path},
        policy::ResolvedPolicy,
        record::{FilesRecord, InputFile, NamelessFile, UndoPosition},
        server_clock::ServerClock,
        state::{Contents, FileStamp, FileState, PathState},
        undo::{EndedEpoch, folder_on_device, inode_key},
    },
    resource::MemoryBudget,
};
use anyhow::{Context, Result, ensure};
use ckpt_abi::paths::{JOB_ROOT, PRELOAD, SCRATCH, SHM, WORK};
use ckpt_format::{
    files::{FileDetails, ShmSegment, WriteAccess},
    undo::InodeKey,
};
use ckpt_storage::{CHUNK_BYTES, ImageWriter};
use std::{
    collections::{HashMap, HashSet},
    fs::{File, Metadata},
    ops::Range,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};
use walkdir::WalkDir;

/// Data that the job only reads is still copied in the pause if it is no larger than this, since the job may go on
/// to rewrite it. An unlinked file of this size comes back in memory, unless it is writable.
const SMALL_FILE_BYTES: u64 = 1 << 20;

/// A node that has no buffer stores this much of a file without asking whether another does.
const MIN_CLAIMED_BYTES: u64 = 64 << 10;

/// A mapped input that was written less than this long ago counts as one that others keep writing.
const RECENT_WRITE: Duration = Duration::from_secs(60);

/// When a file's bytes are read.
#[derive(Clone, Copy, PartialEq)]
pub enum ReadTime<'a> {
    /// They are read in the pause, but for the first `length`, which the previous checkpoint has in `stream`.
    InPauseIfAppended { stream: &'a str, length: u64 },
    /// They are read in the pause, whatever the file's stamp says.
    InPause,
    /// They are read in the pause, unless the previous checkpoint has them.
    InPauseIfChanged,
    /// They are read while the job runs on, unless the previous checkpoint has them.
    AfterPauseIfChanged,
}

/// A file that is read after the pause.
struct DeferredFile {
    stream: String,
    file: File,
    /// The stamp that the file had in the pause.
    stamp: FileStamp,
    /// It may well change while it is read, so other nodes must not rely on this one for its bytes.
    is_busy: bool,
}

/// All that a checkpoint still has to store of one node's files.
#[derive(Default)]
pub struct CapturedFiles {
    record: FilesRecord,
    chunks: ChunkBuffer,
    deferred: Vec<DeferredFile>,
    /// The outputs that the pause has looked at.
    examined: Examined,
    /// The source of all other outputs.
    ledger: SharedLedger,
}

impl CapturedFiles {
    /// Writes the contents, and the record with the `ipc` resource's `segments` in it, while the job runs on.
    /// The names of the streams start with `files/`.
    pub fn store(mut self, segments: Vec<ShmSegment>, image: &ImageWriter, progress: &dyn Progress) -> Result<()> {
        self.chunks.store(image, progress)?;
        store_deferred(&self.deferred, image, progress)?;
        for DeferredFile { stream, file, stamp, .. } in self.deferred {
            if !FileStamp::uncached(&file)?.has_same_length_and_mtime(&stamp) {
                // What was read is a mixture of old and new bytes. A restart will see that the file has changed.
                let mixture = Contents::Stream(stream);
                for input in self.record.inputs.values_mut().filter(|input| input.file.contents == mixture) {
                    input.file.contents = Contents::Unsaved { only_appended: false, tail: [0; 32] };
                }
            }
        }
        let carried = self.ledger.carry_over(&self.examined, image, progress)?;
        let examined = self.examined.into_iter().filter_map(|(path, entry)| Some((path, entry?)));
        for (path, LedgerEntry { state, details, .. }) in examined.chain(carried) {
            if let Some((undo, details)) = self.record.undo.as_mut().zip(details) {
                undo.files.insert(path.clone(), details);
            }
            self.record.outputs.insert(path, state);
        }
        self.record.write(segments, image)
    }
}

fn store_deferred(files: &[DeferredFile], image: &ImageWriter, progress: &dyn Progress) -> Result<()> {
    let shared = UnheldChunks::new(image, progress);
    for DeferredFile { stream, file, stamp, is_busy } in files {
        contents::read_chunks(file, 0..stamp.length, |offset, bytes| match image.shares_chunks() && !is_busy {
            true => shared.add(stream, file, offset, &bytes),
            false => store_chunk(image, stream, offset, &bytes, progress),
        })?;
    }
    shared.store()
}

/// Where the changes that follow a checkpoint are noted.
pub enum ChangeLog {
    /// The undo log goes on at this position. The checkpoint has ended the epoch before it.
    Undo(UndoPosition, Box<EndedEpoch>),
    /// The journal with this id, for a job that release 0.1.0 launched.
    Journal(u64),
}

/// Builds a [`CapturedFiles`] while the job is frozen. `outputs.rs` has its methods for the files that the job changes.
pub struct Capturer<'a> {
    pub image: &'a ImageWriter,
    pub budget: &'a MemoryBudget,
    pub policy: &'a ResolvedPolicy,
    pub coordinator: &'a dyn Coordinator,
    pub ledger: &'a SharedLedger,
    pub change_log: ChangeLog,
    /// When the job was launched or restarted.
    pub started: SystemTime,
    /// The ledger is as the last checkpoint has stored it, and only one epoch has passed since.
    pub follows_last_checkpoint: bool,
    /// The streams that have been started. A file with several names is stored once.
    pub streams: HashSet<String>,
    pub captured: CapturedFiles,
}

impl Capturer<'_> {
    pub fn capture(mut self, inventory: Inventory) -> Result<CapturedFiles> {
        let mut record = FilesRecord { excluded: self.policy.excluded.clone(), ..FilesRecord::default() };
        match &self.change_log {
            ChangeLog::Undo(position, _) => record.undo = Some(position.clone()),
            ChangeLog::Journal(id) => record.journal_id = *id,
        }
        self.save_private_shm(&mut record).context("cannot save the job's /dev/shm")?;
        let mut examined = self.save_outputs(inventory.outputs)?;
        for (path, input) in &inventory.inputs {
            let is_open_data = input.has_descriptor && !input.is_code;
            let is_temporary = inventory.temporary_folders.iter().any(|folder| path.starts_with(folder));
            let (file, details) = self.save_input(path, input).with_context(|| format!("cannot save {path}"))?;
            if input.is_mapped && !input.is_code && self.has_just_changed(ServerClock::at(path), &file.stamp) {
                record.written_by_others.push(path.clone());
            }
            record.inputs.insert(path.clone(), InputFile { file, put_back: is_open_data || is_temporary });
            if let Some(undo) = &mut record.undo {
                undo.files.insert(path.clone(), details);
            }
        }
        for (criu_name, nameless) in inventory.nameless {
            if let (Some(undo), NamelessUse::Unlinked { former_path, file, .. }) = (&mut record.undo, &nameless)
                && let Some(key) = key_of_unlinked(former_path, file)?
            {
                undo.unlinked.insert(criu_name.clone(), key);
            }
            record.nameless.insert(criu_name, self.save_nameless(nameless)?);
        }
        let inputs_to_put_back = record.inputs.iter().filter(|(_, input)| input.put_back);
        let folders =
            inventory.required_folders.iter().chain(&inventory.temporary_folders).map(|folder| folder.as_path());
        self.add_folders(&mut examined, folders.chain(inputs_to_put_back.filter_map(|(path, _)| path.parent())));
        record.required_folders =
            inventory.required_folders.iter().filter_map(|folder| RealPath::new(folder).ok()).collect();
        record.locks = inventory.locks.into_iter().collect();
        if record.undo.is_some() {
            self.ledger.lock().update(&examined);
        }
        Ok(CapturedFiles { record, examined, ledger: self.ledger.clone(), ..self.captured })
    }

    /// Whether a file was written in the last moments, and since the job began to run.
    fn has_just_changed(&self, clock: ServerClock, stamp: &FileStamp) -> bool {
        let modified = UNIX_EPOCH + Duration::from_nanos(clock.to_local(stamp.modified).max(0) as u64);
        // A server's lead is measured a little short, so the time may lie just ahead.
        let age = modified.elapsed().unwrap_or_else(|ahead| ahead.duration());
        modified > self.started && age < RECENT_WRITE
    }

    fn save_private_shm(&mut self, record: &mut FilesRecord) -> Result<()> {
        let proxy_files = [Path::new(WORK), Path::new(ckpt_abi::addresses::TABLE)];
        let entries = WalkDir::new(SHM).min_depth(1).sort_by_file_name().into_iter();
        let mut first_name_of_inode: HashMap<u64, RealPath> = HashMap::new();
        for entry in entries.filter_entry(|entry| !proxy_files.contains(&entry.path())) {
            let entry = entry?;
            let path = RealPath::new(entry.path())?;
            let metadata = entry.metadata()?;
            if metadata.is_file() && metadata.nlink() > 1 {
                let first_name = first_name_of_inode.entry(metadata.ino()).or_insert_with(|| path.clone());
                if *first_name != path {
                    record.private_shm.insert(path, PathState::HardLink(first_name.clone()));
                    continue;
                }
            }
            let time = if never_changes(&path, &metadata) { ReadTime::AfterPauseIfChanged } else { ReadTime::InPause };
            if let Some(state) = PathState::read(&path, false, || self.save_file(contents::open(&path)?, time))? {
                record.private_shm.insert(path, state);
            }
        }
        Ok(())
    }

    fn save_input(&mut self, path: &Path, input: &InputUse) -> Result<(FileState, FileDetails)> {
        let file = contents::open(path)?;
        let metadata = file.metadata()?;
        ensure!(metadata.ino() == input.inode, "it was replaced during this checkpoint; the next one will not mind");
        let details = file_details(path, &metadata, WriteAccess::None)?;
        if !input.is_code && metadata.len() > self.policy.size_limit {
            return Ok((state_without_contents(&file, false)?, details));
        }
        let is_small_data = !input.is_code && metadata.len() <= SMALL_FILE_BYTES;
        let time = if is_small_data { ReadTime::InPauseIfChanged } else { ReadTime::AfterPauseIfChanged };
        Ok((self.save_file(file, time)?, details))
    }

    fn save_nameless(&mut self, nameless: NamelessUse) -> Result<NamelessFile> {
        match nameless {
            NamelessUse::HardLinked(path) => Ok(NamelessFile::Alias(RealPath::new(path)?)),
            NamelessUse::Unlinked { former_path, file, writable, is_program } => {
                let time = if is_program { ReadTime::AfterPauseIfChanged } else { ReadTime::InPause };
                let file = self
                    .save_file(file, time)
                    .with_context(|| format!("cannot save the unlinked file {}", former_path.display()))?;
                let returns_to_disk = !is_program && (writable || file.stamp.length > SMALL_FILE_BYTES);
                let folder = former_path.parent().filter(|_| returns_to_disk).map(RealPath::new).transpose()?;
                let name = former_path.file_name().unwrap_or_default().to_owned();
                Ok(NamelessFile::Unlinked { folder, name, file })
            }
        }
    }

    /// Gives a regular file a stream in the image, and reads it now or leaves it for later.
    pub fn save_file(&mut self, file: File, time: ReadTime) -> Result<FileState> {
        let metadata = file.metadata()?;
        let identity = FileIdentity::of(&file)?;
        let stamp = FileStamp::of(&metadata);
        let steady = time != ReadTime::InPause && stamp.time_until_next_tick(ServerClock::of(&file)?).is_zero();
        // A name that holds the stamp is found again by the next checkpoint if nothing has changed.
        let version = if steady {
            format!("{:x}.{:x}", stamp.changed.0, stamp.changed.1)
        } else {
            format!("in-{}", self.image.id())
        };
        let stream = format!("files/{:x}-{:x}-{:x}-{version}", metadata.dev(), stamp.inode, stamp.length);
        let is_new_stream = self.streams.insert(stream.clone());
        if is_new_stream && !(steady && self.image.carry_over(&stream)) {
            // A file of nothing but zeros has no chunk, and still needs its stream.
            self.image.put(&stream, 0, &[])?;
            match time {
                ReadTime::AfterPauseIfChanged => {
                    let is_busy = !is_in_private_shm(&file)? && self.has_just_changed(ServerClock::of(&file)?, &stamp);
                    self.captured.deferred.push(DeferredFile { stream: stream.clone(), file, stamp, is_busy });
                }
                ReadTime::InPauseIfAppended { stream: old_stream, length } => {
                    self.copy_growth(&file, old_stream, length..stamp.length, &stream)?;
                }
                ReadTime::InPause | ReadTime::InPauseIfChanged => self.copy_now(&file, 0..stamp.length, &stream)?,
            }
        }
        Ok(FileState { mode: metadata.mode(), stamp, steady, place: identity, contents: Contents::Stream(stream) })
    }

    /// Copies the part of a file that is `growth`, and takes what precedes it from the base's `old_stream`.
    fn copy_growth(&self, file: &File, old_stream: &str, growth: Range<u64>, stream: &str) -> Result<()> {
        const CHUNK: u64 = CHUNK_BYTES as u64;
        let whole_chunks_end = growth.start / CHUNK * CHUNK;
        let Some(missing) = self.image.carry_over_start(old_stream, stream, whole_chunks_end) else {
            return self.copy_now(file, 0..growth.end, stream);
        };
        for offset in missing {
            self.copy_now(file, offset..offset + CHUNK, stream)?;
        }
        self.copy_now(file, whole_chunks_end..growth.end, stream)
    }

    fn copy_now(&self, file: &File, range: Range<u64>, stream: &str) -> Result<()> {
        // A claim takes a message to the launcher and back, for which the job waits.
        let is_worth_a_claim =
            self.image.shares_chunks() && range.end - range.start > MIN_CLAIMED_BYTES && !is_in_private_shm(file)?;
        let unheld = UnheldChunks::new(self.image, self.coordinator);
        let held_stream = stream.into();
        contents::read_chunks(file, range, |offset, bytes| {
            if self.budget.try_take(bytes.len() as u64) {
                self.captured.chunks.hold(&held_stream, offset, bytes, self.coordinator);
                Ok(())
            } else if is_worth_a_claim {
                unheld.add(stream, file, offset, &bytes)
            } else {
                store_chunk(self.image, stream, offset, &bytes, self.coordinator)
            }
        })?;
        unheld.store()
    }
}

fn is_in_private_shm(file: &File) -> Result<bool> {
    Ok(file.metadata()?.dev() == Path::new(SHM).metadata()?.dev())
}

/// Identifies an unlinked file, if a folder that it was in or below is still there to tell its file system.
pub fn key_of_unlinked(former_path: &Path, file: &File) -> Result<Option<InodeKey>> {
    let metadata = file.metadata()?;
    let folder = folder_on_device(former_path, metadata.dev()).filter(|folder| !is_system_path(folder));
    folder.map(|folder| inode_key(folder, &metadata)).transpose()
}

pub fn file_details(path: &Path, metadata: &Metadata, access: WriteAccess) -> Result<FileDetails> {
    Ok(FileDetails {
        key: inode_key(path, metadata)?,
        links: metadata.nlink(),
        access,
        is_named_by_user: false,
        digest: None,
    })
}

/// Returns whether a file in the private `/dev/shm` is a read-only named copy, or our own resident code.
fn never_changes(path: &Path, metadata: &Metadata) -> bool {
    let is_read_only_copy = path.starts_with(named_copy::FOLDER) && metadata.permissions().readonly();
    is_read_only_copy || [JOB_ROOT, PRELOAD].iter().any(|name| path == Path::new(SCRATCH).join(name))
}

/// Describes a file that is too large to save.
pub fn state_without_contents(file: &File, only_appended: bool) -> Result<FileState> {
    let metadata = file.metadata()?;
    Ok(FileState {
        mode: metadata.mode(),
        stamp: FileStamp::of(&metadata),
        steady: true,
        place: FileIdentity::of(file)?,
        contents: Contents::Unsaved { only_appended, tail: contents::tail(file, metadata.len())? },
    })
}
