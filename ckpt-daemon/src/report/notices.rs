//! The words for the supervisor's notices and refusals.

use super::{problems, resuming, wording};
use crate::supervisor::{
    notice::{
        CheckpointFailure, CheckpointSummary, FailureReason, MoveFailure, NoRecovery, Notice, OutageNotice, OutputSink,
        Refusal, StopReason, StuckRound, Termination,
    },
    problem::Fault,
};
use bytesize::ByteSize;
use ckpt_storage::Location;
use humantime::format_duration;
use std::collections::BTreeSet;

const SEVERAL_LAUNCHES: &str = "If this is one of several launches, `ckpt script` can save them as one job";

/// A line for stderr, without the `ckpt: ` that starts it.
pub enum Message {
    /// `--quiet` leaves this out.
    Info(String),
    Warning(String),
}

/// Returns `None` for a notice that is only for the event log.
pub fn message(notice: &Notice, prefix: &Location) -> Option<Message> {
    use Message::{Info, Warning};
    let list = |list| problems::list(list, prefix);
    let fault_text = |fault| problems::fault(fault, prefix);
    Some(match notice {
        Notice::AlreadyFinished(status) => Warning(format!(
            "the job in {prefix} has already finished, with status {status}; it is not run again. {SEVERAL_LAUNCHES}"
        )),
        Notice::RestartingFinishedJob(status) => Warning(format!(
            "this job has finished once, with status {status}; a restart takes its files back to the checkpoint"
        )),
        Notice::StartingAnotherJob(differences) => Warning(format!(
            "the job that has finished in {prefix} had {}; this one is run from its start",
            resuming::differences(differences)
        )),
        Notice::VariablesKept(names) if resuming::is_script(names) => Warning(format!(
            "the script has been edited, but the job goes on with the text that it was started with. To run the new \
             one from its start, remove {prefix}, or name another prefix with --ckpoint-prefix"
        )),
        Notice::VariablesKept(names) => Warning(format!(
            "the job goes on with the values of {} that it was started with, not those on this command line; \
             for another job, name another prefix with --ckpoint-prefix",
            resuming::variables(names)
        )),
        Notice::FlowTagsKept(are_on) => Warning(format!(
            "the job goes on {} flow tags, as it was launched; --flow-tags counts only for a new job",
            if *are_on { "with" } else { "without" }
        )),
        Notice::Moved(summary) => Info(super::moves::moved(summary)),
        Notice::MoveFailed(failure) => Warning(move_failed(failure, prefix)),
        Notice::FolderMoved { old, new } => {
            Info(format!("the job goes on in {}, which it sees as {}", new.display(), old.display()))
        }
        Notice::UnrelatedFolderMapped(old) => Warning(format!(
            "--ckpoint-map names {}, which is not where the job works; it is mapped all the same",
            old.display()
        )),
        Notice::RankCountKept { saved, asked } => {
            Warning(format!("the job goes on with the {saved} ranks that it was started with, not {asked}"))
        }
        Notice::StdinPipeReplaced(bytes) => Warning(format!(
            "the job had been given {bytes} bytes of a pipe on stdin that had not ended; \
             it gets this launcher's stdin as the rest, from its first byte"
        )),
        Notice::StdinFileReplaced(path) => Warning(format!(
            "the job had not read all of {path:?}; to give it the rest, restart with that file as stdin"
        )),
        Notice::StdinUnreadable { cause, retried_for: Some(time) } => Warning(format!(
            "cannot read stdin: {cause}; the job goes on, and this is tried again for {}",
            format_duration(*time)
        )),
        Notice::StdinUnreadable { cause, retried_for: None } => Warning(format!(
            "cannot read stdin: {cause}; the job is ended, so that it does not take that for the end of its input. \
             If it needs no input, give it </dev/null"
        )),
        Notice::Restarted { num, ranks, hosts, took } => Info(format!(
            "restarted from checkpoint {num} in {:.2} s: {} on {}",
            took.as_secs_f64(),
            match ranks {
                None => "the script and its steps".into(),
                Some(1) => "1 rank".into(),
                Some(ranks) => format!("{ranks} ranks"),
            },
            wording::hosts(hosts)
        )),
        Notice::Network(provider) => Info(format!(
            "ranks talk over {}: libfabric's {} provider, on {}",
            wording::network(Some(provider)).to_uppercase(),
            provider.name,
            provider.domain
        )),
        Notice::FromNode { host, text } => Warning(wording::causes([(Some(host.as_str()), text.as_str())])),
        Notice::FromStarter(line) => Warning(line.clone()),

        Notice::CheckpointComplete(summary) => Info(checkpoint_complete(summary)),
        Notice::CheckpointFailed(failure) => Warning(checkpoint_failed(failure, prefix)),
        Notice::ResumeIsSlow(late) => Warning(format!("{}; still waiting", list(late))),
        Notice::RoundStillStuck(stuck) => Warning(stuck_round(stuck, prefix)),
        Notice::LowSpace { free_bytes, room_for_checkpoints } => Warning(format!(
            "{prefix} has {} free, which is room for about {room_for_checkpoints} more checkpoints like this one; \
             --ckpoint-keep N keeps only the newest N",
            ByteSize(*free_bytes)
        )),

        Notice::CheckpointsAreOff => Warning("no checkpoint is taken: the job runs with --no-ckpoint".into()),
        Notice::CannotSuspend => Warning(
            "the launcher cannot be suspended, as its proxies would take it for lost; use `ckpt checkpoint --stop`"
                .into(),
        ),
        Notice::PassingInterruptOn => Info("passing the interrupt on to the ranks; a second one kills them".into()),
        Notice::Stopping(reason) => Info(format!("{}; taking a checkpoint and stopping", stop_reason(*reason))),
        Notice::StoppingBeforeStart(reason) => {
            Info(format!("{}; stopping before the job has run", stop_reason(*reason)))
        }
        Notice::StoppingAfterFault { fault, reason, latest } => {
            let saved = latest.map_or("no checkpoint was taken".into(), way_back);
            Warning(format!("{}; {}, so the job stops here; {saved}", fault_text(fault), stop_reason(*reason)))
        }
        Notice::Terminating(Termination::LeaseLost) => Warning(format!(
            "another launcher has taken {prefix} over; this copy of the job was ended, \
             so that the two do not write the same files"
        )),
        Notice::Terminating(Termination::TimedOut(timeout)) => Warning(format!(
            "the job has timed out after {} (MPIEXEC_TIMEOUT), and was ended",
            wording::span(timeout.as_secs_f64())
        )),
        Notice::AllocationEndUnknown(cause) => Warning(format!(
            "cannot find out when the Slurm allocation ends ({cause}); to be stopped in time, give --ckpoint-deadline"
        )),
        Notice::OutputLost(cause) => Warning(format!("some of the job's output is lost: {cause}")),

        Notice::Outage(notice) => Warning(outage(notice, prefix)),
        Notice::Survived(fault) => Warning(format!("{}; the other ranks go on", fault_text(fault))),
        Notice::RollingBack { fault, lost_hosts, to, restart } => {
            let target =
                to.map_or("the start, as there is no checkpoint yet".into(), |num| format!("checkpoint {num}"));
            let count = restart.map_or(String::new(), |(number, allowed)| format!(" (restart {number} of {allowed})"));
            Warning(format!("{}{}; rolling back to {target}{count}", fault_text(fault), also_lost(fault, lost_hosts)))
        }
        Notice::GaveUp { fault, reason, latest } => {
            let way_on = latest.map_or(String::new(), |num| format!(". {}", way_back(num)));
            Warning(format!("{}{}; the job was ended{way_on}", fault_text(fault), no_recovery(*reason)))
        }
        Notice::Interrupted { latest } => {
            Info(format!("the job was interrupted; {}", latest.map_or("no checkpoint was taken".into(), way_back)))
        }
        Notice::ProxiesRemain { hosts, fault } => {
            let cause = fault.as_ref().map_or(String::new(), |fault| format!("{}; ", fault_text(fault)));
            let hosts = wording::hosts(hosts);
            Warning(format!("{cause}the proxies on {hosts} were told to end, and have not yet done so"))
        }

        Notice::ExitCodes(nodes) => Warning(exit_codes(nodes)),
        Notice::WaitingForDrain => Info("waiting for the hosts to drain their checkpoints to the prefix".into()),
        Notice::DrainGoesOn => Info("the hosts are still draining checkpoints; a second interrupt leaves them".into()),
        Notice::WaitingForFence(hosts) => {
            Info(format!("waiting until the ranks on {} must have stopped by themselves", wording::hosts(hosts)))
        }
        Notice::NotDrained(problems) => Warning(format!(
            "not every checkpoint was drained to the prefix: {}. `ckpt list` shows how far each has got; \
             a restart on the same hosts drains the rest",
            list(problems)
        )),
        Notice::RetentionUnfinished => {
            Info("old checkpoints were still being removed; the next checkpoint or `ckpt prune` finishes that".into())
        }
        Notice::LeaseLeftToExpire(waited) => {
            Warning(format!("{prefix} has not answered in {}; its lease is left to run out", format_duration(*waited)))
        }
        Notice::WaitingForOutputCopy => Warning(format!("the job has ended; still copying its output to {prefix}")),
        Notice::WaitingForOutput(sink) => {
            let sink = match sink {
                OutputSink::Stdout => "stdout",
                OutputSink::Files => "an output file",
                OutputSink::Stderr => "stderr",
            };
            Warning(format!("the job has ended; still waiting for {sink} to take its output"))
        }

        // Like any program, the launcher says nothing when a signal or a closed pipe ends it.
        Notice::Terminating(Termination::Signal(_) | Termination::OutputClosed) => return None,
        // `StdinUnreadable` has said it, with the cause.
        Notice::Terminating(Termination::StdinUnreadable) => return None,
        Notice::Launched { .. } | Notice::Damaged { .. } | Notice::SessionFailed { .. } | Notice::Ended(_) => {
            return None;
        }
    })
}

