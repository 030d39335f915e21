//! Working out a node's part of a rollback. Nothing here changes a file.

use super::{
    change::Change,
    claims::{Basis, Claim, Claims, Places},
    compare::{self, Action, Verdict, is_unsaved},
    source::Source,
    wishes::{Wish, Wishes},
};
use anyhow::{Context, Result, bail};
use ckpt_lib::files::{
    look_at,
    record::{RealPath, Record, State},
};
use std::{
    collections::BTreeSet,
    path::Path,
    time::{Duration, Instant},
};

/// The processes of a job that has only just been killed may still hold their locks.
const LOCK_PATIENCE: Duration = Duration::from_secs(3);
/// How many reasons a refusal spells out.
const MAX_REASONS: usize = 5;

#[derive(Default)]
pub struct Decision {
    /// In the order of their paths, so folders come before what is in them.
    pub changes: Vec<Change>,
    /// Inputs that are as they were, in place.
    pub intact: BTreeSet<RealPath>,
    /// Inputs of which the job gets a private copy.
    pub copies: BTreeSet<RealPath>,
    /// Files that another node puts back, with their lengths.
    pub left_to_others: Vec<(RealPath, u64)>,
    /// The paths that some node may change.
    pub in_question: Vec<RealPath>,
    pub warnings: Vec<String>,
}

struct Decider<'a> {
    record: &'a Record,
    source: &'a Source<'a>,
    force: bool,
    places: Places,
    decision: Decision,
    /// Reasons to refuse that `--force` overrides, and those that it does not.
    doubts: Vec<String>,
    obstacles: Vec<String>,
}

/// On all nodes at once.
pub fn decide(record: &Record, source: &Source, force: bool) -> Result<Decision> {
    let Wishes { paths, intact } = Wishes::gather(record, source)?;
    let (places, decision) = (Places::default(), Decision { intact, ..Decision::default() });
    let mut decider = Decider { record, source, force, places, decision, doubts: Vec::new(), obstacles: Vec::new() };
    let (mut own, mut wishes, mut dormant) = (Vec::new(), Vec::new(), Vec::new());
    for (path, wish) in paths {
        source.peers.progress(0);
        let claim = decider.claim(&path, &wish)?;
        if claim.absent && look_at(&path).is_ok_and(|now| now.is_none()) {
            dormant.push(claim);
        } else {
            own.push(claim);
            wishes.push(wish);
        }
    }
    let claims = Claims::exchange(&own, dormant, source.peers)?;
    for (claim, wish) in own.iter().zip(wishes) {
        source.peers.progress(0);
        decider.settle(claim, wish, &claims).with_context(|| format!("cannot check {}", claim.path))?;
    }
    decider.decision.in_question = own.into_iter().map(|claim| claim.path).collect();
    decider.check_locks();
    refuse(decider.obstacles, "")?;
    refuse(decider.doubts, "; --force restarts all the same, with the files as they are")?;
    for change in decider.decision.changes.iter().filter(|change| !matches!(change.action, Action::Resize { .. })) {
        if let State::File(saved) = &change.wanted {
            source.verify(saved).with_context(|| format!("cannot read the saved {}", change.path))?;
        }
    }
    Ok(decider.decision)
}

fn refuse(mut reasons: Vec<String>, remedy: &str) -> Result<()> {
    if reasons.is_empty() {
        return Ok(());
    }
    if reasons.len() > MAX_REASONS {
        let more = reasons.split_off(MAX_REASONS).len();
        reasons.push(format!("and {more} more"));
    }
    bail!("{}{remedy}", reasons.join("; "))
}

