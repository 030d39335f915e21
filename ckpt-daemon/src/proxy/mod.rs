//! The per-node proxy: it does the launcher's steps, and passes the job's messages both ways.
//!
//! `ckpt proxy` is started once on each host and forks a proxy for each node there. Under
//! checkpoints a proxy is pid 1 of its node's sandbox, so nothing of the job can outlive it.
//!
//! `dispatch` maps each step to a function in `startup`, `round` or `moving`, and `state` says which steps may follow which.
//! `uplink` talks to the launcher over `link`, and `permit` suspends the ranks while the launcher is out of reach.

#![forbid(unsafe_code)]

mod broadcasts;
mod connect;
mod dispatch;
mod error;
mod fabric;
mod flow_tags;
mod folders;
mod fork;
mod link;
mod moving;
mod peers;
mod permit;
mod prefix_watch;
mod root_link;
mod round;
mod startup;
mod state;
mod tier;
mod uplink;

use crate::job::EXIT_FAILED;
use crate::protocol::{
    address,
    message::{Ticket, VERSION},
};
use anyhow::{Context, Result, ensure};
use ckpt_abi::{frame, message::NodeId};
use std::{process::ExitCode, time::Duration};

/// Runs `ckpt proxy`. Call it first thing in `main`, before any thread exists or logging is set up.
pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ckpt: proxy on {}: {error:#}", nix::unistd::gethostname().unwrap_or_default().display());
            ExitCode::from(EXIT_FAILED)
        }
    }
}

fn run() -> Result<()> {
    fork::reset_inherited_state()?;
    let ticket = read_ticket()?;
    crate::report::logging::init(false, ticket.verbosity);
    let Some(node) = fork::fork_for_each_node(our_nodes(&ticket)?)? else { return Ok(()) };
    // A failure here is the answer to the launcher's first step, so that the user is told once.
    let scratch = fork::fork_with_scratch(ticket.sandbox, &folders::moved_folders(&ticket.folders));
    let permit = permit::Permit::new(ticket.timing, ticket.sandbox && scratch.is_ok());
    let (step_sender, steps) = crossbeam_channel::unbounded();
    let root_queue = root_link::RootQueue::new();
    let uplink = uplink::connect(&ticket, node, permit, step_sender, root_queue.sender.clone())?;
    dispatch::serve(&ticket, scratch, uplink, steps, root_queue)
}

/// Ends the proxy, and with it the ranks.
fn exit() -> ! {
    std::process::exit(0)
}

fn exit_saying(cause: String) -> ! {
    // Whoever reads our stderr may be cut off too, so the end of the ranks does not wait for this write.
    std::thread::spawn(move || tracing::error!("the proxy on {} ends: {cause}", address::host_name()));
    std::thread::sleep(Duration::from_millis(10));
    exit()
}

fn read_ticket() -> Result<Ticket> {
    const NOT_FOR_USERS: &str =
        "no ticket came on stdin; `ckpt proxy` is started by `ckpt run`, which needs stdin passed on";
    let stdin = &mut std::io::stdin().lock();
    let version: String = frame::read(stdin).ok().flatten().context(NOT_FOR_USERS)?;
    ensure!(
        version == VERSION,
        "this is ckpt {VERSION}, and the launcher is {version}; install the same on every host"
    );
    frame::read(stdin)?.context(NOT_FOR_USERS)
}

/// The nodes that this host carries. Under srun all hosts get the same ticket.
fn our_nodes(ticket: &Ticket) -> Result<&[NodeId]> {
    if let [(_, nodes)] = &ticket.hosts[..] {
        return Ok(nodes);
    }
    let name = std::env::var("SLURMD_NODENAME").context("cannot tell which host this is: SLURMD_NODENAME")?;
    let entry = ticket.hosts.iter().find(|(host, _)| *host == name);
    let (_, nodes) = entry.with_context(|| format!("Slurm calls this host {name}, which is not among the job's"))?;
    Ok(nodes)
}
