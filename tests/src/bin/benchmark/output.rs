//! What it costs to forward a rank's output.

use crate::table::{Table, time};
use ckpt_tests::Cluster;
use procfs::{CurrentSI, KernelStats};

const GIGABYTES: u64 = 2;

/// Lines of 80 bytes through `ckpt`, against the same through one more pipe.
pub fn compare(pairs: usize) -> Table {
    let cluster = Cluster::new(0);
    cluster.write("lines", format!("{:79}\n", 0).repeat(1_250_000));
    cluster.script("rank", &format!("#!/bin/sh\nexec cat {}\n", "lines ".repeat(10 * GIGABYTES as usize)));
    // The job's processes are no children of ours, so the whole machine's time is counted.
    let busy_seconds = || {
        let total = KernelStats::current().expect("/proc/stat").total;
        (total.user_ms() + total.system_ms() + total.softirq_ms().unwrap_or(0)) as f64 / 1000.0
    };
    let cost = |line: &str| {
        let before = busy_seconds();
        time(cluster.command("sh -c").arg(line).into_command());
        (busy_seconds() - before) / GIGABYTES as f64
    };
    let mut table = Table::default();
    for _ in 0..pairs {
        table.add("processor time for each GB (s)", cost("ckpt run ./rank | wc -c"), cost("./rank | cat | wc -c"));
    }
    table
}
