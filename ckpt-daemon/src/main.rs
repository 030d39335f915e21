//! The `ckpt` binary.

mod bar;
mod binding;
mod cli;
mod commands;
mod control;
mod hosts;
mod hub;
mod job;
mod launcher;
mod logging;
mod mpi;
mod proxy;
mod round;
mod settings;
mod stdout;
mod text_file;
mod tier;
mod variables;
mod wording;

use std::process::ExitCode;

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|word| word == "proxy") {
        return proxy::main();
    }
    if std::env::args_os().nth(1).is_some_and(|word| word == "standby") {
        return launcher::standby::main();
    }
    ExitCode::from(cli::main().unwrap_or_else(|error| {
        eprintln!("ckpt: {error:#}");
        job::EXIT_FAILED
    }))
}
