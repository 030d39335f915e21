//! Joining the job's connections again, and sending their saved bytes again.
//!
//! With each node that it shares connections with, a proxy exchanges three messages: what it has
//! drained, where its sockets wait, and on which of them the bytes did not fit. Those few are
//! then joined a second time, through relays.

use super::{
    Node,
    join::{Berth, attach, await_connection},
    mesh::PATIENCE,
    message::{Message, Offer, Tag},
    options::SO_BUF_LOCK,
    relay::Relay,
    saved::Far,
    socket::{Ends, Tcp, stream_for, wait_for},
    survey::{End, Processes},
};
use crate::peers::Peers;
use anyhow::{Context, Result, bail};
use ckpt_link::message::NodeId;
use nix::poll::PollFlags;
use socket2::Socket;
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io,
    time::{Duration, Instant},
};

/// Bytes that have not moved for this long will not fit. To be wrong about it only costs a relay.
const STALL: Duration = Duration::from_millis(8);
/// The kernel's smallest receive buffer takes this much without being grown.
const ALWAYS_FITS: usize = 1 << 10;

/// One connection while it is being joined.
struct Joint {
    index: usize,
    wire: Ends,
    berth: Berth,
    /// For a relay: the socket that is joined in place of the job's.
    outer: Option<Socket>,
    /// What the other end had not read, and how much of that has been sent again.
    resend: Vec<u8>,
    sent: usize,
}

/// The far side of a relay whose near side is still to be made, with the bytes that it must send first.
pub type Outer = (Socket, Vec<u8>);

pub struct Rejoin<'a> {
    pub node: &'a Node,
    pub tag: Tag,
    pub ends: &'a mut [End],
    pub job: &'a dyn Processes,
    pub peers: &'a dyn Peers,
}

