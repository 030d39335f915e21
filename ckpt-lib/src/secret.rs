//! The per-job secret, and the handshake in which both ends of a connection prove it.
//!
//! Each end sends a random challenge and answers the other's with an HMAC over both, so the
//! secret never crosses the network and a recorded handshake is of no use. The caller proves
//! itself first, so a stranger gets nothing to work on.

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use std::io::{self, Read, Write};

type Token = [u8; 32];

/// Known to the launcher and its proxies, and to whoever can read the job's lease.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret(#[serde(with = "serde_bytes")] Token);

/// Bytes from the kernel's generator.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

impl Secret {
    pub fn generate() -> io::Result<Self> {
        random().map(Self)
    }

    /// The handshake of the end that connected. The caller sets the stream's timeouts.
    pub fn greet(&self, stream: &mut (impl Read + Write)) -> io::Result<()> {
        let (theirs, ours) = (read_token(stream)?, random()?);
        let proof = self.mac(b"caller", &theirs, &ours).finalize().into_bytes();
        stream.write_all(&[&ours[..], &proof[..]].concat())?;
        check(self.mac(b"listener", &theirs, &ours), &read_token(stream)?)
    }

    /// The handshake of the end that accepted. The caller sets the stream's timeouts.
    pub fn admit(&self, stream: &mut (impl Read + Write)) -> io::Result<()> {
        let ours = random()?;
        stream.write_all(&ours)?;
        let theirs = read_token(stream)?;
        check(self.mac(b"caller", &ours, &theirs), &read_token(stream)?)?;
        stream.write_all(&self.mac(b"listener", &ours, &theirs).finalize().into_bytes())
    }

    fn mac(&self, role: &[u8], listener: &Token, caller: &Token) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        mac.chain_update(role).chain_update(listener).chain_update(caller)
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Secret(..)")
    }
}

fn read_token(stream: &mut impl Read) -> io::Result<Token> {
    let mut token = Token::default();
    stream.read_exact(&mut token)?;
    Ok(token)
}

fn check(expected: Hmac<Sha256>, proof: &Token) -> io::Result<()> {
    expected
        .verify_slice(proof)
        .map_err(|_| io::Error::new(io::ErrorKind::PermissionDenied, "the other end does not know the job's secret"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::net::UnixStream;

    fn handshake(caller: &Secret, listener: &Secret) -> (bool, bool) {
        let (mut near, mut far) = UnixStream::pair().unwrap();
        std::thread::scope(|scope| {
            let admitted = scope.spawn(move || listener.admit(&mut far).is_ok());
            (caller.greet(&mut near).is_ok(), admitted.join().unwrap())
        })
    }

    #[test]
    fn only_the_same_secret_passes() {
        let (secret, other) = (Secret::generate().unwrap(), Secret::generate().unwrap());
        assert_eq!(handshake(&secret, &secret), (true, true));
        assert_eq!(handshake(&other, &secret), (false, false));
    }
}
