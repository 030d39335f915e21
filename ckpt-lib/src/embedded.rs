//! The job root and the preloaded libraries, carried inside `ckpt`.

use ckpt_abi::{fabric, flow, paths};
use std::{
    fs::{File, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

/// The name in the scratch folder, and the bytes, of each file that the job runs.
const FILES: [(&str, &[u8]); 3] = [
    (paths::JOB_ROOT, include_bytes!(concat!(env!("OUT_DIR"), "/ckpt-job-root"))),
    (paths::PRELOAD, include_bytes!(concat!(env!("OUT_DIR"), "/libckpt_preload.so"))),
    (paths::MPI_HOOKS, include_bytes!(concat!(env!("OUT_DIR"), "/libckpt_mpi_hooks.so"))),
];

/// The library that is preloaded into CRIU. It is in no image.
pub const CRIU_SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libckpt_criu_shim.so"));

/// Writes the job root and the job's libraries into `scratch`, under the names in `ckpt_abi::paths`.
pub fn install(scratch: &Path) -> io::Result<()> {
    FILES.iter().try_for_each(|(name, bytes)| install_file(&scratch.join(name), bytes))
}

/// Writes the stand-in libfabric into the sandbox's scratch folder. Only jobs that use it have it.
pub(crate) fn install_fabric() -> io::Result<()> {
    let bytes = include_bytes!(concat!(env!("OUT_DIR"), "/libckpt_fabric.so"));
    install_file(&Path::new(paths::SCRATCH).join(fabric::LIBRARY), bytes)
}

/// Writes the library that tags a rank's traffic into `scratch`, with the job's key. Only jobs that use it have it.
pub fn install_flow_tags(scratch: &Path, key: &flow::JobKey) -> io::Result<()> {
    install_file(&scratch.join(flow::KEY_FILE), key)?;
    install_file(&scratch.join(flow::LIBRARY), include_bytes!(concat!(env!("OUT_DIR"), "/libckpt_flow_tags.so")))
}

fn install_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(bytes)?;
    // The mode must not depend on the umask, because CRIU compares a mapped file's mode at a restore.
    file.set_permissions(Permissions::from_mode(0o700))
}
