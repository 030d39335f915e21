//! Starting a process with exactly the descriptors, clocks and capabilities that it should have.

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::OnceLock;

/// In the sandbox this reaches only the user's own files. CRIU needs it because the job may hold a file open for
/// writing that has since become read-only.
const CAP_DAC_OVERRIDE: u32 = 1;
const CAP_SETUID: libc::c_ulong = 7;
const CAP_SETPCAP: u32 = 8;
const CAP_SYS_PTRACE: u32 = 19;
pub(super) const CAP_CHECKPOINT_RESTORE: u32 = 40;
const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
/// This is above every descriptor number that a child is given.
const FIRST_SPARE_FD: RawFd = 16;

/// The soft and hard limits on open files, from before [`raise_open_file_limit`].
static ORIGINAL_OPEN_FILE_LIMIT: OnceLock<(u64, u64)> = OnceLock::new();

/// Lets the proxy hold all of the job's sockets at once. The job gets the user's own limit back.
pub fn raise_open_file_limit() -> nix::Result<()> {
    let limit = getrlimit(Resource::RLIMIT_NOFILE)?;
    let &(_, hard) = ORIGINAL_OPEN_FILE_LIMIT.get_or_init(|| limit);
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)
}

/// Keeps the C library of a child that will be dumped from using `rseq`, on a kernel where CRIU cannot save that.
pub fn avoid_unsaveable_rseq(command: &mut Command) {
    const VARIABLE: &str = "GLIBC_TUNABLES";
    if !super::kernel::PTRACE_RSEQ.is_available() {
        let given = command.get_envs().find(|(name, _)| *name == VARIABLE).and_then(|(_, value)| value);
        let mut tunables = given.map(ToOwned::to_owned).or_else(|| std::env::var_os(VARIABLE)).unwrap_or_default();
        tunables.push(if tunables.is_empty() { "glibc.pthread.rseq=0" } else { ":glibc.pthread.rseq=0" });
        command.env(VARIABLE, tunables);
    }
}

/// What a child may do inside the sandbox.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Privileges {
    /// It may do whatever the user may.
    User,
    /// It may also trace and restore the job.
    Criu,
}

/// How to start a child. Every child leads a session of its own, and starts with no signal blocked.
#[derive(Debug)]
pub struct ChildSetup<'a> {
    /// These become its descriptors 3, 4 and so on.
    pub fds: &'a [BorrowedFd<'a>],
    /// The time namespace that it enters. Outside a sandbox there is none.
    pub time_namespace: Option<BorrowedFd<'a>>,
    pub privileges: Privileges,
}

impl ChildSetup<'_> {
    pub fn spawn(self, command: &mut Command) -> io::Result<Child> {
        // The descriptors are moved out of the way first, so that placing one cannot close another.
        let spares = self.fds.iter().map(|&fd| spare_copy(fd)).collect::<io::Result<Vec<_>>>()?;
        let sources: Vec<RawFd> = spares.iter().map(AsRawFd::as_raw_fd).collect();
        let time_namespace = self.time_namespace.map(|fd| fd.as_raw_fd());
        let privileges = self.privileges;
        let open_file_limit = ORIGINAL_OPEN_FILE_LIMIT.get().copied();
        let before_exec = move || {
            nix::unistd::setsid()?;
            nix::sys::signal::SigSet::empty().thread_set_mask()?;
            if let Some(time_namespace) = time_namespace {
                // SAFETY: the call takes no pointer.
                Errno::result(unsafe { libc::setns(time_namespace, libc::CLONE_NEWTIME) })?;
                // With CAP_SETUID, CRIU would try to become root. The job loses it too, because CRIU can restore
                // only the capabilities that it has itself.
                // SAFETY: the call takes no pointer.
                Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, CAP_SETUID, 0, 0, 0) })?;
            }
            for (&source, target) in sources.iter().zip(3..) {
                // SAFETY: whatever `target` was is not used again before exec.
                Errno::result(unsafe { libc::dup2(source, target) })?;
            }
            if privileges == Privileges::Criu {
                make_ambient(&[CAP_DAC_OVERRIDE, CAP_SETPCAP, CAP_SYS_PTRACE, CAP_CHECKPOINT_RESTORE])?;
            } else if let Some((soft, hard)) = open_file_limit {
                setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
            }
            Ok(())
        };
        // SAFETY: `before_exec` makes system calls only: it neither allocates nor locks.
        unsafe { command.pre_exec(before_exec) }.spawn()
    }
}

fn spare_copy(fd: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let copy = fcntl(fd, FcntlArg::F_DUPFD_CLOEXEC(FIRST_SPARE_FD))?;
    // SAFETY: the descriptor is new, and ours alone.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Makes `capabilities` ambient, so that they survive exec.
fn make_ambient(capabilities: &[u32]) -> nix::Result<()> {
    const INHERITABLE: usize = 2;
    let mut header = [CAPABILITY_VERSION_3, 0];
    let mut sets = [[0u32; 3]; 2];
    // SAFETY: both arrays have the layout that version 3 of the call reads and writes.
    Errno::result(unsafe { libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) })?;
    for capability in capabilities {
        sets[*capability as usize / 32][INHERITABLE] |= 1 << (capability % 32);
    }
    // SAFETY: both arrays have the layout that version 3 of the call reads.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()) })?;
    let raise = libc::PR_CAP_AMBIENT_RAISE as libc::c_ulong;
    for &capability in capabilities {
        let capability = libc::c_ulong::from(capability);
        // SAFETY: the call takes no pointer.
        Errno::result(unsafe { libc::prctl(libc::PR_CAP_AMBIENT, raise, capability, 0usize, 0usize) })?;
    }
    Ok(())
}
