//! Encrypted links between proxies.
//!
//! A link carries messages one way. It is made on first use and then kept, so a proxy is linked only
//! to those that its node's connections lead to.

mod inbox;
pub mod message;
mod reader;

use super::{
    addresses::Layout,
    timeout::{OnTimeout, PEER_TIMEOUT, POLL_INTERVAL, PeerTimeout},
};
use crate::{
    coordinator::Coordinator,
    listener::{Limits, Listener},
    secret::Secret,
    secure::{self, SecureStream},
    sys::net::{SocketExt, poll_once, tcp_socket_for},
};
use anyhow::{Context, Result, anyhow};
use ckpt_abi::{frame, message::NodeId};
use crossbeam_channel::Sender;
use inbox::{Inbox, Queue};
use message::{Body, MeshMessage, RoundTag};
use nix::poll::PollFlags;
use reader::Reader;
use socket2::{Socket, TcpKeepalive};
use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
/// Keep-alive probes hold a link open in firewalls through the hours between rounds.
const KEEP_ALIVE: Duration = Duration::from_secs(120);
/// Handshakes are few, since they use descriptors that a round keeps spare. Their grace is long,
/// since a proxy that is turned away fails its round.
const LIMITS: Limits = Limits { handshakes: 32, grace: Duration::from_secs(2), timeout: HANDSHAKE_TIMEOUT };

/// The link to one node, if it is open. Each has its own lock, so a slow node delays no message to another.
type OutgoingLink = Arc<Mutex<Option<SecureStream<Socket>>>>;

/// One proxy's links to the others.
pub struct Mesh {
    this_node: NodeId,
    secret: Secret,
    listener: Listener,
    layout: Mutex<Option<Arc<Layout>>>,
    outgoing: Mutex<HashMap<NodeId, OutgoingLink>>,
    inbox: Arc<Inbox>,
}

impl Mesh {
    /// Opens the proxy's port. Queries go to `queries`, and other messages wait to be received.
    pub fn listen(this_node: NodeId, secret: Secret, queries: Sender<MeshMessage>) -> Result<Self> {
        let inbox = Arc::new(Inbox::new(queries));
        let reader = Reader::start(Arc::clone(&inbox))?;
        let listener =
            Listener::open(0, secret.clone(), LIMITS, move |link| reader.add(link.socket.into(), link.keys.decryptor))
                .context("cannot listen for the other proxies")?;
        Ok(Self { this_node, secret, listener, layout: Mutex::default(), outgoing: Mutex::default(), inbox })
    }

    pub fn port(&self) -> u16 {
        self.listener.port()
    }

    /// Says where the other proxies are. Nothing can be sent to them before this.
    pub fn set_layout(&self, layout: Arc<Layout>) {
        let Some(former) = self.layout.lock().unwrap().replace(Arc::clone(&layout)) else { return };
        self.outgoing.lock().unwrap().retain(|&node, _| former.contact(node) == layout.contact(node));
    }

    fn layout(&self) -> Option<Arc<Layout>> {
        self.layout.lock().unwrap().clone()
    }

    /// Names a node for messages.
    pub fn describe(&self, node: NodeId) -> String {
        self.layout().map_or(format!("node {node}"), |layout| layout.describe(node))
    }

    /// The error for a message that the protocol does not allow at this point.
    pub fn out_of_turn(&self, node: NodeId) -> anyhow::Error {
        anyhow!("the proxy of {} spoke out of turn", self.describe(node))
    }

    /// Tries once to send a message.
    pub fn send(&self, to: NodeId, tag: RoundTag, body: Body) -> Result<()> {
        let start = Instant::now();
        self.send_while(to, tag, body, false, &mut || start.elapsed() < PEER_TIMEOUT)
    }

    /// Sends a message without which the job is lost. It tries again until it succeeds or the receiver is lost.
    pub fn send_until_lost(&self, to: NodeId, tag: RoundTag, body: Body, coordinator: &dyn Coordinator) -> Result<()> {
        let mut timeout = PeerTimeout::new(OnTimeout::KeepWaiting, coordinator);
        let awaited = || format!("a connection to the proxy of {}", self.describe(to));
        let mut keep_trying = || !coordinator.is_lost(to) && timeout.check(awaited).is_ok();
        let result = self.send_while(to, tag, body, true, &mut keep_trying);
        if coordinator.is_lost(to) { Ok(()) } else { result }
    }

