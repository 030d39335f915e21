//! The calls by which our libraries inside a rank reach the job root. Each call has a connection of its own.

use crate::{frame, message::Rank, paths, step};
use serde::{Deserialize, Serialize};
use std::{
    env,
    ffi::OsString,
    fs::File,
    io::{self, Read},
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::Path,
};

/// This variable of a rank's holds the path of the scratch folder.
pub const SCRATCH_VARIABLE: &str = "CKPT_SCRATCH";
/// This variable holds the rank. Unlike `PMI_RANK`, no wrapper script has a reason to remove it.
pub const RANK_VARIABLE: &str = "CKPT_RANK";
/// This variable is set if ranks ignore SIGTERM, and use [`SIGTERM_STAND_IN`] among themselves.
pub const SIGTERM_GUARD_VARIABLE: &str = "CKPT_SHIELD_SIGTERM";
/// This variable names the network module that MPICH is to use, if it was built with that module.
pub const NETMOD_VARIABLE: &str = "CKPT_MPICH_NETMOD";
/// If this variable is set, ranks may set up io_uring and the kernel's AIO.
pub const ALLOW_ASYNC_IO_VARIABLE: &str = "CKPT_ALLOW_ASYNC_IO";
/// This variable names the libpmix that the job root is to try first.
pub const PMIX_VARIABLE: &str = "CKPT_PMIX_LIBRARY";

/// The real-time signal that carries the job's own SIGTERM. It lies inside the range, because libraries take their
/// real-time signals from its two ends.
pub const SIGTERM_STAND_IN: i32 = 57;
/// The job root sends this on each new connection, and the caller writes nothing before it has read it. That is
/// because CRIU cannot save data in a connection that is not accepted yet.
pub const GREETING: [u8; 1] = [1];
/// The job root drops a connection whose call has more bytes than this.
pub const MAX_BYTES: usize = 1 << 16;

/// What a rank asks of the job root.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Call {
    /// Asks for a checkpoint. The answer comes when one that contains this call is over, or has been restarted.
    Checkpoint,
    /// Holds checkpoints off, from the answer until the connection closes.
    Hold,
    /// Says that Open MPI is starting. `libraries` are the paths where its libpmix may be, the likeliest first.
    OpenMpi { libraries: Vec<OsString> },
    /// Says that a process which has initialised MPI is exiting.
    RanMpi,
}

/// What the job root answers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// The call has succeeded. For a checkpoint, that means that it is complete and the job has gone on.
    Done,
    /// The job has been restarted from a checkpoint that contains this call.
    Restarted,
    /// The checkpoint has failed.
    Failed,
    /// The caller is to set these variables.
    Environment(Vec<(OsString, OsString)>),
}

/// Makes a call, and returns its answer and the connection. Outside a job it fails with `NotFound`.
pub fn make(call: Call) -> io::Result<(Answer, UnixStream)> {
    let rank = env::var(RANK_VARIABLE).ok().and_then(|text| text.parse::<Rank>().ok());
    // Checkpoints are the business of the node's own job root, even in a step or in a script, which is no rank.
    let job = env::var_os(step::JOB_VARIABLE).filter(|_| matches!(call, Call::Checkpoint | Call::Hold));
    let rank = rank.or(job.as_ref().map(|_| 0)).ok_or(io::ErrorKind::NotFound)?;
    let scratch = job.or_else(|| env::var_os(SCRATCH_VARIABLE)).ok_or(io::ErrorKind::NotFound)?;
    let mut stream = at_socket(Path::new(&scratch), |path| UnixStream::connect(path))?;
    stream.read_exact(&mut [0; GREETING.len()])?;
    frame::write(&mut stream, &(rank, call))?;
    let answer = frame::read(&mut stream)?.ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok((answer, stream))
}

/// Calls `action` with a path of the job root's socket that is short enough for a socket address.
pub fn at_socket<T>(scratch: &Path, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    at_named_socket(scratch, paths::CALLS, action)
}

/// Does as [`at_socket`], for the socket that has this name in the scratch folder.
pub fn at_named_socket<T>(scratch: &Path, name: &str, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    const LONGEST_ADDRESS: usize = 107;
    let path = scratch.join(name);
    if path.as_os_str().len() <= LONGEST_ADDRESS {
        return action(&path);
    }
    let folder = File::open(scratch)?;
    action(Path::new(&format!("/proc/self/fd/{}/{name}", folder.as_raw_fd())))
}