fn outage(notice: &OutageNotice, prefix: &Location) -> String {
    match notice {
        OutageNotice::Began { hosts, limit } => format!(
            "nothing is heard from {}, so this host's network may be down; the job waits for up to {}",
            wording::hosts(hosts),
            format_duration(*limit)
        ),
        OutageNotice::WaitingForPrefix { limit } => format!(
            "{prefix} does not answer, and another launcher may have taken it over; the job waits for up to {}",
            format_duration(*limit)
        ),
        OutageNotice::Over => "the outage is over, and the job goes on".into(),
    }
}

pub fn refusal(refusal: &Refusal, prefix: &Location) -> String {
    match refusal {
        Refusal::Io(cause) => cause.clone(),
        Refusal::PrefixSilent(waited) => {
            format!("{prefix} has not answered in {}; no rank was started", format_duration(*waited))
        }
        Refusal::PrefixInUse { pid, host, .. } => format!(
            "{prefix} is in use: its job is still running (pid {pid} on {host}); no rank was started. Stop that job with \
             `ckpt checkpoint --stop`, or name another prefix with --ckpoint-prefix. {SEVERAL_LAUNCHES}"
        ),
        Refusal::PrefixHoldsFinishedJob => format!(
            "{prefix} holds the checkpoints of a job that has finished; no rank was started. To start afresh, \
             remove it, or name another prefix with --ckpoint-prefix. {SEVERAL_LAUNCHES}"
        ),
        Refusal::PrefixHoldsCheckpoints { newest } => format!(
            "{prefix} already holds a job's checkpoints (the newest is {newest}); no rank was started. Go on \
             with that job by `ckpt restart` or `ckpt run --resume`, or, to start afresh, remove it or name \
             another prefix with --ckpoint-prefix. {SEVERAL_LAUNCHES}"
        ),
        Refusal::PrefixOfAnotherCommand(command) => format!(
            "{prefix} belongs to another command, `{}`; no rank was started. Name another prefix with --ckpoint-prefix. \
             {SEVERAL_LAUNCHES}",
            wording::command_line(command)
        ),
        Refusal::PrefixOfAnotherJob { differences, has_finished } => {
            resuming::another_job(differences, *has_finished, prefix)
        }
        Refusal::FolderInDoubt(doubt) => resuming::folder_doubt(doubt, prefix),
        Refusal::StdinSilent(waited) => format!(
            "nothing has come on stdin for {}, so it is not known whether the job in {prefix} had the same input; \
             no rank was started. Give the input again, or use `ckpt restart`",
            format_duration(*waited)
        ),
        Refusal::StdinChanged(path) => format!(
            "{path:?} has changed since the job was given its start; no rank was started. Put the old contents back, \
             or pass --ckpoint-accept changed-input or --force to give the job the rest of the new ones"
        ),
        Refusal::OtherJob(mismatch) => mismatch.to_string(),
        Refusal::NoHostLeft => "no host is left to run the job on".into(),
        Refusal::StdinCannotBeReplayed => {
            "the job cannot be rolled back: it has read more from stdin since the checkpoint than is kept. \
             Give it a file as stdin, and not a pipe"
                .into()
        }
        Refusal::OutputRollbackFailed(cause) => format!("the job was not started: {cause}"),
        Refusal::OutputRollbackHangs => "rolling the output files back hangs; the job was not started".into(),
        Refusal::NotStarted(fault, reason) => {
            format!("{}{}; the job was not started", problems::fault(fault, prefix), no_recovery(*reason))
        }
    }
}

