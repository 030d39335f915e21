//! What fails a checkpoint by name, and leaves the job unharmed.

use crate::start;
use ckpt_tests::{Cluster, Job};

/// Asserts that a checkpoint fails with `cause`, the rank and a remedy, and that the job ends well.
fn is_refused(cluster: &Cluster, mut job: Job, cause: &str) {
    let failure = job.try_checkpoint().unwrap_err();
    assert!(failure.contains("rank 0 (pid") && failure.contains(cause) && !failure.contains("CRIU"), "{failure}");
    cluster.release();
    job.wait().assert_success();
    assert_eq!(cluster.checkpoints(), [0; 0]);
}

/// Runs a case whose job is told of `cause` before any checkpoint is asked for.
fn is_announced_and_refused(cluster: &Cluster, case: &str, cause: &str) {
    let mut job = start(cluster, "-genv CKPT_ALLOW_ASYNC_IO 1 --ckpoint-file-limit 4M", "unsavable", case);
    let warning = job.wait_for_stderr("checkpoints will fail while");
    assert!(warning.contains(cause), "{warning}");
    is_refused(cluster, job, cause);
}

macro_rules! lasting_cases {
    ($($case:ident: $cause:literal,)*) => {$(
        #[test]
        fn $case() {
            is_announced_and_refused(&Cluster::new(0), stringify!($case), $cause);
        }
    )*};
}

macro_rules! passing_cases {
    ($($case:ident: $cause:literal,)*) => {$(
        #[test]
        fn $case() {
            let cluster = Cluster::new(0);
            is_refused(&cluster, start(&cluster, "", "unsavable", stringify!($case)), $cause);
        }
    )*};
}

lasting_cases! {
    io_uring: "has an io_uring (descriptor 3",
    kernel_aio: "the kernel's AIO (mapped at",
    perf_event: "a performance counter",
    userfaultfd: "has a userfaultfd",
    unknown_descriptor: "does not know (descriptor 3, net:[",
    unknown_mapping: "/secretmem",
    huge_page_file: "a file of huge pages",
    sealable_memfd: "memfd that may yet be sealed",
    large_unlinked_file: "over --ckpoint-file-limit",
    write_lease: "holds a write lease",
    queue_notification: "mq_notify",
    moved_watch: "watch whose path is unknown",
    undumpable: "is not dumpable",
    seccomp: "a seccomp filter",
    own_namespace: "a namespace of its own",
    unshared_thread: "a thread with its own descriptors",
    shared_address_space: "its parent's address space",
    thread_clock_timer: "processor time of an unknown thread",
    ended_main_thread: "main thread has exited",
}

passing_cases! {
    unread_events: "inotify events that it has not read",
    corked_datagram: "UDP datagram corked",
    unaccepted_connection: "Unix connection that it has not accepted",
    datagram_of_closed_sender: "does not hold their sender, client",
    terminal_without_master: "other end is not in the job",
    terminal_without_slave: "slave has not been opened",
    stopped_terminal: "its output is stopped",
    packet_mode: "in packet mode",
}

#[test]
fn devices() {
    let cluster = Cluster::new(0);
    // They are FUSE's, which anyone may open.
    cluster.head().add_devices(&[("infiniband/uverbs0", 10, 229), ("accelerator", 10, 229)]);
    is_announced_and_refused(&cluster, "rdma_device", "has opened an RDMA device by itself");
    is_announced_and_refused(&cluster, "other_device", "uses a device (descriptor 3, /dev/accelerator)");
}

#[test]
fn other_socket() {
    let cluster = Cluster::new(0);
    cluster.head().root_shell("echo 0 2147483647 >/proc/sys/net/ipv4/ping_group_range");
    is_announced_and_refused(&cluster, "other_socket", "a socket other than TCP");
}

#[test]
fn own_root() {
    is_announced_and_refused(&Cluster::as_root(0), "own_root", "changed its root folder");
}
