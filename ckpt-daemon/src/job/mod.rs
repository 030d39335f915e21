//! What the user asked for, in a form that does not depend on how the command line spelt it.

pub mod binding;
pub mod cpu_baseline;
pub mod flow_tags;
pub mod programs;
pub mod record;
pub mod settings;
pub mod variables;

pub use ckpt_format::{
    finished::FinishedRecord as FinishedJob,
    job::{InputDigest, NamedVariables, output::RedirectedOutput},
};
use ckpt_lib::doubt::Doubts;
pub use settings::Starter;

use crate::folders::FolderMap;
use binding::Binding;
use ckpt_abi::message::{Rank, Stream, World};
use ckpt_storage::Location;
use settings::Settings;
use sha2::{Digest, Sha256};
use std::{ffi::OsString, path::PathBuf, time::Duration};

/// The exit status after a checkpoint and stop.
pub const EXIT_STOPPED: u8 = 75;
/// The exit status when `ckpt` itself fails.
pub const EXIT_FAILED: u8 = 125;
/// The exit status after `MPIEXEC_TIMEOUT`, as timeout(1) has it.
pub const EXIT_TIMED_OUT: u8 = 124;

/// A script's digest is among its job's named variables, under this name. No real variable has a `=` in its name.
pub const SCRIPT_DIGEST: &str = "=script";

/// The program and arguments of each section of a command line.
pub type CommandLine = Vec<Vec<OsString>>;

/// The path and length of each regular file to which the launcher has written the ranks' output.
pub type OutputLengths = Vec<(OsString, u64)>;

/// How far the ranks' output had got at a checkpoint. Its paths are those that the job knows.
#[derive(Clone, Debug, Default)]
pub struct SavedOutput {
    /// The files of `-outfile-pattern` and `-errfile-pattern`.
    pub file_lengths: OutputLengths,
    /// The contents of those files, unless there are very many.
    pub file_copies: Vec<RedirectedOutput>,
    /// The regular files that were the launcher's stdout and stderr.
    pub redirected: Vec<RedirectedOutput>,
    /// The streams whose last tagged output did not end a line.
    pub open_lines: Vec<(Rank, Stream)>,
}

/// A job as it was first launched. It is stored with every checkpoint.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Job {
    /// The launcher fills in `id` and `shield_sigterm`.
    pub world: World,
    pub binding: Binding,
    /// `--report-bindings`, which is for the launch alone.
    pub reports_bindings: bool,
    pub output: OutputOptions,
    /// This is false under `--no-ckpoint`.
    pub checkpoints: bool,
    /// This is `None` for a job of release 0.1.0.
    pub variables: Option<NamedVariables>,
}

impl Job {
    pub fn command_line(&self) -> CommandLine {
        self.world.programs.iter().map(|program| program.argv.clone()).collect()
    }

    /// This job, with its paths as one knows them whose `folders` have moved.
    pub fn with_job_paths(mut self, folders: &FolderMap) -> Self {
        let translate = |text: &mut OsString| *text = folders.job_text(text);
        for program in &mut self.world.programs {
            program.argv.iter_mut().for_each(translate);
            program.env.iter_mut().for_each(|(_, value)| translate(value));
            translate(&mut program.wdir);
        }
        self.variables.iter_mut().flatten().flatten().for_each(|(_, value)| translate(value));
        self.output.stdout_file.iter_mut().chain(&mut self.output.stderr_file).for_each(translate);
        self
    }

    /// Returns a hash of the programs, their arguments, their working folders and a script's text. The undo log stores it.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = Sha256::new();
        for word in self.world.programs.iter().flat_map(|program| program.argv.iter().chain([&program.wdir])) {
            hasher.update(word.as_encoded_bytes());
            hasher.update([0]);
        }
        for (_, digest) in self.variables.iter().flatten().flatten().filter(|(name, _)| name == SCRIPT_DIGEST) {
            hasher.update(digest.as_encoded_bytes());
        }
        let digest = hasher.finalize();
        u64::from_le_bytes(std::array::from_fn(|index| digest[index]))
    }
}

