//! A rank's connections, and the UDP sockets over which it learns who is at their other ends.

use crate::{
    connection::Connection,
    introduction::{ConnectionName, Introduction},
    marker::TaggerLink,
    mpi, sys,
};
use ckpt_abi::{
    call::RANK_VARIABLE,
    flow::{JobKey, KEY_FILE, Tag},
    step::JOB_VARIABLE,
};
use socket2::{Domain, Socket, Type};
use std::{
    collections::BTreeMap,
    env, fs, io, iter,
    net::{SocketAddr, UdpSocket},
    os::fd::RawFd,
    path::Path,
};

/// A write reads at most this many datagrams from a socket, so that a flood cannot hold it up.
const MAX_DATAGRAMS: usize = 1024;

pub struct Rank {
    /// This rank, as a tag holds it.
    own_rank: u16,
    /// Without a key, ranks are not introduced.
    key: Option<JobKey>,
    connections: BTreeMap<RawFd, Connection>,
    /// The socket that takes introductions, for each of the MPI library's listeners.
    inboxes: BTreeMap<RawFd, UdpSocket>,
    /// The sockets that send introductions and take the replies, for IPv4 and for IPv6.
    outboxes: [Option<UdpSocket>; 2],
    /// The ranks that have connected to this one, until a write to their connection asks.
    introduced: BTreeMap<ConnectionName, u16>,
    tagger: TaggerLink,
}

impl Rank {
    pub fn new() -> Self {
        let rank = env::var(RANK_VARIABLE).ok().and_then(|text| text.parse().ok());
        let key = env::var_os(JOB_VARIABLE).and_then(|scratch| fs::read(Path::new(&scratch).join(KEY_FILE)).ok());
        Self {
            own_rank: Tag::rank_field(rank),
            key: key.and_then(|bytes| bytes.try_into().ok()),
            connections: BTreeMap::new(),
            inboxes: BTreeMap::new(),
            outboxes: [None, None],
            introduced: BTreeMap::new(),
            tagger: TaggerLink::default(),
        }
    }

    /// If the UDP port is taken, the peers of this listener's connections stay unknown.
    pub fn add_listener(&mut self, fd: RawFd) {
        let Some(address) = sys::known_local_address(fd).filter(|address| !address.ip().is_loopback()) else { return };
        let Ok(inbox) = open_udp_socket(address) else { return };
        // A library may have a listener of each family on one port.
        if address.is_ipv6() {
            let _ = sys::with_socket(fd, |listener| inbox.set_only_v6(listener.only_v6()?));
        }
        if inbox.bind(&address.into()).is_ok() {
            self.inboxes.insert(fd, inbox.into());
        }
    }

    pub fn add_connection(&mut self, fd: RawFd, is_accepted: bool) {
        self.connections.insert(fd, Connection::new(fd, is_accepted));
    }

    pub fn remove(&mut self, fd: RawFd) {
        self.connections.remove(&fd);
        self.inboxes.remove(&fd);
    }

    /// Gives what is about to be written to `fd` the tag of the latest MPI call.
    pub fn update_tag(&mut self, fd: RawFd) {
        let now = sys::wall_clock();
        let Some(connection) = self.connections.get_mut(&fd) else { return };
        let is_refreshed = connection.refresh_if_due(now);
        let wants_peer = connection.peer_rank.is_none() && (is_refreshed || connection.is_new());
        match (connection.is_accepted, wants_peer) {
            (true, true) => self.identify_connector(fd),
            // The peer asks again if its reply was lost.
            (true, false) if is_refreshed => self.answer_introductions(),
            (false, true) => self.identify_listener(fd, is_refreshed),
            _ => {}
        }

        let Some(connection) = self.connections.get_mut(&fd) else { return };
        let mpi::Call { primitive, communicator } = mpi::latest_call();
        let destination = connection.peer_rank.unwrap_or(Tag::UNKNOWN_RANK);
        connection.set_tag(Tag { primitive, communicator, source: self.own_rank, destination }, &mut self.tagger, now);
    }

    fn identify_connector(&mut self, fd: RawFd) {
        self.answer_introductions();
        if let Some(connection) = self.connections.get_mut(&fd) {
            connection.peer_rank = connection.name().and_then(|name| self.introduced.remove(&name));
        }
    }

    fn answer_introductions(&mut self) {
        let Some(key) = &self.key else { return };
        for inbox in self.inboxes.values() {
            for (introduction, sender) in waiting_introductions(inbox, key) {
                self.introduced.insert(introduction.connection, introduction.rank);
                let reply = Introduction { rank: self.own_rank, ..introduction };
                let _ = inbox.send_to(&reply.to_bytes(key), sender);
            }
        }
    }

    fn identify_listener(&mut self, fd: RawFd, may_ask: bool) {
        let Some(key) = self.key else { return };
        for (reply, _) in self.outboxes.iter().flatten().flat_map(|outbox| waiting_introductions(outbox, &key)) {
            let connection = self.connections.get_mut(&reply.fd);
            if let Some(connection) = connection.filter(|connection| connection.name() == Some(reply.connection)) {
                connection.peer_rank = Some(reply.rank);
            }
        }
        if may_ask {
            self.introduce_to_listener(fd, &key);
        }
    }

    fn introduce_to_listener(&mut self, fd: RawFd, key: &JobKey) -> Option<()> {
        let connection = self.connections.get(&fd).filter(|connection| connection.peer_rank.is_none())?;
        let (connector, listener) = connection.ends().filter(|(_, listener)| !listener.ip().is_loopback())?;
        // A checkpoint gives the connection other real ports, but the listener keeps its own.
        let inbox = connection.identity?.peer_at(listener.port());
        let outbox = &mut self.outboxes[usize::from(inbox.is_ipv6())];
        if outbox.is_none() {
            *outbox = open_udp_socket(inbox).ok().map(UdpSocket::from);
        }
        let introduction =
            Introduction { connection: ConnectionName::new(connector, listener), rank: self.own_rank, fd };
        outbox.as_ref()?.send_to(&introduction.to_bytes(key), inbox).ok().map(drop)
    }
}

fn open_udp_socket(family_of: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(family_of), Type::DGRAM.nonblocking(), None)
}

fn waiting_introductions(socket: &UdpSocket, key: &JobKey) -> impl Iterator<Item = (Introduction, SocketAddr)> {
    let mut bytes = [0; 64];
    let receive = move || {
        let (length, sender) = socket.recv_from(&mut bytes).ok()?;
        Some(Introduction::from_bytes(&bytes[..length], key).map(|introduction| (introduction, sender)))
    };
    iter::from_fn(receive).take(MAX_DATAGRAMS).flatten()
}
