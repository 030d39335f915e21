//! Room for the trial jobs' checkpoints, in the place that the user's will go.

use super::random_name;
use anyhow::{Result, anyhow};
use ckpt_storage::{Location, Store};
use std::{ffi::OsString, path::Path, sync::Mutex};
use tempfile::TempDir;

const NAME_START: &str = ".ckpt-doctor-";

/// Removed when dropped.
pub struct Scratch {
    store: Store,
    root: OsString,
    /// `None` in S3, where each of `prefixes` is removed by itself.
    folder: Option<TempDir>,
    prefixes: Mutex<Vec<OsString>>,
}

impl Scratch {
    pub fn within(prefix: &Location) -> Result<Self> {
        let folder = prefix.directory().map(folder_within).transpose()?;
        let root: OsString = match &folder {
            Some(folder) => folder.path().into(),
            None => format!("{}/{NAME_START}{}", prefix.to_string().trim_end_matches('/'), random_name()?).into(),
        };
        let store = Store::create(&Location::parse(&root)?)?;
        Ok(Self { store, prefixes: Mutex::new(vec![root.clone()]), root, folder })
    }

    /// A prefix for one trial.
    pub fn prefix(&self, name: &str) -> OsString {
        let prefix = Path::new(&self.root).join(name).into_os_string();
        self.prefixes.lock().expect("nothing panics with the lock held").push(prefix.clone());
        prefix
    }

    pub fn free_bytes(&self) -> Result<Option<u64>> {
        Ok(self.store.free_bytes()?)
    }
}

/// A prefix that does not exist yet is not made: its nearest parent stands in.
fn folder_within(prefix: &Path) -> Result<TempDir> {
    let existing = prefix.ancestors().find(|folder| folder.exists()).unwrap_or(prefix);
    let made = TempDir::with_prefix_in(NAME_START, existing);
    made.map_err(|error| {
        anyhow!("cannot write in {}: {}; use another --ckpoint-prefix", existing.display(), error.kind())
    })
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let (None, Ok(prefixes)) = (&self.folder, self.prefixes.get_mut()) else { return };
        for prefix in prefixes {
            if let Err(error) = Location::parse(prefix).and_then(|at| Store::open(&at, false)?.destroy()) {
                tracing::warn!("the trial checkpoint in {} is left behind: {error}", prefix.display());
            }
        }
    }
}
