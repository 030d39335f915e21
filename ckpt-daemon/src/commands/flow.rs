//! `ckpt flow` installs a host's tagger, or runs the OpenFlow controller. The doc comments here are the help.

use crate::hosts::text_file;
use anyhow::{Context, Result};
use ckpt_flow::{Config, tagger};
use clap::{Subcommand, ValueHint};
use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Install or remove the BPF program that writes tags into this host's packets; needs root
    #[command(subcommand)]
    Tagger(TaggerCommand),
    /// Serve OpenFlow 1.3 switches, and route tagged packets by their MPI call
    #[command(after_help = "Example of a settings file:\n  [primitives]\n  \
        bcast = { module = \"pin\", spine = \"spine1\" }\n  alltoall = { module = \"spread\" }")]
    Controller {
        /// Where switches connect; whoever can reach this address can pose as a switch
        #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:6653")]
        listen: SocketAddr,
        /// A TOML file that says which primitive gets which module; by default all are spread
        #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
        config: Option<PathBuf>,
    },
}

#[derive(Debug, Subcommand)]
pub enum TaggerCommand {
    /// Put a tagger on an interface that leads to the controller's switches; it stays until the host restarts
    Install {
        /// The network interface, such as eth0
        #[arg(value_name = "IFACE")]
        interface: String,
    },
    /// Take the tagger off an interface; running jobs go on with DSCP
    Remove {
        /// The network interface, such as eth0
        #[arg(value_name = "IFACE")]
        interface: String,
    },
}

/// Returns the exit status. The controller runs until it is killed.
pub fn run(command: &Command) -> Result<u8> {
    match command {
        Command::Tagger(TaggerCommand::Install { interface }) => {
            tagger::install(interface)?;
            tracing::info!("{interface} has a tagger; only switches under `ckpt flow controller` deliver what it tags");
        }
        Command::Tagger(TaggerCommand::Remove { interface }) => {
            if tagger::remove(interface)? {
                tracing::info!("the tagger of {interface} is removed");
            } else {
                tracing::info!("{interface} has no tagger");
            }
        }
        Command::Controller { listen, config } => {
            let read = |path: &PathBuf| {
                read_config(path)
                    .with_context(|| format!("the controller was not started, because of {}", path.display()))
            };
            ckpt_flow::serve(*listen, config.as_ref().map(read).transpose()?.unwrap_or_default())?;
        }
    }
    Ok(0)
}

fn read_config(path: &Path) -> Result<Config> {
    let bytes = text_file::read(path)?;
    let lines: Vec<_> = text_file::lines(&bytes)?.into_iter().map(|(_, line)| line).collect();
    Config::parse(&String::from_utf8_lossy(&lines.join(&b'\n')))
}
