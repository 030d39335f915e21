//! Watching the memory that is left during a round, so that the checkpoint gives way before the kernel kills the job.
//!
//! A round's copies are sized by what is free as it begins, but the job runs on while they are stored, and may grow.

use super::available::{self, Limits};
use crate::{process, sandbox::JOB_ROOT_PID};
use anyhow::{Result, ensure};
use bytesize::ByteSize;
use crossbeam_channel::{RecvTimeoutError, Sender};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// A round gives way at this much, even if it holds no copy.
const LEAST_BYTES: u64 = 12 << 20;
/// About what one core can fill in a second. The looks are so frequent that all cores together cannot slip between two.
const BYTES_PER_CORE_SECOND: f64 = 4e9;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Says that memory has run short, and frees the round's buffer at that moment.
#[derive(Clone, Default)]
pub struct Alarm(Arc<AlarmState>);

#[derive(Default)]
struct AlarmState {
    is_raised: AtomicBool,
    discard: Mutex<Option<Discard>>,
}

type Discard = Box<dyn FnOnce() + Send>;

impl Alarm {
    /// Once this is true, the round must fail.
    pub fn is_raised(&self) -> bool {
        self.0.is_raised.load(SeqCst)
    }

    pub(super) fn on_raise(&self, discard: impl FnOnce() + Send + 'static) {
        *self.discard() = Some(Box::new(discard));
    }

    /// The flag comes first, so that whoever has read a discarded page then sees it.
    fn raise(&self) {
        self.0.is_raised.store(true, SeqCst);
        if let Some(discard) = self.discard().take() {
            discard();
        }
    }

    fn discard(&self) -> MutexGuard<'_, Option<Discard>> {
        self.0.discard.lock().expect("a panic ends the process")
    }
}

impl std::fmt::Debug for Alarm {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Alarm({})", self.is_raised())
    }
}

/// Watches until it is dropped, or has raised its alarm.
pub struct MemoryGuard {
    pub alarm: Alarm,
    /// The thread ends when the sender is dropped.
    thread: Option<(Sender<()>, JoinHandle<()>)>,
}

impl MemoryGuard {
    /// Begins to watch a round that may hold `copy_bytes`. It fails if even a round with no copy has no room.
    pub fn start(copy_bytes: u64) -> Result<Self> {
        let limits = Limits::fatal();
        let available = limits.available_bytes()?;
        ensure!(
            available >= available::working_bytes(),
            "only {} of memory is left to the job, and a checkpoint needs {}; ask for more memory, as with sbatch --mem",
            ByteSize(available),
            ByteSize(available::working_bytes())
        );
        // The more a round holds, the sooner it gives way. A quarter of what is available is never budgeted.
        let held = copy_bytes.min(process::anonymous_bytes(JOB_ROOT_PID));
        let threshold = LEAST_BYTES + held.min(available / 10);
        let fill_rate = BYTES_PER_CORE_SECOND * thread::available_parallelism().map_or(1, usize::from) as f64;

        let alarm = Alarm::default();
        let raised = alarm.clone();
        let (stop, stopped) = crossbeam_channel::bounded(0);
        let watch = move || {
            while let Some(margin) = limits.available_bytes().unwrap_or(u64::MAX).checked_sub(threshold) {
                let pause = Duration::from_secs_f64(margin as f64 / fill_rate).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
                if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
            raised.raise();
        };
        let thread = thread::Builder::new().name("memory guard".into()).spawn(watch)?;
        Ok(Self { alarm, thread: Some((stop, thread)) })
    }
}

impl Drop for MemoryGuard {
    /// Waits for the thread, which must not discard the buffer under the next round.
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
