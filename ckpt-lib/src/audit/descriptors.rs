//! Checking the job's descriptors.
//!
//! Paths are judged by their text where that will do, since `stat` makes an NFS client write a file's dirty pages out.

use super::mappings::is_on_hugetlbfs;
use super::obstacle::{Kind, Obstacle};
use crate::descriptors::{inotify::NotedPaths, terminals};
use crate::freeze::Frozen;
use crate::gpu::is_gpu_device;
use crate::process::{self, OpenFd};
use crate::sandbox;
use crate::sys::{self, net::SocketExt};
use anyhow::Result;
use ckpt_abi::paths::SHM;
use nix::poll::{PollFlags, PollTimeout};
use socket2::Socket;
use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

/// The kinds with an anonymous inode that come back.
const ANONYMOUS_KINDS: [&str; 6] = ["eventfd", "eventpoll", "signalfd", "timerfd", "inotify", "pidfd"];
const SOCKET_PROTOCOLS: [&str; 7] = ["TCP", "TCPv6", "UDP", "UDPv6", "UNIX", "UNIX-STREAM", "NETLINK"];
/// The devices that come back. Terminals are checked apart.
const DEVICES: [&str; 7] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/ptmx", "/dev/tty"];

fn obstacle(open: &OpenFd, kind: Kind) -> Obstacle {
    Obstacle { pid: open.pid, kind, object: Some(format!("descriptor {}, {}", open.fd, open.target.display())) }
}

/// Checks what kind of thing a descriptor is.
pub fn check(open: &OpenFd) -> Result<Option<Obstacle>> {
    let kind = match open.anonymous_kind() {
        Some("io_uring") => Some(Kind::IoUring),
        Some("perf_event") => Some(Kind::PerfEvent),
        Some("userfaultfd") => Some(Kind::Userfaultfd),
        Some("inotify") => NotedPaths::list()?.watches_of(open)?.is_none().then_some(Kind::UnknownWatch),
        Some(kind) if kind.starts_with("infiniband") => Some(Kind::RdmaDevice),
        Some(kind) => (!ANONYMOUS_KINDS.contains(&kind)).then_some(Kind::UnknownDescriptor),
        None if open.socket_inode().is_some() => {
            (!SOCKET_PROTOCOLS.contains(&open.socket_protocol()?.as_str())).then_some(Kind::UnknownSocket)
        }
        None if open.target_starts_with("pipe:") || open.target_starts_with("pidfd:") => None,
        None if open.target.is_absolute() => check_path(open)?,
        None => Some(Kind::UnknownDescriptor),
    };
    Ok(kind.map(|kind| obstacle(open, kind)))
}

fn check_path(open: &OpenFd) -> Result<Option<Kind>> {
    let path = &open.target;
    if is_gpu_device(path.as_os_str().as_bytes()) || DEVICES.iter().any(|device| path.as_os_str() == *device) {
        return Ok(None);
    }
    if sandbox::is_message_queue(open) {
        let status = fs::read_to_string(open.link())?;
        return Ok((!status.contains("NOTIFY_PID:0 ")).then_some(Kind::QueueNotification));
    }
    if open.target_starts_with("/memfd:") {
        let is_huge = sys::mmap::huge_page_bytes(open.metadata()?.dev()).is_some();
        let is_sealable = open.is_sealable_memfd()?;
        return Ok(if is_huge { Some(Kind::Hugetlbfs) } else { is_sealable.then_some(Kind::SealableMemfd) });
    }
    Ok(if path.starts_with("/dev/infiniband") {
        Some(Kind::RdmaDevice)
    } else if is_on_hugetlbfs(path) {
        Some(Kind::Hugetlbfs)
    } else if path.starts_with("/dev") && !path.starts_with(SHM) && !path.starts_with("/dev/pts") {
        (!open.metadata()?.is_dir()).then_some(Kind::Device)
    } else if open.target_starts_with("/secretmem (") || open.target_starts_with("/dmabuf:") {
        Some(Kind::UnknownDescriptor)
    } else {
        has_write_lease(open).then_some(Kind::WriteLease)
    })
}

fn has_write_lease(open: &OpenFd) -> bool {
    let is_write_lease = |lock: &str| lock.contains("LEASE") && lock.contains("WRITE");
    open.info().is_ok_and(|info| info.values("lock:").any(is_write_lease))
}

/// Looks for a write lease in a running process.
pub fn write_lease_of(pid: i32) -> Option<Obstacle> {
    let open_fds = process::open_fds(pid).ok()?;
    let leased = open_fds.iter().find(|open| open.target.is_absolute() && has_write_lease(open))?;
    Some(obstacle(leased, Kind::WriteLease))
}

