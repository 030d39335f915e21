//! The command line.

use crate::commands::{self, Common};
use clap::Parser;
use std::ffi::OsString;

#[derive(Parser)]
#[command(name = "ckpt", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[arg(long = "ckpoint-prefix", env = "HYDRA_CKPOINT_PREFIX", default_value = "checkpoints", global = true)]
    prefix: OsString,
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    Checkpoint(commands::checkpoint::Args),
    List(commands::list::Args),
    Status(commands::status::Args),
    Verify(commands::verify::Args),
    Prune(commands::prune::Args),
}

pub fn main() -> anyhow::Result<u8> {
    let cli = Cli::parse();
    let prefix = ckpt_storage::Location::parse(&cli.prefix)?;
    let common = Common { prefix, trust_owner: false, json: cli.json, quiet: false };
    match &cli.command {
        Command::Checkpoint(args) => commands::checkpoint::run(&common, args),
        Command::List(args) => commands::list::run(&common, args),
        Command::Status(args) => commands::status::run(&common, args),
        Command::Verify(args) => commands::verify::run(&common, args),
        Command::Prune(args) => commands::prune::run(&common, args),
    }
}
