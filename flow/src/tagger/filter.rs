//! The tagger's place among an interface's traffic filters, which is set over netlink as `tc` would set it.

use bytes::{Buf, BufMut};
use libc::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REQUEST};
use socket2::{Domain, Socket, Type};
use std::{
    io::{self, Read},
    os::fd::{AsRawFd, BorrowedFd},
};

/// `tc filter show dev IFACE egress` shows this name, and the next number as preference and as handle.
const NAME: &[u8] = b"ckpt-tagger\0";
const PREFERENCE: u32 = 0xce;

const CLSACT_HANDLE: u32 = 0xffff_0000;
const CLSACT_PARENT: u32 = 0xffff_fff1;
const EGRESS: u32 = 0xffff_fff3;

const TCA_BPF_FD: u16 = 6;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;

const NETLINK_HEADER_BYTES: usize = 16;

/// Adds the filter or replaces it. The `clsact` qdisc that holds it does not queue, and may hold others' filters too.
pub fn attach(interface: usize, program: BorrowedFd) -> io::Result<()> {
    let mut qdisc = tc_message(interface, CLSACT_HANDLE, CLSACT_PARENT, 0);
    put_attribute(&mut qdisc, libc::TCA_KIND, b"clsact\0");
    request(libc::RTM_NEWQDISC, NLM_F_CREATE | NLM_F_ACK, &qdisc)?;

    let mut options = Vec::new();
    put_attribute(&mut options, TCA_BPF_FD, &program.as_raw_fd().to_ne_bytes());
    put_attribute(&mut options, TCA_BPF_NAME, NAME);
    put_attribute(&mut options, TCA_BPF_FLAGS, &TCA_BPF_FLAG_ACT_DIRECT.to_ne_bytes());
    let mut filter = our_filter(interface);
    put_attribute(&mut filter, libc::TCA_OPTIONS, &options);
    request(libc::RTM_NEWTFILTER, NLM_F_CREATE | NLM_F_ACK, &filter).map(drop)
}

pub fn detach(interface: usize) -> io::Result<()> {
    request(libc::RTM_DELTFILTER, NLM_F_ACK, &our_filter(interface)).map(drop)
}

pub fn is_attached(interface: usize) -> io::Result<bool> {
    let filters = request(libc::RTM_GETTFILTER, NLM_F_DUMP, &tc_message(interface, 0, EGRESS, 0))?;
    Ok(filters.windows(NAME.len()).any(|bytes| bytes == NAME))
}

fn our_filter(interface: usize) -> Vec<u8> {
    let all_protocols = u32::from((libc::ETH_P_ALL as u16).to_be());
    let mut message = tc_message(interface, PREFERENCE, EGRESS, PREFERENCE << 16 | all_protocols);
    put_attribute(&mut message, libc::TCA_KIND, b"bpf\0");
    message
}

/// Encodes a `struct tcmsg`.
fn tc_message(interface: usize, handle: u32, parent: u32, info: u32) -> Vec<u8> {
    [libc::AF_UNSPEC as u32, interface as u32, handle, parent, info].map(u32::to_ne_bytes).concat()
}

fn put_attribute(message: &mut Vec<u8>, kind: u16, value: &[u8]) {
    message.put_u16_ne(4 + value.len() as u16);
    message.put_u16_ne(kind);
    message.put_slice(value);
    message.resize(message.len().next_multiple_of(4), 0);
}

/// Sends a request to the kernel, and returns the bodies of its answers, joined.
fn request(kind: u16, flags: i32, body: &[u8]) -> io::Result<Vec<u8>> {
    let mut message = Vec::new();
    message.put_u32_ne((NETLINK_HEADER_BYTES + body.len()) as u32);
    message.put_u16_ne(kind);
    message.put_u16_ne((NLM_F_REQUEST | flags) as u16);
    message.put_bytes(0, 8);
    message.put_slice(body);
    let mut socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, Some(libc::NETLINK_ROUTE.into()))?;
    socket.send(&message)?;

    let mut bodies = Vec::new();
    let mut datagram = vec![0; 1 << 16];
    loop {
        let length = socket.read(&mut datagram)?;
        let mut rest = &datagram[..length];
        while !rest.is_empty() {
            let mut header = rest;
            let length = header.get_u32_ne() as usize;
            let kind = i32::from(header.get_u16_ne());
            let mut body = &rest[NETLINK_HEADER_BYTES..length];
            if kind == libc::NLMSG_ERROR || kind == libc::NLMSG_DONE {
                return match body.get_i32_ne() {
                    0.. => Ok(bodies),
                    error => Err(io::Error::from_raw_os_error(-error)),
                };
            }
            bodies.put_slice(body);
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
