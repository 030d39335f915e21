//! What each link carries: the rate that its switch reports, and the flows that the controller has put on it.

use crate::{
    packet::Marking,
    topology::{Endpoint, Path},
};
use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// A measured rate forgets the past over about this time.
const SMOOTHING: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Load {
    meters: BTreeMap<Endpoint, Meter>,
    flows: BTreeMap<Endpoint, Vec<Marking>>,
}

struct Meter {
    sent_bytes: u64,
    read_at: Instant,
    bytes_per_second: f64,
}

impl Load {
    pub fn bytes_per_second(&self, link: Endpoint) -> f64 {
        self.meters.get(&link).map_or(0.0, |meter| meter.bytes_per_second)
    }

    pub fn flows_on(&self, link: Endpoint) -> &[Marking] {
        self.flows.get(&link).map_or(&[], Vec::as_slice)
    }

    pub fn note_counter(&mut self, link: Endpoint, sent_bytes: u64, now: Instant) {
        let meter = self.meters.entry(link).or_insert(Meter { sent_bytes, read_at: now, bytes_per_second: 0.0 });
        let smoothing = SMOOTHING.as_secs_f64();
        // A switch's counters start again when it does.
        let bytes = meter.bytes_per_second * smoothing + sent_bytes.saturating_sub(meter.sent_bytes) as f64;
        let bytes_per_second = bytes / (smoothing + (now - meter.read_at).as_secs_f64());
        *meter = Meter { sent_bytes, read_at: now, bytes_per_second };
    }

    pub fn add_flow(&mut self, marking: Marking, path: &Path) {
        path.iter().for_each(|&link| self.flows.entry(link).or_default().push(marking));
    }

    pub fn remove_flow(&mut self, marking: Marking, path: &Path) {
        for link in path {
            let flows = self.flows.entry(*link).or_default();
            if let Some(index) = flows.iter().position(|&flow| flow == marking) {
                flows.swap_remove(index);
            }
        }
    }
}
