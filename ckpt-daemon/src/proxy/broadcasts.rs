//! A proxy's end of `protocol::broadcast`: it fetches broadcasts for itself, and for the proxies that ask it.

use super::connect::connect_and_authenticate;
use super::link::Link;
use super::peers::CONNECT_TIMEOUT;
use crate::protocol::{
    broadcast::{BroadcastId, FAN_OUT},
    message::{Ticket, ToLauncher},
    timing::Timing,
};
use ckpt_abi::frame;
use ckpt_lib::listener::{Limits, Listener};
use ckpt_lib::{secret::Secret, secure::SecureStream};
use crossbeam_channel::Receiver;
use serde_bytes::ByteBuf;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::{thread, time::Duration};

/// The children may lag behind by this many broadcasts. An earlier one is fetched again.
const KEPT: usize = 4;
const WRITE_BYTES: usize = 1 << 20;
const LIMITS: Limits = Limits { handshakes: 2 * FAN_OUT, grace: Duration::from_secs(2), timeout: CONNECT_TIMEOUT };

pub struct Broadcasts {
    link: Arc<Link>,
    secret: Secret,
    timing: Timing,
    /// The lock is held during a fetch, so that each broadcast is fetched once.
    state: Mutex<FetchState>,
}

struct FetchState {
    recent: VecDeque<(BroadcastId, Arc<[u8]>)>,
    parent_has_failed: bool,
    from_launcher: Receiver<Option<ByteBuf>>,
}

impl Broadcasts {
    /// `from_launcher` brings the answers to [`ToLauncher::Fetch`].
    pub fn new(ticket: &Ticket, link: Arc<Link>, from_launcher: Receiver<Option<ByteBuf>>) -> Arc<Self> {
        let state = Mutex::new(FetchState { recent: VecDeque::new(), parent_has_failed: false, from_launcher });
        Arc::new(Self { link, secret: ticket.secret.clone(), timing: ticket.timing, state })
    }

    /// Serves other proxies until the result is dropped.
    pub fn listen(self: &Arc<Self>) -> io::Result<Listener> {
        let this = Arc::clone(self);
        Listener::open(0, self.secret.clone(), LIMITS, move |child| {
            let this = Arc::clone(&this);
            // A child that gets no answer asks the launcher.
            let _ = thread::Builder::new().name("broadcast".into()).spawn(move || this.serve(child));
        })
    }

    /// Returns `None` only for a broadcast that all its receivers have had.
    pub fn fetch(&self, id: BroadcastId) -> Option<Arc<[u8]>> {
        let mut state = self.state.lock().expect("a panic ends the process");
        if let Some((_, bytes)) = state.recent.iter().find(|(kept, _)| *kept == id) {
            return Some(Arc::clone(bytes));
        }
        let parent = self.link.parent.get().filter(|_| !state.parent_has_failed);
        let bytes: Arc<[u8]> = match parent.map(|&parent| self.ask_parent(parent, id)) {
            Some(Ok(bytes)) => bytes.into(),
            outcome => {
                if let Some(Err(error)) = outcome {
                    tracing::debug!("broadcasts no longer come from another proxy: {error}");
                    state.parent_has_failed = true;
                }
                self.link.send(&ToLauncher::Fetch(id));
                state.from_launcher.recv().ok()??.into_vec().into()
            }
        };
        state.recent.truncate(KEPT - 1);
        state.recent.push_front((id, Arc::clone(&bytes)));
        Some(bytes)
    }

    /// The answer is a frame with the length, and then the bytes.
    fn ask_parent(&self, parent: SocketAddr, id: BroadcastId) -> io::Result<Vec<u8>> {
        let mut stream = connect_and_authenticate(parent, &self.secret, self.timing.try_timeout())?;
        frame::write(&mut stream, &id)?;
        let length: u64 = frame::read(&mut stream)?.ok_or(ErrorKind::UnexpectedEof)?;
        let mut bytes = Vec::new();
        if stream.take(length).read_to_end(&mut bytes)? as u64 != length {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        tracing::debug!("broadcast {id} has come from another proxy");
        Ok(bytes)
    }

    fn serve(&self, mut child: SecureStream<TcpStream>) -> io::Result<()> {
        child.socket.set_nodelay(true)?;
        child.socket.set_read_timeout(Some(self.timing.try_timeout()))?;
        child.socket.set_write_timeout(Some(self.timing.try_timeout()))?;
        let Some(bytes) = frame::read(&mut child)?.and_then(|id| self.fetch(id)) else { return Ok(()) };
        frame::write(&mut child, &(bytes.len() as u64))?;
        bytes.chunks(WRITE_BYTES).try_for_each(|part| child.write_all(part))
    }
}
