//! Runs the experiments of `docs/flow.md` on a fat tree of Open vSwitch bridges. It needs root, and an idle machine.
//!
//! It leaves `spines.svg` and `result.json` in the folder given. `--short` runs only the first two, and briefly.

mod experiments;
mod plot;

use serde_json::json;
use std::{fs, path::Path, process::ExitCode};

const LATENCY_PAIRS: u64 = 21;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (is_short, folder) = match &arguments[..] {
        [flag, folder] if flag == "--short" => (true, Path::new(folder)),
        [folder] if !folder.starts_with('-') => (false, Path::new(folder)),
        _ => {
            eprintln!("usage: flow-demo [--short] FOLDER");
            return ExitCode::FAILURE;
        }
    };
    fs::create_dir_all(folder).expect("cannot make the folder");

    let [ecmp, tags] = if is_short { experiments::alternate(1, 1.0) } else { experiments::alternate(3, 2.0) };
    plot::draw(&folder.join("spines.svg"), &[("ECMP", &ecmp), ("Flow tags", &tags)]).expect("cannot draw the plot");
    let latency = experiments::latency(if is_short { 1 } else { LATENCY_PAIRS });
    let mut result = json!({
        "bcast_share_spine1": tags.share("bcast", 0),
        "reduce_share_spine2": tags.share("reduce", 1),
        "ecmp_bcast_share_spine1": ecmp.share("bcast", 0),
        "ecmp_reduce_share_spine2": ecmp.share("reduce", 1),
        "latency_ratio": latency.median_ratio,
        "latency": latency,
    });
    if !is_short {
        result["latency_of_hosts"] = json!(experiments::latency_of_hosts(LATENCY_PAIRS, false));
        result["latency_of_hosts_changing_call"] = json!(experiments::latency_of_hosts(LATENCY_PAIRS, true));
        result["collision"] = json!(experiments::collision());
        result["partner_copy"] = json!(experiments::partner_copy());
    }
    fs::write(folder.join("result.json"), format!("{result:#}\n")).expect("cannot write the result");
    println!("{result:#}");
    ExitCode::SUCCESS
}
