//! Sets a job's MPI library up so that it can be checkpointed. The `hub` joins the nodes' PMI and PMIx servers.

mod detect;
pub mod hub;
#[cfg(test)]
mod tests;
mod transports;

use crate::job::{Job, settings::Settings};
use anyhow::{Result, bail, ensure};
use ckpt_abi::{
    call::PMIX_VARIABLE,
    message::{Mpi, Program, World},
};
use ckpt_lib::host;
pub use detect::may_spawn;
use std::{fs, path::Path};
use transports::{Transports, set_default};

/// Prepares a job for its first launch, and returns notices for the user.
///
/// It decides `world.mpi`, adds transport variables to the programs, and refuses settings that rule checkpoints out.
pub fn prepare(job: &mut Job, settings: &Settings) -> Result<Vec<String>> {
    let world = &mut job.world;
    let found: Vec<_> = world.programs.iter().map(detect::library_of).collect();
    if world.mpi == Mpi::Unknown {
        let user_of = |mpi| found.iter().position(|library| library.mpi == mpi);
        world.mpi = match (user_of(Mpi::Mpich), user_of(Mpi::OpenMpi)) {
            (Some(mpich), Some(open_mpi)) => bail!(
                "{} uses MPICH and {} uses Open MPI, which cannot form one job; no rank was started. \
                 Build both with the same library",
                world.programs[mpich].argv[0].display(),
                world.programs[open_mpi].argv[0].display()
            ),
            (Some(_), None) => Mpi::Mpich,
            (None, Some(_)) => Mpi::OpenMpi,
            (None, None) => Mpi::Unknown,
        };
    }

    let pmix = found.iter().find_map(|library| library.pmix.as_ref());
    let transports = Transports {
        mpi: world.mpi,
        cross_memory_attach: host::has_cross_memory_attach(),
        xpmem: Path::new("/dev/xpmem").exists(),
        gpus: settings.saves_gpus(),
    };
    for program in &mut world.programs {
        if let Some(pmix) = pmix {
            set_default(program, PMIX_VARIABLE, pmix);
        }
        if let Some(iface) = &settings.iface {
            transports.use_interface(program, iface);
        }
        if job.checkpoints {
            transports.restrict(program)?;
        }
    }

    let idle_devices = if job.checkpoints && world.nodes.len() > 1 { rdma_devices() } else { Vec::new() };
    Ok(unused_rdma_notice(&idle_devices).into_iter().collect())
}

/// With its default method, Open MPI 5 finds no route to another world's rank that has the same address.
pub fn reach_worlds_on_this_host(program: &mut Program) {
    set_default(program, "OMPI_MCA_reachable", "weighted");
}

/// Refuses a host on which a node's `ranks` could not go on reading each other's memory.
pub fn check_restart_host(world: &World, ranks: usize) -> Result<()> {
    let may_read_memory = (ranks > 1 || ckpt_abi::step::is_script(world))
        && world.programs.iter().any(transports::has_cross_memory_attach);
    ensure!(
        !(may_read_memory && host::forbids_cross_memory_attach()),
        "its kernel.yama.ptrace_scope forbids cross-memory attach, which the job's MPI library may be using. Choose other \
         hosts, or try anyway with --ckpoint-accept kernel. A job that is launched with \
         CKPT_DISABLE_KERNEL_FEATURES=cross-memory-attach does without it"
    );
    Ok(())
}

fn rdma_devices() -> Vec<String> {
    let devices = ["/sys/class/infiniband", "/sys/class/cxi"].into_iter().flat_map(fs::read_dir).flatten().flatten();
    let mut names: Vec<_> = devices.map(|device| device.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

fn unused_rdma_notice(devices: &[String]) -> Option<String> {
    (!devices.is_empty()).then(|| {
        format!(
            "RDMA cannot be checkpointed, so ranks on different hosts talk over TCP and not through {}. \
             -iface picks the network; --no-ckpoint runs with RDMA and no checkpoints",
            devices.join(", ")
        )
    })
}
