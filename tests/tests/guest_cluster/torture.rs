//! Checkpoints at random moments across two guests on NFS, and a chain of restarts from random ones.
//!
//! It reads the variables of the torture test on one machine, with smaller defaults.

use crate::{PATIENT, cluster};
use ckpt_tests::{GuestOptions, Mpi, Steps, setting};
use std::{thread, time::Duration};

const STEPS: u64 = 5;

#[test]
fn no_wrong_answer_and_no_hang_on_nfs() {
    let restarts = setting("CKPT_TORTURE_RESTARTS", 4usize);
    let per_run = setting("CKPT_TORTURE_CHECKPOINTS", 20usize).div_ceil(restarts + 1);
    let mut random = fastrand::Rng::with_seed(setting("CKPT_TORTURE_SEED", 1));
    let cluster = cluster();
    let app = Steps::new(Mpi::Mpich4).with(&format!("--steps {STEPS} --pattern all --message-kib 64 --nap-ms 200"));
    let guests = cluster.boot_guests("4.2", ["6.1", "6.12"].map(GuestOptions::with_kernel));
    let hold_at = |step| guests.iter().for_each(|guest| guest.hold_at(step));
    let steps: String = (1..=STEPS).map(|step| format!("step {step} done\n")).collect();
    let expected = format!("start\n{steps}checksum {}\n", app.checksum(2));

    let mut line = format!("ckpt run {PATIENT} -hosts guest1,guest2 -n 2 sh -c 'exec {app} >>out.$PMI_RANK'");
    for _ in 0..=restarts {
        let launcher = &guests[random.usize(..2)];
        hold_at(0);
        let mut job = launcher.start(&line);
        job.wait_for("the job's start", |_| launcher.run("ckpt status").stdout.contains("running").then_some(()));
        let mut checkpoints = Vec::new();
        for _ in 0..per_run {
            // This picks the moment. Nothing is being waited for.
            thread::sleep(Duration::from_millis(random.u64(..2000)));
            let asked = guests[random.usize(..2)].run("ckpt checkpoint --json");
            checkpoints.push(asked.assert_success().json()["num"].clone());
            hold_at(random.u64(..STEPS));
        }
        hold_at(u64::MAX);
        job.wait().assert_success();
        assert_eq!(launcher.run("cat out.0").stdout, expected);

        let hosts = random.choice(["guest1,guest2", "guest2,guest1", "guest1", "guest2"]).unwrap();
        line = format!("restart --ckpoint-num {} -hosts {hosts}", random.choice(checkpoints).unwrap());
    }
}
