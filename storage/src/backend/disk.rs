//! The system calls behind a directory prefix, behind a trait so that tests can fail each one.

use super::{Entry, Source, found};
use crate::{
    buffer::{ALIGNMENT, Buffer, HUGE_PAGE},
    sys,
};
use ckpt_format::store::PrefixIdentity;
use nix::fcntl::{FcntlArg, OFlag, PosixFadviseAdvice, fcntl, posix_fadvise};
use std::{
    cell::RefCell,
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt},
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

/// Files and writes below this size go through the page cache.
const DIRECT_FROM: usize = 2 << 20;
/// How much of a buffered file may wait in the page cache.
const CACHED_BYTES: u64 = 32 << 20;

/// The file-system operations that a directory prefix uses.
pub(crate) trait Disk: Send + Sync {
    fn identity(&self, path: &Path) -> io::Result<PrefixIdentity>;
    fn list(&self, path: &Path) -> io::Result<Vec<Entry>>;
    fn open(&self, path: &Path) -> io::Result<Box<dyn Source>>;
    /// Makes a file, which is then written from start to end.
    fn create(&self, path: &Path) -> io::Result<Box<dyn DiskFile>>;
    /// Adds to the end of a file, making it if need be.
    fn append(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    fn make_folder(&self, path: &Path) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove_file(&self, path: &Path) -> io::Result<()>;
    fn remove_folder(&self, path: &Path) -> io::Result<()>;
    fn sync_folder(&self, path: &Path) -> io::Result<()>;
}

/// A new file that is being written.
pub(crate) trait DiskFile: Write + Send {
    fn sync(&mut self) -> io::Result<()>;
}

pub(crate) struct RealDisk;

impl Disk for RealDisk {
    fn identity(&self, path: &Path) -> io::Result<PrefixIdentity> {
        Ok(PrefixIdentity { path: path.canonicalize()?.to_string_lossy().into(), inode: Some(path.metadata()?.ino()) })
    }

    fn list(&self, path: &Path) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            if let Some(metadata) = found(entry.metadata())?
                && let Ok(name) = entry.file_name().into_string()
            {
                entries.push(Entry { name, size: metadata.len() });
            }
        }
        Ok(entries)
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn Source>> {
        // Opening a FIFO would otherwise wait for ever.
        let file = retry_io_errors(|| OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path))?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it is not a regular file"));
        }
        let direct = metadata.len() >= DIRECT_FROM as u64 && fcntl(&file, FcntlArg::F_SETFL(OFlag::O_DIRECT)).is_ok();
        Ok(Box::new(FileReader { file, size: metadata.len(), owner: metadata.uid(), direct: direct.into() }))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn DiskFile>> {
        // With `O_APPEND`, Lustre would give the file a single stripe, and NFS would refuse direct writes.
        let file = private_file().write(true).truncate(true).open(path)?;
        Ok(Box::new(FileWriter { file, written: 0, direct: false, direct_refused: false }))
    }

    fn append(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        private_file().append(true).open(path)?.write_all(bytes)
    }

    fn make_folder(&self, path: &Path) -> io::Result<()> {
        DirBuilder::new().mode(0o700).create(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn remove_folder(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        sync_folder(path)
    }
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    options
}

/// Makes the names in a folder durable.
pub fn sync_folder(path: &Path) -> io::Result<()> {
    match File::open(path)?.sync_all() {
        // Some network file systems have no such call: their servers make each change durable.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOTSUP)) => Ok(()),
        other => other,
    }
}

/// Repeats `call` while it fails with `EIO`, which network file systems give now and then. An error that lasts
/// counts as damage, and sends a restart back to an older checkpoint, so it is worth some seconds to be sure.
fn retry_io_errors<T>(call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    retry_after(&[250, 750, 2000, 5000].map(Duration::from_millis), call)
}

fn retry_after<T>(delays: &[Duration], mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for delay in delays {
        match call() {
            Err(error) if error.raw_os_error() == Some(libc::EIO) => std::thread::sleep(*delay),
            other => return other,
        }
    }
    call()
}

/// Reads a file, with direct I/O if it is large and its file system allows that.
struct FileReader {
    file: File,
    size: u64,
    owner: u32,
    direct: AtomicBool,
}

impl Source for FileReader {
    fn size(&self) -> u64 {
        self.size
    }

    fn owner(&self) -> Option<u32> {
        Some(self.owner)
    }

    fn read(&self, offset: u64, length: usize, into: &mut Buffer) -> io::Result<()> {
        thread_local!(static BOUNCE_BUFFER: RefCell<Buffer> = RefCell::default());
        if !self.direct.load(Relaxed) || length > HUGE_PAGE / 2 {
            return self.read_aligned(offset, length, 0, into);
        }
        // A huge page reaches the device as one segment, not one for each 4 KiB. That is worth a copy.
        BOUNCE_BUFFER.with_borrow_mut(|bounce| {
            self.read_aligned(offset, length, HUGE_PAGE, bounce)?;
            into.reset(length);
            into.copy_from_slice(bounce);
            Ok(())
        })
    }
}

impl FileReader {
    /// Reads the aligned range around the bytes that are asked for. `into` gets at least `capacity` bytes of storage.
    fn read_aligned(&self, offset: u64, length: usize, capacity: usize, into: &mut Buffer) -> io::Result<()> {
        let skip = offset as usize % ALIGNMENT;
        let padded = (skip + length).next_multiple_of(ALIGNMENT);
        into.reset(padded.max(capacity));
        into.narrow(0, padded);
        let mut done = 0;
        let mut direct = self.direct.load(Relaxed);
        while done < skip + length {
            match retry_io_errors(|| self.file.read_at(&mut into[done..], offset - skip as u64 + done as u64)) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => done += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if direct && error.raw_os_error() == Some(libc::EINVAL) => {
                    fcntl(&self.file, FcntlArg::F_SETFL(OFlag::empty()))?;
                    direct = false;
                    self.direct.store(false, Relaxed);
                }
                Err(error) => return Err(error),
            }
        }
        into.narrow(skip, length);
        Ok(())
    }
}

