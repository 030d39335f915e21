//! Starting a process with exactly the descriptors, clocks and capabilities that it should have.

use super::TimeNamespace;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::OnceLock;

/// Reaches only the user's own files. The job may hold one open for writing that is now read-only.
const CAP_DAC_OVERRIDE: u32 = 1;
const CAP_SETUID: libc::c_ulong = 7;
const CAP_SETPCAP: u32 = 8;
const CAP_SYS_PTRACE: u32 = 19;
const CAP_CHECKPOINT_RESTORE: u32 = 40;
const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
/// Above every descriptor number that a child is given.
const FIRST_SPARE_FD: RawFd = 16;

static USERS_OPEN_FILE_LIMIT: OnceLock<(u64, u64)> = OnceLock::new();

/// Lets the proxy hold all of the job's sockets at once. Children get the user's own limit back.
pub fn raise_open_file_limit() -> nix::Result<()> {
    let limit = getrlimit(Resource::RLIMIT_NOFILE)?;
    let &(_, hard) = USERS_OPEN_FILE_LIMIT.get_or_init(|| limit);
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)
}

/// What a child may do inside the sandbox.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Powers {
    /// Whatever the user may.
    User,
    /// Tracing and restoring the job, too.
    Criu,
}

/// How to start a child, which leads a session of its own.
#[derive(Debug)]
pub struct Spawn<'a> {
    /// Become descriptors 3, 4 and so on.
    pub fds: &'a [BorrowedFd<'a>],
    /// `None` outside a sandbox.
    pub time: Option<&'a TimeNamespace>,
    pub powers: Powers,
}

impl Spawn<'_> {
    pub fn start(self, command: &mut Command) -> io::Result<Child> {
        // Moved out of the way first, so that placing one cannot close another.
        let spares = self.fds.iter().map(|&fd| spare_copy(fd)).collect::<io::Result<Vec<_>>>()?;
        let sources: Vec<RawFd> = spares.iter().map(AsRawFd::as_raw_fd).collect();
        let time = self.time.map(|time| time.as_fd().as_raw_fd());
        let open_files = USERS_OPEN_FILE_LIMIT.get().copied().filter(|_| self.powers == Powers::User);
        let powers = self.powers;
        let prepare = move || {
            nix::unistd::setsid()?;
            nix::sys::signal::SigSet::empty().thread_set_mask()?;
            if let Some(time) = time {
                // SAFETY: plain system calls on numbers.
                Errno::result(unsafe { libc::setns(time, libc::CLONE_NEWTIME) })?;
                // With CAP_SETUID, CRIU would try to become root. It can restore only what it has itself.
                // SAFETY: as above.
                Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, CAP_SETUID, 0, 0, 0) })?;
            }
            for (&source, target) in sources.iter().zip(3..) {
                // SAFETY: whatever `target` was is not used again before exec.
                Errno::result(unsafe { libc::dup2(source, target) })?;
            }
            if let Some((soft, hard)) = open_files {
                setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
            }
            if powers == Powers::Criu {
                keep_over_exec(&[CAP_DAC_OVERRIDE, CAP_SETPCAP, CAP_SYS_PTRACE, CAP_CHECKPOINT_RESTORE])?;
            }
            Ok(())
        };
        // SAFETY: `prepare` makes system calls only: it neither allocates nor locks.
        unsafe { command.pre_exec(prepare) }.spawn()
    }
}

fn spare_copy(fd: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let copy = nix::fcntl::fcntl(fd, nix::fcntl::FcntlArg::F_DUPFD_CLOEXEC(FIRST_SPARE_FD))?;
    // SAFETY: the descriptor is new, and ours alone.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Makes `capabilities` ambient.
fn keep_over_exec(capabilities: &[u32]) -> nix::Result<()> {
    const INHERITABLE: usize = 2;
    let mut header = [CAPABILITY_VERSION_3, 0];
    let mut sets = [[0u32; 3]; 2];
    // SAFETY: both arrays have the layout that version 3 of the call reads and writes.
    Errno::result(unsafe { libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) })?;
    for capability in capabilities {
        sets[*capability as usize / 32][INHERITABLE] |= 1 << (capability % 32);
    }
    // SAFETY: as above.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()) })?;
    for &capability in capabilities {
        let (raise, capability) = (libc::PR_CAP_AMBIENT_RAISE as libc::c_ulong, libc::c_ulong::from(capability));
        // SAFETY: a plain system call on numbers.
        Errno::result(unsafe { libc::prctl(libc::PR_CAP_AMBIENT, raise, capability, 0usize, 0usize) })?;
    }
    Ok(())
}
