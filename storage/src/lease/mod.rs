//! The right to add checkpoints to a prefix.
//!
//! Each holder makes the folder `lease/GENERATION`, one higher than the last, in a step that only
//! one process can win, and then removes the older folders. A manifest is written in the holder's
//! folder and renamed out of it, so a holder that has been superseded cannot commit, however long
//! it slept between checking and renaming.

pub(crate) mod process;
pub(crate) mod record;

pub use record::Holder;

use crate::{Attempt, Error, Manifest, Result, Store, envelope, lock, manifest, names, store::within_limit};
use process::{Life, Process};
use record::{Base, Record, Sighting, Standing};
use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

/// A lease that has not been renewed for this long may be taken over.
pub const LEASE_LIFETIME: Duration = Duration::from_secs(20);
const RENEWAL: Duration = Duration::from_secs(2);
/// How far the clocks of two hosts may differ without a live lease being taken for an expired one.
const CLOCK_SKEW: Duration = Duration::from_secs(86_400);
const POLL: Duration = Duration::from_millis(200);

/// Renews itself on a thread, and is released when dropped.
pub struct Lease {
    held: Arc<Held>,
    serial: AtomicU64,
    /// Since the last commit. A slow node may have added files after they were first removed.
    abandoned: Mutex<Vec<Attempt>>,
    /// Dropping the sender ends the thread, which answers by dropping its own.
    renewer: Option<(mpsc::Sender<()>, Mutex<mpsc::Receiver<()>>)>,
}

struct Held {
    store: Store,
    generation: u64,
    record: Mutex<Record>,
    lost: AtomicBool,
}

impl Store {
    /// `contact` is kept in the lease for `holder` to return. Takes over from a dead holder.
    pub fn acquire(&self, contact: Vec<u8>) -> Result<Lease> {
        self.backend.prepare().map_err(self.failed("write to the prefix", ""))?;
        for _ in 0..8 {
            let last = self.sight_lease()?;
            let is_held = match last.standing(self)? {
                Standing::Free => false,
                Standing::Held => true,
                Standing::Expired => {
                    let in_doubt =
                        !last.record.process.shares_our_clock() && last.expires() + CLOCK_SKEW > SystemTime::now();
                    in_doubt && self.is_renewed_within(&last, 2 * RENEWAL)?
                }
            };
            if is_held {
                return Err(Error::Leased(Box::new(last.holder())));
            }
            if let Some(lease) = self.succeed(&last, &contact)? {
                return Ok(lease);
            }
        }
        Err(Error::Refused(format!("other processes keep taking the lease of {}; try again", self.name(""))))
    }

    /// Like `acquire`, but watches a holder that cannot be proved alive or dead, such as one on
    /// another host, for at most [`LEASE_LIFETIME`]. `waiting` is called before such a wait.
    pub fn acquire_waiting(&self, contact: Vec<u8>, waiting: &dyn Fn(&Holder)) -> Result<Lease> {
        let refusal = match self.acquire(contact.clone()) {
            Err(refusal @ Error::Leased(_)) => refusal,
            other => return other,
        };
        let last = self.sight_lease()?;
        if last.standing(self)? == Standing::Free {
            return self.acquire(contact);
        }
        if matches!(last.record.process.life(), Life::Alive | Life::Stopped) {
            return Err(refusal);
        }
        waiting(&last.holder());
        let left = last.expires().duration_since(SystemTime::now()).unwrap_or_default();
        if self.is_renewed_within(&last, left.clamp(2 * RENEWAL, LEASE_LIFETIME))? {
            return self.acquire(contact);
        }
        self.succeed(&last, &contact)?.ok_or(refusal)
    }

