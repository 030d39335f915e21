//! Connecting to another proxy's port, for bulk data. The connections are encrypted.

use ckpt_lib::{
    secret::Secret,
    secure::{self, SecureStream},
    tcp::Contact,
    traffic_class,
};
use std::{
    io,
    net::{SocketAddr, TcpStream},
    time::Duration,
};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A port of another proxy's.
#[derive(Clone, Debug)]
pub struct PeerPort {
    addresses: Vec<SocketAddr>,
    secret: Secret,
    /// The timeout of each read and write.
    timeout: Duration,
}

impl PeerPort {
    pub fn new(own: &Contact, other: &Contact, port: u16, secret: &Secret, timeout: Duration) -> Self {
        let addresses = other.addresses_from(own).into_iter().map(|ip| SocketAddr::new(ip, port)).collect();
        Self { addresses, secret: secret.clone(), timeout }
    }

    /// Tries the host's addresses in turn. If all fail, the error is the last one's.
    pub fn connect(&self) -> io::Result<SecureStream<TcpStream>> {
        let mut failure = io::Error::other("the host has no address of its own");
        for address in &self.addresses {
            match self.connect_to(address) {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    fn connect_to(&self, address: &SocketAddr) -> io::Result<SecureStream<TcpStream>> {
        let stream = TcpStream::connect_timeout(address, CONNECT_TIMEOUT.min(self.timeout))?;
        stream.set_nodelay(true)?;
        traffic_class::apply(&stream);
        stream.set_read_timeout(Some(self.timeout))?;
        stream.set_write_timeout(Some(self.timeout))?;
        secure::call(stream, &self.secret)
    }
}
