//! Turns srun's command line into that of `ckpt run`. srun's letters have other meanings than mpiexec's.

use crate::{hosts, job::variables::Variables};
use anyhow::{Result, bail};
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser};
use std::{collections::VecDeque, ffi::OsString};

/// These options ask for what the job has already, or for what `ckpt` does anyway. Each has its letter, if any.
const IGNORED_WITH_VALUE: [(&str, Option<char>); 20] = [
    ("account", Some('A')),
    ("constraint", Some('C')),
    ("gpu-bind", None),
    ("gpus", Some('G')),
    ("gpus-per-node", None),
    ("gres", None),
    ("hint", None),
    ("job-name", Some('J')),
    ("mem", None),
    ("mem-bind", None),
    ("mem-per-cpu", None),
    ("mem-per-gpu", None),
    ("mpi", None),
    ("ntasks-per-core", None),
    ("ntasks-per-socket", None),
    ("partition", Some('p')),
    ("qos", Some('q')),
    ("threads-per-core", None),
    ("time", Some('t')),
    ("wait", Some('W')),
];
const IGNORED_FLAGS: [(&str, Option<char>); 9] = [
    ("exact", None),
    ("exclusive", None),
    ("kill-on-bad-exit", Some('K')),
    ("no-kill", Some('k')),
    ("propagate", None),
    ("quiet", Some('Q')),
    ("unbuffered", Some('u')),
    ("verbose", Some('v')),
    ("whole", None),
];

/// Start a step on the hosts of this job of ckpt's
#[derive(Debug, Parser)]
#[command(name = "srun", version, args_override_self = true)]
struct Srun {
    #[arg(long, short = 'n')]
    ntasks: Option<String>,
    #[arg(long, short = 'N')]
    nodes: Option<String>,
    #[arg(long, alias = "tasks-per-node")]
    ntasks_per_node: Option<String>,
    #[arg(long, short = 'c')]
    cpus_per_task: Option<String>,
    #[arg(long, short = 'w')]
    nodelist: Option<String>,
    #[arg(long, short = 'x')]
    exclude: Option<String>,
    #[arg(long, short = 'r', default_value_t = 0)]
    relative: usize,
    #[arg(long, short = 'm')]
    distribution: Option<String>,
    #[arg(long, alias = "cpu_bind")]
    cpu_bind: Option<String>,
    #[arg(long, short = 'D')]
    chdir: Option<OsString>,
    #[arg(long)]
    export: Option<String>,
    #[arg(long, short = 'l')]
    label: bool,
    #[arg(long, short = 'i', value_parser = ["none", "0"])]
    input: Option<String>,
    #[arg(long, short = 'o')]
    output: Option<String>,
    #[arg(long, short = 'e')]
    error: Option<String>,
    #[arg(long, short = 's', short_alias = 'O', aliases = ["oversubscribe", "overcommit"])]
    overlap: bool,
    #[arg(required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
}

/// How a step of srun's takes its share of the job's hosts.
#[derive(Clone, Debug, Default)]
pub struct Allocation {
    pub overlaps: bool,
    pub excluded: Vec<String>,
    /// How many of the job's first hosts are passed over.
    pub skipped: usize,
}