    /// Goes by our own clock alone.
    fn is_renewed_within(&self, last: &Sighting, time: Duration) -> Result<bool> {
        let start = Instant::now();
        while start.elapsed() < time {
            std::thread::sleep(POLL);
            if self.sight_lease()?.record.nonce != last.record.nonce {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// `None` if another process was quicker.
    fn succeed(&self, last: &Sighting, contact: &[u8]) -> Result<Option<Lease>> {
        // Generations are part of file names, so they go on rising even if the lease was deleted.
        let in_names = self.data_files()?.iter().map(|file| file.id.attempt.generation).max().unwrap_or(0);
        if self.newest_generation()? != last.generation {
            return Ok(None);
        }
        let generation = last.generation.max(in_names) + 1;
        let mut record = Record {
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into(),
            process: Process::current(),
            prefix: self.identity()?,
            contact: contact.into(),
            token: names::unique(),
            next: last.record.next.min(names::NUMBER_LIMIT),
            ..Record::default()
        };
        let folder = names::lease_folder(generation);
        let claimed = self.backend.claim(&folder, names::HOLDER, &sealed(&mut record, true));
        if !claimed.map_err(self.failed("write", &folder))? {
            return Ok(None);
        }
        let held = Held { store: self.clone(), generation, record: Mutex::new(record), lost: false.into() };
        let lease = Lease::start(Arc::new(held)).map_err(self.failed("start a thread to renew", &folder))?;
        for entry in self.list(names::LEASE)? {
            let other = format!("{}/{}", names::LEASE, entry.name);
            match names::parse_number(entry.name.split('.').next().unwrap_or_default()) {
                Some(number) if number > generation && !entry.name.contains('.') => return Ok(None),
                Some(number) if number <= generation && other != folder => {
                    self.backend.remove_folder(&other).map_err(self.failed("remove", &other))?;
                }
                _ => {}
            }
        }
        // Only now can no earlier holder commit any more.
        let next = self.numbers()?.last().map_or(0, |newest| newest + 1);
        lease.held.update(|record| record.next = record.next.max(next));
        // A manifest that was deleted by hand may come back from a backup, so its files stay.
        let unused = lock(&lease.held.record).next;
        if let Err(error) = self.sweep(|attempt| attempt.generation < generation && attempt.num >= unused) {
            tracing::warn!("{error}");
        }
        Ok(Some(lease))
    }

    /// Removes every file of some attempts.
    fn sweep(&self, is_failed: impl Fn(Attempt) -> bool) -> Result<()> {
        self.data_files()?.iter().filter(|file| is_failed(file.id.attempt)).try_for_each(|file| self.remove(&file.key))
    }
}

fn sealed(record: &mut Record, held: bool) -> Vec<u8> {
    let expires = (SystemTime::now() + LEASE_LIFETIME).duration_since(UNIX_EPOCH).unwrap_or(LEASE_LIFETIME);
    (record.expires, record.nonce) = (if held { expires.as_millis() as u64 } else { 0 }, names::unique());
    if !held {
        record.contact.clear();
    }
    envelope::seal(record::MAGIC, record)
}

impl Held {
    fn update(&self, change: impl FnOnce(&mut Record)) {
        change(&mut lock(&self.record));
    }

    /// A lease that has expired is still ours as long as nobody has taken it.
    fn check(&self) -> Result<()> {
        let Sighting { generation, record } = self.store.sight_lease()?;
        // A record that cannot be read has no token, and the next renewal mends it.
        let is_anothers = record.token != 0 && record.token != lock(&self.record).token;
        if generation > self.generation || (generation == self.generation && is_anothers) {
            self.lost.store(true, Relaxed);
        }
        if self.lost.load(Relaxed) {
            Err(Error::LeaseLost)
        } else if generation < self.generation {
            // It may come back, and nobody else has the job: only checkpoints fail.
            let folder = self.store.name(&names::lease_folder(self.generation));
            Err(Error::Refused(format!("the job's lease {folder} is gone; was the prefix moved or removed?")))
        } else {
            Ok(())
        }
    }

    fn publish(&self, held: bool) -> Result<()> {
        self.check()?;
        let (key, mut record) = (names::lease_record(self.generation), lock(&self.record));
        self.store.backend.overwrite(&key, &sealed(&mut record, held)).map_err(self.store.failed("write", &key))
    }
}

impl Lease {
    fn start(held: Arc<Held>) -> std::io::Result<Self> {
        let ((stop, stopped), (alive, ended), renewed) = (mpsc::channel(), mpsc::channel(), held.clone());
        std::thread::Builder::new().name("lease".into()).spawn(move || {
            let _alive = alive;
            let mut going_on = true;
            while going_on && !renewed.lost.load(Relaxed) {
                going_on = stopped.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout);
                if let Err(error) = renewed.publish(going_on) {
                    tracing::debug!("the lease was not renewed: {error}");
                }
            }
        })?;
        Ok(Self { held, serial: 0.into(), abandoned: Mutex::default(), renewer: Some((stop, Mutex::new(ended))) })
    }

    pub fn generation(&self) -> u64 {
        self.held.generation
    }

    pub fn is_lost(&self) -> bool {
        self.held.lost.load(Relaxed)
    }

    /// Tells `ckpt prune` that the job reads and builds on checkpoint `num`; call it before
    /// reading that one. Until this or the first commit, a prune beside the job removes no checkpoint.
    pub fn protect(&self, num: u64) -> Result<()> {
        self.held.update(|record| record.base = Base::Checkpoint(num));
        match self.held.publish(true) {
            // A full disk must not stand in the way of a restart.
            Err(Error::Io { .. }) => Ok(()),
            other => other,
        }
    }

    /// The next checkpoint number: none that was ever committed is used again, pruned or not.
    pub fn begin(&self) -> Result<Attempt> {
        self.held.check()?;
        let num = lock(&self.held.record).next;
        if num >= names::NUMBER_LIMIT {
            return Err(Error::Refused(format!("{} has run out of checkpoint numbers", self.held.store.name(""))));
        }
        Ok(Attempt { num, generation: self.generation(), serial: self.serial.fetch_add(1, Relaxed) })
    }

    /// Writes the manifest. Once this returns the checkpoint is durable.
    pub fn commit(&self, attempt: Attempt, manifest: &Manifest) -> Result<()> {
        let (store, key) = (&self.held.store, names::manifest(attempt.num));
        let refuse = |cause| Error::Refused(format!("will not write {}: {cause}", store.name(&key)));
        manifest.check(attempt.num).map_err(refuse)?;
        if attempt.generation != self.generation() {
            return Err(refuse("it was begun under another lease"));
        }
        let bytes = envelope::seal(manifest::MAGIC, manifest);
        self.held.check()?;
        let permit = names::lease_folder(self.generation());
        let written = within_limit(&bytes).and_then(|()| store.backend.commit(&permit, &key, &bytes));
        // Even a write that reports failure may have taken effect.
        if written.is_ok() || !matches!(store.exists(&key), Ok(false)) {
            self.held.update(|record| record.next = record.next.max(attempt.num + 1));
        }
        if let Err(lost @ Error::LeaseLost) = self.held.check() {
            // S3 cannot refuse a superseded holder's write, and the successor removes this attempt's files.
            if written.is_ok() && store.location().directory().is_none() {
                let _ = store.remove(&key);
            }
            return Err(lost);
        }
        written.map_err(store.failed("write", &key))?;
        let _ = self.protect(attempt.num);
        let abandoned = std::mem::take(&mut *lock(&self.abandoned));
        if !abandoned.is_empty() {
            let _ = store.sweep(|other| other != attempt && abandoned.contains(&other));
        }
        Ok(())
    }

    /// Removes what a failed round left.
    pub fn abandon(&self, attempt: Attempt) -> Result<()> {
        let store = &self.held.store;
        match store.manifest(attempt.num) {
            // The commit took effect after all, so this is a whole checkpoint.
            Ok(manifest) if manifest.nodes.iter().filter_map(|node| node.id).any(|id| id.attempt == attempt) => Ok(()),
            Ok(_) | Err(Error::NoCheckpoint { .. }) => {
                lock(&self.abandoned).push(attempt);
                store.sweep(|other| other == attempt)
            }
            Err(error) => Err(error),
        }
    }

    /// Keeps the newest `keep` checkpoints; returns the numbers removed. It may copy the live part
    /// of a mostly dead pack, so it can take long; a round may run meanwhile.
    pub fn retain(&self, keep: usize) -> Result<Vec<u64>> {
        self.held.check()?;
        self.held.store.retain(keep)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((stop, ended)) = self.renewer.take() {
            drop(stop);
            // A store that does not answer must not keep the launcher from ending.
            let _ = lock(&ended).recv_timeout(LEASE_LIFETIME / 2);
        }
    }
}

impl std::fmt::Debug for Lease {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Lease({})", self.held.store.name(&names::lease_folder(self.generation())))
    }
}
