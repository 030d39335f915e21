//! Encrypted and authenticated connections between those who know a job's [`Secret`].
//!
//! The protocol is Noise's `NNpsk0`, with the secret as its pre-shared key:
//!
//! 1. The listener sends a random challenge. It is Noise's prologue, so a recorded call is of no use.
//! 2. The caller sends Noise's first message, which proves the secret. A stranger gets no further.
//! 3. The listener sends the second. Both then have keys that are this connection's alone.
//!
//! All that follows is in the records of [`Encryptor`] and [`Decryptor`].

mod records;
mod stream;
#[cfg(test)]
pub(crate) mod tests;

pub use records::{Decryptor, Encryptor};
pub use stream::SecureStream;

use crate::secret::{Secret, random};
use snow::resolvers::{DefaultResolver, FallbackResolver, RingResolver};
use snow::{Builder, HandshakeState};
use std::io::{self, Read, Write};
use std::sync::Arc;

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const CHALLENGE_BYTES: usize = 32;
/// The size of either message of Noise's handshake: a public key and a tag.
pub(crate) const MESSAGE_BYTES: usize = 48;

type Message = [u8; MESSAGE_BYTES];

/// The keys of one connection, for each direction.
pub struct Keys {
    pub encryptor: Encryptor,
    pub decryptor: Decryptor,
}

impl Keys {
    fn from_handshake(handshake: HandshakeState) -> io::Result<Self> {
        let state = Arc::new(handshake.into_stateless_transport_mode().map_err(io::Error::other)?);
        Ok(Self { encryptor: Encryptor::new(Arc::clone(&state)), decryptor: Decryptor::new(state) })
    }
}

/// Runs the handshake as the end that connected. Set the stream's timeouts first.
pub fn call<S: Read + Write>(mut stream: S, secret: &Secret) -> io::Result<SecureStream<S>> {
    let mut challenge = Challenge([0; CHALLENGE_BYTES]);
    stream.read_exact(&mut challenge.0)?;
    let mut handshake = challenge.handshake(secret, |builder| builder.build_initiator())?;
    stream.write_all(&write_message(&mut handshake)?)?;
    let mut reply = [0; MESSAGE_BYTES];
    stream.read_exact(&mut reply)?;
    read_message(&mut handshake, &reply)?;
    Ok(SecureStream::new(stream, Keys::from_handshake(handshake)?))
}

/// The random bytes with which the listener opens a handshake.
pub(crate) struct Challenge([u8; CHALLENGE_BYTES]);

impl Challenge {
    pub(crate) fn generate() -> io::Result<Self> {
        random().map(Self)
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Checks the caller's message. Returns the reply to send, and the listener's keys.
    pub(crate) fn admit(&self, secret: &Secret, message: &Message) -> io::Result<(Message, Keys)> {
        let mut handshake = self.handshake(secret, |builder| builder.build_responder())?;
        read_message(&mut handshake, message)?;
        let reply = write_message(&mut handshake)?;
        Ok((reply, Keys::from_handshake(handshake)?))
    }

    fn handshake(
        &self,
        secret: &Secret,
        build: fn(Builder) -> Result<HandshakeState, snow::Error>,
    ) -> io::Result<HandshakeState> {
        let key = secret.to_bytes();
        // ring has the fast ciphers, and snow's own resolver the key exchange.
        let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
        let builder = Builder::with_resolver(PROTOCOL.parse().map_err(io::Error::other)?, Box::new(resolver));
        builder.prologue(&self.0).and_then(|builder| builder.psk(0, &key)).and_then(build).map_err(io::Error::other)
    }
}

fn write_message(handshake: &mut HandshakeState) -> io::Result<Message> {
    let mut message = [0; MESSAGE_BYTES];
    handshake.write_message(&[], &mut message).map_err(io::Error::other)?;
    Ok(message)
}

fn read_message(handshake: &mut HandshakeState, message: &Message) -> io::Result<()> {
    handshake.read_message(message, &mut []).map(drop).map_err(|_| crate::secret::wrong_secret())
}