impl Decider<'_> {
    fn claim(&self, path: &RealPath, wish: &Wish) -> Result<Claim> {
        let former_place = match (&wish.state, wish.basis) {
            (Some(State::File(file)), Basis::Saved { .. }) => Some(file.place),
            _ => None,
        };
        Ok(Claim {
            path: path.clone(),
            node: self.source.peers.node(),
            basis: wish.basis,
            absent: matches!(wish.state, Some(State::Absent { .. })),
            only_appended: wish.only_appended,
            only_read: wish.only_read,
            place: self.places.of(path).with_context(|| format!("cannot check {path}"))?,
            former_place,
        })
    }

    fn settle(&mut self, own: &Claim, wish: Wish, claims: &Claims) -> Result<()> {
        let Claim { path, place, .. } = own;
        if let Some(conflict) = claims.conflict(own) {
            self.doubt(conflict);
        }
        let wins = claims.winner(path, *place).is_some_and(|winner| winner.node == own.node);
        if wins && wish.unsure {
            self.doubt(format!(
                "the job changed {path} after the checkpoint, and its state before that could not be noted"
            ));
        }
        let Some(mut wanted) = wish.state else { return Ok(()) };
        if own.only_read && claims.to(path, *place).all(|claim| claim.only_read) {
            return self.settle_input(path, wanted, wins);
        }
        if !wins {
            if let (State::File(file), Some(_), None) = (&wanted, own.former_place, claims.conflict(own)) {
                self.decision.left_to_others.push((path.clone(), file.stamp.length));
            }
            return Ok(());
        }
        let is_noted = matches!(own.basis, Basis::Journal { .. });
        let later_folder = claims.later_folder(path, &self.places)?;
        if is_noted && later_folder.is_some() && !own.absent {
            wanted = State::Absent { whole: false };
        }
        let only_appended = claims.to(path, *place).all(|claim| claim.only_appended);
        let action = match compare::compare(path, &wanted, only_appended, self.source)? {
            Verdict::Leave => return Ok(()),
            Verdict::Do(action) => action,
            Verdict::Unsure(reason, Action::Make) if is_noted => {
                self.doubt(reason);
                return Ok(());
            }
            Verdict::Unsure(..) if wish.replaced => {
                let warning = format!(
                    "{path}: left as it is; the job replaced it after the checkpoint, and the old one was too large to keep"
                );
                self.decision.warnings.push(warning);
                return Ok(());
            }
            Verdict::Unsure(reason, action) => {
                self.doubt(reason);
                action
            }
        };
        match compare::obstacle(path, action) {
            None => self.change(path, wanted, action, later_folder),
            // The job may never look there again, and whatever must be put back inside is refused by itself.
            Some(obstacle) if own.basis == Basis::Folder && !self.record.needed.contains(path) => {
                tracing::debug!("{obstacle}")
            }
            // The job has none of these open, so CRIU can do without.
            Some(obstacle) if is_noted || own.absent => {
                self.doubt(obstacle);
            }
            Some(obstacle) => self.obstacles.push(obstacle),
        }
        Ok(())
    }

    /// For a file that has changed, though not at the job's hands: so whatever is there stays.
    fn settle_input(&mut self, path: &RealPath, wanted: State, wins: bool) -> Result<()> {
        let input = &self.record.inputs[path];
        let now = look_at(path).ok().flatten();
        if is_unsaved(&input.file) && now.as_ref().is_some_and(|status| status.is_file()) {
            self.doubt(compare::unsaved(path, &input.file, "has changed while the job has it open"));
        } else if is_unsaved(&input.file) {
            self.obstacles.push(compare::unsaved(path, &input.file, "is missing"));
        } else if wins && now.is_none() && input.put_back && compare::obstacle(path, Action::Make).is_none() {
            self.change(path, wanted, Action::Make, None);
        } else {
            self.decision.copies.insert(path.clone());
        }
        Ok(())
    }

    fn change(&mut self, path: &RealPath, wanted: State, action: Action, later_folder: Option<&Path>) {
        let home = later_folder.unwrap_or(path).parent().unwrap_or(path).to_owned();
        self.decision.changes.push(Change { path: path.clone(), wanted, action, home });
    }

    fn check_locks(&mut self) {
        let deadline = Instant::now() + LOCK_PATIENCE;
        for (path, lock) in self.record.locks.iter().filter(|(path, _)| !self.decision.copies.contains(path)) {
            while lock.is_blocked(path) {
                if Instant::now() > deadline {
                    self.obstacles.push(format!("the job had a lock on {path}, which another process holds now"));
                    break;
                }
                std::thread::sleep(Duration::from_millis(20));
            }
        }
    }

    fn doubt(&mut self, reason: String) {
        if self.force { self.decision.warnings.push(format!("forced: {reason}")) } else { self.doubts.push(reason) }
    }
}
