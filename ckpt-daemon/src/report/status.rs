//! The words for what a launcher is doing or would do: answers to commands, progress, and a dry run.

use super::{moves, notices, problems, wording};
use crate::{
    protocol::{
        address,
        command::{Answer, NodeStatus, Status},
    },
    supervisor::notice::{Activity, DryRun, JobStage, JobStatus, NodeReport, Reply},
};
use ckpt_storage::Location;

pub fn answer(reply: Reply, prefix: &Location) -> Answer {
    match reply {
        Reply::Complete(summary) => Answer::Complete { num: summary.num, line: notices::checkpoint_complete(&summary) },
        Reply::Failed(failure) => Answer::Failed(notices::checkpoint_failed(&failure, prefix)),
        Reply::Moved(summary) => Answer::Moved { moved: moves::for_scripts(&summary), line: moves::moved(&summary) },
        Reply::MoveFailed(failure) => Answer::Failed(notices::move_failed(&failure, prefix)),
        Reply::Blocked(stuck) => Answer::Failed(format!(
            "no checkpoint can be taken, nor a move made: {}",
            notices::stuck_round(&stuck, prefix)
        )),
        Reply::JobEndedFirst => Answer::Failed("the job ended before a checkpoint or move began".into()),
        Reply::Status(job) => Answer::Status(Box::new(status(*job))),
    }
}

fn status(job: JobStatus) -> Status {
    let state = match job.stage {
        JobStage::Starting => "starting",
        JobStage::Restarting => "restarting",
        JobStage::Running => "running",
        JobStage::Checkpointing => "checkpointing",
        JobStage::Moving => "moving",
        JobStage::Ending => "ending",
    };
    let node = |NodeReport { host, living_ranks, lost }| NodeStatus { host, ranks: living_ranks, lost };
    Status {
        host: address::host_name(),
        pid: std::process::id(),
        command: wording::command_line(&job.command),
        state: state.into(),
        phase: job.phase.map(|phase| problems::phase(phase).into()),
        moving: job.moving,
        nodes: job.nodes.into_iter().map(node).collect(),
        network: wording::network(job.provider.as_ref()).into(),
        provider: job.provider.map(|provider| provider.name),
        running_seconds: job.running_for.as_secs_f64(),
        restarts: job.restarts,
        last_checkpoint: job.last_checkpoint.map(|(num, _)| num),
        last_checkpoint_time: job.last_checkpoint.map(|(_, time)| humantime::format_rfc3339_seconds(time).to_string()),
        next_checkpoint_seconds: job.until_next_checkpoint.map(|left| left.as_secs_f64()),
        stop_seconds: job.until_stop.map(|left| left.as_secs_f64()),
        work_at_risk_seconds: job.work_at_risk.as_secs_f64(),
        paused_share: job.paused_for.div_duration_f64(job.running_for),
    }
}

pub fn activity(activity: Activity) -> &'static str {
    match activity {
        Activity::Startup(step) => problems::startup_step(step),
        Activity::Round(phase) => problems::phase(phase),
    }
}

/// `output_changes` says what would happen to the launcher's own output files, a line each.
pub fn dry_run(dry_run: &DryRun, output_changes: impl Iterator<Item = String>) -> String {
    let mut text = format!("A restart from checkpoint {} would put:\n", dry_run.num);
    for (host, ranks) in &dry_run.ranks_by_host {
        text += &format!("  ranks {} on {host}\n", wording::ranges(ranks));
    }
    let mut changes = dry_run.file_changes.clone();
    changes.extend(output_changes);
    text += if changes.is_empty() { "It would change no file.\n" } else { "It would change:\n" };
    for change in changes {
        text += &format!("  {change}\n");
    }
    text
}
