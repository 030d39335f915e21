//! Serves the calls that our preloaded libraries make from inside ranks (see `ckpt_abi::call`).

use crate::channel::Channel;
use ckpt_abi::{
    call::{self, Answer, Call},
    frame,
    message::Rank,
};
use nix::poll::{PollFd, PollFlags};
use std::{
    io,
    os::{fd::AsFd, unix::net::UnixListener},
    path::Path,
};

/// The Unix socket on which ranks call the job root, and the connections that are open on it.
pub struct CallServer {
    listener: UnixListener,
    callers: Vec<Caller>,
}

/// One connection, which carries one call. It lasts until the rank closes it.
pub struct Caller {
    channel: Channel,
    state: CallerState,
}

#[derive(Clone, Copy, PartialEq)]
enum CallerState {
    /// The call has not arrived yet.
    Connected,
    /// The rank waits for a checkpoint. `in_image` is set once the job has paused with this call under way.
    AwaitingCheckpoint { in_image: bool },
    /// This rank holds checkpoints off until it closes the connection.
    Holding(Rank),
    /// Nothing is left to do but to wait for the rank to close the connection.
    Answered,
}

impl Caller {
    pub fn answer(&mut self, answer: &Answer) {
        self.channel.queue_frame(answer);
        self.state = CallerState::Answered;
    }

    /// Leaves the call unanswered until [`CallServer::finish_checkpoint`].
    pub fn wait_for_checkpoint(&mut self) {
        self.state = CallerState::AwaitingCheckpoint { in_image: false };
    }

    /// Grants `rank` a hold on checkpoints.
    pub fn hold(&mut self, rank: Rank) {
        self.answer(&Answer::Done);
        self.state = CallerState::Holding(rank);
    }

    fn serve(&mut self, handle: &mut impl FnMut(Rank, Call, &mut Caller)) -> io::Result<()> {
        self.channel.receive()?;
        if self.channel.received.len() > call::MAX_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        if self.state == CallerState::Connected
            && let Some(body) = self.channel.take_frame()?
        {
            let (rank, call) = frame::from_bytes(&body)?;
            handle(rank, call, self);
        }
        self.channel.flush()
    }
}

impl CallServer {
    pub fn listen(scratch: &Path) -> io::Result<Self> {
        let listener = call::at_socket(scratch, |path| UnixListener::bind(path))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, callers: Vec::new() })
    }

    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        let callers = self.callers.iter().map(|caller| caller.channel.writable_or_else_readable());
        callers.chain([PollFd::new(self.listener.as_fd(), PollFlags::POLLIN)])
    }

    /// Passes each new call to `handle`, and drops the connections that have closed or sent something invalid.
    pub fn serve(&mut self, mut handle: impl FnMut(Rank, Call, &mut Caller)) {
        while let Ok(mut channel) = self.listener.accept().and_then(|(stream, _)| Channel::new(stream)) {
            channel.queue(&call::GREETING);
            self.callers.push(Caller { channel, state: CallerState::Connected });
        }
        self.callers.retain_mut(|caller| caller.serve(&mut handle).is_ok());
    }

    /// Returns a rank that holds checkpoints off, if there is one.
    pub fn rank_with_hold(&self) -> Option<Rank> {
        self.callers.iter().find_map(|caller| match caller.state {
            CallerState::Holding(rank) => Some(rank),
            _ => None,
        })
    }

    /// Notes that the job is pausing, so that an image taken now contains every call that waits for a checkpoint.
    pub fn mark_waiting_calls_in_image(&mut self) {
        for caller in &mut self.callers {
            if let CallerState::AwaitingCheckpoint { in_image } = &mut caller.state {
                *in_image = true;
            }
        }
    }

    /// Answers the calls that wait for a checkpoint. One that came too late to be in the image is not told of a
    /// success, and waits for the next checkpoint.
    pub fn finish_checkpoint(&mut self, answer: &Answer) {
        for caller in &mut self.callers {
            let CallerState::AwaitingCheckpoint { in_image } = caller.state else { continue };
            if in_image || *answer == Answer::Failed {
                caller.answer(answer);
            }
        }
    }
}
