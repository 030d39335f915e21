//! The program's disposition for SIGTERM is kept as the stand-in's.
//!
//! Ignoring is ignoring, and so lasts through `exec`. A handler is reached through [`relay`], and
//! the default through [`die`].

use super::{STAND_IN, is_on, is_shielded, outward};
use libc::{SA_RESETHAND, SA_SIGINFO, SIG_DFL, SIG_ERR, SIG_IGN, SIGTERM, c_int, c_void, sighandler_t, siginfo_t};
use std::{
    mem,
    ptr::{null, null_mut},
    sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst},
};

/// Valid while the stand-in's handler is [`relay`].
static HANDLER: AtomicUsize = AtomicUsize::new(SIG_DFL);
static FLAGS: AtomicI32 = AtomicI32::new(0);

pub fn real_sigaction() -> unsafe extern "C" fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int {
    next!(sigaction: fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int)
}

pub fn real_signal() -> unsafe extern "C" fn(c_int, sighandler_t) -> sighandler_t {
    next!(signal: fn(c_int, sighandler_t) -> sighandler_t)
}

/// Done in each new program: `exec` has reset the stand-in, and `posix_spawn` may have reset SIGTERM.
pub fn raise_shield() {
    // SAFETY: ignoring runs no code.
    unsafe { real_signal()(SIGTERM, SIG_IGN) };
    if current().sa_sigaction == SIG_DFL {
        install(action(SIG_DFL, 0));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
    if !is_shielded(signal) {
        // A program that sets every signal in a loop must leave the stand-in alone.
        let new = if signal == STAND_IN && is_on() { null() } else { new };
        // SAFETY: the caller's own arguments.
        return unsafe { real_sigaction()(signal, new, old) };
    }
    let before = current();
    // SAFETY: each is null or valid. They may be the same, so `new` is read first.
    unsafe {
        new.as_ref().copied().into_iter().for_each(install);
        old.as_mut().into_iter().for_each(|old| *old = before);
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    // SAFETY: the caller's own arguments.
    replace(signal, handler, libc::SA_RESTART).unwrap_or_else(|| unsafe { real_signal()(signal, handler) })
}

/// What `signal` is compiled to in strict ISO C.
#[unsafe(no_mangle)]
unsafe extern "C" fn __sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    replace(signal, handler, SA_RESETHAND | libc::SA_NODEFER).unwrap_or_else(|| {
        // SAFETY: the caller's own arguments.
        unsafe { next!(__sysv_signal: fn(c_int, sighandler_t) -> sighandler_t)(signal, handler) }
    })
}

/// Sets a handler and returns the old one, or `None` if the signal is no business of the shield's.
fn replace(signal: c_int, handler: sighandler_t, flags: c_int) -> Option<sighandler_t> {
    if outward(signal) != STAND_IN || !is_on() || handler == SIG_ERR {
        return None;
    }
    let mut old = action(SIG_DFL, 0);
    // SAFETY: both are valid.
    unsafe { sigaction(signal, &action(handler, flags), &mut old) };
    Some(old.sa_sigaction)
}

fn action(handler: sighandler_t, flags: c_int) -> libc::sigaction {
    // SAFETY: all zeros is a valid action, with an empty mask.
    libc::sigaction { sa_sigaction: handler, sa_flags: flags, ..unsafe { mem::zeroed() } }
}

/// The disposition that the program believes SIGTERM to have.
fn current() -> libc::sigaction {
    let mut found = action(SIG_DFL, 0);
    // SAFETY: `found` is valid.
    unsafe { real_sigaction()(STAND_IN, null(), &mut found) };
    if found.sa_sigaction == relay as *const () as usize {
        (found.sa_sigaction, found.sa_flags) = (HANDLER.load(SeqCst), FLAGS.load(SeqCst));
    } else if found.sa_sigaction == die as *const () as usize {
        found.sa_sigaction = SIG_DFL;
    }
    found
}

fn install(mut wanted: libc::sigaction) {
    match wanted.sa_sigaction {
        SIG_IGN => {}
        SIG_DFL => wanted = action(die as *const () as usize, 0),
        handler => {
            HANDLER.store(handler, SeqCst);
            FLAGS.store(wanted.sa_flags, SeqCst);
            wanted.sa_sigaction = relay as *const () as usize;
            wanted.sa_flags = wanted.sa_flags & !SA_RESETHAND | SA_SIGINFO;
        }
    }
    // SAFETY: `wanted` is valid, and its handler is one of the two below.
    unsafe { real_sigaction()(STAND_IN, &wanted, null_mut()) };
}

extern "C" fn relay(_: c_int, details: &mut siginfo_t, context: *mut c_void) {
    type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);
    // SAFETY: the program gave it as a handler, and on x86-64 one that takes fewer arguments ignores the rest.
    let handler = unsafe { mem::transmute::<usize, Handler>(HANDLER.load(SeqCst)) };
    if FLAGS.load(SeqCst) & SA_RESETHAND != 0 {
        install(action(SIG_DFL, 0));
    }
    details.si_signo = SIGTERM;
    handler(SIGTERM, details, context);
}

/// Dies of the real SIGTERM, so that the parent is told the right signal.
extern "C" fn die(_: c_int) {
    // SAFETY: all of these are safe in a handler, and an all-zero set is empty.
    unsafe {
        real_signal()(SIGTERM, SIG_DFL);
        super::senders::real_raise()(SIGTERM);
        libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), null_mut());
    }
}
