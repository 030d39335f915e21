//! Finding what this node is the one to put back, and collecting its plan.

use super::{
    claim::{Claim, Evidence, FileId},
    locate::{KeptFiles, KnownInodes, Location, WantedFile},
    log::LogSummary,
    refusal::{Problem, Problems, UnsavedChange},
    tree::Tree,
};
use anyhow::{Context, Result};
use ckpt_abi::message::NodeId;
use ckpt_format::undo::InodeKey;
use ckpt_lib::{
    coordinator::{Coordinator, Progress, all_gather},
    files::{
        FileIdentity, RealPath,
        record::FilesRecord,
        restore::{Attributes, ContentsSource, RollbackPlan, SavedBytes},
    },
};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Path, PathBuf},
};

/// One of this node's claims, with the key of its regular file.
pub type OwnClaim<'a> = (&'a Claim, Option<InodeKey>);

/// Builds one node's plan. Its rules are in the sibling modules, one for each kind of path.
pub(super) struct Planner<'a> {
    pub record: &'a FilesRecord,
    pub source: &'a ContentsSource<'a>,
    pub progress: &'a dyn Progress,
    pub tree: Tree<'a>,
    pub copies: &'a [SavedBytes],
    pub excluded: &'a [PathBuf],
    pub log: LogSummary,
    pub known_inodes: KnownInodes,
    /// The paths from which some node takes a file back to another name, with the folder that each node sees them in.
    pub taken: HashMap<RealPath, Vec<FileIdentity>>,
    pub attributes: BTreeMap<RealPath, Attributes>,
    pub plan: RollbackPlan,
    pub problems: Problems<'a>,
}

impl<'a> Planner<'a> {
    /// Plans all that this node is the one to do. `own` are its claims.
    pub fn plan_all(&mut self, own: &[OwnClaim<'a>], kept: &KeptFiles, coordinator: &dyn Coordinator) -> Result<()> {
        let mut files = self.locate_files(own, kept, coordinator.this_node())?;
        self.share_taken_paths(&mut files, coordinator)?;
        for (file, locations) in files {
            self.progress.advance(0);
            if let Some(&name) = file.names.first().filter(|_| file.first.has_key) {
                self.plan.former_keys.push((name.clone(), file.keys.iter().copied().collect()));
            }
            self.plan_file(&file, locations).with_context(|| format!("cannot check {}", file.name()))?;
        }
        for &(claim, _) in own {
            self.progress.advance(0);
            let is_target = self.tree.target(&claim.path)?.is_some_and(|target| std::ptr::eq(target, claim));
            if is_target && !claim.is_regular() {
                self.plan_other_path(claim).with_context(|| format!("cannot check {}", claim.path))?;
            }
            self.plan.claimed_paths.insert(claim.path.clone());
        }
        Ok(())
    }

    /// Finds the regular files that this node puts back.
    fn locate_files(
        &mut self,
        own: &[OwnClaim<'a>],
        kept: &KeptFiles,
        node: NodeId,
    ) -> Result<Vec<(WantedFile<'a>, Vec<Location>)>> {
        let mut seen = BTreeSet::new();
        let mut ambiguous_keys = BTreeSet::new();
        let mut files = Vec::new();
        for &(claim, key) in own.iter().filter(|(claim, key)| claim.is_regular() && claim.has_key == key.is_some()) {
            self.progress.advance(0);
            let conflict = self.tree.claims.sharing_conflict(claim);
            let has_conflict = conflict.is_some();
            conflict.into_iter().for_each(|conflict| self.problems.add(conflict));
            let mut file = None;
            if let Some(key) = key.filter(|&key| seen.insert(FileId::Key(key))) {
                file = WantedFile::by_key(claim, key, &self.tree, &self.log)?;
                if file.take_if(|file| file.has_more_names_than_links()).is_some() {
                    ambiguous_keys.insert(key);
                }
            }
            if key.is_none_or(|key| ambiguous_keys.contains(&key)) {
                file = WantedFile::by_path(claim, &self.tree, &self.log)?.filter(|file| seen.insert(file.id.clone()));
            }
            let Some(file) = file else { continue };
            if file.node() == node {
                let mut locations = file.locate(&self.tree, kept)?;
                if locations.is_empty() && !file.has_sure_copy() && !file.names.is_empty() {
                    locations = file.locate_by_contents(&self.tree, &self.known_inodes, self.progress)?;
                }
                files.push((file, locations));
            } else if matches!(claim.evidence, Evidence::Output { .. })
                && file.names.contains(&claim.path)
                && !has_conflict
            {
                self.plan.restored_by_other_nodes.push((claim.path.clone(), file.status.length));
            }
        }
        Ok(files)
    }

    /// Tells all nodes of the paths that files are taken from. A path that two files lay claim to serves neither.
    fn share_taken_paths(
        &mut self,
        files: &mut [(WantedFile, Vec<Location>)],
        coordinator: &dyn Coordinator,
    ) -> Result<()> {
        let mut own = Vec::new();
        for (file, locations) in files.iter().filter(|(file, _)| !file.names.is_empty()) {
            for Location { path, .. } in locations.iter().filter(|location| !file.names.contains(&location.path)) {
                own.push((path.clone(), self.tree.folders.above(path)?));
            }
        }
        for (path, folder) in all_gather(coordinator, &own)?.into_iter().flatten() {
            self.taken.entry(path).or_default().push(folder);
        }
        for (file, locations) in files {
            let mut is_contested = false;
            for location in locations.iter().filter(|location| !location.is_kept && !file.is_inode(&location.metadata))
            {
                is_contested |= self.takers(&location.path)? > usize::from(!file.names.contains(&location.path));
            }
            if is_contested {
                let (path, length) = (file.name().clone(), file.status.length);
                self.problems.add_fatal(Problem::ContentsNotSaved { path, length, change: UnsavedChange::Missing });
            }
        }
        Ok(())
    }

    fn takers(&self, path: &Path) -> Result<usize> {
        let Some(folders) = self.taken.get(path) else { return Ok(0) };
        let own = self.tree.folders.above(path)?;
        Ok(folders.iter().filter(|folder| folder.is_same(&own)).count())
    }

    /// Whether the file at `path` is wanted under another name, and so will be gone when the path is cleared.
    pub fn is_taken(&self, path: &Path) -> Result<bool> {
        Ok(self.takers(path)? > 0)
    }

    pub fn set_attributes(&mut self, path: &RealPath, attributes: Attributes) {
        self.attributes.insert(path.clone(), attributes);
    }
}
