//! What a rank knows of one of its MPI library's TCP connections.

use crate::{
    introduction::ConnectionName,
    marker::{KernelIdentity, Marker, TaggerLink},
    sys,
};
use ckpt_abi::flow::Tag;
use std::{net::SocketAddr, os::fd::RawFd, time::Duration};

/// A connection in use is looked at and marked afresh this often. So its tag follows a restart or a move, and comes
/// back if a tagger has lost it.
const REFRESH_INTERVAL: Duration = Duration::from_millis(250);
/// This many of a connection's first writes look for the peer's introduction. Later only a refresh does.
const EAGER_WRITES: u32 = 16;

pub struct Connection {
    fd: RawFd,
    /// Whether the peer has made the connection.
    pub is_accepted: bool,
    /// The peer's rank, as a tag holds it.
    pub peer_rank: Option<u16>,
    /// This is `None` until the socket is connected.
    pub identity: Option<KernelIdentity>,
    marker: Marker,
    /// The tag that the connection has been given since the last refresh.
    tag: Option<Tag>,
    refreshed_at: Duration,
    writes: u32,
}

impl Connection {
    pub fn new(fd: RawFd, is_accepted: bool) -> Self {
        Self {
            fd,
            is_accepted,
            peer_rank: None,
            identity: None,
            marker: Marker::default(),
            tag: None,
            refreshed_at: Duration::ZERO,
            writes: 0,
        }
    }

    /// Counts a write. Returns whether it is time for a refresh, which is then done.
    pub fn refresh_if_due(&mut self, now: Duration) -> bool {
        self.writes = self.writes.saturating_add(1);
        if self.identity.is_some() && now.abs_diff(self.refreshed_at) < REFRESH_INTERVAL {
            return false;
        }
        let identity = KernelIdentity::of(self.fd);
        if let Some(new) = identity.filter(|_| identity != self.identity) {
            self.marker.reset(&new);
        }
        self.identity = identity;
        self.tag = None;
        self.refreshed_at = now;
        true
    }

    pub fn is_new(&self) -> bool {
        self.writes <= EAGER_WRITES
    }

    /// Returns the known addresses of the end that has connected, and of the end that has accepted.
    pub fn ends(&self) -> Option<(SocketAddr, SocketAddr)> {
        let local = sys::known_local_address(self.fd)?;
        let peer = sys::known_peer_address(self.fd)?;
        Some(if self.is_accepted { (peer, local) } else { (local, peer) })
    }

    pub fn name(&self) -> Option<ConnectionName> {
        self.ends().map(|(connector, listener)| ConnectionName::new(connector, listener))
    }

    /// Gives `tag` to the bytes that are written from now on. It makes no system call if they would have it anyway.
    pub fn set_tag(&mut self, tag: Tag, link: &mut TaggerLink, now: Duration) {
        let Some(identity) = self.identity.filter(KernelIdentity::leaves_the_host) else { return };
        if self.tag.replace(tag) != Some(tag) {
            self.marker.mark(self.fd, &identity, tag, link, now);
        }
    }
}
