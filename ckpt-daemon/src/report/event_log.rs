//! The entries of `notes/events.jsonl`. Scripts read them, so their keys stay as they are.

use super::{moves, notices, problems, wording};
use crate::{
    job::EXIT_FAILED,
    supervisor::notice::{Notice, OutageNotice},
};
use ckpt_storage::Location;
use serde_json::{Value, json};
use std::time::SystemTime;

/// Returns `None` for a notice that is not logged.
pub fn entry(notice: &Notice, prefix: &Location, slurm_job: Option<String>) -> Option<Value> {
    let mut entry = match notice {
        Notice::Launched { command, hosts, took } => json!({
            "event": "launch", "command": wording::command_line(command),
            "hosts": hosts, "seconds": took.as_secs_f64(), "slurm_job": slurm_job,
        }),
        Notice::Restarted { num, hosts, took, .. } => json!({
            "event": "restart", "num": num, "hosts": hosts, "seconds": took.as_secs_f64(), "slurm_job": slurm_job,
        }),
        Notice::Network(provider) => json!({
            "event": "network", "network": wording::network(Some(provider)), "provider": provider.name,
        }),
        Notice::CheckpointComplete(summary) => json!({
            "event": "checkpoint", "num": summary.num, "parent": summary.parent,
            "memory_bytes": summary.memory_bytes, "stored_bytes": summary.stored_bytes,
            "pause_seconds": summary.pause.as_secs_f64(), "seconds": summary.total.as_secs_f64(),
            "stop": summary.job_stopped,
        }),
        Notice::CheckpointFailed(failure) => json!({
            "event": "checkpoint_failed", "num": failure.num, "cause": notices::failure_reason(&failure.reason, prefix),
        }),
        Notice::Moved(summary) => {
            let mut entry = json!(moves::for_scripts(summary));
            entry["event"] = json!("move");
            entry
        }
        Notice::MoveFailed(failure) => json!({
            "event": "move_failed", "from": failure.order.from, "to": failure.order.to,
            "cause": notices::failure_reason(&failure.reason, prefix),
        }),
        Notice::SessionFailed { fault, lost_hosts } => {
            json!({ "event": "failure", "cause": problems::fault(fault, prefix), "lost_hosts": lost_hosts })
        }
        Notice::Survived(fault) => {
            json!({ "event": "failure", "cause": problems::fault(fault, prefix), "survived": true })
        }
        Notice::Damaged { num, problems } => {
            json!({ "event": "damage", "num": num, "cause": problems::list(problems, prefix) })
        }
        Notice::Outage(OutageNotice::Began { hosts, .. }) => json!({ "event": "outage", "hosts": hosts }),
        Notice::Outage(OutageNotice::Over) => json!({ "event": "outage_over" }),
        Notice::OutputLost(cause) => json!({ "event": "output_lost", "cause": cause }),
        Notice::Ended(Ok(status)) => json!({ "event": "end", "status": status }),
        Notice::Ended(Err(refusal)) => {
            json!({ "event": "end", "status": EXIT_FAILED, "cause": notices::refusal(refusal, prefix) })
        }
        _ => return None,
    };
    entry["time"] = json!(humantime::format_rfc3339_millis(SystemTime::now()).to_string());
    Some(entry)
}
