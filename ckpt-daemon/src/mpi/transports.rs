//! Keeps MPI libraries to shared memory within a node and TCP between nodes, through their variables.

use anyhow::{Result, bail};
use ckpt_abi::{
    call::NETMOD_VARIABLE,
    message::{Mpi, Program},
};
use std::ffi::OsStr;

/// A variable that lists what a library may use or, after a `^`, what it may not.
struct TransportList {
    name: &'static str,
    /// The transports that can be checkpointed, all of which are chosen if the user sets nothing.
    defaults: &'static [&'static str],
    /// The other words that the user may give, each with the word that it is narrowed to.
    synonyms: &'static [(&'static str, &'static str)],
}

impl TransportList {
    fn meaning<'a>(&self, word: &'a str) -> &'a str {
        self.synonyms.iter().find(|(synonym, _)| *synonym == word).map_or(word, |(_, meant)| meant)
    }
}

const MPICH_LISTS: [TransportList; 2] = [
    // UCX's "sm" also includes System V segments and kernel modules, and its "cuda" IPC handles. Both are narrowed.
    TransportList {
        name: "UCX_TLS",
        defaults: &["tcp", "posix", CMA, "self", CUDA_COPY],
        synonyms: &[("sm", "posix"), ("shm", "posix"), ("mm", "posix"), ("cuda", CUDA_COPY), (CUDA_COPY, CUDA_COPY)],
    },
    TransportList {
        name: "FI_PROVIDER",
        defaults: &["tcp"],
        synonyms: &[("tcp;ofi_rxm", "tcp;ofi_rxm"), ("sockets", "sockets"), ("net", "net")],
    },
];

const OPEN_MPI_LISTS: [TransportList; 2] = [
    TransportList { name: "OMPI_MCA_pml", defaults: &["ob1"], synonyms: &[] },
    // Open MPI 5 renamed vader to sm, and knows both names.
    TransportList { name: "OMPI_MCA_btl", defaults: &["self", "vader", "tcp"], synonyms: &[("sm", "vader")] },
];

/// The name of cross-memory attach, by which one rank copies straight out of another's memory.
const CMA: &str = "cma";
/// The name of UCX's transport that copies between a GPU and its host.
const CUDA_COPY: &str = "cuda_copy";
const SINGLE_COPY: &str = "OMPI_MCA_btl_vader_single_copy_mechanism";

/// The variables that turn off something that cannot be checkpointed. The first value is the default, and the
/// others are accepted too.
const MPICH_FIXED: [(&str, &[&str]); 3] = [
    // UCX would reach its segments through /proc, by descriptors of files that it has unlinked.
    ("UCX_POSIX_USE_PROC_LINK", &["n", "no", "0", "off"]),
    // libfabric would watch memory through a userfaultfd.
    ("FI_MR_CACHE_MONITOR", &["disabled", "memhooks"]),
    ("MPIR_CVAR_CH4_XPMEM_ENABLE", &["0", "no", "false", "off"]),
];

