//! Runs `ckpt` and a baseline in turn on the same job, and prints the ratios. `docs/performance.md`
//! has the method. It needs root, and an idle machine.

mod checkpoint;
mod launcher;
mod nodes;
mod output;
mod stand_in;
mod table;
mod tracking;
mod trial;

use std::process::ExitCode;
use trial::Workload;

/// These are run if none is named. `streaming10` is run only by name.
const NAMES: [&str; 15] = [
    "field",
    "streaming",
    "field10",
    "lammps",
    "quiet",
    "sizes",
    "busy",
    "move",
    "sharing",
    "scale",
    "output",
    "messages",
    "launch",
    "step",
    "stand-in",
];

fn main() -> ExitCode {
    // Plain CRIU cannot dump a descriptor that the job has inherited from outside its host.
    // SAFETY: this closes nothing in this process.
    unsafe { libc::close_range(3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC as i32) };
    let mut names: Vec<String> = std::env::args().skip(1).collect();
    let given_pairs = names.first().and_then(|word| word.parse().ok());
    if given_pairs.is_some() {
        names.remove(0);
    }
    let pairs = given_pairs.unwrap_or(5);
    if names.is_empty() {
        names = NAMES.map(String::from).into();
    }
    for name in names {
        let field = |mib, options| checkpoint::compare(&Workload::Field { mib }, options, pairs);
        let table = match name.as_str() {
            "field" => field(1024, ""),
            "streaming" => field(1024, "--ckpoint-buffer 0"),
            "field10" => field(10 * 1024, ""),
            "streaming10" => field(10 * 1024, "--ckpoint-buffer 0"),
            "lammps" => checkpoint::compare(&Workload::Lammps, "", pairs),
            "quiet" => tracking::compare_quiet(pairs),
            "sizes" => tracking::compare_sizes(pairs),
            "busy" => tracking::compare_busy(pairs),
            "move" => nodes::compare_move(pairs),
            "sharing" => nodes::compare_sharing(pairs),
            "scale" => nodes::compare_scale(pairs),
            "output" => output::compare(pairs),
            "messages" => launcher::compare_messages(pairs),
            "launch" => launcher::compare_launches(pairs),
            "step" => launcher::compare_steps(pairs),
            "stand-in" => stand_in::compare(pairs),
            _ => {
                eprintln!("usage: benchmark [PAIRS] [{} | streaming10]...", NAMES.join(" | "));
                return ExitCode::FAILURE;
            }
        };
        println!("\n{name}: medians of {pairs} pairs\n{table}");
    }
    ExitCode::SUCCESS
}
