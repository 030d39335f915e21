//! Limits what the controller sends to all hosts: broadcasts, multicasts, and frames for unknown addresses.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

/// The same frame is flooded only once in this time. That ends a loop through a switch that is not ours.
const MEMORY: Duration = Duration::from_millis(200);
/// The bytes of each kind that may be flooded between two ticks.
const BUDGET: usize = 256 << 10;

/// Each kind has its own budget, so that no stream keeps hosts from finding each other.
#[derive(Clone, Copy)]
pub enum FloodKind {
    AddressQuery,
    Other,
}

#[derive(Default)]
pub struct RecentFloods {
    sent_at: HashMap<Vec<u8>, Instant>,
    bytes_by_kind: [usize; 2],
}

impl RecentFloods {
    pub fn contains(&self, frame: &[u8], now: Instant) -> bool {
        self.sent_at.get(frame).is_some_and(|&then| now - then < MEMORY)
    }

    /// Returns whether the frame may be flooded now.
    pub fn admit(&mut self, frame: &[u8], kind: FloodKind, now: Instant) -> bool {
        let is_admitted = self.bytes_by_kind[kind as usize] < BUDGET && !self.contains(frame, now);
        if is_admitted {
            self.bytes_by_kind[kind as usize] += frame.len();
            self.sent_at.insert(frame.to_vec(), now);
        }
        is_admitted
    }

    pub fn forget_old(&mut self, now: Instant) {
        self.sent_at.retain(|_, then| now - *then < MEMORY);
        self.bytes_by_kind = [0; 2];
    }
}
