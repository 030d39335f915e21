//! Puts a tag on a connection: through the host's tagger if there is one, and otherwise in the DSCP bits.

use crate::sys;
use ckpt_abi::flow::{Declaration, Primitive, Tag};
use socket2::{Domain, Socket, Type};
use std::{
    fs, io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    os::fd::RawFd,
    time::Duration,
};

/// A connection that has met no tagger looks for one again after this long.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// What the kernel knows a connection by. A restart or a move changes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KernelIdentity {
    cookie: u64,
    local: IpAddr,
    /// The peer's real address, with the port for declarations.
    peer: SocketAddr,
}

impl KernelIdentity {
    /// Returns `None` for a socket that is not connected.
    pub fn of(fd: RawFd) -> Option<Self> {
        let mut peer = sys::real_peer_address(fd)?;
        peer.set_port(Declaration::PORT);
        let cookie = sys::with_socket(fd, |socket| socket.cookie()).ok()?;
        Some(Self { cookie, local: sys::real_local_address(fd)?.ip(), peer })
    }

    pub fn leaves_the_host(&self) -> bool {
        !self.peer.ip().is_loopback() && self.peer.ip() != self.local
    }

    /// The peer's real address, with another port.
    pub fn peer_at(&self, port: u16) -> SocketAddr {
        let mut address = self.peer;
        address.set_port(port);
        address
    }

    /// A tag would take the place of the router's address, which the switches could not put back. IPv4 has
    /// `MSG_DONTROUTE` to tell. The list comes from the kernel, since a job's `getifaddrs` gives known addresses.
    fn is_behind_ipv6_router(&self) -> bool {
        let (IpAddr::V6(local), IpAddr::V6(peer)) = (self.local, self.peer.ip()) else { return false };
        !is_in_subnet(peer, local, &fs::read_to_string("/proc/net/if_inet6").unwrap_or_default())
    }
}

/// Each line of `addresses` has an address, an interface's index and a prefix length, all in hexadecimal.
fn is_in_subnet(peer: Ipv6Addr, local: Ipv6Addr, addresses: &str) -> bool {
    let line = addresses.lines().find(|line| line.starts_with(&format!("{:032x}", local.to_bits())));
    let prefix_length = line.and_then(|line| u32::from_str_radix(line.split_whitespace().nth(2)?, 16).ok());
    prefix_length.is_some_and(|length| (peer.to_bits() ^ local.to_bits()).leading_zeros() >= length)
}

/// The sockets from which a process sends declarations, for IPv4 and for IPv6.
#[derive(Default)]
pub struct TaggerLink([Option<Socket>; 2]);

impl TaggerLink {
    /// Returns whether a tagger has taken the declaration.
    fn declare(&mut self, declaration: Declaration, peer: SocketAddr) -> bool {
        let slot = &mut self.0[usize::from(peer.is_ipv6())];
        let Some(socket) = slot.take().or_else(|| open(peer).ok()) else { return false };
        let flags = libc::MSG_DONTROUTE | libc::MSG_DONTWAIT;
        let sent = socket.send_to_with_flags(&declaration.to_bytes(), &peer.into(), flags);
        let is_taken = sent.is_err_and(|error| error.raw_os_error() == Some(libc::ENOBUFS));
        // A datagram that has left is answered by an ICMP error, which would fail the socket's next send.
        *slot = Some(socket).filter(|_| is_taken);
        is_taken
    }
}

fn open(peer: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(peer), Type::DGRAM, None)?;
    sys::report_drops(&socket, peer.is_ipv6())?;
    Ok(socket)
}

/// How one connection is marked.
#[derive(Default)]
pub struct Marker {
    /// When a declaration last met no tagger.
    refused_at: Option<Duration>,
    is_behind_router: bool,
    /// Whether the socket's DSCP bits are set.
    has_dscp: bool,
}

impl Marker {
    /// Starts afresh, for a connection that is new to the kernel.
    pub fn reset(&mut self, identity: &KernelIdentity) {
        self.refused_at = None;
        self.is_behind_router = identity.is_behind_ipv6_router();
    }

    pub fn mark(&mut self, fd: RawFd, identity: &KernelIdentity, tag: Tag, link: &mut TaggerLink, now: Duration) {
        let may_have_tagger = self.refused_at.is_none_or(|then| now.abs_diff(then) >= RETRY_INTERVAL);
        if may_have_tagger && !self.is_behind_router {
            let declaration = Declaration { cookie: identity.cookie, unsent: sys::unsent_bytes(fd), tag };
            if link.declare(declaration, identity.peer) {
                self.refused_at = None;
                return self.set_dscp(fd, identity, None);
            }
            self.refused_at = Some(now);
        }
        self.set_dscp(fd, identity, Some(tag.primitive));
    }

    fn set_dscp(&mut self, fd: RawFd, identity: &KernelIdentity, primitive: Option<Primitive>) {
        // Set bits are set again, since an older CRIU does not restore them.
        if !self.has_dscp && primitive.is_none() {
            return;
        }
        self.has_dscp = primitive.is_some();
        let class = primitive.map_or(0, Primitive::traffic_class).into();
        // If this fails, the connection's packets take the route of untagged ones.
        let _ = sys::with_socket(fd, |socket| match identity.peer {
            SocketAddr::V4(_) => socket.set_tos_v4(class),
            SocketAddr::V6(_) => socket.set_tclass_v6(class),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subnet_is_as_long_as_the_kernel_says() {
        let addresses = "fd77000000000000000000000001000b 02 70 00 82     eth0\n";
        let is_near = |peer: &str| is_in_subnet(peer.parse().unwrap(), "fd77::1:b".parse().unwrap(), addresses);
        assert_eq!(["fd77::1:ffff", "fd77::2:b"].map(is_near), [true, false]);
    }
}
