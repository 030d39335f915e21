//! Checkpoints a script at random moments while its steps and spawned worlds come and go, and restarts it in chains.
//!
//! It reads the variables of the network's torture test.

use crate::script;
use ckpt_tests::{Cluster, ClusterOptions, Mpi, Steps, program, require, setting};
use std::{fs, thread, time::Duration};

const CHAIN: usize = 5;
const LIBRARIES: [Mpi; 3] = [Mpi::Mpich5, Mpi::OpenMpi4, Mpi::OpenMpi5];

#[test]
fn no_wrong_answer_and_no_hang() {
    require!(Mpi::Mpich5, Mpi::OpenMpi5);
    let restarts = setting("CKPT_TORTURE_RESTARTS", 10usize);
    let per_run = setting("CKPT_TORTURE_CHECKPOINTS", 48usize).div_ceil(restarts);
    let seed = setting("CKPT_TORTURE_SEED", 1);
    let mut random = fastrand::Rng::with_seed(seed);
    for (chain, mpi) in LIBRARIES.into_iter().cycle().take(restarts.div_ceil(CHAIN)).enumerate() {
        let cluster = Cluster::with(3, ClusterOptions { without_sshd: true, ..Default::default() });
        let app = Steps::new(mpi).with("--steps 3 --pattern all --message-kib 64");
        // The loop goes on until the test has had enough.
        let text = format!(
            r#"set -e; : >history
            for ((turn = 1; ; turn++)); do
                mpiexec -n 3 {app} | tail -1 >a &
                seq 30000 | srun -N 2 -n 2 --overlap -l sh -c 'wc -l' | sort >b
                mpiexec -n 1 {} 1 | sort >c; wait $!
                echo $turn $(cat a b c) >>history
                [ ! -L last ] || break
            done
            echo turns $turn"#,
            program("spawner", mpi)
        );
        let each_turn = format!(
            "checksum {} 0: 30000 1: 0 child 0 (plain) on node1 child 1 (plain) on node2 start step 1 done",
            app.checksum(3)
        );
        let mut job = script(&cluster, "--launcher-exec test-rsh -hosts node1:2,node2:2", &text).start();
        job.wait_for("the script", |_| cluster.path("history").exists().then_some(()));
        for link in 0..=CHAIN {
            let mut checkpoints = Vec::new();
            for _ in 0..if link < CHAIN { per_run } else { 0 } {
                // This picks the moment. Nothing is being waited for.
                thread::sleep(Duration::from_millis(random.u64(..400)));
                checkpoints.push(job.checkpoint());
            }
            std::os::unix::fs::symlink("turn", cluster.path("last")).unwrap();
            let outcome = job.wait();
            let turns: u32 = outcome.assert_success().stdout.trim().strip_prefix("turns ").unwrap().parse().unwrap();
            assert_eq!(
                cluster.read("history"),
                String::from_iter((1..=turns).map(|turn| format!("{turn} {each_turn}\n")))
            );
            cluster.assert_nothing_left();
            fs::remove_file(cluster.path("last")).unwrap();

            let Some(num) = random.choice(checkpoints) else { break };
            let hosts = random.choice(["node1,node2", "node2,node3", "node3,node1", "node3"]).unwrap();
            job = cluster.start(&format!("restart --ckpoint-num {num} -hosts {hosts}"));
            job.wait_for_stderr("restarted from");
        }
        println!(
            "seed {seed}: {} checkpoints and {} restarts so far",
            (chain + 1) * CHAIN * per_run,
            (chain + 1) * CHAIN
        );
    }
}
