//! The spines' counters over time, beside the phases that `tests/programs/phases.c` reports.

use super::FatTree;
use crate::{Job, measure::wall_clock};
use std::{thread, time::Duration};

const SAMPLING_INTERVAL: Duration = Duration::from_millis(10);

/// All times are seconds on the wall clock.
pub struct Recording {
    /// A time, and the bytes that each spine had forwarded by then.
    samples: Vec<(f64, [u64; 2])>,
    pub phases: Vec<Phase>,
}

/// A stretch of time in which the program makes only one kind of call.
pub struct Phase {
    pub primitive: String,
    pub start: f64,
    pub end: f64,
}

impl Recording {
    /// Records until `job` has ended, which must succeed.
    pub fn of(tree: &FatTree, mut job: Job) -> Self {
        let sample = || (wall_clock(), tree.spine_bytes());
        let mut samples = Vec::new();
        let outcome = thread::scope(|scope| {
            let waiter = scope.spawn(|| job.wait());
            while !waiter.is_finished() {
                samples.push(sample());
                thread::sleep(SAMPLING_INTERVAL);
            }
            waiter.join().unwrap()
        });
        samples.push(sample());
        let phase = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
            ["phase", name, start, end] => {
                Some(Phase { primitive: name.into(), start: start.parse().ok()?, end: end.parse().ok()? })
            }
            _ => None,
        };
        Self { samples, phases: outcome.assert_success().stdout.lines().filter_map(phase).collect() }
    }

    /// The bytes that each spine forwarded between two times.
    pub fn bytes_between(&self, start: f64, end: f64) -> [f64; 2] {
        [0, 1].map(|spine| self.counter_at(spine, end) - self.counter_at(spine, start))
    }

    /// The share that a spine, counted from 0, had of all bytes between the leaves in the phases of `primitive`.
    pub fn share(&self, primitive: &str, spine: usize) -> f64 {
        let phases = self.phases.iter().filter(|phase| phase.primitive == primitive);
        let bytes: Vec<_> = phases.map(|phase| self.bytes_between(phase.start, phase.end)).collect();
        bytes.iter().map(|both| both[spine]).sum::<f64>() / bytes.iter().flatten().sum::<f64>()
    }

    /// Interpolates between the two nearest samples.
    fn counter_at(&self, spine: usize, time: f64) -> f64 {
        let next = self.samples.partition_point(|&(taken, _)| taken < time).clamp(1, self.samples.len() - 1);
        let (start, before) = self.samples[next - 1];
        let (end, after) = self.samples[next];
        before[spine] as f64 + (after[spine] - before[spine]) as f64 * ((time - start) / (end - start)).clamp(0.0, 1.0)
    }
}
