//! Unix connections to something outside the job, such as the host's sssd or a licence daemon.
//!
//! CRIU dumps half of such a connection only if it is named beforehand.

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use socket2::{Domain, Socket, Type};
use std::io;

/// Who has the other end of such a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OuterPeer {
    Stranger,
    /// The stand-in libfabric connects to its proxy, and does so again after a restart.
    Proxy,
}

/// Returns `None` unless `socket` is such a connection.
pub fn outer_peer(socket: &Socket) -> io::Result<Option<OuterPeer>> {
    if socket.domain()? != Domain::UNIX || socket.r#type()? == Type::DGRAM || socket.peer_addr().is_err() {
        return Ok(None);
    }
    // A process outside the sandbox has no pid in it.
    Ok(match getsockopt(socket, PeerCredentials)?.pid() {
        0 => Some(OuterPeer::Stranger),
        1 => Some(OuterPeer::Proxy),
        _ => None,
    })
}

/// The name of the socket in CRIU's `external` option.
pub fn external_name(inode: u64) -> String {
    format!("unix[{inode}]")
}
