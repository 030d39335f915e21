//! The reasons for which a rollback cannot be exact, and the error that refuses a restart for them.

use bytesize::ByteSize;
use ckpt_abi::message::NodeId;
use ckpt_lib::{
    doubt::{Doubt, Doubts},
    files::{RealPath, undo::LogFault},
};
use nix::errno::Errno;
use std::{fmt, path::PathBuf};

/// How many problems a refusal spells out.
const MAX_PROBLEMS_SHOWN: usize = 5;

/// Why one path cannot be put back as it was at the checkpoint.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Problem {
    #[error("{path} ({}) has no saved copy, and {change}", ByteSize(*.length))]
    ContentsNotSaved { path: RealPath, length: u64, change: UnsavedChange },
    #[error("{path} ({}) was too large to save, and has changed while the job has it open", ByteSize(*.length))]
    InputChanged { path: RealPath, length: u64 },
    #[error("the job changed {0} after the checkpoint, and its state before that could not be noted")]
    NotNoted(RealPath),
    #[error(
        "{0} was one of several names of a symbolic link, FIFO or socket, and cannot be linked to the others again"
    )]
    LinkNotKept(RealPath),
    #[error("the job's changes to its files are not all known, as {file} is damaged: {cause}")]
    LogDamaged { file: String, cause: String },
    #[error("nodes {} and {} each had a {path} of their own, and would now share one", .nodes[0], .nodes[1])]
    FilesWouldMerge { path: RealPath, nodes: [NodeId; 2] },
    #[error("nodes {} and {} shared {path}, and would now each have their own", .nodes[0], .nodes[1])]
    FileWouldSplit { path: RealPath, nodes: [NodeId; 2] },
    #[error("something other than this job has changed {0} since the checkpoint, and a rollback would undo that")]
    ForeignChange(RealPath),
    #[error("{0} has changed since the job's last launch ended, and a rollback to that launch would undo the change")]
    EditedSinceLaunch(RealPath),
    #[error("the folder {folder} is newer than the checkpoint, but holds {}, which is not this job's", .file.display())]
    ForeignFile { folder: RealPath, file: PathBuf },
    #[error("{} has been write-protected, and not by the job", .0.display())]
    WriteProtected(PathBuf),
    #[error("{path} cannot be put back, as {} cannot be written: {}", .unwritable.display(), .errno.desc())]
    NotWritable { path: RealPath, unwritable: PathBuf, errno: Errno },
    #[error("{path} cannot be put back, as the prefix {} is in its way; move that", .prefix.display())]
    PrefixInTheWay { path: RealPath, prefix: PathBuf },
    #[error("the job had a lock on {0}, which another process holds now")]
    LockHeld(RealPath),
    #[error("the job had a lock on {0}, which its server now keeps for another process, or for a host that is lost")]
    LockKeptByServer(RealPath),
}

impl Problem {
    /// Returns the doubt that the user would have to accept, unless the problem leaves no way to restart.
    fn doubt(&self) -> Option<Doubt> {
        Some(match self {
            Self::ContentsNotSaved { .. } | Self::LinkNotKept(_) => Doubt::LostContents,
            Self::InputChanged { .. } => Doubt::ChangedInput,
            Self::NotNoted(_) | Self::LogDamaged { .. } => Doubt::LogGap,
            Self::FilesWouldMerge { .. } | Self::FileWouldSplit { .. } => Doubt::Sharing,
            Self::ForeignChange(_) | Self::EditedSinceLaunch(_) => Doubt::ForeignChanges,
            Self::ForeignFile { .. } => Doubt::ForeignFiles,
            Self::WriteProtected(_) => Doubt::WriteProtected,
            Self::NotWritable { .. } => Doubt::Unwritable,
            Self::LockKeptByServer(_) => Doubt::StaleLock,
            Self::PrefixInTheWay { .. } | Self::LockHeld(_) => return None,
        })
    }
}

impl From<LogFault> for Problem {
    fn from(LogFault { file, cause }: LogFault) -> Self {
        Self::LogDamaged { file, cause }
    }
}

