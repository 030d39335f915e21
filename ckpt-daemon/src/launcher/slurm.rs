//! What the launcher asks of Slurm: when the allocation ends, and to be queued again.

use super::Outside;
use anyhow::{Context, Result, bail, ensure};
use crossbeam_channel::Sender;
use std::{
    process::Stdio,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};
use tokio::{process::Command, sync::Notify};

const TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_GAP: Duration = Duration::from_secs(3);

pub fn job_id() -> Option<String> {
    std::env::var("SLURM_JOB_ID").ok().filter(|id| id.parse::<u64>().is_ok())
}

/// When the allocation ends, as far as the launcher knows.
#[derive(Default)]
pub struct Allocation {
    pub end: Option<Instant>,
    last_awake: Option<Instant>,
    ask_again: Arc<Notify>,
}

impl Allocation {
    /// Has `outside` told of the end, and again from time to time, since an administrator can move it.
    pub fn watch(&self, job: String, outside: Sender<Outside>) {
        tokio::spawn(watch_time_limit(job, outside, self.ask_again.clone()));
    }

    /// Call it several times a second. Slurm gives back the time for which it has suspended a job,
    /// so after a long gap the end is put off until Slurm has been asked.
    pub fn allow_for_suspension(&mut self, now: Instant) {
        let gap = self.last_awake.replace(now).map_or(Duration::ZERO, |last| now - last);
        if gap > LONGEST_GAP {
            self.end = self.end.map(|end| end + gap);
            self.ask_again.notify_one();
        }
    }
}

async fn watch_time_limit(job: String, outside: Sender<Outside>, ask_again: Arc<Notify>) {
    let mut first = true;
    loop {
        let left = match show(&job).await.and_then(|shown| time_left(&shown)) {
            Ok(left) => {
                let _ = outside.send(Outside::TimeLimit(Ok(left.and_then(|left| Instant::now().checked_add(left)))));
                left
            }
            Err(error) if first => {
                let _ = outside.send(Outside::TimeLimit(Err(error)));
                None
            }
            Err(_) => Some(TIMEOUT),
        };
        first = false;
        let pause = left.map_or(Duration::MAX, |left| left / 4).clamp(Duration::from_secs(5), Duration::from_secs(600));
        let _ = tokio::time::timeout(pause, ask_again.notified()).await;
    }
}

/// Queues the job again, unless it was cancelled. Returns what became of it.
pub async fn requeue(job: &str) -> Result<&'static str> {
    let shown = show(job).await?;
    match fate(&shown) {
        Fate::Cancelled => Ok("was cancelled, and is not requeued"),
        Fate::Requeued => Ok("has been requeued by Slurm"),
        Fate::ToRequeue => scontrol(&["requeue", &own_name(job, &shown)]).await.map(|_| "is requeued"),
    }
}

/// Queues the job again if it runs on although Slurm has taken `node` out of it.
/// Returns whether the job still runs.
pub async fn requeue_if_without(job: &str, node: &str) -> Result<bool> {
    let shown = show(job).await?;
    if field(&shown, "JobState") != Some("RUNNING") {
        return Ok(false);
    }
    let nodes =
        scontrol(&["show", "hostnames", field(&shown, "NodeList").context("scontrol shows no NodeList")?]).await?;
    if nodes.lines().any(|name| name == node) {
        return Ok(true);
    }
    scontrol(&["requeue", &own_name(job, &shown)]).await.map(|_| false)
}

/// The id of an array's last task would name all of its tasks.
fn own_name(job: &str, shown: &str) -> String {
    let ids = shown.split_whitespace().take_while(|word| !word.starts_with("JobName="));
    let id = |name| ids.clone().find_map(|word| word.strip_prefix(name));
    id("ArrayJobId=").zip(id("ArrayTaskId=")).map_or(job.into(), |(array, task)| format!("{array}_{task}"))
}

#[derive(Debug, PartialEq)]
enum Fate {
    Cancelled,
    Requeued,
    ToRequeue,
}

/// A job that Slurm is ending shows as COMPLETING whatever the reason, so the reason is read from other fields.
fn fate(shown: &str) -> Fate {
    let preempted = field(shown, "PreemptTime").is_some_and(|time| time != "None");
    match field(shown, "JobState") {
        Some("RUNNING") => Fate::ToRequeue,
        Some("PENDING" | "REQUEUED") => Fate::Requeued,
        Some("CANCELLED") => Fate::Cancelled,
        _ if field(shown, "Restarts") != Some(&std::env::var("SLURM_RESTART_COUNT").unwrap_or("0".into())) => {
            Fate::Requeued
        }
        _ if preempted || field(shown, "Reason") == Some("TimeLimit") => Fate::ToRequeue,
        _ => Fate::Cancelled,
    }
}

fn time_left(shown: &str) -> Result<Option<Duration>> {
    match field(shown, "EndTime").context("scontrol shows no EndTime")? {
        _ if field(shown, "TimeLimit") == Some("UNLIMITED") => Ok(None),
        "Unknown" | "None" => Ok(None),
        seconds => {
            let end = Duration::from_secs(seconds.parse().with_context(|| format!("EndTime={seconds}"))?);
            Ok(Some(end.saturating_sub(SystemTime::UNIX_EPOCH.elapsed()?)))
        }
    }
}

/// The job's name comes first and may hold anything, so it is skipped.
fn field<'a>(shown: &'a str, name: &str) -> Option<&'a str> {
    shown.lines().skip(1).flat_map(str::split_whitespace).find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

async fn show(job: &str) -> Result<String> {
    let shown = scontrol(&["show", "job", job]).await?;
    // The id of an array's last task is also the array's, and then shows all of its tasks.
    let own = shown.split("\n\n").find(|entry| entry.starts_with(&format!("JobId={job} ")));
    Ok(own.context("scontrol does not show the job")?.to_owned())
}

async fn scontrol(args: &[&str]) -> Result<String> {
    let mut command = Command::new("scontrol");
    command.args(args).env("SLURM_TIME_FORMAT", "%s").stdin(Stdio::null()).kill_on_drop(true);
    let Ok(output) = tokio::time::timeout(TIMEOUT, command.output()).await else {
        bail!("scontrol has not answered in {}", humantime::format_duration(TIMEOUT));
    };
    let output = output.context("cannot run scontrol")?;
    ensure!(output.status.success(), "scontrol: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[test]
fn a_suspension_puts_the_end_off_and_running_does_not() {
    let (start, hour) = (Instant::now(), Duration::from_secs(3600));
    let mut allocation = Allocation { end: Some(start + hour), ..Allocation::default() };
    allocation.allow_for_suspension(start);
    allocation.allow_for_suspension(start + Duration::from_secs(1));
    assert_eq!(allocation.end, Some(start + hour));
    allocation.allow_for_suspension(start + Duration::from_secs(1) + 3 * hour);
    assert_eq!(allocation.end, Some(start + 4 * hour));
}
