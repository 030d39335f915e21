//! What the tests of flow tags stand on: a fat tree of Open vSwitch bridges, and ways to see what crosses it.

mod fat_tree;
mod hub;
mod recording;
mod sniffer;

pub use fat_tree::{FatTree, TreeOptions};
pub use hub::make_hub;
pub use recording::{Phase, Recording};
pub use sniffer::{Sniffer, Stream};

/// Puts a tagger on the host's interface.
#[track_caller]
pub fn install_tagger(host: &crate::Host) {
    host.command("ckpt flow tagger install eth0").as_root().run().assert_success();
}
