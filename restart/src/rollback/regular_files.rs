//! Deciding how one regular file gets its bytes, its attributes and its names back.

use super::{
    claim::{Claim, ContentsClaim, Evidence},
    claims::Topic,
    locate::{Location, WantedFile},
    permissions::Need,
    planner::Planner,
    refusal::{Problem, UnsavedChange},
};
use anyhow::{Context, Result};
use ckpt_format::undo::Intent;
use ckpt_lib::files::ServerClock;
use ckpt_lib::files::{
    FileStamp, RealPath, contents,
    restore::{Attributes, BytesAction, FileRestore, PresentFile, SavedBytes},
};
use nix::unistd::AccessFlags;
use std::{
    fs::{File, Metadata},
    os::unix::fs::MetadataExt,
};

/// Of a larger file that has only grown, a rollback keeps just the new part.
const MAX_BYTES_KEPT_WHOLE: u64 = 64 << 20;
/// A file that has changed this long after the job's last sign of life was changed by someone else.
const ALIVE_MARGIN_NANOSECONDS: i64 = 3_000_000_000;

impl Planner<'_> {
    /// Plans one file, which is now at `locations`.
    pub(super) fn plan_file(&mut self, file: &WantedFile, mut locations: Vec<Location>) -> Result<()> {
        let loses_known_names = file.names.is_empty();
        if loses_known_names {
            let has_unknown_name =
                locations.first().is_some_and(|first| first.metadata.nlink() > locations.len() as u64);
            if !has_unknown_name {
                return Ok(());
            }
            // Its names are removed as any others that the checkpoint did not have.
            locations.truncate(1);
        }
        // In a move, a file on the new host's own disk may be in use there, whatever its bytes.
        let is_on_new_disk = self.record.is_of_move && file.first.folder.disk.is_some();
        if locations.is_empty() && !is_on_new_disk {
            locations = self.adopt_occupant(file)?;
        }
        locations.sort_by_key(|location| (!file.names.contains(&location.path), location.is_kept));
        let present = locations.first();
        let Some(bytes) = self.plan_bytes(file, present)? else { return Ok(()) };
        if matches!(bytes, BytesAction::Resize)
            && locations.len() == 1
            && self.plan_others_growth(file, &locations[0])?
        {
            return Ok(());
        }
        let is_present_inode =
            |location: &Location| present.is_some_and(|present| present.metadata.ino() == location.metadata.ino());
        let has_name =
            |name: &RealPath| locations.iter().any(|location| location.path == *name && is_present_inode(location));
        let missing_names: Vec<RealPath> =
            file.names.iter().filter(|name| !has_name(name)).map(|&name| name.clone()).collect();
        let is_stray = |location: &&Location| !file.names.contains(&location.path);
        let stray_names: Vec<RealPath> =
            locations.iter().skip(1).filter(is_stray).map(|stray| stray.path.clone()).collect();

        let changes_bytes = !matches!(bytes, BytesAction::Keep);
        let changes_attributes = present.is_some_and(|present| has_job_changed_attributes(file, &present.metadata));
        if !changes_bytes && !changes_attributes && missing_names.is_empty() && stray_names.is_empty() {
            return Ok(());
        }
        if let Some(present) = present.filter(|_| changes_bytes) {
            self.check_whose_change(file, present);
        }
        let need = if file.first.is_from_checkpoint() { Need::ForRestore } else { Need::ForResult };
        if !self.check_rights(file, &locations, &missing_names, changes_bytes, need)? {
            return Ok(());
        }
        for name in &missing_names {
            if let Some(occupant) = self.tree.now(name)?.filter(Metadata::is_file) {
                self.check_not_edited_since_launch(name, &occupant);
            }
            self.clear(name)?;
        }
        self.describe_file(file, present, &missing_names, changes_bytes);
        let present = present.map(|present| self.describe_present(file, present, stray_names, &bytes)).transpose()?;
        let accessed = self.tree.claims.first_note(&file.claims, Topic::Inode);
        let attributes = Attributes {
            mode: file.status.mode,
            modified: Some(file.status.modified),
            accessed: accessed.filter(|note| note.has_key).and_then(Claim::status).map(|status| status.accessed),
        };
        self.plan.files.push(FileRestore {
            name: file.name().clone(),
            loses_known_names,
            present,
            missing_names,
            bytes,
            length: file.status.length,
            attributes,
        });
        Ok(())
    }

    /// Takes another file that is at one of the names in the place of one that is gone, which saves writing what is
    /// the same. The other file must be unknown to the log, and have no name that is to keep its contents.
    fn adopt_occupant(&self, file: &WantedFile) -> Result<Vec<Location>> {
        let mut occupants = Vec::new();
        for &name in &file.names {
            if let Some(metadata) = self.tree.now(name)?.filter(Metadata::is_file)
                && !self.known_inodes.contains(&metadata)
                && !self.is_taken(name)?
            {
                occupants.push(Location { path: name.clone(), metadata, is_kept: false });
            }
        }
        let Some(first) = occupants.first().map(|occupant| occupant.metadata.clone()) else { return Ok(occupants) };
        occupants.retain(|occupant| occupant.metadata.ino() == first.ino());
        let is_cheap = first.len() <= MAX_BYTES_KEPT_WHOLE || first.len() == file.status.length;
        let is_adoptable = first.nlink() == occupants.len() as u64 && (is_cheap || file.copy.is_none());
        Ok(if is_adoptable { occupants } else { Vec::new() })
    }

    /// Returns `None` if the file is lost, and the job's processes can be restored without it.
    fn plan_bytes(&mut self, file: &WantedFile, present: Option<&Location>) -> Result<Option<BytesAction>> {
        let length = file.status.length;
        if let Some(present) = present {
            // Opening makes an NFS client ask the server afresh.
            let opened = contents::open(&present.path).with_context(|| format!("cannot read {}", present.path))?;
            if self.has_old_bytes(file, &opened)? {
                return Ok(Some(if opened.metadata()?.len() == length {
                    BytesAction::Keep
                } else {
                    BytesAction::Resize
                }));
            }
        }
        if let Some(copy) = self.proved_copy(file)? {
            return Ok(Some(BytesAction::Write(copy)));
        }
        let change = if present.is_some() { UnsavedChange::MaybeRewritten } else { UnsavedChange::Missing };
        self.problems.add(Problem::ContentsNotSaved { path: file.name().clone(), length, change });
        Ok((present.is_some() || file.first.is_from_checkpoint()).then_some(BytesAction::Resize))
    }

    fn has_old_bytes(&self, file: &WantedFile, opened: &File) -> Result<bool> {
        match self.copy_of(file).filter(|_| file.has_sure_copy()) {
            // A write through a mapping may follow a note without a trace in the stamp.
            Some(_)
                if file.first.is_from_checkpoint()
                    && WantedFile::is_untouched_since(file.first, &opened.metadata()?) =>
            {
                Ok(true)
            }
            Some(copy) if copy.length == file.status.length => self.source.is_prefix_of(copy, opened),
            Some(copy) => {
                let length = file.status.length;
                Ok(opened.metadata()?.len() >= length
                    && contents::digest(opened, length, self.progress)? == self.source.digest(copy, length)?)
            }
            None => file.is_proved_intact(opened, self.progress),
        }
    }

    fn copy_of(&self, file: &WantedFile) -> Option<&SavedBytes> {
        let ContentsClaim::Saved(index) = file.copy?.contents? else { return None };
        self.copies.get(index)
    }

    /// Returns a copy that has the old bytes, and has been read back without fault.
    fn proved_copy(&self, file: &WantedFile) -> Result<Option<SavedBytes>> {
        let Some(copy) = self.copy_of(file) else { return Ok(None) };
        let is_proved = match file.at_risk_from.and_then(|claim| claim.contents.zip(claim.status())) {
            Some((ContentsClaim::Digest(digest), then)) => {
                self.source.digest(copy, then.length).map(|found| found == digest)
            }
            _ => self.source.verify(copy).map(|()| true),
        };
        Ok(is_proved.with_context(|| format!("cannot read the saved {}", file.name()))?.then(|| copy.clone()))
    }

    /// Keeps what others have appended to a closed output before the job next appended to it, as several jobs do to one
    /// file of results. An uninterrupted run would have found those lines there too. Returns whether that is the case.
    fn plan_others_growth(&mut self, file: &WantedFile, present: &Location) -> Result<bool> {
        let on_name = self.tree.claims_on(&present.path)?;
        let has_only_appended = on_name
            .iter()
            .chain(&file.claims)
            .filter_map(|claim| claim.intent())
            .all(|intent| intent == Intent::Append);
        let is_in_place =
            file.names.len() == 1 && file.names.contains(&present.path) && file.is_inode(&present.metadata);
        if self.log.has_unseen_program || !has_only_appended || !is_in_place || !self.is_foreign_change(file) {
            return Ok(false);
        }
        let length_now = present.metadata.len();
        let first_note = self.tree.claims.first_note(&file.claims, Topic::Inode).and_then(Claim::status);
        let length = first_note.map_or(length_now, |status| status.length);
        if !(file.status.length..=length_now).contains(&length)
            || !self.has_old_bytes(file, &contents::open(&present.path)?)?
        {
            return Ok(false);
        }
        let name = file.name();
        self.plan
            .descriptions
            .push(format!("{name}: keeps the {} bytes that others have appended", length - file.status.length));
        if let Some(status) = first_note.filter(|_| length < length_now)
            && self.check_rights(file, std::slice::from_ref(present), &[], true, Need::ForResult)?
        {
            self.plan.descriptions.push(format!("{name}: rolled back from {length_now} to {length} bytes"));
            self.plan.files.push(FileRestore {
                name: name.clone(),
                loses_known_names: false,
                present: Some(self.describe_present(file, present, Vec::new(), &BytesAction::Resize)?),
                missing_names: Vec::new(),
                bytes: BytesAction::Resize,
                length,
                attributes: Attributes { mode: status.mode, modified: Some(status.modified), accessed: None },
            });
        }
        Ok(true)
    }

    /// Refuses to undo a change that the job has not made.
    fn check_whose_change(&mut self, file: &WantedFile, present: &Location) {
        if self.is_foreign_change(file) {
            self.problems.add(Problem::ForeignChange(file.name().clone()));
        }
        if file.has_intent(Intent::Rewrite) || !file.is_inode(&present.metadata) {
            self.check_not_edited_since_launch(file.name(), &present.metadata);
        }
    }

    /// Refuses to put a file of the launch's back over what the user has since made of it, such as a corrected input.
    fn check_not_edited_since_launch(&mut self, name: &RealPath, now: &Metadata) {
        let modified = || ServerClock::at(name).to_local(FileStamp::of(now).modified);
        if self.log.launch_alive_until.is_some_and(|alive| modified() > alive.saturating_add(ALIVE_MARGIN_NANOSECONDS))
        {
            self.problems.add(Problem::EditedSinceLaunch(name.clone()));
        }
    }

    /// Whether an output that was closed at the checkpoint has changed before, or without, the job's next note of it.
    fn is_foreign_change(&self, file: &WantedFile) -> bool {
        let Evidence::Output { place: Some(place), .. } = file.first.evidence else { return false };
        let is_on_same_disk = place.disk == file.first.folder.disk;
        let is_in_saved_tree = file.claims.iter().any(|claim| claim.is_whole);
        if !file.first.has_key
            || !is_on_same_disk
            || is_in_saved_tree
            || file.was_open_for_writing()
            || !self.log.is_whole
        {
            return false;
        }
        let on_names = file.names.iter().flat_map(|name| self.tree.claims_on(name).unwrap_or_default());
        let claims: Vec<&Claim> = on_names.chain(file.claims.iter().copied()).collect();
        let Some(first_note) = self.tree.claims.first_note(&claims, Topic::Inode) else {
            return true;
        };
        let lengths = claims.iter().filter(|claim| claim.note().is_some()).filter_map(|claim| claim.status());
        first_note.is_regular() && !lengths.into_iter().any(|status| status.length == file.status.length)
    }

    /// Returns whether the user may make all of the file's changes.
    fn check_rights(
        &mut self,
        file: &WantedFile,
        locations: &[Location],
        missing_names: &[RealPath],
        changes_bytes: bool,
        need: Need,
    ) -> Result<bool> {
        let names_to_lose = locations.iter().filter(|location| !file.names.contains(&location.path));
        for name in missing_names.iter().chain(names_to_lose.map(|location| &location.path)) {
            if !self.allow_change_of_name(name, need)? {
                return Ok(false);
            }
        }
        let Some(present) = locations.first().filter(|_| changes_bytes) else { return Ok(true) };
        if !self.is_read_only(&present.metadata, libc::S_IWUSR) {
            return Ok(self.check_access(file.name(), &present.path, AccessFlags::W_OK, need));
        }
        let was_writable = file.status.mode & libc::S_IWUSR != 0;
        if was_writable
            && file.first.has_key
            && file.is_inode(&present.metadata)
            && !file.has_intent(Intent::Attributes)
        {
            self.problems.add(Problem::WriteProtected(present.path.to_path_buf()));
        }
        Ok(true)
    }

    fn describe_present(
        &self,
        file: &WantedFile,
        present: &Location,
        stray_names: Vec<RealPath>,
        bytes: &BytesAction,
    ) -> Result<PresentFile> {
        let is_in_place = file.names.contains(&present.path) || file.names.is_empty();
        let staging =
            if is_in_place { None } else { Some(file.staging_path(self.tree.surviving_folder(file.name())?)?) };
        let length_now = present.metadata.len();
        let is_over_limit = file.first.is_from_checkpoint() && !file.has_sure_copy();
        let keeps_only_growth =
            matches!(bytes, BytesAction::Resize) && (is_over_limit || length_now > MAX_BYTES_KEPT_WHOLE);
        let start = if keeps_only_growth { file.status.length } else { 0 };
        // The job itself has discarded a file that only the undo log keeps.
        let is_discarded = present.is_kept && present.metadata.nlink() == 1;
        let loses_bytes = !matches!(bytes, BytesAction::Keep) && length_now > start && !is_discarded;
        let surviving_folder = self.tree.surviving_folder(&present.path)?.to_owned();
        Ok(PresentFile {
            path: present.path.clone(),
            is_kept: present.is_kept,
            staging,
            stray_names,
            displaced_from: loses_bytes.then_some((start, surviving_folder)),
        })
    }

    fn describe_file(
        &mut self,
        file: &WantedFile,
        present: Option<&Location>,
        missing_names: &[RealPath],
        changes_bytes: bool,
    ) {
        let visible = present.filter(|present| !present.is_kept);
        for name in missing_names {
            self.plan.descriptions.push(match visible {
                Some(present) if file.names.contains(&present.path) => {
                    format!("{name}: linked to {} again", present.path)
                }
                Some(present) => format!("{name}: moved back from {}", present.path),
                None => format!("{name}: put back"),
            });
        }
        let Some(present) = visible else { return };
        let name = file.name();
        match (present.metadata.len(), file.status.length) {
            (now, then) if now != then => {
                self.plan.descriptions.push(format!("{name}: rolled back from {now} to {then} bytes"))
            }
            _ if changes_bytes => self.plan.descriptions.push(format!("{name}: rolled back")),
            _ if has_job_changed_attributes(file, &present.metadata) => self.describe_attributes(name),
            _ => {}
        }
    }
}

/// The user's own `chmod` or `touch` of a file that is otherwise unchanged is left alone.
fn has_job_changed_attributes(file: &WantedFile, now: &Metadata) -> bool {
    let is_touched = file.was_open_for_writing() || file.claims.iter().any(|claim| claim.intent().is_some());
    let may_have_set_mode = file.has_intent(Intent::Attributes) || !file.is_inode(now) || !file.first.has_key;
    is_touched
        && (FileStamp::of(now).modified != file.status.modified
            || (may_have_set_mode && now.mode() != file.status.mode))
}