pub fn translate(words: VecDeque<OsString>, variables: &Variables) -> Result<(VecDeque<OsString>, Allocation)> {
    let ignored = |&(long, short): &(&'static str, Option<char>)| Arg::new(long).long(long).short(short).hide(true);
    let flag = |arg: Arg| arg.action(ArgAction::Set).num_args(0..=1).require_equals(true);
    let grammar =
        Srun::command().args(IGNORED_WITH_VALUE.iter().map(ignored)).args(IGNORED_FLAGS.iter().map(ignored).map(flag));
    let srun =
        Srun::from_arg_matches(&grammar.try_get_matches_from([OsString::from("srun")].into_iter().chain(words))?)?;

    let mut options: Vec<(&str, Option<String>)> = vec![
        // With this set, each rank gets its own, even outside Slurm.
        ("genv", Some("SLURM_PROCID=0".into())),
        ("np", srun.ntasks),
        // Of a range of nodes, the least will do.
        ("nodes", srun.nodes.and_then(|nodes| nodes.split('-').next().map(Into::into))),
        ("ppn", srun.ntasks_per_node),
        ("cpus-per-task", srun.cpus_per_task),
        ("hosts", srun.nodelist),
        ("map-by", srun.distribution.filter(|order| order.starts_with("cyclic")).map(|_| "node".into())),
        ("stdin", srun.input),
        ("prepend-pattern", srun.label.then(|| "%r: ".into())),
        ("outfile-pattern", srun.output.as_ref().map(|name| file_pattern(name, variables))),
        ("errfile-pattern", srun.error.or(srun.output).map(|name| file_pattern(&name, variables))),
    ];
    let mut flags = vec!["--configfile=/dev/null"];
    for word in srun.cpu_bind.iter().flat_map(|list| list.split(',')) {
        match word {
            "v" | "verbose" => flags.push("--report-bindings"),
            "q" | "quiet" | "no" | "none" => {}
            "cores" | "threads" | "sockets" => {
                options.push(("bind-to", Some(word.trim_end_matches('s').replace("thread", "hwthread"))))
            }
            "ldoms" => options.push(("bind-to", Some("numa".into()))),
            "rank" => options.push(("bind-to", Some("rr".into()))),
            _ => bail!(
                "srun's --cpu-bind={word} is not served inside a job of ckpt's; give cores, threads, sockets or ldoms"
            ),
        }
    }
    if let Some(list) = &srun.export {
        let named = list.split(',').filter(|word| !["ALL", "NONE"].contains(word));
        options.extend(named.map(|word| ("export", Some(word.into()))));
        flags.extend((!list.split(',').any(|word| word == "ALL")).then_some("--genvnone"));
    }

    let mut run: VecDeque<OsString> = ["run"].into_iter().chain(flags).map(Into::into).collect();
    run.extend(options.into_iter().filter_map(|(long, value)| Some(format!("--{long}={}", value?).into())));
    run.extend(srun.chdir.into_iter().flat_map(|folder| ["--wdir".into(), folder]));
    run.extend(["--".into()].into_iter().chain(srun.program));
    let excluded = srun.exclude.map(|list| hosts::parse_list(&list).and_then(hosts::normalize)).transpose()?;
    let excluded = excluded.into_iter().flatten().map(|host| host.name).collect();
    Ok((run, Allocation { overlaps: srun.overlap, excluded, skipped: srun.relative }))
}

/// Turns srun's fields into ours, and fills in those that are the same for all ranks.
fn file_pattern(name: &str, variables: &Variables) -> String {
    let variable = |name| variables.get(name).unwrap_or_default().to_string_lossy().replace('%', "%%");
    let mut pattern = String::new();
    let mut letters = name.chars();
    while let Some(letter) = letters.next() {
        if letter != '%' {
            pattern.push(letter);
            continue;
        }
        let width = letters.clone().take_while(char::is_ascii_digit).filter(|&digit| digit != '0').last();
        pattern += &match letters.find(|field| !field.is_ascii_digit()).unwrap_or('%') {
            't' => format!("%{}r", String::from_iter(width)),
            'N' => "%h".into(),
            'n' => "%p".into(),
            'j' => variable("SLURM_JOB_ID"),
            'A' => variable("SLURM_ARRAY_JOB_ID"),
            'a' => variable("SLURM_ARRAY_TASK_ID"),
            'x' => variable("SLURM_JOB_NAME"),
            'u' => variable("USER"),
            // A step has no number of Slurm's, so its client's pid tells it from the others.
            's' => std::process::id().to_string(),
            'J' => format!("{}.{}", variable("SLURM_JOB_ID"), std::process::id()),
            '%' => "%%".into(),
            other => format!("%%{other}"),
        };
    }
    pattern
}
