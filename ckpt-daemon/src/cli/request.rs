//! Turns typed options into the launcher's [`Request`].

use super::{
    grammar::Global,
    host_selection,
    layout::{self, RankFile},
    options::{JobOptions, LaunchOptions, RestartOptions, RunOptions},
    parse::ProgramOptions,
    rank_environment,
    values::Universe,
};
use crate::mpi::PROVIDER_VARIABLE;
use crate::{
    hosts::{self, MAX_RANKS},
    job::{
        Expected, Host, Job, NamedVariables, OutputOptions, Request, Start, binding, cpu_baseline, flow_tags,
        settings::Settings, variables::Variables,
    },
};
use anyhow::{Context, Result, bail, ensure};
use ckpt_abi::message::{Program, World};
use ckpt_lib::{doubt::Doubts, gpu::VISIBLE_DEVICES_VARIABLE};
use ckpt_storage::Location;
use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

/// Returns the prefix that was given, or else a default that no other task of a Slurm array has.
pub fn prefix(global: &Global, variables: &Variables) -> Result<Location> {
    // The task's index lasts through a requeue and a second sbatch, which the job id does not.
    let default = match variables.get("SLURM_ARRAY_TASK_ID").and_then(|task| task.to_str()?.parse::<u64>().ok()) {
        Some(task) => format!("checkpoints-{task}"),
        None => "checkpoints".to_owned(),
    };
    let text = global.ckpoint_prefix.as_deref().unwrap_or(default.as_ref());
    ensure!(!text.is_empty(), "--ckpoint-prefix is empty; name a folder or s3://bucket/path");
    Ok(Location::parse(text)?)
}

/// Builds the request of `ckpt restart`.
pub fn restart(global: &Global, options: &RestartOptions, variables: &Variables) -> Result<Request> {
    let start = Start::Restart { num: options.launch.checkpoints.ckpoint_num, dry_run: options.dry_run };
    let hosts = host_selection::named_hosts(&options.launch.hosts, variables)?;
    let expected = Expected { ranks: options.np.filter(|&ranks| ranks > 0), ..Expected::default() };
    Ok(Request { expected, ..request(global, &options.launch, start, hosts, variables)? })
}

/// Builds the request of `ckpt run`, which Hydra's old checkpoint options can turn into a restart.
pub fn run(
    global: &Global,
    options: &RunOptions,
    programs: &[ProgramOptions],
    as_mpiexec: bool,
    variables: &Variables,
) -> Result<Request> {
    let launch = &options.launch;
    let resume = options.resume.unwrap_or(false);
    let num = launch.checkpoints.ckpoint_num;
    let no_program = programs.iter().all(|program| program.argv.is_empty());
    // Under Hydra, a prefix with no program asks for a restart.
    let is_hydra_restart = as_mpiexec && global.ckpoint_prefix.is_some() && !options.no_ckpoint;
    if no_program && !is_hydra_restart {
        let restart = if as_mpiexec { "give --ckpoint-prefix" } else { "use `ckpt restart`" };
        bail!("no program is named; name one to run, or {restart} to go on from a checkpoint");
    }
    ensure!(!(resume && num.is_some()), "--resume takes the newest checkpoint, so it cannot go with --ckpoint-num");

    let mut host_options = launch.hosts.clone();
    let mapping = options.job.map_by.unwrap_or_default();
    // Every host is taken to have as many parts as the launcher's.
    let on_all_parts =
        |(per_part, level): (u32, _)| binding::count_parts(level).map(|parts| per_part.saturating_mul(parts as u32));
    if let Some(per_host) = mapping.per_part.map(on_all_parts).transpose()?.or(mapping.per_host) {
        ensure!(host_options.ppn.is_none(), "give either -ppn or --map-by ppr, not both");
        host_options.ppn = Some(per_host);
    }
    let own_hosts = host_selection::hosts_by_section(&host_options, programs, variables)?;
    let hosts = if own_hosts.is_empty() {
        host_selection::named_hosts(&host_options, variables)?
    } else {
        hosts::union(own_hosts.concat())
    };

    let ranks = programs.iter().map(|program| program.options.np.filter(|&ranks| ranks > 0)).sum();
    if no_program || num.is_some() {
        let expected = Expected {
            ranks,
            flow_tags: options.job.flow_tags,
            commands: programs.iter().map(|program| program.argv.clone()).filter(|argv| !argv.is_empty()).collect(),
        };
        let start = Start::Restart { num, dry_run: false };
        return Ok(Request { expected, ..request(global, launch, start, hosts, variables)? });
    }
    let mut hosts = host_selection::or_this_host(hosts, host_options.ppn)?;
    if let Some(count) = options.job.nodes {
        ensure!(count as usize <= hosts.len(), "--nodes asks for {count} hosts, and the job has {}", hosts.len());
        hosts.truncate(count as usize);
    }
    let rank_file = layout::read_rank_file(&options.job, &hosts)?;
    let (world, named_variables) = world(options, programs, &hosts, &own_hosts, &rank_file, variables)?;
    let job = Job {
        binding: layout::binding(&options.job, &world, rank_file)?,
        reports_bindings: options.job.report_bindings,
        output: output(&options.job, world.size())?,
        world,
        variables: Some(named_variables),
        checkpoints: !options.no_ckpoint,
    };
    let start = Start::Run { job: Box::new(job), resume };
    let expected = Expected { ranks, commands: Vec::new(), flow_tags: options.job.flow_tags };
    Ok(Request { expected, ..request(global, launch, start, hosts, variables)? })
}

