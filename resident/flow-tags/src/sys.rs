//! Raw calls on the MPI library's sockets.
//!
//! A *known* address is the one that the job sees, which dates from its first launch. A *real* one is the kernel's.

use libc::{c_int, c_long};
use socket2::{Protocol, SockAddr, SockRef};
use std::{
    io,
    net::SocketAddr,
    os::fd::{AsRawFd, BorrowedFd, RawFd},
    time::Duration,
};

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old_state: *mut c_int) -> c_int;
}

/// Runs `work` so that it leaves `errno` as it was, and cannot be cancelled while it holds a lock.
pub fn invisibly<T>(work: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    let mut cancel_state = 0;
    // SAFETY: both calls change only this thread's own state.
    let errno = unsafe {
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancel_state);
        *libc::__errno_location()
    };
    let result = work();
    // SAFETY: as above.
    unsafe {
        pthread_setcancelstate(cancel_state, &mut 0);
        *libc::__errno_location() = errno;
    }
    result
}

/// Lends `fd` as a socket. If it is none, the calls on it fail.
pub fn with_socket<T>(fd: RawFd, work: impl FnOnce(SockRef) -> T) -> T {
    // SAFETY: the hooks pass on only descriptors that are not negative, and that their caller is using.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    work(SockRef::from(&fd))
}

pub fn is_tcp(fd: RawFd) -> bool {
    with_socket(fd, |socket| socket.protocol().is_ok_and(|protocol| protocol == Some(Protocol::TCP)))
}

pub fn known_local_address(fd: RawFd) -> Option<SocketAddr> {
    canonical(with_socket(fd, |socket| socket.local_addr()))
}

pub fn known_peer_address(fd: RawFd) -> Option<SocketAddr> {
    canonical(with_socket(fd, |socket| socket.peer_addr()))
}

pub fn real_local_address(fd: RawFd) -> Option<SocketAddr> {
    real_address(libc::SYS_getsockname, fd)
}

pub fn real_peer_address(fd: RawFd) -> Option<SocketAddr> {
    real_address(libc::SYS_getpeername, fd)
}

/// The system call gets past the preloaded library, which translates addresses.
fn real_address(call: c_long, fd: RawFd) -> Option<SocketAddr> {
    // SAFETY: both calls fill in an address and its length.
    let filled = unsafe { SockAddr::try_init(|address, length| check(libc::syscall(call, fd, address, length))) };
    canonical(filled.map(|((), address)| address))
}

fn canonical(address: io::Result<SockAddr>) -> Option<SocketAddr> {
    let mut address = address.ok()?.as_socket()?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}

/// Counts the bytes that a TCP socket has taken and not yet sent.
pub fn unsent_bytes(fd: RawFd) -> u32 {
    let mut count: u32 = 0;
    // SAFETY: the request writes one integer.
    unsafe { libc::ioctl(fd, libc::SIOCOUTQNSD as _, &mut count) };
    count
}

/// Has a UDP socket report the packets that this host drops on their way out.
pub fn report_drops(socket: &impl AsRawFd, is_ipv6: bool) -> io::Result<()> {
    let (level, name) = if is_ipv6 { (libc::SOL_IPV6, libc::IPV6_RECVERR) } else { (libc::SOL_IP, libc::IP_RECVERR) };
    let on: c_int = 1;
    // SAFETY: the option is an integer.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const on).cast(), 4) };
    check(result.into())
}

/// Reads the wall clock, roughly and cheaply. Unlike a job's monotonic clocks, it shows the time that a restart took.
pub fn wall_clock() -> Duration {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_REALTIME_COARSE, &mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

fn check(result: c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
