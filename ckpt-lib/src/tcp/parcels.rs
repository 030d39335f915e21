//! Lets another resource send bytes straight to the nodes that they concern, over the mesh.

use super::directory::Directory;
use super::mesh::{
    Mesh,
    message::{Body, RoundTag},
};
use super::timeout::OnTimeout;
use crate::coordinator::{Coordinator, all_gather};
use anyhow::Result;
use ckpt_abi::message::NodeId;
use std::{collections::BTreeMap, sync::Arc};

pub struct Parcels {
    pub(super) mesh: Arc<Mesh>,
    pub(super) directory: Arc<Directory>,
}

impl Parcels {
    /// Sends each node its bytes, and returns what the nodes have sent to this one. All nodes call this at once.
    ///
    /// A node does not know who will send to it. So it waits until every node has had its parcels acknowledged.
    pub fn exchange(
        &self,
        mut outgoing: BTreeMap<NodeId, Vec<u8>>,
        coordinator: &dyn Coordinator,
    ) -> Result<Vec<Vec<u8>>> {
        let serial = u64::from_le_bytes(crate::secret::random()?);
        outgoing.retain(|&node, _| !coordinator.is_lost(node));
        let receivers = Vec::from_iter(outgoing.keys().copied());
        for (node, bytes) in outgoing {
            self.mesh.send(node, tag_of(serial), Body::Parcel(bytes))?;
        }
        for node in receivers {
            self.mesh.receive_reply(node, tag_of(serial), OnTimeout::FailRound, coordinator)?;
        }
        let senders = all_gather(coordinator, &(coordinator.this_node(), serial))?;
        Ok(senders.into_iter().filter_map(|(node, serial)| self.directory.take_parcel(node, tag_of(serial))).collect())
    }
}

fn tag_of(serial: u64) -> RoundTag {
    std::array::from_fn(|index| serial.to_le_bytes()[index % size_of::<u64>()])
}
