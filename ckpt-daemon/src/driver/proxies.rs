//! The sockets and starters of one session's proxies.
//!
//! Each session has a new port and a new secret, so that no straggler of an earlier one can join it.

use super::{
    broadcasts::Broadcasts,
    connection::{self, Link, ProxyCall},
    inbox::{Inbox, Input},
    port::Port,
    route::{self, StartMethod},
    starter::{self, LauncherProcess, RunningStarter},
    witness,
};
use crate::{
    job::{Host, settings::Settings},
    protocol::{
        broadcast::{FAN_OUT, MAX_DIRECT_BYTES},
        link::{self, Frame, ProxyId},
        message::{Callback, Ticket, ToLauncher, ToProxy},
        timing::Timing,
    },
    slurm::sigterm_guard::{self, SrunGuard},
    supervisor::{
        action::{ProxyLaunch, SessionId},
        event::{Event, ProxyEvent, SessionEvent, StarterInfo},
    },
};
use anyhow::Result;
use ckpt_abi::message::NodeId;
use ckpt_lib::secret::Secret;
use std::{collections::HashMap, net::SocketAddr};
use tokio::{net::TcpStream, sync::mpsc, task::AbortHandle};

pub struct ProxyIo {
    session: SessionId,
    /// The session's part of each `ProxyId`.
    token: u64,
    timing: Timing,
    inbox: Inbox,
    /// The port is open until every proxy has connected, or longer if there is no `command_port`.
    port: Option<Port>,
    /// The proxies admit each other by this too, so one that a move starts gets the same.
    secret: Option<Secret>,
    /// Where proxies call again after a failure, if not at `port`.
    command_port: Option<Callback>,
    /// Where messages for each node are queued, until it is dismissed.
    senders: HashMap<NodeId, mpsc::UnboundedSender<Frame>>,
    /// The queues of the nodes that have not connected.
    unconnected: HashMap<NodeId, mpsc::UnboundedReceiver<Frame>>,
    /// Where each node's further calls go until it is dismissed, and the number of its latest connection.
    calls: HashMap<NodeId, (mpsc::UnboundedSender<ProxyCall>, u64)>,
    links: HashMap<NodeId, AbortHandle>,
    broadcasts: Broadcasts,
    /// An entry is `None` once its starter has been killed.
    starters: Vec<Option<RunningStarter>>,
    srun_guards: Vec<SrunGuard>,
    /// How many of the starters have been given a guard, if they needed one.
    guarded_starters: usize,
}

impl ProxyIo {
    pub fn new(launch: &ProxyLaunch, token: u64, command_port: Option<Callback>, inbox: Inbox) -> Self {
        Self {
            session: launch.session,
            token,
            timing: Timing(launch.settings.heartbeat()),
            inbox,
            port: None,
            command_port,
            secret: None,
            senders: HashMap::new(),
            unconnected: HashMap::new(),
            calls: HashMap::new(),
            links: HashMap::new(),
            broadcasts: Broadcasts::default(),
            starters: Vec::new(),
            srun_guards: Vec::new(),
            guarded_starters: 0,
        }
    }

