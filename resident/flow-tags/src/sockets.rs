//! Stands in for the C library's socket functions, to find the MPI library's sockets and see each write to them.
//!
//! For any other descriptor, a write or a close costs one look at a bitmap, which is safe in a signal handler.

use crate::{
    hook::Frame,
    rank::Rank,
    symbols::{RealFunction, is_in_mpi_library},
    sys,
};
use libc::{c_int, c_void, sockaddr, socklen_t};
use std::{
    arch::naked_asm,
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

static ACCEPT4: RealFunction = RealFunction::new("accept4\0");
static ACCEPT: RealFunction = RealFunction::new("accept\0");

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = find_real_functions;

/// Looking a function up is not safe in a signal handler or after `vfork`, so that is done at the start.
extern "C" fn find_real_functions() {
    let hooks = [
        stand_in!("listen", before_listen),
        stand_in!("connect", before_connect),
        stand_in!("close", before_close),
        stand_in!("write", before_write),
        stand_in!("writev", before_write),
        stand_in!("send", before_write),
        stand_in!("sendto", before_write),
        stand_in!("sendmsg", before_write),
    ];
    for real in hooks.iter().map(|hook| &hook.real).chain([&ACCEPT, &ACCEPT4]) {
        real.get();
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
    if is_watched(fd) && OWNER.load(Relaxed) == std::process::id() {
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
    let fd = unsafe { std::mem::transmute::<*mut c_void, Real>(ACCEPT4.get())(listener, peer, length, flags) };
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
    let fd = unsafe { std::mem::transmute::<*mut c_void, Real>(ACCEPT.get())(listener, peer, length) };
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

fn with_rank(work: impl FnOnce(&mut Rank)) {
    sys::invisibly(|| {
        let mut rank = RANK.lock().unwrap_or_else(PoisonError::into_inner);
        work(rank.get_or_insert_with(Rank::new));
    });
}

fn bit_of(fd: c_int) -> Option<(&'static AtomicU64, u64)> {
    let fd = usize::try_from(fd).ok()?;
    Some((WATCHED.get(fd / 64)?, 1 << (fd % 64)))
}

fn is_watched(fd: c_int) -> bool {
    bit_of(fd).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
}

fn set_watched(fd: c_int, is_watched: bool) {
    let Some((word, bit)) = bit_of(fd) else { return };
    if is_watched {
        word.fetch_or(bit, Relaxed);
    } else {
        word.fetch_and(!bit, Relaxed);
    }
}
