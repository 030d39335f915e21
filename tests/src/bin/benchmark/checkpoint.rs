//! Compares `ckpt` with plain CRIU, zstd and SHA-256, on two busy ranks.

use crate::table::{Table, time};
use crate::trial::{Figures, Trial, Workload};
use ckpt_tests::{Mpi, tools};
use std::fs;

/// The options that plain CRIU needs for Open MPI's launcher. They change nothing for the `field` program.
const CRIU_OPTIONS: &str = "-D images --tcp-established --network-lock skip --ext-unix-sk --file-locks --ghost-limit 1G --manage-cgroups=ignore";

pub fn compare(workload: &Workload, options: &str, pairs: usize) -> Table {
    let mut table = Table::default();
    for _ in 0..pairs {
        let ours = Trial::new(workload, 0).with_ckpt(options);
        let baseline = Trial::new(workload, 0).with_plain_criu();
        table.add("pause (s)", ours.pause, baseline.pause);
        table.add("request to durable (s)", ours.durable, baseline.durable);
        table.add("time that a rank loses (s)", ours.lost, baseline.lost);
        table.add("first checkpoint (MiB)", ours.first_bytes / 1048576.0, baseline.first_bytes / 1048576.0);
        table.add("restart, cold cache (s)", ours.restart, baseline.restart);
    }
    table
}

impl Trial<'_> {
    fn with_ckpt(mut self, options: &str) -> Figures {
        let mpi = if matches!(self.workload, Workload::Lammps) { "--mpi openmpi" } else { "" };
        let mut job = self.cluster.start(&format!("ckpt run {options} {mpi} -n 2 ./rank"));
        self.round("ckpt checkpoint");
        let first_bytes = self.cluster.list()[0]["stored_bytes"].as_f64().expect("a size");
        let figures = self.round("ckpt checkpoint");
        job.kill();
        self.cluster.assert_nothing_left();
        Figures { first_bytes, restart: self.cold_start("checkpoints", "restart").0, ..figures }
    }

    fn with_plain_criu(mut self) -> Figures {
        let ranks = match self.workload {
            Workload::Field { .. } | Workload::QuietField { .. } => "./rank 0 & ./rank 1".to_owned(),
            Workload::Lammps => format!(
                "{} --allow-run-as-root --bind-to none --mca btl self,vader -n 2 ./rank",
                Mpi::OpenMpi4.tool("mpirun")
            ),
        };
        // The job is given high pids, which are free again at the restore.
        let start = format!(
            "#!/bin/sh\necho 9999 >/proc/sys/kernel/ns_last_pid\nsetsid sh -c '{ranks}; wait' </dev/null >/dev/null 2>&1 &\nwait\n"
        );
        self.cluster.script("job", &start);
        let criu = tools::criu().display().to_string();
        let dump =
            format!("{criu} dump -t 10000 {CRIU_OPTIONS} -o ../criu.log || {{ grep -B3 Error criu.log >&2; exit 1; }}");
        let pack = "zstd -q -1 -T0 -c images/* | tee images.zst | openssl dgst -sha256 && sync images.zst .";
        self.cluster.script(
            "save",
            &format!("#!/bin/sh\nmkdir images\n{}\n{pack}\n", dump.replace(" -t ", " --leave-running -t ")),
        );
        self.cluster.script("stop", &format!("#!/bin/sh\nmkdir images\n{dump}\n"));
        let mut job = self.cluster.start("./job");
        let save = |trial: &mut Self| {
            let figures = trial.round("./save");
            let first_bytes = fs::metadata(trial.cluster.path("images.zst")).expect("an archive").len() as f64;
            time(trial.cluster.command("rm -r images images.zst").into_command());
            Figures { first_bytes, ..figures }
        };
        let first_bytes = save(&mut self).first_bytes;
        let figures = save(&mut self);
        time(self.cluster.command("./stop").into_command());
        job.wait();
        ckpt_tests::wait_until("the job to end", || self.cluster.processes().is_empty());
        Figures {
            first_bytes,
            restart: self.cold_start("images", &format!("{criu} restore {CRIU_OPTIONS}")).0,
            ..figures
        }
    }
}
