//! Brings all endpoints of the job to a state that needs nothing of their providers.

use super::endpoints::Endpoints;
use crate::coordinator::{Coordinator, all_gather};
use crate::tcp::Parcels;
use anyhow::{Result, ensure};
use ckpt_abi::fabric::{Answer, EndpointId, Incoming, Request};
use ckpt_abi::{frame, message::NodeId};
use std::collections::BTreeMap;

/// Pauses and drains the endpoints. All nodes call this at once. Returns whether any endpoint of the job is cut off.
pub fn drain(endpoints: &Endpoints, parcels: &Parcels, coordinator: &dyn Coordinator) -> Result<bool> {
    let answers = endpoints.ask("leave the network alone", |_, _| Request::Pause, coordinator)?;
    let paused = answers.len();
    let mut counts = endpoints.lock().from_closed.clone();
    let mut is_any_cut_off = false;
    for answer in answers {
        if let Answer::Paused { name, sent, is_cut_off } = answer {
            counts.extend(sent.into_iter().map(|sent| Incoming { from: name, is_closed: false, sent }));
            is_any_cut_off |= is_cut_off;
        }
    }

    let mut incoming = deliver(counts, parcels, coordinator)?;
    let request = |id, _| Request::Drain(incoming.remove(&id).unwrap_or_default());
    let drained = endpoints.ask("take in the messages that are on their way to it", request, coordinator)?;
    ensure!(drained.len() == paused, "a rank has just died");
    let cut_off = all_gather(coordinator, &is_any_cut_off)?;
    endpoints.lock().from_closed.clear();
    Ok(cut_off.contains(&true))
}

/// Takes each count to its receiver's node, and returns those that have come to this one.
fn deliver(
    counts: Vec<Incoming>,
    parcels: &Parcels,
    coordinator: &dyn Coordinator,
) -> Result<BTreeMap<EndpointId, Vec<Incoming>>> {
    let mut by_node: BTreeMap<NodeId, Vec<Incoming>> = BTreeMap::new();
    for count in counts {
        by_node.entry(count.sent.to.node()).or_default().push(count);
    }
    let outgoing = by_node.into_iter().map(|(node, counts)| Ok((node, frame::to_bytes(&counts)?)));
    let mut by_endpoint: BTreeMap<_, Vec<Incoming>> = BTreeMap::new();
    for bytes in parcels.exchange(outgoing.collect::<Result<_>>()?, coordinator)? {
        for count in frame::from_bytes::<Vec<Incoming>>(&bytes)? {
            by_endpoint.entry(count.sent.to).or_default().push(count);
        }
    }
    Ok(by_endpoint)
}
