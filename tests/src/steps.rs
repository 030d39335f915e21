//! The shared test program, `tests/programs/steps.c`, and the helpers that follow its output.

use crate::{
    Cluster, Job, Launch, Mpi, Outcome, program,
    system::{clean_command, output_of},
};
use std::{
    fmt, fs,
    os::unix::{fs::symlink, process::ExitStatusExt},
};

/// A command line of the shared test program, which `Display` prints.
#[derive(Clone, Debug)]
pub struct Steps {
    path: String,
    options: Vec<String>,
}

impl Steps {
    /// By default the program takes ten steps round a ring, with 256 KiB messages and 1 MiB of memory per rank.
    pub fn new(mpi: Mpi) -> Self {
        Self { path: program("steps", mpi), options: Vec::new() }
    }

    /// Adds options, as the head of `steps.c` lists them: `"--pattern all --steps 50"`.
    pub fn with(mut self, options: &str) -> Self {
        self.options.extend(options.split_whitespace().map(String::from));
        self
    }

    /// Returns the program's path, without its options.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Returns the checksum of an uninterrupted run, worked out in one process with no MPI and no `ckpt`.
    pub fn checksum(&self, ranks: usize) -> String {
        let mut model = clean_command(program("steps", Mpi::None));
        output_of(model.args(&self.options).args(["--model", &ranks.to_string()])).trim().to_owned()
    }
}

impl fmt::Display for Steps {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.path)?;
        self.options.iter().try_for_each(|option| write!(f, " {option}"))
    }
}

impl Cluster {
    /// Lets a program that uses `gate.h` go as far as this step. There it stays busy, but gets no further.
    pub fn hold_at(&self, step: u64) {
        symlink(step.to_string(), self.path("gate.new")).unwrap();
        fs::rename(self.path("gate.new"), self.path("gate")).unwrap();
    }

    /// Lets a program that is held by [`hold_at`](Self::hold_at) run to its end.
    pub fn release(&self) {
        self.hold_at(u64::MAX);
    }

    /// Lets a held job go on to this step, and holds it there.
    #[track_caller]
    pub fn go_to(&self, job: &mut Job, step: u64) {
        self.hold_at(step);
        job.wait_for_step(step);
    }

    /// Lets a held job go on to this step, and checkpoints it there.
    #[track_caller]
    pub fn checkpoint_at(&self, job: &mut Job, step: u64) -> u64 {
        self.go_to(job, step);
        job.checkpoint()
    }

    /// Kills the launcher, and waits for the rest of the job to follow it.
    #[track_caller]
    pub fn crash(&self, mut job: Job) {
        assert_eq!(job.kill().status.signal(), Some(libc::SIGKILL), "the job had already ended");
        self.assert_nothing_left();
    }

    /// Returns the checksum that a program prints on the head under its library's own launcher.
    /// Call it before [`hold_at`](Self::hold_at), which would hold this run too.
    #[track_caller]
    pub fn native_checksum(&self, mpi: Mpi, ranks: usize, app: &str) -> String {
        let outcome = self.native(mpi, ranks, app).run();
        outcome.assert_success().checksums().concat()
    }

    /// Prepares a run on the head under the library's own launcher.
    pub fn native(&self, mpi: Mpi, ranks: usize, app: &str) -> Launch {
        let options = match mpi {
            Mpi::OpenMpi4 | Mpi::OpenMpi5 => "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1",
            _ => "",
        };
        self.command(&format!("{} {options} -n {ranks} {app}", mpi.tool("mpiexec")))
    }
}

impl Job {
    #[track_caller]
    pub fn wait_for_step(&mut self, step: u64) {
        self.wait_for_stdout(&format!("step {step} done"));
    }
}

impl Outcome {
    /// Lists the steps that this run printed.
    pub fn steps(&self) -> Vec<u64> {
        self.stdout.lines().filter_map(|line| line.strip_prefix("step ")?.strip_suffix(" done")?.parse().ok()).collect()
    }

    /// Asserts that the run succeeded, and printed this checksum once.
    #[track_caller]
    pub fn assert_checksum(&self, expected: &str) -> &Self {
        self.assert_success();
        assert_eq!(self.checksums(), [expected], "the checksum is wrong");
        self
    }

    fn checksums(&self) -> Vec<&str> {
        self.stdout.lines().filter_map(|line| line.strip_prefix("checksum ")).collect()
    }

    /// Asserts that the run did not begin again, and printed the steps after this one, each once and in order.
    #[track_caller]
    pub fn assert_resumed_after(&self, step: u64) -> &Self {
        assert!(!self.stdout.lines().any(|line| line == "start"), "the program began again");
        let steps = self.steps();
        let expected: Vec<_> = (step + 1..).take(steps.len().max(1)).collect();
        assert_eq!(steps, expected, "the program did not resume after step {step}");
        self
    }
}
