//! Turns the command line, a config file and variables into a [`crate::job::Request`] or another command, and runs it.
//!
//! To add an option, declare it in `options`, and carry its value into the request in `request`.

mod config_file;
mod grammar;
mod host_selection;
mod layout;
mod manual;
mod option_variables;
mod options;
mod parse;
mod rank_environment;
mod request;
mod script;
mod srun;
mod step;
mod suggestions;
#[cfg(test)]
mod tests;
pub mod values;
mod words;

use crate::{
    commands::{self, Common, doctor::UsersProgram},
    driver,
    job::{EXIT_FAILED, Request, variables::Variables},
    report::{
        logging,
        stdout::{ignore_closed_pipe, print_bytes},
    },
    step::site::Site,
};
use anyhow::{Result, bail};
use grammar::Action;
use nix::{
    sys::signal::{Signal, kill},
    unistd::getppid,
};
use options::DoctorOptions;
use parse::Parsed;

/// The options of `ckpt doctor` that are passed on to its trial jobs.
const TRIAL_OPTIONS: [&str; 6] = ["launcher", "launcher-exec", "launcher-args", "iface", "port-range", "criu"];

/// Does what the command line asks, and returns the exit status.
pub fn main() -> Result<u8> {
    if std::env::args_os().nth(1).is_some_and(|word| word == "-pmi_args") {
        // The caller is an MPICH process, which would wait for ever for its launcher's call.
        let _ = kill(getppid(), Signal::SIGKILL);
        bail!("a program that spawns was started with no launcher, and is ended; start it with `mpiexec -n 1`");
    }
    let variables = Variables::of_this_process();
    match parse::parse(std::env::args_os().collect(), &variables) {
        Ok(parsed) => run_command(parsed, &variables),
        Err(error) => {
            let help = error.downcast::<clap::Error>()?;
            ignore_closed_pipe(help.print())?;
            Ok(if help.use_stderr() { EXIT_FAILED } else { 0 })
        }
    }
}

fn run_command(Parsed { cli, given, programs, as_mpiexec, srun }: Parsed, variables: &Variables) -> Result<u8> {
    let global = &cli.global;
    logging::init(global.quiet, global.verbose);
    let common = |json| -> Result<Common> {
        Ok(Common {
            prefix: request::prefix(global, variables)?,
            trust_owner: global.trust_owner,
            json,
            quiet: global.quiet,
        })
    };
    match &cli.action {
        Action::Run(options) if options.info => print_bytes(manual::INFO.as_bytes()).map(|()| 0),
        Action::Run(options) => match Site::for_launches() {
            Some(site) => step::run(
                step::Launch { global, options: (**options).clone(), programs, given: &given, srun },
                &site,
                variables,
            ),
            None => launch(request::run(global, options, &programs, as_mpiexec, variables)?, &given),
        },
        Action::Script(_) | Action::Restart(_) if Site::for_launches().is_some() => bail!(
            "this is inside a job of ckpt's already, and no rank was started. A script that starts itself must test \
             for that: [ -d \"${{CKPT_JOB-}}\" ] || exec ckpt script ..."
        ),
        Action::Script(options) => launch(script::request(global, options, variables)?, &given),
        Action::Restart(options) => driver::launch(request::restart(global, options, variables)?),
        Action::Checkpoint(command) => commands::checkpoint::run(&common(command.json)?, &command.args),
        Action::Move(command) => commands::move_ranks::run(&common(command.json)?, &command.args),
        Action::List(command) => commands::list::run(&common(command.json)?, &command.args),
        Action::Status(command) => commands::status::run(&common(command.json)?, &command.args),
        Action::Verify(command) => commands::verify::run(&common(command.json)?, &command.args),
        Action::Prune(command) => commands::prune::run(&common(command.json)?, &command.args),
        Action::Doctor(command) => {
            let named = host_selection::named_hosts(&command.args.hosts, variables)?;
            let hosts = host_selection::or_this_host(named, command.args.hosts.ppn)?;
            let for_trials = given.iter().filter(|given| TRIAL_OPTIONS.contains(&given.long.as_str()));
            let options: Vec<_> = for_trials.map(words::GivenOption::canonical).collect();
            let DoctorOptions { program: argv, np: ranks, run_for, .. } = command.args.clone();
            let program = (!argv.is_empty()).then(|| UsersProgram { argv, ranks, hosts: hosts.clone(), run_for });
            let (report, status) = commands::doctor::run(&common(command.json)?, hosts, &options, program)?;
            print_bytes(report.as_bytes()).map(|()| status)
        }
        Action::Probe { features: true, .. } => commands::doctor::probe::report_features(),
        Action::Probe { rdma: true, .. } => commands::doctor::rdma_probe::run(),
        Action::Probe { gpu: false, .. } => commands::doctor::probe::run(),
        Action::Probe { gpu: true, .. } => commands::doctor::probe::run_on_gpu(),
        Action::Flow(command) => commands::flow::run(command),
        Action::SetupCriu { folder } => commands::setup_criu::run(folder.as_deref()),
        Action::Completions { shell } => print_bytes(&manual::completions(*shell)).map(|()| 0),
        Action::Manpages { folder } => manual::write_pages(folder).map(|()| 0),
    }
}

/// A launch that says nothing of checkpoints may take a prefix of its own, if another job has the default one.
fn launch(request: Request, given: &[words::GivenOption]) -> Result<u8> {
    let is_about_checkpoints = |long: &str| {
        (long.starts_with("ckpoint") && long != "ckpoint-cpu") || ["resume", "requeue", "max-restarts"].contains(&long)
    };
    if given.iter().any(|given| is_about_checkpoints(&given.long)) {
        return driver::launch(request);
    }
    driver::launch_beside_others(request)
}
