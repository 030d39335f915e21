//! Counts the TCP payload that leaves a host, by what its packets say.

use crate::Host;
use ckpt_abi::flow::Tag;
use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use nix::{
    sched::{CloneFlags, setns},
    sys::socket::{setsockopt, sockopt::RcvBufForce},
};
use socket2::{Domain, Socket, Type};
use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Read,
    net::{IpAddr, SocketAddr},
    thread,
};

/// The kernel keeps this much for the sniffer between two looks.
const BUFFER_BYTES: usize = 512 << 20;

/// Packets that agree in all but their payload.
#[derive(Clone, Debug)]
pub struct Stream {
    pub tag: Option<Tag>,
    pub dscp: u8,
    pub destination: SocketAddr,
    pub payload_bytes: usize,
}

pub struct Sniffer {
    socket: Socket,
    own_mac: Vec<u8>,
}

impl Sniffer {
    pub fn on(host: &Host) -> Self {
        let network = File::open(host.path("/proc/1/ns/net")).unwrap();
        let open = move || {
            setns(network, CloneFlags::CLONE_NEWNET).unwrap();
            let all_protocols = i32::from((libc::ETH_P_ALL as u16).to_be());
            Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(all_protocols.into())).unwrap()
        };
        let socket = thread::spawn(open).join().unwrap();
        setsockopt(&socket, RcvBufForce, &BUFFER_BYTES).unwrap();
        let mac = fs::read_to_string(host.path("/sys/class/net/eth0/address")).unwrap();
        Self { socket, own_mac: hex::decode(mac.trim().replace(':', "")).unwrap() }
    }

    /// Returns what has left the host since the last call.
    pub fn take(&mut self) -> Vec<Stream> {
        let mut totals: BTreeMap<_, usize> = BTreeMap::new();
        let mut frame = vec![0; 1 << 17];
        while let Ok(length) = self.socket.read(&mut frame) {
            let Ok(packet) = SlicedPacket::from_ethernet(&frame[..length]) else { continue };
            let Some(TransportSlice::Tcp(tcp)) = packet.transport.filter(|_| frame[6..12] == self.own_mac) else {
                continue;
            };
            let (ip, dscp) = match packet.net {
                Some(NetSlice::Ipv4(ip)) => (IpAddr::from(ip.header().destination()), ip.header().dcp().value()),
                Some(NetSlice::Ipv6(ip)) => (IpAddr::from(ip.header().destination()), ip.header().dscp().value()),
                _ => continue,
            };
            let key = (*frame.first_chunk::<6>().unwrap(), dscp, SocketAddr::new(ip, tcp.destination_port()));
            *totals.entry(key).or_default() += tcp.payload().len();
        }
        let stream = |((mac, dscp, destination), payload_bytes)| Stream {
            tag: Tag::from_mac(mac),
            dscp,
            destination,
            payload_bytes,
        };
        totals.into_iter().map(stream).collect()
    }
}
