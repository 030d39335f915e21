//! The words for what `--resume` and a restart find: another job in the prefix, or folders that have moved.

use crate::{folders::FolderDoubt, job::SCRIPT_DIGEST, supervisor::same_job::JobDifference};
use ckpt_storage::Location;
use std::{collections::BTreeSet, ffi::OsString};

pub fn variables(names: &BTreeSet<OsString>) -> String {
    names.iter().map(|name| name.to_string_lossy()).collect::<Vec<_>>().join(", ")
}

pub fn is_script(names: &BTreeSet<OsString>) -> bool {
    names.iter().any(|name| name == SCRIPT_DIGEST)
}

/// Completes the sentence "The prefix's job had …".
pub fn differences(differences: &[JobDifference]) -> String {
    let text = |difference: &JobDifference| match difference {
        JobDifference::Stdin(Some(path)) => format!("other input on stdin (what {path:?} held then)"),
        JobDifference::Stdin(None) => "other input on stdin".into(),
        JobDifference::Variables(names) if is_script(names) => "another text in its script".into(),
        JobDifference::Variables(names) => format!("other values of {}", variables(names)),
        JobDifference::RankCount(ranks) => format!("another number of ranks ({ranks})"),
        JobDifference::Folder(
            FolderDoubt::OtherFolder { saved: folder, .. } | FolderDoubt::MaybeCopy { original: folder, .. },
        ) => {
            format!("another working folder ({})", folder.display())
        }
        JobDifference::Folder(FolderDoubt::NoSuchFolder(_)) => "another working folder".into(),
    };
    differences.iter().map(text).collect::<Vec<_>>().join(" and ")
}

pub fn another_job(found: &[JobDifference], has_finished: bool, prefix: &Location) -> String {
    let (state, remedy) = match has_finished {
        true => ("has finished", "the first command, given again, writes its redirected output again"),
        false => ("has not finished", "`ckpt restart` goes on with that one"),
    };
    format!(
        "{prefix} belongs to another job, which had {} and {state}; no rank was started. Give each job a prefix of \
         its own with --ckpoint-prefix, or remove that one to start afresh; {remedy}",
        differences(found)
    )
}

pub fn folder_doubt(doubt: &FolderDoubt, prefix: &Location) -> String {
    match doubt {
        FolderDoubt::OtherFolder { saved, asked } => format!(
            "the job in {prefix} works in {0}, and not in {1}; no rank was started. To go on here, add \
             --ckpoint-map {0}={1}; to go on there, use `ckpt restart`; for another job, name another prefix with \
             --ckpoint-prefix",
            saved.display(),
            asked.display()
        ),
        FolderDoubt::MaybeCopy { original, candidate } => format!(
            "cannot tell whether {1} is a copy of the job's folder {0}; no rank was started. To go on in the copy, add \
             --ckpoint-map {0}={1}; to go on in the original, add --ckpoint-map {0}={0}",
            original.display(),
            candidate.display()
        ),
        FolderDoubt::NoSuchFolder(path) => {
            format!("--ckpoint-map names {}, which is no folder; no rank was started", path.display())
        }
    }
}
