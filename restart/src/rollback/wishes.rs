//! What one node knows that each path should be: from its image, and from its journal.

use super::{
    claims::Basis,
    compare::{is_intact, is_unsaved},
    source::Source,
};
use anyhow::{Context, Result};
use ckpt_lib::files::{
    DISPLACED,
    journal::{self, Touched},
    look_at,
    record::{Contents, RealPath, Record, State, check_leads_through_folders},
    refresh_names,
};
use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    fs,
    os::unix::fs::FileTypeExt,
    path::Path,
};

pub struct Wish {
    /// `None` if the node knows only how the job wrote to it.
    pub state: Option<State>,
    pub basis: Basis,
    pub only_appended: bool,
    pub only_read: bool,
    /// The job went on to discard the old contents, and will do so again.
    pub replaced: bool,
    pub unsure: bool,
}

impl Wish {
    fn new(state: Option<State>, basis: Basis) -> Self {
        Self { state, basis, only_appended: true, only_read: basis == Basis::Read, replaced: false, unsure: false }
    }

    fn recorded(state: &State) -> Self {
        let rewritable = matches!(state, State::File(file) if matches!(file.contents, Contents::Unsaved { only_appended: false, .. }));
        Self { only_appended: !rewritable, ..Self::new(Some(state.clone()), Basis::of_recorded(state)) }
    }

    fn noted(touched: Touched) -> Self {
        let basis = if touched.before.is_some() { Basis::Journal { since: touched.since } } else { Basis::Hearsay };
        Self {
            only_appended: touched.only_appended,
            replaced: touched.replaced,
            unsure: touched.unsure,
            ..Self::new(touched.before, basis)
        }
    }

    fn add(&mut self, noted: Self) {
        let lacks_contents = self.only_read && matches!(&self.state, Some(State::File(file)) if is_unsaved(file));
        if lacks_contents && noted.state.is_some() {
            *self = noted;
        } else {
            self.only_appended &= noted.only_appended;
            self.only_read = false;
        }
    }

    fn is_folder(&self) -> bool {
        matches!(self.state, Some(State::Folder { .. }))
    }
}

#[derive(Default)]
pub struct Wishes {
    pub paths: BTreeMap<RealPath, Wish>,
    /// Inputs that are as they were, in place. They are not among the `paths`.
    pub intact: BTreeSet<RealPath>,
}

impl Wishes {
    pub fn gather(record: &Record, source: &Source) -> Result<Self> {
        let journal = journal::read(source.store, record.journal)?;
        refresh_names(record.outputs.keys().chain(record.inputs.keys()).chain(journal.keys()));
        let mut wishes = Self::default();
        let mut whole = Vec::new();
        for (path, state) in &record.outputs {
            wishes.paths.insert(path.clone(), Wish::recorded(state));
            whole.extend(matches!(state, State::Folder { whole: true, .. }).then(|| path.clone()));
        }
        for (path, input) in &record.inputs {
            if is_intact(path, &input.file, source).with_context(|| format!("cannot check {path}"))? {
                wishes.intact.insert(path.clone());
            } else {
                wishes.paths.insert(path.clone(), Wish::new(Some(State::File(input.file.clone())), Basis::Read));
            }
        }
        for (path, touched) in journal {
            check_leads_through_folders(&record.outputs, &path)?;
            // Another folder may be in its place. The journal lists all that this one held.
            whole.extend(touched.moved.then(|| path.clone()));
            match wishes.paths.entry(path) {
                Entry::Vacant(place) if wishes.intact.contains(place.key()) => {}
                Entry::Vacant(place) => drop(place.insert(Wish::noted(touched))),
                Entry::Occupied(known) => known.into_mut().add(Wish::noted(touched)),
            }
        }
        for folder in whole {
            wishes.add_newcomers(&folder).with_context(|| format!("cannot list {folder}"))?;
        }
        // The prefix may have been moved to where the job had files.
        let prefix = source.store.location().directory().and_then(|prefix| prefix.canonicalize().ok());
        for top in record.excluded.iter().map(|path| &**path).chain(prefix.as_deref()) {
            wishes.paths.retain(|path, wish| !path.starts_with(top) && (wish.is_folder() || !top.starts_with(path)));
        }
        Ok(wishes)
    }

    /// For a folder of which everything is known: whatever else is in it has to go.
    fn add_newcomers(&mut self, folder: &Path) -> Result<()> {
        if !self.paths.get(folder).is_some_and(Wish::is_folder) || !look_at(folder)?.is_some_and(|now| now.is_dir()) {
            return Ok(());
        }
        for entry in fs::read_dir(folder)? {
            let (path, kind) = entry.and_then(|entry| Ok((entry.path(), entry.file_type()?)))?;
            let saveable = kind.is_file() || kind.is_dir() || kind.is_symlink() || kind.is_fifo();
            if saveable && !path.ends_with(DISPLACED) && !self.intact.contains(path.as_path()) {
                let wish = self.paths.entry(RealPath::new(path)?).or_insert_with(|| Wish::recorded(&GONE));
                if matches!(wish.state, Some(State::Absent { .. })) {
                    wish.state = Some(GONE);
                }
            }
        }
        Ok(())
    }
}

const GONE: State = State::Absent { whole: true };
