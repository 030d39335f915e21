//! Keeping the job's programs and libraries in existence on NFS, in case another client builds them again.
//!
//! The server frees a file with its last name, although a client has it mapped, and that client can then neither read
//! nor save it. So the proxy gives such a file a second name, opens it, and removes the name. The NFS client turns that
//! into a `.nfs` name, which it removes when the proxy ends, however that happens.

use super::{contents, network_fs};
use crate::{process, sandbox::JOB_ROOT_PID, secret::random, watch};
use anyhow::{Context, Result, ensure};
use nix::sys::statfs::{NFS_SUPER_MAGIC, statfs};
use std::{
    collections::HashSet,
    ffi::OsStr,
    fs::{self, File},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

/// Starts to watch the job. The second names go into `prefix` if that is on their file system.
pub fn keep_in_background(prefix: Option<PathBuf>) {
    let mut seen = HashSet::new();
    let mut kept = Vec::new();
    let mut unkept = Vec::new();
    watch::repeat(move || {
        let mut mappings: Vec<_> =
            process::tree(JOB_ROOT_PID).into_iter().flat_map(process::mappings).flatten().collect();
        mappings
            .retain(|mapping| mapping.executable && mapping.inode != 0 && seen.insert((mapping.device, mapping.inode)));
        let paths = mappings.iter().map(|mapping| PathBuf::from(OsStr::from_bytes(&mapping.name)));
        unkept.extend(paths.filter(|path| statfs(path).is_ok_and(|found| found.filesystem_type() == NFS_SUPER_MAGIC)));
        if unkept.is_empty() {
            return;
        }
        // One node's link serves all, so they take their turns at random.
        std::thread::sleep(Duration::from_millis(random().map_or(0, u8::from_ne_bytes).into()) * 4);
        unkept.retain(|path| match keep(path, prefix.as_deref()) {
            Ok(Some(file)) => {
                kept.push(file);
                false
            }
            // The other name may be another job's, and go away with that.
            Ok(None) => true,
            Err(error) => {
                tracing::debug!("cannot keep {} in existence: {error:#}", path.display());
                false
            }
        });
    });
}

/// Returns the open file that holds a second name of `path`, unless that has one already.
fn keep(path: &Path, prefix: Option<&Path>) -> Result<Option<File>> {
    let metadata = network_fs::fresh_metadata(path)?;
    ensure!(metadata.uid() == nix::unistd::geteuid().as_raw(), "it is another user's");
    if metadata.nlink() > 1 {
        return Ok(None);
    }
    let link_in =
        |folder| network_fs::scratch_name(folder).and_then(|name| fs::hard_link(path, &name).map(|()| name)).ok();
    let mut folders = prefix.into_iter().chain(network_fs::writable_folders(path, metadata.dev()));
    let name = folders.find_map(link_in).context("no folder takes a link to it")?;
    let file = contents::open(&name);
    fs::remove_file(&name)?;
    Ok(Some(file?))
}

/// Says what a stale file handle means, if that is the cause of `error`.
pub fn explain_stale_handle(error: anyhow::Error) -> anyhow::Error {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<std::io::Error>());
    if !causes.any(|cause| cause.raw_os_error() == Some(libc::ESTALE)) {
        return error;
    }
    anyhow::anyhow!(
        "{error:#}. Another host has removed or replaced that file, and its server no longer has it. Checkpoints fail \
         until the job has closed it; a restart from an earlier one uses the copy in there"
    )
}
