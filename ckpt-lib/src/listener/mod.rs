//! A listening port that admits only callers who prove a secret.
//! The launcher and the proxies take all their connections this way.
//!
//! One thread runs all handshakes without blocking, so a stranger costs one descriptor and no
//! thread. Nothing that a stranger sends is parsed, and it is sent only a random challenge. The
//! number of handshakes is bounded, and the oldest makes way for a new caller. So garbage, silence
//! and floods neither reach the port's owner nor lock out a caller who knows the secret.

use crate::secret::Secret;
use crate::secure::{Challenge, Keys, MESSAGE_BYTES, SecureStream};
use mio::{Events, Interest, Poll, Token, unix::SourceFd};
use socket2::{Domain, SockRef, Socket, Type};
use std::{
    collections::BTreeMap,
    io::{self, ErrorKind, Read, Write},
    net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    os::fd::AsRawFd,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

/// The listening socket's token. Handshakes are numbered from 1, in the order of their arrival.
const LISTENER: Token = Token(0);
/// The pause after `accept` has failed, which most likely means that descriptors have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(25);

/// What callers may take up before they have proved the secret.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many handshakes may be under way. Further callers wait in the kernel's accept queue.
    pub handshakes: usize,
    /// A handshake is safe for this long. After that it can be ended to make way for a new caller.
    pub grace: Duration,
    /// A handshake is ended after this long, however many bytes have trickled in.
    pub timeout: Duration,
}

/// An open port. Dropping it closes the port, and leaves admitted connections as they are.
#[derive(Debug)]
pub struct Listener {
    socket: Arc<TcpListener>,
    port: u16,
}

impl Listener {
    /// Listens on `port` of every address, or on a port of the kernel's choice if that is 0.
    ///
    /// `on_admitted` gets each caller that has proved `secret`, as a blocking stream with
    /// `TCP_NODELAY` and no timeouts. It runs on the listener's thread, so it must not block.
    pub fn open(
        port: u16,
        secret: Secret,
        limits: Limits,
        on_admitted: impl FnMut(SecureStream<TcpStream>) + Send + 'static,
    ) -> io::Result<Self> {
        let socket = Arc::new(listen_on_all_addresses(port)?);
        let port = socket.local_addr()?.port();
        let poll = Poll::new()?;
        poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), LISTENER, Interest::READABLE)?;
        let accept_loop = AcceptLoop {
            socket: Arc::clone(&socket),
            poll,
            secret,
            limits,
            on_admitted: Box::new(on_admitted),
            handshakes: BTreeMap::new(),
            last_token: LISTENER,
            next_accept: None,
        };
        thread::Builder::new().name("listener".into()).spawn(move || {
            if let Err(error) = accept_loop.run() {
                tracing::error!("no longer listening on port {port}: {error}");
            }
        })?;
        Ok(Self { socket, port })
    }

    pub fn port(&self) -> u16 {
        self.port
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // This refuses new callers at once. It also wakes the thread, whose `accept` then fails with EINVAL.
        let _ = SockRef::from(&*self.socket).shutdown(Shutdown::Both);
    }
}

/// Listens for IPv6 and IPv4 alike, or for IPv4 alone on a host without IPv6.
fn listen_on_all_addresses(port: u16) -> io::Result<TcpListener> {
    let listen = |address: SocketAddr| -> io::Result<TcpListener> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        // A fixed port may still have connections of an earlier job in TIME_WAIT.
        socket.set_reuse_address(port != 0)?;
        socket.bind(&address.into())?;
        socket.listen(i32::MAX)?;
        socket.set_nonblocking(true)?;
        Ok(socket.into())
    };
    listen((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|_| listen((Ipv4Addr::UNSPECIFIED, port).into()))
}

/// A caller that has been sent its challenge and has yet to answer it in full.
struct Handshake {
    stream: TcpStream,
    started: Instant,
    challenge: Challenge,
    response: [u8; MESSAGE_BYTES],
    received: usize,
}

impl Handshake {
    fn start(mut stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        crate::traffic_class::apply(&stream);
        let challenge = Challenge::generate()?;
        // The few bytes of a handshake always fit the send buffer of a new connection.
        stream.write_all(challenge.as_bytes())?;
        Ok(Self { stream, started: Instant::now(), challenge, response: [0; MESSAGE_BYTES], received: 0 })
    }