pub fn checkpoint_complete(summary: &CheckpointSummary) -> String {
    format!(
        "checkpoint {} complete: {} of memory, {} stored, paused {:.2} s, durable after {:.2} s{}",
        summary.num,
        ByteSize(summary.memory_bytes),
        ByteSize(summary.stored_bytes),
        summary.pause.as_secs_f64(),
        summary.total.as_secs_f64(),
        if summary.job_stopped { "; the job is stopped" } else { "" }
    )
}

pub fn checkpoint_failed(failure: &CheckpointFailure, prefix: &Location) -> String {
    format!("checkpoint {} failed: {}", failure.num, failure_reason(&failure.reason, prefix))
}

pub fn move_failed(failure: &MoveFailure, prefix: &Location) -> String {
    let MoveFailure { order, reason, has_switched } = failure;
    let (from, to) = (&order.from, &order.to);
    let when = if *has_switched { format!(" after {to} had taken over") } else { String::new() };
    format!("the move from {from} to {to} failed{when}: {}", failure_reason(reason, prefix))
}

pub fn failure_reason(reason: &FailureReason, prefix: &Location) -> String {
    match reason {
        FailureReason::Problems { problems, job_goes_on } => {
            format!("{}{}", problems::list(problems, prefix), if *job_goes_on { "; the job goes on" } else { "" })
        }
        FailureReason::Stuck(stuck) => stuck_round(stuck, prefix),
        FailureReason::JobFailed(fault) => problems::fault(fault, prefix),
        FailureReason::JobEnded => "the job ended first".into(),
    }
}

