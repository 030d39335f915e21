//! The words for problems and faults.

use super::wording;
use crate::supervisor::{
    problem::{Fault, HostProblems, Problem, StartupStep},
    round::{Phase, space::Shortage},
};
use bytesize::ByteSize;
use ckpt_abi::message::Exit;
use ckpt_storage::Location;
use humantime::format_duration;

/// One line for many problems.
pub fn list(problems: &HostProblems, prefix: &Location) -> String {
    let texts: Vec<_> = problems.0.iter().map(|(host, cause)| (host.as_deref(), problem(cause, prefix))).collect();
    wording::causes(texts.iter().map(|(host, text)| (*host, text.as_str())))
}

fn problem(problem: &Problem, prefix: &Location) -> String {
    match problem {
        Problem::Reported(text) => text.clone(),
        &Problem::StartupStalled(step, waited) => {
            format!("no progress for {} while {}", format_duration(waited), startup_step(step))
        }
        &Problem::RoundStalled(stalled, waited) => {
            format!("no progress for {} while {}", format_duration(waited), phase(stalled))
        }
        Problem::NotAHostOfTheJob(hosts) => format!("the job has no ranks there, but on {}", wording::hosts(hosts)),
        Problem::MoveToSameHost => "the two hosts are the same".into(),
        Problem::StopComesFirst => "the job must take a checkpoint and stop".into(),
        Problem::DrainStalled(hosts, waited) => {
            format!("{} made no progress for {}", wording::hosts(hosts), format_duration(*waited))
        }
        Problem::DrainInterrupted => "the wait was interrupted".into(),
        Problem::WrongAnswer => "its proxy has answered another step".into(),
        &Problem::DiskSpace(Shortage { expected_bytes, free_bytes, reserve_bytes }) => format!(
            "skipped for lack of disk space: it may take {}, the prefix has {} free, and {} is kept for the \
             job's own output. Free some space with `ckpt prune`, or limit the checkpoints with --ckpoint-keep",
            ByteSize(expected_bytes),
            ByteSize(free_bytes),
            ByteSize(reserve_bytes)
        ),
        &Problem::PrefixSilent(waited) => format!("{prefix} has not answered in {}", format_duration(waited)),
        &Problem::HeldOff(rank, waited) => {
            format!("rank {rank} has held checkpoints off for {}", format_duration(waited))
        }
        Problem::ProxyEnded => "its proxy has ended".into(),
        Problem::ProxyGarbled(cause) => format!("its proxy cannot be understood: {cause}"),
        &Problem::ProxySilent(waited) => format!("it has been silent for {}", format_duration(waited)),
        Problem::StarterEnded { program, status, last_lines } => {
            let program = program.as_deref().unwrap_or("it");
            let status = status.map_or(String::new(), |status| format!(" ({status})"));
            format!("cannot start a proxy: {program} ended{status}{}", quoted(last_lines))
        }
        Problem::NoConnection { waited, last_lines } => {
            format!("cannot start a proxy: none has called back in {}{}", format_duration(*waited), quoted(last_lines))
        }
    }
}

fn quoted(lines: &[String]) -> String {
    lines.iter().map(|line| format!(": {line}")).collect()
}

/// Words a fault that arises among the ranks. No other can arise in a step.
pub fn program_fault(fault: &Fault) -> String {
    match fault {
        Fault::RankDied { host, rank, exit } => {
            let early = if matches!(exit, Exit::Code(_)) { " without calling MPI_Finalize" } else { "" };
            format!("rank {rank} on {host} {}{early}", wording::exit(*exit))
        }
        Fault::Aborted { host, rank, code } => format!("rank {rank} on {host} called MPI_Abort with code {code}"),
        Fault::JobRoot { host, reason } => wording::causes([(Some(host.as_str()), reason.as_str())]),
        Fault::Deadlock { error, .. } => error.to_string(),
        Fault::SpawnFailed { host, rank, .. } => format!("a world that rank {rank} on {host} has spawned has failed"),
        other => format!("{other:?}"),
    }
}

pub fn fault(fault: &Fault, prefix: &Location) -> String {
    match fault {
        Fault::Startup { problems, .. } | Fault::Hung(problems) => list(problems, prefix),
        Fault::NodeLost { host, ranks, problem: cause } => {
            let ranks = if ranks.is_empty() { String::new() } else { format!(" (ranks {})", wording::ranges(ranks)) };
            format!("lost {host}{ranks}: {}", problem(cause, prefix))
        }
        Fault::RankDied { .. }
        | Fault::Aborted { .. }
        | Fault::SpawnFailed { .. }
        | Fault::JobRoot { .. }
        | Fault::Deadlock { .. } => program_fault(fault),
        &Fault::LeaseUnconfirmed(waited) => format!(
            "{prefix} has not answered in {}, and another launcher may have taken it over",
            format_duration(waited)
        ),
        Fault::NotResumed { problems, .. } => format!("the job could not be resumed: {}", list(problems, prefix)),
    }
}

/// Whether the words for `fault` name `host`.
pub fn names_host(fault: &Fault, host: &str) -> bool {
    match fault {
        Fault::Startup { problems, .. } | Fault::Hung(problems) | Fault::NotResumed { problems, .. } => {
            problems.0.iter().any(|(named, _)| named.as_deref() == Some(host))
        }
        Fault::NodeLost { host: named, .. }
        | Fault::RankDied { host: named, .. }
        | Fault::SpawnFailed { host: named, .. }
        | Fault::Aborted { host: named, .. }
        | Fault::JobRoot { host: named, .. } => named == host,
        Fault::Deadlock { .. } | Fault::LeaseUnconfirmed(_) => false,
    }
}

pub fn startup_step(step: StartupStep) -> &'static str {
    match step {
        StartupStep::SetUp => "setting up",
        StartupStep::Meet => "connecting the hosts",
        StartupStep::Check => "checking the hosts",
        StartupStep::NoteStart | StartupStep::NoteBranch => "updating the prefix's notes",
        StartupStep::Restore | StartupStep::RollBackOutput => "restoring",
        StartupStep::Resume => "resuming",
        StartupStep::Launch => "starting the ranks",
    }
}

pub fn phase(phase: Phase) -> &'static str {
    match phase {
        Phase::SetUpNewHost => "setting the new host up",
        Phase::Introduce => "connecting the new host",
        Phase::CopyAhead => "copying memory",
        Phase::Arrive => "restoring on the new host",
        Phase::Prepare => "preparing",
        Phase::Pause => "pausing",
        Phase::Freeze => "freezing",
        Phase::Drain => "draining connections",
        Phase::Dump => "dumping",
        Phase::Resume => "resuming",
        Phase::Store => "storing",
        Phase::FlushOutput => "writing the job's output",
        Phase::Commit => "writing the manifest",
    }
}
