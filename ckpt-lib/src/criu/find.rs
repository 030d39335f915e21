//! Choosing a CRIU, and remembering which one works.
//!
//! A trial takes a few hundred milliseconds, so its outcome is kept in the user's cache folder
//! for as long as the host stays up and CRIU's file stays the same.

use super::{Criu, Version, failure::Failed};
use crate::{coordinator::Coordinator, host};
use anyhow::{Context, Result, bail};
use ckpt_abi::{frame, paths};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use sha2::{Digest, Sha256};
use std::os::unix::{ffi::OsStrExt, fs::MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

const REMEDY: &str = "Run `ckpt setup-criu` to get one that works (without apt, install the tarball of ckpt, which has \
    one), or name CRIU 4.2 or later with --criu";
const PTRACE_REMEDY: &str = "This host forbids ptrace: the administrator can set kernel.yama.ptrace_scope to 2 or less, or lift \
    the seccomp filter or security module that does it";
const CACHE_LIFETIME: Duration = Duration::from_secs(14 * 24 * 3600);

/// What the cache holds of a CRIU that has passed its trial. One that cannot be decoded only costs a new trial.
#[derive(Serialize, Deserialize)]
struct PassedTrial {
    version: Version,
    /// CRIU's own findings about the kernel, which it would otherwise make again in each sandbox.
    kernel_data: ByteBuf,
}

impl Criu {
    /// Tries the CRIU that is `named`, or else takes the first that works of the private copies and those on PATH.
    pub fn find_working(named: Option<&Path>, stall_timeout: Duration, coordinator: &dyn Coordinator) -> Result<Self> {
        crate::sys::kernel::ensure_required_features()?;
        let candidates = match named {
            Some(name) if name.components().count() == 1 && !name.exists() => on_path(name).collect(),
            Some(path) => vec![std::path::absolute(path)?],
            None => private_copies().chain(on_path(Path::new("criu"))).collect(),
        };
        let mut failures = Vec::new();
        let mut remedy = REMEDY;
        for program in candidates {
            let mut criu = Self { program, version: Version::default(), stall_timeout };
            let Err(cause) = criu.ensure_works(coordinator) else { return Ok(criu) };
            if cause.downcast_ref().is_some_and(Failed::ptrace_was_denied) {
                remedy = PTRACE_REMEDY;
            }
            failures.push(format!("the CRIU at {} is unusable: {cause:#}", criu.program.display()));
        }
        if failures.is_empty() {
            bail!("{} is not installed. {REMEDY}", named.map_or("CRIU".into(), |name| format!("the CRIU {name:?}")));
        }
        bail!("{}. {remedy}", failures.join("; "))
    }

    /// Asks this CRIU for its version and tries it out, unless the cache says that it has passed on this host.
    fn ensure_works(&mut self, coordinator: &dyn Coordinator) -> Result<()> {
        let kernel_data = Path::new(paths::WORK).join("criu.kdat");
        let cache = self.cache_file()?;
        if let Some(passed) = cache.as_deref().and_then(read_cache) {
            self.version = passed.version;
            return Ok(fs::write(kernel_data, passed.kernel_data)?);
        }
        let _ = fs::remove_file(&kernel_data);
        self.version = self.ask_version()?;
        self.dump_and_restore_a_sample(coordinator)
            .with_context(|| format!("version {} fails a trial", self.version))?;
        if let Some(cache) = cache
            && let Ok(kernel_data) = fs::read(kernel_data)
            && let Err(cause) =
                write_cache(&cache, &PassedTrial { version: self.version, kernel_data: kernel_data.into() })
        {
            tracing::debug!("cannot write {}: {cause}", cache.display());
        }
        Ok(())
    }

    fn cache_file(&self) -> Result<Option<PathBuf>> {
        let file = fs::metadata(&self.program).context("it cannot be found")?;
        let identity = format!("{} {} {} {} ", host::boot_id()?, nix::unistd::geteuid(), file.ino(), file.ctime());
        let key = Sha256::new().chain_update(identity).chain_update(self.program.as_os_str().as_bytes()).finalize();
        let name = hex::encode(&key[..16]);
        Ok(user_folder("XDG_CACHE_HOME", ".cache").map(|cache| cache.join("ckpt/criu").join(name)))
    }
}

fn read_cache(file: &Path) -> Option<PassedTrial> {
    frame::from_bytes(&fs::read(file).ok()?).ok()
}

/// Writes `file`, and removes the expired files beside it.
fn write_cache(file: &Path, passed: &PassedTrial) -> std::io::Result<()> {
    let folder = file.parent().expect("a cache file is in a folder");
    fs::create_dir_all(folder)?;
    // The write need not be atomic: a reader that meets half the file makes its own trial.
    fs::write(file, frame::to_bytes(passed)?)?;
    // The new file tells the time on the clock of the folder's server.
    let now = file.metadata()?.modified()?;
    let age = |entry: &fs::DirEntry| now.duration_since(entry.metadata().ok()?.modified().ok()?).ok();
    for entry in fs::read_dir(folder)?.flatten() {
        if age(&entry).is_some_and(|age| age > CACHE_LIFETIME) {
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}

/// The folder that an XDG `variable` names, or else its default in the home folder.
fn user_folder(variable: &str, in_home: &str) -> Option<PathBuf> {
    env::var_os(variable)
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(in_home)))
}

/// The CRIU that `ckpt setup-criu` has built, and the one that a package installs beside `ckpt`.
fn private_copies() -> impl Iterator<Item = PathBuf> {
    let beside_us = env::current_exe().ok().and_then(|exe| Some(exe.parent()?.parent()?.join("lib")));
    let folders = [user_folder("XDG_DATA_HOME", ".local/share"), beside_us];
    folders.into_iter().flatten().map(|folder| folder.join("ckpt/criu/criu")).filter(|program| program.is_file())
}

/// Each distinct program of this name on PATH.
fn on_path(name: &Path) -> impl Iterator<Item = PathBuf> {
    // Distributions put CRIU in sbin, which an ordinary user's PATH lacks.
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/local/sbin", "/usr/sbin"].map(PathBuf::from));
    let mut programs: Vec<_> = folders.filter_map(|folder| folder.join(name).canonicalize().ok()).collect();
    let mut seen = std::collections::HashSet::new();
    programs.retain(|program| seen.insert(program.clone()));
    programs.into_iter()
}
