//! What to tell a user who has typed a command that `ckpt` does not have.

use clap::Command;

/// Words that people try, and what they want.
const MEANT: [(&[&str], &str); 7] = [
    (&["resume", "continue", "restore"], "to go on from a checkpoint, use `ckpt restart` or `ckpt run --resume`"),
    (&["stop", "suspend", "kill", "cancel"], "to save and stop a job, use `ckpt checkpoint --stop`"),
    (&["save", "dump"], "to save a running job, use `ckpt checkpoint`"),
    (&["ls", "show"], "to see the checkpoints, use `ckpt list`"),
    (&["rm", "remove", "delete", "clean", "gc"], "to remove old checkpoints, use `ckpt prune`"),
    (
        &["mpiexec", "mpirun", "srun", "launch", "exec", "start"],
        "`ckpt run` takes the launcher's place and its options",
    ),
    (&["sbatch", "bash", "sh"], "to run a job script, use `ckpt script`"),
];

pub fn for_unknown_command(top: &Command, name: &str) -> String {
    let commands = top.get_subcommands().filter(|command| !command.is_hide_set()).map(Command::get_name);
    let nearest = commands.map(|command| (strsim::damerau_levenshtein(command, name), command)).min();
    let hint = match (MEANT.iter().find(|(words, _)| words.contains(&name)), nearest) {
        (Some((_, hint)), _) => (*hint).into(),
        (None, Some((distance, command))) if distance <= command.len().div_ceil(4) => {
            format!("the nearest is `{command}`")
        }
        _ if name.ends_with(".sh") => format!("to run a job script, use `ckpt script {name}`"),
        _ => format!("to launch a program, use `ckpt run {name}`. `ckpt --help` lists the commands"),
    };
    format!("there is no command `{name}`; {hint}")
}
