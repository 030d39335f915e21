//! Cuts a rank's stdout or stderr into whole lines, so that the lines of different ranks do not mix.

use crate::channel::Channel;
use nix::poll::PollFd;
use std::{
    io,
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

/// A line of more bytes than this is passed on in pieces.
const LONGEST_LINE: usize = 1 << 20;
const USUAL_PIPE_BYTES: usize = 1 << 16;
/// An unfinished line that has waited this long is a prompt or a progress bar, and is passed on.
const PARTIAL_LINE_TIMEOUT: Duration = Duration::from_secs(1);

/// The pipe from a rank's stdout or stderr.
pub struct Output {
    /// This is `None` once every writer has closed the pipe.
    pipe: Option<Channel>,
    /// When the unfinished line in the buffer began to wait, if there is one.
    waiting_since: Option<Instant>,
    /// Only a pipe that has been found full is made larger, as a user's pipes share one allowance.
    has_grown: bool,
}

impl Output {
    pub fn new(pipe: impl Into<OwnedFd>) -> io::Result<Self> {
        Ok(Self { pipe: Some(Channel::new(pipe)?), waiting_since: None, has_grown: false })
    }

    pub fn poll_fd(&self) -> Option<PollFd<'_>> {
        self.pipe.as_ref().map(Channel::readable)
    }

    pub fn is_open(&self) -> bool {
        self.pipe.is_some()
    }

    pub fn has_partial_line(&self) -> bool {
        self.waiting_since.is_some()
    }

    /// Reads once, and returns the whole lines, or else an unfinished one that is overdue or too long.
    pub fn read(&mut self, now: Instant) -> Vec<u8> {
        let Some(pipe) = &mut self.pipe else { return Vec::new() };
        let Ok(count) = pipe.receive() else { return self.close() };
        if count >= USUAL_PIPE_BYTES && !std::mem::replace(&mut self.has_grown, true) {
            pipe.grow();
        }
        let text = &mut pipe.received;
        let old = text.len() - count;
        let overdue = self.waiting_since.is_some_and(|since| now - since >= PARTIAL_LINE_TIMEOUT);
        let end = match text[old..].iter().rposition(|&byte| byte == b'\n') {
            Some(newline) => old + newline + 1,
            None if overdue || text.len() >= LONGEST_LINE => text.len(),
            None => 0,
        };
        let mut ready = Vec::new();
        if end > 0 {
            let unfinished = text.split_off(end);
            ready = std::mem::replace(text, unfinished);
        }
        if text.is_empty() {
            self.waiting_since = None;
        } else if end > 0 || self.waiting_since.is_none() {
            self.waiting_since = Some(now);
        }
        ready
    }

    /// Returns all that has been written so far. It reads at most a full pipe, as a child may go on writing.
    pub fn drain(&mut self) -> Vec<u8> {
        let Some(pipe) = &mut self.pipe else { return Vec::new() };
        let enough = pipe.received.len() + pipe.capacity();
        while pipe.received.len() <= enough {
            match pipe.receive() {
                Ok(0) => break,
                Ok(_) => {}
                Err(_) => return self.close(),
            }
        }
        self.waiting_since = None;
        std::mem::take(&mut pipe.received)
    }

    /// Starts an unfinished line's wait again. Time spent in a checkpoint says nothing about whether it will end.
    pub fn reset_timeout(&mut self, now: Instant) {
        self.waiting_since = self.waiting_since.map(|_| now);
    }

    fn close(&mut self) -> Vec<u8> {
        self.waiting_since = None;
        self.pipe.take().map(|pipe| pipe.received).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn a_line_is_held_until_it_is_whole_or_overdue_or_the_last() {
        let (reader, mut writer) = io::pipe().unwrap();
        let mut output = Output::new(reader).unwrap();
        let start = Instant::now();
        writer.write_all(b"one\ntw").unwrap();
        assert_eq!(output.read(start), b"one\n");
        assert_eq!(output.read(start), b"");
        writer.write_all(b"o\nName: ").unwrap();
        assert_eq!(output.read(start + PARTIAL_LINE_TIMEOUT), b"two\n");
        assert_eq!(output.read(start + PARTIAL_LINE_TIMEOUT), b"");
        assert_eq!(output.read(start + 2 * PARTIAL_LINE_TIMEOUT), b"Name: ");
        writer.write_all(b"end").unwrap();
        drop(writer);
        assert_eq!(output.drain(), b"end");
        assert!(!output.is_open());
    }

    #[test]
    fn an_endless_line_is_passed_on_in_pieces() {
        let (reader, mut writer) = io::pipe().unwrap();
        let mut output = Output::new(reader).unwrap();
        let now = Instant::now();
        let mut passed = 0;
        for _ in 0..LONGEST_LINE / 4096 {
            writer.write_all(&[b'x'; 4096]).unwrap();
            passed += output.read(now).len();
        }
        assert_eq!(passed, LONGEST_LINE);
    }
}