/// Writes a file from start to end.
///
/// Large aligned writes bypass the page cache: that saves a copy, leaves the job's cached files
/// alone, and leaves the last sync nothing to wait for.
struct FileWriter {
    file: File,
    written: u64,
    direct: bool,
    direct_refused: bool,
}

impl FileWriter {
    fn set_direct(&mut self, direct: bool) -> io::Result<()> {
        if direct != self.direct {
            let flag = if direct { OFlag::O_DIRECT } else { OFlag::empty() };
            fcntl(&self.file, FcntlArg::F_SETFL(flag))?;
            self.direct = direct;
        }
        Ok(())
    }

    /// Stands in for direct I/O: starts writeback, and drops older pages from the cache.
    fn write_back(&self) {
        sys::start_writeback(&self.file);
        if self.written > CACHED_BYTES {
            let old = (self.written - CACHED_BYTES) as i64;
            let _ = posix_fadvise(&self.file, 0, old, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
        }
    }
}

impl Write for FileWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let large = bytes.len() >= DIRECT_FROM;
        let aligned = (bytes.as_ptr().addr() | bytes.len() | self.written as usize).is_multiple_of(ALIGNMENT);
        let direct = large && aligned && !self.direct_refused;
        match self.set_direct(direct).and_then(|()| self.file.write(bytes)) {
            Err(error) if direct && error.raw_os_error() == Some(libc::EINVAL) => {
                self.direct_refused = true;
                self.write(bytes)
            }
            result => result.inspect(|count| {
                self.written += *count as u64;
                if large && !direct {
                    self.write_back();
                }
            }),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl DiskFile for FileWriter {
    fn sync(&mut self) -> io::Result<()> {
        self.file.sync_data()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_input_error_is_tried_again_and_not_for_ever() {
        let outcome = |codes: &[i32]| {
            let mut errors = codes.iter().map(|code| io::Error::from_raw_os_error(*code));
            retry_after(&[Duration::ZERO; 2], || errors.next().map_or(Ok(()), Err)).err()?.raw_os_error()
        };
        assert_eq!(outcome(&[libc::EIO; 2]), None);
        assert_eq!(outcome(&[libc::EIO; 3]), Some(libc::EIO));
        assert_eq!(outcome(&[libc::ENOENT]), Some(libc::ENOENT));
    }

    fn is_open_for_appending(path: &Path) -> bool {
        let mut links = fs::read_dir("/proc/self/fd").unwrap().flatten();
        let link = links.find(|link| fs::read_link(link.path()).is_ok_and(|target| target == path)).unwrap();
        let info = fs::read_to_string(Path::new("/proc/self/fdinfo").join(link.file_name())).unwrap();
        let flags = info.lines().find_map(|line| line.strip_prefix("flags:\t")).unwrap();
        i32::from_str_radix(flags, 8).unwrap() & libc::O_APPEND != 0
    }

    #[test]
    fn large_writes_come_back_with_direct_io_and_without() {
        let folder = tempfile::tempdir().unwrap();
        let mut block = Buffer::default();
        block.reset(DIRECT_FROM);
        fastrand::Rng::with_seed(1).fill(&mut block);
        let path = folder.path().join("file");
        // After the odd piece no write is aligned, so the last takes the way of a file system without direct I/O.
        let mut file = RealDisk.create(&path).unwrap();
        let pieces = [&block[..], b"odd", &block[..]];
        for piece in pieces {
            file.write_all(piece).unwrap();
            assert!(!is_open_for_appending(&path));
        }
        file.sync().unwrap();

        let source = RealDisk.open(&path).unwrap();
        let mut read = Buffer::default();
        source.read(5, 2 * DIRECT_FROM - 2, &mut read).unwrap();
        assert!(read[..] == pieces.concat()[5..]);
        assert_eq!(source.read(6, 2 * DIRECT_FROM - 2, &mut read).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
