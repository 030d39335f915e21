//! Declares the commands to clap. The doc comments here are the help and the man pages.

use super::{
    option_variables,
    options::{DoctorOptions, RestartOptions, RunOptions, ScriptOptions},
};
use crate::commands;
use clap::{ArgAction, Args, CommandFactory, Parser, Subcommand, ValueHint};
use std::{ffi::OsString, path::PathBuf};

const EXAMPLES: &str = "\
Examples:
  ckpt run --ckpoint-interval 1h -f hosts -n 4 ./app   run, with a checkpoint every hour
  ckpt script --resume -f hosts job.sh                 run a job script with all its steps
  ckpt checkpoint                                      take one now
  ckpt list                                            see what is stored
  ckpt restart --ckpoint-num 2                         go on from checkpoint 2
  ckpt doctor -f hosts                                 prove that these hosts can do it";

const RUN_EXAMPLES: &str = "\
Examples:
  ckpt run -n 4 ./app input.dat
  ckpt run --ckpoint-interval 1h --ckpoint-keep 3 -hosts a:2,b:2 ./app
  ckpt run --resume ./app                  in a Slurm batch script
  ckpt run -n 1 ./ocean : -n 3 ./air       two programs in one job

SIGUSR1 or SIGALRM to the launcher takes a checkpoint.";

const SCRIPT_EXAMPLES: &str = r#"Examples:
  ckpt script --ckpoint-interval 1h -f hosts job.sh
  [ -d "${CKPT_JOB-}" ] || exec ckpt script --resume --requeue "$0" "$@"      as a Slurm script's first command

Each mpiexec, mpirun, srun or `ckpt run` in the script starts its ranks on the job's hosts, as part of the job."#;

const RESTART_EXAMPLES: &str = "\
Examples:
  ckpt restart                                 the newest checkpoint, on its own hosts
  ckpt restart --ckpoint-num 2 -hosts c,d      checkpoint 2, on other hosts
  ckpt restart --dry-run                       show which files would be rolled back

Settings that are not given keep the values of the checkpointed job.";

const LAUNCH_NOTES: &str = "\
An option takes one dash or two, and = or a space before its value. A flag beats its variable.

Exit status:
  0 to 255   the job's own: its first failed rank's, 128 + a signal, or MPI_Abort's code
  75         the job was stopped after a checkpoint, and can be restarted
  124        the job ran past --timeout
  125        ckpt itself failed
  141        the reader of stdout went away";

/// An MPI launcher that checkpoints and restarts unmodified programs, without root
#[derive(Debug, Parser)]
#[command(name = "ckpt", version, propagate_version = true, arg_required_else_help = true, max_term_width = 120)]
#[command(after_help = format!("{EXAMPLES}\n\n{LAUNCH_NOTES}"))]
pub struct Cli {
    #[command(subcommand)]
    pub action: Action,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "For every command")]
pub struct Global {
    /// Where the checkpoints are: a folder or s3://bucket/path; by default ./checkpoints
    #[arg(long, global = true, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub ckpoint_prefix: Option<OsString>,
    /// Accept another user's checkpoints; restarting one runs that user's code as you
    #[arg(long, global = true)]
    pub trust_owner: bool,
    /// Print only results, warnings and errors
    #[arg(long, short, global = true)]
    pub quiet: bool,
    /// Print what ckpt is doing; twice for more
    #[arg(long, short, global = true, action = ArgAction::Count)]
    pub verbose: u8,
}

// This adds `--json` to the arguments of a command that has a result to print.
#[derive(Debug, Args)]
pub struct WithJson<A: Args> {
    #[command(flatten)]
    pub args: A,
    /// Print the result as JSON
    #[arg(long, help_heading = None)]
    pub json: bool,
}

