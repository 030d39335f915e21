//! A launcher that is called inside a script behaves as it would outside.

use crate::{HOSTS, script};
use ckpt_tests::{Cluster, Mpi, Signal, Steps, program, require};

#[track_caller]
fn assert_prints(cluster: &Cluster, options: &str, text: &str, expected: &str) {
    assert_eq!(script(cluster, options, text).run().assert_success().stdout, expected);
    cluster.assert_nothing_left();
}

#[test]
fn steps_have_their_hosts_streams_variables_and_status() {
    let cluster = Cluster::new(2);
    let text = r#"mpiexec -l hostname | sort
        mpirun -np 1 --host node2 hostname
        seq 100000 | mpiexec -n 2 sh -c 'wc -l' | sort
        mpiexec -n 2 sh -c 'exit $((PMI_RANK * 7))'; echo status $?
        mpiexec -n 2 sh -c 'kill -SEGV $$' 2>err; echo status $? $(grep -c SIGSEGV err)
        mpiexec -n 1 ./missing 2>&1 | grep -o 'cannot run ./missing'
        mpiexec -hosts elsewhere true 2>&1 | grep -o "none of the job's hosts"
        mpiexec -n 1 yes | head -1; echo status ${PIPESTATUS[0]}
        mpiexec -timeout 1 sleep 1000 2>/dev/null; echo status $?
        mkdir sub; cd sub; unset LANG; export NEW=1; ulimit -Ss 4096; umask 027
        mpiexec -hosts node2 sh -c 'echo ${PWD##*/} ${LANG-unset} $NEW $(ulimit -s) $(umask)'
        mpiexec -n 2 -outfile-pattern out.%r sh -c 'mpiexec -n 1 -hosts node2 hostname'; cat out.1"#;
    let expected = "[0] node1\n[1] node1\n[2] node2\n[3] node2\nnode2\n0\n100000\nstatus 7\nstatus 139 1\n\
                    cannot run ./missing\nnone of the job's hosts\ny\nstatus 141\nstatus 124\nsub unset 1 4096 0027\nnode2\n";
    assert_prints(&cluster, HOSTS, text, expected);
    std::fs::remove_dir_all(cluster.path("sub")).unwrap();
    assert_prints(&cluster, &format!("--no-ckpoint {HOSTS}"), text, expected);
}

#[test]
fn every_library_runs_in_one_script_with_its_own_launcher_or_none() {
    require!(Mpi::Mpich3, Mpi::Mpich5, Mpi::OpenMpi5);
    let cluster = Cluster::new(2);
    let libraries = [Mpi::Mpich3, Mpi::Mpich4, Mpi::Mpich5, Mpi::OpenMpi4, Mpi::OpenMpi5];
    let line = |mpi: Mpi| format!("{} -n 4 {} | tail -1\n", mpi.tool("mpiexec"), Steps::new(mpi));
    let alone = format!("{0} | tail -1; {0} | tail -1", Steps::new(Mpi::Mpich5));
    let checksum = |ranks| format!("checksum {}\n", Steps::new(Mpi::None).checksum(ranks));
    assert_prints(
        &cluster,
        HOSTS,
        &(libraries.map(line).concat() + &alone),
        &(checksum(4).repeat(5) + &checksum(1).repeat(2)),
    );
}

#[test]
fn an_abort_ends_its_step_and_the_script_goes_on() {
    let cluster = Cluster::new(2);
    let text = format!("mpiexec {} abort >/dev/null; echo status $?", program("manager", Mpi::OpenMpi4));
    assert_prints(&cluster, HOSTS, &text, "status 42\n");
}

#[test]
fn srun_shares_the_slots_out_and_waits_for_them() {
    let cluster = Cluster::new(2);
    let text = r#"srun -n3 -N2 --mpi=pmix --cpu-bind=none -l hostname | sort
        srun --ntasks-per-node=1 --export=ALL,A=b -o 'out.%2t' sh -c 'echo $A'; cat out.00 out.01
        srun -n1 -o out.00 true; cat out.00
        for task in 1 2 3 4; do
            srun -n1 -c2 --exclusive sh -c 'mkdir busy.$(hostname) && hostname >>hosts && until [ $(wc -l <hosts) -ge 2 ]; do sleep 0.05; done && rmdir busy.$(hostname)' || echo failed &
        done; wait; sort -u hosts; wc -l <hosts
        srun --multi-prog x 2>&1 | grep -om1 -e --multi-prog | head -1"#;
    assert_prints(&cluster, HOSTS, text, "0: node1\n1: node1\n2: node2\nb\nb\nnode1\nnode2\n4\n--multi-prog\n");
}

#[test]
fn signals_reach_a_steps_ranks() {
    let cluster = Cluster::new(2);
    cluster.script("rank", "#!/bin/bash\ntrap 'echo got it; exit 5' TERM; echo ready; while :; do sleep 0.05; done\n");
    let text = r#"mpiexec -hosts node2 ./rank >out & until grep -q ready out; do sleep 0.05; done
        kill $!; wait $!; echo status $? $(tail -1 out)
        mpiexec -hosts node2 ./rank >out2 & until grep -q ready out2; do sleep 0.05; done
        kill -KILL $!; while mpiexec -hosts node2 pgrep -x rank >/dev/null; do :; done"#;
    assert_prints(&cluster, &format!("--ckpoint-on-term {HOSTS}"), text, "status 5 got it\n");

    let mut job = script(&cluster, HOSTS, "trap : TERM; mpiexec -hosts node2 ./rank").start();
    job.wait_for_stdout("ready");
    job.signal(Signal::SIGTERM);
    job.wait().assert_stdout("got it");
    cluster.assert_nothing_left();
}

#[test]
fn a_script_runs_as_it_was_saved_or_is_refused_by_its_cause() {
    let cluster = Cluster::new(0);
    cluster.write("plain", "echo $1 ${BASH_VERSION:+bash}\n");
    cluster.run("ckpt script plain -n").assert_success().assert_stdout("bash");
    cluster.write(
        "python",
        "#!/usr/bin/env python3\nimport subprocess\nsubprocess.run(['mpiexec', '-n', '2', 'echo', 'hi'])\n",
    );
    assert_eq!(cluster.run("ckpt script python").assert_success().stdout, "hi\nhi\n");
    cluster.write("dos", "#!/bin/sh\r\necho\r\n");
    cluster.run("ckpt script dos").assert_code(125).assert_stderr("dos2unix");
    script(&cluster, "", "exec ckpt script $0").run().assert_code(125).assert_stderr("${CKPT_JOB-}");
    script(&cluster, "", "ckpt run --resume true; exit 3")
        .run()
        .assert_code(3)
        .assert_stderr("--resume is ignored in a step");
}

#[test]
fn what_a_script_leaves_in_the_background_gets_a_moment_and_is_then_named() {
    let cluster = Cluster::new(0);
    let outcome = script(&cluster, "", "(until ! kill -0 $$ 2>/dev/null; do :; done; touch late) & sleep 1000 &").run();
    outcome.assert_success().assert_stderr("in the background is killed: sleep.");
    assert!(cluster.path("late").exists());
    cluster.assert_nothing_left();
}
