//! The new host's end.

use super::{Reply, Request};
use crate::listener::{Limits, Listener};
use crate::memory::staging::Staging;
use crate::secret::Secret;
use crate::secure::SecureStream;
use anyhow::{Context, Result, ensure};
use ckpt_abi::frame;
use ckpt_storage::CHUNK_BYTES;
use std::io::Read;
use std::net::TcpStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

/// Each of the old host's cores makes a connection, all at once.
const LIMITS: Limits = Limits { handshakes: 64, grace: Duration::from_secs(2), timeout: Duration::from_secs(10) };

/// Takes new connections until it is dropped.
pub struct PageReceiver {
    listener: Listener,
    pub(in crate::memory) staging: Arc<Staging>,
}

impl PageReceiver {
    pub fn listen(secret: Secret) -> Result<Self> {
        let staging = Arc::new(Staging::default());
        let shared = Arc::clone(&staging);
        let listener = Listener::open(0, secret, LIMITS, move |stream| {
            let staging = Arc::clone(&shared);
            // The sender notices that its connection has closed, and fails the move.
            let _ = thread::Builder::new().name("receive pages".into()).spawn(move || receive(stream, &staging));
        });
        Ok(Self { listener: listener.context("cannot listen for the job's memory")?, staging })
    }

    pub fn port(&self) -> u16 {
        self.listener.port()
    }
}

fn receive(mut stream: SecureStream<TcpStream>, staging: &Staging) -> Result<()> {
    stream.socket.set_nodelay(true)?;
    let mut bytes = vec![0; CHUNK_BYTES];
    let mut reply: Reply = Ok(());
    while let Some(request) = frame::read(&mut stream)? {
        match request {
            Request::Piece { pid, address, length } => {
                ensure!(length <= CHUNK_BYTES - address as usize % CHUNK_BYTES, "a piece is too long");
                stream.read_exact(&mut bytes[..length])?;
                let write = |()| staging.write(pid, address, &bytes[..length]).map_err(|error| format!("{error:#}"));
                reply = reply.and_then(write);
            }
            Request::Confirm => frame::write(&mut stream, &reply)?,
        }
    }
    Ok(())
}