    /// Opens the port if it is closed, and spawns starters. `spawned` lists those that run, even after an error.
    pub async fn start(
        &mut self,
        launch: &ProxyLaunch,
        process: &LauncherProcess,
        spawned: &mut Vec<StarterInfo>,
    ) -> Result<()> {
        for &node in launch.hosts.keys() {
            let (sender, receiver) = mpsc::unbounded_channel();
            self.senders.insert(node, sender);
            self.unconnected.insert(node, receiver);
        }
        let launcher_exec = launch.settings.launcher_exec.as_ref().map(|path| launch.folders.host_path(path).into());
        let settings = &Settings { launcher_exec, ..launch.settings.clone() };
        let ProxyLaunch { hosts, suspect_hosts, settings: route_settings, .. } = launch.clone();
        let route = tokio::task::spawn_blocking(move || route::find(&hosts, &suspect_hosts, &route_settings)).await??;
        let port = self.port.take().map_or_else(|| self.open_port(launch), Ok)?;
        let addresses: Vec<SocketAddr> = route.addresses.iter().map(|&ip| (ip, port.number()).into()).collect();
        let secret = self.secret.insert(port.secret().clone()).clone();
        let callback = self.command_port.clone().unwrap_or_else(|| port.callback());
        self.port = Some(port);
        for group in route.groups {
            let ticket = Ticket {
                launcher: addresses.clone(),
                secret: secret.clone(),
                session: self.token,
                callback: callback.clone(),
                hosts: group.hosts.iter().map(|(host, nodes)| (host.name.clone(), nodes.clone())).collect(),
                sandbox: launch.sandbox,
                folders: launch.folders.clone(),
                timing: self.timing,
                has_broadcasts: launch.hosts.len() > FAN_OUT,
                verbosity: process.verbosity,
            };
            let (hosts, nodes): (Vec<Host>, Vec<Vec<NodeId>>) = group.hosts.into_iter().unzip();
            let command = starter::command(group.method, &hosts, &process.program, settings)?;
            let program = (group.method != StartMethod::Fork).then(|| command.get_program().display().to_string());
            let running =
                starter::spawn(command, group.method, &ticket, process, self.starters.len(), self.reporter())?;
            self.starters.push(Some(running));
            spawned.push(StarterInfo { program, nodes: nodes.concat() });
            // The starter gets its ticket, and commands their keep-alives, while the others are spawned.
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    fn open_port(&self, launch: &ProxyLaunch) -> Result<Port> {
        let inbox = self.inbox.clone();
        let range = launch.settings.port_range.map(|(low, high)| low..=high);
        let secret = self.secret.clone().map_or_else(Secret::generate, Ok)?;
        Port::open(
            range,
            secret,
            move |hello, stream| async move { inbox.send_input(Input::ProxyCall((hello, stream))) },
        )
    }

    fn reporter(&self) -> impl Fn(ProxyEvent) + Clone + Send + Sync + use<> {
        let inbox = self.inbox.clone();
        let session = self.session;
        move |event| inbox.send_for(session, SessionEvent::Proxy(event))
    }

    /// Takes up a proxy's connection, unless the proxy was dismissed. Only its first makes an event.
    pub fn admit(&mut self, (hello, stream): ProxyCall) -> Option<Event> {
        let node = hello.proxy.node;
        if hello.proxy.session != self.token || !self.senders.contains_key(&node) {
            connection::turn_away(stream);
            return None;
        }
        tracing::debug!("node {node} has connected");
        let event = self.unconnected.remove(&node).map(|frames| {
            let parent = self.broadcasts.add_proxy(&stream.socket, hello.broadcast_port);
            self.start_link(node, frames, parent);
            let connected = ProxyEvent::Connected { node, is_remote: is_remote(&stream.socket) };
            Event::Session(self.session, SessionEvent::Proxy(connected))
        });
        if let Some((calls, latest)) = self.calls.get_mut(&node)
            && hello.connection >= *latest
        {
            *latest = hello.connection;
            // A link that has ended has reported that.
            let _ = calls.send((hello, stream));
        }
        event
    }

    fn start_link(&mut self, node: NodeId, frames: mpsc::UnboundedReceiver<Frame>, parent: Option<SocketAddr>) {
        let (call_sender, calls) = mpsc::unbounded_channel();
        let task = tokio::spawn(Link::new(node, frames, parent).run(calls, self.reporter()));
        self.calls.insert(node, (call_sender, 0));
        self.links.insert(node, task.abort_handle());
        self.close_port_if_unneeded();
    }

    fn close_port_if_unneeded(&mut self) {
        if self.unconnected.is_empty() && self.command_port.is_some() {
            self.port = None;
        }
    }

    pub fn call_witnesses(&self, hosts: Vec<String>) {
        for host in hosts {
            let report = self.reporter();
            let answers = witness::answers(host, self.timing.try_timeout());
            tokio::spawn(async move {
                if answers.await {
                    report(ProxyEvent::WitnessAnswered);
                }
            });
        }
    }

    pub fn send(&mut self, nodes: &[NodeId], message: &ToProxy) -> Result<()> {
        let mut frames = link::encode_message(message)?;
        if nodes.len() > FAN_OUT && frames[0].len() > MAX_DIRECT_BYTES {
            frames = self.broadcasts.begin(message, nodes.iter().copied().collect())?;
        }
        nodes.iter().for_each(|&node| self.send_frames(node, &frames));
        Ok(())
    }

    fn send_frames(&self, node: NodeId, frames: &[Frame]) {
        let Some(sender) = self.senders.get(&node) else { return };
        for frame in frames {
            // A connection that has ended is reported by its own task.
            let _ = sender.send(frame.clone());
        }
    }

    /// Returns `event`, unless it is only about a broadcast.
    pub fn serve_broadcasts(&mut self, event: Event) -> Option<Event> {
        let Event::Session(session, SessionEvent::Proxy(ProxyEvent::Message(node, message))) = &event else {
            return Some(event);
        };
        match *message {
            ToLauncher::Fetch(id) if *session == self.session => self.send_frames(*node, &self.broadcasts.answer(id)),
            ToLauncher::HasFetched(id) if *session == self.session => self.broadcasts.note_fetched(id, *node),
            _ => return Some(event),
        }
        None
    }

    pub fn dismiss(&mut self, node: NodeId) {
        self.senders.remove(&node);
        self.unconnected.remove(&node);
        self.calls.remove(&node);
        self.broadcasts.note_dismissed(node);
        self.close_port_if_unneeded();
    }

    /// Reads no more from a node. Returns the name by which its proxy knows itself.
    pub fn disconnect(&mut self, node: NodeId) -> ProxyId {
        if let Some(link) = self.links.remove(&node) {
            link.abort();
        }
        ProxyId { session: self.token, node }
    }

    pub fn dismiss_all(&mut self) {
        self.port = None;
        self.senders.clear();
        self.unconnected.clear();
        self.calls.clear();
        for starter in self.starters.iter_mut().flatten() {
            starter.close_input();
        }
    }

    pub async fn guard_srun(&mut self) -> Result<()> {
        let first_unguarded = std::mem::replace(&mut self.guarded_starters, self.starters.len());
        for pid in self.starters[first_unguarded..].iter().flatten().filter_map(RunningStarter::srun_pid) {
            self.srun_guards.extend(sigterm_guard::guard_srun(pid).await?);
        }
        Ok(())
    }

    pub fn release_srun(&mut self) {
        self.srun_guards.clear();
    }

    pub fn kill_starter(&mut self, index: usize) {
        self.starters[index] = None;
    }
}

/// A connection within one host has the same address at both ends.
fn is_remote(stream: &TcpStream) -> bool {
    stream.peer_addr().map(|peer| peer.ip()).ok() != stream.local_addr().map(|local| local.ip()).ok()
}
