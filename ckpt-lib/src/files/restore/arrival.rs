//! What a node that arrives by a move may not do to files, as the job is still using them.

use super::plan::RollbackPlan;
use crate::files::{RealPath, identity::FileIdentity, record::FilesRecord};
use anyhow::{Result, ensure};
use std::path::Path;

/// Fails if `plan` would change a file that the job may be using. That is any but those of the new host's own disks, and
/// those too if it `shares_host` with nodes that stay.
pub fn refuse_changes_to_files_in_use(record: &FilesRecord, plan: &RollbackPlan, shares_host: bool) -> Result<()> {
    // With a private copy of a shared file, the job would see no later write to it.
    let is_data = |path: &&RealPath| record.inputs.get(*path).is_some_and(|input| input.put_back);
    plan.copied_inputs.iter().filter(is_data).try_for_each(ensure_on_own_disk)?;
    let rewritten = plan.files.iter().filter_map(|file| file.present.as_ref().map(|present| &present.path));
    let removed = plan.removals.iter().map(|removal| &removal.path).chain(&plan.folders_to_remove);
    for path in rewritten.chain(removed) {
        ensure!(!shares_host, "the ranks that run there may be using their own {path}; choose another host");
        ensure_on_own_disk(path)?;
    }
    let new_names = plan.files.iter().flat_map(|file| &file.missing_names);
    new_names.chain(plan.creations.iter().map(|(path, _)| path)).try_for_each(ensure_on_own_disk)
}

fn ensure_on_own_disk(path: &RealPath) -> Result<()> {
    let nearest = path.ancestors().find_map(|above: &Path| FileIdentity::of_folder(above).ok());
    ensure!(
        nearest.is_some_and(|identity| identity.disk.is_some()),
        "it does not see {path} as the old host does. Something outside the job may be changing that; try again"
    );
    Ok(())
}
