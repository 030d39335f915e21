//! The connections to the node's endpoints. One thread reads them all, and the round's thread writes.

use crate::coordinator::Progress;
use crate::process;
use crate::sys::net::poll_once;
use anyhow::{Context, Result, bail};
use ckpt_abi::fabric::{Answer, EndpointId, Incoming, OpenOptions, Opened, Report, Request, SOCKET, Welcome};
use ckpt_abi::{frame, message::NodeId};
use nix::poll::PollFlags;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use socket2::Socket;
use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Is told of each real endpoint that is put to use.
pub type OnOpened = Box<dyn Fn(&Opened) + Send + Sync>;

pub struct Endpoints {
    node: NodeId,
    /// A request that gets nowhere for this long has failed.
    timeout: Duration,
    pub on_opened: OnOpened,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub struct State {
    /// New endpoints are opened with these. While there are none, a round is under way and they wait.
    options: Option<OpenOptions>,
    waiting: Vec<Arc<Connection>>,
    members: BTreeMap<EndpointId, Member>,
    pub next_serial: u32,
    /// What the endpoints that have been closed since the last drain had sent.
    pub from_closed: Vec<Incoming>,
    request_number: u64,
    has_moved: bool,
}

struct Member {
    connection: Arc<Connection>,
    /// Its answer to the latest request.
    answer: Option<Answer>,
}

struct Connection {
    socket: Socket,
    pid: i32,
}

impl Connection {
    /// A failure shows as the endpoint's end, or as its silence.
    fn send(&self, message: &impl serde::Serialize) {
        if let Err(error) = frame::write(&mut &self.socket, message) {
            tracing::debug!("cannot write to the endpoint of pid {}: {error}", self.pid);
        }
    }
}

impl Endpoints {
    pub fn listen(node: NodeId, timeout: Duration, on_opened: OnOpened) -> Result<Arc<Self>> {
        let listener = UnixListener::bind(SOCKET).with_context(|| format!("cannot listen at {SOCKET}"))?;
        let endpoints = Arc::new(Self { node, timeout, on_opened, state: Mutex::default(), changed: Condvar::new() });
        let served = Arc::clone(&endpoints);
        std::thread::Builder::new().name("fabric".into()).spawn(move || served.serve(&listener.into()))?;
        Ok(endpoints)
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no thread panics with it locked")
    }

    /// Lets new endpoints open with `options`, or with `None` keeps them waiting.
    pub fn admit(&self, options: Option<OpenOptions>) {
        let mut state = self.lock();
        state.options = options;
        self.welcome_waiting(&mut state);
    }

    /// Each open endpoint and its process.
    pub fn list(&self) -> Vec<(EndpointId, i32)> {
        self.lock().members.iter().map(|(&id, member)| (id, member.connection.pid)).collect()
    }

    /// Sends each endpoint a request, and waits for no answer. Answers to earlier requests no longer count.
    pub fn tell(&self, mut request_for: impl FnMut(EndpointId, i32) -> Request) {
        let mut state = self.lock();
        state.request_number += 1;
        let number = state.request_number;
        let mut connections = Vec::new();
        for (&id, member) in &mut state.members {
            member.answer = None;
            connections.push((id, Arc::clone(&member.connection)));
        }
        drop(state);
        for (id, connection) in connections {
            connection.send(&(number, request_for(id, connection.pid)));
        }
    }

    /// Sends each endpoint a request, and returns the answers of those that are still open.
    /// `task` says what they are asked to do, for the message if one fails.
    pub fn ask(
        &self,
        task: &str,
        request_for: impl FnMut(EndpointId, i32) -> Request,
        progress: &dyn Progress,
    ) -> Result<Vec<Answer>> {
        self.tell(request_for);
        self.answers(task, self.timeout, progress)
    }

    /// Waits for the answers to [`Self::tell`].
    pub fn answers(&self, task: &str, timeout: Duration, progress: &dyn Progress) -> Result<Vec<Answer>> {
        let mut state = self.wait(task, timeout.min(self.timeout), progress, |state| {
            state.members.retain(|_, member| member.answer.is_some() || !process::has_ended(member.connection.pid));
            for Member { connection, answer } in state.members.values() {
                if let Some(Answer::Failed(cause)) = answer {
                    bail!("{} cannot {task}: {cause}", process::describe(connection.pid));
                }
            }
            Ok(state.members.values().find(|member| member.answer.is_none()).map(|member| member.connection.pid))
        })?;
        Ok(state.members.values_mut().filter_map(|member| member.answer.take()).collect())
    }

    /// Waits until the `saved` endpoints of a restored job have connected, but for those whose processes have ended.
    pub fn await_rejoin(&self, saved: &[(u64, i32)], progress: &dyn Progress) -> Result<()> {
        let find_late = |state: &mut State| {
            let is_late =
                |&&(id, pid): &&(u64, i32)| !state.members.contains_key(&EndpointId(id)) && !process::has_ended(pid);
            Ok(saved.iter().find(is_late).map(|&(_, pid)| pid))
        };
        self.wait("find its new proxy", self.timeout, progress, find_late).map(drop)
    }

