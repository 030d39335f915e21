//! The job root's end of the link, which is the pair of pipes that joins it to the proxy.

use crate::{
    channel::{self, Channel},
    sys,
};
use ckpt_abi::{
    frame,
    message::{FromRoot, HubRequest, ToRoot, Up},
    paths,
};
use nix::poll::PollFd;
use std::io::{self, ErrorKind};

/// Sends and receives the messages of `ckpt_abi::message` without blocking.
pub struct Link {
    input: Channel,
    output: Channel,
}

/// Whether `error` only says that the proxy has gone.
pub fn has_closed(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
}

impl Link {
    /// Takes over the two pipes that the job root was started with.
    pub fn inherit() -> io::Result<Self> {
        let input = Channel::new(sys::take_inherited_fd(paths::LINK_IN_FD)?)?;
        let output = Channel::new(sys::take_inherited_fd(paths::LINK_OUT_FD)?)?;
        Ok(Self { input, output })
    }

    /// Makes the pipes non-blocking again after a restart, which replaces them with new ones.
    pub fn after_restart(&self) -> io::Result<()> {
        self.input.set_nonblocking()?;
        self.output.set_nonblocking()
    }

    /// Queues a message for the proxy.
    pub fn send(&mut self, message: &FromRoot) {
        match frame::encode(message) {
            Ok(bytes) => self.output.queue(&bytes),
            Err(error) => self.send_to_launcher(Up::Fatal(format!("cannot pass on what the ranks exchange: {error}"))),
        }
    }

    /// Queues a message that the proxy passes on to the launcher.
    pub fn send_to_launcher(&mut self, message: Up) {
        self.send(&FromRoot::Job(message));
    }

    pub fn send_to_hub(&mut self, request: HubRequest) {
        self.send_to_launcher(Up::Hub(request));
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }

    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        [self.input.readable()].into_iter().chain(self.output.writable())
    }

    /// Returns the next message, if one has come.
    pub fn receive(&mut self) -> io::Result<Option<ToRoot>> {
        loop {
            if let Some(body) = self.input.take_frame()? {
                return frame::from_bytes(&body).map(Some);
            }
            if self.input.receive()? == 0 {
                return Ok(None);
            }
        }
    }

    /// Blocks until the next message comes. Meanwhile it writes what is queued, and serves nothing else.
    pub fn receive_blocking(&mut self) -> io::Result<ToRoot> {
        loop {
            self.flush()?;
            if let Some(message) = self.receive()? {
                return Ok(message);
            }
            let mut entries: Vec<_> = self.poll_fds().collect();
            channel::poll(&mut entries, None)?;
        }
    }
}
