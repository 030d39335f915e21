//! A prefix in an S3 bucket. Every put is atomic and durable by itself.

mod profile;
mod retries;
mod settings;
#[cfg(test)]
mod tests;

use super::{Backend, Entry, Sink, Source, found};
use crate::{buffer::Buffer, location::Bucket, names};
use ckpt_format::store::PrefixIdentity;
use object_store::{MultipartUpload, ObjectStore, PutMode, PutPayload, aws::AmazonS3, path::Path};
use std::{
    collections::VecDeque,
    io,
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::{runtime::Runtime, task::JoinHandle};

const FIRST_PART_BYTES: usize = 8 << 20;
const PARTS_IN_FLIGHT: usize = 4;

#[derive(Clone)]
pub(crate) struct S3(Arc<Client>);

struct Client {
    store: AmazonS3,
    root: Path,
    name: String,
    /// Whether the keys end at a fixed time, with no way to get new ones.
    has_session_token: bool,
    /// Whether the server refuses a conditional put to a key that exists. It is known once the prefix is prepared.
    has_conditional_puts: OnceLock<bool>,
    /// This is `None` only while the client is being dropped.
    runtime: Option<Runtime>,
}

impl Drop for Client {
    fn drop(&mut self) {
        // A plain drop would panic on a thread of the caller's own runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl S3 {
    /// Makes a client. No request is sent yet.
    pub fn connect(bucket: &Bucket) -> io::Result<Self> {
        let builder = settings::builder(bucket).map_err(io::Error::other)?;
        let store = builder.build().map_err(to_io_error)?;
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).thread_name("s3").enable_all().build()?;
        let root = Path::parse(&bucket.path).map_err(io::Error::other)?;
        Ok(Self(Arc::new(Client {
            store,
            name: format!("s3://{}/{root}", bucket.name),
            root,
            has_session_token: bucket.variable("AWS_SESSION_TOKEN").is_some(),
            has_conditional_puts: OnceLock::new(),
            runtime: Some(runtime),
        })))
    }

    fn path(&self, key: &str) -> Path {
        key.split('/').fold(self.0.root.clone(), |path, part| path.child(part))
    }

    fn runtime(&self) -> &Runtime {
        self.0.runtime.as_ref().expect("the runtime lives as long as the client")
    }

    /// Polls `request` on this thread. Unlike `Runtime::block_on`, that is allowed inside another runtime.
    fn wait<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> io::Result<T> {
        let _context = self.runtime().enter();
        futures::executor::block_on(tokio::task::unconstrained(request)).map_err(to_io_error)
    }

    fn get(&self, key: &str) -> io::Result<Vec<u8>> {
        self.wait(async { Ok(self.0.store.get(&self.path(key)).await?.bytes().await?.into()) })
    }

    /// Puts an object unless the key exists. Returns false if the key holds something else already.
    fn put_new(&self, key: &str, bytes: &[u8]) -> io::Result<bool> {
        if self.0.has_conditional_puts.get() == Some(&false)
            && let Some(present) = found(self.get(key))?
        {
            return Ok(present == bytes);
        }
        match self.wait(self.0.store.put_opts(&self.path(key), bytes.to_vec().into(), PutMode::Create.into())) {
            // A retry may have met its own first try.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                Ok(found(self.get(key))?.is_some_and(|present| present == bytes))
            }
            other => other.map(|_| true),
        }
    }

    fn probe_conditional_puts(&self) -> io::Result<bool> {
        let key = names::temporary(&format!("{}/probe", names::NOTES));
        self.put_new(&key, b"first")?;
        let was_overwritten = self.put_new(&key, b"second");
        self.remove(&key)?;
        Ok(!was_overwritten?)
    }
}

fn to_io_error(error: object_store::Error) -> io::Error {
    use object_store::Error::*;
    let kind = match error {
        NotFound { .. } => io::ErrorKind::NotFound,
        AlreadyExists { .. } | Precondition { .. } => io::ErrorKind::AlreadyExists,
        PermissionDenied { .. } | Unauthenticated { .. } => io::ErrorKind::PermissionDenied,
        _ => io::ErrorKind::Other,
    };
    // The innermost cause, such as a refused connection, is often missing from the outer text.
    let mut text = error.to_string();
    let innermost = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source()).last();
    if let Some(cause) = innermost.map(ToString::to_string).filter(|cause| !text.contains(cause)) {
        text = format!("{text}: {cause}");
    }
    io::Error::new(kind, text.split_whitespace().collect::<Vec<_>>().join(" "))
}

impl Backend for S3 {
    fn prepare(&self) -> io::Result<()> {
        if self.0.has_conditional_puts.get().is_some() {
            return Ok(());
        }
        let has_conditional_puts = self.probe_conditional_puts()?;
        if !self.0.has_conditional_puts.get_or_init(|| has_conditional_puts) {
            tracing::warn!(
                "the server of {} ignores If-None-Match, so two jobs that start at the same moment could both take this \
                 prefix and overwrite each other's checkpoints. Start only one, or use a server with conditional puts",
                self.0.name
            );
        }
        if self.0.has_session_token {
            tracing::warn!(
                "checkpoints will fail once AWS_SESSION_TOKEN has expired. For a longer job, unset the keys and set \
                 AWS_PROFILE, whose keys are renewed"
            );
        }
        Ok(())
    }

