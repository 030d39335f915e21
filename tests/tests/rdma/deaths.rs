//! Jobs that go on over the stand-in when a rank has died.

use crate::{IN_USE, STAND_IN};
use ckpt_tests::{Cluster, Mpi, program, require};

const RUN: &str = "ckpt run -disable-auto-cleanup -hosts node1:2,node2:2 -n 4";

#[test]
fn open_mpi_5_shrinks_and_is_restarted() {
    require!(Mpi::OpenMpi5);
    for (victims, left, sum, hosts) in [("signal 2", 3, 4, "node3:2,node1:2"), ("wait 2 3", 2, 1, "node3:2")] {
        let cluster = Cluster::new(3);
        cluster.hold_at(0);
        let mut job = cluster.start(&format!("{RUN} {STAND_IN} {} {victims}", program("survivor", Mpi::OpenMpi5)));
        job.wait_for_stdout("ready");
        job.wait_for_stderr(IN_USE);
        if left == 2 {
            cluster.host("node2").kill();
        }
        job.wait_for_stdout(&format!("shrunk to {left}"));
        job.checkpoint();
        cluster.crash(job);
        cluster.release();
        assert_eq!(
            cluster.run(&format!("restart -hosts {hosts}")).stdout,
            format!("sum of survivors {sum}\nfinalized\n")
        );
    }
}

#[test]
fn mpich_5_keeps_what_a_dead_rank_has_sent() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(2);
    cluster.hold_at(0);
    let mut job = cluster.start(&format!("{RUN} {STAND_IN} {}", program("bequest", Mpi::Mpich5)));
    job.wait_for_stderr("rank 3");
    job.checkpoint();
    job.checkpoint();
    cluster.crash(job);
    cluster.release();
    cluster.run("restart -hosts node2:2,node1:2").assert_stdout("sum 66\n");
}
