//! One pretended proxy's connection, and what all of them share.

use crate::protocol::{Hello, Packet, ProxyId, Ticket, ToLauncher, ToProxy, Welcome};
use anyhow::{Context, Result};
use ckpt_abi::{frame, message::NodeId};
use ckpt_lib::secure::{self, Decryptor, Encryptor};
use serde::{Serialize, de::DeserializeOwned};
use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

const ACKNOWLEDGE_EVERY: u64 = 32;

#[derive(Default)]
pub struct Shared {
    nodes: usize,
    /// How many bytes have gone either way since the last line on stderr.
    bytes: AtomicUsize,
    /// How many times any node has finished a launch, a round or a restart.
    finishes: AtomicUsize,
    broadcasts: Mutex<HashMap<u64, Arc<OnceLock<ToProxy>>>>,
    writers: Mutex<Vec<Arc<Writer>>>,
}

struct Writer {
    socket: TcpStream,
    encryptor: Mutex<Encryptor>,
}

impl Shared {
    pub fn new(nodes: usize) -> Self {
        Self { nodes, ..Self::default() }
    }

    pub fn send_heartbeats(&self) {
        let heartbeat = Packet::Message(ToLauncher::Heartbeat { sent_at: Duration::ZERO, progress: 0, bytes: 0 });
        for writer in self.writers.lock().unwrap().clone() {
            // The node's own thread notices a closed connection.
            let _ = self.write(&writer, &heartbeat);
        }
    }

    fn write(&self, writer: &Writer, frame: &impl Serialize) -> Result<()> {
        let mut encryptor = writer.encryptor.lock().unwrap();
        let records = encryptor.encrypt(&frame::encode(frame)?);
        self.bytes.fetch_add(records.len(), SeqCst);
        Ok((&writer.socket).write_all(&records)?)
    }

    fn broadcast(&self, id: u64) -> Arc<OnceLock<ToProxy>> {
        Arc::clone(self.broadcasts.lock().unwrap().entry(id).or_default())
    }
}

pub struct Link<'a> {
    pub node: NodeId,
    shared: &'a Shared,
    writer: Arc<Writer>,
    decryptor: Decryptor,
    received: u64,
    has_parent: bool,
    /// The messages that have come while a broadcast was being fetched.
    early: Vec<ToProxy>,
}

impl<'a> Link<'a> {
    pub fn connect(ticket: &Ticket, node: NodeId, shared: &'a Shared) -> Result<Self> {
        let socket = TcpStream::connect(ticket.launcher.last().context("no address")?)?;
        socket.set_nodelay(true)?;
        let secure::SecureStream { socket, keys } = secure::call(socket, &ticket.secret)?;
        let writer = Arc::new(Writer { socket, encryptor: Mutex::new(keys.encryptor) });
        let proxy = ProxyId { session: ticket.session, node };
        shared.write(&writer, &Hello { proxy, connection: 0, received: 0, broadcast_port: Some(1) })?;
        shared.writers.lock().unwrap().push(Arc::clone(&writer));
        let decryptor = keys.decryptor;
        let mut link = Self { node, shared, writer, decryptor, received: 0, has_parent: false, early: Vec::new() };
        let Welcome::Accepted { parent } = link.read_frame()?;
        link.has_parent = parent.is_some();
        Ok(link)
    }

    pub fn send(&self, message: ToLauncher) -> Result<()> {
        self.shared.write(&self.writer, &Packet::Message(message))
    }

    /// Returns the next message other than a heartbeat.
    pub fn receive(&mut self) -> Result<ToProxy> {
        let message = if self.early.is_empty() { self.read_message()? } else { self.early.remove(0) };
        let ToProxy::Broadcast(id) = message else { return Ok(message) };
        let broadcast = self.shared.broadcast(id);
        if !self.has_parent {
            self.send(ToLauncher::Fetch(id))?;
            let bytes = loop {
                match self.read_message()? {
                    ToProxy::Fetched(bytes) => break bytes.context("a broadcast is gone")?,
                    other => self.early.push(other),
                }
            };
            broadcast.get_or_init(|| frame::from_bytes(&bytes).expect("a message"));
        }
        let message = broadcast.wait().clone();
        self.send(ToLauncher::HasFetched(id))?;
        Ok(message)
    }

    pub fn note_finished(&self, what: &str) {
        if (self.shared.finishes.fetch_add(1, SeqCst) + 1).is_multiple_of(self.shared.nodes) {
            eprintln!("the {what} took {} bytes", self.shared.bytes.swap(0, SeqCst));
        }
    }

    fn read_message(&mut self) -> Result<ToProxy> {
        let mut parts = Vec::new();
        loop {
            let message = match self.read_frame()? {
                Packet::Received(_) => continue,
                Packet::Message(message) => Some(message),
                Packet::Part { bytes, is_last } => {
                    parts.extend(bytes);
                    is_last.then(|| frame::from_bytes(&parts)).transpose()?
                }
            };
            self.received += 1;
            if self.received.is_multiple_of(ACKNOWLEDGE_EVERY) {
                self.shared.write(&self.writer, &Packet::<()>::Received(self.received))?;
            }
            if let Some(message) = message.filter(|message| !matches!(message, ToProxy::Heartbeat(_))) {
                return Ok(message);
            }
        }
    }

    fn read_frame<M: DeserializeOwned>(&mut self) -> Result<M> {
        let mut bytes = [0; 16 << 10];
        loop {
            if let Some(message) = self.decryptor.take_frame()? {
                return Ok(message);
            }
            let count = (&self.writer.socket).read(&mut bytes)?;
            anyhow::ensure!(count > 0, "the launcher has closed the connection");
            self.shared.bytes.fetch_add(count, SeqCst);
            self.decryptor.receive(&bytes[..count])?;
        }
    }
}
