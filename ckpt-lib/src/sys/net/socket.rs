//! System calls on sockets, beyond those that `socket2` has.
//!
//! A descriptor that is borrowed from the job shares `O_NONBLOCK` with the job's own. So reads and
//! writes use `MSG_DONTWAIT`, and `connect` puts the flag back.

use super::interfaces;
use ckpt_abi::addresses::{canonical, for_family};
use libc::c_int;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};
use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd},
    time::Duration,
};

/// The option that says whether the program has fixed the buffer sizes. It came with Linux 5.15.
pub const SO_BUF_LOCK: c_int = 72;

/// Takes the descriptor out of the message that waits on a Unix socket.
pub fn receive_fd(socket: &impl AsRawFd) -> io::Result<OwnedFd> {
    let mut control = nix::cmsg_space!(RawFd);
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut [], Some(&mut control), flags)?;
    match message.cmsgs()?.next() {
        // SAFETY: the descriptor is new, and ours alone.
        Some(ControlMessageOwned::ScmRights(fds)) if !fds.is_empty() => Ok(unsafe { OwnedFd::from_raw_fd(fds[0]) }),
        _ => Err(io::Error::other("no descriptor has come")),
    }
}

/// The two addresses of a connection, as one end sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AddressPair {
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl AddressPair {
    /// Returns the pair as the other end sees it.
    pub fn reversed(self) -> Self {
        Self { local: self.peer, peer: self.local }
    }
}

/// The kernel's TCP states, as far as we tell them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TcpState {
    Connecting,
    Established,
    /// Our sending half is closed.
    FinSent,
    /// The peer's sending half is closed.
    FinReceived,
    /// Both halves are closed, but the peer has yet to acknowledge all that we sent.
    Closing,
    Closed,
    Listening,
}

impl TcpState {
    /// Converts a number from the kernel's `tcp_states.h`.
    pub(super) fn from_kernel(state: u8) -> Self {
        match state {
            1 => Self::Established,
            2 | 3 | 12 => Self::Connecting,
            4 | 5 => Self::FinSent,
            8 => Self::FinReceived,
            9 | 11 => Self::Closing,
            10 => Self::Listening,
            _ => Self::Closed,
        }
    }

    /// Whether it is certain that no more bytes will arrive.
    pub fn input_ended(self) -> bool {
        matches!(self, Self::FinReceived | Self::Closing | Self::Closed)
    }
}

/// What one read found.
pub enum Received {
    Bytes(usize),
    WouldBlock,
    EndOfFile,
    /// The connection was reset, or has failed in another way.
    Reset,
}

/// Our additions to [`Socket`].
pub trait SocketExt {
    /// Reads an option into `value`, and returns its length.
    fn option(&self, level: c_int, name: c_int, value: &mut [u8]) -> io::Result<usize>;
    fn set_option(&self, level: c_int, name: c_int, value: &[u8]) -> io::Result<()>;
    fn set_int_option(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()>;
    fn is_ipv6(&self) -> io::Result<bool>;
    fn tcp_state(&self) -> io::Result<TcpState>;
    /// Returns the length of a listener's accept queue, and its backlog.
    fn accept_queue(&self) -> io::Result<(c_int, c_int)>;
    /// Returns the local address, never in its IPv6-mapped form.
    fn local_address(&self) -> io::Result<SocketAddr>;
    /// Returns both addresses. Unlike `getpeername`, it works while connecting and after the connection has ended.
    fn addresses(&self) -> io::Result<Option<AddressPair>>;
    /// Polls the socket without waiting.
    fn ready_events(&self, wanted: PollFlags) -> io::Result<PollFlags>;
    /// Counts the bytes that wait to be read.
    fn unread_bytes(&self) -> io::Result<usize>;
    /// Counts the bytes that the peer has not acknowledged.
    fn unacknowledged_bytes(&self) -> io::Result<usize>;
    /// Appends up to `limit` bytes to `buffer`, without waiting.
    fn read_some(&self, buffer: &mut Vec<u8>, limit: usize, flags: c_int) -> Received;
    /// Writes as much as fits without waiting, which may be nothing.
    fn write_some(&self, bytes: &[u8]) -> io::Result<usize>;
    /// Binds the socket. An IPv6 socket can be given an IPv4 address.
    fn bind_to(&self, address: SocketAddr) -> io::Result<()>;
    /// Sends the SYN. The kernel goes on thinking that a `connect` is under way, so one that the
    /// freeze interrupted returns success when it is restarted, and not `EISCONN`.
    fn start_connect(&self, address: SocketAddr) -> io::Result<()>;
    /// Sends one datagram without waiting.
    fn send_datagram(&self, bytes: &[u8], to: SocketAddr) -> io::Result<()>;
    /// Ends the connection in place, so that descriptors and epoll sets stay valid.
    fn disconnect(&self) -> io::Result<()>;
}

impl SocketExt for Socket {
    fn option(&self, level: c_int, name: c_int, value: &mut [u8]) -> io::Result<usize> {
        let mut length = value.len() as libc::socklen_t;
        // SAFETY: the kernel writes at most `length` bytes, which is the size of `value`.
        check(unsafe { libc::getsockopt(self.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut length) })?;
        Ok(length as usize)
    }

