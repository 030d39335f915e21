//! Tests the store as a user meets it: small checkpoints, retention, damage, and a prefix that moves.

use ckpt_tests::{Cluster, HostOptions, Job, Mpi, Steps, program};
use serde_json::json;
use std::{fs, path::PathBuf};

/// Takes a checkpoint after each of these steps.
fn checkpoint_by_command_at(cluster: &Cluster, job: &mut Job, steps: impl IntoIterator<Item = u64>) {
    for step in steps {
        cluster.hold_at(step);
        job.wait_for_step(step);
        // Unlike a signal, the command returns only after retention has run.
        cluster.run("ckpt checkpoint").assert_success();
    }
}

fn data_files(cluster: &Cluster) -> Vec<PathBuf> {
    fs::read_dir(cluster.path("checkpoints/data")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn data_bytes(cluster: &Cluster) -> u64 {
    data_files(cluster).iter().map(|path| path.metadata().unwrap().len()).sum()
}

fn stored_bytes(cluster: &Cluster) -> Vec<u64> {
    cluster.list().iter().map(|checkpoint| checkpoint["stored_bytes"].as_u64().unwrap()).collect()
}

#[test]
fn a_twentieth_rewritten_adds_at_most_8_percent_also_after_growth_and_a_restart() {
    let cluster = Cluster::new(0);
    let app = program("patches", Mpi::None);
    let uninterrupted = cluster.run(&app).stdout;
    cluster.hold_at(0);
    let mut job = cluster.start(&format!("ckpt run -n 1 {app}"));
    job.wait_for_stdout("start");
    job.checkpoint();
    checkpoint_by_command_at(&cluster, &mut job, [1, 2]);
    job.kill();
    let mut job = cluster.start("restart");
    checkpoint_by_command_at(&cluster, &mut job, [3]);
    job.kill();

    let stored = stored_bytes(&cluster);
    println!("stored bytes: {stored:?}");
    assert!(stored.len() == 4 && stored[1..].iter().all(|bytes| bytes * 100 <= stored[0] * 8), "{stored:?}");
    assert_eq!((data_files(&cluster).len(), data_bytes(&cluster)), (8, stored.iter().sum()));

    for num in 0..3 {
        fs::remove_file(cluster.path(format!("checkpoints/manifests/{num}.manifest"))).unwrap();
    }
    cluster.release();
    cluster.run("restart").assert_resumed_after(3).assert_checksum(uninterrupted.split_whitespace().last().unwrap());
}

#[test]
fn keep_and_prune_free_space_beside_the_running_job() {
    let cluster = Cluster::new(2);
    let app = Steps::new(Mpi::Mpich4).with("--memory-mib 8");
    cluster.hold_at(0);
    let mut job = cluster.start(&format!("ckpt run --ckpoint-keep 3 -hosts node1,node2 -n 2 {app}"));
    checkpoint_by_command_at(&cluster, &mut job, 1..=4);
    assert_eq!(cluster.checkpoints(), [1, 2, 3]);
    let before = data_bytes(&cluster);

    let plan = cluster.run("ckpt prune --ckpoint-keep 1 --dry-run --json").assert_success().json();
    assert_eq!((&plan["removed"], &plan["kept"], data_bytes(&cluster)), (&json!([1, 2]), &json!([3]), before));
    cluster.run("ckpt prune --ckpoint-keep 0").assert_code(125);
    cluster.run("ckpt prune --ckpoint-keep 1").assert_success().assert_stdout("removed checkpoints 1-2, freed");
    let freed = before - data_bytes(&cluster);
    let two_rounds_of_heap = 2 * (16 << 20);
    assert!(freed >= two_rounds_of_heap && freed >= plan["freed_bytes"].as_u64().unwrap(), "{freed} bytes were freed");

    checkpoint_by_command_at(&cluster, &mut job, [5]);
    job.kill();
    cluster.run("ckpt verify").assert_success().assert_stdout("checkpoint 3 is whole\ncheckpoint 4 is whole");
    let table = cluster.run("ckpt list").stdout;
    let columns: Vec<Vec<_>> = table
        .lines()
        .take_while(|line| !line.is_empty())
        .map(|line| line.split_whitespace().take(2).collect())
        .collect();
    assert_eq!(columns, [["NUM", "PARENT"], ["3", "2"], ["4", "3"]]);
    cluster.release();
    cluster.run("restart").assert_resumed_after(5).assert_checksum(&app.checksum(2));
}

#[test]
fn damage_is_named_and_a_restart_falls_back_unless_given_the_number() {
    let cluster = Cluster::new(2);
    let app = Steps::new(Mpi::Mpich4).with("--memory-mib 8");
    cluster.hold_at(0);
    let mut job = cluster.start(&format!("ckpt run -hosts node1,node2 -n 2 {app}"));
    checkpoint_by_command_at(&cluster, &mut job, 1..=3);
    job.kill();
    let name = |path: &PathBuf| path.file_name().unwrap().to_str().unwrap().to_owned();
    let is_wanted = |name: &String| name.starts_with("1-") && name.ends_with("node1.pack");
    let pack = data_files(&cluster).iter().map(name).find(is_wanted).unwrap();
    for file in [format!("checkpoints/data/{pack}"), "checkpoints/manifests/2.manifest".into()] {
        let mut bytes = fs::read(cluster.path(&file)).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        fs::write(cluster.path(&file), bytes).unwrap();
    }

    let verified = cluster.run("ckpt verify");
    verified.assert_code(1).assert_stdout("checkpoint 0 is whole\ncheckpoint 1 is damaged").assert_stdout(&pack);
    let report = cluster.run("ckpt verify --ckpoint-num 2 --json").assert_code(1).json();
    assert_eq!(report[0]["damage"][0]["file"], json!(cluster.path("checkpoints/manifests/2.manifest")));
    cluster.run("ckpt prune --ckpoint-keep 1 --dry-run").assert_stderr("checkpoint 0 is kept");

    cluster.release();
    assert_eq!(cluster.run("restart --ckpoint-num 1").assert_code(125).assert_stderr(&pack).stdout, "");
    let restarted = cluster.run("restart");
    restarted.assert_stderr("2.manifest").assert_stderr(&pack).assert_stderr("falling back to checkpoint 0");
    restarted.assert_resumed_after(1).assert_checksum(&app.checksum(2));
}

#[test]
fn a_prefix_restarts_after_cp_rsync_and_mv_but_not_for_another_user() {
    let cluster = Cluster::new(0);
    let app = Steps::new(Mpi::Mpich4);
    cluster.hold_at(0);
    let mut job = cluster.start(&format!("ckpt run -n 2 {app}"));
    checkpoint_by_command_at(&cluster, &mut job, 1..=2);
    // The job runs, so the copies hold a live lease. Its temporary files may vanish under the copier.
    cluster.run("cp -r checkpoints copied");
    cluster.run("rsync -a checkpoints/ synced/");
    cluster.run("ckpt checkpoint --ckpoint-prefix copied").assert_code(125);
    job.kill();
    cluster.run("mv checkpoints moved").assert_success();

    cluster.release();
    for prefix in ["copied", "synced", "moved"] {
        let restarted = cluster.run(&format!("restart --ckpoint-prefix {prefix}"));
        restarted.assert_resumed_after(2).assert_checksum(&app.checksum(2));
    }
    let as_root = |line| cluster.command(line).as_root().run();
    as_root("restart --ckpoint-prefix moved").assert_code(125).assert_stderr("--trust-owner");
    as_root("ckpt verify --ckpoint-prefix moved --trust-owner").assert_success();
}

#[test]
fn a_prefix_that_is_removed_under_its_job_is_made_again() {
    let cluster = Cluster::new(1);
    let app = Steps::new(Mpi::None);
    cluster.hold_at(1);
    let mut job = cluster.start(&format!("ckpt run -hosts node1 {app}"));
    cluster.checkpoint_at(&mut job, 1);
    // A renewal of the lease may add a file while rm is at work.
    let remove = || cluster.run("sh -c 'until rm -r checkpoints; do :; done'");
    remove();
    assert_eq!(cluster.checkpoint_at(&mut job, 2), 1);
    job.wait_for_stderr("has been made again");
    remove();
    job.wait_for("the new prefix", |_| cluster.run("ckpt checkpoint").status.success().then_some(()));
    cluster.crash(job);
    cluster.release();
    cluster.run("ckpt verify").assert_success().assert_stdout("checkpoint 2 is whole");
    cluster.run("restart").assert_resumed_after(2).assert_checksum(&app.checksum(1));
}

#[test]
fn what_nodes_share_is_stored_once_and_what_only_looks_alike_is_not() {
    // Each rank has 3 MiB of its own at one path, and all have 16 MiB of one output and the same libraries.
    let script = "import os, random, sys, time
rank = int(os.environ['PMI_RANK'])
own, shared = open('/tmp/own', 'w+b', 0), open('shared', 'r+b', 0)
own.write(random.Random(rank).randbytes(3 << 20))
os.utime('/tmp/own', (0, 0))
print('ready', flush=True)
while os.readlink('gate') == '0':
    time.sleep(0.05)
sys.exit(os.pread(own.fileno(), 3 << 20, 0) != random.Random(rank).randbytes(3 << 20) or len(shared.read()) != 16 << 20)";
    let cluster = Cluster::new(0);
    for number in 1..=4 {
        cluster.add_host(&format!("node{number}"), HostOptions { own_tmp: true, ..HostOptions::default() });
    }
    cluster.write("job.py", script);
    let mut noise = vec![0; 16 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    for buffer in ["1G", "0"] {
        let stored_bytes = [1, 4].map(|nodes| {
            let prefix = format!("--ckpoint-prefix {nodes}-{buffer}");
            cluster.write("shared", &noise);
            cluster.hold_at(0);
            let options = format!("{prefix} --ckpoint-buffer {buffer} --mpi mpich -hosts 'node[1-{nodes}]' -n {nodes}");
            let mut job = cluster.start(&format!("ckpt run {options} python3 job.py"));
            job.wait_for("all ranks", |job| (job.stdout().lines().count() == nodes).then_some(()));
            job.checkpoint();
            job.checkpoint();
            cluster.crash(job);
            let listed = cluster.run(&format!("ckpt list --json {prefix}")).json();
            let [first, second] = [0, 1].map(|num| listed[num]["stored_bytes"].as_u64().unwrap());
            assert!(second < 4 << 20, "the second checkpoint has stored {second} bytes");

            cluster.run(&format!("ckpt prune --ckpoint-keep 1 {prefix}")).assert_success();
            cluster.write("shared", "");
            cluster.hold_at(1);
            cluster.run(&format!("restart --force {prefix} -hosts node4,node3,node2,node1")).assert_success();
            assert!(std::fs::read(cluster.path("shared")).unwrap() == noise);
            first
        });
        // A further node has its own file, and Python's memory.
        assert!(stored_bytes[1] < stored_bytes[0] + 3 * (8 << 20), "{stored_bytes:?}");
    }
}