    fn send_while(
        &self,
        to: NodeId,
        tag: RoundTag,
        body: Body,
        retry: bool,
        keep_trying: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let message = MeshMessage { from: self.this_node, tag, body };
        if to == self.this_node {
            self.inbox.deliver(message);
            return Ok(());
        }
        let bytes = frame::encode(&message)?;
        let link = Arc::clone(self.outgoing.lock().unwrap().entry(to).or_default());
        let mut link = link.lock().unwrap();
        loop {
            let result = self.write_frame(to, &mut link, &bytes, keep_trying);
            if result.is_ok() || !retry || !keep_trying() {
                return result;
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Opens `link` if need be. A failure closes it, so that the next frame does not follow half of this one.
    fn write_frame(
        &self,
        to: NodeId,
        link: &mut Option<SecureStream<Socket>>,
        bytes: &[u8],
        keep_trying: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        // Nothing comes back on a link, so one that is readable has been closed or reset.
        let is_open = |open: &SecureStream<Socket>| {
            open.socket.ready_events(PollFlags::POLLIN).is_ok_and(|events| events.is_empty())
        };
        let mut open = match link.take().filter(is_open) {
            Some(open) => open,
            None => self.connect(to)?,
        };
        write_all(&open.socket, &open.keys.encryptor.encrypt(bytes), keep_trying)
            .with_context(|| format!("cannot write to the proxy of {}", self.describe(to)))?;
        *link = Some(open);
        Ok(())
    }

    /// Waits for the next message with `tag` that is no query and no reply. Returns `None` if the sender is lost.
    pub fn receive(
        &self,
        from: NodeId,
        tag: RoundTag,
        on_timeout: OnTimeout,
        coordinator: &dyn Coordinator,
    ) -> Result<Option<Body>> {
        self.receive_from_queue(from, Queue::Others, tag, on_timeout, coordinator)
    }

    /// Waits for a [`Body::Reply`] with `tag`. Returns `None` if the sender is lost.
    pub fn receive_reply(
        &self,
        from: NodeId,
        tag: RoundTag,
        on_timeout: OnTimeout,
        coordinator: &dyn Coordinator,
    ) -> Result<Option<Body>> {
        self.receive_from_queue(from, Queue::Replies, tag, on_timeout, coordinator)
    }

    fn receive_from_queue(
        &self,
        from: NodeId,
        queue: Queue,
        tag: RoundTag,
        on_timeout: OnTimeout,
        coordinator: &dyn Coordinator,
    ) -> Result<Option<Body>> {
        let mut timeout = PeerTimeout::new(on_timeout, coordinator);
        let body = self.inbox.take(from, queue, tag, POLL_INTERVAL, || {
            if coordinator.is_lost(from) {
                return Ok(false);
            }
            timeout.check(|| format!("the proxy of {}", self.describe(from)))?;
            Ok(true)
        })?;
        if body.is_some() {
            timeout.record_progress(0);
        }
        Ok(body)
    }

    /// Makes a link to `node`, trying each address of its host.
    fn connect(&self, node: NodeId) -> Result<SecureStream<Socket>> {
        let layout = self.layout();
        let contact = |node| layout.as_ref().and_then(|layout| layout.contact(node));
        let (own, other) =
            contact(self.this_node).zip(contact(node)).with_context(|| format!("node {node} is lost"))?;
        let mut failures = Vec::new();
        for ip in other.addresses_from(own) {
            let address = SocketAddr::new(ip, other.port);
            match self.connect_to_address(address) {
                Ok(link) => return Ok(link),
                Err(error) => failures.push(format!("{address}: {error}")),
            }
        }
        let cause = if failures.is_empty() { "it has no address of its own".to_owned() } else { failures.join("; ") };
        Err(anyhow!(
            "cannot reach the proxy of {} ({cause}). Hosts must be able to connect to each other on any TCP port; \
             -iface names the network to use",
            self.describe(node)
        ))
    }

    fn connect_to_address(&self, address: SocketAddr) -> io::Result<SecureStream<Socket>> {
        let socket = tcp_socket_for(address.ip())?;
        crate::traffic_class::apply(&socket);
        socket.connect_timeout(&address.into(), CONNECT_TIMEOUT)?;
        socket.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEP_ALIVE))?;
        secure::call(socket, &self.secret)
    }
}

fn write_all(link: &Socket, mut bytes: &[u8], keep_trying: &mut dyn FnMut() -> bool) -> io::Result<()> {
    loop {
        let written = link.write_some(bytes)?;
        bytes = &bytes[written..];
        if bytes.is_empty() {
            return Ok(());
        }
        if !keep_trying() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        poll_once([(link, PollFlags::POLLOUT)], POLL_INTERVAL)?;
    }
}
