//! The proxy's end of `protocol::link`: it connects again whenever a connection fails or falls silent.

use super::connect::connect_and_authenticate;
use crate::protocol::link::{self, Arrivals, Frame, Hello, Outbox, Packet, ProxyId, Welcome};
use crate::protocol::message::{Callback, ToLauncher, ToProxy};
use crate::protocol::timing::Timing;
use ckpt_abi::frame;
use ckpt_lib::secure::{Encryptor, Keys, SecureStream};
use crossbeam_channel::{Receiver, Sender, unbounded};
use std::io::{self, ErrorKind, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::thread;
use std::time::Instant;

/// Why there will be no further connection.
#[derive(Debug, PartialEq)]
pub enum LinkEnd {
    /// The launcher has ended, or has dismissed this proxy.
    Dismissed,
    /// The launcher has been out of reach for longer than it waits.
    Unreachable,
}

#[derive(Debug)]
pub struct Link {
    proxy: ProxyId,
    /// The address at which the launcher was first reached.
    launcher: IpAddr,
    callback: Callback,
    timing: Timing,
    outgoing: Mutex<Outgoing>,
    is_cut_off: AtomicBool,
    /// The proxy that the launcher has told this one to get broadcasts from.
    pub parent: OnceLock<SocketAddr>,
}

#[derive(Debug, Default)]
struct Outgoing {
    outbox: Outbox,
    /// The queue of the thread that writes to the present connection, if there is one.
    writer: Option<Sender<Frame>>,
}

impl Outgoing {
    fn write(&self, frame: Frame) {
        if let Some(writer) = &self.writer {
            // A writer ends when its connection fails, which the reader finds out too.
            let _ = writer.send(frame);
        }
    }
}

impl Link {
    pub fn new(proxy: ProxyId, launcher: IpAddr, callback: Callback, timing: Timing) -> Self {
        Self {
            proxy,
            launcher,
            callback,
            timing,
            outgoing: Mutex::default(),
            is_cut_off: AtomicBool::new(false),
            parent: OnceLock::new(),
        }
    }

    /// Queues `message`. It never waits, and the job root's windows bound what piles up.
    pub fn send(&self, message: &ToLauncher) {
        let frames = link::encode_message(message)
            .or_else(|error| link::encode_message(&ToLauncher::Lost(error.to_string())))
            .expect("a short text can be encoded");
        let mut outgoing = self.outgoing();
        for frame in frames {
            outgoing.outbox.push(frame.clone());
            outgoing.write(frame);
        }
    }

    /// Whether a connection has failed, and no other has been made yet.
    pub fn is_cut_off(&self) -> bool {
        self.is_cut_off.load(Relaxed)
    }

    /// Gives each of the launcher's messages to `deliver`, from `stream` and then from the connections after it.
    pub fn run(
        &self,
        mut stream: SecureStream<TcpStream>,
        broadcast_port: Option<u16>,
        mut deliver: impl FnMut(ToProxy),
    ) -> LinkEnd {
        let mut hello = Hello { proxy: self.proxy, connection: 0, received: 0, broadcast_port };
        let mut arrivals = Arrivals::default();
        let mut cut_off_at = Instant::now();
        loop {
            let SecureStream { socket, keys } = stream;
            let Err(error) = self.serve(&socket, keys, &hello, &mut arrivals, &mut deliver) else {
                return LinkEnd::Dismissed;
            };
            tracing::debug!("node {}: the connection to the launcher has failed: {error}", self.proxy.node);
            if error.kind() == ErrorKind::InvalidData {
                return LinkEnd::Dismissed;
            }
            link::reset_on_close(&socket);
            drop(socket);
            self.outgoing().writer = None;
            if self.is_cut_off.swap(true, Relaxed) {
                thread::sleep(self.timing.retry_interval());
            } else {
                cut_off_at = Instant::now();
            }
            hello.connection += 1;
            hello.received = arrivals.count;
            stream = match self.reconnect(cut_off_at + self.timing.longest_reconnect()) {
                Ok(stream) => stream,
                Err(end) => return end,
            };
        }
    }

    fn outgoing(&self) -> MutexGuard<'_, Outgoing> {
        self.outgoing.lock().expect("a panic ends the process")
    }

    /// Returns `Ok` if the launcher has closed the connection, or dismissed this proxy.
    fn serve(
        &self,
        mut stream: &TcpStream,
        keys: Keys,
        hello: &Hello,
        arrivals: &mut Arrivals,
        deliver: &mut impl FnMut(ToProxy),
    ) -> io::Result<()> {
        stream.set_read_timeout(Some(self.timing.reconnect_after()))?;
        stream.set_write_timeout(Some(self.timing.reconnect_after()))?;
        let Keys { mut encryptor, mut decryptor } = keys;
        stream.write_all(&encryptor.encrypt(&frame::encode(hello)?))?;
        let mut reader = decryptor.reader(stream);
        match frame::read(&mut reader)?.ok_or(ErrorKind::UnexpectedEof)? {
            Welcome::Accepted { received, parent } => {
                if let Some(parent) = parent {
                    self.parent.get_or_init(|| parent);
                }
                self.start_writer(stream.try_clone()?, encryptor, received)?;
            }
            Welcome::Dismissed => return Ok(()),
        }
        self.is_cut_off.store(false, Relaxed);
        while let Some(packet) = frame::read(&mut reader)? {
            match packet {
                Packet::Received(count) => self.outgoing().outbox.acknowledge(count),
                packet => {
                    arrivals.add(packet)?.into_iter().for_each(&mut *deliver);
                    if let Some(frame) = link::acknowledgement(arrivals.count) {
                        self.outgoing().write(frame);
                    }
                }
            }
        }
        // Once the writer has been told of a reset, a read sees a plain end. Such a socket has no peer any more.
        stream.peer_addr().map(drop)
    }

    fn start_writer(&self, stream: TcpStream, encryptor: Encryptor, launcher_has: u64) -> io::Result<()> {
        let (writer, frames) = unbounded();
        let mut outgoing = self.outgoing();
        outgoing.writer = Some(writer);
        for frame in outgoing.outbox.resend_after(launcher_has)? {
            outgoing.write(frame);
        }
        thread::spawn(move || write_frames(stream, encryptor, frames));
        Ok(())
    }

    fn reconnect(&self, deadline: Instant) -> Result<SecureStream<TcpStream>, LinkEnd> {
        let address = SocketAddr::new(self.launcher, self.callback.port);
        while Instant::now() < deadline {
            match connect_and_authenticate(address, &self.callback.secret, self.timing.try_timeout()) {
                Ok(stream) => return Ok(stream),
                // The launcher's host answers, and the launcher is not there.
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Err(LinkEnd::Dismissed),
                Err(_) => thread::sleep(self.timing.retry_interval()),
            }
        }
        Err(LinkEnd::Unreachable)
    }
}

/// After a failure no heartbeat gets through, so the launcher falls silent and the reader gives the connection up.
fn write_frames(mut stream: TcpStream, mut encryptor: Encryptor, frames: Receiver<Frame>) {
    for frame in frames {
        if stream.write_all(&encryptor.encrypt(&frame)).is_err() {
            return;
        }
    }
}
