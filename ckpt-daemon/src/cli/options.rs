//! Declares the options of the commands that launch a job. Their doc comments are the help and the man pages.

use super::values::{self, Mapping, StdinRank, Universe, Words};
use crate::job::{Starter, binding::Binding, settings::Interval};
use ckpt_abi::message::Mpi;
use ckpt_lib::fabric::NetworkChoice;
use ckpt_lib::{doubt::Doubt, host::Baseline};
use clap::{ArgGroup, Args, ValueHint, builder::BoolishValueParser};
use std::{
    ffi::OsString,
    path::PathBuf,
    time::{Duration, SystemTime},
};

/// Adds `#[arg(switch = true)]`, for a flag that a variable can set and that `--flag=no` turns off at a restart.
trait Switch {
    /// `bare` is the value of the flag when it is given with none.
    fn switch(self, bare: bool) -> Self;
}

impl Switch for clap::Arg {
    fn switch(self, bare: bool) -> Self {
        let arg = self.num_args(0..=1).require_equals(true).default_missing_value(bare.to_string());
        arg.value_name("yes|no").value_parser(BoolishValueParser::new()).hide_possible_values(true)
    }
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Hosts")]
pub struct HostOptions {
    /// Hosts with their slots, as in a:2,b:2 or node[01-04]:8
    #[arg(long, short = 'H', value_name = "LIST", visible_alias = "host", value_hint = ValueHint::Hostname)]
    #[arg(aliases = ["hostlist", "machine", "machines", "machinelist", "nodelist"])]
    pub hosts: Vec<String>,
    /// A file with one host a line: name, name:4 or name slots=4
    #[arg(long, short = 'f', value_name = "FILE", visible_alias = "machinefile")]
    pub hostfile: Option<PathBuf>,
    /// Ranks on each host, in place of its slots
    #[arg(long, short = 'N', value_name = "N", aliases = ["npernode", "perhost", "ntasks-per-node"], value_parser = values::count)]
    pub ppn: Option<u32>,
    /// How to reach hosts; by default srun in an allocation, fork for this host and ssh for others
    #[arg(long, value_name = "KIND", alias = "bootstrap", value_parser = values::starter())]
    pub launcher: Option<Starter>,
    /// A program to call in place of ssh
    #[arg(long, value_name = "PATH", alias = "bootstrap-exec")]
    pub launcher_exec: Option<PathBuf>,
    /// More arguments for ssh or srun
    #[arg(long, value_name = "WORDS", value_parser = values::words())]
    pub launcher_args: Option<Words>,
    /// The network interface that joins the hosts
    #[arg(long, value_name = "NAME", value_parser = values::interface)]
    pub iface: Option<String>,
    /// The ports that the launcher may listen on
    #[arg(long, value_name = "LOW:HIGH", value_parser = values::port_range)]
    pub port_range: Option<(u16, u16)>,
    /// The CRIU to use on every host; by default the first that works
    #[arg(long, value_name = "PATH", alias = "ckpoint-criu")]
    pub criu: Option<PathBuf>,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Checkpoints")]
pub struct CheckpointOptions {
    /// Checkpoint this often: 3600, 90s, 1h, 01:00:00, auto or off; by default only on request
    #[arg(long, value_name = "TIME", alias = "ckpoint-int", value_parser = values::interval)]
    pub ckpoint_interval: Option<Interval>,
    /// Restart from this checkpoint; by default a restart takes the newest whole one
    #[arg(long, value_name = "N")]
    pub ckpoint_num: Option<u64>,
    /// Keep only the newest N checkpoints; by default all
    #[arg(long, value_name = "N", value_parser = values::count)]
    pub ckpoint_keep: Option<u32>,
    /// Also save this file or folder, and roll it back at a restart; may be repeated
    #[arg(long, value_name = "PATH")]
    pub ckpoint_save: Vec<PathBuf>,
    /// Go on in the folder NEW, which the job then sees in place of OLD; may be repeated
    #[arg(long, value_name = "OLD=NEW", value_parser = values::folder_move())]
    pub ckpoint_map: Vec<(PathBuf, PathBuf)>,
    /// Save no copy of a larger file, and only cut it back; by default 4GiB
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub ckpoint_file_limit: Option<u64>,
    /// The most memory that a node may use to stage a checkpoint; by default what is free
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub ckpoint_buffer: Option<u64>,
    /// Write to this folder on each host's own disk first, and to the prefix in the background
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub ckpoint_local: Option<PathBuf>,
    /// Fail a step that makes no progress for this long; by default 120s
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    pub ckpoint_timeout: Option<Duration>,
    /// Track writes to memory, so that a checkpoint copies only what has changed [default: yes]
    #[arg(long, value_name = "yes|no", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub ckpoint_track: Option<bool>,
    /// Save the state of NVIDIA GPUs, and keep libraries from sharing their memory; not yet run on a real GPU
    #[arg(long, switch = true)]
    pub ckpoint_gpu: Option<bool>,
    /// The network between hosts; auto takes RDMA if every host has it [default: auto]
    #[arg(long, value_name = "KIND", value_parser = values::network())]
    pub ckpoint_network: Option<NetworkChoice>,
    /// The checkpointing library; blcr is taken to mean criu
    #[arg(long, value_name = "NAME", value_parser = ["criu", "blcr"])]
    pub ckpointlib: Option<String>,
    /// Restart in spite of this doubt, which a refusal has named; may be a list
    #[arg(long, value_name = "DOUBT", value_delimiter = ',', value_parser = values::doubt(), hide_possible_values = true)]
    pub ckpoint_accept: Vec<Doubt>,
    /// Restart even where the result cannot be vouched for: accept every doubt
    #[arg(long)]
    pub force: bool,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Time limits and failures")]
pub struct RecoveryOptions {
    /// Checkpoint and stop before then: 4h, 2030-01-31T18:00:00Z or a Unix time; by default the allocation's end
    #[arg(long, value_name = "TIME", value_parser = values::deadline)]
    pub ckpoint_deadline: Option<SystemTime>,
    /// On SIGTERM, checkpoint and stop
    #[arg(long, switch = true)]
    pub ckpoint_on_term: Option<bool>,
    /// Requeue the Slurm job after it has checkpointed and stopped
    #[arg(long, switch = true)]
    pub requeue: Option<bool>,
    /// After losing a rank or a host, roll back to the newest checkpoint, up to N times
    #[arg(long, value_name = "N")]
    pub max_restarts: Option<u32>,
    /// Hosts that take the place of lost ones
    #[arg(long, value_name = "LIST", value_hint = ValueHint::Hostname)]
    pub spare_hosts: Vec<String>,
    /// A host that is silent for this long is lost; by default 30s
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    pub ckpoint_heartbeat: Option<Duration>,
    /// The job's mean time between failures, for --ckpoint-interval auto
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    pub ckpoint_mtbf: Option<Duration>,
    /// Kill the job after this long, with no checkpoint
    #[arg(long, value_name = "TIME", value_parser = values::timeout)]
    pub timeout: Option<Duration>,
}

// These are the options that `run` and `restart` have in common.
#[derive(Clone, Debug, Args)]
pub struct LaunchOptions {
    #[command(flatten)]
    pub hosts: HostOptions,
    #[command(flatten)]
    pub checkpoints: CheckpointOptions,
    #[command(flatten)]
    pub recovery: RecoveryOptions,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "For the program that follows")]
#[command(group(ArgGroup::new("inherited").args(["envlist", "envnone", "envall"])))]
pub struct SectionOptions {
    /// The number of ranks; by default one for each slot
    #[arg(long, short = 'n', short_alias = 'c', alias = "ntasks", value_name = "N", value_parser = values::ranks)]
    pub np: Option<u32>,
    /// The folder to run in; by default the current one
    #[arg(long, value_name = "DIR", aliases = ["wd", "chdir"], value_hint = ValueHint::DirPath)]
    pub wdir: Option<PathBuf>,
    /// Set a variable; NAME VALUE works too
    #[arg(long, value_name = "NAME=VALUE", value_parser = values::assignment())]
    pub env: Vec<(OsString, OsString)>,
    /// Pass on only these of the launcher's variables
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub envlist: Option<Vec<OsString>>,
    /// Pass on none of the launcher's variables
    #[arg(long)]
    pub envnone: bool,
    /// Pass on all of the launcher's variables
    #[arg(long)]
    pub envall: bool,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "The job")]
#[command(group(ArgGroup::new("all_inherited").args(["genvlist", "genvnone", "genvall"])))]
#[command(group(ArgGroup::new("tag").args(["prepend_rank", "prepend_pattern", "tag_output"])))]
pub struct JobOptions {
    /// Set a variable for every program; NAME VALUE works too
    #[arg(long, value_name = "NAME=VALUE", value_parser = values::assignment())]
    pub genv: Vec<(OsString, OsString)>,
    /// Pass on or set a variable for every program
    #[arg(long, short = 'x', value_name = "NAME[=VALUE]")]
    pub export: Vec<OsString>,
    /// Like --envlist, for every program
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub genvlist: Option<Vec<OsString>>,
    /// Like --envnone, for every program
    #[arg(long)]
    pub genvnone: bool,
    /// Like --envall, for every program; the default
    #[arg(long)]
    pub genvall: bool,
    /// Set one of Open MPI's parameters
    #[arg(long, value_name = "NAME VALUE", aliases = ["gmca", "omca"], value_parser = values::assignment())]
    pub mca: Vec<(OsString, OsString)>,
    /// The program's MPI library; by default it is told from the program
    #[arg(long, value_name = "LIBRARY", value_parser = values::mpi())]
    pub mpi: Option<Mpi>,
    /// Keep the job's libraries to this level of processor, so that it can be restarted on older hosts
    #[arg(long, value_name = "LEVEL", value_parser = values::baseline())]
    pub ckpoint_cpu: Option<Baseline>,
    /// Mark TCP packets between hosts with the MPI call that they serve, so that switches can route by it
    #[arg(long, switch = true)]
    pub flow_tags: Option<bool>,
    /// Bind ranks to none, rr, user:0+1,2+3, or to a hwthread, core, l3cache, numa or socket, as in core:2
    #[arg(long, value_name = "WHAT", alias = "binding", value_parser = values::binding)]
    pub bind_to: Option<Binding>,
    /// Place ranks by slot, node, ppr:N:node or ppr:N:socket, or spread bound ranks by socket, numa and so on
    #[arg(long, value_name = "WHAT", value_parser = values::mapping)]
    pub map_by: Option<Mapping>,
    /// Place and bind each rank as a file says, with lines such as `rank 0=node1 slot=0-3`
    #[arg(long, value_name = "FILE", alias = "rf", conflicts_with_all = ["bind_to", "map_by", "nodes"])]
    pub rankfile: Option<PathBuf>,
    /// Spread the ranks evenly over this many of the hosts
    #[arg(long, value_name = "N", value_parser = values::count)]
    pub nodes: Option<u32>,
    /// The CPUs that each rank needs; with -bind-to core, it is bound to as many cores
    #[arg(long, value_name = "N", alias = "cpus-per-rank", value_parser = values::count)]
    pub cpus_per_task: Option<u32>,
    /// Print each rank's CPUs at the launch
    #[arg(long)]
    pub report_bindings: bool,
    /// Let the other ranks go on when one dies (ULFM)
    #[arg(long)]
    pub disable_auto_cleanup: bool,
    /// MPI_UNIVERSE_SIZE: a number, SYSTEM or INFINITE
    #[arg(long, value_name = "SIZE", value_parser = values::universe)]
    pub usize: Option<Universe>,
    /// Accepted and ignored: ranks may always outnumber slots
    #[arg(long)]
    pub oversubscribe: bool,
    /// Accepted and ignored: slots are never counted from a host's processors
    #[arg(long)]
    pub use_hwthread_cpus: bool,
    /// Accepted and ignored: root may always run a job
    #[arg(long)]
    pub allow_run_as_root: bool,
    /// Accepted and ignored: X is never forwarded
    #[arg(long)]
    pub disable_x: bool,