    /// Reads and checks the response, and nothing after it. Fails with `WouldBlock` while it is incomplete.
    fn advance(&mut self, secret: &Secret) -> io::Result<Keys> {
        while self.received < MESSAGE_BYTES {
            match self.stream.read(&mut self.response[self.received..])? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                count => self.received += count,
            }
        }
        let (reply, keys) = self.challenge.admit(secret, &self.response)?;
        self.stream.set_nonblocking(false)?;
        self.stream.write_all(&reply)?;
        Ok(keys)
    }
}

/// The state of the listener's thread.
struct AcceptLoop {
    socket: Arc<TcpListener>,
    poll: Poll,
    secret: Secret,
    limits: Limits,
    on_admitted: Box<dyn FnMut(SecureStream<TcpStream>) + Send>,
    /// The first entry is the oldest.
    handshakes: BTreeMap<Token, Handshake>,
    last_token: Token,
    /// When to call `accept` again without an event. mio reports only new callers, so those who
    /// were left in the accept queue must be remembered.
    next_accept: Option<Instant>,
}

impl AcceptLoop {
    /// Returns when the port has been closed.
    fn run(mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(self.limits.handshakes + 1);
        loop {
            let first_timeout = self.oldest().map(|(_, started)| started + self.limits.timeout);
            let wake_at = first_timeout.into_iter().chain(self.next_accept).min();
            let timeout = wake_at.map(|time| time.saturating_duration_since(Instant::now()));
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            }
            for event in &events {
                match event.token() {
                    LISTENER => self.next_accept = Some(Instant::now()),
                    token => self.advance(token),
                }
            }
            while let Some((token, started)) = self.oldest()
                && started.elapsed() >= self.limits.timeout
            {
                self.remove(token);
            }
            if self.next_accept.is_none() {
                continue;
            }
            self.next_accept = match self.accept() {
                Ok(next) => Some(next),
                Err(error) if error.kind() == ErrorKind::WouldBlock => None,
                Err(error) if error.kind() == ErrorKind::InvalidInput => return Ok(()),
                Err(error) => {
                    tracing::debug!("cannot accept a caller: {error}");
                    Some(Instant::now() + ACCEPT_RETRY)
                }
            };
        }
    }

    fn oldest(&self) -> Option<(Token, Instant)> {
        self.handshakes.first_key_value().map(|(&token, handshake)| (token, handshake.started))
    }

    /// Accepts one caller if the limits allow it, and says when the next may be accepted.
    /// Taking one at a time keeps a flood from starving the handshakes under way.
    fn accept(&mut self) -> io::Result<Instant> {
        let to_evict = self.oldest().filter(|_| self.handshakes.len() >= self.limits.handshakes);
        if let Some((_, started)) = to_evict
            && started.elapsed() < self.limits.grace
        {
            return Ok(started + self.limits.grace);
        }
        let (stream, _) = self.socket.accept()?;
        if let Some((token, _)) = to_evict {
            self.remove(token);
        }
        if let Err(error) = self.start(stream) {
            tracing::trace!("turned a caller away: {error}");
        }
        Ok(Instant::now())
    }

    fn start(&mut self, stream: TcpStream) -> io::Result<()> {
        let handshake = Handshake::start(stream)?;
        self.last_token.0 += 1;
        let descriptor = handshake.stream.as_raw_fd();
        self.poll.registry().register(&mut SourceFd(&descriptor), self.last_token, Interest::READABLE)?;
        self.handshakes.insert(self.last_token, handshake);
        Ok(())
    }

    fn advance(&mut self, token: Token) {
        let Some(handshake) = self.handshakes.get_mut(&token) else { return };
        match handshake.advance(&self.secret) {
            Ok(keys) => {
                if let Some(stream) = self.remove(token) {
                    (self.on_admitted)(SecureStream::new(stream, keys));
                }
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => {
                tracing::trace!("turned a caller away: {error}");
                self.remove(token);
            }
        }
    }

    /// Ends a handshake. The connection closes unless the caller keeps the stream.
    fn remove(&mut self, token: Token) -> Option<TcpStream> {
        let stream = self.handshakes.remove(&token)?.stream;
        // This cannot fail for a descriptor that is open and registered.
        let _ = self.poll.registry().deregister(&mut SourceFd(&stream.as_raw_fd()));
        Some(stream)
    }
}

#[cfg(test)]
mod tests;
