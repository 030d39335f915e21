//! How the two ends of a connection learn each other's rank, which a collective call does not say.
//!
//! Beside each of the MPI library's listeners there is a UDP socket with the same address. The end that has
//! connected sends an introduction there, and gets one back. Nobody waits for either.

use ckpt_abi::flow::{INTRODUCTION_MAGIC, JobKey};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

/// A name for a connection that both ends can work out from its known addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionName {
    connector: Ipv6Addr,
    connector_port: u16,
    listener_port: u16,
}

impl ConnectionName {
    pub fn new(connector: SocketAddr, listener: SocketAddr) -> Self {
        let ip = match connector.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { connector: ip, connector_port: connector.port(), listener_port: listener.port() }
    }
}

/// Says which rank the sender is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Introduction {
    pub connection: ConnectionName,
    /// The rank, as a tag holds it.
    pub rank: u16,
    /// The connector's descriptor, which a reply repeats. Connections to several hosts may have the same name.
    pub fd: i32,
}

impl Introduction {
    pub fn to_bytes(self, key: &JobKey) -> Vec<u8> {
        let ConnectionName { connector, connector_port, listener_port } = self.connection;
        let numbers = [connector_port, listener_port, self.rank].map(u16::to_be_bytes);
        [&INTRODUCTION_MAGIC[..], key, &connector.octets(), numbers.as_flattened(), &self.fd.to_be_bytes()].concat()
    }

    /// Returns `None` for anything but an introduction from a rank of the same job.
    pub fn from_bytes(bytes: &[u8], key: &JobKey) -> Option<Self> {
        let (connector, rest) =
            bytes.strip_prefix(&INTRODUCTION_MAGIC)?.strip_prefix(key)?.split_first_chunk::<16>()?;
        let (connector_port, rest) = rest.split_first_chunk()?;
        let (listener_port, rest) = rest.split_first_chunk()?;
        let (rank, fd) = rest.split_first_chunk()?;
        let connection = ConnectionName {
            connector: Ipv6Addr::from(*connector),
            connector_port: u16::from_be_bytes(*connector_port),
            listener_port: u16::from_be_bytes(*listener_port),
        };
        Some(Self { connection, rank: u16::from_be_bytes(*rank), fd: i32::from_be_bytes(fd.try_into().ok()?) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_introduction_is_read_only_whole_and_with_its_key(
            connector: SocketAddr, listener: SocketAddr, rank: u16, fd: i32, key: JobKey, cut in 0..50usize,
        ) {
            let introduction = Introduction { connection: ConnectionName::new(connector, listener), rank, fd };
            let bytes = introduction.to_bytes(&key);
            prop_assert_eq!(Introduction::from_bytes(&bytes, &key), Some(introduction));
            prop_assert_eq!(Introduction::from_bytes(&bytes[..cut], &key), None);
            prop_assert_eq!(Introduction::from_bytes(&bytes, &key.map(|byte| !byte)), None);
        }
    }
}
