//! What only the job sees: its `/dev/shm`, and stand-ins for files that are unlinked or have changed.

use super::{change, decide::Decision, source::Source};
use anyhow::{Context, Result};
use ckpt_lib::{
    criu::image::Image,
    files::{
        kept, look_at,
        record::{FileState, Nameless, Record, State},
    },
};
use std::{
    collections::HashMap,
    ffi::OsStr,
    fs::{self, File},
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::{Path, PathBuf},
};

/// Fields of CRIU's `file_entry` and `reg_file_entry`.
const REGULAR: u32 = 3;
const NAME: u32 = 6;
const SIZE: u32 = 8;
const EXTERNAL: u32 = 9;
const MODE: u32 = 10;
const BUILD_ID: u32 = 11;

const READ_AND_RUN: u32 = 0o500;

/// Fills the sandbox's `/dev/shm`.
pub fn unpack(record: &Record, source: &Source) -> Result<()> {
    let (links, others): (Vec<_>, Vec<_>) =
        record.private.iter().partition(|(_, state)| matches!(state, State::HardLink(_)));
    for (path, state) in others.into_iter().chain(links) {
        let put_back = || {
            if look_at(path)?.is_some_and(|status| !status.is_dir()) {
                fs::remove_file(path)?;
            }
            change::make(path, state, source)
        };
        put_back().with_context(|| format!("cannot put back {path}"))?;
    }
    for segment in &record.segments {
        let made = segment.recreate(source.image, source.peers);
        made.with_context(|| format!("cannot put back System V shared memory segment {}", segment.id))?;
    }
    Ok(())
}

/// Files that have a name only so that CRIU can open them. Dropping this unlinks them again.
#[derive(Default)]
pub struct Unlinked(Vec<PathBuf>);

impl Unlinked {
    /// Back on the disk that it came from if that can be done, as it may be large.
    fn make(&mut self, folder: &Path, tag: &str, saved: &FileState, source: &Source) -> Result<PathBuf> {
        let path = folder.join(format!(".ckpt-unlinked-{tag}-{}-{}", source.peers.node(), self.0.len()));
        let made = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path);
        let (path, file) = made.map(|file| (path, file)).or_else(|_| kept::create(Path::new("unlinked")))?;
        self.0.push(path.clone());
        source.write(saved, &file, saved.mode | 0o600)?;
        Ok(path)
    }
}

impl Drop for Unlinked {
    fn drop(&mut self) {
        for path in &self.0 {
            let _ = fs::remove_file(path);
        }
    }
}

/// Makes the stand-ins, and has CRIU's `images` name them.
pub fn substitute(
    record: &Record,
    decision: &Decision,
    images: &Path,
    label: &str,
    source: &Source,
) -> Result<Unlinked> {
    let copy = |name: &Path, saved: &FileState| -> Result<PathBuf> {
        let (path, file) = kept::create(name)?;
        source
            .write(saved, &file, READ_AND_RUN)
            .with_context(|| format!("cannot unpack a copy of {}", name.display()))?;
        Ok(path)
    };
    let mut unlinked = Unlinked::default();
    let mut stand_ins: HashMap<&OsStr, PathBuf> = HashMap::new();
    for path in &decision.copies {
        stand_ins.insert(path.as_os_str(), copy(path, &record.inputs[path].file)?);
    }
    for (external, nameless) in &record.nameless {
        let path = match nameless {
            Nameless::Alias(path) => path.to_path_buf(),
            Nameless::Unlinked { folder: None, name, file } => copy(Path::new(name), file)?,
            Nameless::Unlinked { folder: Some(folder), name, file } => unlinked
                .make(folder, label, file, source)
                .with_context(|| format!("cannot put back the unlinked file {name:?} in {folder}"))?,
        };
        stand_ins.insert(external.as_ref(), path);
    }

    Image::edit(&images.join("files.img"), |entries| {
        for entry in entries {
            let Some(mut file) = entry.message(REGULAR)? else { continue };
            let name = OsStr::from_bytes(file.bytes(NAME).unwrap_or_default());
            // CRIU's own check then still catches a library that is replaced while we restart.
            if decision.intact.contains(Path::new(name)) {
                continue;
            }
            if let Some(path) = stand_ins.get(name) {
                file.set_bytes(NAME, path.as_os_str().as_bytes().to_vec());
                file.clear(EXTERNAL);
            }
            [SIZE, MODE, BUILD_ID].into_iter().for_each(|field| file.clear(field));
            entry.set_message(REGULAR, &file)?;
        }
        Ok(())
    })?;
    Ok(unlinked)
}
