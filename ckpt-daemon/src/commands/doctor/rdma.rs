//! Proves that a job over RDMA is checkpointed, goes on, and is restarted on RDMA and on TCP.

use super::probe::HostFeatures;
use super::process::CkptProcess;
use super::trial::{Trial, host_file};
use super::{Finding, Status};
use crate::job::Host;
use anyhow::{Context, Result, ensure};
use std::io::Write;

/// Hosts with no device get no finding. `all` has each host's own report.
pub(super) fn check(trial: &Trial, hosts: &[Host], all: &[(String, HostFeatures)]) -> Option<Finding> {
    let warning = |detail| Some(Finding { check: "rdma", host: None, status: Status::Warning, detail });
    if all.iter().all(|(_, features)| features.rdma.devices.is_empty()) {
        return None;
    }
    if let Some((host, obstacle)) =
        all.iter().find_map(|(host, features)| Some((host, features.rdma.obstacle.as_ref()?)))
    {
        return warning(format!("jobs will talk over TCP, since {host} {obstacle}"));
    }
    if let Some((host, _)) = all.iter().find(|(_, features)| !features.has_libfabric) {
        return warning(format!(
            "RDMA was not tried, as {host} has no libfabric.so.1. Add the folder of your MPI library's to LD_LIBRARY_PATH"
        ));
    }
    let outcome =
        checkpoint_and_restart(trial, hosts).context("give jobs --ckpoint-network tcp, as RDMA does not work");
    let success =
        "checkpointed messages over RDMA, went on, and restarted on RDMA and on TCP; the devices have counted them";
    Some(Finding::new("rdma", None, &outcome, success))
}

fn checkpoint_and_restart(trial: &Trial, hosts: &[Host]) -> Result<()> {
    let hosts = host_file(hosts)?;
    let restart = |network: &str| {
        CkptProcess::start(trial.command("restart").args([network, "-f"]).arg(hosts.path()).args(trial.options))
    };
    let mut first = trial.launch(&hosts, &["--ckpoint-network=rdma"], &["--rdma"])?;
    pass_over_rdma(&mut first, "launch")?;
    trial.checkpoint(&mut first, &[])?;
    pass_over_rdma(&mut first, "checkpoint")?;
    trial.stop(first)?;

    let mut second = restart("--ckpoint-network=rdma")?;
    pass_over_rdma(&mut second, "restart")?;
    trial.stop(second)?;

    let mut third = restart("--ckpoint-network=tcp")?;
    pass_messages(&mut third, "fallback")?;
    third.child.stdin = None;
    third.finish(0).context("after the restart on TCP")
}

fn pass_over_rdma(job: &mut CkptProcess, stage: &str) -> Result<()> {
    let is_carried = pass_messages(job, stage)?;
    ensure!(is_carried, "after the {stage}, the devices' counters show no traffic: {}", job.error_text());
    Ok(())
}

/// Returns whether the devices have counted the messages.
fn pass_messages(job: &mut CkptProcess, stage: &str) -> Result<bool> {
    if let Some(stdin) = &mut job.child.stdin {
        // A launcher that has already failed reads nothing, and its own message is the one to show.
        let _ = writeln!(stdin, "{stage}");
    }
    let answer = job.wait_for_line(&format!("passed {stage} ")).with_context(|| format!("after the {stage}"))?;
    Ok(answer == "true")
}
