//! Gathers options from the command line, a config file and variables, and has clap check and convert them.
//!
//! The command line overrides the config file, which overrides the variables.

use super::{
    config_file,
    grammar::{self, Cli},
    option_variables,
    options::{NEED_CHECKPOINTS, SectionOptions},
    srun, suggestions,
    words::{self, GivenOption, Origin, Section},
};
use crate::job::variables::Variables;
use anyhow::{Result, anyhow, bail, ensure};
use clap::{
    Args, Command, FromArgMatches,
    error::{ContextKind, ErrorKind},
};
use std::{
    collections::VecDeque,
    ffi::OsString,
    path::{Path, PathBuf},
};

/// The most programs in one job.
const MAX_SECTIONS: usize = 1024;

/// The commands after which a bare word names the prefix.
const TAKE_A_PREFIX: [&str; 6] = ["list", "status", "verify", "prune", "checkpoint", "restart"];

/// A command line after parsing.
#[derive(Debug)]
pub struct Parsed {
    pub cli: Cli,
    /// The options from which `cli` was made, from every source.
    pub given: Vec<GivenOption>,
    /// The sections of a run. Without a program, there is one with an empty `argv`.
    pub programs: Vec<ProgramOptions>,
    /// Whether `ckpt` was called through a link named `mpiexec` or `mpirun`.
    pub as_mpiexec: bool,
    /// This is there if it was called as `srun`.
    pub srun: Option<srun::Allocation>,
}

/// One program, and the options that apply to it alone.
#[derive(Debug)]
pub struct ProgramOptions {
    pub options: SectionOptions,
    /// The program's own `-host` lists. This is empty unless several programs have them.
    pub hosts: Vec<String>,
    pub argv: Vec<OsString>,
}

/// Parses `words`, of which the first is the name that `ckpt` was called by.
///
/// A request for help or for the version comes back as a [`clap::Error`].
pub fn parse(mut words: VecDeque<OsString>, variables: &Variables) -> Result<Parsed> {
    let called = PathBuf::from(words.pop_front().unwrap_or_default());
    // The extension is ignored, because Debian gives its launchers names such as `mpiexec.ckpt`.
    let called = called.file_stem().and_then(|name| name.to_str()).unwrap_or_default();
    let as_mpiexec = matches!(called, "mpiexec" | "mpirun" | "orterun" | "prterun");
    let mut srun = None;
    if called == "srun" {
        let (run_words, allocation) = srun::translate(words, variables)?;
        words = run_words;
        srun = Some(allocation);
    } else if as_mpiexec {
        words.push_front("run".into());
    } else if called == "restart" {
        words.push_front("restart".into());
    }

    let top = grammar::command();
    let mut options = take_global_options(&top, &mut words)?;
    let name = words.pop_front();
    if let Some(name) = name.as_ref().filter(|&name| top.find_subcommand(name).is_none()) {
        bail!(suggestions::for_unknown_command(&top, &name.to_string_lossy()));
    }
    let Some(mut command) = name.as_ref().filter(|&name| name != "help").and_then(|name| top.find_subcommand(name))
    else {
        // Clap answers `help` and a missing command.
        let cli = parse_with_clap(top, None, &options, name.into_iter().chain(words))?;
        return Ok(Parsed { cli, given: options, programs: Vec::new(), as_mpiexec, srun });
    };

    let mut names = Vec::from_iter(name);
    while command.has_subcommands() {
        options.extend(words::take_options(command, &mut words, &Origin::CommandLine)?);
        let name = words.front().filter(|&name| name != "help");
        let Some(below) = name.and_then(|name| command.find_subcommand(name)) else { break };
        command = below;
        names.extend(words.pop_front());
    }

    let mut programs = Vec::new();
    if command.get_name() == "run" {
        let sections = words::sections(command, std::mem::take(&mut words), &Origin::CommandLine)?;
        (options, programs) = gather_run(command, options, sections, variables)?;
    } else {
        options.extend(words::take_options(command, &mut words, &Origin::CommandLine)?);
        if let Some(num) = words.front().and_then(|word| word.to_str()?.parse::<u64>().ok())
            && matches!(command.get_name(), "restart" | "verify")
        {
            bail!("to name a checkpoint, use --ckpoint-num {num}");
        }
        if TAKE_A_PREFIX.contains(&command.get_name()) && !words.is_empty() && !has(&options, "ckpoint-prefix") {
            options.push(GivenOption {
                long: "ckpoint-prefix".into(),
                value: words.pop_front(),
                origin: Origin::CommandLine,
            });
            options.extend(words::take_options(command, &mut words, &Origin::CommandLine)?);
        }
    }
    let mut from_variables = option_variables::read(command, variables);
    if has(&options, "no-ckpoint") {
        from_variables.retain(|given| !NEED_CHECKPOINTS.contains(&given.long.replace('-', "_").as_str()));
    }
    // A variable with a bad value must not stand in the way of the help.
    if has(&options, "help") || has(&options, "version") {
        from_variables.clear();
    }
    let options = words::overlay(command, options, from_variables);
    let cli = parse_with_clap(top, names, &options, words)?;
    Ok(Parsed { cli, given: options, programs, as_mpiexec, srun })
}

