//! Files in the private `/dev/shm` that stand in for ones with no name, or for replaced programs.

use super::survey::Survey;
use anyhow::{Context, Result};
use std::{
    collections::HashSet,
    ffi::OsStr,
    fs::{self, File},
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::{Path, PathBuf},
};

/// A file in here that has no write permission never changes.
pub const FOLDER: &str = "/dev/shm/.ckpt/kept";

/// An empty file whose name ends like `former`'s, for those who read the job's `/proc`.
pub fn create(former: &Path) -> Result<(PathBuf, File)> {
    fs::create_dir_all(FOLDER)?;
    let name = former.file_name().unwrap_or_default().as_bytes();
    let plain = name.iter().take(100).map(|&byte| if byte.is_ascii_graphic() && byte != b'\\' { byte } else { b'_' });
    let name: Vec<u8> =
        format!("{:016x}-", getrandom::u64().map_err(std::io::Error::other)?).bytes().chain(plain).collect();
    let path = Path::new(FOLDER).join(OsStr::from_bytes(&name));
    let file = File::options().read(true).write(true).create_new(true).mode(0o700).open(&path);
    Ok((path, file.context("cannot make a file in the job's /dev/shm")?))
}

/// Removes those that the job has let go of.
pub(super) fn sweep(survey: &Survey) -> Result<()> {
    let Ok(entries) = fs::read_dir(FOLDER) else { return Ok(()) };
    let used: HashSet<_> =
        survey.open.iter().map(|open| &open.path).chain(survey.mappings.iter().map(|mapping| &mapping.path)).collect();
    for entry in entries {
        let path = entry?.path();
        if !used.contains(&path) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}
