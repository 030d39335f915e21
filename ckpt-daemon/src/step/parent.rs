//! What the client of a spawned world has to do with the world that has spawned it.

use ckpt_abi::{
    frame,
    message::{HubRequest, NodeId, Ticket, World},
    step::{self, FromSpawnClient, ToSpawnClient},
};
use serde_bytes::ByteBuf;
use std::{collections::HashMap, io, os::unix::net::UnixStream};

/// The connection to the job root of the rank that has spawned this world.
pub struct Parent {
    stream: UnixStream,
    last_ticket: Ticket,
    /// For each request that waits for the parent's name service, its node and that node's own ticket.
    name_requests: HashMap<Ticket, (NodeId, Ticket)>,
}

impl Parent {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, last_ticket: 0, name_requests: HashMap::new() }
    }

    pub fn reader(&self) -> io::Result<UnixStream> {
        self.stream.try_clone()
    }

    pub fn note_started(&mut self, world: &World) -> io::Result<()> {
        frame::write(&mut self.stream, &FromSpawnClient::Started(Box::new(world.clone())))
    }

    pub fn note_failed(&mut self, status: u8) -> io::Result<()> {
        frame::write(&mut self.stream, &FromSpawnClient::Failed(status))
    }

    pub fn note_finished(&mut self) -> io::Result<()> {
        frame::write(&mut self.stream, &FromSpawnClient::Finished)
    }

    /// Passes a request for the name service on to the parent's, and gives any other request back.
    pub fn take_name_request(&mut self, node: NodeId, mut request: HubRequest) -> io::Result<Option<HubRequest>> {
        let Some(ticket) = step::name_ticket(&mut request) else { return Ok(Some(request)) };
        self.last_ticket += 1;
        self.name_requests.insert(self.last_ticket, (node, std::mem::replace(ticket, self.last_ticket)));
        frame::write(&mut self.stream, &FromSpawnClient::Name(request)).map(|()| None)
    }

    /// Returns the node that an answer is for, with its own ticket.
    pub fn answer(&mut self, message: ToSpawnClient) -> Option<(NodeId, Ticket, Option<ByteBuf>)> {
        let ToSpawnClient::Answer { ticket, value } = message else { return None };
        self.name_requests.remove(&ticket).map(|(node, ticket)| (node, ticket, value))
    }
}
