//! Compares checkpoints that track writes with those that copy all.

use crate::table::Table;
use crate::trial::{Figures, Trial, Workload};
use std::time::Instant;

/// Tracking begins at the second checkpoint, and so the third is the first to gain by it.
const EARLIER_CHECKPOINTS: usize = 3;
const CHECKPOINTS_OF_BUSY_JOB: usize = 8;
const OFF: &str = "--ckpoint-track no";

/// 4 GiB, of which another 1% changes before each checkpoint.
pub fn compare_quiet(pairs: usize) -> Table {
    let workload = Workload::QuietField { mib: 4096, changed_kib: (4096 << 10) / 100, each_second: false };
    let mut table = Table::default();
    for _ in 0..pairs {
        for (name, options) in [("a buffer", ""), ("no buffer", "--ckpoint-buffer 0")] {
            let ours = measure(&workload, options);
            let baseline = measure(&workload, &format!("{options} {OFF}"));
            table.add(&format!("pause with {name} (s)"), ours.pause, baseline.pause);
            table.add(&format!("time lost with {name} (s)"), ours.lost, baseline.lost);
        }
    }
    table
}

/// 10 GiB against 1 GiB, with 10 MiB changed in each.
pub fn compare_sizes(pairs: usize) -> Table {
    let pause = |mib| measure(&Workload::QuietField { mib, changed_kib: 10 << 10, each_second: false }, "").pause;
    let mut table = Table::default();
    for _ in 0..pairs {
        table.add("pause of 10 GiB against 1 GiB (s)", pause(10 << 10), pause(1 << 10));
    }
    table
}

/// 1 GiB that is rewritten before each checkpoint.
pub fn compare_busy(pairs: usize) -> Table {
    let run_time = |options: &str| {
        let mut trial = Trial::new(&Workload::Field { mib: 1024 }, 0);
        let _job = trial.cluster.start(&format!("ckpt run --ckpoint-keep 1 {options} -n 2 ./rank"));
        // The first touch of the machine's memory takes a time that has nothing to do with the job.
        trial.round("ckpt checkpoint");
        let start = Instant::now();
        for _ in 0..CHECKPOINTS_OF_BUSY_JOB {
            trial.round("ckpt checkpoint");
        }
        start.elapsed().as_secs_f64()
    };
    let mut table = Table::default();
    for _ in 0..pairs {
        table.add("run time (s)", run_time(""), run_time(OFF));
    }
    table
}

fn measure(workload: &Workload, options: &str) -> Figures {
    let mut trial = Trial::new(workload, 0);
    let mut job = trial.cluster.start(&format!("ckpt run {options} -n 2 ./rank"));
    for _ in 0..EARLIER_CHECKPOINTS {
        trial.round("ckpt checkpoint");
    }
    let figures = trial.round("ckpt checkpoint");
    job.kill();
    trial.cluster.assert_nothing_left();
    figures
}
