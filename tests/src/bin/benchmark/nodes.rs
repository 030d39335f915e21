//! What further nodes cost, and what it costs to move one.

use crate::table::{Table, time};
use crate::trial::{Trial, Workload};
use ckpt_storage::{Location, Store};
use ckpt_tests::{Cluster, LauncherCosts, Mpi, Steps};
use std::time::Instant;

const MIB: f64 = (1 << 20) as f64;

/// 4,000 nodes against 400.
pub fn compare_scale(pairs: usize) -> Table {
    let light_proxies = ckpt_tests::tools::ckpt().with_file_name("light-proxies");
    let mut table = Table::default();
    for _ in 0..pairs {
        let [many, few] = [4000, 400].map(|nodes| LauncherCosts::measure(nodes, &light_proxies));
        for (many, few) in many.into_iter().zip(few) {
            let phase = many.phase;
            table.add(&format!("{phase}: processor time (s)"), many.cpu_seconds, few.cpu_seconds);
            table.add(&format!("{phase}: traffic (MiB)"), many.bytes as f64 / MIB, few.bytes as f64 / MIB);
            table.add(&format!("{phase}: memory (MiB)"), many.memory_bytes as f64 / MIB, few.memory_bytes as f64 / MIB);
        }
    }
    table
}

/// 8 nodes against one, with the same libraries and one output of 64 MiB.
pub fn compare_sharing(pairs: usize) -> Table {
    let mut table = Table::default();
    for _ in 0..pairs {
        table.add("stored of libraries and output (MiB)", stored_of_shared_files(8), stored_of_shared_files(1));
    }
    table
}

fn stored_of_shared_files(nodes: usize) -> f64 {
    let cluster = Cluster::new(nodes);
    let mut output = vec![0; 64 << 20];
    fastrand::Rng::with_seed(1).fill(&mut output);
    cluster.write("output", output);
    cluster.script("rank", &format!("#!/bin/sh\nexec {} 3>>output\n", Steps::new(Mpi::Mpich4).with("--memory-mib 0")));
    cluster.hold_at(1);
    let mut job = cluster.start(&format!("ckpt run --mpi mpich -hosts 'node[1-{nodes}]' -n {nodes} ./rank"));
    cluster.checkpoint_at(&mut job, 1);
    let store = Store::open(&Location::parse(cluster.path("checkpoints").as_os_str()).expect("a path"), true);
    let store = store.expect("a prefix");
    // The streams of files are named by their devices, and each node has a `/dev/shm` of its own.
    let devices = ["output", "/usr/lib"].map(|path| {
        format!("files/{:x}-", std::os::unix::fs::MetadataExt::dev(&cluster.path(path).metadata().expect("a file")))
    });
    let is_shared = |stream: &str| devices.iter().any(|device| stream.starts_with(device));
    let images = store.manifest(0).expect("a checkpoint").nodes;
    let own_bytes = images.iter().map(|image| store.own_bytes(image, &is_shared).expect("an image"));
    own_bytes.sum::<u64>() as f64 / MIB
}

/// A move of 4 GiB, of which 1% changes in each second, against a checkpoint with a stop and a restart.
pub fn compare_move(pairs: usize) -> Table {
    let workload = Workload::QuietField { mib: 4096, changed_kib: (4096 << 10) / 100, each_second: true };
    let mut table = Table::default();
    for _ in 0..pairs {
        let mut trial = Trial::new(&workload, 2);
        let mut job = trial.cluster.start("ckpt run -hosts node1:2 -n 2 ./rank");
        let moved = trial.round("ckpt move node1 node2");
        job.kill();
        trial.cluster.assert_nothing_left();
        // The ranks' own clocks stand still while they move, so the launcher's figure is taken.
        let log = trial.cluster.read("checkpoints/notes/events.jsonl");
        let events = log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).expect("JSON"));
        let pause = events.filter_map(|event| event["pause_seconds"].as_f64()).next_back().expect("a pause");
        drop((job, trial));

        let mut trial = Trial::new(&workload, 2);
        let mut job = trial.cluster.start("ckpt run -hosts node1:2 -n 2 ./rank");
        trial.round("true");
        let start = Instant::now();
        time(trial.cluster.command("ckpt checkpoint --stop").into_command());
        job.wait();
        let stopped = start.elapsed().as_secs_f64();
        let baseline = stopped + trial.cold_start("checkpoints", "restart -hosts node2:2").0;
        table.add("pause (s)", pause, baseline);
        table.add("until the host is free (s)", moved.durable, baseline);
    }
    table
}
