//! Jobs over Soft-RoCE, with libfabric's verbs provider.

use crate::{PATIENT, cluster};
use ckpt_tests::{Cluster, Guest, GuestOptions, Job, Mpi, Steps, program};

/// Small queues spare the emulator. Soft-RoCE needs the first.
const SMALL_QUEUES: &str = "export FI_UNIVERSE_SIZE=16 FI_OFI_RXM_BUFFER_SIZE=2048 FI_OFI_RXM_MSG_TX_SIZE=32 \
    FI_OFI_RXM_MSG_RX_SIZE=128 FI_OFI_RXM_RX_SIZE=1024 FI_OFI_RXM_TX_SIZE=1024;";
const HOSTS: &str = "-hosts guest1,guest2";

struct Pair([Guest; 2]);

impl Pair {
    fn boot(cluster: &Cluster) -> Self {
        let guests = cluster.boot_guests("4.2", ["6.1", "6.12"].map(GuestOptions::with_kernel));
        guests.iter().for_each(|guest| guest.add_rdma_device("rxe0"));
        Self(guests)
    }

    /// Rank 0 is on the first guest.
    fn start(&self, line: &str) -> Job {
        self.0[0].start(&format!("{SMALL_QUEUES} {line}"))
    }

    /// Lets the job go on to `step`, and returns whether both devices have carried its messages.
    fn uses_rdma_up_to(&self, job: &mut Job, step: u64) -> bool {
        let packets = || self.0.each_ref().map(Guest::rdma_packets);
        let before = packets();
        self.0[0].hold_at(step);
        job.wait_for_step(step);
        packets().iter().zip(before).all(|(&after, before)| after > before)
    }

    fn checkpoint(&self) {
        self.0[0].run("ckpt checkpoint").assert_success();
    }

    fn kill(&self, mut job: Job) {
        let pid = self.0[0].run("ckpt status --json").json()["pid"].clone();
        self.0[0].run(&format!("kill -KILL {pid}")).assert_success();
        job.wait();
    }
}

#[test]
fn a_job_on_soft_roce_goes_on_and_is_restarted_on_other_devices_and_on_tcp() {
    let cluster = cluster();
    let app = Steps::new(Mpi::Mpich5).with("--steps 5 --message-kib 96 --nap-ms 300");
    let pair = Pair::boot(&cluster);

    pair.0[0].hold_at(0);
    let mut job = pair.start(&format!("ckpt run {PATIENT} {HOSTS} -n 2 {app}"));
    job.wait_for_stderr("ranks talk over RDMA: libfabric's verbs provider, on rxe0");
    assert!(pair.uses_rdma_up_to(&mut job, 1));
    pair.checkpoint();
    assert!(pair.uses_rdma_up_to(&mut job, 2));
    pair.checkpoint();
    assert_eq!(pair.0[0].run("ckpt status --json").json()["network"], "rdma");
    assert!(!job.stderr().contains("warning"), "{}", job.stderr());
    pair.kill(job);

    for guest in &pair.0 {
        guest.root_shell("rdma link delete rxe0");
        guest.add_rdma_device("rxe1");
    }
    let mut job = pair.start("restart");
    job.wait_for_stderr("ranks talk over RDMA: libfabric's verbs provider, on rxe1");
    assert!(pair.uses_rdma_up_to(&mut job, 3));
    pair.checkpoint();
    pair.kill(job);

    let mut job = pair.start("restart --ckpoint-network tcp");
    job.wait_for_stderr("ranks talk over TCP: libfabric's tcp provider");
    assert!(!pair.uses_rdma_up_to(&mut job, 4));
    pair.0[0].hold_at(u64::MAX);
    job.wait().assert_resumed_after(3).assert_checksum(&app.checksum(2));
}

/// Only the thread that has opened a device may use it once a restart has changed the credentials of the others.
fn two_threads_use_the_device_before_and_after_a_restart(mpi: Mpi) {
    let cluster = cluster();
    let app = format!("{} 3 threads", program("matching", mpi));
    let checksum = cluster.native_checksum(mpi, 2, &app);
    let pair = Pair::boot(&cluster);

    pair.0[0].hold_at(0);
    let mut job = pair.start(&format!("ckpt run {PATIENT} {HOSTS} -n 2 {app}"));
    job.wait_for_stdout("start");
    assert!(pair.uses_rdma_up_to(&mut job, 1));
    pair.checkpoint();
    pair.kill(job);

    let mut job = pair.start("restart");
    job.wait_for_stderr("ranks talk over RDMA");
    assert!(pair.uses_rdma_up_to(&mut job, 2));
    pair.0[0].hold_at(u64::MAX);
    job.wait().assert_checksum(&checksum);
}

#[test]
fn two_threads_of_mpich_5() {
    two_threads_use_the_device_before_and_after_a_restart(Mpi::Mpich5);
}

#[test]
fn two_threads_of_an_mpich_that_has_only_ucx() {
    two_threads_use_the_device_before_and_after_a_restart(Mpi::Mpich4);
}

#[test]
fn two_threads_of_open_mpi_4() {
    two_threads_use_the_device_before_and_after_a_restart(Mpi::OpenMpi4);
}

#[test]
fn two_threads_of_open_mpi_5() {
    two_threads_use_the_device_before_and_after_a_restart(Mpi::OpenMpi5);
}

#[test]
fn the_doctor_proves_rdma() {
    let cluster = cluster();
    let pair = Pair::boot(&cluster);
    pair.start(&format!("ckpt doctor {HOSTS}")).wait().assert_success().assert_stdout("the devices have counted them");
}

#[test]
fn ranks_that_have_opened_different_providers_are_moved_to_one() {
    let cluster = cluster();
    let app = Steps::new(Mpi::Mpich5).with("--steps 2 --message-kib 96 --nap-ms 300");
    let pair = Pair::boot(&cluster);
    pair.0[1].root_shell("rdma link delete rxe0");
    pair.0[0].hold_at(u64::MAX);
    let mut job =
        pair.start(&format!("FI_PROVIDER=verbs ckpt run --ckpoint-network rdma {PATIENT} {HOSTS} -n 2 {app}"));
    job.wait().assert_stderr("fall back on libfabric's tcp provider").assert_checksum(&app.checksum(2));
}