pub fn stuck_round(stuck: &StuckRound, prefix: &Location) -> String {
    let state = if stuck.job_is_paused { "the job stays paused" } else { "the job goes on without checkpoints" };
    format!("{}; {state} until that ends", problems::list(&stuck.late, prefix))
}

pub fn batch_shell_not_guarded(error: &anyhow::Error) -> String {
    format!(
        "SIGTERM would end the batch script, and Slurm the job with it, before a checkpoint is taken ({error:#}); \
         put `exec` before the command"
    )
}

pub fn srun_not_guarded(error: &anyhow::Error) -> String {
    format!(
        "cannot keep SIGTERM from srun ({error:#}); \
         `scancel --full --signal=TERM` would end the job without a checkpoint"
    )
}

fn stop_reason(reason: StopReason) -> &'static str {
    match reason {
        StopReason::Sigterm => "got SIGTERM",
        StopReason::TimeLimit => "the time limit is near",
    }
}

fn no_recovery(reason: NoRecovery) -> String {
    match reason {
        NoRecovery::NotWanted => String::new(),
        NoRecovery::SameFailureAgain => "; it failed in the same way before, so it is not restarted again".into(),
        NoRecovery::RestartsUsedUp(allowed) => format!("; all {allowed} restarts of --max-restarts are used up"),
    }
}

fn way_back(num: u64) -> String {
    format!("`ckpt restart` goes back to checkpoint {num}")
}

/// Names the lost hosts that the words for `fault` leave out.
fn also_lost(fault: &Fault, lost_hosts: &BTreeSet<String>) -> String {
    let unnamed: Vec<_> = lost_hosts.iter().filter(|host| !problems::names_host(fault, host)).collect();
    if unnamed.is_empty() { String::new() } else { format!("; lost {}", wording::hosts(unnamed)) }
}

pub fn exit_codes(nodes: &[(String, Vec<Option<u8>>)]) -> String {
    let mut line = String::from("exit codes:");
    for (host, statuses) in nodes {
        let codes: Vec<_> = statuses.iter().map(|status| status.map_or("-".into(), |code| code.to_string())).collect();
        line += &format!(" [{host}] {}", codes.join(","));
    }
    line
}
