//! Binding sockets again at a restart, after CRIU has restored them all unbound.

use crate::{
    coordinator::{Coordinator, all_gather},
    sys::net::{AddressPair, SocketExt},
    tcp::{
        addresses::{ReboundSocket, table_entries},
        context::NodeContext,
        record::SavedSockets,
        sockets::{BoundSocket, Connection, JobProcesses, JobSockets, PeerKind, SavedBoundSocket},
    },
};
use anyhow::{Context, Result};
use ckpt_abi::addresses::{Protocol, Table};
use socket2::Socket;
use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    os::{linux::net::SocketAddrExt, unix::net},
};

/// Borrows the restored sockets, binds those that were bound, writes the address table, and queues datagrams again.
/// All nodes must call this at once.
pub fn rebind_all(
    node: &mut NodeContext,
    saved: SavedSockets,
    job: &dyn JobProcesses,
    coordinator: &dyn Coordinator,
) -> Result<JobSockets> {
    let mut sockets = JobSockets::default();
    for saved in saved.bound {
        let socket = job.borrow_socket(saved.descriptor)?;
        rebind(node, &saved, &socket, &sockets.bound)
            .with_context(|| format!("cannot bind {} again for {}", saved.local, job.describe(saved.descriptor.pid)))?;
        sockets.bound.push(BoundSocket { saved, socket });
    }
    for saved in saved.connections {
        let socket = if saved.queued { None } else { Some(job.borrow_socket(saved.descriptor)?) };
        sockets.connections.push(Connection { saved, socket, real: None, wire: None, drained: false });
    }
    announce_addresses(node, &sockets, job, coordinator)?;
    Ok(sockets)
}

/// Takes the part in [`rebind_all`] of a node that has kept its sockets while others have moved.
pub fn follow_moved_nodes(
    node: &mut NodeContext,
    sockets: &mut JobSockets,
    job: &dyn JobProcesses,
    coordinator: &dyn Coordinator,
) -> Result<()> {
    for bound in &mut sockets.bound {
        // They are still in the socket's queue.
        bound.saved.datagrams.clear();
    }
    for connection in &mut sockets.connections {
        let leads_to_former_address = |real: AddressPair| node.layout.nodes_at(real.peer.ip()).is_empty();
        let is_connecting = connection.saved.peer_kind == PeerKind::Connecting && !connection.saved.queued;
        if is_connecting && connection.real.is_some_and(leads_to_former_address) {
            // As at a restart, it then connects again.
            connection.socket()?.disconnect()?;
            connection.real = None;
        }
    }
    announce_addresses(node, sockets, job, coordinator)
}

/// Writes the address table, and then mends what UDP sockets need it for.
fn announce_addresses(
    node: &mut NodeContext,
    sockets: &JobSockets,
    job: &dyn JobProcesses,
    coordinator: &dyn Coordinator,
) -> Result<()> {
    let mut rebound = Vec::new();
    for BoundSocket { saved, socket } in &sockets.bound {
        let real = socket.local_address()?;
        if real.port() != 0 {
            let dual_stack = real.is_ipv6() && !socket.only_v6()?;
            rebound.push(ReboundSocket {
                node: node.id,
                protocol: saved.protocol,
                known: saved.local,
                real,
                dual_stack,
            });
        }
    }
    write_address_table(node, rebound, coordinator)?;

    for BoundSocket { saved, socket } in &sockets.bound {
        if let Some(peer) = saved.peer
            && let Err(error) = socket.start_connect(node.table.real_peer(Protocol::Udp, peer))
        {
            let process = job.describe(saved.descriptor.pid);
            coordinator.notify(format!("a UDP socket of {process} is no longer connected: {error}"));
        }
    }
    super::datagrams::send_again(node, &sockets.bound, job, coordinator)
}

fn write_address_table(node: &mut NodeContext, own: Vec<ReboundSocket>, coordinator: &dyn Coordinator) -> Result<()> {
    // Other nodes need to hear only of the sockets that they could not find by the host's address alone.
    let has_port_classes = node.layout.port_class().modulus > 1;
    let (announced, mut rebound): (Vec<_>, Vec<_>) =
        own.into_iter().partition(|socket| has_port_classes || socket.known.port() != socket.real.port());
    rebound.retain(|socket| socket.known != socket.real);
    rebound.extend(all_gather(coordinator, &announced)?.into_iter().flatten());
    node.table.set_hosts(table_entries(&node.layout, &rebound))
}

/// Binds `socket`, to its old port if that is free.
/// `earlier` are the sockets that have been bound already.
fn rebind(node: &NodeContext, saved: &SavedBoundSocket, socket: &Socket, earlier: &[BoundSocket]) -> io::Result<()> {
    let mut wanted = SocketAddr::new(node.layout.real_ip(saved.local.ip()), saved.local.port());
    if !socket.is_ipv6()? && wanted.is_ipv6() {
        wanted.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    if wanted.port() == 0 {
        if !wanted.ip().is_unspecified() {
            socket.set_int_option(libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)?;
            socket.bind_to(wanted)?;
        }
        return Ok(());
    }
    let mut port_lock = None;
    let had_same_address =
        |other: &&BoundSocket| other.saved.protocol == saved.protocol && other.saved.local == saved.local;
    if let Some(other) = earlier.iter().find(had_same_address) {
        // Sockets that shared an address share one again, by the options that allowed it.
        other.saved.options.apply_to(&other.socket);
        saved.options.apply_to(socket);
        wanted.set_port(other.socket.local_address()?.port());
    } else {
        // A listener may take its port over from closed connections, if no other node is doing the same.
        if saved.backlog.is_some() && saved.options.is_enabled(libc::SO_REUSEADDR) {
            port_lock = try_lock_port(wanted.port());
        }
        // Other sharing is off for now, or nodes that have come to one host would take each other's connections.
        socket.set_reuse_address(port_lock.is_some())?;
        socket.set_reuse_port(false)?;
    }
    if socket.bind_to(wanted).is_err() {
        socket.set_reuse_address(false)?;
        socket.bind_to(SocketAddr::new(wanted.ip(), 0))?;
    }
    if let Some(backlog) = saved.backlog {
        socket.listen(backlog)?;
    }
    drop(port_lock);
    Ok(())
}

/// Takes a lock that all proxies of a host see, since abstract socket names belong to the network namespace.
fn try_lock_port(port: u16) -> Option<net::UnixDatagram> {
    let name = net::SocketAddr::from_abstract_name(format!("ckpt-port-{port}")).ok()?;
    net::UnixDatagram::bind_addr(&name).ok()
}
