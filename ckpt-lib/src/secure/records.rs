//! The records of an encrypted connection. Each is a 16-bit little-endian length and one Noise message.
//!
//! Nothing here does I/O, so blocking, polled and asynchronous connections share it.

use ckpt_abi::frame;
use serde::de::DeserializeOwned;
use snow::StatelessTransportState;
use std::{io, sync::Arc};

const LENGTH_BYTES: usize = size_of::<u16>();
const TAG_BYTES: usize = 16;
const MAX_PLAINTEXT_BYTES: usize = u16::MAX as usize - TAG_BYTES;

/// Turns what one end sends into records. They must reach the other end in order, with none left out.
pub struct Encryptor {
    state: Arc<StatelessTransportState>,
    /// How many records there have been, which is the next one's nonce.
    count: u64,
}

impl Encryptor {
    pub(super) fn new(state: Arc<StatelessTransportState>) -> Self {
        Self { state, count: 0 }
    }

    pub fn encrypt(&mut self, plaintext: &[u8]) -> Vec<u8> {
        let parts = plaintext.chunks(MAX_PLAINTEXT_BYTES);
        let mut records = Vec::with_capacity(plaintext.len() + parts.len() * (LENGTH_BYTES + TAG_BYTES));
        for part in parts {
            let length = part.len() + TAG_BYTES;
            records.extend((length as u16).to_le_bytes());
            let start = records.len();
            records.resize(start + length, 0);
            self.state.write_message(self.count, part, &mut records[start..]).expect("the record has room");
            self.count += 1;
        }
        records
    }
}

/// Takes records in, however they are cut up, and gives out what the other end has sent.
pub struct Decryptor {
    state: Arc<StatelessTransportState>,
    /// How many records there have been, which is the next one's nonce.
    count: u64,
    /// The start of a record that has not arrived in full.
    ciphertext: Vec<u8>,
    plaintext: Vec<u8>,
    /// How much of `plaintext` has been given out.
    taken: usize,
}

impl Decryptor {
    pub(super) fn new(state: Arc<StatelessTransportState>) -> Self {
        Self { state, count: 0, ciphertext: Vec::new(), plaintext: Vec::new(), taken: 0 }
    }

    /// Takes in the next bytes of the connection. After an error the connection must be closed.
    pub fn receive(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.plaintext.drain(..std::mem::take(&mut self.taken));
        self.ciphertext.extend_from_slice(bytes);
        let mut rest = self.ciphertext.as_slice();
        while let Some((&length, after_length)) = rest.split_first_chunk()
            && let Some((record, after_record)) = after_length.split_at_checked(u16::from_le_bytes(length).into())
        {
            let start = self.plaintext.len();
            self.plaintext.resize(start + record.len(), 0);
            let decrypted = self.state.read_message(self.count, record, &mut self.plaintext[start..]);
            self.plaintext.truncate(start + decrypted.as_ref().unwrap_or(&0));
            // This kind of error makes a proxy connect again, which mends a fault of the network.
            decrypted
                .map_err(|_| io::Error::new(io::ErrorKind::ConnectionAborted, "bytes were changed on their way"))?;
            self.count += 1;
            rest = after_record;
        }
        let used = self.ciphertext.len() - rest.len();
        self.ciphertext.drain(..used);
        Ok(())
    }

    /// Gives out the next frame, if all of it has arrived.
    pub fn take_frame<M: DeserializeOwned>(&mut self) -> io::Result<Option<M>> {
        let Some(body) = frame::first_body(&self.plaintext[self.taken..])? else { return Ok(None) };
        let message = frame::from_bytes(body)?;
        self.taken += frame::HEADER_BYTES + body.len();
        if self.taken == self.plaintext.len() {
            // Most connections are idle between rounds, and a process may have thousands.
            self.plaintext = Vec::new();
            self.taken = 0;
            self.ciphertext.shrink_to_fit();
        }
        Ok(Some(message))
    }

    /// Gives out as many bytes as there are and as fit, and returns their number.
    pub(super) fn take_bytes(&mut self, into: &mut [u8]) -> usize {
        let available = &self.plaintext[self.taken..];
        let count = available.len().min(into.len());
        into[..count].copy_from_slice(&available[..count]);
        self.taken += count;
        count
    }

    pub(super) fn is_within_record(&self) -> bool {
        !self.ciphertext.is_empty()
    }
}
