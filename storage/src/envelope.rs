//! The wrapping of every stored record:
//!
//! ```text
//! magic (8) | version (4) | check of those (4) | CBOR body | SHA-256 of all before (32)
//! ```
//!
//! The version has a check of its own, so a newer file never looks damaged, nor a damaged one newer.

use serde::{Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};

pub(crate) const VERSION: u32 = 1;
/// No record is written or read that is longer than this.
pub(crate) const LIMIT: u64 = 1 << 30;
const HEAD: usize = 16;

pub(crate) type Magic = &'static [u8; 8];

/// Why a record cannot be used.
#[derive(Debug, PartialEq)]
pub(crate) enum Flaw {
    Version(u32),
    Damaged(String),
}

impl From<&str> for Flaw {
    fn from(cause: &str) -> Self {
        Self::Damaged(cause.into())
    }
}

pub(crate) fn head(magic: Magic, version: u32) -> Vec<u8> {
    let mut bytes = [&magic[..], &version.to_le_bytes()].concat();
    bytes.extend_from_slice(&Sha256::digest(&bytes)[..4]);
    bytes
}

pub(crate) fn seal(magic: Magic, body: &impl Serialize) -> Vec<u8> {
    let mut bytes = head(magic, VERSION);
    ciborium::into_writer(body, &mut bytes).expect("records are plain data, and memory takes any write");
    bytes.extend_from_slice(&Sha256::digest(&bytes));
    bytes
}

pub(crate) fn unseal<T: DeserializeOwned>(magic: Magic, bytes: &[u8]) -> Result<T, Flaw> {
    let found = bytes.first_chunk::<HEAD>().ok_or("it is cut short")?;
    let version = u32::from_le_bytes([found[8], found[9], found[10], found[11]]);
    if head(magic, version) != found {
        return Err("its header is wrong".into());
    }
    if version != VERSION {
        return Err(Flaw::Version(version));
    }
    let (covered, sum) = bytes.split_last_chunk::<32>().ok_or("it is cut short")?;
    let body = covered.get(HEAD..).ok_or("it is cut short")?;
    if Sha256::digest(covered)[..] != sum[..] {
        return Err("it fails its SHA-256 check".into());
    }
    ciborium::from_reader(body).map_err(|error| Flaw::Damaged(format!("its contents make no sense ({error})")))
}
