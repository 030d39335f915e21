//! What the proxy says to the launcher, and where the launcher's messages go. The process ends with the link.

use super::broadcasts::Broadcasts;
use super::connect::reach_launcher;
use super::link::{Link, LinkEnd};
use super::permit::Permit;
use crate::folders::FolderMap;
use crate::protocol::link::ProxyId;
use crate::protocol::message::{Ticket, ToLauncher, ToProxy};
use crate::protocol::step::Step;
use crate::protocol::timing::Timing;
use anyhow::Result;
use ckpt_abi::frame;
use ckpt_abi::message::{NodeId, ToRoot};
use ckpt_lib::coordinator::{AllGather, CalledOff, Membership, Notices, Progress};
use ckpt_lib::listener::Listener;
use ckpt_lib::memory::Alarm;
use ckpt_lib::secure::SecureStream;
use ckpt_lib::this_process::wait_for_signal;
use ckpt_storage::{ChunkClaims, ChunkName};
use crossbeam_channel::{Receiver, Sender, unbounded};
use nix::sys::signal::Signal;
use serde_bytes::ByteBuf;
use std::net::{IpAddr, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

/// The sending side of the connection, which all of the proxy's threads share.
#[derive(Debug)]
pub struct Uplink {
    pub proxy: ProxyId,
    /// This host's end of the connection.
    pub address: IpAddr,
    /// The user is told of files by their present paths, which this gives.
    pub folders: FolderMap,
    pub timing: Timing,
    pub permit: Arc<Permit>,
    link: Arc<Link>,
    /// How many times any step has reported progress.
    progress: AtomicU64,
    /// How many bytes the round or restart under way has moved.
    bytes: AtomicU64,
    /// How many times the launcher has called a step off.
    call_offs: AtomicU64,
    lost_nodes: Mutex<Vec<NodeId>>,
    /// The answers to claims of chunks. The lock is held from a claim until its answer.
    chunk_owners: Mutex<Receiver<Vec<NodeId>>>,
}

/// The launcher's services for one step.
#[derive(Clone, Debug)]
pub struct StepCoordinator {
    uplink: Arc<Uplink>,
    /// The uplink's count of call-offs when the step arrived.
    call_offs_before: u64,
    node: NodeId,
    /// The results of the step's all-gathers. A call-off closes the channel.
    gathered: Receiver<Vec<ByteBuf>>,
    /// The step counts as called off once this is raised, too.
    memory_alarm: Option<Alarm>,
}

/// Connects, and starts the threads that send heartbeats and receive. What the launcher sends goes to `steps` if it
/// is for the proxy, and to `to_root` if it is for the job.
pub fn connect(
    ticket: &Ticket,
    node: NodeId,
    permit: Arc<Permit>,
    steps: Sender<(Step, StepCoordinator)>,
    to_root: Sender<ToRoot>,
) -> Result<Arc<Uplink>> {
    let stream = reach_launcher(ticket)?;
    let proxy = ProxyId { session: ticket.session, node };
    let (owners_sender, chunk_owners) = unbounded();
    let uplink = Arc::new(Uplink {
        proxy,
        address: stream.socket.local_addr()?.ip().to_canonical(),
        folders: ticket.folders.clone(),
        timing: ticket.timing,
        permit,
        link: Arc::new(Link::new(proxy, stream.socket.peer_addr()?.ip(), ticket.callback.clone(), ticket.timing)),
        progress: AtomicU64::default(),
        bytes: AtomicU64::default(),
        call_offs: AtomicU64::default(),
        lost_nodes: Mutex::default(),
        chunk_owners: Mutex::new(chunk_owners),
    });

    let sender = Arc::clone(&uplink);
    thread::spawn(move || sender.send_heartbeats());

    let (fetched_sender, fetched) = unbounded();
    let broadcasts = Broadcasts::new(ticket, Arc::clone(&uplink.link), fetched);
    let listener = ticket.has_broadcasts.then(|| broadcasts.listen()).transpose()?;
    let (message_sender, messages) = unbounded();
    let deliverer = Arc::clone(&uplink);
    thread::spawn(move || {
        let whole = messages.into_iter().map(|message| deliverer.fetch_if_broadcast(message, &broadcasts));
        deliverer.deliver(whole, &steps, &to_root, &owners_sender);
    });

    let receiver = Arc::clone(&uplink);
    thread::spawn(move || match receiver.receive(stream, listener.as_ref(), &message_sender, &fetched_sender) {
        LinkEnd::Dismissed => super::exit(),
        LinkEnd::Unreachable => {
            let waited = humantime::format_duration(receiver.timing.longest_reconnect());
            super::exit_saying(format!("it has not reached the launcher for {waited}"))
        }
    });
    Ok(uplink)
}

impl Uplink {
    pub fn send(&self, message: &ToLauncher) {
        self.link.send(message);
    }

    pub fn is_cut_off(&self) -> bool {
        self.link.is_cut_off()
    }

    /// Sends heartbeats, and reports SIGTERM in between.
    ///
    /// After SIGTERM the proxy does not outwait an outage, as Slurm requeues a job only once its steps have ended.
    fn send_heartbeats(&self) {
        let mut is_terminated = false;
        let mut connected_at = Instant::now();
        loop {
            self.send(&ToLauncher::Heartbeat {
                sent_at: self.permit.clock(),
                progress: self.progress.load(Relaxed),
                bytes: self.bytes.load(Relaxed),
            });
            if wait_for_signal(Signal::SIGTERM, self.timing.heartbeat_interval()) {
                self.send(&ToLauncher::Terminated);
                is_terminated = true;
            }
            if !self.is_cut_off() {
                connected_at = Instant::now();
            } else if is_terminated && connected_at.elapsed() >= self.timing.reconnect_after() {
                super::exit_saying("it was sent SIGTERM, and cannot reach the launcher".into());
            }
        }
    }

    /// Reads until the link ends. It never waits for a broadcast, as the permit must be renewed meanwhile.
    fn receive(
        &self,
        stream: SecureStream<TcpStream>,
        for_children: Option<&Listener>,
        messages: &Sender<ToProxy>,
        fetched: &Sender<Option<ByteBuf>>,
    ) -> LinkEnd {
        // The threads that read these queues end only with the process.
        self.link.run(stream, for_children.map(Listener::port), |message| match message {
            ToProxy::Heartbeat { permit_until } => self.permit.extend(permit_until.unwrap_or_default()),
            ToProxy::Fetched(bytes) => drop(fetched.send(bytes)),
            message => drop(messages.send(message)),
        })
    }

    fn fetch_if_broadcast(&self, message: ToProxy, broadcasts: &Broadcasts) -> ToProxy {
        let ToProxy::Broadcast(id) = message else { return message };
        // The launcher keeps a broadcast for each receiver that it has not dismissed.
        let Some(bytes) = broadcasts.fetch(id) else { super::exit() };
        self.send(&ToLauncher::HasFetched(id));
        frame::from_bytes(&bytes).unwrap_or_else(|error| super::exit_saying(format!("a broadcast is garbled: {error}")))
    }

    /// Passes the launcher's messages on, in order.
    fn deliver(
        self: &Arc<Self>,
        messages: impl Iterator<Item = ToProxy>,
        steps: &Sender<(Step, StepCoordinator)>,
        to_root: &Sender<ToRoot>,
        chunk_owners: &Sender<Vec<NodeId>>,
    ) {
        let mut world = Default::default();
        let mut node = self.proxy.node;
        let mut gathering: Option<Sender<_>> = None;
        // A queue that is closed has lost its reader to a failure, which has been reported.
        messages.for_each(|message| match message {
            ToProxy::World(sent) => world = *sent,
            ToProxy::Step(mut step) => {
                if let Step::SetUp(set_up) = &mut step {
                    set_up.world = std::mem::take(&mut world);
                    node = set_up.node;
                }
                if matches!(step, Step::Prepare(_) | Step::Restore(_) | Step::Introduce(_)) {
                    self.bytes.store(0, Relaxed);
                }
                let (sender, gathered) = unbounded();
                gathering = Some(sender);
                let call_offs_before = self.call_offs.load(Relaxed);
                let _ = steps.send((
                    step,
                    StepCoordinator { uplink: Arc::clone(self), call_offs_before, node, gathered, memory_alarm: None },
                ));
            }
            ToProxy::CallOff => {
                self.call_offs.fetch_add(1, Relaxed);
                gathering = None;
            }
            ToProxy::Shared(all) => {
                if let Some(step) = &gathering {
                    let _ = step.send(all);
                }
            }
            ToProxy::Claimed(owners) => {
                let _ = chunk_owners.send(owners);
            }
            ToProxy::Job(message) => {
                let _ = to_root.send(ToRoot::Job(message));
            }
            ToProxy::NodeLost(node) => self.lost_nodes.lock().expect("no thread panics with it locked").push(node),
            ToProxy::Broadcast(_) | ToProxy::Fetched(_) | ToProxy::Heartbeat { .. } => {}
        });
    }
}

impl StepCoordinator {
    /// The same services, for work that must end when memory runs short.
    pub fn guarded_by(&self, alarm: &Alarm) -> Self {
        Self { memory_alarm: Some(alarm.clone()), ..self.clone() }
    }

    /// Tells the launcher how long an image has taken to be drained.
    pub fn report_drain(&self, time: Duration) {
        self.uplink.send(&ToLauncher::Drained(time));
    }
}

impl Progress for StepCoordinator {
    fn advance(&self, bytes: u64) {
        self.uplink.progress.fetch_add(1, Relaxed);
        self.uplink.bytes.fetch_add(bytes, Relaxed);
    }

    fn is_called_off(&self) -> bool {
        self.uplink.call_offs.load(Relaxed) != self.call_offs_before
            || self.memory_alarm.as_ref().is_some_and(Alarm::is_raised)
    }
}

impl Notices for StepCoordinator {
    fn notify(&self, text: String) {
        self.uplink.send(&ToLauncher::Notice(self.uplink.folders.host_text(&text)));
    }
}

impl AllGather for StepCoordinator {
    fn all_gather_bytes(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.uplink.send(&ToLauncher::Share(bytes.into()));
        // The launcher keeps the deadline, and calls the step off when a node stalls.
        let all = self.gathered.recv().map_err(|_| CalledOff)?;
        Ok(all.into_iter().map(ByteBuf::into_vec).collect())
    }
}

impl ChunkClaims for StepCoordinator {
    fn claim(&self, names: &[ChunkName]) -> Vec<NodeId> {
        let owners = self.uplink.chunk_owners.lock().expect("a panic ends the process");
        self.uplink.send(&ToLauncher::Claim(names.to_vec()));
        // The channel closes only as the proxy ends.
        owners.recv().unwrap_or_default()
    }
}

impl Membership for StepCoordinator {
    fn this_node(&self) -> NodeId {
        self.node
    }

    fn is_lost(&self, node: NodeId) -> bool {
        self.uplink.lost_nodes.lock().expect("no thread panics with it locked").contains(&node)
    }
}
