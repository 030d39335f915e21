//! `restart`: the same as `ckpt restart`, through the `ckpt` that lies beside it.

use std::{
    env,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

fn main() -> ExitCode {
    let ckpt = env::current_exe().map_or_else(|_| "ckpt".into(), |own| own.with_file_name("ckpt"));
    // The pid stays the same, so that signals sent to `restart` reach the launcher.
    let error = Command::new(&ckpt).arg("restart").args(env::args_os().skip(1)).exec();
    eprintln!("ckpt: cannot run {}: {error}; install `restart` and `ckpt` in one folder", ckpt.display());
    ExitCode::from(125)
}
