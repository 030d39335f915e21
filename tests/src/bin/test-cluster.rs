//! Brings a test cluster up and runs a command on its head, for trying things by hand.

use ckpt_tests::{Cluster, ClusterOptions, Mpi, program};
use std::{
    env,
    os::unix::fs::symlink,
    process::{ExitCode, Stdio},
};

const USAGE: &str =
    "usage: test-cluster [--nodes N] [--root] [--ipv6] [--no-sshd] [--mpi LIBRARY] [--program NAME]... [COMMAND]

Runs the shell command, or a shell, on the head of a cluster with hosts node1 to nodeN (default 2).
./steps and each tests/programs/NAME are in the working folder, built for LIBRARY:
mpich3, mpich4, mpich5 (the default), openmpi4, openmpi5, mvapich or none.";

#[derive(Default)]
struct Request {
    nodes: Option<usize>,
    options: ClusterOptions,
    mpi: Option<Mpi>,
    programs: Vec<String>,
    command: Option<String>,
}

fn parse(mut arguments: impl Iterator<Item = String>) -> Option<Request> {
    let libraries = [Mpi::Mpich3, Mpi::Mpich4, Mpi::Mpich5, Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mvapich, Mpi::None];
    let library = |name: String| libraries.into_iter().find(|mpi| format!("{mpi:?}").eq_ignore_ascii_case(&name));
    let mut request = Request { programs: vec!["steps".into()], ..Default::default() };
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--nodes" => request.nodes = Some(arguments.next()?.parse().ok()?),
            "--root" => request.options.as_root = true,
            "--ipv6" => request.options.ipv6_only = true,
            "--no-sshd" => request.options.without_sshd = true,
            "--mpi" => request.mpi = Some(library(arguments.next()?)?),
            "--program" => request.programs.push(arguments.next()?),
            _ if argument.starts_with('-') || request.command.is_some() => return None,
            _ => request.command = Some(argument),
        }
    }
    Some(request)
}

fn main() -> ExitCode {
    let Some(request) = parse(env::args().skip(1)) else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    let cluster = Cluster::with(request.nodes.unwrap_or(2), request.options);
    for name in &request.programs {
        symlink(program(name, request.mpi.unwrap_or(Mpi::Mpich5)), cluster.path(name)).unwrap();
    }
    let shell = match request.command {
        Some(command) => cluster.command("bash -c").arg(command),
        None => cluster.command("bash"),
    };
    let status = shell.stdin(Stdio::inherit()).into_command().status().unwrap();
    status.code().and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}
