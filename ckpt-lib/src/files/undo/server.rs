//! The thread that answers the job's processes, each of which waits until its change has been noted.
//!
//! The two sides meet on futexes in the shared [`Board`], so a futex is all that this thread sleeps on.

use super::{
    announced::{Announced, resolve},
    recorder::{EndedEpoch, Recorder},
    run::{FormerKeys, UndoRun},
    status::InodeNumber,
};
use crate::{
    coordinator::Progress,
    files::{ledger::SharedLedger, path::RealPath, policy::ResolvedPolicy},
    sys,
};
use anyhow::Result;
use ckpt_abi::changes::{BOARD, Board, Operation, SLOTS, state};
use ckpt_format::undo::{Epoch, EpochStart, InodeKey};
use ckpt_storage::{Attempt, LogWriter, Store};
use nix::{errno::Errno, sys::signal::kill, unistd::Pid};
use std::{
    collections::HashSet,
    fs::File,
    path::Path,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

/// How often the thread syncs the log, offers the store what it has refused, and looks whether it is still wanted.
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);
/// The user is told when processes have waited this long with no progress, and again as often.
const STALL_WARNING: Duration = Duration::from_secs(30);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// The system's own static programs, such as `ldconfig` and the dynamic linker, write none of a job's files.
const SYSTEM_PROGRAMS: [&str; 5] = ["/lib", "/lib64", "/sbin", "/usr/lib", "/usr/sbin"];

/// The handle of the thread, which ends soon after this is dropped.
pub struct UndoServer {
    shared: Arc<Shared>,
    store: Store,
    run: Option<UndoRun>,
    /// The log for the epoch that the round under way will begin.
    prepared: Option<LogWriter>,
    /// The log of the epoch that the round under way has ended.
    ended: Option<LogWriter>,
    /// The round under way has begun an epoch, and the changes that are under way have yet to be noted in it.
    has_new_epoch: bool,
}

struct Shared {
    board: &'static Board,
    activity: Activity,
    state: Mutex<ServerState>,
    /// The programs of which the user has been warned.
    unseen_programs: Mutex<HashSet<RealPath>>,
}

struct ServerState {
    recorder: Recorder,
    /// The job is frozen, so its files must be left as they are.
    is_paused: bool,
    /// For each slot, the file that was at its path when it was last noted.
    found: Vec<Option<InodeNumber>>,
    /// Whether the user has been warned since the store last took notes.
    has_warned: bool,
    has_unsynced_notes: bool,
}

/// Grows whenever the thread gets anywhere.
#[derive(Default)]
struct Activity(AtomicU64);

impl Progress for Activity {
    fn advance(&self, _: u64) {
        self.0.fetch_add(1, SeqCst);
    }

    fn is_called_off(&self) -> bool {
        false
    }
}

impl UndoServer {
    /// Starts the thread before any process runs. It creates the board, unless that has come back with a checkpoint.
    /// With no `run`, the log begins at the first checkpoint. A node that has moved goes on in its `old_log`.
    pub fn start(
        store: Store,
        policy: ResolvedPolicy,
        ledger: SharedLedger,
        run: Option<UndoRun>,
        old_log: Option<LogWriter>,
        former_keys: FormerKeys,
    ) -> Result<Self> {
        let board_file = File::options().read(true).write(true).create(true).truncate(false).open(BOARD)?;
        let state = ServerState {
            recorder: Recorder::new(policy, ledger),
            is_paused: true,
            found: vec![None; SLOTS],
            has_warned: false,
            has_unsynced_notes: false,
        };
        let shared = Arc::new(Shared {
            board: sys::fs::map_change_board(&board_file)?,
            activity: Activity::default(),
            state: Mutex::new(state),
            unseen_programs: Mutex::default(),
        });
        let mut this = Self { shared, store, run, prepared: None, ended: None, has_new_epoch: false };
        this.prepared = match old_log {
            Some(log) => Some(log),
            None => run.map(|run| run.create_log(&this.store, EpochStart::Run)).transpose()?,
        };
        this.begin_epoch();
        this.note_new_keys(former_keys)?;
        this.resume([]);
        for (name, work) in [("undo-log", serve as fn(Weak<Shared>)), ("undo-watchdog", warn_of_stalls)] {
            let shared = Arc::downgrade(&this.shared);
            std::thread::Builder::new().name(name.into()).spawn(move || work(shared))?;
        }
        Ok(this)
    }

    fn note_new_keys(&self, former_keys: FormerKeys) -> Result<()> {
        let recorder = &mut self.shared.lock().recorder;
        for (path, keys) in former_keys {
            recorder.note_new_key(&path, keys)?;
        }
        recorder.flush()
    }

    pub fn run(&self) -> Option<UndoRun> {
        self.run
    }

    pub fn set_run(&mut self, run: UndoRun) {
        self.run = Some(run);
    }

