//! Saving: survey the sockets, pair the connections, drain them, and close them.
//!
//! Each stage keeps its progress, so that a round that has failed can still be drained to its end.
//! Once a marker may have been written, that is the only way to give the job its connections back.

mod markers;
mod netlink;
mod pairing;
mod survey;
mod unix;

pub use netlink::NetlinkMonitor;

use super::{
    context::NodeContext,
    directory::SocketIndex,
    mesh::message::{PeerStatus, RoundTag},
    relay::RelayedConnections,
    sockets::{Connection, JobProcesses, JobSockets, PeerKind, ShutdownFlags},
    timeout::{OnTimeout, PEER_TIMEOUT, POLL_INTERVAL},
};
use crate::{
    coordinator::{Coordinator, Notices},
    sys::net::{SocketExt, TcpState, poll_once},
};
use anyhow::{Context, Result, bail};
use ckpt_abi::message::NodeId;
use markers::Drain;
use nix::poll::PollFlags;
use pairing::Pairing;
use std::{collections::BTreeSet, io, time::Instant};

/// One node's sockets during a checkpoint round.
#[derive(Default)]
pub struct TcpRound {
    /// The round's marker.
    pub tag: RoundTag,
    pub sockets: JobSockets,
    /// The nodes that we share connections with. They expect to hear from us even if those have broken since.
    pub paired_nodes: BTreeSet<NodeId>,
    pairing: Pairing,
    drains: Vec<Drain>,
    /// The drains of connections that were still on their way into an accept queue. The accepting
    /// node may learn of them only after its own drain. So both ends drain them one step later,
    /// in [`Self::drain_arriving`], and keep them open until they resume.
    arriving_drains: Vec<Drain>,
}

impl TcpRound {
    pub fn new(marker: RoundTag) -> Self {
        Self { tag: marker, ..Self::default() }
    }

    /// Borrows the job's sockets, and starts replying to other nodes' queries about them.
    pub fn survey(&mut self, node: &NodeContext, job: &dyn JobProcesses) -> Result<()> {
        match self.borrow_and_index(node, job) {
            Ok(index) => {
                self.pairing = Pairing::plan(node, &self.sockets.connections, &index);
                node.directory.publish(index);
                Ok(())
            }
            Err(error) => {
                // The other nodes hear that none of their connections leads here, and so write no marker to us.
                node.directory.publish(SocketIndex::new(self.tag));
                Err(error)
            }
        }
    }

    /// Connections that have been accepted are kept if this fails, so that they can be queued again.
    fn borrow_and_index(&mut self, node: &NodeContext, job: &dyn JobProcesses) -> Result<SocketIndex> {
        let relayed = node.relays.connections();
        self.sockets = survey::borrow_all(job, &node.table, &relayed)?;
        self.sockets.accept_all(&node.table, &relayed).context("cannot empty an accept queue")?;
        Ok(pairing::index_sockets(self.tag, &self.sockets, &relayed)?)
    }

    /// Pairs and drains the connections. [`OnTimeout::KeepWaiting`] is for a round that may have failed already.
    pub fn drain(
        &mut self,
        node: &NodeContext,
        job: &dyn JobProcesses,
        on_timeout: OnTimeout,
        coordinator: &dyn Coordinator,
    ) -> Result<()> {
        let round_failed = on_timeout == OnTimeout::KeepWaiting;
        let replies =
            self.pairing.complete(node, self.tag, &mut self.sockets.connections, round_failed, coordinator)?;
        for (index, (other, status)) in replies {
            self.plan_drain(index, other, status)?;
        }
        markers::complete_all(&mut self.drains, &mut self.sockets.connections, &self.tag, job, on_timeout, coordinator)
    }

    /// Decides what to do with a connection, given what `other` has said of its peer.
    fn plan_drain(&mut self, index: usize, other: NodeId, status: PeerStatus) -> io::Result<()> {
        let connection = &mut self.sockets.connections[index];
        let input_ended = connection.wire.is_none_or(|(_, state)| state.input_ended());
        match (status, connection.wire) {
            // A socket can connect to itself by trying a free port of its own host. That is of no use to the job.
            (_, Some((wire, _))) if wire.local == wire.peer => {}
            (PeerStatus::Held(peer_shutdown), Some((wire, _))) => {
                connection.saved.peer_kind = PeerKind::Job { node: other, wire };
                self.paired_nodes.insert(other);
                self.drains.push(Drain::with_markers(index, connection, peer_shutdown));
            }
            (PeerStatus::Arriving, Some((wire, _))) => {
                connection.saved.peer_kind = PeerKind::Job { node: other, wire };
                self.paired_nodes.insert(other);
                self.arriving_drains.push(Drain::with_markers(index, connection, ShutdownFlags::default()));
            }
            (PeerStatus::Connecting, _) if connection.saved.queued => connection.saved.peer_kind = PeerKind::Connecting,
            // In these two cases the peer is outside the job, and the connection is left alone.
            (PeerStatus::Foreign, _) => {}
            (PeerStatus::Absent, _) if !input_ended => {}
            _ => {
                connection.saved.peer_kind = PeerKind::Gone { reset: false };
                // If all has arrived, `close` copies it, and the socket is left as it is.
                if connection.saved.queued || !connection.socket()?.tcp_state()?.input_ended() {
                    self.drains.push(Drain::to_end_of_file(index, connection));
                }
            }
        }
        Ok(())
    }