/// The variables that keep libraries from sharing GPU memory between processes, which the driver cannot save.
/// They are only defaults, since a job that uses no GPU can be checkpointed with any values.
const GPU_DEFAULTS: [(&str, &str); 10] = [
    // MPICH shares the buffers of messages from this size on, which is the largest that it takes.
    ("MPIR_CVAR_CH4_IPC_GPU_P2P_THRESHOLD", "2147483647"),
    ("I_MPI_OFFLOAD_IPC", "0"),
    ("MV2_CUDA_IPC", "0"),
    ("MPICH_GPU_IPC_ENABLED", "0"),
    ("FI_HMEM_CUDA_USE_GDRCOPY", "0"),
    ("NCCL_P2P_DISABLE", "1"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_CUMEM_ENABLE", "0"),
    ("NCCL_CUMEM_HOST_ENABLE", "0"),
    ("NCCL_IB_DISABLE", "1"),
];

/// What decides the transports of one job.
pub struct Transports {
    /// If this is `Unknown`, the variables of both MPICH and Open MPI are set.
    pub mpi: Mpi,
    /// Whether cross-memory attach still works after a restart.
    pub cross_memory_attach: bool,
    /// Whether the host has the XPMEM kernel module.
    pub xpmem: bool,
    /// Whether the job may use NVIDIA GPUs, and their state is to be saved.
    pub gpus: bool,
}

impl Transports {
    /// Has the library use the network interface that `-iface` names.
    pub fn use_interface(&self, program: &mut Program, iface: &str) {
        if self.mpi != Mpi::OpenMpi {
            set_default(program, "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE", iface);
            set_default(program, "FI_TCP_IFACE", iface);
            set_default(program, "UCX_NET_DEVICES", iface);
        }
        // Open MPI refuses to be given both lists.
        if self.mpi != Mpi::Mpich && program.variable("OMPI_MCA_btl_tcp_if_exclude").is_none() {
            set_default(program, "OMPI_MCA_btl_tcp_if_include", iface);
        }
    }

    /// Leaves the program only transports that can be checkpointed, or refuses a setting of the user's.
    pub fn restrict(&self, program: &mut Program) -> Result<()> {
        // These components of hwloc would leave a GPU's device or a display open.
        set_default(program, "HWLOC_COMPONENTS", "-opencl,-cuda,-nvml,-rsmi,-levelzero,-gl");
        if self.gpus {
            for (name, value) in GPU_DEFAULTS {
                set_default(program, name, value);
            }
            // A UCX that was built without CUDA would warn of `cuda_copy` on every rank's stdout.
            set_default(program, "UCX_WARN_INVALID_CONFIG", "n");
        }
        if self.mpi != Mpi::OpenMpi {
            self.restrict_mpich(program)?;
        }
        if self.mpi != Mpi::Mpich {
            self.restrict_open_mpi(program)?;
        }
        Ok(())
    }

    fn restrict_mpich(&self, program: &mut Program) -> Result<()> {
        for list in &MPICH_LISTS {
            self.narrow(program, list)?;
        }
        // An RDMA port is written as in "mlx5_0:1". Given only those, UCX would find no device for TCP.
        if let Some(devices) = setting(program, "UCX_NET_DEVICES")
            && words(&devices).all(|word| word.contains(':'))
        {
            return refuse("UCX_NET_DEVICES", &devices, "a network interface");
        }
        for (name, values) in MPICH_FIXED {
            require_one_of(program, name, values)?;
        }
        // Over UCX's TCP, MPICH can hang in MPI_Finalize with no checkpointer at all. Over libfabric's it does not.
        set_default(program, NETMOD_VARIABLE, "ofi");
        if !self.cross_memory_attach {
            require_one_of(program, "MPIR_CVAR_CH4_CMA_ENABLE", &["0", "no", "false", "off"])?;
        }
        Ok(())
    }

    fn restrict_open_mpi(&self, program: &mut Program) -> Result<()> {
        for list in &OPEN_MPI_LISTS {
            self.narrow(program, list)?;
        }
        exclude(program, "OMPI_MCA_osc", &["ucx", "portals4"])?;
        exclude(program, "OMPI_MCA_coll", &["ucc", "hcoll", "portals4"])?;
        // The netlink method asks the kernel for a route to a peer's original address, which a move can take away.
        require_one_of(program, "OMPI_MCA_reachable", &["weighted", "^netlink"])?;
        exclude(program, "OMPI_MCA_shmem", &["sysv"])?;
        let mut mechanisms = vec!["emulated", "none"];
        let mut unusable = vec!["xpmem", "knem"];
        if self.cross_memory_attach {
            mechanisms.push(CMA);
        } else {
            unusable.push(CMA);
        }
        // A restart in the middle of MPI_Init makes Open MPI 4 doubt cross-memory attach. If it chose that by
        // itself it does without, but if it was told to it aborts. So it is told only where it would choose worse.
        if !self.cross_memory_attach || self.xpmem || setting(program, SINGLE_COPY).is_some() {
            require_one_of(program, SINGLE_COPY, &mechanisms)?;
        }
        exclude(program, "OMPI_MCA_smsc", &unusable)
    }

    /// Sets a list's variable to the part of the user's setting that can be checkpointed, or refuses the setting.
    fn narrow(&self, program: &mut Program, list: &TransportList) -> Result<()> {
        let is_on_offer = |word: &&str| match *word {
            CMA => self.cross_memory_attach,
            CUDA_COPY => self.gpus,
            _ => true,
        };
        let usable: Vec<_> = list.defaults.iter().copied().filter(is_on_offer).collect();
        // With no setting, the user has excluded nothing.
        let given = setting(program, list.name).filter(|given| given != "all").unwrap_or_else(|| "^".into());
        let chosen: Vec<_> = match given.strip_prefix('^') {
            Some(unwanted) => usable
                .iter()
                .copied()
                .filter(|&word| !words(unwanted).any(|other| list.meaning(other) == word))
                .collect(),
            None => words(&given).map(|word| list.meaning(word)).collect(),
        };
        let can_be_saved = |word: &&str| usable.contains(word) || list.synonyms.iter().any(|(_, meant)| meant == word);
        if chosen.is_empty() || !chosen.iter().all(can_be_saved) {
            return refuse(list.name, &given, &usable.join(","));
        }
        program.env.push((list.name.into(), chosen.join(",").into()));
        Ok(())
    }
}

/// Whether [`Transports::restrict`] has left cross-memory attach to `program`.
pub fn has_cross_memory_attach(program: &Program) -> bool {
    let names_it =
        |name| setting(program, name).map(|list| words(list.trim_start_matches('^')).any(|word| word == CMA));
    names_it("UCX_TLS") == Some(true) || names_it("OMPI_MCA_smsc") == Some(false)
}

/// Sets a variable unless the user has set it.
pub fn set_default(program: &mut Program, name: &str, value: impl AsRef<OsStr>) {
    if program.variable(name).is_none() {
        program.env.push((name.into(), value.as_ref().into()));
    }
}

/// Sets a variable to the first of `values`, unless the user has given one of them. Any other value is refused.
fn require_one_of(program: &mut Program, name: &str, values: &[&str]) -> Result<()> {
    match setting(program, name) {
        None => program.env.push((name.into(), values[0].into())),
        Some(given) if values.contains(&given.to_lowercase().as_str()) => {}
        Some(given) => return refuse(name, &given, values[0]),
    }
    Ok(())
}

/// Keeps Open MPI from the `unusable` components of a framework, whose others are all fine.
fn exclude(program: &mut Program, name: &str, unusable: &[&str]) -> Result<()> {
    let given = setting(program, name).unwrap_or_else(|| "^".into());
    match given.strip_prefix('^') {
        Some(unwanted) => {
            let all: Vec<_> =
                words(unwanted).filter(|word| !unusable.contains(word)).chain(unusable.iter().copied()).collect();
            program.env.push((name.into(), format!("^{}", all.join(",")).into()));
        }
        None if words(&given).any(|word| unusable.contains(&word)) => {
            return refuse(name, &given, &format!("^{}", unusable.join(",")));
        }
        None => {}
    }
    Ok(())
}

/// Returns a variable's value without the space around it. An empty value counts as unset.
fn setting(program: &Program, name: &str) -> Option<String> {
    program.variable(name).map(|value| value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|word| !word.is_empty())
}

fn refuse(name: &str, given: &str, usable: &str) -> Result<()> {
    bail!(
        "with {name}={given} the job could not be checkpointed; no rank was started. \
         Unset it, set it to {usable}, or run without checkpoints (--no-ckpoint)"
    )
}