impl Rejoin<'_> {
    /// Joins all connections within the job, and gives the far sides of those that belong in accept queues.
    /// One whose other end has been lost is left as [`Far::Gone`].
    pub fn run(mut self) -> Result<HashMap<usize, Outer>> {
        let mut wanted = BTreeMap::<NodeId, Vec<(usize, Ends)>>::new();
        for (index, end) in self.ends.iter().enumerate() {
            if let Far::Job { node, wire } = end.saved.far {
                wanted.entry(node).or_default().push((index, wire));
            }
        }
        self.agree(&mut wanted)?;
        let mut outers = HashMap::new();
        let overfull = self.join(wanted, false, &mut outers)?;
        self.join(overfull, true, &mut outers)?;
        Ok(outers)
    }

    /// After a failed round this is also the proof that the other node has read all, so that we may disconnect.
    fn agree(&mut self, wanted: &mut BTreeMap<NodeId, Vec<(usize, Ends)>>) -> Result<()> {
        for (&other, list) in wanted.iter() {
            self.send(other, Message::Drained(list.iter().map(|&(_, wire)| wire).collect()));
        }
        for (&other, list) in wanted.iter_mut() {
            let theirs: HashSet<_> = match self.receive(other)? {
                Some(Message::Drained(wires)) => wires.into_iter().collect(),
                Some(_) => return Err(self.out_of_turn(other)),
                None => HashSet::new(),
            };
            list.extract_if(.., |(_, wire)| !theirs.contains(&wire.reversed())).for_each(|(i, _)| self.give_up(i));
        }
        wanted.retain(|_, list| !list.is_empty());
        Ok(())
    }

    /// Gives the connections whose bytes did not fit.
    fn join(
        &mut self,
        wanted: BTreeMap<NodeId, Vec<(usize, Ends)>>,
        relayed: bool,
        outers: &mut HashMap<usize, Outer>,
    ) -> Result<BTreeMap<NodeId, Vec<(usize, Ends)>>> {
        let mut joints = BTreeMap::new();
        for (other, list) in wanted {
            let prepare =
                |(index, wire)| self.prepare(other, index, wire, relayed).with_context(|| self.failure(index));
            let list = list.into_iter().map(prepare).collect::<Result<Vec<_>>>()?;
            self.offer(other, &list);
            joints.insert(other, list);
        }
        for (&other, list) in &mut joints {
            self.connect(other, list)?;
        }
        for (&other, list) in &joints {
            for joint in list {
                await_connection(self.socket(joint)?, PATIENCE, || self.peers.lost(other))
                    .with_context(|| self.failure(joint.index))?;
            }
        }
        self.refill(joints.values_mut().flatten().filter(|joint| joint.outer.is_none()).collect())?;

        let unfit = |joint: &Joint| joint.outer.is_none() && joint.sent < joint.resend.len();
        for (&other, list) in &joints {
            self.send(other, Message::Joined(list.iter().filter(|joint| unfit(joint)).map(|j| j.wire).collect()));
        }
        let mut overfull = BTreeMap::<_, Vec<_>>::new();
        for (other, list) in joints {
            let theirs: HashSet<_> = match self.receive(other)? {
                Some(Message::Joined(wires)) => wires.into_iter().collect(),
                Some(_) => return Err(self.out_of_turn(other)),
                None => {
                    list.iter().for_each(|joint| self.give_up(joint.index));
                    continue;
                }
            };
            for joint in list {
                let index = joint.index;
                if unfit(&joint) || theirs.contains(&joint.wire.reversed()) {
                    overfull.entry(other).or_default().push((index, joint.wire));
                } else {
                    self.complete(joint, outers).with_context(|| self.failure(index))?;
                }
            }
        }
        Ok(overfull)
    }

    fn prepare(&self, other: NodeId, index: usize, wire: Ends, relayed: bool) -> io::Result<Joint> {
        let end = &self.ends[index];
        let ip = match end.real {
            Some(_) => wire.local.ip(),
            None => self.node.layout.meeting_point(other, Some(end.saved.ends)),
        };
        let joint = |berth, outer| Joint { index, wire, berth, outer, resend: Vec::new(), sent: 0 };
        if !relayed && !end.saved.queued {
            let socket = end.socket()?;
            socket.disconnect()?;
            make_room(socket, end.saved.unread.len());
            // This fails if the program has tied the socket to a port that it shares, or to another network.
            if let Ok(berth) = Berth::prepare(socket, ip) {
                return Ok(joint(berth, None));
            }
        }
        let outer = stream_for(ip)?;
        Ok(joint(Berth::prepare(&outer, ip)?, Some(outer)))
    }

    fn offer(&self, other: NodeId, joints: &[Joint]) {
        // A relay delivers its end's bytes itself.
        let unread = |joint: &Joint| {
            Some(&self.ends[joint.index].saved.unread).filter(|b| !b.is_empty() && joint.outer.is_none())
        };
        let offer =
            |joint: &Joint| Offer { wire: joint.wire, address: joint.berth.address, resend: unread(joint).is_some() };
        self.send(other, Message::Offer(joints.iter().map(offer).collect()));
        joints.iter().filter_map(unread).for_each(|bytes| self.send(other, Message::Resend(bytes.clone())));
    }

    fn connect(&self, other: NodeId, joints: &mut [Joint]) -> Result<()> {
        let offers = match self.receive(other)? {
            Some(Message::Offer(offers)) => offers,
            Some(_) => return Err(self.out_of_turn(other)),
            None => return Ok(()),
        };
        let mut by_wire: HashMap<_, _> = joints.iter_mut().map(|joint| (joint.wire.reversed(), joint)).collect();
        for offer in offers {
            let joint = by_wire.remove(&offer.wire).ok_or_else(|| self.out_of_turn(other))?;
            self.socket(joint)?.start_connect(offer.address).with_context(|| self.failure(joint.index))?;
            match offer.resend.then(|| self.receive(other)).transpose()?.flatten() {
                Some(Message::Resend(bytes)) => joint.resend = bytes,
                Some(_) => return Err(self.out_of_turn(other)),
                None => {}
            }
        }
        Ok(())
    }

    /// Writes for as long as bytes keep moving towards the other end.
    fn refill(&self, mut joints: Vec<&mut Joint>) -> Result<()> {
        let mut last_progress = Instant::now();
        loop {
            joints.retain(|joint| joint.sent < joint.resend.len());
            if joints.is_empty() || last_progress.elapsed() > STALL {
                return Ok(());
            }
            let mut full = Vec::new();
            for joint in &mut joints {
                let socket = self.ends[joint.index].socket()?;
                let count = socket.write_some(&joint.resend[joint.sent..]).unwrap_or(0);
                joint.sent += count;
                if count > 0 {
                    last_progress = Instant::now();
                    self.peers.progress(count as u64);
                } else {
                    full.push((socket, PollFlags::POLLOUT));
                }
            }
            if full.len() == joints.len() {
                // POLLOUT comes only once a third of the buffer is free, and less may be all that we need.
                wait_for(full, Some(Duration::from_millis(1)))?;
            }
        }
    }

    fn complete(&mut self, joint: Joint, outers: &mut HashMap<usize, Outer>) -> io::Result<()> {
        let end = &mut self.ends[joint.index];
        match joint.outer {
            Some(outer) if end.saved.queued => drop(outers.insert(joint.index, (outer, joint.resend))),
            Some(outer) => {
                let (inner, unread) = (attach(end.socket()?, end.real)?, std::mem::take(&mut end.saved.unread));
                self.node.relays.add(Relay::between(inner, outer, unread, joint.resend)?);
            }
            None => {}
        }
        Ok(())
    }

    fn socket<'a>(&'a self, joint: &'a Joint) -> io::Result<&'a Socket> {
        joint.outer.as_ref().map_or_else(|| self.ends[joint.index].socket(), Ok)
    }

    fn give_up(&mut self, index: usize) {
        self.ends[index].saved.far = Far::Gone { reset: true };
    }

    fn is_lost(&self, node: NodeId) -> bool {
        self.node.layout.contact(node).is_none() || self.peers.lost(node)
    }

    /// A node that cannot be reached may have died just now: the wait for its reply gives the launcher time to say so.
    fn send(&self, other: NodeId, message: Message) {
        if !self.is_lost(other)
            && let Err(error) = self.node.mesh.send(other, self.tag, message)
        {
            self.peers.notice(format!("{error:#}"));
        }
    }

    fn receive(&self, other: NodeId) -> Result<Option<Message>> {
        if self.is_lost(other) { Ok(None) } else { self.node.mesh.receive(other, self.tag, true, self.peers) }
    }

    fn failure(&self, index: usize) -> String {
        format!("cannot rejoin {}", self.ends[index].describe(self.job))
    }

    fn out_of_turn(&self, other: NodeId) -> anyhow::Error {
        anyhow::anyhow!("the proxy of {} spoke out of turn", self.node.mesh.describe(other))
    }
}

