//! The thread that reads all links from other proxies.
//!
//! It reads whatever the rest of the proxy is doing, so two proxies that write to each other cannot deadlock.

use super::inbox::Inbox;
use crate::secure::Decryptor;
use crate::sys::net::{Received, SocketExt};
use crossbeam_channel::{Receiver, Sender};
use mio::{Events, Interest, Poll, Token, Waker, unix::SourceFd};
use socket2::Socket;
use std::{collections::HashMap, io, os::fd::AsRawFd, sync::Arc, thread};

/// The waker's token. A link's token is its descriptor.
const NEW_LINKS: Token = Token(usize::MAX);
const READ_BYTES: usize = 1 << 16;

/// The handle through which the thread is given links.
pub struct Reader {
    new_links: Sender<Link>,
    waker: Waker,
}

impl Reader {
    pub fn start(inbox: Arc<Inbox>) -> io::Result<Self> {
        let poll = Poll::new()?;
        let waker = Waker::new(poll.registry(), NEW_LINKS)?;
        let (new_links, receiver) = crossbeam_channel::unbounded();
        thread::Builder::new().name("mesh".into()).spawn(move || {
            if let Err(error) = read_links(poll, &receiver, &inbox) {
                tracing::error!("no longer listening to the other proxies: {error}");
            }
        })?;
        Ok(Self { new_links, waker })
    }

    /// Adds a link whose other end has proved the job's secret.
    pub fn add(&self, socket: Socket, decryptor: Decryptor) {
        // Neither fails while the thread runs, and the thread reports its own end.
        let _ = self.new_links.send(Link { socket, decryptor });
        let _ = self.waker.wake();
    }
}

fn read_links(mut poll: Poll, new_links: &Receiver<Link>, inbox: &Inbox) -> io::Result<()> {
    let mut links = HashMap::new();
    let mut events = Events::with_capacity(256);
    loop {
        match poll.poll(&mut events, None) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            result => result?,
        }
        for token in events.iter().map(|event| event.token()) {
            let Some(link) = links.get_mut(&token) else { continue };
            if let Err(error) = Link::read_available(link, inbox) {
                tracing::trace!("a link from another proxy has ended: {error}");
                poll.registry().deregister(&mut SourceFd(&link.socket.as_raw_fd()))?;
                links.remove(&token);
            }
        }
        for link in new_links.try_iter() {
            let descriptor = link.socket.as_raw_fd();
            let token = Token(descriptor as usize);
            // Bytes that have arrived already cause an event too.
            if let Err(error) = poll.registry().register(&mut SourceFd(&descriptor), token, Interest::READABLE) {
                tracing::warn!("cannot read a link from another proxy: {error}");
                continue;
            }
            links.insert(token, link);
        }
    }
}

struct Link {
    socket: Socket,
    decryptor: Decryptor,
}

impl Link {
    /// Reads until the socket would block, since mio reports only new bytes. An error ends the link.
    fn read_available(&mut self, inbox: &Inbox) -> io::Result<()> {
        let mut bytes = Vec::new();
        loop {
            bytes.clear();
            match self.socket.read_some(&mut bytes, READ_BYTES, 0) {
                Received::Bytes(_) => self.decryptor.receive(&bytes)?,
                Received::WouldBlock => return Ok(()),
                Received::EndOfFile => return Err(io::ErrorKind::UnexpectedEof.into()),
                Received::Reset => return Err(io::ErrorKind::ConnectionReset.into()),
            }
            while let Some(message) = self.decryptor.take_frame()? {
                inbox.deliver(message);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::message::{Body, MeshMessage, TRIAL_TAG};
    use super::*;
    use crate::secure::{SecureStream, tests::key_pair};
    use ckpt_abi::frame;
    use socket2::{Domain, Type};
    use std::{
        io::{Read, Write},
        time::Duration,
    };

    const DEADLINE: Duration = Duration::from_secs(60);

    /// Returns the writing end of a link that a new reader reads, and the queries that come out of it.
    fn link() -> (SecureStream<Socket>, Receiver<MeshMessage>, Reader) {
        let (sender, queries) = crossbeam_channel::unbounded();
        let reader = Reader::start(Arc::new(Inbox::new(sender))).unwrap();
        let (writing, reading) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
        writing.set_read_timeout(Some(DEADLINE)).unwrap();
        let (caller, listener) = key_pair();
        reader.add(reading, listener.decryptor);
        (SecureStream::new(writing, caller), queries, reader)
    }

    #[test]
    fn frames_are_delivered_in_order_however_they_are_cut() {
        let (mut link, queries, _reader) = link();
        let encode =
            |from| frame::encode(&MeshMessage { from, tag: TRIAL_TAG, body: Body::Query(Vec::new()) }).unwrap();
        let bytes: Vec<u8> = (0..5000).flat_map(encode).collect();
        let (trickle, burst) = bytes.split_at(1000);
        for piece in trickle.chunks(3).chain([burst]) {
            link.write_all(piece).unwrap();
        }
        for from in 0..5000 {
            assert_eq!(queries.recv_timeout(DEADLINE).unwrap().from, from);
        }
    }

    #[test]
    fn a_frame_that_is_too_long_or_no_message_ends_the_link() {
        for bytes in [vec![0xff; frame::HEADER_BYTES], frame::encode(&"no message").unwrap()] {
            let (mut link, _queries, _reader) = link();
            link.write_all(&bytes).unwrap();
            assert_eq!(link.read(&mut [0]).unwrap(), 0);
        }
    }
}
