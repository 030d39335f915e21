//! Saving the paths that the job has changed.

use super::{
    capture::{Capturer, ChangeLog, ReadTime, file_details, state_without_contents},
    inventory::OutputUse,
};
use crate::files::{
    contents,
    ledger::{Examined, LedgerEntry, MIN_APPENDED_BYTES},
    network_fs::refresh_names,
    path::RealPath,
    server_clock::ServerClock,
    state::{Contents, FileStamp, FileState, PathState},
    undo::EndedEpoch,
};
use anyhow::{Context, Result};
use bytesize::ByteSize;
use ckpt_format::files::{FileDetails, WriteAccess};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

/// A cache of folders' paths with symbolic links resolved.
#[derive(Default)]
struct RealFolders(HashMap<PathBuf, Option<PathBuf>>);

impl RealFolders {
    /// Returns where `path` really is, if a symbolic link has taken the place of a folder on the way to it.
    fn redirect(&mut self, path: &Path) -> Option<PathBuf> {
        let (folder, name) = path.parent().zip(path.file_name())?;
        let real = self.0.entry(folder.to_owned()).or_insert_with(|| folder.canonicalize().ok()).as_ref()?;
        (real != folder).then(|| real.join(name))
    }
}

impl Capturer<'_> {
    /// Saves `outputs`, and whatever else in the ledger their changes have affected.
    pub fn save_outputs(&mut self, mut outputs: BTreeMap<RealPath, OutputUse>) -> Result<Examined> {
        refresh_names(outputs.keys());
        let mut examined = Examined::new();
        let mut folders = RealFolders::default();
        while let Some((path, output)) = outputs.pop_first() {
            if examined.contains_key(&path) {
                continue;
            }
            self.coordinator.advance(0);
            let previous = self.ledger.lock().entry(&path).cloned();
            let entry = match folders.redirect(&path) {
                Some(real) => {
                    if let Some(real) = self.follow_moved_file(real, previous.as_ref()) {
                        outputs.entry(real).or_default();
                    }
                    None
                }
                None => self.save_path(&path, &output, previous).with_context(|| format!("cannot save {path}"))?,
            };
            if !matches!(entry, Some(LedgerEntry { state: PathState::Folder { .. }, .. })) {
                for below in self.ledger.lock().paths_below(&path) {
                    outputs.entry(below.clone()).or_default();
                }
            }
            examined.insert(path, entry);
        }
        tracing::debug!("paths examined in the pause: {}", examined.len());
        Ok(examined)
    }

    /// Returns `real` if it holds the file that was saved under another path, as after a folder was moved by hand.
    fn follow_moved_file(&self, real: PathBuf, previous: Option<&LedgerEntry>) -> Option<RealPath> {
        let (saved, _) = previous?.file()?;
        let now = FileStamp::of(&fs::symlink_metadata(&real).ok()?);
        let is_same_file = now.inode == saved.stamp.inode || now.has_same_length_and_mtime(&saved.stamp);
        RealPath::new(real).ok().filter(|real| is_same_file && self.policy.covers(real))
    }

    fn save_path(
        &mut self,
        path: &RealPath,
        output: &OutputUse,
        previous: Option<LedgerEntry>,
    ) -> Result<Option<LedgerEntry>> {
        let mut file_entry = None;
        let state = PathState::read(path, output.in_saved_tree, || {
            let (file, entry) = self.save_output(path, output, previous.as_ref())?;
            file_entry = Some(entry);
            Ok(file)
        })?;
        let was_folder = matches!(previous, Some(LedgerEntry { state: PathState::Folder { .. }, .. }));
        let is_the_jobs = output.in_saved_tree || self.ledger.lock().is_changed_by_job(path);
        let is_wanted = |state: &PathState| match state {
            // The undo log will say so, if the job makes something there.
            PathState::Absent { whole } => *whole || self.ended_epoch().is_none(),
            // Each host may reach a folder in its own way.
            PathState::Symlink(_) => is_the_jobs || !was_folder,
            _ => true,
        };
        Ok(file_entry.or(state.filter(is_wanted).map(LedgerEntry::new)))
    }

    fn ended_epoch(&self) -> Option<&EndedEpoch> {
        match &self.change_log {
            ChangeLog::Undo(_, ended) => Some(ended),
            ChangeLog::Journal(_) => None,
        }
    }

    fn save_output(
        &mut self,
        path: &RealPath,
        output: &OutputUse,
        previous: Option<&LedgerEntry>,
    ) -> Result<(FileState, LedgerEntry)> {
        let file = contents::open(path)?;
        let metadata = file.metadata()?;
        let mut details =
            FileDetails { is_named_by_user: output.in_saved_tree, ..file_details(path, &metadata, output.access)? };
        let previous = previous.filter(|entry| entry.details.is_some_and(|earlier| earlier.key == details.key));
        let tail = (metadata.len() >= MIN_APPENDED_BYTES).then(|| contents::tail(&file, metadata.len())).transpose()?;
        let state = if metadata.len() <= self.policy.size_limit {
            let time = self.read_time(path, &file, output, previous)?;
            self.save_file(file, time)?
        } else {
            self.describe_large_output(path, &file, output, previous, &mut details)?
        };
        let is_secured = previous.is_some_and(|entry| entry.is_secured)
            || self.ended_epoch().is_some_and(|ended| ended.is_secured((metadata.dev(), metadata.ino())));
        let entry = LedgerEntry { state: PathState::File(state.clone()), details: Some(details), tail, is_secured };
        Ok((state, entry))
    }

    /// Decides how much of an output the pause must read. `previous` is what the last checkpoint saved of that file.
    fn read_time<'e>(
        &self,
        path: &Path,
        file: &File,
        output: &OutputUse,
        previous: Option<&'e LedgerEntry>,
    ) -> Result<ReadTime<'e>> {
        // On tmpfs a write through a mapping never shows in the stamp, and the mapping may be gone by now.
        if output.mapped || fstatfs(file)?.filesystem_type() == TMPFS_MAGIC {
            return Ok(ReadTime::InPause);
        }
        if self.follows_last_checkpoint
            && let Some(ended) = self.ended_epoch()
            && let Some(entry @ LedgerEntry { tail: Some(tail), .. }) = previous
            && let Some((FileState { stamp, contents: Contents::Stream(stream), .. }, details)) = entry.file()
            && (details.access == WriteAccess::Append || self.ledger.lock().is_changed_by_job(path))
            && output.access != WriteAccess::Anywhere
            && file.metadata()?.len() >= stamp.length
            && !ended.was_rewritten(details.key)
            && contents::tail(file, stamp.length)? == *tail
        {
            return Ok(ReadTime::InPauseIfAppended { stream, length: stamp.length });
        }
        Ok(ReadTime::InPauseIfChanged)
    }

    /// Describes an output that is over the size limit, so that a restart can tell whether its bytes are the same.
    fn describe_large_output(
        &self,
        path: &RealPath,
        file: &File,
        output: &OutputUse,
        previous: Option<&LedgerEntry>,
        details: &mut FileDetails,
    ) -> Result<FileState> {
        self.coordinator.notify(format!(
            "{path} is larger than --ckpoint-file-limit ({}), so its bytes are not saved: a restart can cut it back, \
             but cannot undo a change to what it holds now",
            ByteSize(self.policy.size_limit)
        ));
        // The checkpoint relies on these bytes staying where they are.
        file.sync_data()?;
        let state = FileState { steady: !output.mapped, ..state_without_contents(file, !output.rewritable)? };
        // Any other way to overwrite the file is announced first, and the undo log then takes the digest.
        if output.access == WriteAccess::Anywhere && self.ended_epoch().is_some() {
            let unchanged = previous
                .and_then(LedgerEntry::file)
                .filter(|(earlier, _)| state.steady && earlier.stamp == state.stamp);
            details.digest = match unchanged.and_then(|(_, earlier)| earlier.digest) {
                Some(digest) => Some(digest),
                None => Some(contents::digest(file, state.stamp.length, self.coordinator)?),
            };
        }
        // The stamp must show a later write, so the job must not write within the same tick.
        std::thread::sleep(state.stamp.time_until_next_tick(ServerClock::of(file)?));
        Ok(state)
    }

    /// Adds `folders`, and every folder on the way to them or to a path that has been saved.
    pub fn add_folders<'p>(&self, examined: &mut Examined, folders: impl Iterator<Item = &'p Path>) {
        let parents = examined.iter().filter(|(_, entry)| entry.is_some()).filter_map(|(path, _)| path.parent());
        let mut innermost: HashSet<_> = parents.map(Path::to_owned).collect();
        innermost.extend(folders.map(Path::to_owned));
        let all: HashSet<_> = innermost.iter().flat_map(|folder| folder.ancestors()).collect();
        for path in all.into_iter().filter(|path| path.parent().is_some() && self.policy.covers(path)) {
            if let Ok(path) = RealPath::new(path)
                && let Ok(metadata) = fs::symlink_metadata(&path)
                && metadata.is_dir()
                && fs::canonicalize(&path).is_ok_and(|resolved| resolved == *path)
            {
                let folder = PathState::Folder { mode: metadata.mode(), whole: false };
                examined.entry(path).or_insert_with(|| Some(LedgerEntry::new(folder)));
            }
        }
    }
}
