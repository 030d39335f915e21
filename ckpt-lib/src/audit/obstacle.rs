//! What keeps a process from being saved, in words for the user.

use std::fmt;

/// One thing that one process holds. Its text follows the name of the process.
#[derive(Clone, Debug, PartialEq)]
pub struct Obstacle {
    pub pid: i32,
    pub kind: Kind,
    /// Which one it is, if the process may have several.
    pub object: Option<String>,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (cause, remedy) = self.kind.cause_and_remedy();
        let object = self.object.as_ref().map(|object| format!(" ({object})")).unwrap_or_default();
        write!(out, "{cause}{object}, which cannot be saved. {remedy}")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    IoUring,
    KernelAio,
    PerfEvent,
    Userfaultfd,
    RdmaDevice,
    Device,
    UnknownDescriptor,
    UnknownMapping,
    UnknownSocket,
    Hugetlbfs,
    SealableMemfd,
    LargeUnlinkedFile,
    WriteLease,
    QueueNotification,
    UnknownWatch,
    UnreadEvents,
    CorkedDatagram,
    UnacceptedConnection,
    OutsideTerminal,
    HalfOpenTerminal,
    PacketMode,
    Undumpable,
    Seccomp,
    Namespace,
    OwnRoot,
    UnsharedThread,
    SharedWithParent,
    ThreadClockTimer,
    EndedMainThread,
}

impl Kind {
    /// Whether a program is mostly in this state only for a moment.
    pub fn soon_passes(self) -> bool {
        use Kind::*;
        matches!(self, UnknownWatch | UnreadEvents | CorkedDatagram | UnacceptedConnection | HalfOpenTerminal)
    }

    fn cause_and_remedy(self) -> (&'static str, &'static str) {
        const CLOSE_IT: &str = "Checkpoints will work again once the program has closed it";
        const PLAIN_IO: &str = "Have the program use plain reads and writes, and leave CKPT_ALLOW_ASYNC_IO unset";
        const WITHOUT_IT: &str = "Run the program without that, or use its own restart files";
        match self {
            Self::IoUring => ("has an io_uring", PLAIN_IO),
            Self::KernelAio => ("has a context of the kernel's AIO", PLAIN_IO),
            Self::PerfEvent => {
                ("has a performance counter", "Run the program without its profiler, such as PAPI or perf")
            }
            Self::Userfaultfd => {
                ("has a userfaultfd", "Turn off what watches memory with it, such as a registration cache")
            }
            Self::RdmaDevice => {
                ("has opened an RDMA device by itself", "Only an MPI library's use of RDMA can be saved")
            }
            Self::Device => ("uses a device", CLOSE_IT),
            Self::UnknownDescriptor => ("has a descriptor of a kind that ckpt does not know", CLOSE_IT),
            Self::UnknownMapping => ("has a mapping of a kind that ckpt does not know", CLOSE_IT),
            Self::UnknownSocket => ("has a socket other than TCP, UDP, Unix or netlink", CLOSE_IT),
            Self::Hugetlbfs => {
                ("uses a file of huge pages", "Have the program map them with MAP_HUGETLB, or use transparent ones")
            }
            Self::SealableMemfd => {
                ("has a memfd that may yet be sealed", "Have the program seal it, or leave MFD_ALLOW_SEALING out")
            }
            Self::LargeUnlinkedFile => ("has an unlinked file over --ckpoint-file-limit", "Raise that limit"),
            Self::WriteLease => {
                ("holds a write lease", "To read the file would break it. Have the program use a lock instead")
            }
            Self::QueueNotification => {
                ("waits for mq_notify on a message queue", "Have the program poll the queue instead")
            }
            Self::UnknownWatch => {
                ("has an inotify watch whose path is unknown", "Have the program watch a file again after moving it")
            }
            Self::UnreadEvents => ("has inotify events that it has not read", "Try again once it has read them"),
            Self::CorkedDatagram => ("has half of a UDP datagram corked", "Try again once it has sent that"),
            Self::UnacceptedConnection => {
                ("has data in a Unix connection that it has not accepted", "Try again once it has")
            }
            Self::OutsideTerminal => ("has a terminal whose other end is not in the job", CLOSE_IT),
            Self::HalfOpenTerminal => {
                ("has a pseudo-terminal whose slave has not been opened", "Try again once it has been")
            }
            Self::PacketMode => ("has a pseudo-terminal in packet mode", CLOSE_IT),
            Self::Undumpable => {
                ("is not dumpable", "Keep it from calling PR_SET_DUMPABLE, and make its program readable")
            }
            Self::Seccomp => ("has a seccomp filter", "Turn the program's own sandbox off"),
            Self::Namespace => {
                ("has a namespace of its own", "Start ckpt inside the container, and not a container under ckpt")
            }
            Self::EndedMainThread => {
                ("runs on after its main thread has exited", "Have that thread wait for the others")
            }
            Self::OwnRoot => ("has changed its root folder", WITHOUT_IT),
            Self::UnsharedThread => ("has a thread with its own descriptors or working folder", WITHOUT_IT),
            Self::SharedWithParent => ("was cloned to share its parent's address space", WITHOUT_IT),
            Self::ThreadClockTimer => (
                "has a timer on the processor time of an unknown thread",
                "Have the program make it with pthread_getcpuclockid",
            ),
        }
    }
}
