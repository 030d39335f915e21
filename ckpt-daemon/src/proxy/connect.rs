//! Reaching the launcher at one of its addresses.

use crate::protocol::message::Ticket;
use anyhow::{Context, Result, anyhow};
use ckpt_lib::secret::Secret;
use ckpt_lib::secure::{self, SecureStream};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;
use std::{io, thread};

/// Each of the launcher's addresses gets this head start over the next.
const ADDRESS_STAGGER: Duration = Duration::from_millis(250);

/// Tries the addresses in order, without letting one that drops packets hold up the rest.
pub fn reach_launcher(ticket: &Ticket) -> Result<SecureStream<TcpStream>> {
    let (sender, outcomes) = crossbeam_channel::unbounded();
    let mut failures = Vec::new();
    for (index, &address) in ticket.launcher.iter().enumerate() {
        let sender = sender.clone();
        let secret = ticket.secret.clone();
        let timeout = ticket.timing.silence();
        thread::spawn(move || {
            let outcome = connect_and_authenticate(address, &secret, timeout);
            // Nobody listens any more if another address has won.
            let _ = sender.send(outcome.map_err(|error| format!("{address}: {error}")));
        });
        let is_last = index + 1 == ticket.launcher.len();
        while failures.len() <= index {
            let outcome = if is_last { outcomes.recv().ok() } else { outcomes.recv_timeout(ADDRESS_STAGGER).ok() };
            match outcome {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(failure)) => failures.push(failure),
                None => break,
            }
        }
    }
    Err(anyhow!("{}", failures.join("; "))).context(
        "cannot reach the launcher (name its network with -iface, or an open port range with MPIEXEC_PORT_RANGE)",
    )
}

pub fn connect_and_authenticate(
    address: SocketAddr,
    secret: &Secret,
    timeout: Duration,
) -> io::Result<SecureStream<TcpStream>> {
    let stream = TcpStream::connect_timeout(&address, timeout)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(timeout))?;
    secure::call(stream, secret)
}
