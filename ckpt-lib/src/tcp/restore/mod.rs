//! Restoring: give every socket back to the job as it was.
//!
//! The end of a round and a restart share [`resume`]. A restart first calls [`edit_images`], lets
//! CRIU restore, and calls [`rebind_all`].

mod accept_queue;
mod datagrams;
mod images;
mod local;
mod rebind;
mod reconnect;
mod simultaneous_open;
mod trial;

pub use images::edit_images;
pub use rebind::{follow_moved_nodes, rebind_all};
pub use trial::make_trial_connections;

use super::{
    context::NodeContext,
    mesh::message::RoundTag,
    relay::Relay,
    sockets::{BoundSocket, Connection, JobProcesses, JobSockets, PeerKind},
    timeout::POLL_INTERVAL,
};
use crate::{
    coordinator::Coordinator,
    secret,
    sys::net::{AddressPair, SocketExt, poll_once},
};
use anyhow::{Context, Result};
use ckpt_abi::{
    addresses::{Key, Protocol, Table},
    message::NodeId,
};
use nix::poll::PollFlags;
use reconnect::Reconnector;
use socket2::Socket;
use std::{
    collections::{BTreeSet, HashMap},
    io, mem,
    net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr},
    time::{Duration, Instant},
};

/// How long a socket that was shut down for reading waits for its saved bytes to come back.
const UNREAD_BYTES_TIMEOUT: Duration = Duration::from_millis(500);

/// Connects `sockets` again, puts their bytes and options back, and drops the borrowed descriptors.
///
/// All nodes must call this at once. `paired_nodes` hear from us even if no connection leads to them any more.
pub fn resume(
    node: &mut NodeContext,
    tag: RoundTag,
    mut sockets: JobSockets,
    paired_nodes: BTreeSet<NodeId>,
    job: &dyn JobProcesses,
    coordinator: &dyn Coordinator,
) -> Result<()> {
    let reconnector = Reconnector { node, tag, connections: &mut sockets.connections, job, coordinator };
    let mut queued_peers = reconnector.run(paired_nodes)?;
    let mut placeholders = accept_queue::refill(node, &mut sockets).context("cannot fill an accept queue again")?;
    let mut table_entries = HashMap::new();
    for (index, connection) in sockets.connections.iter_mut().enumerate() {
        let real = match placeholders.remove(&index) {
            Some(placeholder) => accept_queue::start_relay(node, connection, placeholder, queued_peers.remove(&index)),
            None if connection.saved.queued => continue,
            None => finish_connection(node, connection),
        };
        if let Some(real) = real.with_context(|| format!("cannot restore {}", connection.describe(job)))? {
            let AddressPair { local, peer } = connection.saved.known;
            table_entries.insert(Key::Connection(real.local, real.peer).to_string(), format!("{local} {peer}"));
        }
    }
    for BoundSocket { saved, socket } in &sockets.bound {
        if let Some(backlog) = saved.backlog {
            socket.listen(backlog).context("cannot restore a listener's backlog")?;
        }
        saved.options.apply_to(socket);
    }
    node.table.set_connections(table_entries)
}

/// Does what is left to do for a connection that the job holds a descriptor of, and returns its real addresses.
fn finish_connection(node: &NodeContext, connection: &mut Connection) -> io::Result<Option<AddressPair>> {
    let was_left_alone = connection.real.is_some() && !connection.drained;
    if was_left_alone {
        return Ok(connection.real);
    }
    let socket = connection.socket.as_ref().ok_or(io::ErrorKind::NotConnected)?;
    let saved = &mut connection.saved;
    let unread = mem::take(&mut saved.unread);
    let unread_length = unread.len();
    match saved.peer_kind {
        PeerKind::Job { .. } => {}
        PeerKind::Connecting if repeat_connect(node, socket, saved.known.peer).is_ok() => {
            // The socket has a new port, by which the other end will know it.
            saved.known.local = node.table.known_local(Protocol::Tcp, socket.local_address()?);
        }
        peer_kind => {
            let job_side = local::connect_to_proxy(socket, connection.real)?;
            node.relays.add(Relay::without_peer(job_side, unread, peer_kind.ends_in_reset())?);
        }
    }
    if saved.shutdown.read {
        // After this shutdown, a read that finds nothing gives end of file. So the bytes must be there first.
        await_unread_bytes(socket, unread_length)?;
        let _ = socket.shutdown(Shutdown::Read);
    }
    if saved.shutdown.write {
        let _ = socket.shutdown(Shutdown::Write);
    }
    saved.options.apply_to(socket);
    socket.addresses()
}

/// Starts again a `connect` that was under way at the checkpoint, from a port of the node's class.
fn repeat_connect(node: &NodeContext, socket: &Socket, known_peer: SocketAddr) -> io::Result<()> {
    if let Some(class) = node.table.port_class().filter(|class| class.modulus > 1) {
        let any = if socket.is_ipv6()? { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let seed = u32::from_le_bytes(secret::random()?);
        for port in class.ports(seed) {
            if socket.bind_to(SocketAddr::new(any, port)).is_ok() {
                break;
            }
        }
    }
    socket.start_connect(node.table.real_peer(Protocol::Tcp, known_peer))
}

fn await_unread_bytes(socket: &Socket, length: usize) -> io::Result<()> {
    socket.set_int_option(libc::SOL_SOCKET, libc::SO_RCVLOWAT, length.try_into().unwrap_or(i32::MAX))?;
    let start = Instant::now();
    while socket.unread_bytes()? < length && start.elapsed() < UNREAD_BYTES_TIMEOUT {
        poll_once([(socket, PollFlags::POLLIN)], POLL_INTERVAL)?;
    }
    Ok(())
}