    fn set_option(&self, level: c_int, name: c_int, value: &[u8]) -> io::Result<()> {
        let length = value.len() as libc::socklen_t;
        // SAFETY: the kernel reads at most `length` bytes, which is the size of `value`.
        check(unsafe { libc::setsockopt(self.as_raw_fd(), level, name, value.as_ptr().cast(), length) })
    }

    fn set_int_option(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        self.set_option(level, name, &value.to_ne_bytes())
    }

    fn is_ipv6(&self) -> io::Result<bool> {
        Ok(self.domain()? == Domain::IPV6)
    }

    fn tcp_state(&self) -> io::Result<TcpState> {
        let mut info = [0];
        self.option(libc::SOL_TCP, libc::TCP_INFO, &mut info)?;
        Ok(TcpState::from_kernel(info[0]))
    }

    fn accept_queue(&self) -> io::Result<(c_int, c_int)> {
        // A listener reports them in `tcpi_unacked` and `tcpi_sacked`, which end at byte 32.
        let mut info = [0; 32];
        self.option(libc::SOL_TCP, libc::TCP_INFO, &mut info)?;
        let field = |at: usize| c_int::from_ne_bytes([info[at], info[at + 1], info[at + 2], info[at + 3]]);
        Ok((field(24), field(28)))
    }

    fn local_address(&self) -> io::Result<SocketAddr> {
        canonical_address(&self.local_addr()?)
    }

    fn addresses(&self) -> io::Result<Option<AddressPair>> {
        // SO_PEERNAME refuses a buffer that is longer than the address.
        let length = if self.is_ipv6()? { size_of::<libc::sockaddr_in6>() } else { size_of::<libc::sockaddr_in>() };
        let mut storage = SockAddrStorage::zeroed();
        // SAFETY: the storage is initialised, and at least as large and as aligned as these bytes.
        let bytes = unsafe { storage.view_as::<[u8; size_of::<libc::sockaddr_in6>()]>() };
        match self.option(libc::SOL_SOCKET, libc::SO_PEERNAME, &mut bytes[..length]) {
            Err(error) if error.raw_os_error() == Some(libc::ENOTCONN) => return Ok(None),
            result => result?,
        };
        // SAFETY: the kernel has written an address of that length.
        let peer = unsafe { SockAddr::new(storage, length as libc::socklen_t) };
        Ok(Some(AddressPair { local: self.local_address()?, peer: canonical_address(&peer)? }))
    }

    fn ready_events(&self, wanted: PollFlags) -> io::Result<PollFlags> {
        let mut polled = libc::pollfd { fd: self.as_raw_fd(), events: wanted.bits(), revents: 0 };
        // SAFETY: there is one entry, as stated. (nix would drop the answer on seeing POLLRDHUP.)
        check(unsafe { libc::poll(&mut polled, 1, 0) })?;
        Ok(PollFlags::from_bits_retain(polled.revents))
    }

    fn unread_bytes(&self) -> io::Result<usize> {
        queue_length(self, libc::FIONREAD)
    }

    fn unacknowledged_bytes(&self) -> io::Result<usize> {
        queue_length(self, libc::TIOCOUTQ)
    }

