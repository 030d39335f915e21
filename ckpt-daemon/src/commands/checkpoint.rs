//! `ckpt checkpoint` asks the running job's launcher for a checkpoint, and waits for it.

use super::Common;
use crate::{
    protocol::command::{self, Answer, Question},
    report::stdout::print_json,
    step::site::Site,
};
use anyhow::{Context, bail, ensure};
use ckpt_abi::call::{self, Call};

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// Stop the job once the checkpoint is durable
    #[arg(long)]
    pub stop: bool,
}

/// Runs the command, and returns the exit status.
pub fn run(common: &Common, args: &Args) -> anyhow::Result<u8> {
    if Site::for_launches().is_some() && !args.stop && !common.json {
        return ask_from_inside();
    }
    let holder = super::running_launcher(common)?;
    let spinner = (!common.quiet).then(|| crate::report::bar::waiting("taking a checkpoint"));
    let answer = command::ask(&holder, Question::Checkpoint { stop: args.stop });
    if let Some(spinner) = spinner {
        spinner.finish_and_clear();
    }
    match answer? {
        Answer::Complete { num, .. } if common.json => print_json(&serde_json::json!({ "num": num }))?,
        Answer::Complete { .. } if common.quiet => {}
        Answer::Complete { line, .. } => eprintln!("ckpt: {line}"),
        Answer::Failed(line) => bail!(line),
        other => bail!("the launcher's answer makes no sense: {other:?}"),
    }
    Ok(0)
}

/// A connection to the launcher would be in the checkpoint, and be broken after a restart. The job root's is not.
fn ask_from_inside() -> anyhow::Result<u8> {
    let (answer, _) = call::make(Call::Checkpoint).context("cannot reach the job root")?;
    ensure!(answer != call::Answer::Failed, "no checkpoint was taken; the job goes on");
    Ok(0)
}
