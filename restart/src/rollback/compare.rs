//! What has to be done to one path, from what is there now and what should be.

use super::{claims::nearest_folder, source::Source};
use anyhow::Result;
use bytesize::ByteSize;
use ckpt_lib::files::{
    contents, look_at,
    record::{Contents, FileState, Stamp, State},
};
use nix::{
    fcntl::{AT_FDCWD, AtFlags},
    unistd::{AccessFlags, faccessat},
};
use std::{
    fs::{self, Metadata},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
};

/// Of a larger file that has only grown, just the new part is kept.
const MAX_KEPT_WHOLE: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Nothing is there.
    Make,
    /// What is there is moved away, and the recorded thing, if any, takes its place.
    Replace,
    /// The folder goes if nothing but folders is left in it.
    RemoveFolder,
    /// A copy is kept, and the file is rewritten in place, so that its links and attributes stay.
    Rewrite { length_now: u64 },
    /// What lies past the recorded length is kept, and cut off.
    Resize { length_now: u64 },
    /// The bytes are right, but the job has taken its own write permission away since.
    AllowWriting,
}

pub enum Verdict {
    Leave,
    Do(Action),
    /// It cannot be put back for this reason. `--force` takes the action.
    Unsure(String, Action),
}

pub fn compare(path: &Path, wanted: &State, only_appended: bool, source: &Source) -> Result<Verdict> {
    let Some(now) = look_at(path)? else {
        return Ok(match wanted {
            State::Absent { .. } => Verdict::Leave,
            State::File(saved) if is_unsaved(saved) => {
                Verdict::Unsure(unsaved(path, saved, "is missing"), Action::Make)
            }
            _ => Verdict::Do(Action::Make),
        });
    };
    let same = match wanted {
        State::File(saved) if now.is_file() => return compare_file(path, saved, &now, only_appended, source),
        State::File(saved) if is_unsaved(saved) => {
            return Ok(Verdict::Unsure(unsaved(path, saved, "is no longer a regular file"), Action::Replace));
        }
        State::Absent { whole: false } if now.is_dir() => return Ok(Verdict::Do(Action::RemoveFolder)),
        // The new host may reach the same folder through a link.
        State::Folder { .. } => path.is_dir(),
        State::Symlink(target) => fs::read_link(path).is_ok_and(|found| found.as_os_str() == target),
        State::Fifo { .. } => now.file_type().is_fifo(),
        State::Absent { .. } | State::File(_) | State::HardLink(_) => false,
    };
    Ok(if same { Verdict::Leave } else { Verdict::Do(Action::Replace) })
}

fn compare_file(
    path: &Path,
    saved: &FileState,
    now: &Metadata,
    only_appended: bool,
    source: &Source,
) -> Result<Verdict> {
    // Opening makes an NFS client ask the server afresh.
    let file = contents::open(path)?;
    let stamp = Stamp::of(&file.metadata()?);
    if saved.steady && stamp == saved.stamp {
        return Ok(Verdict::Leave);
    }
    let (length_now, grown) = (stamp.length, stamp.length > saved.stamp.length);
    let starts_right = source.starts(saved, &file)?;
    if is_unsaved(saved) && !(only_appended && starts_right && (grown || stamp.resembles(&saved.stamp))) {
        let reason = unsaved(path, saved, "may have been rewritten in place since");
        return Ok(Verdict::Unsure(reason, Action::Resize { length_now }));
    }
    Ok(match (starts_right, grown) {
        (true, false) if saved.mode & !now.mode() & libc::S_IWUSR != 0 => Verdict::Do(Action::AllowWriting),
        (true, false) => Verdict::Leave,
        (true, true) if is_unsaved(saved) || length_now > MAX_KEPT_WHOLE => Verdict::Do(Action::Resize { length_now }),
        // Another file has been linked here, and must keep its contents under its other names.
        _ if now.nlink() > 1 && stamp.inode != saved.stamp.inode => Verdict::Do(Action::Replace),
        _ => Verdict::Do(Action::Rewrite { length_now }),
    })
}

/// Whether a file that the job only reads is in place as it was.
pub fn is_intact(path: &Path, saved: &FileState, source: &Source) -> Result<bool> {
    let Some(status) = look_at(path).ok().flatten().filter(Metadata::is_file) else { return Ok(false) };
    let Ok(file) = contents::open(path) else { return Ok(false) };
    let stamp = Stamp::of(&file.metadata()?);
    if saved.steady && stamp == saved.stamp {
        return Ok(true);
    }
    let may_be = if is_unsaved(saved) { stamp.resembles(&saved.stamp) } else { stamp.length == saved.stamp.length };
    Ok(may_be && saved.mode & !status.mode() & libc::S_IXUSR == 0 && source.starts(saved, &file)?)
}

pub fn is_unsaved(saved: &FileState) -> bool {
    matches!(saved.contents, Contents::Unsaved { .. })
}

pub fn unsaved(path: &Path, saved: &FileState, problem: &str) -> String {
    format!("{} ({}) was too large to save, and {problem}", path.display(), ByteSize(saved.stamp.length))
}

/// Why the user may not do `action` to `path`.
pub fn obstacle(path: &Path, action: Action) -> Option<String> {
    let (target, rights) = match action {
        Action::Make | Action::Replace | Action::RemoveFolder => {
            (nearest_folder(path), AccessFlags::W_OK | AccessFlags::X_OK)
        }
        Action::Rewrite { .. } | Action::Resize { .. } | Action::AllowWriting => (path, AccessFlags::W_OK),
    };
    let error = faccessat(AT_FDCWD, target, rights, AtFlags::AT_EACCESS).err()?;
    Some(format!("{} cannot be put back, as {} cannot be written: {}", path.display(), target.display(), error.desc()))
}