/// Takes the options that come before the command's name. If they are wrong there but would suit `run`, it says so.
fn take_global_options(top: &Command, words: &mut VecDeque<OsString>) -> Result<Vec<GivenOption>> {
    let mut untouched = words.clone();
    words::take_options(top, words, &Origin::CommandLine).map_err(|error| match top.find_subcommand("run") {
        Some(run) if words::take_options(run, &mut untouched, &Origin::CommandLine).is_ok() => {
            anyhow!("a job's options go after `ckpt run`")
        }
        _ => error,
    })
}

fn has(options: &[GivenOption], long: &str) -> bool {
    options.iter().any(|given| given.long == long)
}

/// Adds the config file's sections, and separates the options for the whole job from those for one program.
///
/// `leading` are the options that came before the word `run`.
fn gather_run(
    command: &Command,
    leading: Vec<GivenOption>,
    sections: Vec<Section>,
    variables: &Variables,
) -> Result<(Vec<GivenOption>, Vec<ProgramOptions>)> {
    let configured = match config_path(&sections, variables) {
        Some(path) => config_file::read(command, &path)?,
        None => Vec::new(),
    };
    let names_program = |sections: &[Section]| sections.iter().any(|section| !section.argv.is_empty());
    ensure!(
        !(names_program(&sections) && names_program(&configured)),
        "both the command line and the config file name a program; keep the programs in one of them"
    );
    ensure!(
        !configured.iter().any(|section| has(&section.options, "configfile")),
        "a config file cannot name another one"
    );

    let section_grammar = SectionOptions::augment_args(Command::new("ckpt run"));
    let with_hosts = |section: &&Section| !section.argv.is_empty() && has(&section.options, "hosts");
    let hosts_are_per_program = sections.iter().chain(&configured).filter(with_hosts).count() > 1;
    let is_local = |given: &GivenOption| {
        (hosts_are_per_program && given.long == "hosts")
            || section_grammar.get_arguments().any(|arg| arg.get_long() == Some(&given.long))
    };
    let mut from_command_line = leading;
    let mut from_config_file = Vec::new();
    let mut programs = Vec::new();
    // A section that names no program gives defaults for those that do.
    let mut for_each_program = Vec::new();
    for (source, global) in [(sections, &mut from_command_line), (configured, &mut from_config_file)] {
        for Section { options, argv } in source {
            let (options, others): (Vec<_>, Vec<_>) = options.into_iter().partition(is_local);
            global.extend(others);
            if argv.is_empty() {
                for_each_program = words::overlay(command, for_each_program, options);
            } else {
                programs.push(Section { options, argv });
            }
        }
    }
    ensure!(programs.len() <= MAX_SECTIONS, "the job has more than the limit of {MAX_SECTIONS} programs");
    if programs.is_empty() {
        programs.push(Section::default());
    }

    let typed_program = |Section { options, argv }| {
        let options = words::overlay(command, options, for_each_program.clone());
        let (hosts, options): (Vec<_>, Vec<_>) = options.into_iter().partition(|given| given.long == "hosts");
        let hosts = hosts.into_iter().filter_map(|given| Some(given.value?.to_string_lossy().into_owned())).collect();
        let options = parse_with_clap(section_grammar.clone(), None, &options, [])?;
        Ok(ProgramOptions { options, hosts, argv })
    };
    let programs = programs.into_iter().map(typed_program).collect::<Result<_>>()?;
    Ok((words::overlay(command, from_command_line, from_config_file), programs))
}

/// Returns the config file that an option or a variable names, or else the one in the user's home, if it exists.
fn config_path(sections: &[Section], variables: &Variables) -> Option<PathBuf> {
    let flag = sections.iter().flat_map(|section| &section.options).find(|given| given.long == "configfile");
    let named = flag.and_then(|given| given.value.as_deref()).or_else(|| variables.get("HYDRA_CONFIG_FILE"));
    if let Some(path) = named {
        return Some(path.into());
    }
    let in_home = Path::new(variables.get("HOME")?).join(".mpiexec.hydra.conf");
    in_home.is_file().then_some(in_home)
}

/// Has clap check and convert the options.
fn parse_with_clap<T: FromArgMatches>(
    command: Command,
    subcommands: impl IntoIterator<Item = OsString>,
    options: &[GivenOption],
    rest: impl IntoIterator<Item = OsString>,
) -> Result<T> {
    let words =
        ["ckpt".into()].into_iter().chain(subcommands).chain(options.iter().map(GivenOption::canonical)).chain(rest);
    let parsed = command.try_get_matches_from(words).and_then(|matches| T::from_arg_matches(&matches));
    parsed.map_err(|error| one_line_error(error, options))
}

/// Shortens clap's error to one line with no usage text, and adds the variable or line that set the option.
fn one_line_error(error: clap::Error, options: &[GivenOption]) -> anyhow::Error {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        return error.into();
    }
    let text = error.render().to_string();
    let lines = text.trim_start_matches("error: ").lines().map(str::trim).filter(|line| !line.is_empty());
    let lines: Vec<_> = lines.take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more")).collect();
    let complaint = lines.join(" ").replace(" tip: ", "; ");

    let culprit = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let long = culprit.trim_start_matches('-').split([' ', '[']).next();
    match options.iter().rfind(|given| Some(given.long.as_str()) == long).map(|given| &given.origin) {
        Some(Origin::ConfigFile(source) | Origin::Variable(source)) => anyhow!("{source}: {complaint}"),
        _ => anyhow!(complaint),
    }
}
