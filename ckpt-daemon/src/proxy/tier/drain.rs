//! The thread that drains images, oldest first: it copies them from the host's disk to the prefix.

use crate::proxy::uplink::StepCoordinator;
use anyhow::Result;
use ckpt_lib::coordinator::{Notices, Progress};
use ckpt_storage::{ImageId, LocalTier};
use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, MutexGuard},
    thread,
    time::{Duration, Instant},
};

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(250);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(30);
/// How often a wait checks whether its step has been called off.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The images that wait to be drained, shared with the thread that drains them.
#[derive(Default)]
pub struct DrainQueue {
    state: Mutex<QueueState>,
    changed: Condvar,
}

#[derive(Default)]
struct QueueState {
    /// An image stays at the front while it is being copied.
    images: VecDeque<ImageId>,
    /// Whether a wait has begun since the latest copy did. A failed copy is then tried again at once.
    retry_now: bool,
    /// The failure of a copy that began after the latest wait did.
    failure: Option<ckpt_storage::Error>,
    /// Whether a step is waiting for the queue.
    has_waiter: bool,
}

impl DrainQueue {
    /// Starts the thread, which reports its warnings and its progress to `launcher`.
    pub fn start(local: LocalTier, launcher: StepCoordinator) -> Result<Arc<Self>> {
        let queue = Arc::new(Self::default());
        let for_thread = Arc::clone(&queue);
        thread::Builder::new().name("drain".into()).spawn(move || for_thread.run(&local, &launcher))?;
        Ok(queue)
    }

    pub fn push(&self, id: ImageId) {
        let mut state = self.lock();
        if !state.images.contains(&id) {
            state.images.push_back(id);
            self.changed.notify_all();
        }
    }

    /// Waits until at most `length` images are queued, or the step is called off. Fails if a fresh copy does.
    pub fn wait_until_at_most(&self, length: usize, step: &dyn Progress) -> ckpt_storage::Result<()> {
        let mut state = self.lock();
        state.retry_now = true;
        state.has_waiter = true;
        state.failure = None;
        self.changed.notify_all();
        while state.images.len() > length && state.failure.is_none() && !step.is_called_off() {
            (state, _) = self.changed.wait_timeout(state, POLL_INTERVAL).unwrap();
        }
        state.has_waiter = false;
        state.failure.take().map_or(Ok(()), Err)
    }

    fn lock(&self) -> MutexGuard<'_, QueueState> {
        self.state.lock().unwrap()
    }

    /// Waits for `retry_delay` to pass, unless a step cuts that short, and then for an image to copy.
    fn next_image(&self, retry_delay: Option<Duration>) -> ImageId {
        let mut state = self.lock();
        if let Some(delay) = retry_delay {
            (state, _) = self.changed.wait_timeout_while(state, delay, |state| !state.retry_now).unwrap();
        }
        state = self.changed.wait_while(state, |state| state.images.is_empty()).unwrap();
        state.retry_now = false;
        state.images[0]
    }

    fn run(&self, local: &LocalTier, launcher: &StepCoordinator) {
        let mut retry_delay: Option<Duration> = None;
        loop {
            let id = self.next_image(retry_delay);
            let began = Instant::now();
            let result = self.copy(id, local, launcher);
            if result.is_ok() {
                launcher.report_drain(began.elapsed());
            }
            let num = id.attempt.num;
            let mut state = self.lock();
            match result {
                Err(error) if !error.is_damage() => {
                    if retry_delay.is_none() {
                        launcher.notify(format!("checkpoint {num} cannot be drained yet: {error}; trying again"));
                    }
                    state.failure = (!state.retry_now).then_some(error);
                    retry_delay =
                        Some(retry_delay.map_or(FIRST_RETRY_DELAY, |delay| LONGEST_RETRY_DELAY.min(2 * delay)));
                }
                copied_or_damaged => {
                    if let Err(error) = copied_or_damaged {
                        launcher.notify(format!("checkpoint {num} cannot be drained from this host: {error}"));
                    }
                    state.images.pop_front();
                    retry_delay = None;
                }
            }
            self.changed.notify_all();
        }
    }

    fn copy(&self, id: ImageId, local: &LocalTier, launcher: &dyn Progress) -> ckpt_storage::Result<()> {
        // Progress here would hide another step's stall, so it is reported only while a step waits for it.
        let progress = |_| {
            if self.lock().has_waiter {
                launcher.advance(0);
            }
            true
        };
        match local.drain(id, &progress) {
            // The image of a round that failed, or of a checkpoint that was pruned, may be removed meanwhile.
            Err(_) if local.images().is_ok_and(|images| !images.contains(&id)) => Ok(()),
            result => result,
        }
    }
}
