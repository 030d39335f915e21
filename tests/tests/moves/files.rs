//! The job's files, locks and sockets through a move.

use crate::move_ranks;
use ckpt_tests::{Cluster, HostOptions, Job};
use std::fs;

/// Each has a `/tmp` of its own.
fn three_hosts() -> Cluster {
    let cluster = Cluster::new(0);
    for name in ["node1", "node2", "node3"] {
        cluster.add_host(name, HostOptions { own_tmp: true, ..HostOptions::default() });
    }
    cluster
}

/// Each of two ranks runs `body` at each step, after `set_up`.
fn start(cluster: &Cluster, set_up: &str, body: &str) -> Job {
    let script = format!(
        "import fcntl, os, socket, time
rank = int(os.environ['PMI_RANK'])
{set_up}
for step in range(1, 7):
    while os.path.islink('gate') and int(os.readlink('gate')) < step:
        time.sleep(0.01)
    {body}
    print(f'rank {{rank}} has done {{step}}', flush=True)
"
    );
    cluster.write("job.py", script);
    cluster.hold_at(0);
    cluster.start("ckpt run --mpi mpich -hosts node1,node2 -n 2 python3 job.py")
}

fn go_to(cluster: &Cluster, job: &mut Job, step: u64) {
    cluster.hold_at(step);
    for rank in 0..2 {
        job.wait_for_stdout(&format!("rank {rank} has done {step}"));
    }
}

#[test]
fn shared_and_local_files_follow_a_move_and_can_be_rolled_back_across_it() {
    let cluster = three_hosts();
    let set_up = "shared = open('shared', 'a', buffering=1)\nlocal = open(f'/tmp/local.{rank}', 'w', buffering=1)";
    let body =
        "shared.write(f'{rank}'); shared.flush(); local.write(f'{step}\\n'); open(f'made.{rank}.{step}', 'x').close()";
    let mut job = start(&cluster, set_up, body);
    let local_of = |host: &str| fs::read_to_string(cluster.host(host).path("/tmp/local.1")).unwrap();
    go_to(&cluster, &mut job, 1);
    job.checkpoint();
    go_to(&cluster, &mut job, 2);
    move_ranks(&cluster, "node2", "node3");
    go_to(&cluster, &mut job, 3);
    assert_eq!(local_of("node3"), "1\n2\n3\n");
    // The first host still has its copy from before.
    move_ranks(&cluster, "node3", "node2");
    go_to(&cluster, &mut job, 4);
    assert_eq!(local_of("node2"), "1\n2\n3\n4\n");
    job.checkpoint();
    go_to(&cluster, &mut job, 5);
    cluster.crash(job);
    cluster.release();
    cluster.run("ckpt verify").assert_success();

    // A file that was left from before would make the job fail.
    for num in [1, 0] {
        cluster.run(&format!("restart --ckpoint-num {num}")).assert_success();
        assert_eq!((cluster.read("shared").len(), local_of("node2").as_str()), (12, "1\n2\n3\n4\n5\n6\n"));
    }
}

#[test]
fn locks_move_with_their_holder_and_a_waiting_rank_does_not_get_them() {
    let cluster = three_hosts();
    let set_up = "files = [open(name, 'a') for name in ['flock', 'posix']]
def lock():
    fcntl.flock(files[0], fcntl.LOCK_EX)
    fcntl.lockf(files[1], fcntl.LOCK_EX, 10, 5)
if rank == 1:
    lock()";
    let body = "(rank, step) == (0, 2) and lock()";
    let mut job = start(&cluster, set_up, body);
    go_to(&cluster, &mut job, 1);
    cluster.hold_at(2);
    job.wait_for_stdout("rank 1 has done 2");
    move_ranks(&cluster, "node2", "node3");
    cluster.run("flock --nonblock flock true").assert_code(1);
    let try_range = "python3 -c 'import fcntl, sys; fcntl.lockf(open(\"posix\", \"a\"), 6, 1, int(sys.argv[1]))'";
    for (offset, status) in [(4, 0), (5, 1), (14, 1), (15, 0)] {
        cluster.run(&format!("{try_range} {offset}")).assert_code(status);
    }
    assert!(!job.stdout().contains("rank 0 has done 2"));
    cluster.release();
    job.wait().assert_success();
}

#[test]
fn files_that_nodes_would_cease_to_share_or_begin_to_share_refuse_the_move() {
    let cluster = three_hosts();
    let set_up = "both = open('both', 'a')\nown = open('/tmp/own', 'w', buffering=1)";
    let body = "own.write(f'{rank}\\n'); (rank, step) == (0, 2) and os.unlink('both'); step == 3 and both.close()";
    let mut job = start(&cluster, set_up, body);
    go_to(&cluster, &mut job, 1);
    go_to(&cluster, &mut job, 2);
    cluster.run("ckpt move node2 node3").assert_code(125).assert_stderr("both with those that would move");
    go_to(&cluster, &mut job, 3);
    cluster.run("ckpt move node2 node1").assert_code(125).assert_stderr("/tmp/own");
    move_ranks(&cluster, "node2", "node3");
    cluster.release();
    job.wait().assert_success();
    for (host, line) in [("node1", "0\n"), ("node3", "1\n")] {
        assert_eq!(fs::read_to_string(cluster.host(host).path("/tmp/own")).unwrap(), line.repeat(6));
    }
}

#[test]
fn equal_files_of_two_hosts_do_not_become_one_and_a_lock_there_refuses_the_move() {
    let cases = [
        ("own = open('/tmp/own', 'w')", "/tmp/own"),
        ("own = open('/tmp/lock'); fcntl.flock(own, fcntl.LOCK_EX)", "a lock on /tmp/lock"),
    ];
    for (set_up, cause) in cases {
        let cluster = three_hosts();
        for host in ["node1", "node2"] {
            fs::write(cluster.host(host).path("/tmp/lock"), "").unwrap();
        }
        let mut job = start(&cluster, set_up, "pass");
        go_to(&cluster, &mut job, 1);
        cluster.run("ckpt move node2 node1").assert_code(125).assert_stderr(cause);
        cluster.release();
        job.wait().assert_success();
    }
}

#[test]
fn new_connections_reach_a_listener_at_its_old_address_in_both_directions() {
    let cluster = three_hosts();
    let set_up = "listener = socket.create_server(('', 7000))\nother = ['node2', 'node1'][rank]";
    let body = "step > 1 and (socket.create_connection((other, 7000)).sendall(bytes([step])), \
                listener.accept()[0].recv(1) == bytes([step]) or os.abort())";
    let mut job = start(&cluster, set_up, body);
    go_to(&cluster, &mut job, 1);
    for (step, (from, to)) in (2..).zip([("node2", "node3"), ("node1", "node2"), ("node3", "node2")]) {
        move_ranks(&cluster, from, to);
        go_to(&cluster, &mut job, step);
    }
    cluster.release();
    job.wait().assert_success();
}
