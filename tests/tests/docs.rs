//! Runs the commands that the README and the docs print in blocks marked `sh test`.
//!
//! A page's blocks run in order as one script, in a folder that holds `./app` and a `hosts` file.

use ckpt_tests::{Cluster, Mpi, Steps, require, tools};
use std::fs;

fn marked_blocks(page: &str) -> String {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix("sh test\n")).collect()
}

fn run_page(script: &str) {
    let cluster = Cluster::new(2);
    let app = Steps::new(Mpi::Mpich5).with("--steps 30 --nap-ms 100");
    cluster.script("app", &format!("#!/bin/sh\nexec {app}\n"));
    cluster.write("hosts", "node1:2\nnode2:2\n");
    // However slow the machine, the job must not end before the checkpoint that the page restarts from.
    let needs_checkpoint = script.contains("--ckpoint-interval 1s");
    if needs_checkpoint {
        cluster.hold_at(3);
    }
    let mut job = cluster.command("bash -ex -c").arg(script).start();
    if needs_checkpoint {
        job.wait_for_checkpoint(0);
        cluster.release();
    }
    let outcome = job.wait();
    outcome.assert_success();
    for checksum in outcome.stdout.lines().filter_map(|line| line.strip_prefix("checksum ")) {
        assert!((1..=4).any(|ranks| app.checksum(ranks).ends_with(checksum)), "{checksum} is wrong");
    }
    cluster.assert_nothing_left();
}

#[test]
fn the_marked_commands_of_every_page_succeed() {
    require!(Mpi::Mpich5);
    let pages = fs::read_dir(tools::checkout().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages =
        pages.chain([tools::checkout().join("README.md")]).filter(|path| path.extension() == Some("md".as_ref()));
    let scripts = pages.map(|path| (marked_blocks(&fs::read_to_string(&path).unwrap()), path));
    let scripts: Vec<_> = scripts.filter(|(script, _)| !script.is_empty()).collect();
    assert!(scripts.len() >= 3, "the marks have gone from the docs");
    for (script, path) in scripts {
        println!("{}", path.display());
        run_page(&script);
    }
}
