//! The tagger's BPF program.
//!
//! A [`Declaration`] enters a connection's tag into a map, and is dropped. A TCP packet whose connection is in the
//! map gets the tag. The map's key holds the owner of the socket that the packet came from, as the kernel knows it,
//! so a declaration never applies to another user's connection.

use super::assembler::{Assembler, Condition::*, Helper, Instruction, Operation::*, Register, Register::*, Width::*};
use ckpt_abi::flow::{Declaration, Tag};
use std::os::fd::BorrowedFd;

/// Beyond this many, the connections that were used longest ago lose their tags until their ranks declare them again.
pub const MAX_CONNECTIONS: u32 = 1 << 17;

// A key has the socket's cookie, its owner, and the last four bytes of the peer's address. The address keeps a tag
// off a packet that has been redirected.
pub const KEY_BYTES: u32 = 16;
const KEY_COOKIE: i16 = 0;
const KEY_UID: i16 = 8;
const KEY_PEER: i16 = 12;

// A value has the latest tag, the one before, and the number of bytes that are still to be sent with that one.
pub const VALUE_BYTES: u32 = 24;
const VALUE_TAG: i16 = 0;
const VALUE_EARLIER_TAG: i16 = 8;
const VALUE_EARLIER_BYTES: i16 = 16;

// The stack holds a key, a value, and a copy of the part of the packet that is being read.
const KEY: i16 = -16;
const VALUE: i16 = -40;
const COPY: i16 = -80;

// These are fields of `struct __sk_buff`.
const SKB_LEN: i16 = 0;
const SKB_PROTOCOL: i16 = 16;
const SKB_INGRESS_IFINDEX: i16 = 36;

const ETHERNET_BYTES: i32 = 14;
const UDP_BYTES: i16 = 8;
/// The interface's further filters get the packet.
const TC_ACT_UNSPEC: i32 = -1;
const TC_ACT_SHOT: i32 = 2;

const PACKET: Register = R6;
/// Where the TCP or UDP header starts.
const TRANSPORT: Register = R8;
/// The connection's value in the map.
const ENTRY: Register = R9;

pub fn assemble(map: BorrowedFd) -> Vec<Instruction> {
    let mut code = Assembler::default();
    read_ip_header(&mut code);
    tag_tcp_packet(&mut code, map);
    take_declaration(&mut code, map);
    code.label("drop");
    code.exit_with(TC_ACT_SHOT);
    code.label("pass");
    code.exit_with(TC_ACT_UNSPEC);
    code.finish()
}

/// Fills in the key but for its cookie, and goes on to "tcp" or "udp".
fn read_ip_header(code: &mut Assembler) {
    const IPV4_WITHOUT_OPTIONS: i32 = 0x45;
    code.set(PACKET, R1);
    // A packet that this host only forwards comes from a namespace whose user numbers mean nothing here.
    code.load(U32, R1, PACKET, SKB_INGRESS_IFINDEX);
    code.jump_if(R1, NotEqual, 0, "pass");
    code.load(U32, R1, PACKET, SKB_PROTOCOL);
    code.jump_if(R1, Equal, in_network_order(libc::ETH_P_IPV6 as u16), "ipv6");
    code.jump_if(R1, NotEqual, in_network_order(libc::ETH_P_IP as u16), "pass");

    code.set(R2, ETHERNET_BYTES);
    copy_from_packet(code, 20);
    code.load(U8, R1, Frame, COPY);
    code.jump_if(R1, NotEqual, IPV4_WITHOUT_OPTIONS, "pass");
    code.load(U8, R7, Frame, COPY + 9);
    code.load(U32, R1, Frame, COPY + 16);
    code.set(TRANSPORT, ETHERNET_BYTES + 20);
    code.jump("transport");

    code.label("ipv6");
    code.set(R2, ETHERNET_BYTES);
    copy_from_packet(code, 40);
    code.load(U8, R7, Frame, COPY + 6);
    code.load(U32, R1, Frame, COPY + 36);
    code.set(TRANSPORT, ETHERNET_BYTES + 40);

    code.label("transport");
    code.store(U32, Frame, KEY + KEY_PEER, R1);
    code.set(R1, PACKET);
    code.call(Helper::GetSocketUid);
    code.store(U32, Frame, KEY + KEY_UID, R0);
    code.jump_if(R7, Equal, libc::IPPROTO_TCP, "tcp");
    code.jump_if(R7, Equal, libc::IPPROTO_UDP, "udp");
    code.jump("pass");
}

