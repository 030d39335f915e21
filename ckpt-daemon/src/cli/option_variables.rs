//! Maps environment variables to the options that they stand for.

use super::words::{GivenOption, Origin};
use crate::job::variables::Variables;
use clap::{Arg, Command};
use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

/// Returns the options of `command` that `variables` set.
pub fn read(command: &Command, variables: &Variables) -> Vec<GivenOption> {
    let mut options = Vec::new();
    for long in command.get_arguments().filter_map(Arg::get_long) {
        let Some((name, value)) = variables.first(&names_for(long)) else { continue };
        // Only these options' variables hold a list.
        let is_list = matches!(long, "ckpoint-save" | "ckpoint-map");
        let values = value.as_bytes().split(|&byte| is_list && byte == b':');
        options.extend(values.filter(|value| !value.is_empty()).map(|value| GivenOption {
            long: long.to_owned(),
            value: Some(OsStr::from_bytes(value).to_owned()),
            origin: Origin::Variable(name.clone()),
        }));
    }
    options
}

/// Lists the variables that stand for an option. The first that is set wins.
pub fn names_for(long: &str) -> Vec<String> {
    let ours = |name: &str| vec![format!("HYDRA_CKPOINT_{}", name.to_ascii_uppercase().replace('-', "_"))];
    let names: &[&str] = match long {
        "ckpoint-interval" => &["HYDRA_CKPOINT_INTERVAL", "HYDRA_CKPOINT_INT"],
        "ckpointlib" => &["HYDRA_CKPOINTLIB"],
        "hostfile" => &["HYDRA_HOST_FILE"],
        "launcher" => &["HYDRA_LAUNCHER", "HYDRA_BOOTSTRAP"],
        "launcher-exec" => &["HYDRA_LAUNCHER_EXEC", "HYDRA_BOOTSTRAP_EXEC"],
        "launcher-args" => &["HYDRA_LAUNCHER_EXTRA_ARGS"],
        "iface" => &["HYDRA_IFACE"],
        "bind-to" => &["HYDRA_BINDING"],
        "port-range" => &["MPIEXEC_PORT_RANGE", "MPICH_PORT_RANGE", "MPIR_CVAR_CH3_PORT_RANGE"],
        "timeout" => &["MPIEXEC_TIMEOUT"],
        "criu" | "resume" | "requeue" | "max-restarts" | "spare-hosts" | "mpi" | "flow-tags" => return ours(long),
        _ => return long.strip_prefix("ckpoint-").map(ours).unwrap_or_default(),
    };
    names.iter().map(|&name| name.to_owned()).collect()
}

/// Names each option's variable in its help. Clap does not read the variables: [`read`] does.
pub fn add_to_help(command: Command) -> Command {
    let annotate = |arg: Arg| match names_for(arg.get_long().unwrap_or_default()).first() {
        Some(name) => {
            let help = format!("{} [env: {name}]", arg.get_help().cloned().unwrap_or_default());
            arg.env(None).help(help)
        }
        None => arg,
    };
    command.mut_args(annotate).mut_subcommands(add_to_help)
}
