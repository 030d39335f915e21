//! The job's files: what goes into a checkpoint beside CRIU's images.
#![allow(unused)]
// CONTRACT: the owner replaces this file, keeping these names and signatures.
use crate::{freeze::Frozen, peers::Peers};
use anyhow::Result;
use ckpt_storage::ImageWriter;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    /// `--ckpoint-save`, absolute.
    pub save: Vec<OsString>,
    /// `--ckpoint-file-limit`: of a larger file only length and change time are recorded.
    pub size_limit: u64,
    /// Never saved or rolled back: the prefix and the local store.
    pub exclude: Vec<OsString>,
}
/// Lives as long as the proxy.
pub struct Files;
impl Files {
    /// Before the job root starts, or after a restore.
    pub fn externals(&self) -> Vec<String> {
        vec![]
    }
    pub fn release(&mut self, job: &Frozen) -> Result<()> {
        Ok(())
    }
    pub fn new(policy: Policy, store: ckpt_storage::Store) -> Result<Self> {
        unimplemented!()
    }
    /// With this node frozen: flushes what the job wrote, and makes its mappings and descriptors
    /// fit for an unprivileged CRIU, or fails by name. Every node has done this before any `capture`.
    pub fn settle(&mut self, job: &Frozen, peers: &dyn Peers) -> Result<()> {
        unimplemented!()
    }
    /// With every node frozen, after CRIU's dump: secures all that the job could change (the whole
    /// private `/dev/shm` too), in memory up to `room` bytes and straight to `image` beyond that.
    pub fn capture(&mut self, job: &Frozen, image: &ImageWriter, room: u64, peers: &dyn Peers) -> Result<Captured> {
        unimplemented!()
    }
}
pub struct Captured;
impl Captured {
    /// On another thread, while the job runs on. Stream names start with `files/`.
    pub fn store(self, image: &ImageWriter, peers: &dyn Peers) -> Result<()> {
        unimplemented!()
    }
}
