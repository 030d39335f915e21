//! The clock by which a file system stamps its files. On a network that is a server's, and may be hours from ours.

use super::{identity::FileIdentity, network_fs, state::FileStamp, undo::now};
use anyhow::Result;
use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::Path,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

/// Two clocks drift apart by much less than a tick in this time.
const MEASUREMENT_LIFETIME: Duration = Duration::from_secs(60);

/// A file system's clock, as its distance from this host's.
#[derive(Clone, Copy, Debug, Default)]
pub struct ServerClock {
    /// By how many nanoseconds it is ahead, at the least.
    pub lead: i64,
}

impl ServerClock {
    /// The clock of the file system that holds `path`, or the folder that would.
    pub fn at(path: &Path) -> Self {
        let nearest = path.ancestors().find_map(|above| Some((above, above.symlink_metadata().ok()?.dev())));
        nearest.map_or_else(Self::default, |(path, device)| Self::of_device(device, path))
    }

    pub fn of(file: &File) -> Result<Self> {
        if FileIdentity::of(file)?.disk.is_some() {
            return Ok(Self::default());
        }
        let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        Ok(Self::of_device(file.metadata()?.dev(), &path))
    }

    /// Returns its time, in nanoseconds since 1970. That errs on the early side.
    pub fn now(self) -> i64 {
        now().saturating_add(self.lead)
    }

    /// Turns a time that it has given into this host's.
    pub fn to_local(self, (seconds, nanoseconds): (i64, i64)) -> i64 {
        seconds.saturating_mul(1_000_000_000).saturating_add(nanoseconds).saturating_sub(self.lead)
    }

    /// Where the user can write nothing, the clock cannot be read and is taken to be ours. The job writes nothing there.
    fn of_device(device: u64, path: &Path) -> Self {
        static MEASURED: Mutex<BTreeMap<u64, (Instant, ServerClock)>> = Mutex::new(BTreeMap::new());
        let measured = || MEASURED.lock().unwrap_or_else(PoisonError::into_inner);
        let known = measured().get(&device).copied();
        if let Some((_, clock)) = known.filter(|(when, _)| when.elapsed() < MEASUREMENT_LIFETIME) {
            return clock;
        }
        let mut folders = network_fs::writable_folders(path, device).peekable();
        // Another path on this device may lead through a folder that can be written.
        if folders.peek().is_none() {
            return known.map_or_else(Self::default, |(_, clock)| clock);
        }
        let clock = folders.find_map(|folder| Self::measure(folder).ok()).unwrap_or_default();
        measured().insert(device, (Instant::now(), clock));
        clock
    }

    /// Reads the clock from the stamp of a new file in `folder`, which is removed at once.
    fn measure(folder: &Path) -> Result<Self> {
        if FileIdentity::of_folder(folder)?.disk.is_some() {
            return Ok(Self::default());
        }
        let path = network_fs::scratch_name(folder)?;
        let created = File::create_new(&path)?.metadata();
        let our_time = now();
        fs::remove_file(&path)?;
        Ok(Self { lead: FileStamp::of(&created?).ctime_nanoseconds().saturating_sub(our_time) })
    }
}
