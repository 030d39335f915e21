//! The controller's sockets and clock.

use crate::{
    config::Config,
    controller::{ConnectionId, Controller, Event, Output, TICK},
    openflow::{FromSwitch, HEADER_BYTES, message_length},
};
use anyhow::{Context, Result};
use std::{collections::BTreeMap, convert::Infallible, net::SocketAddr, time::Instant};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    task::AbortHandle,
    time::{MissedTickBehavior, interval, sleep},
};

/// With this many messages waiting for the controller, no more are read.
const WAITING_EVENTS: usize = 1024;
/// A switch that leaves this many batches of messages unread is disconnected.
const WAITING_BATCHES: usize = 4096;

/// Serves the switches that connect to `address`. It returns only if it cannot listen.
pub fn serve(address: SocketAddr, config: Config) -> Result<Infallible> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| format!("cannot listen on {address}; choose another with --listen"))?;
        tracing::info!("listening for OpenFlow 1.3 switches on {}", listener.local_addr()?);
        tracing::info!("each bridge of Open vSwitch needs fail_mode=secure, or it floods in loops while this is away");
        let (events, inbox) = mpsc::channel(WAITING_EVENTS);
        let server = Server { controller: Controller::new(config), connections: BTreeMap::new(), events };
        Ok(server.run(listener, inbox).await)
    })
}

struct Server {
    controller: Controller,
    connections: BTreeMap<ConnectionId, Connection>,
    events: mpsc::Sender<Event>,
}

/// Dropping this closes the socket.
struct Connection {
    batches: mpsc::Sender<Vec<u8>>,
    task: AbortHandle,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Server {
    async fn run(mut self, listener: TcpListener, mut inbox: mpsc::Receiver<Event>) -> Infallible {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut last_id = 0;
        loop {
            let mut events = Vec::new();
            tokio::select! {
                (stream, peer) = accept(&listener) => {
                    last_id += 1;
                    self.open(last_id, stream);
                    events.push(Event::Connected(last_id, peer));
                }
                _ = inbox.recv_many(&mut events, WAITING_EVENTS) => {}
                _ = ticks.tick() => events.push(Event::Tick),
            }
            let now = Instant::now();
            for event in events {
                self.controller.handle(event, now);
            }
            self.carry_out(now);
        }
    }

    fn open(&mut self, id: ConnectionId, stream: TcpStream) {
        let _ = stream.set_nodelay(true);
        let (reader, writer) = stream.into_split();
        let (batches, to_write) = mpsc::channel(WAITING_BATCHES);
        let events = self.events.clone();
        let task = tokio::spawn(async move {
            let Err(error) = tokio::select! {
                ended = read_messages(id, reader, &events) => ended,
                ended = write_batches(writer, to_write) => ended,
            };
            let _ = events.send(Event::Disconnected(id, error.to_string())).await;
        });
        self.connections.insert(id, Connection { batches, task: task.abort_handle() });
    }

    fn carry_out(&mut self, now: Instant) {
        let mut batches: BTreeMap<ConnectionId, Vec<u8>> = BTreeMap::new();
        for output in self.controller.take_outputs(now) {
            match output {
                Output::Send(id, message) => message.encode(batches.entry(id).or_default()),
                Output::Close(id) => drop(self.connections.remove(&id)),
            }
        }
        for (id, batch) in batches {
            let sent = self.connections.get(&id).map(|connection| connection.batches.try_send(batch));
            if let Some(Err(mpsc::error::TrySendError::Full(_))) = sent {
                self.controller.handle(Event::Disconnected(id, "it does not read its messages".into()), now);
            }
        }
    }
}

/// A failure is waited out, since it most likely means that descriptors have run out.
async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) => tracing::debug!("cannot accept a switch: {error}"),
        }
        sleep(TICK).await;
    }
}

async fn read_messages(id: ConnectionId, socket: OwnedReadHalf, events: &mpsc::Sender<Event>) -> Result<Infallible> {
    let mut socket = BufReader::new(socket);
    loop {
        let mut header = [0; HEADER_BYTES];
        socket.read_exact(&mut header).await.context("it has closed its connection")?;
        let mut bytes = header.to_vec();
        bytes.resize(message_length(&header).context("it has sent a malformed header")?, 0);
        socket.read_exact(&mut bytes[HEADER_BYTES..]).await.context("its connection has ended within a message")?;
        let event = match FromSwitch::decode(&bytes) {
            Ok(message) => Event::Message(id, message),
            Err(malformed) => Event::Malformed(id, malformed.to_string()),
        };
        events.send(event).await?;
    }
}

async fn write_batches(mut socket: OwnedWriteHalf, mut batches: mpsc::Receiver<Vec<u8>>) -> Result<Infallible> {
    loop {
        let batch = batches.recv().await.context("the controller has closed its connection")?;
        socket.write_all(&batch).await.context("it has closed its connection")?;
    }
}
