//! The senders of the datagrams that wait in Unix sockets.
//!
//! CRIU sends them all again from one socket, so that the receiver could not answer. At a restart we take them out
//! once more, and send each from the socket that it came from.

use crate::coordinator::Notices;
use crate::freeze::Frozen;
use crate::record;
use crate::resource::{FrozenContext, Resource, RestoreContext, StoreContext};
use crate::sys::net::{MAX_DATAGRAM_BYTES, peek_datagrams};
use anyhow::{Context, Result, ensure};
use ckpt_format::descriptors::UnixDatagramsRecord;
use ckpt_format::tcp::Descriptor;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, UnixAddr, recvmsg, sendmsg};
use socket2::{Domain, SockAddr, Socket, Type};
use std::collections::HashSet;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;

/// The Unix datagram sockets of a node's processes.
#[derive(Default)]
pub struct UnixDatagramsResource {
    saved: UnixDatagramsRecord,
}

impl Resource for UnixDatagramsResource {
    fn quiesce(&mut self, context: &FrozenContext) -> Result<()> {
        let job = context.job;
        let sockets = named_datagram_sockets(job)?;
        self.saved.queues.clear();
        for receiver in sockets.iter().filter(|named| named.socket.peer_addr().is_err()) {
            let senders = senders_to(receiver, &sockets).with_context(|| {
                format!(
                    "{} has unread datagrams in the Unix socket {}",
                    job.describe(receiver.descriptor.pid),
                    receiver.name
                )
            })?;
            self.saved.queues.extend(senders.iter().any(Option::is_some).then_some((receiver.descriptor, senders)));
        }
        Ok(())
    }

    fn store(&mut self, context: &mut StoreContext) -> Result<()> {
        record::write_optional(context.image, std::mem::take(&mut self.saved))
    }

    fn finish_restore(&mut self, context: &RestoreContext) -> Result<()> {
        let UnixDatagramsRecord { queues } = record::read_optional(context.image)?;
        for (receiver, senders) in queues {
            send_again(receiver, &senders, context.job, context.coordinator)
                .with_context(|| format!("cannot queue datagrams again for {}", context.job.describe(receiver.pid)))?;
        }
        Ok(())
    }
}

struct NamedSocket {
    descriptor: Descriptor,
    socket: Socket,
    name: UnixAddr,
}

/// Returns `None` for the address of a socket that has no name.
fn name_of(address: &SockAddr) -> Option<UnixAddr> {
    let in_file_system = address.as_pathname().map(UnixAddr::new);
    in_file_system.or_else(|| address.as_abstract_namespace().map(UnixAddr::new_abstract))?.ok()
}

fn named_datagram_sockets(job: &Frozen) -> Result<Vec<NamedSocket>> {
    let mut seen = HashSet::new();
    let mut found = Vec::new();
    for open in job.open_fds()?.iter().filter(|open| open.socket_inode().is_some_and(|inode| seen.insert(inode))) {
        if open.socket_protocol()? == "UNIX" {
            let socket = Socket::from(job.borrow(open)?);
            if socket.r#type()? == Type::DGRAM
                && let Some(name) = name_of(&socket.local_addr()?)
            {
                found.push(NamedSocket { descriptor: open.descriptor(), socket, name });
            }
        }
    }
    Ok(found)
}

fn senders_to(receiver: &NamedSocket, sockets: &[NamedSocket]) -> Result<Vec<Option<Descriptor>>> {
    let mut senders = Vec::new();
    // CRIU does not see an empty datagram once it has been peeked at.
    for (sender, _) in peek_datagrams(&receiver.socket)?.into_iter().filter(|(_, bytes)| !bytes.is_empty()) {
        let find = |name: UnixAddr| {
            let sender = sockets.iter().find(|sender| sender.name == name).map(|sender| sender.descriptor);
            sender.with_context(|| format!("the job does not hold their sender, {name}. Try again once they are read"))
        };
        senders.push(name_of(&sender).map(find).transpose()?);
    }
    if senders.iter().any(Option::is_some) {
        let address = address_of(receiver.descriptor, &receiver.socket)?;
        let is_reachable = address.path().is_none_or(Path::exists);
        ensure!(is_reachable, "its name no longer leads to it. Try again once they are read");
    }
    Ok(senders)
}

/// The address by which this process reaches a socket of the job's.
fn address_of(descriptor: Descriptor, socket: &Socket) -> Result<UnixAddr> {
    let name = name_of(&socket.local_addr()?).context("the socket has no name")?;
    let from_working_folder = |path| UnixAddr::new(&Path::new(&format!("/proc/{}/cwd", descriptor.pid)).join(path));
    Ok(name.path().map_or(Ok(name), from_working_folder)?)
}

/// Takes each datagram from the front of the queue and sends it to the back.
fn send_again(receiver: Descriptor, senders: &[Option<Descriptor>], job: &Frozen, notices: &dyn Notices) -> Result<()> {
    const MAX_PASSED_FDS: usize = 253;
    let borrow = |descriptor: Descriptor| job.borrow_fd(descriptor.pid, descriptor.fd).map(Socket::from);
    let socket = borrow(receiver)?;
    let address = address_of(receiver, &socket)?;
    let mut bytes = vec![0; MAX_DATAGRAM_BYTES];
    for &sender in senders {
        let mut control = nix::cmsg_space!([RawFd; MAX_PASSED_FDS], libc::ucred, libc::timespec);
        let mut parts = [IoSliceMut::new(&mut bytes)];
        let message = recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::MSG_DONTWAIT)?;
        let length = message.bytes;
        let mut passed_fds = Vec::new();
        for control in message.cmsgs()? {
            if let ControlMessageOwned::ScmRights(fds) = control {
                passed_fds.extend(fds);
            }
        }
        let rights = [ControlMessage::ScmRights(&passed_fds)];
        let parts = [IoSlice::new(&bytes[..length])];
        let send = |from: Socket| sendmsg(from.as_raw_fd(), &parts, &rights, MsgFlags::MSG_DONTWAIT, Some(&address));
        let outcome = sender.map(borrow).transpose()?.map(send);
        if let Some(Err(error)) = outcome {
            // The sender has been shut down since, for one.
            notices
                .notify(format!("a datagram for {} has lost its sender's name: {error}", job.describe(receiver.pid)));
        }
        if !matches!(outcome, Some(Ok(_))) {
            send(Socket::new(Domain::UNIX, Type::DGRAM, None)?)?;
        }
        passed_fds.into_iter().try_for_each(nix::unistd::close)?;
    }
    Ok(())
}