fn tag_tcp_packet(code: &mut Assembler, map: BorrowedFd) {
    code.label("tcp");
    code.set(R1, PACKET);
    code.call(Helper::GetSocketCookie);
    code.store(U64, Frame, KEY + KEY_COOKIE, R0);
    look_up(code, map, "pass");
    code.load(U64, R7, ENTRY, VALUE_EARLIER_BYTES);
    code.jump_if(R7, Greater, 0, "earlier bytes");
    code.set_address(R3, ENTRY, VALUE_TAG);
    code.jump("write tag");

    // The packet's payload is its length less its headers. The upper half of TCP's 13th byte counts its words.
    code.label("earlier bytes");
    code.set(R2, TRANSPORT);
    copy_from_packet(code, 13);
    code.load(U8, R1, Frame, COPY + 12);
    code.compute(R1, ShiftRight, 4);
    code.compute(R1, Multiply, 4);
    code.compute(R1, Add, TRANSPORT);
    code.load(U32, R2, PACKET, SKB_LEN);
    code.compute(R2, Subtract, R1);
    code.compute(R7, Subtract, R2);
    code.store(U64, ENTRY, VALUE_EARLIER_BYTES, R7);
    code.set_address(R3, ENTRY, VALUE_EARLIER_TAG);

    code.label("write tag");
    code.set(R1, PACKET);
    code.set(R2, 0);
    code.set(R4, 6);
    code.set(R5, 0);
    code.call(Helper::SkbStoreBytes);
    code.jump("pass");
}

fn take_declaration(code: &mut Assembler, map: BorrowedFd) {
    const DATAGRAM_BYTES: i32 = UDP_BYTES as i32 + Declaration::BYTES as i32;
    let field = |offset: usize| COPY + UDP_BYTES + offset as i16;
    code.label("udp");
    code.load(U32, R1, PACKET, SKB_LEN);
    code.compute(R1, Subtract, TRANSPORT);
    code.jump_if(R1, NotEqual, DATAGRAM_BYTES, "pass");
    code.set(R2, TRANSPORT);
    copy_from_packet(code, DATAGRAM_BYTES);
    code.load(U16, R1, Frame, COPY + 2);
    code.jump_if(R1, NotEqual, in_network_order(Declaration::PORT), "pass");
    code.load(U32, R1, Frame, field(0));
    code.jump_if(R1, NotEqual, i32::from_ne_bytes(Declaration::MAGIC), "pass");

    let tag = R8;
    let unsent = R7;
    // A user can write only tags, and no host's real address.
    code.store(U8, Frame, field(Declaration::TAG_OFFSET), i32::from(Tag::PREFIX));
    code.load(U64, tag, Frame, field(Declaration::TAG_OFFSET));
    code.load(U32, unsent, Frame, field(Declaration::UNSENT_OFFSET));
    code.load(U64, R1, Frame, field(Declaration::COOKIE_OFFSET));
    code.store(U64, Frame, KEY + KEY_COOKIE, R1);
    look_up(code, map, "new connection");
    code.load(U64, R2, ENTRY, VALUE_TAG);
    code.jump_if(R2, Equal, tag, "drop");

    // The unsent bytes may be of two earlier tags. They all get the one that most of them have.
    code.load(U64, R1, ENTRY, VALUE_EARLIER_BYTES);
    code.compute(R1, Multiply, 2);
    code.jump_if(R1, AtLeast, unsent, "change tag");
    code.store(U64, ENTRY, VALUE_EARLIER_TAG, R2);
    code.label("change tag");
    code.store(U64, ENTRY, VALUE_EARLIER_BYTES, unsent);
    code.store(U64, ENTRY, VALUE_TAG, tag);
    code.jump("drop");

    code.label("new connection");
    code.store(U64, Frame, VALUE + VALUE_TAG, tag);
    code.store(U64, Frame, VALUE + VALUE_EARLIER_TAG, tag);
    code.store(U64, Frame, VALUE + VALUE_EARLIER_BYTES, 0);
    code.set_map(R1, map);
    code.set_address(R2, Frame, KEY);
    code.set_address(R3, Frame, VALUE);
    code.set(R4, 0);
    code.call(Helper::MapUpdateElem);
}

/// Copies the packet's bytes from the offset in `R2` on. A packet that is too short is passed.
fn copy_from_packet(code: &mut Assembler, length: i32) {
    code.set(R1, PACKET);
    code.set_address(R3, Frame, COPY);
    code.set(R4, length);
    code.call(Helper::SkbLoadBytes);
    code.jump_if(R0, NotEqual, 0, "pass");
}

/// Points [`ENTRY`] at the key's value.
fn look_up(code: &mut Assembler, map: BorrowedFd, if_missing: &'static str) {
    code.set_map(R1, map);
    code.set_address(R2, Frame, KEY);
    code.call(Helper::MapLookupElem);
    code.jump_if(R0, Equal, 0, if_missing);
    code.set(ENTRY, R0);
}

fn in_network_order(number: u16) -> i32 {
    number.to_be().into()
}
