//! The features that not every kernel has. Each is probed here and nowhere else.
//!
//! Version numbers are never read, because distributions backport features. A test does without a feature by naming
//! it in the variable `CKPT_DISABLE_KERNEL_FEATURES`, which takes a list with commas.

use super::{mmap, pagemap, userfaultfd};
use anyhow::{Result, bail};
use nix::errno::Errno;
use std::{fs, path::Path, sync::OnceLock};

const DISABLE_VARIABLE: &str = "CKPT_DISABLE_KERNEL_FEATURES";

/// Without any of these, no job can be checkpointed.
static REQUIRED: [&Feature; 2] = [&CHECKPOINT_RESTORE, &TIME_NAMESPACES];

/// Each of these has a fallback, with a cost that the user may notice.
pub static WITH_FALLBACK: [&Feature; 7] = [
    &PIDFD_GETFD,
    &PTRACE_RSEQ,
    &SYSCALL_NUMBER_MARKS,
    &IPC_NEXT_ID,
    &PAGEMAP_SCAN,
    &WRITE_TRACKING,
    &CROSS_MEMORY_ATTACH,
];

static CHECKPOINT_RESTORE: Feature =
    Feature::new("checkpoint-restore", "CONFIG_CHECKPOINT_RESTORE and its capability came with Linux 5.9", || {
        let last_capability = read_sysctl("kernel/cap_last_cap").unwrap_or(0);
        last_capability >= super::spawn::CAP_CHECKPOINT_RESTORE && Path::new("/proc/sys/kernel/ns_last_pid").exists()
    });

static TIME_NAMESPACES: Feature =
    Feature::new("time-namespaces", "CONFIG_TIME_NS came with Linux 5.6", || Path::new("/proc/self/ns/time").exists());

/// `pidfd_getfd` duplicates another process's descriptor (Linux 5.6, and not Enterprise Linux 8).
pub static PIDFD_GETFD: Feature =
    Feature::new("pidfd-getfd", "the job is made to send each descriptor, so pauses grow with its sockets", || {
        has_system_call(libc::SYS_pidfd_getfd)
    });

/// A tracer can ask where a thread's `struct rseq` is (Linux 5.13).
pub static PTRACE_RSEQ: Feature = Feature::new(
    "ptrace-rseq",
    "the job runs without restartable sequences, so sched_getcpu is a little slower",
    super::ptrace::can_ask_for_rseq,
);

/// The upper half of a system call's number is ignored (Linux 5.14), so the freezer can keep a mark there.
pub static SYSCALL_NUMBER_MARKS: Feature =
    Feature::new("syscall-number-marks", "the timeout of a call such as poll starts over at every checkpoint", || {
        // SAFETY: `getpid` takes no argument and has no effect.
        unsafe { libc::syscall(libc::SYS_getpid | 1 << 40) > 0 }
    });

/// The owner of an IPC namespace may choose the id of the next System V object (Linux 5.16).
/// Without it, objects are made and removed until one gets the id.
pub static IPC_NEXT_ID: Feature =
    Feature::new("ipc-next-id", "a job that has had more than 64 System V objects at once may not restart", || {
        fs::File::options().write(true).open("/proc/sys/kernel/shm_next_id").is_ok()
    });

/// `PAGEMAP_SCAN` lists the used pages of an area (Linux 6.7).
pub static PAGEMAP_SCAN: Feature =
    Feature::new("pagemap-scan", "pages are listed one by one, which makes pauses longer", || pagemap::accepts_scan(0));

/// `PAGEMAP_SCAN` tells guard regions from swapped pages (Linux 6.15).
pub static PAGEMAP_SCAN_GUARD: Feature =
    Feature::new("pagemap-scan-guard", "the scan does not ask about guard regions", || {
        pagemap::accepts_scan(pagemap::GUARD)
    });

/// A userfaultfd can protect pages with no handler, and `PAGEMAP_SCAN` tells which have been written (Linux 6.7).
pub(crate) static ASYNC_WRITE_PROTECT: Feature =
    Feature::new("async-write-protect", "writes are tracked by soft-dirty bits, if at all", || {
        PAGEMAP_SCAN.is_available() && userfaultfd::can_be_made()
    });

