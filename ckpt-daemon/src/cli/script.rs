//! Builds the request of `ckpt script`: a job whose one rank is the script, and that has a node on each of its hosts.

use super::{grammar::Global, host_selection, options::ScriptOptions, request};
use crate::{
    hosts,
    job::{Expected, Job, Request, SCRIPT_DIGEST, Start, cpu_baseline, flow_tags, variables::Variables},
};
use anyhow::{Context, Result, ensure};
use ckpt_abi::{
    message::{NodeLayout, Program, World},
    paths, step,
};
use nix::unistd::{AccessFlags, access};
use sha2::{Digest, Sha256};
use std::{
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::Read,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
};

/// The kernel reads no more of a script's first line than this.
const FIRST_LINE_BYTES: u64 = 256;

pub fn request(global: &Global, options: &ScriptOptions, variables: &Variables) -> Result<Request> {
    ensure!(options.launch.checkpoints.ckpoint_num.is_none(), "to go on from a checkpoint, use `ckpt restart`");
    let named = host_selection::named_hosts(&options.launch.hosts, variables)?;
    let hosts = hosts::union(host_selection::or_this_host(named, options.launch.hosts.ppn)?);

    let (name, arguments) = options.script.split_first().context("no script is named")?;
    let is_ours = |word: &&OsString| word.as_bytes().starts_with(b"--ckpoint-") || *word == "--resume";
    if let Some(word) = arguments.iter().find(is_ours) {
        tracing::warn!("{} goes to the script; ckpt's own options come before its name", word.display());
    }
    let ScriptCommand { mut argv, copy, digest } = command_for(Path::new(name), !options.no_ckpoint)?;
    argv.extend_from_slice(arguments);
    let mut env = variables.0.clone();
    env.push((step::SCRIPT_VARIABLE.into(), copy));
    let mut program = Program { argv, env, wdir: request::absolute(".".as_ref())?, ranks: 1 };
    if let Some(baseline) = options.ckpoint_cpu {
        cpu_baseline::apply(baseline, &mut program);
    }
    flow_tags::apply(options.flow_tags, &mut program);

    let mut nodes: Vec<_> =
        hosts.iter().map(|host| NodeLayout { host: host.name.clone(), ranks: Vec::new() }).collect();
    nodes[0].ranks.push(0);
    let world = World { programs: vec![program], nodes, stdin_rank: Some(0), ..World::default() };
    let named = Vec::from_iter(digest.map(|digest| (SCRIPT_DIGEST.into(), digest.into())));
    let job = Job { world, checkpoints: !options.no_ckpoint, variables: Some(vec![named]), ..Job::default() };
    let start = Start::Run { job: Box::new(job), resume: options.resume.unwrap_or(false) };
    let expected = Expected { flow_tags: options.flow_tags, ..Expected::default() };
    Ok(Request { expected, ..request::request(global, &options.launch, start, hosts, variables)? })
}

struct ScriptCommand {
    argv: Vec<OsString>,
    /// The script's text, if the job must have a copy of its own.
    copy: OsString,
    /// `--resume` tells by this that the script has been edited. A program has none.
    digest: Option<String>,
}

/// The script need not be executable.
fn command_for(script: &Path, may_copy: bool) -> Result<ScriptCommand> {
    // Anything else is a program on PATH, or is refused by the proxy.
    if !script.is_file() {
        return Ok(ScriptCommand { argv: vec![script.into()], copy: OsString::new(), digest: None });
    }
    let mut head = Vec::new();
    let read = File::open(script).and_then(|file| file.take(FIRST_LINE_BYTES).read_to_end(&mut head));
    read.with_context(|| format!("cannot read {}", script.display()))?;
    let first_line = head.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let is_program = head.starts_with(b"\x7fELF");
    ensure!(
        is_program || !(first_line.ends_with(b"\r") || head.starts_with(b"\xef\xbb\xbf")),
        "{} has DOS line ends or a byte-order mark, which a shell takes for part of its commands; run dos2unix on it",
        script.display()
    );

    let text = (!is_program).then(|| fs::read(script)).transpose();
    let text = text.with_context(|| format!("cannot read {}", script.display()))?;
    let digest = text.as_deref().map(commands_digest);
    let (path, copy) = match text.filter(|_| may_copy && is_spooled(script)) {
        Some(text) => (format!("{}/script", paths::SCRATCH).into(), OsString::from_vec(text)),
        None => (request::absolute(script)?, OsString::new()),
    };
    let is_executable = access(script, AccessFlags::X_OK).is_ok();
    let mut words: Vec<OsString> = match first_line.strip_prefix(b"#!") {
        None if is_program => Vec::new(),
        None => vec!["bash".into()],
        Some(_) if is_executable => Vec::new(),
        Some(line) => {
            let words = line.trim_ascii().splitn(2, u8::is_ascii_whitespace);
            words.map(|word| OsStr::from_bytes(word.trim_ascii()).into()).collect()
        }
    };
    words.push(path);
    Ok(ScriptCommand { argv: words, copy, digest })
}

/// Whether this is a batch system's own copy, which has another path in each job and is gone after it.
fn is_spooled(script: &Path) -> bool {
    let is_in = |folder: &str| script.parent().is_some_and(|parent| parent.ends_with(folder));
    script.ends_with("slurm_script") || ["mom_priv/jobs", "job_scripts", ".lsbatch"].into_iter().any(is_in)
}

/// The comments at the top do not count, so a script with another `#SBATCH --time` is still the same job.
fn commands_digest(script: &[u8]) -> String {
    let mut lines = script.split_inclusive(|&byte| byte == b'\n');
    let mut hasher = Sha256::new_with_prefix(lines.next().unwrap_or_default());
    for line in lines.skip_while(|line| line.starts_with(b"#") || line.trim_ascii().is_empty()) {
        hasher.update(line);
    }
    hex::encode(hasher.finalize())
}