    /// Accepts and drains the connections that were on their way into an accept queue.
    pub fn drain_arriving(
        &mut self,
        node: &NodeContext,
        job: &dyn JobProcesses,
        on_timeout: OnTimeout,
        coordinator: &dyn Coordinator,
    ) -> Result<()> {
        // Our own markers go first, since they complete the handshakes that the other nodes wait for.
        for drain in &mut self.arriving_drains {
            drain.write_marker(&self.sockets.connections, &self.tag);
        }
        let mut awaited = node.directory.take_arriving();
        let start = Instant::now();
        while !awaited.is_empty() && start.elapsed() < PEER_TIMEOUT {
            let first_new = self.sockets.connections.len();
            self.sockets.accept_all(&node.table, &RelayedConnections::new())?;
            for (index, connection) in self.sockets.connections.iter_mut().enumerate().skip(first_new) {
                let position = awaited.iter().position(|(_, query)| Some(query.wire.reversed()) == connection.real);
                let Some(position) = position else { continue };
                let (other, query) = awaited.swap_remove(position);
                connection.saved.peer_kind = PeerKind::Job { node: other, wire: query.wire.reversed() };
                self.paired_nodes.insert(other);
                self.arriving_drains.push(Drain::with_markers(index, connection, query.shutdown));
            }
            awaited.retain(|&(other, _)| !coordinator.is_lost(other));
            if !awaited.is_empty() {
                let listeners = self.sockets.listeners().map(|listener| (&listener.socket, PollFlags::POLLIN));
                poll_once(listeners, POLL_INTERVAL)?;
            }
        }
        let connections = &mut self.sockets.connections;
        markers::complete_all(&mut self.arriving_drains, connections, &self.tag, job, on_timeout, coordinator)?;
        if let Some((other, query)) = awaited.first() {
            bail!("a connection from {} to {} has not arrived", node.mesh.describe(*other), query.wire.peer);
        }
        Ok(())
    }

    /// Disconnects the connections that [`Self::drain`] has drained. Every node must have finished that.
    pub fn close(&mut self, job: &dyn JobProcesses) -> Result<()> {
        let stay_open: BTreeSet<_> = self.arriving_drains.iter().map(Drain::index).collect();
        for (index, connection) in self.sockets.connections.iter_mut().enumerate() {
            if stay_open.contains(&index) {
                continue;
            }
            let result = if connection.drained { connection.socket()?.disconnect() } else { peek_unread(connection) };
            result.with_context(|| format!("cannot close {}", connection.describe(job)))?;
        }
        Ok(())
    }

    /// Tells the user of each connection that a restart cannot bring back.
    pub fn warn_of_outside_connections(&self, job: &dyn JobProcesses, notices: &dyn Notices) {
        let warn = |connection: String| {
            notices.notify(format!("{connection} leads outside the job: it stays open now, but a restart closes it"));
        };
        for connection in &self.sockets.connections {
            if matches!(connection.saved.peer_kind, PeerKind::Outside { .. }) {
                warn(connection.describe(job));
            }
        }
        for descriptor in self.sockets.external_unix.iter().filter_map(|(descriptor, _)| descriptor.as_ref()) {
            warn(format!("the Unix socket {} of {}", descriptor.fd, job.describe(descriptor.pid)));
        }
    }

    /// The sockets to name in CRIU's `external` option.
    pub fn criu_externals(&self) -> Vec<String> {
        self.sockets.external_unix.iter().map(|&(_, inode)| unix::external_name(inode)).collect()
    }
}

/// Copies the unread bytes of a socket that is left alone, if a restart is to deliver them.
fn peek_unread(connection: &mut Connection) -> io::Result<()> {
    if !matches!(connection.saved.peer_kind, PeerKind::Gone { .. } | PeerKind::Outside { finished: true }) {
        return Ok(());
    }
    let socket = connection.socket()?;
    // The error is polled for, since reading it would clear it.
    let was_reset = socket.tcp_state()? == TcpState::Closed
        && socket.ready_events(PollFlags::empty())?.contains(PollFlags::POLLERR);
    let length = socket.unread_bytes()?;
    let mut unread = Vec::new();
    if length > 0 {
        socket.read_some(&mut unread, length, libc::MSG_PEEK);
    }
    connection.saved.unread = unread;
    if was_reset {
        connection.saved.peer_kind = PeerKind::Gone { reset: true };
    }
    Ok(())
}
