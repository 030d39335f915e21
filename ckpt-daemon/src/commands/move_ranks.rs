//! `ckpt move` asks the running job's launcher to take its ranks off a host, and shows how far that has got.

use super::Common;
use crate::{
    cli::values,
    hosts,
    protocol::command::{self, Answer, MoveOrder, Question, Status},
    report::{bar, stdout::print_json},
    step::site::Site,
};
use anyhow::{bail, ensure};
use ckpt_lib::doubt::{Doubt, Doubts};
use ckpt_storage::Holder;
use crossbeam_channel::{Receiver, RecvTimeoutError};
use std::{thread, time::Duration};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// The host to leave, as `ckpt status` names it
    #[arg(value_name = "HOST")]
    pub from: String,
    /// The host to go to, as [USER@]NAME; it may be one that the job already uses
    #[arg(value_name = "NEWHOST")]
    pub to: String,
    /// Move in spite of this doubt about the new host, which a refusal has named; may be a list
    #[arg(long, value_name = "DOUBT", value_delimiter = ',', value_parser = values::doubt(), hide_possible_values = true)]
    pub ckpoint_accept: Vec<Doubt>,
    /// Move even where the result cannot be vouched for: accept every doubt
    #[arg(long)]
    pub force: bool,
}

/// Runs the command, and returns the exit status.
pub fn run(common: &Common, args: &Args) -> anyhow::Result<u8> {
    ensure!(
        Site::for_launches().is_none(),
        "a job cannot move itself, and nothing was moved; run this outside the job"
    );
    let to = hosts::parse_one(&args.to)?;
    let accepted = Doubts::all_if(args.force).iter().chain(args.ckpoint_accept.iter().copied()).collect();
    let order = MoveOrder { from: hosts::parse_one(&args.from)?.name, to: to.name, user: to.user, accepted };
    let holder = super::running_launcher(common)?;
    let answer = thread::scope(|scope| {
        let (_asking, answered) = crossbeam_channel::bounded(0);
        if !common.quiet {
            scope.spawn(|| show_progress(&holder, answered));
        }
        command::ask(&holder, Question::Move(order))
    });
    match answer? {
        Answer::Moved { moved, .. } if common.json => print_json(&serde_json::to_value(moved)?)?,
        Answer::Moved { .. } if common.quiet => {}
        Answer::Moved { line, .. } => eprintln!("ckpt: {line}"),
        Answer::Failed(line) => bail!(line),
        other => bail!("the launcher's answer makes no sense: {other:?}"),
    }
    Ok(0)
}

/// Goes on until `answered` closes. Where there is no terminal, it prints a line for each phase that it sees.
fn show_progress(holder: &Holder, answered: Receiver<()>) {
    let bar = bar::bytes("ckpt: move".into(), 0);
    while answered.recv_timeout(PROGRESS_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        let Ok(Answer::Status(status)) = command::ask(holder, Question::Status) else { continue };
        let Status { moving: Some(moving), phase: Some(phase), .. } = *status else { continue };
        if bar.is_hidden() && bar.message() != phase {
            eprintln!("ckpt: moving from {} to {}: {phase}", moving.from, moving.to);
        }
        bar::update_bytes(&bar, moving.copied_bytes, None);
        bar.set_message(phase);
    }
    bar.finish_and_clear();
}
