//! Working out a node's part of a rollback. Nothing here changes a file.

use super::{
    change::Change,
    claims::{Basis, Claim, Claims, Places},
    compare::{self, Action, Verdict, is_unsaved},
    source::Source,
};
use anyhow::{Context, Result, bail};
use ckpt_lib::files::{
    DISPLACED, journal, look_at,
    record::{Contents, RealPath, Record, State, check_leads_through_folders},
};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
};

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
    pub warnings: Vec<String>,
}

/// What this node knows that a path should be.
struct Wish {
    /// `None` if it knows only how the job wrote to it.
    state: Option<State>,
    basis: Basis,
    only_appended: bool,
    only_read: bool,
    /// The job went on to discard the old contents, and will do so again.
    replaced: bool,
}

impl Wish {
    fn new(state: State, basis: Basis) -> Self {
        let rewritable = matches!(&state, State::File(file) if matches!(file.contents, Contents::Unsaved { only_appended: false, .. }));
        Self { state: Some(state), basis, only_appended: !rewritable, only_read: basis == Basis::Read, replaced: false }
    }
}

struct Decider<'a> {
    record: &'a Record,
    source: &'a Source<'a>,
    excluded: Vec<PathBuf>,
    force: bool,
    places: Places,
    decision: Decision,
    /// Reasons to refuse that `--force` overrides, and those that it does not.
    doubts: Vec<String>,
    obstacles: Vec<String>,
}

/// On all nodes at once.
pub fn decide(record: &Record, source: &Source, force: bool) -> Result<Decision> {
    let prefix = source.store.location().directory().and_then(|prefix| prefix.canonicalize().ok());
    let excluded = record.excluded.iter().map(|path| path.to_path_buf()).chain(prefix).collect();
    let (places, decision) = Default::default();
    let mut decider =
        Decider { record, source, excluded, force, places, decision, doubts: Vec::new(), obstacles: Vec::new() };
    let wishes = decider.wishes()?;
    let own = wishes.iter().map(|(path, wish)| decider.claim(path, wish)).collect::<Result<Vec<_>>>()?;
    let claims = Claims::exchange(&own, source.peers)?;
    for (claim, wish) in own.iter().zip(wishes.into_values()) {
        source.peers.progress(0);
        decider.settle(claim, wish, &claims).with_context(|| format!("cannot check {}", claim.path))?;
    }
    refuse(decider.obstacles, "")?;
    refuse(decider.doubts, "; --force restarts all the same, with the files as they are")?;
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
    fn wishes(&mut self) -> Result<BTreeMap<RealPath, Wish>> {
        let record = self.record;
        let mut wishes = BTreeMap::new();
        for (path, state) in &record.outputs {
            wishes.insert(path.clone(), Wish::new(state.clone(), Basis::of_recorded(state)));
            if matches!(state, State::Folder { whole: true, .. }) {
                let newcomers = self.newcomers(path).with_context(|| format!("cannot list {path}"))?;
                wishes.extend(
                    newcomers.into_iter().map(|path| (path, Wish::new(State::Absent { whole: true }, Basis::Absent))),
                );
            }
        }
        for (path, input) in &record.inputs {
            if compare::is_intact(path, &input.file, self.source).with_context(|| format!("cannot check {path}"))? {
                self.decision.intact.insert(path.clone());
            } else {
                wishes.insert(
                    path.clone(),
                    Wish { only_appended: true, ..Wish::new(State::File(input.file.clone()), Basis::Read) },
                );
            }
        }
        for (path, touched) in journal::read(self.source.store, record.journal)? {
            if self.decision.intact.contains(&path) {
                continue;
            }
            check_leads_through_folders(&record.outputs, &path)?;
            let basis = if touched.before.is_some() { Basis::Journal { since: touched.since } } else { Basis::Hearsay };
            let wish = Wish {
                state: touched.before,
                basis,
                only_appended: true,
                only_read: false,
                replaced: touched.replaced,
            };
            let wish = wishes.entry(path).or_insert(wish);
            wish.only_appended &= touched.only_appended;
            wish.only_read = false;
        }
        // The prefix may have been moved to where the job had files.
        let is_ours = |path: &Path, wish: &Wish| {
            let is_folder = matches!(wish.state, Some(State::Folder { .. }));
            self.excluded.iter().any(|top| path.starts_with(top) || (top.starts_with(path) && !is_folder))
        };
        wishes.retain(|path, wish| !is_ours(path, wish));
        Ok(wishes)
    }

    /// What has appeared in a folder of which everything was saved.
    fn newcomers(&self, folder: &Path) -> Result<Vec<RealPath>> {
        let mut found = Vec::new();
        if look_at(folder)?.is_some_and(|status| status.is_dir()) {
            for entry in fs::read_dir(folder)? {
                let (path, kind) = entry.and_then(|entry| Ok((entry.path(), entry.file_type()?)))?;
                let saveable = kind.is_file() || kind.is_dir() || kind.is_symlink() || kind.is_fifo();
                if saveable && !path.ends_with(DISPLACED) && !self.record.outputs.contains_key(path.as_path()) {
                    found.push(RealPath::new(path)?);
                }
            }
        }
        Ok(found)
    }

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
        let Some(mut wanted) = wish.state else { return Ok(()) };
        if let Some(conflict) = claims.conflict(own) {
            self.doubt(conflict);
        }
        let wins = claims.winner(path, *place).is_some_and(|winner| winner.node == own.node);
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
        if is_noted && claims.is_in_later_folder(path, &self.places)? {
            wanted = State::Absent { whole: false };
        }
        let only_appended = claims.to(path, *place).all(|claim| claim.only_appended);
        let action = match compare::compare(path, &wanted, only_appended, self.source)? {
            Verdict::Leave => return Ok(()),
            Verdict::Do(action) => action,
            Verdict::Unsure(..) if wish.replaced => {
                let warning = format!(
                    "the job replaced {path} after the checkpoint, and the old one was too large to keep: it stays as it is"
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
            None => self.decision.changes.push(Change { path: path.clone(), wanted, action }),
            // The job may never look there again, and whatever must be put back inside is refused by itself.
            Some(obstacle) if own.basis == Basis::Folder && !self.record.needed.contains(path) => {
                tracing::debug!("{obstacle}")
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
            self.decision.changes.push(Change { path: path.clone(), wanted, action: Action::Make });
        } else {
            self.decision.copies.insert(path.clone());
        }
        Ok(())
    }

    fn doubt(&mut self, reason: String) {
        if self.force { self.decision.warnings.push(format!("forced: {reason}")) } else { self.doubts.push(reason) }
    }
}
