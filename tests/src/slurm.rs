//! Runs a real Slurm on a test cluster: munge everywhere, slurmctld on the head, and slurmd on the nodes.

use crate::{Cluster, Host, cluster::write_file, tools, wait_until};
use std::{
    fs,
    path::{Path, PathBuf},
    thread,
};

const CGROUP_SETTINGS: &str =
    "CgroupMountpoint=/run/cgroup\nConstrainRAMSpace=yes\nConstrainSwapSpace=yes\nIgnoreSystemd=yes\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlurmRelease {
    /// The one that this machine's Debian has.
    Installed,
    /// The one that `scripts/setup-newest-slurm.sh` has unpacked.
    Newest,
}

/// A running Slurm, which tracks processes and limits memory by cgroups.
///
/// The partition `low` is the default, and a job in `high` preempts and requeues those in it.
/// Time limits are in whole minutes, and slurmctld looks at them only every 30 seconds.
///
/// Dropping it in a failed test prints the daemons' logs.
pub struct Slurm<'a> {
    cluster: &'a Cluster,
    folder: PathBuf,
}

impl<'a> Slurm<'a> {
    /// Starts Slurm on `node1` to `node3`, with 2 CPUs each. Call it before anything else runs there.
    pub fn start(cluster: &'a Cluster) -> Self {
        Self::start_with(cluster, SlurmRelease::Installed, "")
    }

    /// Does as [`start`](Self::start), with more lines for `slurm.conf` that override the usual ones.
    pub fn start_with(cluster: &'a Cluster, release: SlurmRelease, settings: &str) -> Self {
        let head = cluster.head();
        let folder = head.setup().folder.join("etc/slurm");
        let mut usual = include_str!("slurm.conf").replace("FOLDER", folder.to_str().unwrap());
        if release == SlurmRelease::Newest {
            usual += &put_newest_in_place(cluster);
        }
        let version = if Path::new("/sys/fs/cgroup/cgroup.controllers").exists() { 2 } else { 1 };
        write_file(&folder.join("cgroup.conf"), format!("CgroupPlugin=cgroup/v{version}\n{CGROUP_SETTINGS}"), 0o644);
        let overridden = |line: &str| {
            let key = line.split('=').next();
            settings.lines().any(|setting| setting.split('=').next() == key)
        };
        let usual: Vec<_> = usual.lines().filter(|line| !overridden(line)).collect();
        write_file(&folder.join("slurm.conf"), format!("{}\n{settings}\n", usual.join("\n")), 0o644);
        write_file(
            &folder.join("munge.key"),
            std::iter::repeat_with(|| fastrand::u8(..)).take(128).collect::<Vec<_>>(),
            0o600,
        );

        let slurm = Self { cluster, folder };
        slurm.start_daemon(&head, "slurmctld");
        // A slurmd that finds no controller waits before it tries again.
        wait_until("slurmctld", || head.root_shell("ss -Hltn sport = :6817").contains("6817"));
        for node in NODES {
            slurm.start_daemon(&cluster.host(node), "slurmd");
        }
        wait_until("Slurm's nodes", || slurm.ask("sinfo -h -N -p low -o %T").split_whitespace().eq(["idle"; 3]));
        slurm
    }

    fn start_daemon(&self, host: &Host, daemon: &str) {
        let folder = self.folder.display();
        let cgroup = host.setup().folder.file_name().unwrap().to_str().unwrap();
        let words = match daemon {
            "slurmd" => vec!["sh", "-c", include_str!("slurmd.sh"), daemon, cgroup],
            _ => vec![daemon, "-D"],
        };
        let command = shlex::try_join(words).unwrap();
        host.root_shell(&format!(
            "mkdir -m 755 /run/munge
             munged --force --key-file={folder}/munge.key --seed-file=/run/munge/seed --log-file=/run/munge/log
             {command} >/run/{daemon}.out 2>&1 &"
        ));
        wait_until(daemon, || host.processes().iter().any(|process| process.name == daemon));
        if daemon == "slurmctld" {
            wait_until("slurmscriptd", || host.processes().iter().any(|process| process.name == "slurmscriptd"));
        }
        host.mark_processes_as_services();
    }

    /// Runs a Slurm command as root, which must succeed, and returns its output.
    #[track_caller]
    pub fn ask(&self, command: &str) -> String {
        self.cluster.head().root_shell(command).trim().to_owned()
    }

    /// Submits `sbatch ARGUMENTS` as the cluster's user, and returns the job's id.
    #[track_caller]
    pub fn submit(&self, arguments: &str) -> u32 {
        let submitted = self.cluster.run(&format!("sbatch --parsable {arguments}"));
        submitted.assert_success().stdout.trim().parse().expect("sbatch printed no job id")
    }

    /// Reads a field of `scontrol show job`, such as `JobState`, `NodeList`, `Restarts` or `ExitCode`.
    #[track_caller]
    pub fn field(&self, job: u32, name: &str) -> String {
        let fields = self.ask(&format!("scontrol show job {job}"));
        let value = fields.split_whitespace().find_map(|field| field.strip_prefix(name)?.strip_prefix('='));
        value.unwrap_or_else(|| panic!("job {job} has no {name}: {fields}")).to_owned()
    }

    /// Waits for a state such as `RUNNING` or `COMPLETED`.
    #[track_caller]
    pub fn wait_for_state(&self, job: u32, state: &str) {
        wait_until(&format!("job {job} to be {state}"), || self.field(job, "JobState") == state);
    }

    /// Returns what the job has written to its default output file so far, over all its requeues.
    pub fn output(&self, job: u32) -> String {
        fs::read_to_string(self.cluster.path(format!("slurm-{job}.out"))).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_output(&self, job: u32, text: &str) {
        wait_until(&format!("{text:?} from job {job}"), || self.output(job).contains(text));
    }
}

const NODES: [&str; 3] = ["node1", "node2", "node3"];

/// Mounts the newest release's programs over the installed ones on every host, and returns its line for `slurm.conf`.
fn put_newest_in_place(cluster: &Cluster) -> String {
    let newest = tools::folder().join("newest-slurm");
    for host in NODES.into_iter().chain(["head"]) {
        cluster.host(host).root_shell(&format!(
            r#"cd {newest:?}/programs; for name in *; do mount --bind $name "$(realpath "$(command -v $name)")"; done"#
        ));
    }
    format!("PluginDir={}/usr/lib/x86_64-linux-gnu/slurm-wlm\n", newest.display())
}

impl Drop for Slurm<'_> {
    fn drop(&mut self) {
        if !thread::panicking() {
            return;
        }
        let files = [self.folder.clone(), self.cluster.path("")].into_iter().flat_map(fs::read_dir).flatten().flatten();
        for path in files.map(|file| file.path()) {
            if path.extension().is_some_and(|extension| extension == "log" || extension == "out") {
                eprintln!("--- {}\n{}", path.display(), fs::read_to_string(&path).unwrap_or_default());
            }
        }
    }
}
