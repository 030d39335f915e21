//! The environment variables that a rank starts with.

use ckpt_abi::{
    call, fabric, flow,
    message::{Launch, Mpi, Program, Rank},
    paths, step,
};
use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    thread,
};

/// A rank's environment variables, by name.
pub struct Environment(pub BTreeMap<OsString, OsString>);

impl Environment {
    /// Builds the environment of `rank`, which is number `local_rank` on its node.
    ///
    /// `inherited` is the job root's own environment, over which the program's variables are laid.
    pub fn new(
        launch: &Launch,
        inherited: &[(OsString, OsString)],
        program: &Program,
        rank: Rank,
        local_rank: usize,
    ) -> Self {
        // What srun has set for the proxy would make a script, and an MPI program in it, take itself for a task.
        let is_for_the_proxy = |name: &OsStr| step::is_script(&launch.world) && name.as_bytes().starts_with(b"SLURM");
        let given = inherited.iter().filter(|(name, _)| !is_for_the_proxy(name)).chain(&program.env).cloned();
        let mut this = Self(given.filter(|(name, _)| !is_from_another_launcher(name)).collect());
        let world = &launch.world;
        let node = &world.nodes[launch.node as usize];

        this.set(call::SCRATCH_VARIABLE, &launch.scratch);
        this.set(step::JOB_VARIABLE, job_scratch(launch));
        if guards_sigterm(launch) {
            this.set(call::SIGTERM_GUARD_VARIABLE, "1");
        }
        this.set_ld_preload(launch);
        // A script is no rank, so an MPI program that it runs without a launcher is a world of its own.
        if step::is_script(world) {
            this.add_launchers_to_path(launch);
            return this;
        }

        this.set(call::RANK_VARIABLE, rank.to_string());
        if program.variable(step::PREPUT_VARIABLE).is_some() {
            this.set("PMI_SPAWNED", "1");
        }
        // srun has set these for the proxy, which is its only task on this host.
        if this.get("SLURM_JOB_ID").is_some() || this.get("SLURM_PROCID").is_some() {
            this.set_slurm_task(launch, rank, local_rank);
        }

        // These are always set. Open MPI ignores them, and an MPICH rank that was taken for an Open MPI one would
        // otherwise run as a job of its own.
        this.set("PMI_FD", paths::PMI_FD.to_string());
        this.set("PMI_RANK", rank.to_string());
        this.set("PMI_SIZE", world.size().to_string());
        this.set("PMI_HOSTNAME", &node.host);
        this.set("MPI_LOCALNRANKS", node.ranks.len().to_string());
        this.set("MPI_LOCALRANKID", local_rank.to_string());
        this.set_default("GFORTRAN_UNBUFFERED_PRECONNECTED", "y");
        // MPICH's ch3 refuses to be given both a host name and an interface.
        if this.get("MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE").is_none() {
            this.set_default("MPIR_CVAR_CH3_INTERFACE_HOSTNAME", &node.host);
        }

        // Wrapper scripts read these, before anything can know which library they will start.
        if world.mpi != Mpi::Mpich {
            this.set("OMPI_COMM_WORLD_RANK", rank.to_string());
            this.set("OMPI_COMM_WORLD_SIZE", world.size().to_string());
            this.set("OMPI_COMM_WORLD_LOCAL_RANK", local_rank.to_string());
            this.set("OMPI_COMM_WORLD_LOCAL_SIZE", node.ranks.len().to_string());
            this.set("OMPI_COMM_WORLD_NODE_RANK", local_rank.to_string());
        }

        // Waiting ranks spin. On an oversubscribed host they would take the CPU from the ranks that they wait for.
        let nodes_on_host = world.nodes.iter().filter(|other| other.host == node.host);
        let ranks_on_host: usize = nodes_on_host.map(|other| other.ranks.len()).sum();
        if thread::available_parallelism().is_ok_and(|cpus| ranks_on_host > cpus.get()) {
            this.set_default("OMPI_MCA_mpi_yield_when_idle", "1");
            this.set_default("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1");
        }
        this
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    /// Sets a variable unless the user has set it.
    fn set_default(&mut self, name: &str, value: &str) {
        self.0.entry(name.into()).or_insert_with(|| value.into());
    }

    fn set_slurm_task(&mut self, launch: &Launch, rank: Rank, local_rank: usize) {
        let world = &launch.world;
        let join = |numbers: &mut dyn Iterator<Item = usize>| Vec::from_iter(numbers.map(|n| n.to_string())).join(",");
        self.set("SLURM_PROCID", rank.to_string());
        self.set("SLURM_LOCALID", local_rank.to_string());
        self.set("SLURM_NODEID", launch.node.to_string());
        self.set("SLURM_GTIDS", join(&mut world.nodes[launch.node as usize].ranks.iter().map(|&rank| rank as usize)));
        self.set("SLURM_STEP_TASKS_PER_NODE", join(&mut world.nodes.iter().map(|node| node.ranks.len())));
        self.set("SLURM_STEP_NUM_NODES", world.nodes.len().to_string());
        for name in ["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"] {
            self.set(name, world.size().to_string());
        }
    }

    /// In a sandbox ours come last, as the preloaded library puts them in the place of any that is found earlier.
    fn add_launchers_to_path(&mut self, launch: &Launch) {
        let launchers = library_folder(launch).join(step::LAUNCHERS);
        let mut folders = [self.get("PATH").unwrap_or("/usr/bin:/bin".as_ref()), launchers.as_os_str()];
        if !launch.sandboxed {
            folders.reverse();
        }
        let path = folders.join(OsStr::new(":"));
        self.set("PATH", path);
    }

    /// Puts our libraries ahead of the user's in `LD_PRELOAD`, and drops those of an outer `ckpt`.
    fn set_ld_preload(&mut self, launch: &Launch) {
        let has_fabric = launch.sandboxed && self.get(fabric::VARIABLE).is_some_and(|value| value == fabric::YES);
        let has_flow_tags = job_scratch(launch).join(flow::LIBRARY).exists();
        let libraries = [
            // This comes first, as it goes by who has called it.
            (flow::LIBRARY, has_flow_tags),
            (paths::PRELOAD, launch.sandboxed),
            // The stand-in comes before the hooks, which take UCX's objects for real ones.
            (fabric::LIBRARY, has_fabric),
            (paths::MPI_HOOKS, true),
        ];
        let folder = library_folder(launch);
        let wanted = libraries.iter().filter(|(_, is_wanted)| *is_wanted);
        let ours: Vec<PathBuf> = wanted.map(|(name, _)| folder.join(name)).collect();
        let is_ours = |path: &[u8]| libraries.iter().any(|(name, _)| path.ends_with(name.as_bytes()));

        let given = self.get("LD_PRELOAD").unwrap_or_default().as_bytes().split(|byte| b": ".contains(byte));
        let mut list: Vec<&[u8]> = ours.iter().map(|path| path.as_os_str().as_bytes()).collect();
        list.extend(given.filter(|path| !path.is_empty() && !is_ours(path)));
        let value = list.join(&b':');
        self.set("LD_PRELOAD", OsStr::from_bytes(&value));
    }
}

/// Returns a path of the scratch folder that `LD_PRELOAD` can hold.
///
/// `LD_PRELOAD` has no quoting, and without a sandbox the scratch folder lies in the user's TMPDIR, which may have
/// any name. The folder is the job root's working directory, so `/proc` offers another path to it.
fn library_folder(launch: &Launch) -> PathBuf {
    let needs_quoting = launch.scratch.as_bytes().iter().any(|byte| b": $".contains(byte));
    let upwards = if crate::is_step_root() { "/.." } else { "" };
    if needs_quoting { format!("/proc/{}/cwd{upwards}", std::process::id()).into() } else { job_scratch(launch).into() }
}

/// The scratch folder of the node's own job root, which holds those of its step roots.
pub fn job_scratch(launch: &Launch) -> &Path {
    let scratch = Path::new(&launch.scratch);
    scratch.parent().filter(|_| crate::is_step_root()).unwrap_or(scratch)
}

/// Whether ranks are to ignore a SIGTERM from outside the job. That needs the preloaded library, which only a
/// sandbox has.
pub fn guards_sigterm(launch: &Launch) -> bool {
    launch.world.shield_sigterm && launch.sandboxed
}

/// Whether a launcher that started `ckpt` itself, such as srun, left this variable. It would lead ranks to the wrong
/// server.
fn is_from_another_launcher(name: &OsStr) -> bool {
    const PREFIXES: [&str; 7] = [
        "PMI_",
        "OMPI_COMM_WORLD_",
        "PMIX_SERVER_",
        "PMIX_DSTORE_",
        "PMIX_SYSTEM_TMPDIR",
        "PMIX_NAMESPACE",
        "PMIX_RANK",
    ];
    const NAMES: [&str; 11] = [
        "I_MPI_PMI_LIBRARY",
        "PMIX_ID",
        "PMIX_HOSTNAME",
        "PMIX_GDS_MODULE",
        "PMIX_SECURITY_MODE",
        "PMIX_VERSION",
        call::SIGTERM_GUARD_VARIABLE,
        call::RANK_VARIABLE,
        flow::VARIABLE,
        step::SCRIPT_VARIABLE,
        step::PREPUT_VARIABLE,
    ];
    name.to_str().is_some_and(|name| NAMES.contains(&name) || PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
}
