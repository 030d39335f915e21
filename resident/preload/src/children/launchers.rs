//! Puts `ckpt` in the place of other launchers, whose ranks would run outside the job where no checkpoint finds them.

use super::environment::{Strings, as_slice};
use crate::{errno::keeping_errno, files::CStrPtr};
use std::ffi::CStr;

const CKPT: &CStr = c"/dev/shm/.ckpt/ckpt";
const LAUNCHERS: [&str; 10] = [
    "mpiexec",
    "mpiexec.hydra",
    "mpiexec.mpich",
    "mpiexec.openmpi",
    "mpirun",
    "mpirun.mpich",
    "mpirun.openmpi",
    "orterun",
    "prterun",
    "srun",
];

/// Returns the program to run for `path`. `ckpt` tells from its `argv[0]` whose options it is given.
///
/// # Safety
/// `path` is null or a C string, and `arguments` is an `argv`.
pub unsafe fn program_for(path: CStrPtr, arguments: Strings) -> CStrPtr {
    // A lone MPICH process that spawns calls its own launcher so. Those ranks stay on its host, and so in the job.
    // SAFETY: the caller promises it.
    let is_for_spawning =
        || unsafe { as_slice(arguments).get(1).is_some_and(|&word| CStr::from_ptr(word) == c"-pmi_args") };
    if path.is_null() || is_for_spawning() {
        return path;
    }
    // SAFETY: the caller promises it.
    let text = unsafe { CStr::from_ptr(path) }.to_bytes();
    let name = text.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    // SAFETY: both paths are C strings, and the call writes no memory.
    let can_run = |path| keeping_errno(|| unsafe { libc::access(path, libc::X_OK) } == 0);
    let is_launcher = LAUNCHERS.iter().any(|launcher| launcher.as_bytes() == name);
    let is_replaced = is_launcher && (name == text || can_run(path)) && can_run(CKPT.as_ptr());
    if is_replaced { CKPT.as_ptr() } else { path }
}

#[test]
fn ckpt_is_where_the_sandbox_has_it() {
    assert_eq!(CKPT.to_str().unwrap(), format!("{}/{}", ckpt_abi::paths::SCRATCH, ckpt_abi::step::CKPT));
}
