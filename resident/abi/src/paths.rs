//! The fixed paths and numbers inside a sandbox. They are the same on every host, because images contain them.

/// The sandbox's private tmpfs. All of it is saved, except for [`WORK`].
pub const SHM: &str = "/dev/shm";
/// The folder for our own files and for the MPI libraries' session folders.
pub const SCRATCH: &str = "/dev/shm/.ckpt";
/// A separate mount for CRIU's small images and logs. It is never saved.
pub const WORK: &str = "/dev/shm/.ckpt-work";
/// The folder, below [`WORK`], that has a marker file for each area of memory that CRIU is not to see.
pub const LARGE_AREAS: &str = "/dev/shm/.ckpt-work/large";
/// The folder, below [`WORK`], that has a link named `INODE DEVICE` to each file that the job watches with inotify.
pub const WATCHED: &str = "/dev/shm/.ckpt-work/watched";
/// The file, below [`WORK`], that exists while CRIU is not to see inotify watches.
pub const HIDE_WATCHES: &str = "/dev/shm/.ckpt-work/hide-watches";
/// The file, below [`WORK`], that lists the devices whose mappings CRIU is not to see, as `smaps` writes them.
pub const HIDDEN_DEVICES: &str = "/dev/shm/.ckpt-work/hidden-devices";
/// The file, below [`WORK`], that exists while CRIU is not to see mappings of RDMA devices.
pub const HIDE_RDMA_DEVICES: &str = "/dev/shm/.ckpt-work/hide-rdma-devices";

/// The job root's name in the scratch folder.
pub const JOB_ROOT: &str = "ckpt-job-root";
/// The preloaded library's name in the scratch folder.
pub const PRELOAD: &str = "libckpt_preload.so";
/// The name, in the scratch folder, of the library that `ckpt-mpi-hooks` builds.
pub const MPI_HOOKS: &str = "libckpt_probe.so";
/// The name, in the scratch folder, of the socket on which the job root takes calls from ranks.
pub const CALLS: &str = "calls";

/// The job root's pid. Lower pids are for the threads that a proxy starts before it knows which pids the job needs.
pub const JOB_ROOT_PID: i32 = 1000;
/// The job root reads the link from this pipe.
pub const LINK_IN_FD: i32 = 3;
/// The job root writes the link to this pipe.
pub const LINK_OUT_FD: i32 = 4;
/// A rank finds its PMI server on this socket. Scripts use the numbers below 10 for themselves.
pub const PMI_FD: i32 = 200;
