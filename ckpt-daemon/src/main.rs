//! The `ckpt` binary. `docs/architecture.md` says how its modules fit together.

#![deny(unsafe_code)]

mod cli;
mod commands;
mod driver;
mod folders;
mod hosts;
mod job;
mod mpi;
mod protocol;
mod proxy;
mod report;
mod slurm;
mod stdio;
mod step;
mod supervisor;
mod sys;

use std::process::ExitCode;

fn main() -> ExitCode {
    sys::panic::exit_on_panic();
    let command = std::env::args_os().nth(1).unwrap_or_default();
    if command == "proxy" {
        return proxy::main();
    }
    if command == "standby" {
        return slurm::standby::main();
    }
    if command == ckpt_abi::step::PROXY_COMMAND {
        return step::proxy::main();
    }
    if command == ckpt_abi::step::SPAWN_COMMAND {
        return step::spawn::main();
    }
    ExitCode::from(cli::main().unwrap_or_else(|error| {
        eprintln!("ckpt: {error:#}");
        job::EXIT_FAILED
    }))
}
