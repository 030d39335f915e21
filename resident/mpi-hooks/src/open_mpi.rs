//! Has the job root start a PMIx server at the moment when a rank turns out to use Open MPI.
//!
//! Ranks cannot be given PMIx's variables just in case, because MPICH fails when it sees them.

use crate::loaded;
use ckpt_abi::call::{self, Answer, Call};
use libc::{c_char, c_int, c_void};
use std::{env, ffi::OsString, fs, io, os::unix::fs::FileTypeExt, ptr, sync::Once};

/// The file name of Open MPI's portability library starts like this.
const OPAL: &str = "libopen-pal";
const OPAL_ERROR: c_int = -1;

/// Sets PMIx's variables, and then calls the real function.
///
/// Every way into Open MPI 4 and 5 calls this, from another of its libraries, before it reads any setting.
///
/// # Safety
/// The conditions are those of the real function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opal_init_util(count: *mut c_int, arguments: *mut *mut *mut c_char) -> c_int {
    static ASKED: Once = Once::new();
    ASKED.call_once(|| {
        ask_for_server();
        write_stdout_by_lines();
    });
    // A build may rename the library, and a bundled copy has a hash in its name.
    let Some(real) = loaded::symbol(OPAL, c"opal_init_util").or_else(|| loaded::symbol("libmpi", c"opal_init_util"))
    else {
        return OPAL_ERROR;
    };
    type Real = unsafe extern "C" fn(*mut c_int, *mut *mut *mut c_char) -> c_int;
    // SAFETY: the real function has this one's signature.
    unsafe { std::mem::transmute::<*mut c_void, Real>(real)(count, arguments) }
}

/// Open MPI's own launcher gives ranks a terminal, on which the C library writes each line at once.
fn write_stdout_by_lines() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
        fn __fbufsize(stream: *mut libc::FILE) -> usize;
    }
    let is_pipe = fs::metadata("/proc/self/fd/1").is_ok_and(|metadata| metadata.file_type().is_fifo());
    // SAFETY: `stdout` is the C library's own stream, and keeps the buffer that it has.
    unsafe {
        // A buffer of one byte is the program's own choice of none.
        if is_pipe && __fbufsize(stdout) != 1 {
            libc::fflush(stdout);
            libc::setvbuf(stdout, ptr::null_mut(), libc::_IOLBF, 0);
        }
    }
}

fn ask_for_server() {
    // A rank may have its server already. Open MPI's compiler wrappers also get here, but have no libmpi.
    if env::var_os("PMIX_NAMESPACE").is_some() || loaded::paths("libmpi").is_empty() {
        return;
    }
    match call::make(Call::OpenMpi { libraries: pmix_candidates() }) {
        Ok((Answer::Environment(variables), _)) => {
            for (name, value) in variables {
                // SAFETY: Open MPI itself sets variables as it starts, so this adds no new race.
                unsafe { env::set_var(name, value) };
            }
        }
        // This process is not part of a job of ours.
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        // If it went on, the process would run as a job of one rank.
        _ => {
            eprintln!("ckpt: this Open MPI process could not get a PMIx server");
            std::process::exit(1);
        }
    }
}

/// Lists the paths where this Open MPI's libpmix may be, the likeliest first.
///
/// Open MPI 5 has loaded its libpmix by now. Open MPI 4 loads it later, usually from its own folder.
fn pmix_candidates() -> Vec<OsString> {
    let beside = loaded::paths(OPAL).into_iter().map(|path| path.with_file_name("libpmix.so.2"));
    let found = loaded::paths("libpmix").into_iter().chain(beside).map(Into::into);
    env::var_os(call::PMIX_VARIABLE).into_iter().chain(found).collect()
}
