//! The memory that the program has registered for peers to read. Nothing is pinned: a read is served by a message.

use super::provider::Buffer;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

fn regions() -> MutexGuard<'static, BTreeMap<u64, Buffer>> {
    static REGIONS: Mutex<BTreeMap<u64, Buffer>> = Mutex::new(BTreeMap::new());
    REGIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the key by which peers can read `buffer`.
pub fn register(buffer: Buffer) -> u64 {
    static NEXT_KEY: AtomicU64 = AtomicU64::new(1);
    let key = NEXT_KEY.fetch_add(1, Relaxed);
    regions().insert(key, buffer);
    key
}

pub fn unregister(key: u64) {
    regions().remove(&key);
}

/// An unknown key stands for no memory.
pub fn find(key: u64) -> Buffer {
    regions().get(&key).copied().unwrap_or_default()
}
