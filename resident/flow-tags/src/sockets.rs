//! Stands in for the C library's socket functions, to find the MPI library's sockets and see each write to them.
//!
//! For any other descriptor, a write or a close costs one look at a bitmap, which is safe in a signal handler.

use crate::{
    hook::Frame,
    rank::Rank,
    symbols::{RealFunction, c_string, is_in_mpi_library},
    sys,
};
use libc::{c_int, sockaddr, socklen_t};
use std::{
    arch::naked_asm,
    cell::Cell,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
};

/// Sockets from this descriptor on are not tagged. It is the kernel's default for `fs.nr_open`.
const MAX_DESCRIPTORS: usize = 1 << 20;

/// A bit for each descriptor that is a TCP socket of the MPI library's.
static WATCHED: [AtomicU64; MAX_DESCRIPTORS / 64] = [const { AtomicU64::new(0) }; _];
/// The process that has those sockets. Its children inherit the bitmap, and after `vfork` even share it.
static OWNER: AtomicU32 = AtomicU32::new(0);
static RANK: Mutex<Option<Rank>> = Mutex::new(None);

static ACCEPT4: RealFunction = RealFunction::new(c"accept4");
static ACCEPT: RealFunction = RealFunction::new(c"accept");

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = find_real_functions;

/// Exports a function that runs `$before` and then the real one. Gives its [`RealFunction`].
macro_rules! preceded_by {
    ($name:literal, $before:ident) => {{
        static REAL: RealFunction = RealFunction::new(c_string(concat!($name, "\0")));
        extern "C" fn hook(call: Frame) -> usize {
            $before(&call);
            REAL.get()
        }
        stand_in!($name, hook);
        &REAL
    }};
}

/// Looking a function up is not safe in a signal handler or after `vfork`, so that is done at the start.
extern "C" fn find_real_functions() {
    let functions = [
        preceded_by!("listen", before_listen),
        preceded_by!("connect", before_connect),
        preceded_by!("close", before_close),
        preceded_by!("write", before_write),
        preceded_by!("writev", before_write),
        preceded_by!("send", before_write),
        preceded_by!("sendto", before_write),
        preceded_by!("sendmsg", before_write),
        &ACCEPT,
        &ACCEPT4,
    ];
    for function in functions {
        function.get();
    }
}

fn before_listen(frame: &Frame) {
    watch_if_mpis(frame.descriptor(), frame.caller(), Rank::add_listener);
}

fn before_connect(frame: &Frame) {
    watch_if_mpis(frame.descriptor(), frame.caller(), |rank, fd| rank.add_connection(fd, false));
}

fn before_write(frame: &Frame) {
    let fd = frame.descriptor();
    if is_watched(fd) {
        with_rank(|rank| rank.update_tag(fd));
    }
}

fn before_close(frame: &Frame) {
    let fd = frame.descriptor();
    if is_watched(fd) {
        set_watched(fd, false);
        with_rank(|rank| rank.remove(fd));
    }
}

/// Passes the return address on as a fifth argument.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn accept4() {
    naked_asm!("mov r8, [rsp]", "jmp {}", sym accept4_for_caller)
}

/// Passes the return address on as a fourth argument.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn accept() {
    naked_asm!("mov rcx, [rsp]", "jmp {}", sym accept_for_caller)
}

unsafe extern "C" fn accept4_for_caller(
    listener: c_int,
    peer: *mut sockaddr,
    length: *mut socklen_t,
    flags: c_int,
    caller: usize,
) -> c_int {
    type Real = unsafe extern "C" fn(c_int, *mut sockaddr, *mut socklen_t, c_int) -> c_int;
    // SAFETY: this is the real function's signature, and the arguments are the caller's.
    let fd = unsafe { std::mem::transmute::<usize, Real>(ACCEPT4.get())(listener, peer, length, flags) };
    watch_if_mpis(fd, caller, |rank, fd| rank.add_connection(fd, true));
    fd
}

unsafe extern "C" fn accept_for_caller(
    listener: c_int,
    peer: *mut sockaddr,
    length: *mut socklen_t,
    caller: usize,
) -> c_int {
    type Real = unsafe extern "C" fn(c_int, *mut sockaddr, *mut socklen_t) -> c_int;
    // SAFETY: this is the real function's signature, and the arguments are the caller's.
    let fd = unsafe { std::mem::transmute::<usize, Real>(ACCEPT.get())(listener, peer, length) };
    watch_if_mpis(fd, caller, |rank, fd| rank.add_connection(fd, true));
    fd
}

/// The program's own sockets are left alone, so its traffic outside MPI has no tag.
fn watch_if_mpis(fd: c_int, caller: usize, add: impl FnOnce(&mut Rank, c_int)) {
    if bit_of(fd).is_none() || !sys::invisibly(|| sys::is_tcp(fd) && is_in_mpi_library(caller)) {
        return;
    }
    let this_process = std::process::id();
    let owner = OWNER.compare_exchange(0, this_process, Relaxed, Relaxed).err().unwrap_or(this_process);
    if owner == this_process {
        with_rank(|rank| add(rank, fd));
        set_watched(fd, true);
    }
}

/// Does nothing in a signal handler that has interrupted this function, such as one that calls `MPI_Abort`.
fn with_rank(work: impl FnOnce(&mut Rank)) {
    thread_local! {
        static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
    }
    if IS_INSIDE.replace(true) {
        return;
    }
    sys::invisibly(|| {
        let mut rank = RANK.lock().unwrap_or_else(PoisonError::into_inner);
        work(rank.get_or_insert_with(Rank::new));
    });
    IS_INSIDE.set(false);
}

fn bit_of(fd: c_int) -> Option<(&'static AtomicU64, u64)> {
    let fd = usize::try_from(fd).ok()?;
    Some((WATCHED.get(fd / 64)?, 1 << (fd % 64)))
}

fn is_watched(fd: c_int) -> bool {
    bit_of(fd).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0) && OWNER.load(Relaxed) == std::process::id()
}

fn set_watched(fd: c_int, is_watched: bool) {
    let Some((word, bit)) = bit_of(fd) else { return };
    if is_watched {
        word.fetch_or(bit, Relaxed);
    } else {
        word.fetch_and(!bit, Relaxed);
    }
}