/// Where the ranks' output goes. Patterns take Hydra's `%r`, `%g`, `%p`, `%h`, `%t` and `%%`,
/// and `%s` for the stream's name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OutputOptions {
    /// The pattern for the tag that starts each line.
    pub prepend: Option<OsString>,
    /// The pattern for the ranks' stdout files, as an absolute path.
    pub stdout_file: Option<OsString>,
    /// The pattern for the ranks' stderr files, as an absolute path.
    pub stderr_file: Option<OsString>,
    pub merge_stderr: bool,
    pub print_exit_codes: bool,
}

/// A host that can carry ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// The name never starts with a dash, so that ssh cannot take it for an option.
    pub name: String,
    pub slots: u32,
    pub user: Option<String>,
}

/// What the launcher is to do.
#[derive(Clone, Debug)]
pub enum Start {
    /// `ckpt run`. With `resume`, restart the prefix's newest checkpoint if it has one.
    Run { job: Box<Job>, resume: bool },
    /// `ckpt restart`. Without a number, the newest checkpoint is used.
    Restart { num: Option<u64>, dry_run: bool },
}

/// What the command line of a restart says about the job.
/// Hydra has users repeat the job's command line at a restart, so that is accepted, and checked.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Expected {
    pub ranks: Option<u32>,
    /// Each program with its arguments, if any were named.
    pub commands: CommandLine,
    pub flow_tags: Option<bool>,
}

/// How a checkpoint's job differs from the one that the user has described.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum JobMismatch {
    #[error("the checkpoint has {saved} ranks, and cannot restart as {asked}; leave -n out")]
    RankCount { saved: u32, asked: u32 },
    #[error(
        "the checkpoint is of `{}`, not of the command given; use `ckpt restart` to go on with it",
        .0.join(&OsString::from(":")).join(" ".as_ref()).display()
    )]
    Command(CommandLine),
}

impl Expected {
    /// Refuses to restart another job than the one that the user described.
    pub fn check(&self, saved: &Job) -> Result<(), JobMismatch> {
        if let Some(asked) = self.ranks.filter(|&asked| asked != saved.world.size()) {
            return Err(JobMismatch::RankCount { saved: saved.world.size(), asked });
        }
        if !self.commands.is_empty() && self.commands != saved.command_line() {
            return Err(JobMismatch::Command(saved.command_line()));
        }
        Ok(())
    }
}

/// One call of the launcher.
#[derive(Clone, Debug)]
pub struct Request {
    pub start: Start,
    pub prefix: Location,
    /// The hosts from flags, the host file or the allocation. A restart that is given none uses the recorded ones.
    pub hosts: Vec<Host>,
    pub spare_hosts: Vec<Host>,
    pub settings: Settings,
    /// A restart checks this against the recorded job.
    pub expected: Expected,
    /// `--ckpoint-map`: the old and the new path of folders, both absolute.
    pub moves: Vec<(PathBuf, PathBuf)>,
    /// `MPIEXEC_TIMEOUT`: the job is ended after this time, without a checkpoint.
    pub timeout: Option<Duration>,
    /// `--ckpoint-deadline`: the job is checkpointed and stopped before this time.
    pub deadline: Option<std::time::SystemTime>,
    /// `--ckpoint-accept` and `--force`: the doubts that do not refuse a restart.
    pub accepted: Doubts,
    /// The launcher's `CUDA_VISIBLE_DEVICES`, which a restart uses on hosts that have none of their own.
    pub visible_gpus: Option<String>,
    /// The launcher's `FI_PROVIDER`, which a restart prefers to the job's own.
    pub providers: Option<String>,
    /// `--trust-owner`: accept another user's checkpoint.
    pub trust_owner: bool,
    /// The launch says nothing of checkpoints, so it may run beside others like it.
    pub shares_folder: bool,
    /// Print only warnings and errors.
    pub quiet: bool,
    /// How many times `-v` was given.
    pub verbosity: u8,
}
