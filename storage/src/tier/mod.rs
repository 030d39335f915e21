//! Two levels: images on the nodes' own disks first, and in the prefix later.

use crate::{Manifest, Result, Store};
use serde::Serialize;

/// How far a checkpoint has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// Some node's image is only on that node's disk.
    Local,
    /// Every image is on two hosts' disks, or in the prefix.
    Partner,
    Prefix,
}

impl Store {
    /// Also returns how many nodes' images are in the prefix.
    pub fn level(&self, manifest: &Manifest) -> Result<(Level, usize)> {
        let (mut level, mut drained) = (Level::Prefix, 0);
        for image in &manifest.nodes {
            // An image's index is copied last.
            match image.id.filter(|_| image.local_copies > 0) {
                Some(id) if !self.exists(&id.index())? => {
                    level = level.min(if image.local_copies > 1 { Level::Partner } else { Level::Local });
                }
                _ => drained += 1,
            }
        }
        Ok((level, drained))
    }
}