/// This is only for the early warning. In a pause, the `files` resource decides.
pub fn large_unlinked_file(open: &OpenFd, file_limit: u64) -> Option<Obstacle> {
    let is_in_memory = open.target.starts_with(SHM) || open.target_starts_with("/memfd:");
    let is_large = || open.metadata().is_ok_and(|file| file.is_file() && file.nlink() == 0 && file.len() > file_limit);
    (open.is_unlinked() && !is_in_memory && is_large()).then(|| obstacle(open, Kind::LargeUnlinkedFile))
}

/// Checks what depends on the moment, or on the other processes.
pub fn queues_and_terminals(job: &Frozen) -> Result<Vec<Obstacle>> {
    let open_fds = job.open_fds()?;
    let masters: Vec<_> = open_fds.iter().filter(|open| terminals::is_master(open)).collect();
    let with_master: BTreeSet<_> = masters.into_iter().map(terminals::number_of_master).collect::<Result<_>>()?;
    let with_slave: BTreeSet<_> = open_fds.iter().filter_map(number_of_slave).collect();
    let mut sockets_seen = HashSet::new();
    let mut found = Vec::new();
    for open in open_fds {
        let kind = if open.socket_inode().is_some_and(|inode| sockets_seen.insert(inode)) {
            check_socket_queues(job, open)?
        } else if open.anonymous_kind() == Some("inotify") {
            terminals::reports(job.borrow(open)?, PollFlags::POLLIN, PollTimeout::ZERO)?.then_some(Kind::UnreadEvents)
        } else if terminals::is_master(open) {
            check_master(job, open, with_slave.contains(&terminals::number_of_master(open)?))?
        } else if open.target.starts_with("/dev/pts") && open.metadata()?.file_type().is_char_device() {
            (!number_of_slave(open).is_some_and(|number| with_master.contains(&number)))
                .then_some(Kind::OutsideTerminal)
        } else {
            None
        };
        found.extend(kind.map(|kind| obstacle(open, kind)));
    }
    Ok(found)
}

/// The number of one of the sandbox's own terminals.
fn number_of_slave(open: &OpenFd) -> Option<u64> {
    let number = open.target.strip_prefix("/dev/pts").ok()?.to_str()?.parse().ok()?;
    (open.metadata().ok()?.dev() == fs::metadata("/dev/pts").ok()?.dev()).then_some(number)
}

fn check_master(job: &Frozen, open: &OpenFd, has_slave: bool) -> Result<Option<Kind>> {
    let master = job.borrow(open)?;
    if sys::terminal::is_in_packet_mode(&master)? {
        return Ok(Some(Kind::PacketMode));
    }
    let slave_has_closed = terminals::reports(&master, PollFlags::POLLHUP, PollTimeout::ZERO)?;
    Ok((!has_slave && !slave_has_closed).then_some(Kind::HalfOpenTerminal))
}

fn check_socket_queues(job: &Frozen, open: &OpenFd) -> Result<Option<Kind>> {
    let protocol = open.socket_protocol()?;
    if protocol.starts_with("UDP") {
        let socket = Socket::from(job.borrow(open)?);
        Ok((socket.unacknowledged_bytes()? > 0).then_some(Kind::CorkedDatagram))
    } else if protocol.starts_with("UNIX") {
        let socket = Socket::from(job.borrow(open)?);
        let has_waiting = socket.is_listener()? && socket.ready_events(PollFlags::POLLIN)?.contains(PollFlags::POLLIN);
        // The job root's callers write nothing until they are accepted.
        let is_at_risk = has_waiting && open.pid != sandbox::JOB_ROOT_PID && !has_only_silent_clients(job, &socket)?;
        Ok(is_at_risk.then_some(Kind::UnacceptedConnection))
    } else {
        Ok(None)
    }
}

/// CRIU saves a connection that waits to be accepted only if the job holds its client, and that has sent nothing.
fn has_only_silent_clients(job: &Frozen, listener: &Socket) -> Result<bool> {
    let name = listener.local_addr()?;
    let mut unread_bytes = Vec::new();
    for open in job.open_fds()?.iter().filter(|open| open.socket_inode().is_some()) {
        let socket = Socket::from(job.borrow(open)?);
        if socket.peer_addr().is_ok_and(|peer| peer == name) {
            unread_bytes.push(socket.unacknowledged_bytes()?);
        }
    }
    Ok(unread_bytes.into_iter().max() == Some(0))
}
