//! The disks of the job's other hosts, which keep second copies of images. The connections are encrypted.

use crate::protocol::step::SetUp;
use crate::proxy::peers::{CONNECT_TIMEOUT, PeerPort};
use anyhow::{Context, Result};
use ckpt_abi::message::NodeId;
use ckpt_lib::{
    coordinator::{Coordinator, all_gather},
    listener::{Limits, Listener},
    secret::Secret,
    secure::SecureStream,
    tcp::Contact,
};
use ckpt_storage::{Channel, ImageId, LocalTier, NodeImage, Store};
use serde::{Deserialize, Serialize};
use socket2::SockRef;
use std::{io, net::TcpStream, thread, time::Duration};

/// Handshakes are few, since they use descriptors that a round keeps spare. Their grace is long,
/// since a proxy that is turned away does not try that host again.
const LIMITS: Limits = Limits { handshakes: 64, grace: Duration::from_secs(2), timeout: CONNECT_TIMEOUT };

/// What a node tells the others about its host's disk.
#[derive(Clone, Serialize, Deserialize)]
pub struct DiskServer {
    node: NodeId,
    contact: Contact,
    port: u16,
    /// The images on that disk of the checkpoint that is being restored. Only a host's first node lists them.
    images: Vec<ImageId>,
}

/// Serves this host's disk to the other hosts until it is dropped, and gives access to theirs.
pub struct Partners {
    _listener: Listener,
    pub own: DiskServer,
    /// The nodes on other hosts in node order, beginning after this node and wrapping round.
    others: Vec<DiskServer>,
    secret: Secret,
    /// The local folder, which names the other hosts' folders in messages too.
    folder: String,
    /// The timeout of each read and write on another host's disk.
    io_timeout: Duration,
}

impl Partners {
    /// Starts to serve `local`, and learns of the other hosts. All nodes must call this at once, but for those that
    /// arrive by a move.
    pub fn start(
        local: &LocalTier,
        set_up: &SetUp,
        secret: &Secret,
        own_contact: &Contact,
        coordinator: &dyn Coordinator,
    ) -> Result<Self> {
        let served = local.clone();
        let listener = Listener::open(0, secret.clone(), LIMITS, move |stream| {
            if let Err(error) = serve_on_new_thread(stream, served.clone()) {
                tracing::debug!("cannot serve another host: {error}");
            }
        });
        let listener = listener.context("cannot listen for other hosts' copies of checkpoints")?;

        let node = coordinator.this_node();
        let restored = set_up.image.as_ref().and_then(|image| image.id).map(|id| id.attempt);
        let mut images = local.images()?;
        images.retain(|id| Some(id.attempt) == restored && set_up.ranks_before == 0);
        let own = DiskServer { node, contact: own_contact.clone(), port: listener.port(), images };
        let all = if set_up.is_arriving { Vec::new() } else { all_gather(coordinator, &own)? };
        let mut partners = Self {
            _listener: listener,
            own,
            others: Vec::new(),
            secret: secret.clone(),
            folder: local.location().to_string(),
            // This is less than the launcher's timeout, so that there is time to turn to another copy.
            io_timeout: set_up.settings.stall_timeout() / 2,
        };
        partners.set_nodes(all);
        Ok(partners)
    }

    /// `all` has each node of the job.
    pub fn set_nodes(&mut self, mut all: Vec<DiskServer>) {
        all.retain(|other| !other.contact.is_on_host_of(&self.own.contact));
        all.sort_by_key(|other| (other.node < self.own.node, other.node));
        self.others = all;
    }

    /// The disk that keeps the second copy of this node's images, if the job has another host.
    pub fn disk_for_second_copy(&self) -> Option<Store> {
        self.others.first().map(|other| self.disk_of(other))
    }

    /// The other hosts' disks that had a copy of `image` when the restart began.
    pub fn disks_holding(&self, image: &NodeImage) -> Vec<Store> {
        let holders = self.others.iter().filter(|other| image.id.is_some_and(|id| other.images.contains(&id)));
        holders.map(|other| self.disk_of(other)).collect()
    }

    fn disk_of(&self, other: &DiskServer) -> Store {
        let port = PeerPort::new(&self.own.contact, &other.contact, other.port, &self.secret, self.io_timeout);
        let name = format!("{}:{}", other.contact.host(), self.folder);
        Store::partner(&name, Box::new(move || Ok(Box::new(port.connect()?) as Box<dyn Channel>)))
    }
}

fn serve_on_new_thread(mut stream: SecureStream<TcpStream>, local: LocalTier) -> io::Result<()> {
    // The caller keeps the timeouts. This end only needs to notice a host that has vanished.
    SockRef::from(&stream.socket).set_keepalive(true)?;
    thread::Builder::new().name("partner".into()).spawn(move || local.serve(&mut stream))?;
    Ok(())
}
