//! The per-job secret, which is the key of every [encrypted connection](crate::secure).
//!
//! Release 0.1.0 proved it with an HMAC over two random challenges, and then spoke in the clear. That handshake is
//! here so that a command can still reach a launcher of that release.

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use std::io::{self, Read, Write};

const TOKEN_BYTES: usize = 32;

/// A key, a challenge or a proof.
type Token = [u8; TOKEN_BYTES];

/// A key that the launcher and its proxies know, and whoever can read the job's lease.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret(#[serde(with = "serde_bytes")] Token);

/// Returns bytes from the kernel's random number generator.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

impl Secret {
    pub fn generate() -> io::Result<Self> {
        random().map(Self)
    }

    pub fn from_bytes(bytes: Token) -> Self {
        Self(bytes)
    }

    /// The key itself, which must be stored only where the job's owner alone can read it.
    pub fn to_bytes(&self) -> Token {
        self.0
    }

    /// Makes a key for another `purpose`, from which this one cannot be worked out.
    pub fn derive<const N: usize>(&self, purpose: &str) -> [u8; N] {
        let digest = self.mac(b"derived", purpose.as_bytes(), b"").finalize().into_bytes();
        std::array::from_fn(|index| digest[index])
    }

    /// Runs release 0.1.0's handshake as the end that connected. Set the stream's timeouts first.
    pub fn greet(&self, stream: &mut (impl Read + Write)) -> io::Result<()> {
        let listener_challenge: Token = read_array(stream)?;
        let caller_challenge: Token = random()?;
        let proof = self.mac(b"caller", &listener_challenge, &caller_challenge).finalize().into_bytes();
        stream.write_all(&[&caller_challenge[..], &proof[..]].concat())?;
        let listener_proof: Token = read_array(stream)?;
        verify(self.mac(b"listener", &listener_challenge, &caller_challenge), &listener_proof)
    }

    /// Runs release 0.1.0's handshake as the end that accepted. Set the stream's timeouts first.
    pub fn admit(&self, stream: &mut (impl Read + Write)) -> io::Result<()> {
        let listener_challenge: Token = random()?;
        stream.write_all(&listener_challenge)?;
        let caller_challenge: Token = read_array(stream)?;
        let caller_proof: Token = read_array(stream)?;
        verify(self.mac(b"caller", &listener_challenge, &caller_challenge), &caller_proof)?;
        stream.write_all(&self.mac(b"listener", &listener_challenge, &caller_challenge).finalize().into_bytes())
    }

    /// `role` keeps one end's proof from being replayed as the other's.
    fn mac(&self, role: &[u8], listener_challenge: &[u8], caller_challenge: &[u8]) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        mac.chain_update(role).chain_update(listener_challenge).chain_update(caller_challenge)
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Secret(..)")
    }
}

fn read_array<const N: usize>(stream: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Compares in constant time.
fn verify(expected: Hmac<Sha256>, proof: &[u8]) -> io::Result<()> {
    expected.verify_slice(proof).map_err(|_| wrong_secret())
}

pub(crate) fn wrong_secret() -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, "the other end does not know the job's secret")
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::net::UnixStream;

    fn handshake(caller: &Secret, listener: &Secret) -> (bool, bool) {
        let (mut connected, mut accepted) = UnixStream::pair().unwrap();
        std::thread::scope(|scope| {
            let admitted = scope.spawn(move || listener.admit(&mut accepted).is_ok());
            (caller.greet(&mut connected).is_ok(), admitted.join().unwrap())
        })
    }

    #[test]
    fn only_the_same_secret_passes() {
        let secret = Secret::generate().unwrap();
        let other = Secret::generate().unwrap();
        assert_eq!(handshake(&secret, &secret), (true, true));
        assert_eq!(handshake(&other, &secret), (false, false));
    }
}
