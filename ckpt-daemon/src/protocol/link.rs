//! Carries messages between the launcher and one proxy, each exactly once, over any number of TCP connections.
//!
//! Each connection is encrypted (`ckpt_lib::secure`). The proxy sends a [`Hello`], and the launcher answers with a
//! [`Welcome`]. Both say how many messages have arrived so far, and each side sends the rest again from its
//! [`Outbox`]. Every later frame is a [`Packet`]. A long message takes several, so no length is too much.
//!
//! An orderly close means that the sender has ended, or dismisses the proxy. So a side that only
//! leaves one connection for the next resets it, with [`reset_on_close`].

use ckpt_abi::{frame, message::NodeId};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;
use std::{collections::VecDeque, io, net::SocketAddr, os::fd::AsFd, sync::Arc, time::Duration};

/// A receiver acknowledges messages in batches of this many.
const ACKNOWLEDGE_EVERY: u64 = 32;
/// A longer message is sent in parts of this size.
const PART_BYTES: usize = 2 << 20;
/// The note in the prefix that lists the proxies which the launcher has given up and cannot reach.
pub const GIVEN_UP_NOTE: &str = "given-up";

/// An encoded packet, shared by all the nodes that get it.
pub type Frame = Arc<[u8]>;

/// Names one proxy among those of all sessions and launchers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProxyId {
    /// A random number that the proxies of one session share.
    pub session: u64,
    /// The node that it serves, unless a move has started it. It then has a number of its own.
    pub node: NodeId,
}

/// The proxy's first frame on a connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub proxy: ProxyId,
    /// Counts the proxy's connections, so that a late one does not replace a newer one.
    pub connection: u64,
    /// How many of the launcher's messages have arrived.
    pub received: u64,
    /// Where it passes [broadcasts](super::broadcast) on, if it does.
    pub broadcast_port: Option<u16>,
}

/// The launcher's first frame on a connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Welcome {
    Accepted {
        /// How many of the proxy's messages have arrived.
        received: u64,
        /// The proxy that it is to get broadcasts from, if not from the launcher.
        parent: Option<SocketAddr>,
    },
    /// The proxy is no longer part of the job, and must end.
    Dismissed,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Packet<M> {
    Message(M),
    /// A part of a message's CBOR. It counts as a message where those are acknowledged.
    Part {
        bytes: ByteBuf,
        is_last: bool,
    },
    /// This many messages have arrived, and need not be kept any more.
    Received(u64),
}

pub fn encode_message<M: Serialize>(message: &M) -> io::Result<Vec<Frame>> {
    // What is too long for one frame fails here, and is cut up like any long message.
    if let Some(whole) = frame::encode(&Packet::Message(message)).ok().filter(|whole| whole.len() <= PART_BYTES) {
        return Ok(vec![whole.into()]);
    }
    let bytes = frame::to_bytes(message)?;
    let count = bytes.len().div_ceil(PART_BYTES);
    let encode = |(index, part): (usize, &[u8])| {
        frame::encode(&Packet::<()>::Part { bytes: ByteBuf::from(part), is_last: index + 1 == count }).map(Frame::from)
    };
    bytes.chunks(PART_BYTES).enumerate().map(encode).collect()
}

/// The receiving end of a link, which outlasts each connection.
#[derive(Debug, Default)]
pub struct Arrivals {
    /// How many messages and parts have arrived.
    pub count: u64,
    /// The parts so far of a long message.
    parts: Vec<u8>,
}

impl Arrivals {
    /// Takes any packet but [`Packet::Received`], and returns the message that it completes, if any.
    pub fn add<M: DeserializeOwned>(&mut self, packet: Packet<M>) -> io::Result<Option<M>> {
        self.count += 1;
        match packet {
            Packet::Message(message) => Ok(Some(message)),
            Packet::Part { bytes, is_last } => {
                self.parts.extend_from_slice(&bytes);
                is_last.then(|| frame::from_bytes(&std::mem::take(&mut self.parts))).transpose()
            }
            Packet::Received(_) => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

/// The packet to send back, if any, once the number of messages that have arrived has become `received`.
pub fn acknowledgement(received: u64) -> Option<Frame> {
    let encode = || frame::encode(&Packet::<()>::Received(received)).expect("a number can be encoded").into();
    received.is_multiple_of(ACKNOWLEDGE_EVERY).then(encode)
}

/// Makes the close of `socket` a reset.
pub fn reset_on_close(socket: &impl AsFd) {
    // This fails only for what is not a socket.
    let _ = socket2::SockRef::from(socket).set_linger(Some(Duration::ZERO));
}

/// The messages that have been sent, and are not known to have arrived.
#[derive(Debug, Default)]
pub struct Outbox {
    /// How many messages came before the first of `frames`.
    acknowledged: u64,
    frames: VecDeque<Frame>,
}

impl Outbox {
    pub fn push(&mut self, frame: Frame) {
        self.frames.push_back(frame);
    }

    /// Drops the messages that are among the first `received` ever sent.
    pub fn acknowledge(&mut self, received: u64) {
        while self.acknowledged < received && self.frames.pop_front().is_some() {
            self.acknowledged += 1;
        }
    }

    /// The messages to send again to a peer that has got the first `received`.
    pub fn resend_after(&mut self, received: u64) -> io::Result<Vec<Frame>> {
        self.acknowledge(received);
        if self.acknowledged != received {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "its count of messages is wrong"));
        }
        Ok(self.frames.iter().cloned().collect())
    }
}

#[test]
fn exactly_the_messages_that_have_not_arrived_are_sent_again() {
    let mut outbox = Outbox::default();
    for byte in 0..5 {
        outbox.push([byte].into());
    }
    outbox.acknowledge(2);
    assert_eq!(outbox.resend_after(3).unwrap().concat(), [3, 4]);
    assert_eq!(outbox.resend_after(3).unwrap().concat(), [3, 4]);
    assert!(outbox.resend_after(2).is_err());
    assert!(outbox.resend_after(5).unwrap().is_empty());
    assert!(outbox.resend_after(6).is_err());
}

#[test]
fn a_message_of_any_length_arrives_whole_in_frames_of_a_bounded_size() {
    let mut random = fastrand::Rng::with_seed(5);
    let mut arrivals = Arrivals::default();
    let near_a_multiple = (1..=2).flat_map(|parts| (0..20).step_by(3).map(move |less| parts * PART_BYTES - less));
    for length in near_a_multiple.chain([0, 5 * PART_BYTES + 1]) {
        let mut message = ByteBuf::from(vec![0; length]);
        random.fill(&mut message);
        let mut arrived = Vec::new();
        for frame in encode_message(&message).unwrap() {
            assert!(frame.len() < PART_BYTES + 64);
            arrived.extend(arrivals.add::<ByteBuf>(frame::read(&mut &frame[..]).unwrap().unwrap()).unwrap());
        }
        assert!(arrived == [message], "{length} bytes");
    }
}
