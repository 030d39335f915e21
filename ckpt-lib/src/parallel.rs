//! Running work on short-lived threads.

use anyhow::Result;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The most threads that [`for_each`] starts.
/// Threads take pids, and before a restore only those below the job's are free.
pub(crate) const MAX_THREADS: usize = 128;

/// Locks what threads share. A thread's panic is passed on where it is joined, and not here.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` on a new thread, and waits for it.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Runs `main` on this thread and `side` on a new one, and waits for both. If `main` fails, that is the error
/// returned, and the flag that `side` is given gets set.
pub(crate) fn run_beside(
    main: impl FnOnce() -> Result<()>,
    side: impl FnOnce(&AtomicBool) -> Result<()> + Send,
) -> Result<()> {
    let main_failed = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let side = scope.spawn(|| side(&main_failed));
        main().inspect_err(|_| main_failed.store(true, Relaxed))?;
        side.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Works through `items` on every core that we may use, and stops at the first error.
/// Each thread lends `work` a scratch buffer of its own, which starts empty.
pub fn for_each<T>(
    items: impl Iterator<Item = T> + Send,
    work: impl Fn(T, &mut Vec<u8>) -> Result<()> + Sync,
) -> Result<()> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let threads = cores.min(items.size_hint().1.unwrap_or(cores));
    // The first error takes the place of the items that are left.
    let queue = Mutex::new(Ok(items));
    let lock = || queue.lock().expect("no thread panics with the queue locked");
    let next_item = || lock().as_mut().ok().and_then(Iterator::next);
    let work_through_queue = || {
        let mut scratch = Vec::new();
        while let Some(item) = next_item() {
            if let Err(error) = work(item, &mut scratch) {
                let mut queue = lock();
                if queue.is_ok() {
                    *queue = Err(error);
                }
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(work_through_queue);
        }
    });
    match queue.into_inner().expect("no thread panics with the queue locked") {
        Ok(_exhausted) => Ok(()),
        Err(error) => Err(error),
    }
}

#[test]
fn an_error_ends_the_work_and_is_returned() {
    let outcome = for_each(0u64.., |item, _| if item == 100 { anyhow::bail!("item {item}") } else { Ok(()) });
    assert_eq!(outcome.unwrap_err().to_string(), "item 100");
}
