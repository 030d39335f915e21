//! The proxy's settings for the `fabric` resource.

use super::state::Proxy;
use super::uplink::StepCoordinator;
use crate::mpi::PROVIDER_VARIABLE;
use crate::protocol::message::{ProviderInUse, ToLauncher};
use crate::protocol::step::SetUp;
use anyhow::Result;
use ckpt_lib::fabric::{self, FabricConfig, NetworkChoice, NetworkPlan, NetworkRequest};
use ckpt_lib::node::SavedNode;
use std::sync::Arc;

/// Decides between RDMA and TCP. All nodes call this at once.
pub fn plan_network(
    set_up: &SetUp,
    saved: Option<&SavedNode>,
    spans_hosts: bool,
    coordinator: &StepCoordinator,
) -> Result<NetworkPlan> {
    let jobs_own = set_up.world.programs.iter().find_map(|program| program.variable(PROVIDER_VARIABLE));
    let restarts_own = set_up.providers.clone().filter(|_| saved.is_some());
    let request = NetworkRequest {
        choice: set_up.settings.network.unwrap_or(NetworkChoice::Auto),
        providers: restarts_own.or(jobs_own.map(|list| list.to_string_lossy().into_owned())),
        spans_hosts,
        has_stand_in: saved.map(fabric::uses_stand_in).transpose()?,
    };
    NetworkPlan::agree(&request, coordinator)
}

impl Proxy {
    pub fn fabric_config(&self, plan: NetworkPlan) -> FabricConfig {
        let uplink = Arc::clone(&self.uplink);
        FabricConfig {
            node: self.id,
            plan,
            is_interface_named: self.set_up.settings.iface.is_some(),
            stall_timeout: self.set_up.settings.stall_timeout(),
            on_opened: Box::new(move |opened| {
                let provider = ProviderInUse { name: opened.provider.clone(), domain: opened.domain.clone() };
                uplink.send(&ToLauncher::Provider(provider));
            }),
        }
    }
}
