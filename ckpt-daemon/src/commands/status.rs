//! `ckpt status` describes the job that is running on a prefix, or else says what the prefix holds.

use super::Common;
use crate::{
    driver::read_finished,
    protocol::command::{self, Answer, Question, Status},
    report::{
        stdout::print,
        wording::{ranges, span},
    },
};
use anyhow::bail;
use ckpt_storage::Store;
use serde_json::json;

#[derive(Clone, Debug, clap::Args)]
pub struct Args {}

/// Runs the command, and returns the exit status.
pub fn run(common: &Common, _: &Args) -> anyhow::Result<u8> {
    let store = Store::open(&common.prefix, common.trust_owner)?;
    let answer = store.holder()?.map(|holder| command::ask(&holder, Question::Status)).transpose()?;
    let text = match answer {
        Some(Answer::Status(status)) if common.json => {
            let mut object = serde_json::to_value(status)?;
            object["running"] = json!(true);
            format!("{object:#}")
        }
        Some(Answer::Status(status)) => table(&status),
        Some(other) => bail!("the launcher's answer makes no sense: {other:?}"),
        None => describe_idle_prefix(&store, common.json)?,
    };
    print(&text)?;
    Ok(0)
}

fn describe_idle_prefix(store: &Store, as_json: bool) -> anyhow::Result<String> {
    let newest = store.numbers()?.pop();
    let status = read_finished(store)?.map(|finished| finished.status);
    if as_json {
        return Ok(format!("{:#}", json!({ "running": false, "last_checkpoint": newest, "finished_status": status })));
    }
    let finished = status.map_or(String::new(), |status| format!(": it has finished, with status {status}"));
    let saved = newest.map_or("There is no checkpoint".into(), |num| format!("Its newest checkpoint is {num}"));
    Ok(format!("No job is running on {}{finished}. {saved}.", store.location()))
}

fn table(status: &Status) -> String {
    let phase = status.phase.as_ref().map_or(String::new(), |phase| format!(" ({phase})"));
    let provider = status.provider.as_ref().map_or(String::new(), |name| format!(" (libfabric's {name} provider)"));
    let last = status.last_checkpoint.zip(status.last_checkpoint_time.as_ref());
    let next = match status.next_checkpoint_seconds {
        Some(left) => format!("in {}", span(left)),
        None if status.phase.is_some() => "under way".into(),
        None => "on request".into(),
    };
    let mut rows = vec![
        ("command", status.command.clone()),
        ("launcher", format!("pid {} on {}, for {}", status.pid, status.host, span(status.running_seconds))),
        ("state", format!("{}{phase}", status.state)),
        ("network", format!("{}{provider}", status.network)),
        ("last checkpoint", last.map_or("none".into(), |(num, time)| format!("{num}, at {time}"))),
        ("next checkpoint", next),
        ("work at risk", span(status.work_at_risk_seconds)),
        ("time paused", format!("{:.2}%", status.paused_share * 100.0)),
    ];
    if let Some(left) = status.stop_seconds {
        rows.push(("stops", format!("in {}, before its time limit", span(left))));
    }
    if status.restarts > 0 {
        rows.push(("restarts", status.restarts.to_string()));
    }
    for (index, node) in status.nodes.iter().enumerate() {
        let ranks = match node.ranks.as_slice() {
            _ if node.lost => "lost".into(),
            [] => "none".into(),
            ranks => ranges(ranks),
        };
        rows.push((if index == 0 { "ranks" } else { "" }, format!("{}: {ranks}", node.host)));
    }
    rows.iter().map(|(name, value)| format!("{name:<17}{value}")).collect::<Vec<_>>().join("\n")
}