/// Builds the part of a request that a run and a restart have in common.
pub fn request(
    global: &Global,
    launch: &LaunchOptions,
    start: Start,
    hosts: Vec<Host>,
    variables: &Variables,
) -> Result<Request> {
    let LaunchOptions { checkpoints, recovery, .. } = launch;
    if checkpoints.ckpointlib.as_deref() == Some("blcr") {
        tracing::info!("checkpoints are taken with CRIU, in place of BLCR");
    }
    let spare_hosts = match recovery.spare_hosts.join(",").as_str() {
        "" => Vec::new(),
        list => hosts::parse_list(list).and_then(hosts::normalize).context("--spare-hosts")?,
    };
    Ok(Request {
        start,
        prefix: prefix(global, variables)?,
        hosts,
        spare_hosts,
        settings: settings(launch)?,
        expected: Expected::default(),
        moves: checkpoints.ckpoint_map.clone(),
        timeout: recovery.timeout.filter(|timeout| !timeout.is_zero()),
        deadline: recovery.ckpoint_deadline,
        accepted: Doubts::all_if(checkpoints.force).iter().chain(checkpoints.ckpoint_accept.iter().copied()).collect(),
        visible_gpus: variables.get(VISIBLE_DEVICES_VARIABLE).map(|list| list.to_string_lossy().into_owned()),
        providers: variables.get(PROVIDER_VARIABLE).map(|list| list.to_string_lossy().into_owned()),
        trust_owner: global.trust_owner,
        shares_folder: false,
        quiet: global.quiet,
        verbosity: global.verbose,
    })
}

fn settings(LaunchOptions { hosts, checkpoints, recovery }: &LaunchOptions) -> Result<Settings> {
    let save = checkpoints.ckpoint_save.iter().map(|path| absolute(path)).collect::<Result<Vec<_>>>()?;
    // A bare name stays as it is, to be looked up in PATH.
    let executable =
        |path: &Path| if path.as_os_str().as_bytes().contains(&b'/') { absolute(path) } else { Ok(path.into()) };
    Ok(Settings {
        interval: checkpoints.ckpoint_interval,
        keep: checkpoints.ckpoint_keep.map(|keep| keep as usize),
        criu: hosts.criu.as_deref().map(executable).transpose()?,
        buffer_bytes: checkpoints.ckpoint_buffer,
        local: checkpoints.ckpoint_local.as_deref().map(absolute).transpose()?,
        save: Some(save).filter(|paths| !paths.is_empty()),
        file_limit: checkpoints.ckpoint_file_limit,
        track: checkpoints.ckpoint_track,
        gpu: checkpoints.ckpoint_gpu,
        network: checkpoints.ckpoint_network,
        mtbf: recovery.ckpoint_mtbf,
        on_term: recovery.ckpoint_on_term,
        heartbeat: recovery.ckpoint_heartbeat,
        stall_timeout: checkpoints.ckpoint_timeout,
        max_restarts: recovery.max_restarts,
        requeue: recovery.requeue,
        starter: hosts.launcher,
        launcher_exec: hosts.launcher_exec.as_deref().map(executable).transpose()?,
        launcher_args: hosts.launcher_args.clone().map(|words| words.0),
        iface: hosts.iface.clone(),
        // MPICH reads 0:0 as any port.
        port_range: hosts.port_range.filter(|&range| range != (0, 0)),
    })
}

pub fn absolute(path: &Path) -> Result<OsString> {
    let absolute = std::path::absolute(path);
    Ok(absolute.with_context(|| format!("cannot find {} from the current folder", path.display()))?.into())
}

fn total_slots(hosts: &[Host]) -> u32 {
    hosts.iter().fold(0, |sum, host| sum.saturating_add(host.slots))
}

