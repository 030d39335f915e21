//! The launcher's ports: one for its proxies, and one for commands such as `ckpt checkpoint`.

use super::connection::{Connection, read_frame};
use crate::protocol::message::Callback;
use anyhow::{Context, Result};
use ckpt_lib::{
    listener::{Limits, Listener},
    secret::Secret,
    secure::SecureStream,
};
use serde::de::DeserializeOwned;
use std::{io, ops::RangeInclusive, time::Duration};
use tokio::{net::TcpStream, runtime::Handle, time::timeout};

const LIMITS: Limits = Limits { handshakes: 256, grace: Duration::from_millis(250), timeout: Duration::from_secs(10) };
/// A caller that has proved the secret gets this long to say what it wants.
const FIRST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(10);

/// A listening port with its secret. Dropping it closes the port.
#[derive(Debug)]
pub struct Port {
    listener: Listener,
    secret: Secret,
}

impl Port {
    /// Listens on every address, on a port of `range` if there is one.
    /// `serve` runs as a task for each caller that has proved the secret and sent a first message.
    pub fn open<M, F>(
        range: Option<RangeInclusive<u16>>,
        secret: Secret,
        serve: impl FnOnce(M, Connection) -> F + Clone + Send + Sync + 'static,
    ) -> Result<Self>
    where
        M: DeserializeOwned + Send,
        F: Future<Output = ()> + Send,
    {
        let runtime = Handle::current();
        let on_admitted = move |stream| {
            let serve = serve.clone();
            runtime.spawn(async move {
                if let Ok(Ok((message, stream))) = timeout(FIRST_MESSAGE_TIMEOUT, first_message(stream)).await {
                    serve(message, stream).await;
                }
            });
        };
        let listen = |number| Listener::open(number, secret.clone(), LIMITS, on_admitted.clone());
        let listener = match range {
            None => listen(0).context("cannot open a control port")?,
            Some(range) => range.clone().find_map(|number| listen(number).ok()).with_context(|| {
                format!("no port from {} to {} is free; widen MPIEXEC_PORT_RANGE", range.start(), range.end())
            })?,
        };
        Ok(Self { listener, secret })
    }

    pub fn number(&self) -> u16 {
        self.listener.port()
    }

    pub fn callback(&self) -> Callback {
        Callback { port: self.number(), secret: self.secret.clone() }
    }

    pub fn secret(&self) -> &Secret {
        &self.secret
    }
}

async fn first_message<M: DeserializeOwned>(stream: SecureStream<std::net::TcpStream>) -> io::Result<(M, Connection)> {
    let SecureStream { socket, mut keys } = stream;
    socket.set_nonblocking(true)?;
    let mut socket = TcpStream::from_std(socket)?;
    let message = read_frame(&mut socket, &mut keys.decryptor).await?;
    Ok((message, Connection { socket, keys }))
}