    /// Makes the log for the epoch that `attempt` will begin. Every node must succeed in this before any begins it.
    pub fn prepare_epoch(&mut self, attempt: Attempt, has_checkpoint: bool) -> Result<()> {
        if let Some(run) = &mut self.run {
            run.starts_at_launch &= !has_checkpoint;
        }
        let start = EpochStart::Round { generation: attempt.generation, serial: attempt.serial };
        self.prepared = self.run.map(|run| run.create_log(&self.store, start)).transpose()?;
        Ok(())
    }

    /// Waits for the note that is being made, if any, and makes no more until [`Self::resume`]. The job is frozen.
    pub fn pause(&self, progress: &dyn Progress) -> Result<()> {
        let mut activity = self.shared.activity.0.load(SeqCst);
        let mut state = loop {
            if let Ok(state) = self.shared.state.try_lock() {
                break state;
            }
            progress.ensure_not_called_off()?;
            if std::mem::replace(&mut activity, self.shared.activity.0.load(SeqCst)) != activity {
                progress.advance(0);
            }
            std::thread::sleep(LOCK_POLL_INTERVAL);
        };
        state.is_paused = true;
        state.free_finished_slots(self.shared.board);
        state.recorder.publish_rewritten()
    }

    /// Begins the prepared epoch, and returns it with what is known of the last one. All nodes must be frozen.
    pub fn begin_epoch(&mut self) -> Option<(Epoch, EndedEpoch)> {
        self.shared.board.epoch.fetch_add(1, SeqCst);
        self.has_new_epoch = true;
        let (run, log) = self.run.zip(self.prepared.take())?;
        let epoch = log.epoch().epoch();
        let mut state = self.shared.lock();
        // This is the last chance to close a gap.
        state.store_notes();
        let (ended, old_log) = state.recorder.begin_epoch(run, log);
        self.ended = old_log;
        Some((epoch, ended))
    }

    /// Call this before the job thaws. `writable` lists the files in which it can write anywhere, with their lengths.
    pub fn resume(&mut self, writable: impl IntoIterator<Item = (InodeKey, u64)>) {
        let mut state = self.shared.lock();
        if std::mem::take(&mut self.has_new_epoch) {
            writable.into_iter().for_each(|(file, length)| state.recorder.add_rewritten(file, length));
            state.link_to_present_log(self.ended.take());
            // These changes were allowed in the last epoch, and may be made in this one.
            state.note_slots(&self.shared, state::ALLOWED);
            state.store_notes();
        }
        state.is_paused = false;
        wake(self.shared.board);
    }

    /// Finishes the log of the epoch that has ended, on a node that is about to move and may never resume here.
    pub fn finish_ended_epoch(&mut self) {
        self.shared.lock().link_to_present_log(self.ended.take());
    }

    /// Removes the epoch of a round that has failed before it began it. No other node has begun it either.
    pub fn discard_prepared_epoch(&mut self) {
        if let Some(Err(error)) = self.prepared.take().map(|log| log.epoch().remove()) {
            tracing::debug!("{error}");
        }
    }

    /// Warns, once for each program, that its changes to files are not announced.
    pub fn warn_of_unseen(&self, program: &Path, cause: &str) {
        self.shared.warn_of_unseen(program, cause);
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, ServerState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn unseen_programs(&self) -> MutexGuard<'_, HashSet<RealPath>> {
        self.unseen_programs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn warn_of_unseen(&self, program: &Path, cause: &str) {
        let Ok(program) = RealPath::new(program) else { return };
        let is_the_systems = SYSTEM_PROGRAMS.iter().any(|folder| program.starts_with(folder));
        if !is_the_systems && self.unseen_programs().insert(program.clone()) {
            tracing::warn!(
                "{program} {cause}, so a restart rolls back only the files that it has open at the checkpoint; \
                 name the others in --ckpoint-save"
            );
        }
    }
}

impl ServerState {
    fn link_to_present_log(&mut self, ended: Option<LogWriter>) {
        if let Some((mut ended, log)) = ended.zip(self.recorder.log())
            && let Err(error) = ended.record_next(log.epoch().epoch())
        {
            tracing::debug!("{error}");
        }
    }

    /// Notes the change in each slot that has this state, and returns those slots.
    fn note_slots(&mut self, shared: &Shared, wanted: u32) -> Vec<usize> {
        let board = shared.board;
        let slots: Vec<usize> = (0..SLOTS).filter(|&index| board.slots[index].state.load(SeqCst) == wanted).collect();
        // This comes second, so that it has every file that was made before one of those changes was asked for.
        self.free_finished_slots(board);
        for &index in &slots {
            let Some(operation) = board.slots[index].operation() else { continue };
            let destination = resolve(&board.path(index, 1)).and_then(Announced::into_path);
            self.found[index] = match resolve(&board.path(index, 0)) {
                Some(Announced::Path(path)) if operation == Operation::RunStatic => {
                    shared.warn_of_unseen(&path, "is statically linked");
                    None
                }
                Some(Announced::Path(path)) => {
                    self.recorder.note_operation(operation, &path, destination.as_ref(), &shared.activity)
                }
                Some(Announced::Unlinked { .. }) if operation == Operation::Link => destination
                    .and_then(|path| self.recorder.note_operation(Operation::Create, &path, None, &shared.activity)),
                Some(Announced::Unlinked { link, former_path }) => {
                    self.recorder.note_unlinked_file(operation, &link, &former_path, &shared.activity);
                    None
                }
                None => None,
            };
        }
        if !shared.unseen_programs().is_empty()
            && let Some(Err(error)) = self.recorder.log().map(LogWriter::record_unseen_program)
        {
            tracing::debug!("{error}");
        }
        slots
    }

