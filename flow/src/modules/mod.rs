//! The modules that choose paths. Each primitive has at most one.
//!
//! To add a module, implement [`Module`], and give it a variant in `config.rs`.

mod pin;
mod spread;

pub use pin::Pin;
pub use spread::Spread;

use crate::{
    load::Load,
    packet::Marking,
    topology::{Path, Topology},
};

/// Chooses among the shortest paths between two switches. Where it chooses none, packets take ECMP.
pub trait Module {
    /// Whether to be asked at the first packet of each flow. If not, the module is asked once for each pair of
    /// switches, and its answers are installed before any packet comes.
    fn chooses_per_flow(&self) -> bool;

    fn choose<'a>(&self, request: &Request<'a>) -> Option<&'a Path>;
}

/// What a module has to go by.
pub struct Request<'a> {
    /// What the flow's packets say of their call, if the module chooses per flow.
    pub flow: Option<Marking>,
    pub paths: &'a [Path],
    pub topology: &'a Topology,
    pub load: &'a Load,
}
