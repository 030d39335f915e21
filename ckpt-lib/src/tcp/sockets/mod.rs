//! The job's sockets while the proxy has borrowed them: from a survey or a restore until the job thaws.
//!
//! A connection has three pairs of addresses. The *known* ones are those that the ranks see. The
//! *real* ones are those of the socket in the kernel. The *wire* ones are those that the other end
//! sees, which differ from the real ones only behind a relay.

mod options;
mod processes;
mod saved;

pub use options::SocketOptions;
pub use processes::JobProcesses;
pub use saved::{JobDescriptor, PeerKind, SavedBoundSocket, SavedConnection, ShutdownFlags};

use super::relay::RelayedConnections;
use crate::sys::net::{AddressPair, SocketExt, TcpState};
use ckpt_abi::addresses::{Protocol, Table};
use nix::poll::PollFlags;
use socket2::Socket;
use std::io;

/// The job's sockets on this node that CRIU cannot save and restore by itself.
#[derive(Default)]
pub struct JobSockets {
    pub bound: Vec<BoundSocket>,
    /// The rest of a round refers to a connection by its index here.
    pub connections: Vec<Connection>,
    /// The Unix connections that lead outside the job, with their inodes.
    /// Those to the proxy itself have no descriptor here, as they need no warning.
    pub external_unix: Vec<(Option<JobDescriptor>, u64)>,
}

impl JobSockets {
    pub fn listeners(&self) -> impl Iterator<Item = &BoundSocket> {
        self.bound.iter().filter(|bound| bound.is_listener())
    }

    /// Accepts what waits in the accept queues, and appends it to the connections.
    pub fn accept_all(&mut self, table: &impl Table, relayed: &RelayedConnections) -> io::Result<()> {
        for BoundSocket { saved, socket: listener } in self.bound.iter().filter(|bound| bound.is_listener()) {
            let (_, backlog) = listener.accept_queue()?;
            // The limit keeps a stream of callers from outside the job from holding us here.
            for _ in 0..=backlog.max(libc::SOMAXCONN) {
                if !listener.ready_events(PollFlags::POLLIN)?.contains(PollFlags::POLLIN) {
                    break;
                }
                let (socket, _) = match listener.accept() {
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                    accepted => accepted?,
                };
                let Some(real) = socket.addresses()? else { continue };
                let mut connection = Connection::inspect(saved.descriptor, socket, real, table, relayed)?;
                connection.saved.queued = true;
                self.connections.push(connection);
            }
        }
        Ok(())
    }
}

/// A borrowed listener, UDP socket, or TCP socket that is not connected yet.
pub struct BoundSocket {
    pub saved: SavedBoundSocket,
    pub socket: Socket,
}

impl BoundSocket {
    fn is_listener(&self) -> bool {
        self.saved.backlog.is_some()
    }
}

/// The job's end of a TCP connection.
pub struct Connection {
    pub saved: SavedConnection,
    /// The borrowed socket. After a restore, a connection that belongs in an accept queue has none.
    pub socket: Option<Socket>,
    /// The socket's real addresses at the survey. A restored connection has none.
    pub real: Option<AddressPair>,
    /// The wire addresses and their state at the survey. A closed or restored connection has none.
    pub wire: Option<(AddressPair, TcpState)>,
    /// Whether bytes are being taken out of the socket, so that it must be connected afresh.
    pub drained: bool,
}

impl Connection {
    /// Reads the state of a socket that has the addresses `real`. Its peer counts as outside the job
    /// until a node claims it.
    pub fn inspect(
        descriptor: JobDescriptor,
        socket: Socket,
        real: AddressPair,
        table: &impl Table,
        relayed: &RelayedConnections,
    ) -> io::Result<Self> {
        let read_hangup = PollFlags::from_bits_retain(libc::POLLRDHUP);
        // The state is read second, so that a FIN that arrives in between is not taken for the job's own shutdown.
        let events = socket.ready_events(read_hangup)?;
        let state = socket.tcp_state()?;
        let shutdown = ShutdownFlags {
            read: events.contains(read_hangup) && !state.input_ended(),
            write: matches!(state, TcpState::FinSent | TcpState::Closing),
        };
        let mut wire = (state != TcpState::Closed).then_some((real, state));
        // A connection that has stayed in an accept queue for several rounds can be behind a chain of relays.
        while let Some(beyond_relay) = wire.and_then(|(addresses, _)| relayed.get(&addresses)) {
            wire = beyond_relay.filter(|&(_, state)| state != TcpState::Closed);
        }
        let peer_kind = match wire {
            _ if state == TcpState::Connecting => PeerKind::Connecting,
            Some(_) => PeerKind::Outside { finished: state.input_ended() },
            None => PeerKind::Gone { reset: false },
        };
        let (local, peer) = table.known_ends(Protocol::Tcp, real.local, real.peer);
        let saved = SavedConnection {
            descriptor,
            queued: false,
            known: AddressPair { local, peer },
            peer_kind,
            shutdown,
            options: SocketOptions::of(&socket),
            unread: Vec::new(),
        };
        Ok(Self { saved, socket: Some(socket), real: Some(real), wire, drained: false })
    }

    pub fn socket(&self) -> io::Result<&Socket> {
        self.socket.as_ref().ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    /// Names the connection for messages, as in "the connection of rank 3 (pid 1004, lmp) with 10.0.0.2:1024".
    pub fn describe(&self, job: &dyn JobProcesses) -> String {
        let direction = if self.saved.queued { "from" } else { "with" };
        format!("the connection of {} {direction} {}", job.describe(self.saved.descriptor.pid), self.saved.known.peer)
    }
}
