//! What the benchmark and the flow demo share in taking figures.

use std::time::{SystemTime, UNIX_EPOCH};

/// Of an even number of values, this is the mean of the middle two.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
}

/// Reads the wall clock in seconds. Unlike the monotonic clocks, it is the same on all hosts.
pub fn wall_clock() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}
