//! File locks. CRIU takes them again at a restart, and would wait in silence for one that is held.

use nix::fcntl::{FcntlArg, fcntl};
use serde::{Deserialize, Serialize};
use std::{fs::TryLockError, path::Path};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lock {
    exclusive: bool,
    /// Start and length, as for `fcntl`; `None` for an `flock`.
    range: Option<(i64, i64)>,
}

impl Lock {
    /// From a line of `/proc/PID/fdinfo/FD`.
    pub(super) fn parse(line: &str) -> Option<Self> {
        let fields: Vec<_> = line.strip_prefix("lock:")?.split_whitespace().collect();
        let [_, kind, _, access, _, _, start, end] = fields[..] else { return None };
        let start: i64 = start.parse().ok()?;
        let length = end.parse::<i64>().map_or(0, |end| (end - start).saturating_add(1));
        Some(Self { exclusive: access == "WRITE", range: (kind != "FLOCK").then_some((start, length)) })
    }

    /// Whether somebody holds a lock on `path` that rules this one out.
    pub fn is_blocked(&self, path: &Path) -> bool {
        let Ok(file) = super::contents::open(path) else { return false };
        let Some((l_start, l_len)) = self.range else {
            let attempt = if self.exclusive { file.try_lock() } else { file.try_lock_shared() };
            return matches!(attempt, Err(TryLockError::WouldBlock));
        };
        let l_type = if self.exclusive { libc::F_WRLCK } else { libc::F_RDLCK } as i16;
        let mut query = libc::flock { l_type, l_whence: libc::SEEK_SET as i16, l_start, l_len, l_pid: 0 };
        fcntl(&file, FcntlArg::F_OFD_GETLK(&mut query)).is_ok() && query.l_type != libc::F_UNLCK as i16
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
