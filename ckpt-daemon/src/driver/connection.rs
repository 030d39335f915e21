//! Frames on the launcher's sockets, and the launcher's end of `protocol::link` for one proxy.

use crate::{
    protocol::link::{self, Arrivals, Frame, Hello, Outbox, Packet, Welcome},
    supervisor::event::{Disconnection, ProxyEvent},
};
use ckpt_abi::{frame, message::NodeId};
use ckpt_lib::secure::{Decryptor, Encryptor, Keys, SecureStream};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    future::poll_fn,
    io,
    mem::MaybeUninit,
    net::SocketAddr,
    pin::Pin,
    task::{Poll, ready},
};
use tokio::{
    io::{AsyncRead, AsyncWriteExt, BufWriter, ReadBuf},
    net::{TcpStream, tcp::WriteHalf},
    sync::mpsc::{UnboundedReceiver, unbounded_channel},
};

const READ_BYTES: usize = 128 << 10;

/// A connection that one of the launcher's ports has admitted.
pub type Connection = SecureStream<TcpStream>;

/// A connection on which a proxy has said hello.
pub type ProxyCall = (Hello, Connection);

pub async fn read_frame<M: DeserializeOwned>(
    socket: &mut (impl AsyncRead + Unpin),
    decryptor: &mut Decryptor,
) -> io::Result<M> {
    loop {
        if let Some(message) = decryptor.take_frame()? {
            return Ok(message);
        }
        // The buffer lasts only for one poll, so that thousands of waiting connections hold none.
        poll_fn(|context| {
            let mut space = [MaybeUninit::uninit(); READ_BYTES];
            let mut bytes = ReadBuf::uninit(&mut space);
            ready!(Pin::new(&mut *socket).poll_read(context, &mut bytes))?;
            Poll::Ready(match bytes.filled() {
                [] => Err(io::ErrorKind::UnexpectedEof.into()),
                bytes => decryptor.receive(bytes),
            })
        })
        .await?;
    }
}

pub async fn write_frame(connection: &mut Connection, message: &impl Serialize) -> io::Result<()> {
    let records = connection.keys.encryptor.encrypt(&frame::encode(message)?);
    connection.socket.write_all(&records).await
}

/// Tells a proxy that is no longer wanted to end.
pub fn turn_away(mut connection: Connection) {
    tokio::spawn(async move { write_frame(&mut connection, &Welcome::Dismissed).await });
}

/// What outlasts each of a proxy's connections.
pub struct Link {
    node: NodeId,
    /// The messages that have not been sent yet. Our side closes when their sender is dropped.
    frames: UnboundedReceiver<Frame>,
    outbox: Outbox,
    arrivals: Arrivals,
    /// The proxy that this one gets broadcasts from.
    parent: Option<SocketAddr>,
}

/// What a connection's reader passes to its writer.
enum Acknowledgement {
    ToSend(Frame),
    Received(u64),
}

impl Link {
    pub fn new(node: NodeId, frames: UnboundedReceiver<Frame>, parent: Option<SocketAddr>) -> Self {
        Self { node, frames, outbox: Outbox::default(), arrivals: Arrivals::default(), parent }
    }

    /// Serves the latest of `calls`, until the proxy closes one, or one fails and no other can come.
    pub async fn run(mut self, mut calls: UnboundedReceiver<ProxyCall>, report: impl Fn(ProxyEvent)) {
        let mut next_call = calls.recv().await;
        while let Some((hello, mut stream)) = next_call {
            let newer_call = tokio::select! {
                how = self.serve(&mut stream, hello.received, &report) => {
                    let is_final = how != Disconnection::Broken;
                    report(ProxyEvent::Disconnected(self.node, how));
                    if is_final {
                        return;
                    }
                    None
                }
                Some(call) = calls.recv() => Some(call),
            };
            link::reset_on_close(&stream.socket);
            drop(stream);
            next_call = if newer_call.is_some() { newer_call } else { calls.recv().await };
        }
    }

    /// This may be cancelled at any point: a message counts as received once reported, and as sent once in the outbox.
    async fn serve(&mut self, stream: &mut Connection, proxy_has: u64, report: &impl Fn(ProxyEvent)) -> Disconnection {
        let Self { node, frames, outbox, arrivals, parent } = self;
        let (mut reader, writer) = stream.socket.split();
        let Keys { encryptor, decryptor } = &mut stream.keys;
        let welcome = Welcome::Accepted { received: arrivals.count, parent: *parent };
        let welcome = frame::encode(&welcome).expect("numbers can be encoded");
        let mut first_frames = vec![Frame::from(welcome)];
        match outbox.resend_after(proxy_has) {
            Ok(again) => first_frames.extend(again),
            Err(error) => return Disconnection::Garbled(error.to_string()),
        }
        let (to_writer, acknowledgements) = unbounded_channel();
        // The kernel reports a connection's error to only one call. After a write has had it, a read sees a plain end.
        let mut has_failed = false;
        let writing = async {
            if let Err(error) = write_frames(writer, encryptor, first_frames, frames, outbox, acknowledgements).await {
                // These two only say that the proxy had closed its side.
                has_failed = !matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::NotConnected);
            }
            // The reader first delivers what the proxy said last.
            std::future::pending().await
        };
        let reading = async {
            loop {
                let acknowledgement = match read_frame(&mut reader, decryptor).await {
                    Ok(Packet::Received(count)) => Some(Acknowledgement::Received(count)),
                    Ok(packet) => {
                        match arrivals.add(packet) {
                            Ok(message) => {
                                message.into_iter().for_each(|message| report(ProxyEvent::Message(*node, message)))
                            }
                            Err(error) => break error,
                        }
                        link::acknowledgement(arrivals.count).map(Acknowledgement::ToSend)
                    }
                    Err(error) => break error,
                };
                if let Some(acknowledgement) = acknowledgement {
                    // A writer that has ended has no more use for it.
                    let _ = to_writer.send(acknowledgement);
                }
            }
        };
        let error = tokio::select! {
            error = reading => error,
            never = writing => never,
        };
        match error.kind() {
            io::ErrorKind::UnexpectedEof if !has_failed => Disconnection::Closed,
            io::ErrorKind::InvalidData => Disconnection::Garbled(error.to_string()),
            _ => Disconnection::Broken,
        }
    }
}

async fn write_frames(
    stream: WriteHalf<'_>,
    encryptor: &mut Encryptor,
    first_frames: Vec<Frame>,
    frames: &mut UnboundedReceiver<Frame>,
    outbox: &mut Outbox,
    mut acknowledgements: UnboundedReceiver<Acknowledgement>,
) -> io::Result<()> {
    let mut stream = BufWriter::new(stream);
    for frame in first_frames {
        stream.write_all(&encryptor.encrypt(&frame)).await?;
    }
    loop {
        if frames.is_empty() {
            stream.flush().await?;
        }
        tokio::select! {
            frame = frames.recv() => {
                let Some(frame) = frame else { return stream.shutdown().await };
                outbox.push(frame.clone());
                stream.write_all(&encryptor.encrypt(&frame)).await?;
            }
            Some(acknowledgement) = acknowledgements.recv() => match acknowledgement {
                Acknowledgement::ToSend(frame) => stream.write_all(&encryptor.encrypt(&frame)).await?,
                Acknowledgement::Received(count) => outbox.acknowledge(count),
            },
        }
    }
}
