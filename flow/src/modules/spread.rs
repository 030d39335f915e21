//! The module that puts each new flow on the path whose links are least loaded.

use super::{Module, Request};
use crate::topology::{Endpoint, Path};

/// The rate in bytes per second that a flow counts for at least. It decides between links that are idle.
const LEAST_RATE: f64 = 10_000.0;

pub struct Spread;

impl Module for Spread {
    fn chooses_per_flow(&self) -> bool {
        true
    }

    fn choose<'a>(&self, &Request { flow, paths, load, .. }: &Request<'a>) -> Option<&'a Path> {
        let flow = flow?;
        // A collective's flows start together, before any rate shows them. So each counts as much as the busiest link.
        let busiest = paths.iter().flatten().map(|&link| load.bytes_per_second(link)).fold(LEAST_RATE, f64::max);
        let expected_rate = |&link: &Endpoint| {
            let flows = load.flows_on(link);
            let of_this_call = flows.iter().filter(|other| other.is_same_call(flow)).count();
            let rate = load.bytes_per_second(link) + of_this_call as f64 * busiest + flows.len() as f64 * LEAST_RATE;
            rate as u64
        };
        paths.iter().min_by_key(|path| {
            let rates = path.iter().map(expected_rate);
            (rates.clone().max(), rates.fold(0, u64::saturating_add))
        })
    }
}
