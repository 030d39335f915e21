//! Compares what checkpoints store of a job's memory with a full copy. The guests run these tests on older kernels too.

use ckpt_storage::{Location, Store};
use ckpt_tests::{Cluster, ClusterOptions, Job, Mpi, program, setting};
use std::os::unix::fs::FileExt;
use std::{fs, fs::File};

/// The areas of `tests/programs/writes.c`.
const AREAS: [u64; 2] = [0x1_0000_0000, 0x2_0000_0000];
const AREA_BYTES: usize = 20 << 20;
const STEPS: u64 = 15;

fn cluster() -> Cluster {
    Cluster::with(0, ClusterOptions { without_sshd: true, ..Default::default() })
}

fn start(cluster: &Cluster, options: &str, seed: u64, without: &str) -> Job {
    cluster.hold_at(0);
    let line = format!("ckpt run -v {options} {} {seed} {STEPS}", program("writes", Mpi::None));
    cluster.command(&line).env("CKPT_DISABLE_KERNEL_FEATURES", without).start()
}

fn go_to(cluster: &Cluster, job: &mut Job, step: u64) {
    cluster.hold_at(step);
    job.wait_for_stdout(&format!("step {step} "));
}

/// Takes a checkpoint, checks it, and returns how many bytes it has neither copied nor hashed.
#[track_caller]
fn checkpoint_and_compare(cluster: &Cluster, job: &mut Job) -> usize {
    let num = job.checkpoint();
    let [process] = &cluster.processes_named("writes")[..] else { panic!("there is not one rank") };
    let pid_in_sandbox = process.status("NSpid").unwrap().split_whitespace().last().unwrap().to_owned();
    let store = Store::open(&Location::parse(cluster.path("checkpoints").as_os_str()).unwrap(), true).unwrap();
    let image = store.reader(&store.manifest(num).unwrap().nodes[0]).unwrap();
    let extents = image.extents(&format!("memory/{pid_in_sandbox}")).unwrap();
    let memory = File::open(format!("/proc/{}/mem", process.pid)).unwrap();
    for start in AREAS {
        let mut stored = vec![0; AREA_BYTES];
        for extent in extents.iter().filter(|extent| (start..start + AREA_BYTES as u64).contains(&extent.offset())) {
            image.read(extent, &mut stored[(extent.offset() - start) as usize..][..extent.length()]).unwrap();
        }
        let mut real = vec![0; AREA_BYTES];
        memory.read_exact_at(&mut real, start).unwrap();
        let wrong_page = stored.chunks(4096).zip(real.chunks(4096)).position(|(stored, real)| stored != real);
        assert_eq!(wrong_page, None, "checkpoint {num} has a wrong page in the area at {start:#x}");
    }
    last_count_of_unchanged_bytes(job)
}

fn last_count_of_unchanged_bytes(job: &Job) -> usize {
    let log = job.stderr();
    let (before, _) = log.rsplit_once(" bytes of memory are unchanged").unwrap();
    before.rsplit(' ').next().unwrap().parse().unwrap()
}

fn sums(stdout: &str) -> Vec<&str> {
    stdout.lines().filter(|line| line.contains(" sum ")).collect()
}

#[test]
fn no_write_is_missed() {
    let seeds = setting("CKPT_TRACKING_SEEDS", 2);
    for seed in 0..seeds {
        let cluster = cluster();
        let options = if seed % 2 == 0 { "--ckpoint-keep 1" } else { "--ckpoint-buffer 0" };
        let mut job = start(&cluster, options, seed, &setting("CKPT_TRACKING_WITHOUT", String::new()));
        let unchanged = (0..=STEPS).map(|step| {
            go_to(&cluster, &mut job, step);
            checkpoint_and_compare(&cluster, &mut job)
        });
        let unchanged: Vec<usize> = unchanged.collect();
        // Tracking begins again some steps after a drastic one. Soft-dirty bits serve only the area of small pages.
        let tracked_steps = unchanged.iter().filter(|&&bytes| bytes >= AREA_BYTES / 4).count();
        assert!(tracked_steps >= 4, "seed {seed}: {unchanged:?}");
    }
}

