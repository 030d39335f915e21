//! The experiments. Each compares a job with tags to the same job without.

use ckpt_tests::{
    Cluster, Job, Mpi,
    flow::{FatTree, Recording, TreeOptions, install_tagger, make_hub},
    measure::{median, wall_clock},
    program,
};
use serde::Serialize;
use std::fs;

/// The speed of the links between leaves and spines, where they are to be what limits a job.
const SLOW_LINKS: TreeOptions = TreeOptions { link_mbits: Some(100), is_in_kernel: false };
const HASH_SEEDS: u64 = 10;
const FOUR_HOSTS: &str = "-hosts node1,node2,node3,node4";

/// Pairs of times in seconds, each taken one after the other.
#[derive(Serialize)]
pub struct Comparison {
    baseline: Vec<f64>,
    tags: Vec<f64>,
    /// The median over the pairs of the time with tags divided by the baseline's.
    pub median_ratio: f64,
    /// The sum of the times with tags divided by that of the baseline's.
    ratio_of_means: f64,
}

impl Comparison {
    /// `measure` is told the number of the pair, and whether to use tags. The two take turns at going first.
    fn of(pairs: u64, mut measure: impl FnMut(u64, bool) -> f64) -> Self {
        let mut baseline = Vec::new();
        let mut tags = Vec::new();
        for pair in 0..pairs {
            for has_tags in [pair % 2 == 1, pair % 2 == 0] {
                let times = if has_tags { &mut tags } else { &mut baseline };
                times.push(measure(pair, has_tags));
            }
        }
        let median_ratio = median(tags.iter().zip(&baseline).map(|(tags, baseline)| tags / baseline));
        Self { median_ratio, ratio_of_means: mean(&tags) / mean(&baseline), baseline, tags }
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Ranks yield while they wait, as all hosts and the switches share one machine's processors.
fn start(cluster: &Cluster, has_tags: bool, options: &str, arguments: &str) -> Job {
    let app = program("phases", Mpi::OpenMpi4);
    cluster.start(&format!("ckpt run --flow-tags={has_tags} --mca mpi_yield_when_idle 1 {options} {app} {arguments}"))
}

fn slow_tree() -> (Cluster, FatTree) {
    let cluster = Cluster::new(4);
    let tree = FatTree::new(&cluster, 4, SLOW_LINKS);
    tree.install_taggers();
    (cluster, tree)
}

/// Records a program that alternates `MPI_Bcast` and `MPI_Reduce`, under ECMP and then with each pinned to a spine.
pub fn alternate(rounds: u32, phase_seconds: f64) -> [Recording; 2] {
    let (cluster, tree) = slow_tree();
    let _controller = tree.start_controller(
        r#"[primitives]
        bcast = { module = "pin", spine = "spine1" }
        reduce = { module = "pin", spine = "spine2" }"#,
    );
    let arguments = format!("alternate {rounds} {phase_seconds}");
    let hosts = format!("{FOUR_HOSTS} -n 8");
    [false, true].map(|has_tags| Recording::of(&tree, start(&cluster, has_tags, &hosts, &arguments)))
}

/// Times 8-byte messages between two leaves. The baseline has static flows, and neither taggers nor a controller.
pub fn latency(pairs: u64) -> Comparison {
    let clusters = [Cluster::new(2), Cluster::new(2)];
    FatTree::new(&clusters[0], 2, TreeOptions::default()).install_static_flows();
    let _network = FatTree::with_taggers(&clusters[1], 2, "");
    compare_latencies(&clusters, pairs, "latency 2000")
}

/// Does the same over a bridge in the kernel, which is fast enough to show what tags cost the hosts.
pub fn latency_of_hosts(pairs: u64, changes_call: bool) -> Comparison {
    const NODES: [&str; 2] = ["node1", "node2"];
    let clusters = [Cluster::new(2), Cluster::new(2)];
    clusters.iter().for_each(|cluster| make_hub(cluster, &NODES));
    for node in NODES {
        install_tagger(&clusters[1].host(node));
    }
    compare_latencies(&clusters, pairs, if changes_call { "latency 20000 changing" } else { "latency 20000" })
}

/// The job has tags on the second cluster.
fn compare_latencies(clusters: &[Cluster; 2], pairs: u64, arguments: &str) -> Comparison {
    Comparison::of(pairs, |_, has_tags| {
        let outcome = start(&clusters[usize::from(has_tags)], has_tags, "-hosts node1,node2", arguments).wait();
        outcome.assert_success().stdout.trim().parse().unwrap()
    })
}

/// Times an all-to-all with two flows each way between the leaves, which ECMP may put on one link.
pub fn collision() -> Comparison {
    let (cluster, tree) = slow_tree();
    Comparison::of(HASH_SEEDS, |seed, has_tags| {
        let _controller = tree.start_controller(&format!("ecmp_seed = {seed}"));
        let outcome = start(&cluster, has_tags, FOUR_HOSTS, "exchange 4096 5").wait();
        median(exchanges(&outcome.assert_success().stdout).map(|(start, end)| end - start))
    })
}

/// Times the exchanges of two ranks while their images go to each other's hosts.
pub fn partner_copy() -> Comparison {
    let (cluster, tree) = slow_tree();
    Comparison::of(HASH_SEEDS, |seed, has_tags| {
        let _controller = tree.start_controller(&format!(
            r#"ecmp_seed = {seed}
            primitives.default = {{ module = "pin", spine = "spine1" }}
            primitives.checkpoint = {{ module = "pin", spine = "spine2" }}"#
        ));
        let local = cluster.local_disk();
        let options = format!("-hosts node1,node2 --ckpoint-local {local:?} --ckpoint-prefix {seed}-{has_tags}");
        let mut job = start(&cluster, has_tags, &options, "exchange 1024 1000000 48");
        job.wait_for_stdout("exchange");
        let asked = wall_clock();
        job.checkpoint();
        let complete = wall_clock();
        let stop = cluster.write("stop", "");
        let outcome = job.wait();
        fs::remove_file(stop).unwrap();
        // The job is paused at first. The second half of a checkpoint's time is all copying.
        let is_during_copy = |&(start, end): &(f64, f64)| start > (asked + complete) / 2.0 && end < complete;
        let during_copy = exchanges(&outcome.assert_success().stdout).filter(is_during_copy);
        mean(&Vec::from_iter(during_copy.map(|(start, end)| end - start)))
    })
}

/// Reads the start and the end of each exchange.
fn exchanges(stdout: &str) -> impl Iterator<Item = (f64, f64)> {
    let times = stdout.lines().filter_map(|line| line.strip_prefix("exchange ")?.split_once(' '));
    times.map(|(start, end)| (start.parse().unwrap(), end.parse().unwrap()))
}