    /// The rank that reads stdin, or none; by default 0
    #[arg(long, value_name = "RANK", value_parser = values::stdin_rank, help_heading = OUTPUT)]
    pub stdin: Option<StdinRank>,
    /// Start each line with its rank
    #[arg(long, short = 'l', alias = "label", help_heading = OUTPUT)]
    pub prepend_rank: bool,
    /// Start each line with this: %r is the rank, %h the host, %p the node, %t the time, %s the stream
    #[arg(long, value_name = "PATTERN", value_parser = values::pattern(), help_heading = OUTPUT)]
    pub prepend_pattern: Option<OsString>,
    /// Start each line with its rank and stream, as Open MPI does
    #[arg(long, help_heading = OUTPUT)]
    pub tag_output: bool,
    /// Send stdout to files with this name, as in out.%r
    #[arg(long, value_name = "PATTERN", alias = "outfile", value_parser = values::pattern(), help_heading = OUTPUT)]
    pub outfile_pattern: Option<OsString>,
    /// Send stderr to files with this name
    #[arg(long, value_name = "PATTERN", alias = "errfile", value_parser = values::pattern(), help_heading = OUTPUT)]
    pub errfile_pattern: Option<OsString>,
    /// Send each rank's output to DIR/1/rank.N/stdout and stderr, as Open MPI does
    #[arg(long, value_name = "DIR", conflicts_with_all = ["outfile_pattern", "errfile_pattern"], help_heading = OUTPUT)]
    pub output_filename: Option<PathBuf>,
    /// Send stderr where stdout goes
    #[arg(long, conflicts_with = "errfile_pattern", help_heading = OUTPUT)]
    pub merge_stderr_to_stdout: bool,
    /// Print every rank's exit status at the end
    #[arg(long, help_heading = OUTPUT)]
    pub print_all_exitcodes: bool,
}

/// The heading in the help for the options about input and output.
const OUTPUT: &str = "Input and output";

/// The options that make no sense without checkpoints.
pub const NEED_CHECKPOINTS: [&str; 7] =
    ["resume", "ckpoint_interval", "ckpoint_num", "ckpoint_deadline", "ckpoint_on_term", "requeue", "max_restarts"];

#[derive(Clone, Debug, Args)]
pub struct RunOptions {
    /// The program and its arguments; a lone : starts another program's options
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub program: Vec<OsString>,
    /// Restart the prefix's newest checkpoint if it has one; also turns on --ckpoint-on-term
    #[arg(long, switch = true)]
    pub resume: Option<bool>,
    /// Launch with no sandbox and the library's own choice of transport; no checkpoint can be taken
    #[arg(long, conflicts_with_all = NEED_CHECKPOINTS)]
    pub no_ckpoint: bool,
    /// Read options and programs from a file, one section a line
    #[arg(long, value_name = "FILE", alias = "app")]
    pub configfile: Option<PathBuf>,
    /// Print what this build serves
    #[arg(long)]
    pub info: bool,
    #[command(flatten)]
    pub section: SectionOptions,
    #[command(flatten)]
    pub launch: LaunchOptions,
    #[command(flatten)]
    pub job: JobOptions,
}

#[derive(Clone, Debug, Args)]
pub struct ScriptOptions {
    /// The script and its arguments
    #[arg(value_name = "SCRIPT", required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub script: Vec<OsString>,
    /// Restart the prefix's newest checkpoint if it has one; also turns on --ckpoint-on-term
    #[arg(long, switch = true)]
    pub resume: Option<bool>,
    /// Run with no sandbox and the libraries' own choice of transport; no checkpoint can be taken
    #[arg(long, conflicts_with_all = NEED_CHECKPOINTS)]
    pub no_ckpoint: bool,
    /// Keep the job's libraries to this level of processor, so that it can be restarted on older hosts
    #[arg(long, value_name = "LEVEL", value_parser = values::baseline())]
    pub ckpoint_cpu: Option<Baseline>,
    /// Mark TCP packets between hosts with the MPI call that they serve, so that switches can route by it
    #[arg(long, switch = true)]
    pub flow_tags: Option<bool>,
    #[command(flatten)]
    pub launch: LaunchOptions,
}

#[derive(Clone, Debug, Args)]
pub struct RestartOptions {
    /// Check the hosts and show which files would change, but change and start nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Refuse a checkpoint that has another number of ranks
    #[arg(long, short = 'n', value_name = "N", value_parser = values::ranks)]
    pub np: Option<u32>,
    #[command(flatten)]
    pub launch: LaunchOptions,
}

#[derive(Clone, Debug, Args)]
pub struct DoctorOptions {
    /// Also run this program, checkpoint it and restart it; it writes its files as in any run
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub program: Vec<OsString>,
    /// The number of the program's ranks; by default one for each slot
    #[arg(long, short = 'n', value_name = "N", value_parser = values::ranks, requires = "program")]
    pub np: Option<u32>,
    /// How long the program runs before each of its two checkpoints
    #[arg(long, value_name = "TIME", value_parser = values::duration, default_value = "10s")]
    pub run_for: Duration,
    #[command(flatten)]
    pub hosts: HostOptions,
}
