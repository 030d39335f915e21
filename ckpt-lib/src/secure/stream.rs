//! An encrypted connection whose reads and writes block.

use super::{Decryptor, Keys};
use std::io::{self, Read, Write};

const READ_BYTES: usize = 1 << 16;

/// A connection, and the keys of its handshake. After a write has failed, it must be closed.
pub struct SecureStream<S> {
    pub socket: S,
    pub keys: Keys,
}

impl<S> SecureStream<S> {
    pub(crate) fn new(socket: S, keys: Keys) -> Self {
        Self { socket, keys }
    }
}

impl<S: Read> Read for SecureStream<S> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.keys.decryptor.reader(&mut self.socket).read(into)
    }
}

impl<S: Write> Write for SecureStream<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.write_all(&self.keys.encryptor.encrypt(bytes))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.socket.flush()
    }
}

impl Decryptor {
    /// Reads the plaintext of `socket`, so that another thread can have the encryptor.
    pub fn reader<R: Read>(&mut self, socket: R) -> impl Read {
        PlaintextReader { socket, decryptor: self }
    }
}

struct PlaintextReader<'a, R> {
    socket: R,
    decryptor: &'a mut Decryptor,
}

impl<R: Read> Read for PlaintextReader<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.decryptor.take_bytes(into);
            if count > 0 || into.is_empty() {
                return Ok(count);
            }
            let mut bytes = [0; READ_BYTES];
            match self.socket.read(&mut bytes)? {
                0 if self.decryptor.is_within_record() => return Err(io::ErrorKind::UnexpectedEof.into()),
                0 => return Ok(0),
                count => self.decryptor.receive(&bytes[..count])?,
            }
        }
    }
}
