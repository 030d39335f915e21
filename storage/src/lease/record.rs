//! The stored lease, and what it tells a process that does not hold it.

use super::process::{Life, Process};
use crate::{
    Error, Result, Store,
    backend::{Identity, found},
    envelope::{self, Flaw, Magic},
    names,
};
use serde::{Deserialize, Serialize};
use std::{
    fmt, io,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

pub(crate) const MAGIC: Magic = b"CKPTLEAS";

/// The process that holds a prefix's lease.
#[derive(Clone)]
pub struct Holder {
    pub host: String,
    pub pid: u32,
    pub generation: u64,
    pub contact: Vec<u8>,
    pub expires: SystemTime,
}

impl fmt::Display for Holder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "a running job (process {} on {})", self.pid, self.host.escape_debug())
    }
}

/// Leaves out the contact, which holds the job's secret.
impl fmt::Debug for Holder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Holder({self}, generation {})", self.generation)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Record {
    pub host: String,
    pub process: Process,
    pub prefix: Identity,
    #[serde(with = "serde_bytes")]
    pub contact: Vec<u8>,
    /// In milliseconds since 1970. Zero once the lease is released.
    pub expires: u64,
    /// Tells two holders apart that got one generation, because the prefix was removed in between.
    #[serde(default)]
    pub token: u64,
    /// Differs between any two writes.
    pub nonce: u64,
    /// Every lower checkpoint number has been used.
    pub next: u64,
    pub base: Base,
}

/// Which checkpoint the holder reads from and builds on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Base {
    #[default]
    Any,
    Checkpoint(u64),
}

/// The newest generation of a prefix's lease. A prefix that has had none is at generation 0.
#[derive(Default)]
pub(crate) struct Sighting {
    pub generation: u64,
    pub record: Record,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Standing {
    /// Released, copied here from another prefix, or its holder is dead.
    Free,
    /// Not renewed in time, though its holder may yet come back.
    Expired,
    Held,
}

impl Sighting {
    pub fn expires(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(self.record.expires)
    }

    pub fn holder(&self) -> Holder {
        let Record { host, process, contact, .. } = self.record.clone();
        Holder { host, pid: process.pid, generation: self.generation, contact, expires: self.expires() }
    }

    pub fn standing(&self, store: &Store) -> Result<Standing> {
        if self.record.expires == 0 || !self.record.prefix.matches(&store.identity()?) {
            return Ok(Standing::Free);
        }
        Ok(match self.record.process.life() {
            Life::Dead => Standing::Free,
            // A full disk may keep it from renewing.
            Life::Alive => Standing::Held,
            _ if self.expires() < SystemTime::now() => Standing::Expired,
            _ => Standing::Held,
        })
    }
}

impl Store {
    /// The live holder, if any.
    pub fn holder(&self) -> Result<Option<Holder>> {
        let sighting = self.sight_lease()?;
        Ok((sighting.standing(self)? == Standing::Held).then(|| sighting.holder()))
    }

    /// On a node: fails unless this host sees the same prefix as the lease's holder.
    pub fn check_shared(&self, generation: u64) -> Result<()> {
        // Listing comes first because it makes an NFS client forget that a name was absent.
        match self.newest_generation()? >= generation && self.exists(&names::lease_record(generation))? {
            true => Ok(()),
            false => Err(Error::NotShared(self.name(""))),
        }
    }

    pub(crate) fn identity(&self) -> Result<Identity> {
        self.backend.identity().map_err(self.failed("open the prefix", ""))
    }

    pub(crate) fn newest_generation(&self) -> Result<u64> {
        Ok(self.list(names::LEASE)?.iter().filter_map(|entry| names::parse_number(&entry.name)).max().unwrap_or(0))
    }

    pub(crate) fn sight_lease(&self) -> Result<Sighting> {
        const TRIES: usize = 4;
        let mut generation = 0;
        // The record may be replaced, or the generation superseded, between any two of these calls.
        for tried in 1..=TRIES {
            generation = self.newest_generation()?;
            if generation == 0 {
                break;
            }
            let key = names::lease_record(generation);
            match found(self.read(&key)).map(|bytes| bytes.map(|bytes| envelope::unseal(MAGIC, &bytes))) {
                Ok(Some(Ok(record))) => return Ok(Sighting { generation, record }),
                Ok(Some(Err(flaw @ Flaw::Version(_)))) => return Err(self.flawed(&key)(flaw)),
                Ok(_) => {}
                Err(error) if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidData) => {}
                Err(error) if error.kind() == io::ErrorKind::StaleNetworkFileHandle && tried < TRIES => {}
                Err(error) => return Err(self.failed("read", &key)(error)),
            }
        }
        // A live holder's record is always whole, so this one is from before a crash.
        Ok(Sighting { generation, record: Record::default() })
    }
}
