//! When checkpoints are due: by the interval, by Daly's formula, and before a time limit.

use crate::job::settings::{Interval, Settings};
use std::time::{Duration, Instant};

const DEFAULT_MTBF: Duration = Duration::from_secs(24 * 3600);
/// What `auto` takes a checkpoint to cost until it has measured one.
const ASSUMED_PAUSE: Duration = Duration::from_secs(1);

/// What checkpoints have cost. It is stored, so that a restart need not learn it again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    /// How long the job stands still, averaged with most weight on the latest.
    pub pause: Duration,
    /// The time from a request until its checkpoint is durable. It rises at once and falls slowly.
    pub total: Duration,
    /// With `--ckpoint-local`, the further time until it is in the prefix. It is the longest that has been seen.
    pub drain: Duration,
}

impl Cost {
    /// This measurement, merged with the earlier ones.
    pub fn after(self, earlier: Option<Self>) -> Self {
        earlier.map_or(self, |earlier| Self {
            pause: (self.pause + earlier.pause) / 2,
            total: self.total.max(earlier.total.mul_f64(0.9)),
            drain: self.drain.max(earlier.drain),
        })
    }
}

/// The interval in force.
pub fn interval(settings: &Settings, cost: Option<Cost>) -> Option<Duration> {
    Some(match settings.interval? {
        Interval::Off => return None,
        Interval::Every(interval) => interval,
        Interval::Auto => daly(cost.map_or(ASSUMED_PAUSE, |cost| cost.pause), settings.mtbf.unwrap_or(DEFAULT_MTBF)),
    })
}

/// Daly's higher-order estimate of the best computing time between checkpoints.
fn daly(cost: Duration, mtbf: Duration) -> Duration {
    let ratio = cost.as_secs_f64() / (2.0 * mtbf.as_secs_f64());
    if ratio < 1.0 {
        let first_order = (2.0 * cost.as_secs_f64() * mtbf.as_secs_f64()).sqrt();
        Duration::from_secs_f64(first_order * (1.0 + ratio.sqrt() / 3.0 + ratio / 9.0)).saturating_sub(cost)
    } else {
        mtbf
    }
}

/// Intervals run from start to start, but the job always gets to run for as long as it was held.
pub fn next_round(interval: Duration, began: Instant, ended: Instant, held: Duration) -> Option<Instant> {
    Some(began.checked_add(interval)?.max(ended + held))
}

/// When to begin the last checkpoint of a run that has from `began` until `limit`.
pub fn last_round(began: Instant, limit: Instant, cost: Option<Cost>) -> Instant {
    let window = limit.saturating_duration_since(began);
    let slack = (window / 50).clamp(Duration::from_secs(5), Duration::from_secs(60));
    // Three times the cost: a round may be under way, and the last may be slower than any before.
    let margin = cost.map_or(slack.max(window / 10), |cost| (cost.total + cost.drain) * 3 + slack);
    // A job that stopped at once would be requeued for ever and get nowhere.
    began + window - margin.min(window / 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secs(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    #[test]
    fn auto_follows_dalys_formula() {
        // sqrt(2 * 300 * 86400) = 7200; 7200 * (1 + 1/72 + 1/5184) - 300 = 7001.4
        let settings = Settings { interval: Some(Interval::Auto), mtbf: Some(secs(86400)), ..Settings::default() };
        let cost = Cost { pause: secs(300), total: secs(900), drain: secs(0) };
        assert_eq!(interval(&settings, Some(cost)).unwrap().as_secs(), 7001);
        assert_eq!(daly(secs(300), secs(100)), secs(100));
        assert_eq!(daly(secs(0), secs(0)), secs(0));
    }

    #[test]
    fn a_short_interval_leaves_the_job_half_of_the_time() {
        let start = Instant::now();
        assert_eq!(next_round(secs(60), start, start + secs(10), secs(4)), Some(start + secs(60)));
        assert_eq!(next_round(secs(1), start, start + secs(10), secs(4)), Some(start + secs(14)));
        assert_eq!(next_round(Duration::MAX, start, start, secs(0)), None);
    }

    #[test]
    fn the_last_round_begins_early_enough_for_its_cost() {
        let start = Instant::now();
        let margin = |window, total: Option<u64>| {
            let cost = total.map(|total| Cost { pause: secs(1), total: secs(total), drain: secs(0) });
            (start + secs(window) - last_round(start, start + secs(window), cost)).as_secs()
        };
        assert_eq!(margin(4 * 3600, None), 1440);
        assert_eq!(margin(4 * 3600, Some(100)), 360);
        assert_eq!(margin(60, Some(1)), 8);
        assert_eq!(margin(60, Some(100)), 30);
        let draining = Cost { pause: secs(1), total: secs(10), drain: secs(200) }.after(None);
        assert_eq!(last_round(start, start + secs(4 * 3600), Some(draining)), start + secs(4 * 3600 - 690));
    }
}