    /// Waits until `find_late` names no process.
    fn wait(
        &self,
        task: &str,
        timeout: Duration,
        progress: &dyn Progress,
        mut find_late: impl FnMut(&mut State) -> Result<Option<i32>>,
    ) -> Result<MutexGuard<'_, State>> {
        let mut moved_at = Instant::now();
        let mut state = self.lock();
        while let Some(pid) = find_late(&mut state)? {
            progress.ensure_not_called_off()?;
            if std::mem::take(&mut state.has_moved) {
                progress.advance(0);
                moved_at = Instant::now();
            } else if moved_at.elapsed() > timeout {
                let hint = if process::is_stopped(pid) { ", as it is stopped" } else { "" };
                bail!("{} has not managed to {task} in {} s{hint}", process::describe(pid), timeout.as_secs());
            }
            state = self.changed.wait_timeout(state, POLL_INTERVAL).expect("no thread panics with it locked").0;
        }
        Ok(state)
    }

    fn welcome_waiting(&self, state: &mut State) {
        let Some(options) = state.options.clone() else { return };
        for connection in std::mem::take(&mut state.waiting) {
            let id = EndpointId::new(self.node, state.next_serial);
            state.next_serial += 1;
            connection.send(&Welcome { id, options: options.clone() });
            state.members.insert(id, Member { connection, answer: None });
        }
    }

    fn serve(&self, listener: &Socket) {
        let mut connections: Vec<(Arc<Connection>, Vec<u8>)> = Vec::new();
        loop {
            let sockets = connections.iter().map(|(connection, _)| &connection.socket).chain([listener]);
            let ready = poll_once(sockets.map(|socket| (socket, PollFlags::POLLIN)), Duration::MAX);
            let mut ready = ready.expect("these sockets can be polled").into_iter();
            connections.retain_mut(|(connection, unread)| {
                let has_ended = ready.next() == Some(true) && self.read(connection, unread).is_err();
                if has_ended {
                    self.forget(connection);
                }
                !has_ended
            });
            if ready.next() == Some(true) {
                match self.accept(listener) {
                    Ok(connection) => connections.push((connection.into(), Vec::new())),
                    Err(error) => {
                        tracing::warn!("cannot take a rank's connection: {error}");
                        std::thread::sleep(POLL_INTERVAL);
                    }
                }
            }
            self.changed.notify_all();
        }
    }

    fn accept(&self, listener: &Socket) -> io::Result<Connection> {
        let (socket, _) = listener.accept()?;
        socket.set_write_timeout(Some(self.timeout))?;
        Ok(Connection { pid: getsockopt(&socket, PeerCredentials)?.pid(), socket })
    }

    /// Reads once, which does not block, and takes the reports that are whole.
    fn read(&self, connection: &Arc<Connection>, unread: &mut Vec<u8>) -> io::Result<()> {
        let mut bytes = [0; 1 << 14];
        match (&connection.socket).read(&mut bytes)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => unread.extend(&bytes[..count]),
        }
        while let Some(body) = frame::first_body(unread)? {
            let length = frame::HEADER_BYTES + body.len();
            self.take(frame::from_bytes(body)?, connection);
            unread.drain(..length);
        }
        Ok(())
    }

    fn take(&self, report: Report, connection: &Arc<Connection>) {
        let mut state = self.lock();
        state.has_moved = true;
        match report {
            Report::Join => {
                state.waiting.push(Arc::clone(connection));
                self.welcome_waiting(&mut state);
            }
            Report::Rejoin(id) => {
                state.members.insert(id, Member { connection: Arc::clone(connection), answer: None });
            }
            Report::Joined { opened, failures } => {
                if !failures.is_empty() {
                    tracing::warn!("{}", fallback_notice(&opened.provider, &failures));
                }
                (self.on_opened)(&opened);
            }
            Report::Unreachable(peer) => tracing::warn!(
                "{} has waited for over a minute to connect to a rank on node {}. Unless that one is busy outside MPI, \
                 the network does not carry their traffic: a checkpoint now moves the job to one that does",
                process::describe(connection.pid),
                peer.node()
            ),
            Report::Progress => {}
            Report::Answer(number, answer) => {
                let is_awaited = number == state.request_number;
                let member = state.members.values_mut().find(|member| Arc::ptr_eq(&member.connection, connection));
                if let Some(member) = member.filter(|_| is_awaited) {
                    member.answer = Some(answer);
                }
            }
            Report::Leave { name, sent } => {
                state.members.remove(&name.id());
                state.from_closed.extend(sent.into_iter().map(|sent| Incoming { from: name, is_closed: true, sent }));
            }
        }
    }

    fn forget(&self, connection: &Arc<Connection>) {
        let mut state = self.lock();
        state.waiting.retain(|other| !Arc::ptr_eq(other, connection));
        state.members.retain(|_, member| !Arc::ptr_eq(&member.connection, connection));
    }
}

/// `failures` are those of the providers that were tried before `provider`.
pub fn fallback_notice(provider: &str, failures: &[String]) -> String {
    format!("ranks fall back on libfabric's {provider} provider ({})", failures.join("; "))
}
