//! Making a frozen process send one of its descriptors to the proxy, on a kernel without `pidfd_getfd`.

use super::{Frozen, caller::Caller};
use crate::sys::net::receive_fd;
use anyhow::{Context, Result};
use ckpt_abi::paths;
use std::mem::offset_of;
use std::os::{fd::OwnedFd, unix::net::UnixDatagram};
use std::sync::{Mutex, PoisonError};

// The process is given a `msghdr`, then a control message with one descriptor, and then the proxy's address.
const CONTROL_AT: usize = size_of::<libc::msghdr>();
const FD_AT: usize = CONTROL_AT + size_of::<libc::cmsghdr>();
const ADDRESS_AT: usize = FD_AT + 8;
const PATH_AT: usize = ADDRESS_AT + offset_of!(libc::sockaddr_un, sun_path);

pub fn send_to_proxy(job: &Frozen, pid: i32, fd: i32) -> Result<OwnedFd> {
    /// Its lock also keeps two threads from tracing one process at once.
    static RECEIVER: Mutex<Option<UnixDatagram>> = Mutex::new(None);
    let path = format!("{}/handover", paths::WORK);
    let mut receiver = RECEIVER.lock().unwrap_or_else(PoisonError::into_inner);
    let receiver = match &mut *receiver {
        Some(receiver) => receiver,
        none => none.insert(UnixDatagram::bind(&path)?),
    };
    // A call that failed halfway may have left its descriptor behind.
    receiver.set_nonblocking(true)?;
    while receive_fd(receiver).is_ok() {}
    job.in_thread(pid, |caller| send(caller, fd, &path))?;
    Ok(receive_fd(receiver)?)
}

fn send(caller: &mut Caller, fd: i32, path: &str) -> Result<()> {
    let page = caller.pass(&[])?;
    caller.pass(&message(page, fd, path))?;
    let socket = caller.call(libc::SYS_socket, &[libc::AF_UNIX as u64, libc::SOCK_DGRAM as u64, 0])?;
    let socket = socket.context("it cannot open a socket")?;
    let sent = caller.call(libc::SYS_sendmsg, &[socket, page, libc::MSG_DONTWAIT as u64])?;
    caller.call(libc::SYS_close, &[socket])??;
    sent.map(drop).context("it cannot send it")
}

/// The arguments of `sendmsg`, as they are to lie at `address`.
fn message(address: u64, fd: i32, path: &str) -> Vec<u8> {
    let mut bytes = [&[0; PATH_AT], path.as_bytes(), &[0]].concat();
    let address_bytes = (bytes.len() - ADDRESS_AT) as u32;
    let mut set = |at: usize, value: &[u8]| bytes[at..at + value.len()].copy_from_slice(value);
    set(offset_of!(libc::msghdr, msg_name), &(address + ADDRESS_AT as u64).to_ne_bytes());
    set(offset_of!(libc::msghdr, msg_namelen), &address_bytes.to_ne_bytes());
    set(offset_of!(libc::msghdr, msg_control), &(address + CONTROL_AT as u64).to_ne_bytes());
    set(offset_of!(libc::msghdr, msg_controllen), &(ADDRESS_AT - CONTROL_AT).to_ne_bytes());
    set(CONTROL_AT + offset_of!(libc::cmsghdr, cmsg_len), &(FD_AT - CONTROL_AT + size_of::<i32>()).to_ne_bytes());
    set(CONTROL_AT + offset_of!(libc::cmsghdr, cmsg_level), &libc::SOL_SOCKET.to_ne_bytes());
    set(CONTROL_AT + offset_of!(libc::cmsghdr, cmsg_type), &libc::SCM_RIGHTS.to_ne_bytes());
    set(FD_AT, &fd.to_ne_bytes());
    set(ADDRESS_AT, &(libc::AF_UNIX as u16).to_ne_bytes());
    bytes
}
