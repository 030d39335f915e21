//! Gives all drained endpoints of the job new real ones, of the first provider that works for every one of them.

use super::endpoints::{Endpoints, fallback_notice};
use crate::coordinator::{Coordinator, all_gather};
use anyhow::{Result, bail};
use ckpt_abi::fabric::{Answer, DIRECTORY, EndpointId, Name, OpenOptions, Opened, Request};
use serde::{Serialize, de::DeserializeOwned};
use std::time::Duration;

/// A provider that has not carried one message from each endpoint to the next in this time is given up.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(30);

/// The first failure of any node.
type Failure = String;

/// All nodes call this at once. `options` become those of the provider that has opened. An error loses the job.
pub fn reopen(
    endpoints: &Endpoints,
    options: &mut OpenOptions,
    dead_device: Option<(u64, u64)>,
    coordinator: &dyn Coordinator,
) -> Result<()> {
    let mut failures = Vec::new();
    let candidates = options.providers.clone();
    for (index, provider) in candidates.iter().enumerate() {
        options.epoch += 1;
        options.providers = vec![provider.clone()];
        match attempt(endpoints, options, dead_device, coordinator)? {
            Ok(opened) => {
                opened.iter().for_each(&endpoints.on_opened);
                if !failures.is_empty() {
                    coordinator.notify(fallback_notice(provider, &failures));
                }
                options.providers = candidates[index..].to_vec();
                return Ok(());
            }
            Err(failure) => failures.push(failure),
        }
    }
    bail!("the ranks cannot open the network: {}", failures.join("; "))
}

/// Returns this node's new real endpoints.
fn attempt(
    endpoints: &Endpoints,
    options: &OpenOptions,
    dead_device: Option<(u64, u64)>,
    coordinator: &dyn Coordinator,
) -> Result<Result<Vec<Opened>, Failure>> {
    endpoints.ask("close its network", |_, _| Request::Close, coordinator)?;
    let open = |_, _| Request::Open { options: options.clone(), dead_device };
    let opened = endpoints.ask("open the network", open, coordinator).map(|answers| {
        let opened = answers
            .into_iter()
            .filter_map(|answer| if let Answer::Opened(opened) = answer { Some(opened) } else { None });
        Vec::from_iter(opened)
    });
    let own_names = opened.as_ref().map(|opened| Vec::from_iter(opened.iter().map(|opened| opened.name)));
    let mut names = match share(own_names, coordinator)? {
        Ok(names) => names.concat(),
        Err(failure) => return Ok(Err(failure)),
    };
    names.sort_by_key(Name::id);
    if names.iter().any(|name| name.family() != names[0].family()) {
        return Ok(Err(format!("{}: the hosts' addresses are of different kinds", options.providers[0])));
    }
    std::fs::write(DIRECTORY, Vec::from_iter(names.iter().flat_map(|name| name.0)))?;

    let after = |id: EndpointId| names[names.partition_point(|name| name.id() <= id) % names.len()];
    endpoints.tell(|id, _| Request::Connect { next: after(id) });
    let task = format!("exchange a message over {}", options.providers[0]);
    let trial = endpoints.answers(&task, TRIAL_TIMEOUT, coordinator);
    Ok(share(trial.as_ref().map(drop), coordinator)?.and(opened.map_err(|error| error.to_string())))
}

/// Gathers every node's outcome.
fn share<T: Serialize + DeserializeOwned>(
    outcome: Result<T, &anyhow::Error>,
    coordinator: &dyn Coordinator,
) -> Result<Result<Vec<T>, Failure>> {
    coordinator.advance(0);
    let outcome = outcome.map_err(|error| format!("{error:#}"));
    Ok(all_gather(coordinator, &outcome)?.into_iter().collect())
}