    fn identity(&self) -> io::Result<PrefixIdentity> {
        Ok(PrefixIdentity { path: self.0.name.clone(), inode: None })
    }

    fn list(&self, folder: &str) -> io::Result<Vec<Entry>> {
        let listing = self.wait(self.0.store.list_with_delimiter(Some(&self.path(folder))))?;
        let files = listing.objects.into_iter().map(|object| (object.location, object.size));
        let all = files.chain(listing.common_prefixes.into_iter().map(|folder| (folder, 0)));
        Ok(all.filter_map(|(path, size)| Some(Entry { name: path.filename()?.into(), size })).collect())
    }

    fn open(&self, key: &str) -> io::Result<Box<dyn Source>> {
        let path = self.path(key);
        let size = self.wait(self.0.store.head(&path))?.size;
        Ok(Box::new(Object { s3: self.clone(), path, size }))
    }

    fn create(&self, key: &str) -> io::Result<Box<dyn Sink>> {
        Ok(Box::new(Upload {
            s3: self.clone(),
            path: self.path(key),
            part: Vec::new(),
            parts: 0,
            multipart: None,
            in_flight: VecDeque::new(),
        }))
    }

    fn overwrite(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        self.wait(self.0.store.put(&self.path(key), bytes.to_vec().into())).map(drop)
    }

    fn append(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        let mut contents = found(self.get(key))?.unwrap_or_default();
        contents.extend_from_slice(bytes);
        self.overwrite(key, &contents)
    }

    fn commit(&self, _lease_folder: &str, key: &str, bytes: &[u8]) -> io::Result<()> {
        self.put_new(key, bytes)?.then_some(()).ok_or(io::ErrorKind::AlreadyExists.into())
    }

    fn claim(&self, folder: &str, name: &str, bytes: &[u8]) -> io::Result<bool> {
        self.put_new(&format!("{folder}/{name}"), bytes)
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        found(self.wait(self.0.store.delete(&self.path(key)))).map(drop)
    }

    fn remove_folder(&self, folder: &str) -> io::Result<()> {
        self.list(folder)?.iter().try_for_each(|entry| self.remove(&format!("{folder}/{}", entry.name)))
    }

    fn sync(&self, _folder: &str) -> io::Result<()> {
        Ok(())
    }
}

struct Object {
    s3: S3,
    path: Path,
    size: u64,
}

impl Source for Object {
    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, offset: u64, length: usize, into: &mut Buffer) -> io::Result<()> {
        into.reset(length);
        if length > 0 {
            let bytes = self.s3.wait(self.s3.0.store.get_range(&self.path, offset..offset + length as u64))?;
            if bytes.len() != length {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            into.copy_from_slice(&bytes);
        }
        Ok(())
    }
}

/// Writes a small file with one put, and any other as a multipart upload.
struct Upload {
    s3: S3,
    path: Path,
    part: Vec<u8>,
    parts: usize,
    multipart: Option<Box<dyn MultipartUpload>>,
    in_flight: VecDeque<JoinHandle<object_store::Result<()>>>,
}

impl Upload {
    fn send_part(&mut self) -> io::Result<()> {
        self.await_parts(PARTS_IN_FLIGHT - 1)?;
        let multipart = match &mut self.multipart {
            Some(multipart) => multipart,
            none => none.insert(self.s3.wait(self.s3.0.store.put_multipart(&self.path))?),
        };
        let request = multipart.put_part(PutPayload::from(std::mem::take(&mut self.part)));
        self.in_flight.push_back(self.s3.runtime().spawn(request));
        self.parts += 1;
        Ok(())
    }

    /// Waits until at most `remaining` parts are in flight.
    fn await_parts(&mut self, remaining: usize) -> io::Result<()> {
        while self.in_flight.len() > remaining
            && let Some(part) = self.in_flight.pop_front()
        {
            self.s3.wait(async { part.await? })?;
        }
        Ok(())
    }
}

impl Sink for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.part.extend_from_slice(bytes);
        // An upload has at most 10,000 parts. Growing ones make that 1.5 TiB.
        if self.part.len() >= FIRST_PART_BYTES * (1 + self.parts / 250) { self.send_part() } else { Ok(()) }
    }

    fn finish(mut self: Box<Self>) -> io::Result<()> {
        if self.multipart.is_some() && !self.part.is_empty() {
            self.send_part()?;
        }
        self.await_parts(0)?;
        match &mut self.multipart {
            Some(multipart) => self.s3.wait(multipart.complete())?,
            None => self.s3.wait(self.s3.0.store.put(&self.path, std::mem::take(&mut self.part).into()))?,
        };
        self.multipart = None;
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.in_flight.iter().for_each(JoinHandle::abort);
        if let Some(mut multipart) = self.multipart.take() {
            // The server may be why the upload failed, so it gets little time.
            let _ = self.s3.wait(async { Ok(tokio::time::timeout(Duration::from_secs(3), multipart.abort()).await) });
        }
    }
}
