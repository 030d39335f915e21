//! Putting the job's files back as they were at the checkpoint.
//!
//! No file changes until every node has kept all that it is about to displace, and what is put back
//! comes from the checkpoint. So a crash at any point loses nothing, and the restart can be run again.

mod change;
mod claims;
mod compare;
mod decide;
mod keep;
mod private;
mod source;
#[cfg(test)]
mod tests;
mod wishes;

use anyhow::{Context, Result, ensure};
use ckpt_lib::{
    files::{
        contents,
        record::{Record, State},
        refresh_names,
    },
    freeze::Frozen,
    peers::{Peers, share},
};
use ckpt_storage::{ImageReader, Store};
use decide::Decision;
use keep::Keeper;
use source::Source;
use std::{path::Path, sync::OnceLock};

/// How many things of a kind are reported one by one.
const MAX_REPORTED: usize = 10;

/// What a restart would do to files, from this node.
pub struct Plan {
    record: Record,
    store: Store,
    decision: Decision,
    unlinked: OnceLock<private::Unlinked>,
}

impl Plan {
    /// On all nodes at once. Changes nothing; refuses with the difference where the restart cannot work.
    pub fn make(image: &ImageReader, store: &Store, force: bool, peers: &dyn Peers) -> Result<Self> {
        let record = Record::read(image)?;
        let decision = decide::decide(&record, &Source { image, store, journal: record.journal, peers }, force)?;
        Ok(Self { record, store: store.clone(), decision, unlinked: OnceLock::new() })
    }

    /// One line for each change that the user would see.
    pub fn describe(&self) -> Vec<String> {
        let Decision { warnings, copies, changes, .. } = &self.decision;
        let copies = copies.iter().map(|path| {
            format!("{path}: changed or missing; it is left so, and the job goes on with a copy of the old one")
        });
        warnings.iter().cloned().chain(copies).chain(changes.iter().map(ToString::to_string)).collect()
    }

    /// On all nodes at once, after all have a plan and their memory is known to be whole enough to try.
    /// Fills the private `/dev/shm` too, and edits CRIU's `images` to match. `label` is unique to this
    /// restart and the same on all nodes. Returns once every node's files are in place.
    pub fn apply(&self, image: &ImageReader, images: &Path, label: &str, peers: &dyn Peers) -> Result<()> {
        let source = Source { image, store: &self.store, journal: self.record.journal, peers };
        private::unpack(&self.record, &source)?;

        let mut keeper = Keeper::new(self.store.location().directory(), label, peers);
        let cleared = self.decision.changes.iter().try_for_each(|change| {
            peers.progress(0);
            change
                .clear(&mut keeper)
                .with_context(|| format!("cannot keep what {} holds now, so it was left as it is", change.path))
        });
        for folder in keeper.used.iter().take(MAX_REPORTED) {
            peers.notice(format!("what the rollback displaced is kept in {}", folder.display()));
        }
        if keeper.used.len() > MAX_REPORTED {
            peers.notice(format!("and in {} more folders of that name", keeper.used.len() - MAX_REPORTED));
        }
        cleared?;
        self.report(peers)?;

        // Links come last, so that nothing is written through one.
        let (links, others): (Vec<_>, Vec<_>) =
            self.decision.changes.iter().partition(|change| matches!(change.wanted, State::Symlink(_)));
        for change in others.into_iter().chain(links) {
            peers.progress(0);
            change.put_back(&source).with_context(|| format!("cannot put back {}", change.path))?;
        }
        peers.all_gather(Vec::new())?;

        refresh_names(self.decision.in_question.iter().chain(self.record.outputs.keys()));
        self.decision.left_to_others.iter().try_for_each(|(path, length)| confirm(path, *length))?;
        let _ = self.unlinked.set(private::substitute(&self.record, &self.decision, images, label, &source)?);
        Ok(())
    }

    /// Waits for every node. Together they print only the first few changes, however many nodes there are.
    fn report(&self, peers: &dyn Peers) -> Result<()> {
        let lines = self.describe();
        let (warnings, changes) = lines.split_at(self.decision.warnings.len());
        let counts = share(peers, &(peers.node(), changes.len()))?;
        let earlier: usize = counts.iter().filter(|(node, _)| *node < peers.node()).map(|(_, count)| count).sum();
        for line in warnings.iter().take(MAX_REPORTED).chain(changes.iter().take(MAX_REPORTED.saturating_sub(earlier)))
        {
            peers.notice(line.clone());
        }
        let total: usize = counts.iter().map(|(_, count)| count).sum();
        if total > MAX_REPORTED && (earlier..earlier + changes.len()).contains(&MAX_REPORTED) {
            peers.notice(format!("and {} more of the job's files", total - MAX_REPORTED));
        }
        Ok(())
    }

    /// After CRIU's restore, with the job still frozen.
    pub fn finish(self, job: &Frozen) -> Result<()> {
        self.record.segments.iter().try_for_each(|segment| segment.attach_all(job))
    }
}

/// Checks that another node's rollback shows here too.
fn confirm(path: &Path, length: u64) -> Result<()> {
    let found = contents::open(path).and_then(|file| file.metadata()).map(|status| status.len());
    ensure!(
        found.is_ok_and(|found| found == length),
        "{} seemed to be shared between the hosts, but another host's rollback of it does not show here",
        path.display()
    );
    Ok(())
}
