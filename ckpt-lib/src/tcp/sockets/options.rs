//! Socket options that CRIU loses, or that we change during a round.

use crate::sys::net::{SO_BUF_LOCK, SocketExt};
use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP, c_int};
use serde_bytes::ByteBuf;
use socket2::Socket;

/// The level and name of each option that is saved.
const SAVED_OPTIONS: [(c_int, c_int); 18] = [
    (SOL_SOCKET, libc::SO_REUSEADDR),
    (SOL_SOCKET, libc::SO_REUSEPORT),
    (SOL_SOCKET, libc::SO_RCVLOWAT),
    (SOL_SOCKET, libc::SO_ZEROCOPY),
    (SOL_SOCKET, SO_BUF_LOCK),
    (SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT),
    (SOL_IP, libc::IP_MTU_DISCOVER),
    (SOL_IP, libc::IP_RECVERR),
    (SOL_IPV6, libc::IPV6_RECVERR),
    (SOL_IPV6, libc::IPV6_TCLASS),
    (SOL_TCP, libc::TCP_NODELAY),
    (SOL_TCP, libc::TCP_CONGESTION),
    (SOL_TCP, libc::TCP_DEFER_ACCEPT),
    (SOL_TCP, libc::TCP_FASTOPEN),
    (SOL_TCP, libc::TCP_LINGER2),
    (SOL_TCP, libc::TCP_NOTSENT_LOWAT),
    (SOL_TCP, libc::TCP_SYNCNT),
    (SOL_TCP, libc::TCP_USER_TIMEOUT),
];

/// The level, name and value of each saved option that a socket has.
#[derive(Clone, Debug, Default)]
pub struct SocketOptions(pub Vec<(c_int, c_int, ByteBuf)>);

impl SocketOptions {
    pub fn of(socket: &Socket) -> Self {
        Self(
            SAVED_OPTIONS.iter().filter_map(|&(level, name)| Some((level, name, read(socket, level, name)?))).collect(),
        )
    }

    /// Whether an integer option at the socket level was on.
    pub fn is_enabled(&self, wanted: c_int) -> bool {
        let saved = self.0.iter().find(|&&(level, name, _)| level == SOL_SOCKET && name == wanted);
        saved.is_some_and(|(_, _, value)| value.iter().any(|&byte| byte != 0))
    }

    /// Sets the options on `socket`.
    /// A value that this host refuses, such as a congestion control that it lacks, keeps its default.
    pub fn apply_to(&self, socket: &Socket) {
        for (level, name, value) in &self.0 {
            if read(socket, *level, *name).as_ref() != Some(value)
                && let Err(error) = socket.set_option(*level, *name, value)
            {
                tracing::debug!("cannot put socket option {level}:{name} back: {error}");
            }
        }
    }
}

fn read(socket: &Socket, level: c_int, name: c_int) -> Option<ByteBuf> {
    let mut value = [0; 16];
    let length = socket.option(level, name, &mut value).ok()?;
    Some(ByteBuf::from(&value[..length]))
}
