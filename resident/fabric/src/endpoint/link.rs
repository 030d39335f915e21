//! An endpoint's connection to its proxy. A restart ends it, and the new proxy takes another.

use ckpt_abi::fabric::{Report, SOCKET, Welcome};
use ckpt_abi::frame;
use serde::de::DeserializeOwned;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::{fd::AsRawFd, unix::net::UnixStream};
use std::time::Duration;

pub struct Link(UnixStream);

impl Link {
    /// Connects, and sends `first`.
    pub fn open(first: &Report) -> io::Result<Self> {
        let link = Self(UnixStream::connect(SOCKET)?);
        link.send(first);
        Ok(link)
    }

    /// Waits until no round is under way. If the job is restarted from that round, it asks the new proxy.
    pub fn join() -> io::Result<(Self, Welcome)> {
        loop {
            let link = Self::open(&Report::Join)?;
            if let Some(welcome) = link.receive() {
                return Ok((link, welcome));
            }
        }
    }

    /// A connection that has ended shows at the next read.
    pub fn send(&self, report: &Report) {
        let _ = frame::write(&mut &*self, report);
    }

    /// Returns `None` once the connection has ended.
    pub fn receive<T: DeserializeOwned>(&self) -> Option<T> {
        frame::read(&mut &self.0).ok().flatten()
    }

    /// Waits for up to `timeout`, and returns whether a read would return.
    pub fn is_readable(&self, timeout: Duration) -> bool {
        let mut entry = libc::pollfd { fd: self.0.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        let timeout = libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
        // SAFETY: `entry` is one valid entry.
        unsafe { libc::ppoll(&mut entry, 1, &timeout, std::ptr::null()) > 0 }
    }

    pub fn close(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// The program may not have set SIGPIPE aside.
impl Write for &Link {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // SAFETY: the bytes are valid for their length.
        let sent = unsafe { libc::send(self.0.as_raw_fd(), bytes.as_ptr().cast(), bytes.len(), libc::MSG_NOSIGNAL) };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
