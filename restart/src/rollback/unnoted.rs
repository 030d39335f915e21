//! Finding the files in the job's folders that have changed since the checkpoint with no note.
//!
//! A static program of the job's may have changed them, or another job, or the user. Nothing tells which, and there is
//! no copy to put back, so the user is told.

use super::claims::Claims;
use anyhow::Result;
use ckpt_lib::{
    coordinator::{Coordinator, all_gather},
    files::{FileIdentity, FileStamp, PathState, RealPath, ServerClock, record::FilesRecord},
};
use ckpt_storage::Store;
use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    fs,
    path::{Path, PathBuf},
};

/// One node looks at no more entries than this, the shallowest first, as a job may have been started in a huge tree.
const MAX_ENTRIES: usize = 20_000;
/// Every program keeps files in these.
const COMMON_FOLDERS: [&str; 3] = ["/", "/tmp", "/var/tmp"];

/// Folders to look through, each with whether to look below it too.
type FolderQueue = VecDeque<(PathBuf, bool)>;

/// Finds such files in the job's working folders and below them, and beside its outputs.
/// All nodes must call it at once.
pub fn find(
    record: &FilesRecord,
    claims: &Claims,
    excluded: &[PathBuf],
    coordinator: &dyn Coordinator,
) -> Result<BTreeSet<PathBuf>> {
    let Some(since) = record.undo.as_ref().map(|undo| undo.time).filter(|&time| time != i64::MAX) else {
        return Ok(BTreeSet::new());
    };
    let (mut folders, everyones) = share_out_folders(record, coordinator)?;
    let mut changed = BTreeSet::new();
    let mut entries_left = MAX_ENTRIES;
    while let Some((folder, looks_below)) = folders.pop_front() {
        let clock = ServerClock::at(&folder);
        for entry in fs::read_dir(folder).into_iter().flatten().flatten().take(entries_left) {
            entries_left -= 1;
            coordinator.advance(0);
            let path = entry.path();
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                let is_skipped = is_hidden(&path)
                    || everyones.contains(&path)
                    || excluded.contains(&path)
                    || Store::is_prefix(&path);
                folders.extend((looks_below && !is_skipped).then_some((path, true)));
            } else if !claims.mentions(&path)
                && !record.inputs.contains_key(path.as_path())
                && !is_hidden(&path)
                && !is_batch_log(&path)
                && !is_displaced_output(&path)
            {
                let is_newer = entry
                    .metadata()
                    .is_ok_and(|now| now.is_file() && clock.to_local(FileStamp::of(&now).modified) > since);
                changed.extend(is_newer.then_some(path));
            }
        }
    }
    Ok(changed)
}

/// Returns the folders that this node is to look through, and all nodes' folders.
fn share_out_folders(record: &FilesRecord, coordinator: &dyn Coordinator) -> Result<(FolderQueue, HashSet<PathBuf>)> {
    let files = record.outputs.iter().filter(|(_, state)| matches!(state, PathState::File(_)));
    let beside_outputs: BTreeSet<&Path> = files.filter_map(|(path, _)| path.parent()).collect();
    let working = record.required_folders.iter().map(|folder| (&**folder, true));
    let own: Vec<(RealPath, bool, FileIdentity)> = working
        .chain(beside_outputs.into_iter().map(|folder| (folder, false)))
        .filter(|(folder, _)| !COMMON_FOLDERS.map(Path::new).contains(folder) && !folder.starts_with("/dev"))
        .filter_map(|(folder, looks_below)| {
            Some((RealPath::new(folder).ok()?, looks_below, FileIdentity::of_folder(folder).ok()?))
        })
        .collect();

    let mut seen: HashMap<PathBuf, Vec<FileIdentity>> = HashMap::new();
    let mut folders = VecDeque::new();
    for (node, of_node) in all_gather(coordinator, &(coordinator.this_node(), own))? {
        for (folder, looks_below, identity) in of_node {
            let identities = seen.entry(folder.to_path_buf()).or_default();
            if !identities.iter().any(|other| other.is_same(&identity)) {
                identities.push(identity);
                folders.extend((node == coordinator.this_node()).then(|| (folder.to_path_buf(), looks_below)));
            }
        }
    }
    Ok((folders, seen.into_keys().collect()))
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn is_batch_log(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name == b"nohup.out" || (name.starts_with(b"slurm-") && name.ends_with(b".out"))
}

/// The launcher keeps what it cuts from an output file beside that file.
fn is_displaced_output(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.as_encoded_bytes().starts_with(b"displaced-"))
}