    fn read_some(&self, buffer: &mut Vec<u8>, limit: usize, flags: c_int) -> Received {
        buffer.reserve(limit);
        match self.recv_with_flags(&mut buffer.spare_capacity_mut()[..limit], flags | libc::MSG_DONTWAIT) {
            Ok(0) => Received::EndOfFile,
            Ok(count) => {
                // SAFETY: `recv` has initialised that many bytes of the spare capacity.
                unsafe { buffer.set_len(buffer.len() + count) };
                Received::Bytes(count)
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Received::WouldBlock,
            Err(_) => Received::Reset,
        }
    }

    fn write_some(&self, bytes: &[u8]) -> io::Result<usize> {
        match self.send_with_flags(bytes, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
            result => result,
        }
    }

    fn bind_to(&self, address: SocketAddr) -> io::Result<()> {
        self.bind(&address_for_socket(self, address)?)
    }

    fn start_connect(&self, address: SocketAddr) -> io::Result<()> {
        let address = address_for_socket(self, address)?;
        let was_nonblocking = self.nonblocking()?;
        self.set_nonblocking(true)?;
        let result = self.connect(&address);
        self.set_nonblocking(was_nonblocking)?;
        match result {
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
            result => result,
        }
    }

    fn send_datagram(&self, bytes: &[u8], to: SocketAddr) -> io::Result<()> {
        self.send_to_with_flags(bytes, &address_for_socket(self, to)?, libc::MSG_DONTWAIT).map(drop)
    }

    fn disconnect(&self) -> io::Result<()> {
        let unspecified = libc::sockaddr { sa_family: libc::AF_UNSPEC as libc::sa_family_t, sa_data: [0; 14] };
        // SAFETY: the length is that of the address.
        check(unsafe { libc::connect(self.as_raw_fd(), &unspecified, size_of_val(&unspecified) as libc::socklen_t) })?;
        // The job must not see the error that this leaves on the socket.
        self.take_error()?;
        Ok(())
    }
}

/// Makes a TCP socket of the family of `ip`, with `TCP_NODELAY`.
pub fn tcp_socket_for(ip: IpAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(SocketAddr::new(ip, 0)), Type::STREAM, None)?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

/// Waits until a socket has one of its wanted events or has failed, and says for each whether it has.
///
/// This is how a step waits on the job's sockets. Unlike an epoll registration, which outlives a
/// borrowed descriptor, it leaves nothing behind on them. A thread that only serves sockets uses mio.
pub fn poll_once<'a>(
    sockets: impl IntoIterator<Item = (&'a Socket, PollFlags)>,
    timeout: Duration,
) -> io::Result<Vec<bool>> {
    let mut polled: Vec<_> = sockets.into_iter().map(|(socket, wanted)| PollFd::new(socket.as_fd(), wanted)).collect();
    let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
    match poll(&mut polled, timeout) {
        Ok(_) | Err(nix::Error::EINTR) => Ok(polled.iter().map(|entry| entry.any().unwrap_or(true)).collect()),
        Err(error) => Err(error.into()),
    }
}

/// Puts `address` in the form that `socket` takes. It clears `IPV6_V6ONLY` if that stands in the way.
fn address_for_socket(socket: &Socket, address: SocketAddr) -> io::Result<SockAddr> {
    let ipv6 = socket.is_ipv6()?;
    if ipv6 && address.is_ipv4() && socket.only_v6()? {
        socket.set_only_v6(false)?;
    }
    let mut usable = for_family(address, ipv6);
    if let SocketAddr::V6(usable) = &mut usable {
        usable.set_scope_id(interfaces::scope_id(address.ip()));
    }
    Ok(usable.into())
}

fn canonical_address(address: &SockAddr) -> io::Result<SocketAddr> {
    address.as_socket().map(canonical).ok_or_else(|| io::Error::from_raw_os_error(libc::EAFNOSUPPORT))
}

fn queue_length(socket: &Socket, request: libc::Ioctl) -> io::Result<usize> {
    let mut length: c_int = 0;
    // SAFETY: both requests that we make write one int.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), request, &mut length) })?;
    Ok(length as usize)
}

fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
