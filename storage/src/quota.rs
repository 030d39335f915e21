//! What is left of the user's quota, which `statvfs` does not show.
//!
//! Each file system has its own way to ask, and NFS a protocol of its own, so the site's programs do the asking.

use crate::{command::output_within, lock};
use nix::sys::statfs::statfs;
use std::{
    io,
    os::unix::fs::MetadataExt,
    path::Path,
    process::{Command, Stdio},
    sync::Mutex,
    time::{Duration, Instant},
};

const LUSTRE_MAGIC: i64 = 0x0bd0_0bd0;
/// Each round waits for the answer, and the last before a preemption has little time.
const TIMEOUT: Duration = Duration::from_secs(3);
const PAUSE_AFTER_TIMEOUT: Duration = Duration::from_secs(3600);

/// The least that is left of the quotas to which a new file in `folder` counts, if there are any that can be found.
pub(crate) fn bytes_left(folder: &Path) -> Option<u64> {
    static LAST_TIMEOUT: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last_timeout = lock(&LAST_TIMEOUT);
    let mut answers = Vec::new();
    for mut command in quota_commands(folder).ok()? {
        if last_timeout.is_some_and(|time| time.elapsed() < PAUSE_AFTER_TIMEOUT) {
            break;
        }
        match output_within(command.env("LC_ALL", "C").stderr(Stdio::null()), TIMEOUT) {
            // The status says nothing of the answer: it is 1 for a user who is over a quota.
            Ok((_, table)) => answers.extend(parse_table(&String::from_utf8_lossy(&table))),
            Err(error) if error.kind() == io::ErrorKind::TimedOut => *last_timeout = Some(Instant::now()),
            Err(error) => tracing::debug!("no quota is known from {command:?}: {error}"),
        }
    }
    answers.into_iter().min()
}

/// The commands that print the quota of this user, and of the group that new files in `folder` get.
fn quota_commands(folder: &Path) -> io::Result<[Command; 2]> {
    let folder = folder.canonicalize()?;
    let metadata = folder.metadata()?;
    let user = nix::unistd::geteuid().as_raw();
    let group = if metadata.mode() & libc::S_ISGID != 0 { metadata.gid() } else { nix::unistd::getegid().as_raw() };
    let is_on_same_device = |above: &&Path| above.metadata().is_ok_and(|above| above.dev() == metadata.dev());
    let mount_point = folder.ancestors().take_while(is_on_same_device).last().unwrap_or(&folder);
    let is_lustre = statfs(&folder)?.filesystem_type().0 == LUSTRE_MAGIC;
    Ok([("-u", user), ("-g", group)].map(|(kind, id)| {
        let mut command = Command::new(if is_lustre { "lfs" } else { "quota" });
        if is_lustre {
            command.args(["quota", "-q", kind, &id.to_string()]).arg(mount_point);
        } else {
            command.args(["--verbose", "--no-wrap", kind, "--filesystem"]).arg(mount_point).arg(id.to_string());
        }
        command
    }))
}

/// Reads the table that both programs print. The first three numbers in a row are the KiB used, the soft limit and the
/// hard limit. A `*` marks an excess, brackets mark a sum that lacks some servers, and 0 is no limit.
fn parse_table(table: &str) -> Option<u64> {
    let numbers: Vec<Option<u64>> =
        table.split_whitespace().map(|word| word.trim_matches(['*', '[', ']']).parse().ok()).collect();
    let (used, soft, hard) = numbers.windows(3).find_map(|row| Some((row[0]?, row[1]?, row[2]?)))?;
    // Writes go on for days past a soft limit, so it counts only where there is no other.
    let limit = [hard, soft].into_iter().find(|&limit| limit > 0)?;
    Some(limit.saturating_sub(used).saturating_mul(1024))
}

#[test]
fn the_tables_of_quota_and_lfs_are_read() {
    let heading =
        "Disk quotas for user 1500 (uid 1500): \n Filesystem blocks quota limit grace files quota limit grace\n";
    let kib_left = |table: &str| parse_table(table).map(|bytes| bytes / 1024);
    assert_eq!(kib_left(&format!("{heading} server:/home 100 500 800 7 0 0\n")), Some(700));
    assert_eq!(kib_left(&format!("{heading} /dev/sda1 600* 500 0 6days 7 0 0\n")), Some(0));
    assert_eq!(kib_left(&format!("{heading} /dev/sda1 600 0 0 7 10 20\n")), None);
    assert_eq!(kib_left("/lustre/a-long-mount-point\n   4096 8192 0 - 12 0 0 -\n"), Some(4096));
    assert_eq!(kib_left("/lustre [4096] 0 0 - 12 0 1000000 -\n"), None);
    assert_eq!(kib_left("Disk quotas for user me (uid 1500): none\n"), None);
}