/// What has become of a file of which there is no copy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UnsavedChange {
    Missing,
    MaybeRewritten,
}

impl fmt::Display for UnsavedChange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Missing => "is missing",
            Self::MaybeRewritten => "may have been rewritten in place since",
        })
    }
}

/// The problems that one node has found.
pub struct Problems<'a> {
    accepted: &'a Doubts,
    warnings: Vec<String>,
    doubtful: Vec<Problem>,
    fatal: Vec<Problem>,
}

impl<'a> Problems<'a> {
    pub fn new(accepted: &'a Doubts) -> Self {
        Self { accepted, warnings: Vec::new(), doubtful: Vec::new(), fatal: Vec::new() }
    }

    pub fn accepts(&self, doubt: Doubt) -> bool {
        self.accepted.contains(doubt)
    }

    /// Refuses the restart for `problem`, unless the user accepts its doubt.
    pub fn add(&mut self, problem: Problem) {
        match problem.doubt() {
            Some(doubt) if self.accepted.contains(doubt) => self.warnings.push(format!("forced: {problem}")),
            Some(_) if self.doubtful.last() == Some(&problem) => {}
            Some(_) => self.doubtful.push(problem),
            None => self.add_fatal(problem),
        }
    }

    /// Refuses the restart whatever the user accepts, as the job's processes could not be restored.
    pub fn add_fatal(&mut self, problem: Problem) {
        self.fatal.push(problem);
    }

    /// Returns a warning for each problem that has been accepted, or the refusal.
    pub fn finish(mut self) -> Result<Vec<String>, RollbackRefused> {
        if !self.fatal.is_empty() {
            return Err(RollbackRefused::Impossible(self.fatal));
        }
        if !self.doubtful.is_empty() {
            return Err(RollbackRefused::Doubtful(self.doubtful));
        }
        self.warnings.dedup();
        Ok(self.warnings)
    }
}

/// A restart is refused because of the job's files.
#[derive(Debug, thiserror::Error)]
pub enum RollbackRefused {
    /// The restart cannot work.
    #[error("{}", summarize(.0))]
    Impossible(Vec<Problem>),
    /// The restart can work, but may give a wrong result or undo what is not the job's.
    #[error("{}. No file was changed. {}", summarize(.0), overrides(.0))]
    Doubtful(Vec<Problem>),
}

fn summarize(problems: &[Problem]) -> String {
    let mut parts: Vec<_> = problems.iter().take(MAX_PROBLEMS_SHOWN).map(ToString::to_string).collect();
    if problems.len() > MAX_PROBLEMS_SHOWN {
        parts.push(format!("and {} more", problems.len() - MAX_PROBLEMS_SHOWN));
    }
    parts.join("; ")
}

fn overrides(problems: &[Problem]) -> String {
    let doubts: Doubts = problems.iter().filter_map(Problem::doubt).collect();
    let effects: Vec<_> = doubts.iter().map(Doubt::effect).collect();
    let mut text = format!("With {doubts}, ckpt {} (--force accepts every doubt)", effects.join("; it "));
    if problems.iter().any(|problem| matches!(problem, Problem::EditedSinceLaunch(_))) {
        text += ". To start from the files as they are, launch once without --resume";
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(number: u32) -> RealPath {
        RealPath::new(format!("/{number}")).unwrap()
    }

    #[test]
    fn a_refusal_names_the_first_problems_and_counts_the_rest() {
        let message = RollbackRefused::Impossible((0..7).map(path).map(Problem::LockHeld).collect()).to_string();
        assert!(message.ends_with("a lock on /4, which another process holds now; and 2 more"), "{message}");
    }

    #[test]
    fn accepting_one_doubt_accepts_no_other() {
        let accepted = Doubts::from_iter([Doubt::LogGap]);
        let mut problems = Problems::new(&accepted);
        problems.add(Problem::NotNoted(path(1)));
        problems.add(Problem::ForeignChange(path(2)));
        let message = problems.finish().unwrap_err().to_string();
        assert!(message.contains("/2") && message.contains("With --ckpoint-accept foreign-changes, "), "{message}");
        assert!(!message.contains("/1"), "{message}");
    }
}
