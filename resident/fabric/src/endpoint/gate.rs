//! The lock of an endpoint. It costs the program one atomic exchange, and a round can always get it.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{thread, time::Duration};

/// The holder may be waiting for this very processor, so the agent sleeps and does not yield.
const AGENT_NAP: Duration = Duration::from_micros(50);

pub struct Gate<T> {
    is_held: AtomicBool,
    /// While this is set, the program's threads do not try to enter, and sleep on `queue`.
    is_wanted: AtomicBool,
    queue: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder reaches the value, which has nothing that belongs to one thread.
unsafe impl<T> Sync for Gate<T> {}
// SAFETY: as above.
unsafe impl<T> Send for Gate<T> {}

pub struct Guard<'a, T>(&'a Gate<T>);

/// Holds the gate for as long as a round takes.
pub struct AgentGuard<'a, T> {
    guard: Guard<'a, T>,
    _queue: MutexGuard<'a, ()>,
}

impl<T> Gate<T> {
    pub fn new(value: T) -> Self {
        Self { is_held: false.into(), is_wanted: false.into(), queue: Mutex::new(()), value: value.into() }
    }

    #[inline(always)]
    pub fn try_enter(&self) -> Option<Guard<'_, T>> {
        if self.is_wanted.load(Relaxed) { None } else { self.try_enter_briefly() }
    }

    /// This does not give way to the agent, so it is not for a call that a thread may repeat while it waits.
    #[inline(always)]
    pub fn try_enter_briefly(&self) -> Option<Guard<'_, T>> {
        if self.is_held.swap(true, Acquire) { None } else { Some(Guard(self)) }
    }

    pub fn enter(&self) -> Guard<'_, T> {
        loop {
            if let Some(guard) = self.try_enter() {
                return guard;
            }
            self.wait();
        }
    }

    /// Waits until it is worth trying again.
    pub fn wait(&self) {
        if self.is_wanted.load(Relaxed) { drop(self.queue.lock()) } else { thread::yield_now() }
    }

    /// Enters ahead of the program's threads.
    pub fn seize(&self) -> AgentGuard<'_, T> {
        let queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        self.is_wanted.store(true, Relaxed);
        while self.is_held.swap(true, Acquire) {
            thread::sleep(AGENT_NAP);
        }
        AgentGuard { guard: Guard(self), _queue: queue }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the gate is held.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the gate is held.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.is_held.store(false, Release);
    }
}

impl<T> AgentGuard<'_, T> {
    pub fn value(&mut self) -> &mut T {
        &mut self.guard
    }
}

impl<T> Drop for AgentGuard<'_, T> {
    fn drop(&mut self) {
        self.guard.0.is_wanted.store(false, Relaxed);
    }
}
