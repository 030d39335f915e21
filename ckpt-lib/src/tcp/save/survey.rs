//! Finding and borrowing the job's sockets.

use super::unix;
use crate::{
    sys::net::{SocketExt, TcpState, peek_datagrams},
    tcp::{
        relay::RelayedConnections,
        sockets::{BoundSocket, Connection, JobDescriptor, JobProcesses, JobSockets, SavedBoundSocket, SocketOptions},
    },
};
use anyhow::{Context, Result, ensure};
use ckpt_abi::addresses::{Protocol, Table, canonical};
use nix::sys::resource::{Resource, getrlimit};
use serde_bytes::ByteBuf;
use socket2::{Domain, SockAddr, Socket, Type};
use std::{collections::HashSet, fs, net::SocketAddr};

/// How many descriptors must be left for the rest of the round, and for handshakes on the proxy's ports.
const SPARE_DESCRIPTORS: usize = 128;
/// A connection with more bytes than this in a queue is counted as one that may need a relay.
const BUSY_BYTES: usize = 4096;

/// Borrows every socket of the job, and changes none. A failure gives all descriptors back, since
/// some are needed to reply to the other nodes.
pub fn borrow_all(job: &dyn JobProcesses, table: &impl Table, relayed: &RelayedConnections) -> Result<JobSockets> {
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let descriptors = job.sockets()?;
    let already_open = fs::read_dir("/proc/self/fd")?.count();
    // To run out of descriptors later, with the connections closed, would lose the job.
    let ensure_room_for = |more: usize| {
        let needed = already_open + more + SPARE_DESCRIPTORS;
        ensure!(
            needed as u64 <= limit,
            "saving this node's sockets takes {needed} descriptors, and `ulimit -Hn` allows {limit}"
        );
        Ok(())
    };
    let borrowed = |sockets: &JobSockets| sockets.connections.len() + sockets.bound.len();

    let mut sockets = JobSockets::default();
    for &(descriptor, inode) in &descriptors {
        if ensure_room_for(borrowed(&sockets)).is_err() {
            // The message must give the need of all sockets, and not only of those so far.
            ensure_room_for(descriptors.len())?;
        }
        job.borrow_socket(descriptor)
            .and_then(|socket| add(&mut sockets, descriptor, inode, socket, table, relayed))
            .with_context(|| format!("cannot examine socket {} of {}", descriptor.fd, job.describe(descriptor.pid)))?;
    }
    ensure_room_for(borrowed(&sockets) + descriptors_to_reconnect(&sockets.connections))?;
    Ok(sockets)
}

/// Estimates how many more descriptors it will take to connect `connections` again.
fn descriptors_to_reconnect(connections: &[Connection]) -> usize {
    let is_busy = |socket: &&Socket| {
        let queues = [socket.unread_bytes(), socket.unacknowledged_bytes()];
        queues.into_iter().flatten().any(|bytes| bytes > BUSY_BYTES)
    };
    let busy = connections.iter().filter_map(|connection| connection.socket.as_ref()).filter(is_busy).count();
    let relays = busy + connections.len() / 8;
    let addresses = || connections.iter().filter_map(|connection| connection.real);
    let hosts: HashSet<_> = addresses().map(|real| real.peer.ip()).collect();
    let within_host = addresses().filter(|real| real.local.ip() == real.peer.ip()).count();
    // A relay takes two descriptors, and so do the links to and from each host. Within a node, one
    // end of each connection has a rendezvous port to itself, which takes one.
    2 * relays + 2 * hosts.len() + within_host / 2
}

/// Files `socket` under its kind. Kinds that CRIU handles by itself are dropped.
fn add(
    sockets: &mut JobSockets,
    descriptor: JobDescriptor,
    inode: u64,
    socket: Socket,
    table: &impl Table,
    relayed: &RelayedConnections,
) -> Result<()> {
    if let Some(peer) = unix::outer_peer(&socket)? {
        sockets.external_unix.push((Some(descriptor).filter(|_| peer == unix::OuterPeer::Stranger), inode));
    }
    if !matches!(socket.domain()?, Domain::IPV4 | Domain::IPV6) {
        return Ok(());
    }
    let protocol = match (socket.r#type()?, socket.protocol()?) {
        (Type::STREAM, Some(socket2::Protocol::TCP)) => Protocol::Tcp,
        (Type::DGRAM, Some(socket2::Protocol::UDP)) => Protocol::Udp,
        _ => return Ok(()),
    };
    let real = socket.addresses()?;
    if let (Protocol::Tcp, Some(real)) = (protocol, real) {
        sockets.connections.push(Connection::inspect(descriptor, socket, real, table, relayed)?);
        return Ok(());
    }
    let is_listener = protocol == Protocol::Tcp && socket.tcp_state()? == TcpState::Listening;
    let saved = SavedBoundSocket {
        descriptor,
        protocol,
        local: table.known_local(protocol, socket.local_address()?),
        backlog: if is_listener { Some(socket.accept_queue()?.1) } else { None },
        peer: real.map(|real| table.known_ends(protocol, real.local, real.peer).1),
        options: SocketOptions::of(&socket),
        datagrams: if protocol == Protocol::Udp { queued_datagrams(&socket, table)? } else { Vec::new() },
    };
    sockets.bound.push(BoundSocket { saved, socket });
    Ok(())
}

/// Copies the datagrams that wait in a UDP socket, each with the known address of its sender.
fn queued_datagrams(socket: &Socket, table: &impl Table) -> Result<Vec<(SocketAddr, ByteBuf)>> {
    let local = socket.local_address()?;
    let with_known_sender = |(sender, bytes): (SockAddr, Vec<u8>)| {
        let real = canonical(sender.as_socket()?);
        Some((table.known_ends(Protocol::Udp, local, real).1, bytes.into()))
    };
    let datagrams = peek_datagrams(socket)?.into_iter();
    Ok(datagrams
        .filter(|(_, bytes)| !bytes.starts_with(&ckpt_abi::flow::INTRODUCTION_MAGIC))
        .filter_map(with_known_sender)
        .collect())
}
