//! Starts step roots, and carries the bytes between them and their clients (see `ckpt_abi::step`).

use crate::{channel::Channel, link::Link};
use ckpt_abi::{
    call, frame,
    message::{FromRoot, NodeId, Up},
    step::{self, ClientId, FromClient, Packet, ToClient},
};
use libc::pid_t;
use nix::poll::{PollFd, PollFlags};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io, mem,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    process::Command,
};

pub struct StepServer {
    node: NodeId,
    scratch: PathBuf,
    listener: UnixListener,
    last_client: ClientId,
    clients: BTreeMap<ClientId, Client>,
    /// The links of this node's step roots, by their client's node and id.
    step_roots: BTreeMap<(NodeId, ClientId), Channel>,
    /// The scratch folder of each step root that has not been reaped.
    folders: BTreeMap<pid_t, PathBuf>,
}

struct Client {
    channel: Channel,
    /// The nodes on which it has started a step root.
    nodes: BTreeSet<NodeId>,
}

impl StepServer {
    pub fn listen(node: NodeId, scratch: &Path) -> io::Result<Self> {
        let listener = call::at_named_socket(scratch, step::SOCKET, |path| UnixListener::bind(path))?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            node,
            scratch: scratch.into(),
            listener,
            last_client: 0,
            clients: BTreeMap::new(),
            step_roots: BTreeMap::new(),
            folders: BTreeMap::new(),
        })
    }

    /// Every channel is always read. What it can hold is bounded by the windows of the link inside it.
    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        let channels = self.clients.values().map(|client| &client.channel).chain(self.step_roots.values());
        channels.flat_map(Channel::readable_and_writable).chain([PollFd::new(self.listener.as_fd(), PollFlags::POLLIN)])
    }

    pub fn serve(&mut self, link: &mut Link) {
        while let Ok(mut channel) = self.listener.accept().and_then(|(stream, _)| Channel::new(stream)) {
            channel.queue(&call::GREETING);
            self.last_client += 1;
            self.clients.insert(self.last_client, Client { channel, nodes: BTreeSet::new() });
        }
        let mut packets = Vec::new();
        self.clients.retain(|&id, client| {
            let is_open = client.serve(id, &mut packets, link).is_ok();
            if !is_open {
                packets.extend(client.nodes.iter().map(|&node| (node, Packet::Close(id))));
            }
            is_open
        });
        self.step_roots.retain(|&(node, id), channel| {
            // A step root that has ended may have left its last words.
            let _ = channel.flush();
            let outcome = channel.receive();
            if !channel.received.is_empty() {
                packets.push((node, Packet::ToClient(id, Some(mem::take(&mut channel.received).into()))));
            }
            outcome.inspect_err(|_| packets.push((node, Packet::ToClient(id, None)))).is_ok()
        });
        for (node, packet) in packets {
            self.send(node, packet, link);
        }
    }

    /// Takes a packet from the job root of the node `from`.
    pub fn deliver(&mut self, from: NodeId, packet: Packet, link: &mut Link) {
        match packet {
            Packet::Open(id) => {
                if let Err(error) = self.start_step_root(from, id) {
                    let failure = FromRoot::Job(Up::Fatal(format!("cannot run ckpt for the step: {error}")));
                    self.send(from, Packet::ToClient(id, frame::encode(&failure).ok().map(Into::into)), link);
                    self.send(from, Packet::ToClient(id, None), link);
                }
            }
            Packet::ToStepRoot(id, bytes) => {
                if let Some(channel) = self.step_roots.get_mut(&(from, id)) {
                    channel.queue(&bytes);
                }
            }
            Packet::Close(id) => drop(self.step_roots.remove(&(from, id))),
            Packet::ToClient(id, bytes) => {
                if let Some(client) = self.clients.get_mut(&id) {
                    let message: ToClient = (from, bytes);
                    client.channel.queue_frame(&message);
                }
            }
        }
    }

    /// Cleans up after a child, if it was a step root.
    pub fn note_exit(&mut self, pid: pid_t) {
        if let Some(folder) = self.folders.remove(&pid) {
            let _ = fs::remove_dir_all(folder);
        }
    }

    fn send(&mut self, to: NodeId, packet: Packet, link: &mut Link) {
        if to == self.node {
            self.deliver(to, packet, link);
        } else if let Ok(bytes) = frame::to_bytes(&packet) {
            link.send_to_launcher(Up::Relay { to, packet: bytes.into() });
        }
    }

    fn start_step_root(&mut self, client_node: NodeId, id: ClientId) -> io::Result<()> {
        let folder = self.scratch.join(format!("step-{client_node}-{id}"));
        fs::create_dir(&folder)?;
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(self.scratch.join(step::CKPT));
        let child = command.arg(step::PROXY_COMMAND).current_dir(&folder).stdin(OwnedFd::from(theirs)).spawn()?;
        self.folders.insert(child.id() as pid_t, folder);
        self.step_roots.insert((client_node, id), Channel::new(ours)?);
        Ok(())
    }
}

impl Client {
    /// Adds what the client has sent to `packets`. It fails once the client has gone.
    fn serve(&mut self, id: ClientId, packets: &mut Vec<(NodeId, Packet)>, link: &mut Link) -> io::Result<()> {
        let _ = self.channel.flush();
        self.channel.receive()?;
        while let Some(body) = self.channel.take_frame()? {
            match frame::from_bytes(&body)? {
                FromClient::Bytes(node, bytes) => {
                    if self.nodes.insert(node) {
                        packets.push((node, Packet::Open(id)));
                    }
                    packets.push((node, Packet::ToStepRoot(id, bytes)));
                }
                FromClient::RankKilled(node, rank) => link.send_to_launcher(Up::StepRankKilled { node, rank }),
            }
        }
        Ok(())
    }
}
