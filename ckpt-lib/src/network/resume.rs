//! The second half of a round, and of a restart: giving every socket back to the job as it was.

use super::{
    Node,
    join::{attach, enqueue},
    patience::GLANCE,
    rejoin::{Outer, Rejoin},
    relay::Relay,
    round::Round,
    saved::Far,
    socket::{Ends, Tcp, wait_for},
    survey::{End, Processes, Sockets},
};
use crate::peers::Peers;
use anyhow::{Context, Result};
use ckpt_link::addresses::{Key, Protocol, Table};
use nix::poll::PollFlags;
use socket2::Socket;
use std::{
    collections::HashMap,
    io,
    net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr},
    time::Instant,
};

/// Drops every descriptor that the round has borrowed.
pub fn resume(node: &mut Node, round: Round, job: &dyn Processes, peers: &dyn Peers) -> Result<()> {
    let Round { tag, mut sockets, .. } = round;
    let mut outers = Rejoin { node, tag, ends: &mut sockets.ends, job, peers }.run()?;
    if sockets.ends.iter().any(|end| end.saved.queued) {
        // Those who have called in the meantime belong behind the ones that were there before.
        sockets.accept_all(&node.table, &Default::default()).context("cannot empty an accept queue")?;
    }
    let mut names = HashMap::new();
    let Sockets { bound, ends } = &mut sockets;
    // Connections that are still being made go last, for the same reason.
    let (queued, held): (Vec<_>, Vec<_>) = ends.iter_mut().enumerate().partition(|(_, end)| end.saved.queued);
    for (index, end) in queued.into_iter().chain(held) {
        let listener = bound.iter().find(|(bound, _)| end.saved.queued && bound.holder == end.saved.holder);
        let real = match listener {
            Some((_, listener)) => requeue(node, end, listener, outers.remove(&index)),
            None => give_back(node, end),
        };
        let known = end.saved.ends;
        if let Some(real) = real.with_context(|| format!("cannot restore {}", end.describe(job)))? {
            names.insert(Key::Connection(real.local, real.peer).to_string(), format!("{} {}", known.local, known.peer));
        }
    }
    for (saved, socket) in bound.iter() {
        saved
            .backlog
            .map_or(Ok(()), |backlog| socket.listen(backlog))
            .context("cannot restore a listener's backlog")?;
        saved.options.put_back(socket);
    }
    node.table.set_connections(names)
}

/// Puts a connection back into its accept queue, and gives the addresses that it will be accepted with.
fn requeue(node: &Node, end: &mut End, listener: &Socket, outer: Option<Outer>) -> io::Result<Option<Ends>> {
    let untouched = end.socket.take().filter(|_| !end.emptied);
    if end.saved.far == Far::Connecting && untouched.is_none() {
        return Ok(None);
    }
    listener.listen(i32::MAX)?;
    listener.set_int(libc::SOL_TCP, libc::TCP_DEFER_ACCEPT, 0)?;
    let inner = enqueue(listener)?;
    let real = inner.ends()?.map(Ends::reversed);
    let unread = std::mem::take(&mut end.saved.unread);
    node.relays.add(match (outer, untouched) {
        (Some((outer, resend)), _) => Relay::between(inner, outer, unread, resend)?,
        (None, Some(accepted)) => Relay::between(inner, accepted, Vec::new(), Vec::new())?,
        (None, None) => Relay::stand_in(inner, unread, ends_in_reset(end.saved.far))?,
    });
    Ok(real)
}

/// Finishes a socket that the job holds, and gives its addresses.
fn give_back(node: &Node, end: &mut End) -> io::Result<Option<Ends>> {
    let restored = end.real.is_none();
    if !restored && !end.emptied {
        return Ok(end.real);
    }
    let unread = std::mem::take(&mut end.saved.unread);
    let socket = end.socket.as_ref().ok_or(io::ErrorKind::NotConnected)?;
    let length = unread.len();
    match end.saved.far {
        Far::Job { .. } => {}
        Far::Connecting if connect_again(node, socket, end.saved.ends.peer).is_ok() => {
            // It has a new port, by which the other end will know it.
            end.saved.ends.local = node.table.known_local(Protocol::Tcp, socket.local()?);
        }
        far => node.relays.add(Relay::stand_in(attach(socket, end.real)?, unread, ends_in_reset(far))?),
    }
    if end.saved.shut.read {
        await_bytes(socket, length)?;
        socket.shutdown(Shutdown::Read).ok();
    }
    if end.saved.shut.write {
        socket.shutdown(Shutdown::Write).ok();
    }
    end.saved.options.put_back(socket);
    socket.ends()
}

/// An orderly end of file would pass off a stream that has been cut short as complete.
fn ends_in_reset(far: Far) -> bool {
    !matches!(far, Far::Gone { reset: false } | Far::Outside { finished: true })
}

fn connect_again(node: &Node, socket: &Socket, known: SocketAddr) -> io::Result<()> {
    if let Some(class) = node.table.port_class().filter(|class| class.modulus > 1) {
        let any = if socket.is_ipv6()? { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let mut ports = class.ports(u32::from_le_bytes(crate::secret::random()?));
        ports.any(|port| socket.bind_to(SocketAddr::new(any, port)).is_ok());
    }
    socket.start_connect(node.table.real_peer(Protocol::Tcp, known))
}

/// After a shutdown for reading, a read that finds nothing gives end of file, so the bytes must be there first.
fn await_bytes(socket: &Socket, length: usize) -> io::Result<()> {
    socket.set_int(libc::SOL_SOCKET, libc::SO_RCVLOWAT, length.try_into().unwrap_or(i32::MAX))?;
    let start = Instant::now();
    while socket.unread()? < length && start.elapsed() < 10 * GLANCE {
        wait_for([(socket, PollFlags::POLLIN)], Some(GLANCE))?;
    }
    Ok(())
}
