//! Lets any thread write to an RDMA device after a restart.
//!
//! The kernel takes such a write only from a thread that shares its credentials with the one that opened the device.
//! CRIU gives each thread credentials of its own. So one thread, the *opener*, opens all devices, and makes the writes
//! that are refused to the others.

use libc::{c_int, c_void, size_t, ssize_t};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::{io, ptr, thread};

type Task = Box<dyn FnOnce() + Send>;

struct Opener {
    /// A forked child has no such thread.
    pid: u32,
    thread: thread::ThreadId,
    tasks: Sender<Task>,
}

static OPENER: OnceLock<Option<Opener>> = OnceLock::new();
/// The address of the next library's `write`, which is null until this library's constructor has run.
static REAL_WRITE: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = find_real_write;

/// Runs `open` with the opener's credentials.
///
/// The first caller shares them, as it starts that thread, and runs `open` itself. It may hold the loader's lock.
pub fn as_opener<T: Send + 'static>(open: impl FnOnce() -> T + Send + 'static) -> T {
    match other_thread() {
        Some(opener) => opener.run(open),
        None => {
            OPENER.get_or_init(|| Opener::start().ok());
            open()
        }
    }
}

fn other_thread() -> Option<&'static Opener> {
    let opener = OPENER.get()?.as_ref()?;
    (opener.pid == std::process::id() && opener.thread != thread::current().id()).then_some(opener)
}

impl Opener {
    fn start() -> io::Result<Self> {
        let (tasks, queue) = mpsc::channel::<Task>();
        let thread = crate::thread::spawn("ckpt-opener", || queue.into_iter().for_each(|task| task()))?;
        Ok(Self { pid: std::process::id(), thread: thread.thread().id(), tasks })
    }

    fn run<T: Send + 'static>(&self, task: impl FnOnce() -> T + Send + 'static) -> T {
        let (sender, result) = mpsc::sync_channel(1);
        self.tasks.send(Box::new(move || drop(sender.send(task())))).expect("the opener never ends");
        result.recv().expect("the opener never ends")
    }
}

/// Looks `write` up once and early, because `write` must be safe in a signal handler and inside an allocator.
extern "C" fn find_real_write() {
    // SAFETY: the name is a C string.
    REAL_WRITE.store(unsafe { libc::dlsym(libc::RTLD_NEXT, c"write".as_ptr()) }, Relaxed);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(fd: c_int, bytes: *const c_void, length: size_t) -> ssize_t {
    type Write = unsafe extern "C" fn(c_int, *const c_void, size_t) -> ssize_t;
    // SAFETY: these are the caller's own arguments, and the real function has this one's signature.
    unsafe {
        let written = match std::mem::transmute::<*mut c_void, Option<Write>>(REAL_WRITE.load(Relaxed)) {
            Some(real) => real(fd, bytes, length),
            None => libc::syscall(libc::SYS_write, fd, bytes, length) as ssize_t,
        };
        if written < 0 && *libc::__errno_location() == libc::EACCES {
            write_as_opener(fd, bytes, length)
        } else {
            written
        }
    }
}

#[cold]
unsafe fn write_as_opener(fd: c_int, bytes: *const c_void, length: size_t) -> ssize_t {
    let Some(opener) = other_thread() else { return -1 };
    let address = bytes.expose_provenance();
    // SAFETY: the caller's bytes stay valid, as it waits.
    let attempt =
        move || unsafe { (write(fd, ptr::with_exposed_provenance(address), length), *libc::__errno_location()) };
    let (written, errno) = opener.run(attempt);
    // SAFETY: the pointer is this thread's errno.
    unsafe { *libc::__errno_location() = errno };
    written
}