#[derive(Debug, Subcommand)]
pub enum Action {
    #[command(about = "Launch a job that can be checkpointed")]
    #[command(override_usage = "ckpt run [OPTIONS] PROGRAM [ARGS]... [: [OPTIONS] PROGRAM [ARGS]...]...")]
    #[command(after_help = format!("{RUN_EXAMPLES}\n\n{LAUNCH_NOTES}"))]
    Run(Box<RunOptions>),
    /// Run a job script, so that a checkpoint holds its shell and all its steps
    #[command(after_help = format!("{SCRIPT_EXAMPLES}\n\n{LAUNCH_NOTES}"))]
    Script(Box<ScriptOptions>),
    /// Restart a job from a checkpoint, on the same hosts or others
    #[command(after_help = format!("{RESTART_EXAMPLES}\n\n{LAUNCH_NOTES}"))]
    Restart(Box<RestartOptions>),
    /// Ask the running job for a checkpoint, and wait until it is durable
    #[command(after_help = "Example:\n  ckpt checkpoint --stop --ckpoint-prefix /scratch/run1")]
    Checkpoint(WithJson<commands::checkpoint::Args>),
    /// Move the running job's ranks from one host to another, with no rollback
    #[command(after_help = "Example:\n  ckpt move node3 node9 --ckpoint-prefix /scratch/run1")]
    Move(WithJson<commands::move_ranks::Args>),
    /// List the complete checkpoints, oldest first
    #[command(after_help = "Example:\n  ckpt list --json /scratch/run1")]
    List(WithJson<commands::list::Args>),
    /// Show the running job, and how much of its work is at risk
    #[command(after_help = "Example:\n  ckpt status --ckpoint-prefix /scratch/run1")]
    Status(WithJson<commands::status::Args>),
    /// Read the checkpoints in full, and name what is damaged
    #[command(after_help = "Example:\n  ckpt verify --ckpoint-num 2")]
    Verify(WithJson<commands::verify::Args>),
    /// Remove old checkpoints, and what failed ones left behind
    #[command(after_help = "Example:\n  ckpt prune --ckpoint-keep 2 --dry-run")]
    Prune(WithJson<commands::prune::Args>),
    /// Checkpoint and restore a small process on each host and its GPU, and a program if one is given
    #[command(after_help = "Examples:\n  ckpt doctor -f hosts --ckpoint-prefix /scratch/run1\n  \
        ckpt doctor -f hosts -n 4 ./app small.in\n\n\
        The exit status is 0 if every check passes, and 1 if one fails.")]
    Doctor(Box<WithJson<DoctorOptions>>),
    /// Route the packets of jobs with --flow-tags by the MPI call that they serve
    #[command(subcommand)]
    #[command(
        after_help = "Examples:\n  sudo ckpt flow tagger install eth0\n  ckpt flow controller --config flow.toml"
    )]
    Flow(commands::flow::Command),
    /// Unpack a CRIU that works into a private folder, from Debian's packages, without root
    SetupCriu {
        /// Where to put it; by default ${XDG_DATA_HOME:-~/.local/share}/ckpt/criu, where ckpt looks first
        #[arg(value_hint = ValueHint::DirPath)]
        folder: Option<PathBuf>,
    },
    /// Print a script that completes ckpt's options in a shell
    #[command(after_help = "Example:\n  source <(ckpt completions bash)")]
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
    /// Write the man pages
    Manpages {
        /// The folder for them, such as ~/.local/share/man/man1
        #[arg(value_hint = ValueHint::DirPath)]
        folder: PathBuf,
    },
    /// The process that `ckpt doctor` checkpoints
    #[command(hide = true)]
    Probe {
        /// Hold an array on a GPU, in place of a socket
        #[arg(long)]
        gpu: bool,
        /// Pass messages over RDMA, in place of holding a socket
        #[arg(long)]
        rdma: bool,
        /// Only print what this host has and lacks
        #[arg(long)]
        features: bool,
    },
}

/// Builds the whole grammar, so that it can be asked about its options.
pub fn command() -> clap::Command {
    let mut command = option_variables::add_to_help(Cli::command());
    command.build();
    command
}
