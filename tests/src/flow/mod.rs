//! What the tests of flow tags stand on: a fat tree of Open vSwitch bridges, and ways to see what crosses it.

mod fat_tree;
mod recording;
mod sniffer;

pub use fat_tree::{FatTree, TreeOptions};
pub use recording::{Phase, Recording};
pub use sniffer::{Sniffer, Stream};
