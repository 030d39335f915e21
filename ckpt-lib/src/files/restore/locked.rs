//! Getting round a lock that a file server keeps for a host that is lost. A lock belongs to the inode, so a copy has none.

use crate::{
    coordinator::{Coordinator, all_gather},
    files::{RealPath, contents, network_fs},
};
use anyhow::{Context, Result};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    os::unix::fs::{MetadataExt, OpenOptionsExt, fchown},
    path::Path,
};

/// Replaces each of all nodes' `locked` files once. All nodes must call this at once.
pub fn replace_all(locked: &BTreeSet<RealPath>, coordinator: &dyn Coordinator) -> Result<()> {
    let mut first_node = BTreeMap::new();
    for (node, paths) in all_gather(coordinator, &(coordinator.this_node(), locked.clone()))? {
        for path in paths {
            first_node.entry(path).or_insert(node);
        }
    }
    if first_node.is_empty() {
        return Ok(());
    }
    for (path, _) in first_node.iter().filter(|(_, node)| **node == coordinator.this_node()) {
        replace(path, coordinator)
            .with_context(|| format!("cannot put a copy in the place of {path}, which is locked"))?;
    }
    coordinator.barrier()?;
    network_fs::refresh_names(first_node.keys());
    Ok(())
}

fn replace(path: &Path, coordinator: &dyn Coordinator) -> Result<()> {
    let original = contents::open(path)?;
    let metadata = original.metadata()?;
    let temporary = network_fs::scratch_name(path.parent().context("it is in no folder")?)?;
    let copy = File::options().write(true).create_new(true).mode(0o600).open(&temporary)?;
    let fill_and_rename = move |temporary: &Path| -> Result<()> {
        contents::copy_sparsely(&original, 0, &copy, coordinator)?;
        // The user may not be in the file's group.
        let _ = fchown(&copy, None, Some(metadata.gid()));
        copy.set_permissions(metadata.permissions())?;
        copy.sync_all()?;
        copy.set_modified(metadata.modified()?)?;
        // An NFS client would keep an open file under another name.
        drop(original);
        Ok(fs::rename(temporary, path)?)
    };
    fill_and_rename(&temporary).inspect_err(|_| drop(fs::remove_file(&temporary)))
}
