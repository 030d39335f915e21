//! Joins the job roots' PMI and PMIx servers. No I/O; saved in the job record.
use ckpt_link::message::{HubReply, HubRequest, NodeId, Rank, World};
use serde::{Deserialize, Serialize};
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hub {}
impl Hub {
    pub fn new(world: &World) -> Self {
        Self {}
    }
    /// Returns what to send, and to which nodes. An error ends the job.
    pub fn handle(&mut self, from: NodeId, request: HubRequest) -> anyhow::Result<Vec<(Vec<NodeId>, HubReply)>> {
        unimplemented!()
    }
    /// Called for every rank that ends, and for each living rank of a lost node (with `node_lost`).
    /// An error ends the job: others wait for a rank that has left, say.
    pub fn rank_ended(
        &mut self,
        rank: Rank,
        finalized: bool,
        node_lost: bool,
    ) -> anyhow::Result<Vec<(Vec<NodeId>, HubReply)>> {
        unimplemented!()
    }
}
