//! Room for the trial jobs' checkpoints, in the place that the user's will go.

use anyhow::{Context, Result};
use ckpt_storage::{Location, Store};
use std::ffi::OsString;
use tempfile::TempDir;

const NAME_START: &str = ".ckpt-doctor-";

/// Removed when dropped.
pub struct Scratch {
    store: Store,
    root: OsString,
    _folder: Option<TempDir>,
}

impl Scratch {
    /// A prefix that does not exist yet is not made: its nearest parent stands in.
    pub fn within(prefix: &Location) -> Result<Self> {
        let in_folder = |folder: &std::path::Path| {
            let existing = folder.ancestors().find(|folder| folder.exists()).unwrap_or(folder);
            let made = TempDir::with_prefix_in(NAME_START, existing).map_err(|error| error.kind());
            made.map_err(std::io::Error::from)
                .with_context(|| format!("cannot write in {}; use another --ckpoint-prefix", existing.display()))
        };
        let folder = prefix.directory().map(in_folder).transpose()?;
        let root: OsString = match &folder {
            Some(folder) => folder.path().into(),
            None => format!("{}/{NAME_START}{}", prefix.to_string().trim_end_matches('/'), std::process::id()).into(),
        };
        Ok(Self { store: Store::create(&Location::parse(&root)?)?, root, _folder: folder })
    }

    pub fn prefix(&self, name: &str) -> OsString {
        [self.root.as_os_str(), "/".as_ref(), name.as_ref()].into_iter().collect()
    }

    pub fn free_bytes(&self) -> Result<Option<u64>> {
        Ok(self.store.free_bytes()?)
    }
}
