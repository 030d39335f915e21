//! Another host's disk, reached over a connection that the caller makes and authenticates.
//!
//! A message is a length (4), that much CBOR, and then the bytes of a `Write` or of a read.
//! Every request but `Write` has one reply.

use super::LocalTier;
use crate::{
    Location, Store,
    backend::{Backend, Sink, Source},
    buffer::Buffer,
    location::Place,
    lock, names,
    pack::BLOCK_BYTES,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{
    io::{self, ErrorKind, Read, Write},
    sync::{Arc, Mutex, OnceLock},
};

const MESSAGE_LIMIT: u32 = 1 << 16;

/// A connection to another host, with deadlines on its reads and writes.
pub trait Channel: Read + Write + Send {}
impl<T: Read + Write + Send> Channel for T {}

type Dial = dyn Fn() -> io::Result<Box<dyn Channel>> + Send + Sync;

#[derive(Serialize, Deserialize)]
enum Request {
    Size { key: String },
    Read { key: String, offset: u64, length: usize },
    Create { key: String },
    Write { length: usize },
    Finish,
}

/// A size, or a failure with its `errno`, if any.
type Reply = Result<u64, (Option<i32>, String)>;

fn send(channel: &mut dyn Channel, message: &impl Serialize, bytes: &[u8]) -> io::Result<()> {
    let mut frame = vec![0; 4];
    ciborium::into_writer(message, &mut frame).map_err(io::Error::other)?;
    let length = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    channel.write_all(&frame).and_then(|()| channel.write_all(bytes))
}

fn receive<T: DeserializeOwned>(channel: &mut dyn Channel) -> io::Result<T> {
    let mut length = [0; 4];
    channel.read_exact(&mut length)?;
    let mut body = vec![0; u32::from_le_bytes(length).min(MESSAGE_LIMIT) as usize];
    channel.read_exact(&mut body)?;
    ciborium::from_reader(&body[..]).map_err(io::Error::other)
}

impl LocalTier {
    /// Lets another host read and add images, until it closes the connection.
    pub fn serve(&self, channel: &mut dyn Channel) -> io::Result<()> {
        let (backend, mut bytes) = (&self.local.backend, Buffer::default());
        let no_file = || Err(io::Error::other("no file is being written"));
        let mut sink: io::Result<Box<dyn Sink>> = no_file();
        loop {
            bytes.reset(0);
            let outcome = match receive(channel)? {
                Request::Size { key } => data_key(&key).and_then(|key| backend.open(key)).map(|file| file.size()),
                Request::Read { key, offset, length } => {
                    let length = within_a_block(length)?;
                    data_key(&key).and_then(|key| backend.open(key)?.read(offset, length, &mut bytes)).map(|()| 0)
                }
                Request::Create { key } => data_key(&key).and_then(|key| backend.create(key)).map(|created| {
                    sink = Ok(created);
                    0
                }),
                Request::Write { length } => {
                    bytes.reset(within_a_block(length)?);
                    channel.read_exact(&mut bytes)?;
                    sink = sink.and_then(|mut sink| sink.write(&bytes).map(|()| sink));
                    continue;
                }
                Request::Finish => std::mem::replace(&mut sink, no_file()).and_then(Sink::finish).map(|()| 0),
            };
            let reply: Reply = outcome.map_err(|error| (error.raw_os_error(), error.to_string()));
            send(channel, &reply, if reply.is_ok() { &bytes } else { &[] })?;
        }
    }
}

fn data_key(key: &str) -> io::Result<&str> {
    match key.split_once('/') {
        Some((names::DATA, name)) if !name.contains('/') && names::parse_data(name).is_some() => Ok(key),
        _ => Err(io::Error::other(format!("{key:?} is no file of an image"))),
    }
}

fn within_a_block(length: usize) -> io::Result<usize> {
    if length <= BLOCK_BYTES { Ok(length) } else { Err(io::Error::other("a block is too long")) }
}

impl Store {
    /// The disk of a host that runs [`LocalTier::serve`]. `name` is for messages. Once a connection
    /// has failed, every call fails at once, so that a dead host costs one deadline and not one a chunk.
    pub fn partner(name: &str, dial: Box<Dial>) -> Self {
        let host = Host { dial, idle: Mutex::default(), failure: OnceLock::new() };
        Self::over(Location(Place::Directory(name.into())), Arc::new(Remote(Arc::new(host))), false)
    }
}

struct Remote(Arc<Host>);

struct Host {
    dial: Box<Dial>,
    idle: Mutex<Vec<Box<dyn Channel>>>,
    failure: OnceLock<String>,
}

impl Host {
    /// Keeps a fault of the connection from being taken for damage to a file.
    fn broken(&self, error: io::Error) -> io::Error {
        io::Error::other(
            self.failure
                .get_or_init(|| match error.kind() {
                    ErrorKind::WouldBlock | ErrorKind::TimedOut => "the host does not answer".into(),
                    _ => format!("the connection failed ({error})"),
                })
                .clone(),
        )
    }

    fn channel(&self) -> io::Result<Box<dyn Channel>> {
        if let Some(failure) = self.failure.get() {
            return Err(io::Error::other(failure.clone()));
        }
        let idle = lock(&self.idle).pop();
        idle.map_or_else(|| (self.dial)().map_err(|error| self.broken(error)), Ok)
    }

    fn ask(
        &self,
        mut channel: Box<dyn Channel>,
        request: &Request,
        into: &mut [u8],
    ) -> io::Result<(u64, Box<dyn Channel>)> {
        let reply = send(&mut *channel, request, &[]).and_then(|()| receive::<Reply>(&mut *channel));
        match reply.map_err(|error| self.broken(error))? {
            Ok(size) => channel.read_exact(into).map(|()| (size, channel)).map_err(|error| self.broken(error)),
            Err((errno, text)) => {
                lock(&self.idle).push(channel);
                Err(errno.map_or_else(|| io::Error::other(text), io::Error::from_raw_os_error))
            }
        }
    }

    fn ask_once(&self, request: &Request, into: &mut [u8]) -> io::Result<u64> {
        let (size, channel) = self.ask(self.channel()?, request, into)?;
        lock(&self.idle).push(channel);
        Ok(size)
    }
}

struct RemoteFile {
    host: Arc<Host>,
    key: String,
    size: u64,
}

impl Source for RemoteFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, offset: u64, length: usize, into: &mut Buffer) -> io::Result<()> {
        into.reset(length);
        (offset..).step_by(BLOCK_BYTES).zip(into.chunks_mut(BLOCK_BYTES)).try_for_each(|(offset, block)| {
            self.host.ask_once(&Request::Read { key: self.key.clone(), offset, length: block.len() }, block).map(drop)
        })
    }
}

/// Dropping it closes the connection, and the other end then drops the file.
struct RemoteSink(Arc<Host>, Box<dyn Channel>);

impl Sink for RemoteSink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let write = |block: &[u8]| send(&mut *self.1, &Request::Write { length: block.len() }, block);
        bytes.chunks(BLOCK_BYTES).try_for_each(write).map_err(|error| self.0.broken(error))
    }

    fn finish(self: Box<Self>) -> io::Result<()> {
        let (_, channel) = self.0.ask(self.1, &Request::Finish, &mut [])?;
        lock(&self.0.idle).push(channel);
        Ok(())
    }
}

/// A partner offers nothing but its images' files.
impl Backend for Remote {
    fn open(&self, key: &str) -> io::Result<Box<dyn Source>> {
        let size = self.0.ask_once(&Request::Size { key: key.into() }, &mut [])?;
        Ok(Box::new(RemoteFile { host: self.0.clone(), key: key.into(), size }))
    }

    fn create(&self, key: &str) -> io::Result<Box<dyn Sink>> {
        let (_, channel) = self.0.ask(self.0.channel()?, &Request::Create { key: key.into() }, &mut [])?;
        Ok(Box::new(RemoteSink(self.0.clone(), channel)))
    }
}
