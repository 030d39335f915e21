//! One node of a job: its processes, and the ordered list of resources that it walks to save and restore them.
//!
//! An [`EmptyNode`] becomes a [`RunningNode`] by a launch, or by way of a [`CheckedNode`] at a restart.
//! [`Resource`](crate::resource::Resource) gives the order in which each calls the resources.

mod image_check;
mod launch;
mod moving;
mod resources;
mod restart;
pub(crate) mod round;
pub(crate) mod streams;

#[allow(deprecated)]
pub use crate::compat::node::{Node, Record, Round, Snapshot, Stored};
pub use ckpt_format::node::{Identity, STREAM as RECORD_STREAM};
pub use image_check::{ContentsVerifier, check_image};
pub use launch::EmptyNode;
pub use resources::ResourceConfig;
pub use restart::{CheckedNode, NewerJobRoot, SavedNode};
pub use round::{RunningNode, StoredImage};
pub use streams::{CRIU_STREAMS, images_folder};
