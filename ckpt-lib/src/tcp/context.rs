//! The state that the saving and the restoring of sockets share.

use super::{
    addresses::{AddressTable, Layout},
    directory::Directory,
    mesh::Mesh,
    relay::Relays,
};
use ckpt_abi::message::NodeId;
use std::sync::Arc;

/// The state that a node keeps from one round to the next, once it knows the other nodes.
pub struct NodeContext {
    pub id: NodeId,
    pub layout: Arc<Layout>,
    pub table: AddressTable,
    pub mesh: Arc<Mesh>,
    pub directory: Arc<Directory>,
    pub relays: Relays,
}

impl NodeContext {
    pub fn set_layout(&mut self, layout: Arc<Layout>) {
        self.mesh.set_layout(Arc::clone(&layout));
        self.layout = layout;
    }
}
