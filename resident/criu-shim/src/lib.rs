//! Preloaded into CRIU, and into nothing else, to mend two ways in which it fails a job of ours and
//! to spare it the memory that the proxy copies by itself.
//!
//! A SIGCONT makes a traced task report a stop, which CRIU takes for a crash of the code that it
//! has injected. Slurm sends SIGCONT to every process, so such stops are resumed here, unseen.
//!
//! CRIU restores an orphan under a helper that then exits, and expects the root of the tree to
//! inherit it, as pid 1 would. The job root does so only as a subreaper, which CRIU restores last.

use libc::{c_int, c_long, c_uint, c_ulong, c_void, pid_t, rusage};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The sandbox gives the job root this pid.
const JOB_ROOT_PID: pid_t = 1000;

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
    const SIGCONT_STOP: c_int = libc::PTRACE_EVENT_STOP << 16 | libc::SIGTRAP << 8 | 0x7f;
    loop {
        let (mut seen, wanted, options) = (0, c_long::from(wanted), c_long::from(options));
        // SAFETY: the caller's own call, with a place for the status that outlives it.
        let tid = unsafe { libc::syscall(libc::SYS_wait4, wanted, &raw mut seen, options, usage) } as pid_t;
        let running = slot(tid).load(Relaxed);
        if tid > 0 && seen == SIGCONT_STOP && running >> 32 == tid as u64 {
            // SAFETY: neither request takes a pointer.
            unsafe { ptrace(running as c_uint, tid, std::ptr::null_mut(), std::ptr::null_mut()) };
            continue;
        }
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

/// The task that becomes the job root calls this before it forks the others.
#[unsafe(no_mangle)]
pub extern "C" fn setsid() -> pid_t {
    // SAFETY: plain system calls on numbers.
    unsafe {
        if libc::getpid() == JOB_ROOT_PID {
            libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1usize);
        }
        libc::syscall(libc::SYS_setsid) as pid_t
    }
}

/// Finds no pages in an area that the proxy has claimed (`ckpt-lib/src/memory/large.rs`).
///
/// # Safety
/// As ioctl(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    const PAGEMAP_SCAN: u32 = 0xc060_6610;
    const PAGE_IS_PRESENT: u64 = 1 << 3;
    if request as u32 == PAGEMAP_SCAN
        // SAFETY: this request's argument is null or a `pm_scan_arg`, which is twelve words.
        && let Some([_, _, start, end, walk_end, .., any_of, _]) = unsafe { argument.cast::<[u64; 12]>().as_mut() }
        && *any_of & PAGE_IS_PRESENT != 0
        && is_claimed(fd, *start, *end)
    {
        *walk_end = *end;
        return 0;
    }
    // SAFETY: the caller's own call.
    unsafe { libc::syscall(libc::SYS_ioctl, c_long::from(fd), request, argument) as c_int }
}

fn is_claimed(page_map: c_int, start: u64, end: u64) -> bool {
    let marker = || {
        let path = std::fs::read_link(format!("/proc/self/fd/{page_map}")).ok()?;
        Some(format!("/dev/shm/.ckpt-work/large/{}-{start:x}-{end:x}", path.parent()?.file_name()?.display()))
    };
    end.saturating_sub(start) >= 1 << 21 && marker().is_some_and(|marker| std::path::Path::new(&marker).exists())
}