/// The kernel keeps soft-dirty bits, and they can be believed.
static SOFT_DIRTY: Feature = Feature::new("soft-dirty", "writes are tracked by a userfaultfd, if at all", || {
    !merges_pages() && pagemap::sets_soft_dirty_bits()
});

/// Whether KSM runs, or has left merged pages. A page loses its soft-dirty bit when it is merged with an equal one.
pub(crate) fn merges_pages() -> bool {
    let is_zero =
        |name| fs::read_to_string(format!("/sys/kernel/mm/ksm/{name}")).map_or(true, |text| text.trim() == "0");
    !(is_zero("run") && is_zero("pages_shared"))
}

/// One of the two above can be used.
pub(crate) static WRITE_TRACKING: Feature =
    Feature::new("write-tracking", "every checkpoint copies all memory", || {
        ASYNC_WRITE_PROTECT.is_available() || SOFT_DIRTY.is_available()
    });

/// Ranks can read each other's memory with no permission from Yama, which not every MPI library asks for.
pub static CROSS_MEMORY_ATTACH: Feature =
    Feature::new("cross-memory-attach", "under Yama, large messages within a host are copied twice", || {
        yama_scope() == 0
    });

/// A process can install guard regions (Linux 6.13).
pub static GUARD_REGIONS: Feature = Feature::new("guard-regions", "MADV_GUARD_INSTALL fails", mmap::can_install_guards);

/// A process can map memory that the kernel may drop (Linux 6.11).
pub static DROPPABLE_MEMORY: Feature = Feature::new("droppable-memory", "MAP_DROPPABLE fails", mmap::can_map_droppable);

/// Something that not every kernel can do.
#[derive(Debug)]
pub struct Feature {
    pub name: &'static str,
    /// What the user is told of a kernel that lacks it.
    pub if_lacking: &'static str,
    probe: fn() -> bool,
    available: OnceLock<bool>,
}

impl Feature {
    const fn new(name: &'static str, if_lacking: &'static str, probe: fn() -> bool) -> Self {
        Self { name, if_lacking, probe, available: OnceLock::new() }
    }

    /// Whether the feature may be used. The first call probes the kernel.
    pub fn is_available(&self) -> bool {
        *self.available.get_or_init(|| {
            let available = !is_disabled(self.name) && (self.probe)();
            if !available {
                tracing::debug!("doing without the kernel's {}", self.name);
            }
            available
        })
    }
}

fn is_disabled(name: &str) -> bool {
    std::env::var(DISABLE_VARIABLE).is_ok_and(|names| names.split(',').any(|disabled| disabled == name))
}

/// Fails on a kernel on which no CRIU could work.
pub fn ensure_required_features() -> Result<()> {
    match REQUIRED.iter().find(|feature| !feature.is_available()) {
        Some(Feature { name, if_lacking, .. }) => bail!(
            "its kernel lacks {name}, which checkpoints need: {if_lacking}, and recent releases of Enterprise Linux 8 \
             have it too. Choose hosts with a newer kernel, or run without checkpoints (--no-ckpoint)"
        ),
        None => Ok(()),
    }
}

/// Whether the kernel has a call. It must be one that does nothing if every argument is -1.
pub fn has_system_call(number: i64) -> bool {
    // SAFETY: -1 is no descriptor, no address of ours and no set of flags, so the call fails.
    let result = unsafe { libc::syscall(number, -1_i64, -1_i64, -1_i64, -1_i64, -1_i64, -1_i64) };
    // A container's filter answers EPERM for the calls that it does not know.
    !matches!(Errno::result(result), Err(Errno::ENOSYS | Errno::EPERM))
}

/// Yama's restriction of ptrace, from 0 for none to 3. Under 1 a process can name another that may trace it.
pub fn yama_scope() -> u32 {
    read_sysctl("kernel/yama/ptrace_scope").unwrap_or(0)
}

/// One more than the highest pid.
pub fn pid_max() -> u32 {
    read_sysctl("kernel/pid_max").unwrap_or(u32::MAX)
}

fn read_sysctl(name: &str) -> Option<u32> {
    fs::read_to_string(Path::new("/proc/sys").join(name)).ok()?.trim().parse().ok()
}