/// Describes the job's programs and places their ranks, and lists the variables that the command line names.
/// `own_hosts` is empty unless each section has its own.
fn world(
    options: &RunOptions,
    sections: &[ProgramOptions],
    hosts: &[Host],
    own_hosts: &[Vec<Host>],
    rank_file: &RankFile,
    variables: &Variables,
) -> Result<(World, NamedVariables)> {
    let job = &options.job;
    let for_job = rank_environment::for_job(job, variables)?;
    let mut programs = Vec::new();
    let mut named_variables = Vec::new();
    for (index, ProgramOptions { options: section, argv, .. }) in sections.iter().enumerate() {
        ensure!(!argv[0].is_empty(), "the name of the program is empty");
        let section_hosts = own_hosts.get(index).map_or(hosts, Vec::as_slice);
        let env = rank_environment::for_program(job, section, &for_job, &options.launch, variables);
        named_variables.push(rank_environment::named(job, section, &for_job, &env));
        programs.push(Program {
            argv: argv.clone(),
            env,
            wdir: absolute(section.wdir.as_deref().unwrap_or(".".as_ref()))?,
            ranks: section
                .np
                .filter(|&ranks| ranks > 0)
                .or(rank_file.as_ref().map(|lines| lines.len() as u32))
                .unwrap_or(total_slots(section_hosts)),
        });
    }
    if let Some(baseline) = job.ckpoint_cpu {
        programs.iter_mut().for_each(|program| cpu_baseline::apply(baseline, program));
    }
    programs.iter_mut().for_each(|program| flow_tags::apply(job.flow_tags, program));
    let ranks = programs.iter().fold(0u32, |sum, program| sum.saturating_add(program.ranks));
    ensure!(ranks <= MAX_RANKS, "the job has more than the limit of {MAX_RANKS} ranks");
    let stdin_rank = job.stdin.map_or(Some(0), |rank| rank.0);
    ensure!(
        stdin_rank.is_none_or(|rank| rank < ranks),
        "--stdin names no rank of this job, whose last is {}",
        ranks - 1
    );

    let nodes = layout::place_ranks(job, &programs, hosts, own_hosts, rank_file)?;
    let universe_size = match job.usize {
        None | Some(Universe::Unknown) => None,
        Some(Universe::Slots) => Some(total_slots(hosts)),
        Some(Universe::Size(size)) => Some(size),
    };
    for program in &programs {
        tracing::debug!("{} ranks run {:?}", program.ranks, program.argv);
    }
    for node in &nodes {
        tracing::debug!("{} gets ranks {:?}", node.host, node.ranks);
    }
    let mpi = job.mpi.unwrap_or_default();
    let survive_deaths = job.disable_auto_cleanup;
    let mut world = World { programs, nodes, mpi, universe_size, stdin_rank, survive_deaths, ..World::default() };
    layout::prepare_for_spawning(&mut world, hosts);
    Ok((world, named_variables))
}

fn output(job: &JobOptions, ranks: u32) -> Result<OutputOptions> {
    let in_folder = job.output_filename.as_deref().map(|folder| make_output_folders(folder, ranks)).transpose()?;
    let tag = if job.prepend_rank { Some("[%r] ") } else { job.tag_output.then_some("[1,%r]<%s>:") };
    Ok(OutputOptions {
        prepend: job.prepend_pattern.clone().or(tag.map(Into::into)),
        stdout_file: job
            .outfile_pattern
            .as_deref()
            .map(absolute_pattern)
            .transpose()?
            .or(in_folder.as_ref().map(|folder| folder.join("stdout").into())),
        stderr_file: job
            .errfile_pattern
            .as_deref()
            .map(absolute_pattern)
            .transpose()?
            .or(in_folder.map(|folder| folder.join("stderr").into())),
        merge_stderr: job.merge_stderr_to_stdout,
        print_exit_codes: job.print_all_exitcodes,
    })
}

/// Makes a file name pattern absolute. A `%` in the current folder's name is escaped, as it starts no field.
fn absolute_pattern(pattern: &OsStr) -> Result<OsString> {
    ensure!(!pattern.is_empty(), "the pattern for an output file is empty");
    Ok(escaped(&absolute(".".as_ref())?).join(pattern).into())
}

fn escaped(path: &OsStr) -> PathBuf {
    OsString::from_vec(path.as_bytes().split(|&byte| byte == b'%').collect::<Vec<_>>().join(&b"%%"[..])).into()
}

/// Makes the folders of `--output-filename`, and returns the pattern of their names.
fn make_output_folders(top: &Path, ranks: u32) -> Result<PathBuf> {
    for rank in 0..ranks {
        let folder = top.join(format!("1/rank.{rank}"));
        std::fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    Ok(escaped(&absolute(top)?).join("1/rank.%r"))
}
