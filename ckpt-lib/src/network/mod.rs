//! The job's sockets: markers, network close, network resume.
#![allow(unused)]
// CONTRACT: the owner replaces this file, keeping these names and signatures.
use crate::{freeze::Frozen, peers::Peers, secret::Secret};
use anyhow::Result;
use ckpt_link::message::NodeId;
use serde::{Deserialize, Serialize};
use std::{net::IpAddr, path::Path};

/// How other proxies reach this one, and which addresses its host has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contact {}
/// All that a restart needs: saved bytes, listeners, the addresses that ranks know.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Saved {}
/// Lives as long as the proxy.
pub struct Network;
impl Network {
    /// `address` is this host's end of its connection to the launcher.
    pub fn listen(node: NodeId, secret: Secret, address: IpAddr, iface: Option<&str>) -> Result<(Self, Contact)> {
        unimplemented!()
    }
    /// With every node's contact, before ranks start or are restored (`saved` is given for a
    /// restart): proves that rejoining works between the hosts, and writes the address table.
    pub fn meet(&mut self, contacts: Vec<Option<Contact>>, saved: Option<Saved>, peers: &dyn Peers) -> Result<()> {
        unimplemented!()
    }
    /// Step 2. Every node is frozen. `marker` is random, and the same on every node.
    pub fn drain(&mut self, job: &Frozen, marker: [u8; 32], peers: &dyn Peers) -> Result<()> {
        unimplemented!()
    }
    /// Step 3. Every node has drained. CRIU (with `tcp_close`) dumps straight after.
    pub fn close(&mut self, job: &Frozen, peers: &dyn Peers) -> Result<Saved> {
        unimplemented!()
    }
    /// At a restart, before CRIU restores from the folder `images`.
    pub fn edit_images(&self, images: &Path) -> Result<()> {
        unimplemented!()
    }
    /// Step 5, on all nodes at once: after a restore, after `close`, or after a round that failed
    /// once `drain` had been called on every node, whichever nodes got how far. The job thaws as
    /// soon as this returns. An error means that the job is lost.
    pub fn resume(&mut self, job: &Frozen, peers: &dyn Peers) -> Result<()> {
        unimplemented!()
    }
}
