//! Runs the README's one added line against a real Slurm.

use crate::{Pipeline, has};
use ckpt_tests::{Cluster, Mpi, Slurm, SlurmRelease, Steps, require, tools, wait_until};
use std::fs;

#[test]
fn one_added_line_carries_a_script_over_its_time_limit_and_a_new_submission() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(3);
    let slurm = Slurm::start_with(&cluster, SlurmRelease::Newest, "KillWait=300");
    let readme = fs::read_to_string(tools::checkout().join("README.md")).unwrap();
    let added = readme.lines().find(|line| line.contains("exec ckpt script")).unwrap();
    let pipeline = Pipeline::new(Mpi::Mpich5);
    let write_script = |minutes| {
        let head = format!("#!/bin/bash\n#SBATCH --nodes=2 --ntasks-per-node=2 --time={minutes}\n{added}");
        let tasks =
            "echo $SLURM_NTASKS >tasks; srun sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID' | sort >>tasks";
        cluster.write(
            "job.sh",
            format!("{head}\n{}\n{tasks}\nsrun -n 2 hostname | sort -u | wc -l >hosts\n", pipeline.text),
        );
    };
    write_script(1);
    cluster.hold_at(1);
    let job = slurm.submit("job.sh");
    wait_until("the first step", || has(&cluster, "history", "checksum"));
    slurm.ask("scontrol update NodeName=node1 State=DRAIN Reason=test");
    slurm.ask(&format!("scontrol update JobId={job} EndTime=now+20"));
    wait_until("the requeue", || slurm.field(job, "Restarts") == "1");
    slurm.ask(&format!("scontrol update JobId={job} TimeLimit=60"));
    cluster.hold_at(3);
    slurm.wait_for_output(job, "step 3 done");
    assert_eq!(slurm.field(job, "NodeList"), "node[2-3]");
    slurm.ask(&format!("scancel {job}"));
    slurm.wait_for_state(job, "CANCELLED");

    write_script(60);
    cluster.release();
    slurm.wait_for_state(slurm.submit("job.sh"), "COMPLETED");
    pipeline.assert_right(&cluster);
    assert_eq!(cluster.read("tasks"), "4\n0 0 0\n1 1 0\n2 0 1\n3 1 1\n");
    assert_eq!(cluster.read("hosts"), "2\n");
}

#[test]
fn each_rank_has_its_own_task_numbers() {
    let cluster = Cluster::new(3);
    let slurm = Slurm::start(&cluster);
    cluster.script(
        "job.sh",
        "#!/bin/sh\nckpt run sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $SLURM_NTASKS' | sort\n",
    );
    let job = slurm.submit("--nodes=2 --ntasks-per-node=2 job.sh");
    slurm.wait_for_state(job, "COMPLETED");
    assert_eq!(slurm.output(job), "0 0 0 4\n1 1 0 4\n2 0 1 4\n3 1 1 4\n");
}

/// The script runs under an srun, whose variables would make Open MPI look for Slurm's PMI.
#[test]
fn a_program_with_no_launcher_runs_alone_in_a_script() {
    let cluster = Cluster::new(3);
    let slurm = Slurm::start(&cluster);
    let app = Steps::new(Mpi::OpenMpi4);
    cluster.script("job.sh", &format!("#!/bin/sh\n{app}\n"));
    slurm.wait_for_output(slurm.submit("--wrap 'ckpt script job.sh'"), &app.checksum(1));
}
