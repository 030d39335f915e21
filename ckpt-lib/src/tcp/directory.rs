//! Replies to other proxies that ask who holds the other end of a connection.
//!
//! A node cannot know who will ask, or when. So a thread replies for it, also after the node has
//! done its own part of the step.

use super::mesh::{
    Mesh,
    message::{Body, MeshMessage, PeerQuery, PeerStatus, RoundTag},
};
use crate::sys::net::{
    AddressPair,
    diag::{self, Ownership},
};
use ckpt_abi::message::NodeId;
use crossbeam_channel::Receiver;
use std::{
    collections::{HashMap, HashSet},
    io, mem,
    net::SocketAddr,
    sync::{Arc, Mutex},
    thread,
};

/// This node's sockets in one round, and what it has told other nodes about them.
#[derive(Default)]
pub struct SocketIndex {
    tag: RoundTag,
    /// The reply for each connection, by its wire addresses as this node sees them.
    pub connections: HashMap<AddressPair, PeerStatus>,
    pub listeners: Vec<SocketAddr>,
    /// The connections that we have promised to accept and drain, each with the node that asked.
    arriving: Vec<(NodeId, PeerQuery)>,
    replied_to: HashSet<NodeId>,
    /// The nodes that must get no reply in this round.
    ignored: HashSet<NodeId>,
}

impl SocketIndex {
    pub fn new(tag: RoundTag) -> Self {
        Self { tag, ..Self::default() }
    }

    fn look_up_all(&mut self, from: NodeId, queries: &[PeerQuery]) -> Vec<PeerStatus> {
        queries.iter().map(|&query| self.look_up(from, query)).collect()
    }

    fn look_up(&mut self, from: NodeId, query: PeerQuery) -> PeerStatus {
        let ours = query.wire.reversed();
        if let Some(&status) = self.connections.get(&ours) {
            return status;
        }
        let listening = self.listeners.iter().any(|&listener| listens_at(listener, ours.local));
        match diag::look_up(ours).unwrap_or_default() {
            Some(Ownership::Orphaned) => PeerStatus::Closed,
            // A handshake that rests on a SYN cookie leaves no socket to find.
            Some(Ownership::NotAccepted) | None if listening && query.maybe_in_handshake => {
                self.arriving.push((from, query));
                PeerStatus::Arriving
            }
            Some(_) => PeerStatus::Foreign,
            None => PeerStatus::Absent,
        }
    }
}

/// Whether a listener that is bound to `listener` takes connections to `address`.
fn listens_at(listener: SocketAddr, address: SocketAddr) -> bool {
    let wildcard = listener.ip().is_unspecified() && (listener.is_ipv6() || address.is_ipv4());
    listener.port() == address.port() && (wildcard || listener.ip() == address.ip())
}

#[derive(Default)]
struct DirectoryState {
    index: Option<SocketIndex>,
    /// The latest query of each node that has asked about a round whose index is not published yet.
    early_queries: HashMap<NodeId, MeshMessage>,
    /// The latest parcel of each node.
    parcels: HashMap<NodeId, (RoundTag, Vec<u8>)>,
}

/// The published [`SocketIndex`], shared between the thread that runs the round and the one that replies.
pub struct Directory {
    mesh: Arc<Mesh>,
    state: Mutex<DirectoryState>,
}

impl Directory {
    pub fn start(mesh: Arc<Mesh>, queries: Receiver<MeshMessage>) -> io::Result<Arc<Self>> {
        let directory = Arc::new(Self { mesh, state: Mutex::default() });
        let replier = Arc::clone(&directory);
        thread::Builder::new().name("directory".into()).spawn(move || {
            for message in queries {
                match message {
                    MeshMessage { from, tag, body: Body::Parcel(bytes) } => replier.accept_parcel(from, tag, bytes),
                    query => replier.reply(query),
                }
            }
        })?;
        Ok(directory)
    }

    /// Replies from `index` until the next round's replaces it, beginning with the queries that came early.
    pub fn publish(&self, index: SocketIndex) {
        let tag = index.tag;
        let early_queries = {
            let mut state = self.state.lock().unwrap();
            state.index = Some(index);
            mem::take(&mut state.early_queries)
        };
        for query in early_queries.into_values().filter(|query| query.tag == tag) {
            self.reply(query);
        }
    }

    /// Answers this node's own queries, about connections within its host.
    pub fn look_up(&self, this_node: NodeId, queries: &[PeerQuery]) -> Vec<PeerStatus> {
        self.with_index(|index| index.look_up_all(this_node, queries))
    }

    /// Returns the connections that we have promised to accept. No more are promised after this.
    pub fn take_arriving(&self) -> Vec<(NodeId, PeerQuery)> {
        self.with_index(|index| {
            index.listeners.clear();
            mem::take(&mut index.arriving)
        })
    }

    /// Makes sure that `node` gets no reply in this round, and so writes no marker to us.
    /// Returns false if it has had one already.
    pub fn withhold_reply(&self, node: NodeId) -> bool {
        self.with_index(|index| {
            index.ignored.insert(node);
            !index.replied_to.contains(&node)
        })
    }

    /// Takes the parcel that `from` has sent with `tag`, if there is one.
    pub fn take_parcel(&self, from: NodeId, tag: RoundTag) -> Option<Vec<u8>> {
        let (sent_with, bytes) = self.state.lock().unwrap().parcels.remove(&from)?;
        (sent_with == tag).then_some(bytes)
    }

    fn accept_parcel(&self, from: NodeId, tag: RoundTag, bytes: Vec<u8>) {
        self.state.lock().unwrap().parcels.insert(from, (tag, bytes));
        if let Err(error) = self.mesh.send(from, tag, Body::Reply(Vec::new())) {
            tracing::debug!("{error:#}");
        }
    }

    fn with_index<T>(&self, action: impl FnOnce(&mut SocketIndex) -> T) -> T {
        action(self.state.lock().unwrap().index.get_or_insert_default())
    }

    fn reply(&self, message: MeshMessage) {
        let MeshMessage { from, tag, body: Body::Query(ref queries) } = message else { return };
        let mut state = self.state.lock().unwrap();
        let Some(index) = state.index.as_mut().filter(|index| index.tag == tag) else {
            state.early_queries.insert(from, message);
            return;
        };
        if index.ignored.contains(&from) {
            return;
        }
        index.replied_to.insert(from);
        let statuses = index.look_up_all(from, queries);
        drop(state);
        if let Err(error) = self.mesh.send(from, tag, Body::Reply(statuses)) {
            tracing::debug!("{error:#}");
            self.with_index(|index| {
                index.replied_to.remove(&from);
                index.arriving.retain(|&(node, _)| node != from);
            });
        }
    }
}
