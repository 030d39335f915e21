//! Starts one rank's process, and keeps the job root's ends of its descriptors.

use crate::{
    channel::Channel,
    descendants,
    environment::{self, Environment},
    input::Input,
    output::Output,
    sys::{self, ExecSetup},
};
use ckpt_abi::{
    message::{Exit, Launch, MpiStage, Program, Rank, Stream},
    search,
};
use libc::pid_t;
use nix::{
    sched::CpuSet,
    unistd::{AccessFlags, access},
};
use std::{
    io,
    os::{
        fd::{AsRawFd, RawFd},
        unix::{ffi::OsStrExt, net::UnixStream, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

/// How far a rank's process has got towards its end.
#[derive(Clone, Copy, PartialEq)]
pub enum ProcessState {
    Running,
    /// The process was reaped at this time. A child of it, such as a `tee`, may still be writing its output.
    Reaped(Exit, Instant),
    /// The launcher has been told of the exit.
    Reported,
}

/// A rank as the job root sees it.
pub struct RankProcess {
    pub rank: Rank,
    /// The process that the job root started. It leads its own session and process group.
    pub pid: pid_t,
    pub state: ProcessState,
    pub stage: MpiStage,
    /// The rank's own stdout and stderr, and those of the worlds that it has spawned.
    pub outputs: Vec<(Stream, Output)>,
    /// How the first of its spawned worlds that did not succeed has ended.
    pub spawned_failure: Option<Exit>,
    pub input: Input,
    /// The rank's PMI socket, which is `None` once the rank has closed its end.
    pub pmi: Option<Channel>,
    /// Another rank has died, and this one has not been sent the SIGUSR1 that says so.
    pub needs_death_signal: bool,
    /// One of the rank's processes has initialised MPI, whether or not the library spoke to the job root.
    pub ran_mpi: bool,
}

impl RankProcess {
    /// Starts the rank that is number `local_rank` on this node.
    ///
    /// `file_limit` is the user's soft and hard `RLIMIT_NOFILE`, which the job root has raised for itself.
    pub fn start(
        launch: &Launch,
        program: &Program,
        local_rank: usize,
        environment: &Environment,
        file_limit: (u64, u64),
    ) -> io::Result<Self> {
        let rank = launch.world.nodes[launch.node as usize].ranks[local_rank];
        let (name, arguments) = program.argv.split_first().ok_or_else(|| io::Error::other("no program was given"))?;
        let wdir = Path::new(&program.wdir);
        access(wdir, AccessFlags::X_OK)
            .map_err(|error| io::Error::other(format!("cannot enter {}: {}", wdir.display(), error.desc())))?;

        let (pmi, ranks_pmi) = UnixStream::pair()?;
        let (stdout, ranks_stdout) = io::pipe()?;
        let (stderr, ranks_stderr) = io::pipe()?;
        let (input, ranks_stdin) = if launch.world.stdin_rank == Some(rank) {
            let (reader, writer) = io::pipe()?;
            (Input::new(Channel::new(writer)?), reader.into())
        } else {
            (Input::default(), Stdio::null())
        };

        let setup = exec_setup(launch, local_rank, ranks_pmi.as_raw_fd(), file_limit)?;
        let mut command = Command::new(find_program(Path::new(name), wdir, environment));
        command.arg0(name).args(arguments).current_dir(wdir).env_clear().envs(&environment.0);
        command.stdin(ranks_stdin).stdout(ranks_stdout).stderr(ranks_stderr);
        setup.add_to(&mut command);
        Ok(Self {
            rank,
            pid: command.spawn()?.id() as pid_t,
            state: ProcessState::Running,
            stage: MpiStage::NotStarted,
            spawned_failure: None,
            outputs: vec![(Stream::Stdout, Output::new(stdout)?), (Stream::Stderr, Output::new(stderr)?)],
            input,
            pmi: Some(Channel::new(pmi)?),
            needs_death_signal: false,
            ran_mpi: false,
        })
    }

    /// Sends the SIGUSR1 by which MPICH learns of another rank's death, if one is due.
    ///
    /// The signal is lost if it comes before MPICH has set its handler, so it stays due until a process has one.
    pub fn send_death_signal(&mut self) {
        self.needs_death_signal &= self.state == ProcessState::Running && self.stage == MpiStage::Initialized;
        if !self.needs_death_signal {
            return;
        }
        for pid in descendants::process_tree(self.pid) {
            if descendants::has_handler(pid, libc::SIGUSR1) {
                sys::kill(pid, libc::SIGUSR1);
                self.needs_death_signal = false;
            }
        }
    }
}

/// Looks for a bare name in the rank's PATH, and then in its working folder.
fn find_program(name: &Path, wdir: &Path, environment: &Environment) -> PathBuf {
    if name.as_os_str().as_bytes().contains(&b'/') {
        return name.into();
    }
    let candidates = search::candidates(name.as_os_str(), wdir, environment.get("PATH"));
    let is_executable = |path: &PathBuf| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    candidates.into_iter().find(is_executable).unwrap_or_else(|| name.into())
}

fn exec_setup(launch: &Launch, local_rank: usize, pmi_socket: RawFd, file_limit: (u64, u64)) -> io::Result<ExecSetup> {
    let mut cpus = None;
    for &cpu in launch.cpus.get(local_rank).into_iter().flatten() {
        cpus.get_or_insert_with(CpuSet::new).set(cpu)?;
    }
    let mut ignored_signals = Vec::new();
    if launch.world.survive_deaths {
        ignored_signals.push(libc::SIGUSR1);
    }
    if environment::guards_sigterm(launch) {
        ignored_signals.push(libc::SIGTERM);
    }
    // Without a sandbox, nothing else would end the rank if the job root were killed.
    let dies_with_parent = !launch.sandboxed;
    Ok(ExecSetup { pmi_socket, cpus, ignored_signals, file_limit, dies_with_parent })
}
