//! A SIGCONT makes a traced task report a stop. CRIU takes that for a crash of the code that it has
//! injected, or never hears of it and waits for ever. Slurm sends SIGCONT to every process, so such
//! stops are resumed here, unseen.

use libc::{c_int, c_long, c_uint, c_void, pid_t, rusage};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const SIGCONT_STOP: c_int = libc::PTRACE_EVENT_STOP << 8 | libc::SIGTRAP;

/// By the low bits of its id, a running tracee and the request that set it running.
static RUNNING: [AtomicU64; 1 << 16] = [const { AtomicU64::new(0) }; 1 << 16];

fn slot(tid: pid_t) -> &'static AtomicU64 {
    &RUNNING[tid as u16 as usize]
}

/// # Safety
/// As ptrace(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptrace(request: c_uint, tid: pid_t, address: *mut c_void, data: *mut c_void) -> c_long {
    match request {
        libc::PTRACE_CONT | libc::PTRACE_SYSCALL => slot(tid).store((tid as u64) << 32 | u64::from(request), Relaxed),
        libc::PTRACE_SEIZE => watch_stops(),
        libc::PTRACE_INTERRUPT | libc::PTRACE_DETACH => slot(tid).store(0, Relaxed),
        _ => {}
    }
    // The C library returns the word that a peek stores.
    let (peeks, mut word) = (matches!(request, libc::PTRACE_PEEKTEXT..=libc::PTRACE_PEEKUSER), 0 as c_long);
    let data = if peeks { (&raw mut word).cast() } else { data };
    // SAFETY: the caller's own call, with a place for the word that outlives it.
    let result = unsafe { libc::syscall(libc::SYS_ptrace, c_long::from(request), c_long::from(tid), address, data) };
    if peeks && result >= 0 {
        // SAFETY: every thread has an errno.
        unsafe { *libc::__errno_location() = 0 };
        return word;
    }
    result
}

/// # Safety
/// As wait4(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wait4(wanted: pid_t, status: *mut c_int, options: c_int, usage: *mut rusage) -> pid_t {
    loop {
        let (mut seen, wanted, options) = (0, c_long::from(wanted), c_long::from(options));
        // SAFETY: the caller's own call, with a place for the status that outlives it.
        let tid = unsafe { libc::syscall(libc::SYS_wait4, wanted, &raw mut seen, options, usage) } as pid_t;
        if tid > 0 && libc::WIFSTOPPED(seen) && resume_if_spurious(tid, seen >> 8) {
            continue;
        }
        // This report may have stood in front of others.
        resume_unreported(libc::SIGCHLD);
        if tid > 0 && !status.is_null() {
            // SAFETY: the caller gave it for this.
            unsafe { *status = seen };
        }
        return tid;
    }
}

/// # Safety
/// As waitpid(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waitpid(wanted: pid_t, status: *mut c_int, options: c_int) -> pid_t {
    // SAFETY: the same call, with no wish for the resource usage.
    unsafe { wait4(wanted, status, options, std::ptr::null_mut()) }
}

fn resume_if_spurious(tid: pid_t, stop: c_int) -> bool {
    let running = slot(tid).load(Relaxed);
    let is_spurious = stop == SIGCONT_STOP && running >> 32 == tid as u64;
    // SAFETY: neither of the requests in a slot takes a pointer.
    is_spurious && unsafe { ptrace(running as c_uint, tid, std::ptr::null_mut(), std::ptr::null_mut()) } == 0
}

/// Towards the end of a restore CRIU traces tasks while it waits on a futex, with no handler of its own.
fn watch_stops() {
    // SAFETY: all zeros is a valid action, the default one. The handler makes system calls only.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGCHLD, std::ptr::null(), &raw mut action);
        if action.sa_sigaction == libc::SIG_DFL {
            libc::signal(libc::SIGCHLD, resume_unreported as extern "C" fn(c_int) as libc::sighandler_t);
        }
    }
}

extern "C" fn resume_unreported(_signal: c_int) {
    const PEEK: c_int = libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
    // SAFETY: every thread has an errno, and `waitid` fills in the pid and status or leaves them zero.
    unsafe {
        let (errno, mut stop) = (*libc::__errno_location(), std::mem::zeroed::<libc::siginfo_t>());
        while libc::waitid(libc::P_ALL, 0, &raw mut stop, PEEK) == 0
            && resume_if_spurious(stop.si_pid(), stop.si_status())
        {}
        *libc::__errno_location() = errno;
    }
}
