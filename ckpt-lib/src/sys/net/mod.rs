//! Raw calls on sockets and network interfaces.

mod datagrams;
pub mod diag;
pub mod interfaces;
mod socket;

pub use datagrams::{MAX_DATAGRAM_BYTES, peek_datagrams};
pub use socket::{AddressPair, Received, SO_BUF_LOCK, SocketExt, TcpState, poll_once, receive_fd, tcp_socket_for};
