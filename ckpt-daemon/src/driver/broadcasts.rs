//! The launcher's end of `protocol::broadcast`.

use crate::protocol::{
    broadcast::{BroadcastId, parent_of},
    link::{self, Frame},
    message::ToProxy,
};
use ckpt_abi::{frame, message::NodeId};
use std::{
    collections::{HashMap, HashSet},
    io,
    net::SocketAddr,
};
use tokio::net::TcpStream;

#[derive(Default)]
pub struct Broadcasts {
    count: BroadcastId,
    unfinished: HashMap<BroadcastId, Broadcast>,
    /// Where each proxy passes broadcasts on, if it does, in the order in which they have connected.
    ports: Vec<Option<SocketAddr>>,
}

struct Broadcast {
    /// The answer to a proxy that asks for it.
    answer: Vec<Frame>,
    /// The receivers that do not have it yet.
    waiting: HashSet<NodeId>,
}

impl Broadcasts {
    /// Gives a proxy that has made its first connection a place in the tree, and returns its parent.
    pub fn add_proxy(&mut self, connection: &TcpStream, port: Option<u16>) -> Option<SocketAddr> {
        let ip = connection.peer_addr().ok().map(|address| address.ip().to_canonical());
        self.ports.push(ip.zip(port).map(SocketAddr::from));
        let mut parent = self.ports[parent_of(self.ports.len() - 1)?]?;
        if parent.ip().is_loopback() {
            // The parent is on this host, which the proxy has reached at that address.
            parent.set_ip(connection.local_addr().ok()?.ip().to_canonical());
        }
        Some(parent)
    }

    /// Keeps `message` until `receivers` have fetched it. Returns what to send them in its place.
    pub fn begin(&mut self, message: &ToProxy, receivers: HashSet<NodeId>) -> io::Result<Vec<Frame>> {
        self.count += 1;
        let answer = link::encode_message(&ToProxy::Fetched(Some(frame::to_bytes(message)?.into())))?;
        self.unfinished.insert(self.count, Broadcast { answer, waiting: receivers });
        link::encode_message(&ToProxy::Broadcast(self.count))
    }

    pub fn answer(&self, id: BroadcastId) -> Vec<Frame> {
        let finished = || link::encode_message(&ToProxy::Fetched(None)).expect("it is a constant");
        self.unfinished.get(&id).map_or_else(finished, |broadcast| broadcast.answer.clone())
    }

    pub fn note_fetched(&mut self, id: BroadcastId, node: NodeId) {
        let Some(broadcast) = self.unfinished.get_mut(&id) else { return };
        broadcast.waiting.remove(&node);
        if broadcast.waiting.is_empty() {
            self.unfinished.remove(&id);
        }
    }

    pub fn note_dismissed(&mut self, node: NodeId) {
        for id in Vec::from_iter(self.unfinished.keys().copied()) {
            self.note_fetched(id, node);
        }
    }
}