#[test]
fn a_failed_round_lost_chunks_and_a_restart_lose_no_write() {
    let cluster = cluster();
    let expected = cluster.run(&format!("{} 7 {STEPS}", program("writes", Mpi::None))).stdout;
    let mut job = start(&cluster, "", 7, "");
    for step in 0..=1 {
        go_to(&cluster, &mut job, step);
        job.checkpoint();
    }
    assert!(checkpoint_and_compare(&cluster, &mut job) >= AREA_BYTES);

    // The nodes do all their work, and the manifest cannot be written.
    go_to(&cluster, &mut job, 2);
    let manifests = cluster.path("checkpoints/manifests");
    let permissions = fs::metadata(&manifests).unwrap().permissions();
    fs::set_permissions(&manifests, std::os::unix::fs::PermissionsExt::from_mode(0o500)).unwrap();
    job.try_checkpoint().unwrap_err();
    job.try_checkpoint().unwrap_err();
    fs::set_permissions(&manifests, permissions).unwrap();
    assert!((AREA_BYTES / 2..2 * AREA_BYTES).contains(&checkpoint_and_compare(&cluster, &mut job)));

    cluster.run("ckpt prune --keep 1").assert_success();
    assert!(checkpoint_and_compare(&cluster, &mut job) > AREA_BYTES / 2);
    go_to(&cluster, &mut job, 3);
    checkpoint_and_compare(&cluster, &mut job);

    for file in fs::read_dir(cluster.path("checkpoints/data")).unwrap().map(|entry| entry.unwrap().path()) {
        if file.extension().is_some_and(|extension| extension == "pack") {
            fs::remove_file(file).unwrap();
        }
    }
    assert!(checkpoint_and_compare(&cluster, &mut job) < AREA_BYTES / 2);
    cluster.crash(job);

    let mut job = cluster.start("restart -v");
    job.wait_for_stderr("restarted");
    let unchanged = [4, 5, 6].map(|step| {
        go_to(&cluster, &mut job, step);
        checkpoint_and_compare(&cluster, &mut job)
    });
    assert!(unchanged[0] == 0 && unchanged[2] > AREA_BYTES / 2, "{unchanged:?}");
    cluster.crash(job);
    cluster.release();
    assert_eq!(sums(&cluster.run("restart").assert_success().stdout), sums(&expected)[7..]);
}

#[test]
fn all_is_copied_if_tracking_is_off_or_the_kernel_has_none() {
    for (options, without) in [("--ckpoint-track no", ""), ("", "async-write-protect,soft-dirty")] {
        let cluster = cluster();
        let mut job = start(&cluster, options, 1, without);
        go_to(&cluster, &mut job, 0);
        job.checkpoint();
        job.checkpoint();
        assert_eq!(checkpoint_and_compare(&cluster, &mut job), 0);
    }
}

#[test]
fn a_small_mapping_that_watching_joins_to_a_large_one_is_saved() {
    let script = "import ctypes, mmap, os, time
MIB = 1 << 20
area = mmap.mmap(-1, 64 * MIB, mmap.MAP_PRIVATE)
area[:] = b'x' * (64 * MIB)
start = ctypes.addressof(ctypes.c_char.from_buffer(area))
def call(name, offset, length, *rest):
    assert getattr(ctypes.CDLL(None), name)(ctypes.c_void_p(start + offset * MIB), length * MIB, *rest) == 0
def step(number):
    print(f'step {number} done', flush=True)
    while int(os.readlink('gate')) <= number:
        time.sleep(0.01)
call('mprotect', 0, 32, mmap.PROT_READ)
step(1)
call('mprotect', 0, 32, mmap.PROT_READ | mmap.PROT_WRITE)
call('munmap', 40, 24)
step(2)
os._exit(area[:40 * MIB] != b'x' * (40 * MIB))";
    let cluster = cluster();
    cluster.write("job.py", script);
    cluster.hold_at(1);
    let mut job = cluster.start("ckpt run python3 job.py");
    for step in [1, 1, 2, 2] {
        go_to(&cluster, &mut job, step);
        job.checkpoint();
    }
    cluster.crash(job);
    cluster.hold_at(3);
    cluster.run("restart").assert_success();
}
