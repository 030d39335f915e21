//! File locks. CRIU takes them again at a restart, and would wait in silence for one that another process holds.

use super::{contents, identity::FileIdentity};
use nix::fcntl::{FcntlArg, fcntl};
use procfs::process::Process;
use serde::{Deserialize, Serialize};
use std::{
    fs::{File, TryLockError},
    path::Path,
};

/// A lock that the job holds on a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lock {
    pub(super) exclusive: bool,
    /// The start and length, as `fcntl` takes them, or `None` for a lock taken with `flock`.
    pub(super) range: Option<(i64, i64)>,
}

/// What becomes of the locks on a file when their holder's host is lost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LockLifetime {
    /// Only this host's processes can hold them.
    ThisHost,
    /// The server drops them once it has not heard from the host for a while.
    Lease,
    /// The server keeps them until the host has booted again, as with NFS 3.
    UntilReboot,
}

impl LockLifetime {
    pub fn of(path: &Path) -> Self {
        if FileIdentity::of_folder(path).map_or(true, |identity| identity.disk.is_some()) {
            return Self::ThisHost;
        }
        let id = crate::sys::fs::mount_id(path).ok();
        let mounts = Process::myself().and_then(|process| process.mountinfo()).into_iter().flatten();
        let nfs_3 = mounts.into_iter().find(|mount| Some(mount.mnt_id as u64) == id && mount.fs_type == "nfs");
        match nfs_3 {
            Some(mount) if mount.super_options.contains_key("nolock") => Self::ThisHost,
            Some(_) => Self::UntilReboot,
            None => Self::Lease,
        }
    }
}

impl Lock {
    /// A lock that conflicts with any other on a network file system.
    pub const WHOLE_FILE: Self = Self { exclusive: true, range: Some((0, 0)) };

    /// Reads a line of `/proc/PID/fdinfo/FD`, and returns `None` if it describes no lock.
    pub(super) fn parse(line: &str) -> Option<Self> {
        let fields: Vec<_> = line.strip_prefix("lock:")?.split_whitespace().collect();
        let [_, kind, _, access, _, _, start, end] = fields[..] else { return None };
        let start: i64 = start.parse().ok()?;
        // A lock up to the end of the file ends at "EOF" here, and has the length 0 in `fcntl`.
        let length = end.parse::<i64>().map_or(0, |end| (end - start).saturating_add(1));
        Some(Self { exclusive: access == "WRITE", range: (kind != "FLOCK").then_some((start, length)) })
    }

    /// Returns whether some process holds a lock on `path` that conflicts with this one.
    pub fn is_blocked(&self, path: &Path) -> bool {
        let Ok(file) = contents::open(path) else { return false };
        match self.range {
            Some((start, length)) => self.is_range_blocked(&file, start, length),
            None => self.is_flock_blocked(&file),
        }
    }

    fn is_flock_blocked(&self, file: &File) -> bool {
        match if self.exclusive { file.try_lock() } else { file.try_lock_shared() } {
            Ok(()) => false,
            Err(TryLockError::WouldBlock) => true,
            // NFS makes an `flock` a lock on the whole range, and refuses an exclusive one on a read-only descriptor.
            Err(TryLockError::Error(_)) => self.is_range_blocked(file, 0, 0),
        }
    }

    fn is_range_blocked(&self, file: &File, l_start: i64, l_len: i64) -> bool {
        let l_type = if self.exclusive { libc::F_WRLCK } else { libc::F_RDLCK } as i16;
        let mut query = libc::flock { l_type, l_whence: libc::SEEK_SET as i16, l_start, l_len, l_pid: 0 };
        fcntl(file, FcntlArg::F_OFD_GETLK(&mut query)).is_ok() && query.l_type != libc::F_UNLCK as i16
    }
}

#[test]
fn locks_are_read_from_fdinfo() {
    let parse = |line| Lock::parse(line).map(|lock| (lock.exclusive, lock.range));
    assert_eq!(parse("lock:\t1: FLOCK  ADVISORY  WRITE 1001 fe:00:12 0 EOF"), Some((true, None)));
    assert_eq!(parse("lock:\t2: OFDLCK ADVISORY  READ -1 fe:00:12 5 6"), Some((false, Some((5, 2)))));
    assert_eq!(parse("lock:\t3: POSIX  ADVISORY  WRITE 1001 fe:00:12 7 EOF"), Some((true, Some((7, 0)))));
    assert_eq!(parse("pos:\t0"), None);
}