/// Grows the receive buffer, which asking to be woken for no fewer bytes does with no privilege.
fn make_room(socket: &Socket, bytes: usize) {
    if bytes > ALWAYS_FITS {
        socket.set_int(libc::SOL_SOCKET, SO_BUF_LOCK, 0).ok();
        socket.set_int(libc::SOL_SOCKET, libc::SO_RCVLOWAT, bytes.try_into().unwrap_or(i32::MAX)).ok();
    }
}

/// Joins a pair of sockets of our own with each neighbour in the ring of nodes, as a round would.
pub fn rehearse(node: &Node, tag: Tag, peers: &dyn Peers) -> Result<()> {
    let mut neighbours = node.layout.ring().to_vec();
    neighbours.dedup();
    let mut trials = Vec::new();
    for other in neighbours {
        let ip = node.layout.meeting_point(other, None);
        let socket = stream_for(ip)?;
        let berth = Berth::prepare(&socket, ip).with_context(|| format!("cannot prepare a socket on {ip}"))?;
        let wire = Ends { local: berth.address, peer: berth.address };
        node.mesh.send(other, tag, Message::Offer(vec![Offer { wire, address: berth.address, resend: false }]))?;
        trials.push((other, socket, berth));
    }
    let failure = |other| {
        format!(
            "connections with {} could not be joined again after a checkpoint. \
             Hosts must be able to connect to each other on any TCP port, with no address translation",
            node.mesh.describe(other)
        )
    };
    for (other, socket, _) in &trials {
        let Some(Message::Offer(offers)) = node.mesh.receive(*other, tag, false, peers)? else {
            bail!(failure(*other))
        };
        offers.iter().try_for_each(|offer| socket.start_connect(offer.address)).with_context(|| failure(*other))?;
    }
    for (other, socket, _) in &trials {
        await_connection(socket, PATIENCE / 4, || peers.called_off()).with_context(|| failure(*other))?;
    }
    Ok(())
}
