//! Pipes and sockets that never block, so that no rank can hold the job root up.

use ckpt_abi::frame;
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    poll::{PollFd, PollFlags},
};
use serde::Serialize;
use std::{
    collections::VecDeque,
    fs::File,
    io::{self, ErrorKind, Read, Write},
    os::fd::{AsFd, OwnedFd},
};

/// The most bytes that are read at a time, which is the capacity of a pipe that has grown.
const READ_BYTES: usize = 1 << 18;

/// A descriptor, with what has been read from it and what is still to be written.
pub struct Channel {
    file: File,
    /// The bytes that have been read and that the owner has not taken out yet.
    pub received: Vec<u8>,
    /// How many bytes the last read has brought.
    last_count: usize,
    unsent: VecDeque<u8>,
}

impl Channel {
    pub fn new(descriptor: impl Into<OwnedFd>) -> io::Result<Self> {
        let channel =
            Self { file: descriptor.into().into(), received: Vec::new(), last_count: 0, unsent: VecDeque::new() };
        channel.set_nonblocking()?;
        Ok(channel)
    }

    /// Sets `O_NONBLOCK`. [`Channel::new`] does so too, so this is needed only if the descriptor is replaced.
    pub fn set_nonblocking(&self) -> io::Result<()> {
        fcntl(&self.file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(())
    }

    /// Reads what is available, and returns how many bytes that was. The end of the stream is an error.
    pub fn receive(&mut self) -> io::Result<usize> {
        let before = self.received.len();
        // With no room, the buffer would be filled by many small reads.
        self.received.reserve(self.last_count);
        let outcome = (&self.file).take(READ_BYTES as u64).read_to_end(&mut self.received);
        self.last_count = self.received.len() - before;
        match (outcome, self.last_count) {
            (Ok(_), 0) => Err(ErrorKind::UnexpectedEof.into()),
            (Err(error), 0) if !is_transient(&error) => Err(error),
            (_, count) => Ok(count),
        }
    }

    /// Takes the body of the first frame received, if all of it has come.
    pub fn take_frame(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Some(body) = frame::first_body(&self.received)? else { return Ok(None) };
        let end = frame::HEADER_BYTES + body.len();
        Ok(Some(self.received.drain(..end).skip(frame::HEADER_BYTES).collect()))
    }

    /// Adds bytes for [`Channel::flush`] to write.
    pub fn queue(&mut self, bytes: &[u8]) {
        self.unsent.extend(bytes);
    }

    /// Queues one message as a frame. A message that is too long for one is dropped.
    pub fn queue_frame(&mut self, message: &impl Serialize) {
        self.queue(&frame::encode(message).unwrap_or_default());
    }

    /// Returns how many queued bytes are not written yet.
    pub fn unsent(&self) -> usize {
        self.unsent.len()
    }

    /// Writes as many of the queued bytes as the descriptor takes without blocking.
    pub fn flush(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            match self.file.write(self.unsent.as_slices().0) {
                Ok(count) => {
                    self.unsent.drain(..count);
                }
                Err(error) if is_transient(&error) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Returns a poll entry that is ready when there is something to read.
    pub fn readable(&self) -> PollFd<'_> {
        PollFd::new(self.file.as_fd(), PollFlags::POLLIN)
    }

    /// Returns a poll entry that is ready when more can be written, or `None` if nothing is queued.
    pub fn writable(&self) -> Option<PollFd<'_>> {
        (!self.unsent.is_empty()).then(|| PollFd::new(self.file.as_fd(), PollFlags::POLLOUT))
    }

    /// Returns the poll entries of a socket that is read and written at the same time.
    pub fn readable_and_writable(&self) -> impl Iterator<Item = PollFd<'_>> {
        [self.readable()].into_iter().chain(self.writable())
    }

    /// Returns a poll entry for a request-and-reply socket, which is not read while a reply is unsent.
    pub fn writable_or_else_readable(&self) -> PollFd<'_> {
        self.writable().unwrap_or_else(|| self.readable())
    }

    /// Lets the pipe carry more with each call, if the kernel allows it.
    pub fn grow(&self) {
        if self.capacity() < READ_BYTES {
            let _ = fcntl(&self.file, FcntlArg::F_SETPIPE_SZ(READ_BYTES as i32));
        }
    }

    /// Returns how many bytes the pipe can hold.
    pub fn capacity(&self) -> usize {
        fcntl(&self.file, FcntlArg::F_GETPIPE_SZ).map_or(READ_BYTES, |bytes| bytes as usize)
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

/// Blocks until an entry is ready, the timeout has passed, or a signal interrupts the wait.
pub fn poll(entries: &mut [PollFd], timeout_ms: Option<u16>) -> io::Result<()> {
    match nix::poll::poll(entries, timeout_ms) {
        Ok(_) | Err(nix::Error::EINTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
