//! The launcher's work on its prefix: the lease, reading and committing checkpoints, retention, and the notes.

use super::{
    commands,
    inbox::{Inbox, io_result},
    job_record, notes,
    port::Port,
};
use crate::{
    folders::{self, Folders, LaunchSite, Relocation},
    job::{FinishedJob, Job, RedirectedOutput, Request, Start, settings::Settings},
    mpi,
    protocol::{
        command::Contact,
        link::{GIVEN_UP_NOTE, ProxyId},
    },
    report::problems,
    stdio::{console::Console, redirects},
    supervisor::{
        action::{OpenAction, PrefixAccess, Selection, SessionId, StoreAction},
        event::{BegunAttempt, Event, Opened, PrefixContents, SessionEvent},
        job_state::{Checkpoint, JobState},
        stdin::StdinSource,
    },
    sys::blocking_queue::BlockingQueue,
};
use anyhow::{Context, Result};
use ckpt_format::job::folders::JobFolders;
use ckpt_restart::choose::Candidates;
use ckpt_storage::{Attempt, Holder, Lease, Location, Manifest, Store};
use std::{
    path::PathBuf,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

const EVENT_LOG: &str = "events.jsonl";
const LEASE_POLL: Duration = Duration::from_millis(100);

/// Queues work on the prefix, and reports each result as an event.
#[derive(Clone)]
pub struct Prefix {
    queue: BlockingQueue<PrefixState>,
    /// Retention may copy data for a long time, which must not hold a checkpoint up.
    retention: BlockingQueue<()>,
}

/// What the tasks on the prefix's queue share.
struct PrefixState {
    location: Location,
    trust_owner: bool,
    shares_folder: bool,
    /// The settings of the command line, without those that a checkpoint adds.
    settings: Settings,
    console: Console,
    inbox: Inbox,
    /// The output shares this.
    store: Arc<OnceLock<Store>>,
    /// The lease, and the port for commands that it names.
    lease: Option<(Arc<Lease>, Port)>,
    /// The checkpoints that are left to fall back to.
    candidates: Option<Candidates>,
    /// The proxies that this launcher has given up without seeing them end.
    given_up: Vec<ProxyId>,
    /// `--ckpoint-map`.
    moves: Vec<(PathBuf, PathBuf)>,
    /// Under `--resume`, the working folder of each program on the command line.
    resumed_folders: Option<Vec<PathBuf>>,
    /// The user has named the checkpoint to restart from.
    names_checkpoint: bool,
    stdin: StdinSource,
    launch_digest: Option<[u8; 32]>,
    /// The prefix's job had finished when this launcher opened it.
    had_finished: bool,
    /// The id and the folders of the job that this launcher runs.
    job: Option<(String, Folders)>,
    /// The copies of the job's redirected output, once it has finished.
    final_output: Vec<RedirectedOutput>,
}

impl Prefix {
    /// `store` is set once the prefix is open.
    pub fn new(
        request: &Request,
        stdin: &StdinSource,
        store: Arc<OnceLock<Store>>,
        console: Console,
        inbox: Inbox,
    ) -> Self {
        let resumed_folders = match &request.start {
            Start::Run { job, resume: true } => {
                Some(job.world.programs.iter().map(|program| program.wdir.clone().into()).collect())
            }
            _ => None,
        };
        let state = PrefixState {
            location: request.prefix.clone(),
            trust_owner: request.trust_owner,
            shares_folder: request.shares_folder,
            settings: request.settings.clone(),
            console,
            inbox,
            store,
            lease: None,
            candidates: None,
            given_up: Vec::new(),
            moves: request.moves.clone(),
            resumed_folders,
            names_checkpoint: matches!(request.start, Start::Restart { num: Some(_), .. }),
            stdin: stdin.clone(),
            launch_digest: None,
            had_finished: false,
            job: None,
            final_output: Vec::new(),
        };
        Self { queue: BlockingQueue::new(state), retention: BlockingQueue::new(()) }
    }

    pub fn open(&self, action: OpenAction) {
        self.queue.push(move |state| {
            let opened = match action {
                OpenAction::Prefix(access) => state.open(access),
                OpenAction::NewJob(job) => state.prepare_job(job),
                OpenAction::Checkpoint(selection) => state.read_checkpoint(selection),
            };
            state.inbox.send(Event::Opened(io_result(opened)));
        });
    }

    pub fn carry_out(&self, action: StoreAction, session: SessionId) {
        let retention = self.retention.clone();
        self.queue.push(move |state| match action {
            StoreAction::Begin(round) => {
                state.inbox.send_for(session, SessionEvent::AttemptBegun(round, io_result(state.begin())));
            }
            StoreAction::Commit(attempt, checkpoint) => {
                state.inbox.send(Event::Committed(io_result(state.commit(attempt, *checkpoint))));
            }
            StoreAction::ConfirmLease { asked_at } => match state.lease().and_then(|lease| Ok(lease.confirm()?)) {
                Ok(()) => state.inbox.send_for(session, SessionEvent::LeaseConfirmed { asked_at }),
                Err(error) => tracing::debug!("cannot confirm the lease: {error}"),
            },
            StoreAction::Abandon(attempt) => {
                if let Err(error) = state.lease().and_then(|lease| Ok(lease.abandon(attempt)?)) {
                    tracing::debug!("cannot remove what checkpoint {} left: {error}", attempt.num);
                }
            }
            StoreAction::Retain { num, keep, count } => state.queue_retention(&retention, num, keep, count),
            StoreAction::NoteStart(from) => {
                state.inbox.send_for(session, SessionEvent::StartNoted(io_result(state.note_start(from))));
            }
            StoreAction::NoteBranch(num) => {
                if let Err(error) =
                    state.store().and_then(|store| notes::note_branch(store, num, state.names_checkpoint))
                {
                    state
                        .console
                        .warn(format!("{error:#}; until the next checkpoint, restart with --ckpoint-num {num}"));
                }
                state.inbox.send_for(session, SessionEvent::BranchNoted);
            }
            StoreAction::NoteFinished(job) => {
                if let Err(error) = state.note_finished(*job) {
                    state
                        .console
                        .warn(format!("cannot note that the job has finished, which --resume goes by: {error:#}"));
                }
            }
        });
    }

    /// These go into the note that the job has finished.
    pub fn set_final_output(&self, redirected: Vec<RedirectedOutput>) {
        self.queue.push(|state| state.final_output = redirected);
    }

    /// Lets proxies that cannot be reached, and can still read the prefix, find out that they are to end.
    pub fn note_given_up(&self, proxies: Vec<ProxyId>) {
        self.queue.push(move |state| {
            let (Some(store), Some(_)) = (state.store.get(), &state.lease) else { return };
            state.given_up.extend(proxies);
            let note = ckpt_abi::frame::to_bytes(&state.given_up).expect("numbers can be encoded");
            // Without the note, their ranks stay suspended until their own time is up.
            if let Err(error) = store.put_note(GIVEN_UP_NOTE, &note) {
                tracing::debug!("cannot note which proxies were given up: {error}");
            }
        });
    }

    /// Adds a line to the event log, if this launcher holds the lease.
    pub fn log(&self, entry: serde_json::Value) {
        self.queue.push(move |state| {
            let (Some(store), Some(_)) = (state.store.get(), &state.lease) else { return };
            // A full disk is reported by the checkpoint that fails.
            if let Err(error) = store.append_note(EVENT_LOG, format!("{entry}\n").as_bytes()) {
                tracing::debug!("cannot write the event log: {error}");
            }
        });
    }

    pub fn when_idle(&self, done: impl FnOnce() + Send + 'static) {
        self.queue.push(|_| done());
    }

    pub fn when_retention_is_idle(&self, done: impl FnOnce() + Send + 'static) {
        self.retention.push(|()| done());
    }

    /// Gives the lease up, unless retention is still using it.
    pub fn release(&self, done: impl FnOnce() + Send + 'static) {
        self.queue.push(|state| {
            state.lease = None;
            done();
        });
    }
}

impl PrefixState {
    fn store(&self) -> Result<&Store> {
        self.store.get().context("the prefix is not open")
    }

    fn lease(&self) -> Result<&Arc<Lease>> {
        self.lease.as_ref().map(|(lease, _)| lease).context("this launcher holds no lease")
    }

    fn open(&mut self, access: PrefixAccess) -> Result<Opened> {
        let store = match access {
            PrefixAccess::Create { trust_owner } => match Store::create(&self.location) {
                Err(_) if trust_owner => Store::open(&self.location, true)?,
                created => created?,
            },
            PrefixAccess::Existing(_) | PrefixAccess::ReadOnly => Store::open(&self.location, self.trust_owner)?,
        };
        let holder = match access {
            PrefixAccess::Create { .. } => self.take_lease(&store)?,
            PrefixAccess::Existing(num) => {
                // A mistyped prefix is refused before a lease is written into it.
                if store.holder()?.is_none() {
                    Candidates::new(&store, num)?;
                }
                self.take_lease(&store)?
            }
            PrefixAccess::ReadOnly => store.holder()?,
        };
        if let Some(Holder { pid, host, contact, .. }) = holder {
            let shares_folder = Contact::decode(&contact).is_ok_and(|contact| contact.shares_folder);
            return Ok(Opened::InUse { pid, host, shares_folder });
        }
        let store = self.store.get_or_init(|| store);
        let finished = notes::read_finished(store);
        let finished_job = finished.as_ref().ok().and_then(Option::as_ref);
        self.had_finished = finished_job.is_some();
        let recorded = finished_job.and_then(|job| job.folders.clone()).filter(|_| self.resumed_folders.is_some());
        Ok(Opened::Prefix(PrefixContents {
            lease_generation: self.lease.as_ref().map(|(lease, _)| lease.generation()),
            newest_checkpoint: store.numbers()?.pop(),
            relocation: recorded.map(|recorded| Folders::locate(recorded, self.launch_site()).1).unwrap_or_default(),
            finished: io_result(finished).map(|job| job.map(Box::new)),
        }))
    }

    /// A holder that died with its host cannot be proved dead, so its lease is waited out. A living one is returned.
    fn take_lease(&mut self, store: &Store) -> Result<Option<Holder>> {
        let (port, contact) = commands::open_port(&self.settings, self.shares_folder, self.inbox.clone())?;
        let waiting = |Holder { pid, host, .. }: &Holder| {
            let prefix = store.location();
            self.console.say(format!("{prefix} was last held by pid {pid} on {host}; waiting to see if that lives"));
        };
        let lease = match store.acquire_waiting(contact.encode(), &waiting) {
            Err(ckpt_storage::Error::Leased(holder)) => return Ok(Some(Holder::clone(&holder))),
            acquired => Arc::new(acquired?),
        };
        tokio::spawn(watch_lease(Arc::downgrade(&lease), self.inbox.clone()));
        self.lease = Some((lease, port));
        Ok(None)
    }

    fn launch_site(&self) -> LaunchSite {
        LaunchSite {
            current_folder: std::env::current_dir().unwrap_or_else(|_| "/".into()),
            prefix: self.location.directory().map(folders::resolve),
            moves: self.moves.clone(),
            working_folders: self.resumed_folders.as_ref().map(|paths| paths.iter().map(folders::resolve).collect()),
            redirected: redirects::paths(),
        }
    }

    fn prepare_job(&mut self, mut job: Box<Job>) -> Result<Opened> {
        job.world.id = hex::encode(ckpt_lib::secret::random::<8>()?);
        mpi::prepare(&mut job, &self.settings)?;
        let (folders, relocation) = match self.find_moved_launch(&job)? {
            Some(moved) => moved,
            None => (Folders::of_new_job(&job.world, self.launch_site()), Relocation::default()),
        };
        *job = job.with_job_paths(&relocation.map);
        if self.resumed_folders.is_some() && !redirects::paths().is_empty() {
            self.launch_digest = notes::launch_digest(&job, &self.stdin);
        }
        self.job = Some((notes::launch_id(&job), folders));
        Ok(Opened::NewJob(job, relocation))
    }

    /// Finds an earlier launch of `job` that did not finish, and whose folder has moved since. The job must be launched
    /// with that one's paths, since the undo log knows its files by them.
    fn find_moved_launch(&self, job: &Job) -> Result<Option<(Folders, Relocation)>> {
        if self.resumed_folders.is_none() || self.had_finished {
            return Ok(None);
        }
        let Some(earlier) = notes::read_last_folders(self.store()?)? else { return Ok(None) };
        let (folders, relocation) = Folders::locate(earlier.folders, self.launch_site());
        let is_same_job = notes::launch_id(&job.clone().with_job_paths(&relocation.map)) == earlier.job_id;
        let has_moved = relocation.map.pairs().any(|(old, new)| old != new);
        Ok((is_same_job && has_moved && relocation.doubt.is_none()).then_some((folders, relocation)))
    }

    fn read_checkpoint(&mut self, selection: Selection) -> Result<Opened> {
        let earlier = self.candidates.take();
        let store = self.store()?;
        let mut candidates = match selection {
            Selection::Requested(num @ Some(_)) => Candidates::new(store, num)?,
            Selection::Requested(None) => self.newest_candidates(store)?,
            Selection::UpTo(num) => {
                let candidates = Candidates::new(store, None)?.up_to(num);
                match notes::abandoned_checkpoints(store)? {
                    Some(abandoned) if !abandoned.contains(&num) => candidates.without(&abandoned),
                    _ => candidates,
                }
            }
            Selection::AfterDamage(num, damage) => {
                let mut candidates = earlier.context("no checkpoint has been read")?;
                candidates.refuse(num, &problems::list(&damage, &self.location));
                candidates
            }
        };
        let (manifest, (mut state, recorded)) =
            candidates.next(store, job_record::decode, |warning| self.console.warn(warning))?;
        self.candidates = Some(candidates);
        if let Some((lease, _)) = &self.lease {
            lease.protect(manifest.num)?;
        }
        let relocation = self.locate_folders(&manifest, &state, recorded)?;
        // Without its contents, the file is known by its path.
        if let Some(file) = state.stdin.file.as_mut().filter(|file| file.contents.is_none()) {
            file.path = relocation.map.host_path(&file.path).into();
        }
        let stdin_file = state.stdin.file.as_ref().and_then(|file| std::fs::metadata(&file.path).ok());
        let checkpoint = Box::new(Checkpoint { manifest: Manifest { job: Vec::new(), ..manifest }, state });
        Ok(Opened::Checkpoint { checkpoint, stdin_file_length: stdin_file.map(|file| file.len()), relocation })
    }

    /// A job that the user has taken back to an older checkpoint goes on from there until it finishes.
    fn newest_candidates(&self, store: &Store) -> Result<Candidates> {
        let candidates = Candidates::new(store, None)?;
        let Some(abandoned) = notes::abandoned_checkpoints(store)? else { return Ok(candidates) };
        let numbers = store.numbers()?;
        let Some(newest) = numbers.last().filter(|newest| abandoned.contains(newest)) else {
            return Ok(candidates.without(&abandoned));
        };
        let base = abandoned.start() - 1;
        let origin = format!("checkpoint {newest} is from before the job was taken back to checkpoint {base}");
        if self.had_finished || !numbers.contains(&base) {
            self.console.warn(format!("{origin}; it is the newest, and the job goes on from it"));
            return Ok(candidates);
        }
        self.console.warn(format!("{origin}, and is passed over; --ckpoint-num {newest} goes on from it"));
        Ok(candidates.without(&abandoned))
    }

    /// The folders are looked for once, and then stay where they are for this launcher's life.
    fn locate_folders(
        &mut self,
        manifest: &Manifest,
        state: &JobState,
        recorded: Option<JobFolders>,
    ) -> Result<Relocation> {
        if let Some((_, folders)) = &self.job {
            return Ok(Relocation { map: folders.map().clone(), ..Relocation::default() });
        }
        let store = self.store()?;
        let world = &state.job.world;
        let latest = notes::read_relocation(store, &world.id, manifest.num)?.or(recorded);
        let latest = latest.unwrap_or_else(|| folders::folders_of_first_release(world, manifest, store));
        let (folders, relocation) = Folders::locate(latest, self.launch_site());
        self.job = Some((world.id.clone(), folders));
        Ok(relocation)
    }

    fn observe_folders(&self) -> Option<JobFolders> {
        self.job.as_ref().map(|(_, folders)| folders.observe())
    }

    fn begin(&self) -> Result<BegunAttempt> {
        Ok(BegunAttempt {
            attempt: self.lease()?.begin()?,
            free_bytes: self.store()?.free_bytes().ok().flatten(),
            marker: ckpt_lib::secret::random()?,
        })
    }

    fn commit(&self, attempt: Attempt, checkpoint: Checkpoint) -> Result<()> {
        let manifest =
            Manifest { job: job_record::encode(checkpoint.state, self.observe_folders()), ..checkpoint.manifest };
        Ok(self.lease()?.commit(attempt, &manifest)?)
    }

    fn queue_retention(&self, retention: &BlockingQueue<()>, num: u64, keep: Option<usize>, count: bool) {
        let (Some(store), Ok(lease)) = (self.store.get().cloned(), self.lease().cloned()) else { return };
        let console = self.console.clone();
        let inbox = self.inbox.clone();
        retention.push(move |()| {
            if let Some(Err(error)) = keep.map(|keep| lease.retain(keep)) {
                console.warn(format!("cannot remove old checkpoints: {error}; the job goes on"));
            }
            if let Err(error) = store.prune_undo_log() {
                console.warn(format!("cannot remove the old part of the undo log: {error}; the job goes on"));
            }
            let checkpoints = count.then(|| store.numbers().map_or(0, |numbers| numbers.len()));
            inbox.send(Event::Retained { num, checkpoints });
        });
    }

    /// `from` is the checkpoint that the job is about to restart from.
    fn note_start(&self, from: Option<u64>) -> Result<()> {
        let store = self.store()?;
        let had_finished =
            notes::withdraw_finished(store).context("cannot withdraw the note that the job has finished")?;
        if had_finished {
            forget_launch(store)?;
        }
        if from.is_none() {
            notes::note_launch(store, self.launch_digest, had_finished)?;
        }
        // A full disk must not stand in the way of a restart.
        if let Some((id, folders)) = self.job.as_ref().filter(|(_, folders)| from.is_none() || folders.has_moved())
            && let Err(error) = notes::note_relocation(store, id.clone(), folders.observe())
        {
            self.console.warn(format!(
                "{error:#}; until the next checkpoint, the prefix does not know where the job's folder is"
            ));
        }
        Ok(())
    }

    fn note_finished(&mut self, job: FinishedJob) -> Result<()> {
        let redirected = std::mem::take(&mut self.final_output);
        notes::write_finished(self.store()?, &FinishedJob { redirected, folders: self.observe_folders(), ..job })?;
        forget_launch(self.store()?)
    }
}

/// A job that has finished is never rolled back to its launch, so with no checkpoint it needs no undo log.
fn forget_launch(store: &Store) -> Result<()> {
    if store.numbers()?.is_empty() {
        store.clear_undo_log()?;
    }
    Ok(())
}

/// Reports the loss of the lease, which the lease's own renewals find out.
async fn watch_lease(lease: Weak<Lease>, inbox: Inbox) {
    while let Some(is_lost) = lease.upgrade().map(|lease| lease.is_lost()) {
        if is_lost {
            return inbox.send(Event::LeaseLost);
        }
        tokio::time::sleep(LEASE_POLL).await;
    }
}