    /// Frees the slots of files that have been created, and, if it matters, those of threads that have been killed.
    fn free_finished_slots(&mut self, board: &Board) {
        let is_full = board.slots.iter().all(|slot| slot.owner.load(SeqCst) != 0);
        for (slot, found) in board.slots.iter().zip(&mut self.found) {
            let owner = slot.owner.load(SeqCst);
            let has_died = || owner != 0 && kill(Pid::from_raw(owner as i32), None) == Err(Errno::ESRCH);
            if slot.state.load(SeqCst) == state::CREATED {
                let number = (slot.device.load(SeqCst), slot.inode.load(SeqCst));
                // If the file was there already, another process has made it, perhaps before the last checkpoint.
                if found.take() != Some(number) {
                    self.recorder.add_created(number);
                }
                slot.free();
            } else if (is_full || self.is_paused) && has_died() && slot.owner.load(SeqCst) == owner {
                slot.free();
            }
        }
    }

    /// Stores the notes, or else a record of their absence. Returns whether their changes may be made.
    fn store_notes(&mut self) -> bool {
        self.has_unsynced_notes |= self.recorder.log().is_some_and(|log| log.pending_bytes() > 0);
        let stored = self.recorder.flush();
        let may_go_on = stored.is_ok() || self.recorder.log().is_some_and(|log| log.record_gap().is_ok());
        let failure = stored.err().or(self.recorder.take_failure());
        if let Some(error) = failure.as_ref().filter(|_| !self.has_warned) {
            let consequence = if may_go_on {
                "The job goes on, but a restart from an earlier checkpoint may be refused"
            } else {
                "Processes that are about to change a file wait until it can"
            };
            tracing::warn!("cannot note the files that the job changes: {error:#}. {consequence}");
        }
        self.has_warned = failure.is_some();
        may_go_on
    }

    fn keep_house(&mut self) {
        let needs_sign_of_life = self.recorder.may_restore_files_of_launch();
        let has_unsynced_notes = std::mem::take(&mut self.has_unsynced_notes);
        let Some(log) = self.recorder.log() else { return };
        let outcome = match (needs_sign_of_life, has_unsynced_notes) {
            (true, _) => log.record_alive(super::now()),
            (false, true) => log.sync(),
            (false, false) => Ok(()),
        };
        if let Err(error) = outcome {
            tracing::debug!("{error}");
        }
    }
}

fn serve(shared: Weak<Shared>) {
    let mut last_housekeeping = Instant::now();
    while let Some(shared) = shared.upgrade() {
        let board = shared.board;
        // This is read before the work, so that a request which comes meanwhile ends the wait below at once.
        let requests = board.asked.load(SeqCst);
        let mut state = shared.lock();
        if !state.is_paused {
            let asking = state.note_slots(&shared, state::ASKING);
            if state.store_notes() {
                asking.into_iter().for_each(|index| allow(board, index));
            }
            if last_housekeeping.elapsed() >= HOUSEKEEPING_INTERVAL {
                state.keep_house();
                last_housekeeping = Instant::now();
            }
        }
        drop(state);
        drop(shared);
        sys::fs::futex_wait(&board.asked, requests, Some(HOUSEKEEPING_INTERVAL));
    }
}

fn allow(board: &Board, index: usize) {
    let slot_state = &board.slots[index].state;
    // The slot has been freed if its owner has died.
    if slot_state.compare_exchange(state::ASKING, state::ALLOWED, SeqCst, SeqCst).is_ok() {
        sys::fs::futex_wake_all(slot_state);
    }
}

fn wake(board: &Board) {
    board.asked.fetch_add(1, SeqCst);
    sys::fs::futex_wake_all(&board.asked);
}

/// No change may be made without its note, so a store that hangs holds the job up. That must not happen in silence.
fn warn_of_stalls(shared: Weak<Shared>) {
    let mut last_seen = None;
    while let Some(shared) = shared.upgrade() {
        let is_stuck = shared.state.try_lock().is_err();
        let waiting =
            (0..SLOTS).find(|&index| is_stuck && shared.board.slots[index].state.load(SeqCst) == state::ASKING);
        let seen = waiting.map(|index| (index, shared.activity.0.load(SeqCst)));
        if let Some((index, _)) = seen.filter(|_| seen == last_seen) {
            let path = String::from_utf8_lossy(&shared.board.path(index, 0)).into_owned();
            tracing::warn!(
                "the job has waited over {} s to change {path}, as its file system or the prefix does not answer; \
                 it goes on when they do",
                STALL_WARNING.as_secs()
            );
        }
        last_seen = seen;
        drop(shared);
        std::thread::sleep(STALL_WARNING);
    }
}
