//! How commands such as `ckpt status` reach a running job's launcher.

use crate::Record;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

/// The launcher's command port. It is kept in the lease, which only the prefix's owner can read.
/// It has no `Debug`, so that the secret cannot reach a log.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ContactRecord {
    /// Where the launcher listens, the likeliest address first.
    pub addresses: Vec<SocketAddr>,
    /// The key that a caller must prove that it knows.
    #[serde(with = "serde_bytes")]
    pub secret: [u8; 32],
    /// Whether the launcher encrypts its connections, which that of release 0.1.0 does not.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_encrypted: bool,
    /// Whether the launch has asked for no checkpoints, so that others may run in its folder.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shares_folder: bool,
}

impl Record for ContactRecord {
    const NAME: &'static str = "launcher's contact";
    const VERSION: u32 = 1;
}
