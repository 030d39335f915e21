//! Decides between RDMA and TCP. Every node comes to the same decision.

use super::host::HostRdma;
use crate::coordinator::{Coordinator, all_gather};
use anyhow::{Result, bail};
use ckpt_abi::fabric::TCP;
pub use ckpt_format::job::NetworkChoice;

/// The RDMA providers that the user may name. The stand-in needs tags of 60 bits, which rules out cxi.
pub const RDMA_PROVIDERS: [&str; 4] = ["verbs", "verbs;ofi_rxm", "efa", "psm3"];

/// What a launch or a restart asks for.
#[derive(Clone, Debug)]
pub struct NetworkRequest {
    pub choice: NetworkChoice,
    /// The value of `FI_PROVIDER`.
    pub providers: Option<String>,
    pub spans_hosts: bool,
    /// At a restart, whether the saved ranks have the stand-in.
    pub has_stand_in: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NetworkPlan {
    /// The providers to try, in order. With none, the job does without the stand-in.
    pub providers: Vec<String>,
    /// Why the job does not use the RDMA that the user may expect.
    notice: Option<String>,
}

impl NetworkPlan {
    /// All nodes call this at once.
    pub fn agree(request: &NetworkRequest, coordinator: &dyn Coordinator) -> Result<Self> {
        let hosts =
            if request.depends_on_hosts() { all_gather(coordinator, &HostRdma::of_this_host())? } else { Vec::new() };
        let plan = request.plan(&hosts)?;
        if let Some(notice) = &plan.notice {
            coordinator.notify(notice.clone());
        }
        Ok(plan)
    }

    pub fn uses_stand_in(&self) -> bool {
        !self.providers.is_empty()
    }
}

impl NetworkRequest {
    fn depends_on_hosts(&self) -> bool {
        self.has_stand_in.unwrap_or(self.spans_hosts || self.choice == NetworkChoice::Rdma)
            && self.choice != NetworkChoice::Tcp
    }

    fn plan(&self, hosts: &[HostRdma]) -> Result<NetworkPlan> {
        let list = self.providers.as_deref().unwrap_or_default().trim();
        let words =
            Vec::from_iter(list.trim_start_matches('^').split(',').map(str::trim).filter(|word| !word.is_empty()));
        let (named, unwanted) = if list.starts_with('^') { (&[][..], &words[..]) } else { (&words[..], &[][..]) };
        let named_rdma = Vec::from_iter(named.iter().copied().filter(|word| RDMA_PROVIDERS.contains(word)));
        let tcp = named.iter().copied().find(|word| word.starts_with(TCP)).unwrap_or(TCP);
        let insists = self.choice == NetworkChoice::Rdma;
        let over_tcp = |notice| {
            let needs_stand_in = self.has_stand_in.unwrap_or(insists);
            Ok(NetworkPlan { providers: Vec::from_iter(needs_stand_in.then(|| tcp.to_owned())), notice })
        };

        if self.has_stand_in == Some(false) {
            return over_tcp(insists.then(|| "the job was launched without RDMA, so it stays on TCP".into()));
        }
        // This provider is so quick that the stand-in's own cost can be measured over it.
        if insists && !self.spans_hosts && named == ["shm"] {
            return Ok(NetworkPlan { providers: vec!["shm".into()], notice: None });
        }
        if !self.depends_on_hosts() || (named_rdma.is_empty() && named.iter().any(|word| word.starts_with(TCP))) {
            return over_tcp(None);
        }
        if let Some((host, obstacle)) = hosts.iter().find_map(|host| Some((&host.host, host.obstacle.as_ref()?))) {
            if insists && named_rdma.is_empty() {
                bail!("--ckpoint-network is rdma, but {host} {obstacle}. Mend that, or give --ckpoint-network auto");
            }
            if !insists {
                let is_expected = !named_rdma.is_empty() || hosts.iter().any(|host| !host.devices.is_empty());
                return over_tcp(
                    is_expected.then(|| format!("ranks talk over TCP and not RDMA, since {host} {obstacle}")),
                );
            }
        }
        let suitable = hosts.iter().take(1).flat_map(|host| &host.providers).map(String::as_str);
        let suitable =
            suitable.filter(|name| !unwanted.contains(name) && !named_rdma.iter().any(|word| word.starts_with(name)));
        let providers = named_rdma.iter().copied().chain(suitable).chain([tcp]).map(String::from).collect();
        Ok(NetworkPlan { providers, notice: None })
    }
}

#[cfg(test)]
mod tests {
    use super::{NetworkChoice::*, *};

    fn host(name: &str, has_device: bool) -> HostRdma {
        HostRdma {
            host: name.into(),
            devices: Vec::from_iter(has_device.then(|| "mlx5_0".into())),
            providers: vec!["verbs".into()],
            obstacle: (!has_device).then(|| "has no RDMA device".into()),
        }
    }

    fn plan(
        choice: NetworkChoice,
        providers: &str,
        has_stand_in: Option<bool>,
        devices: [bool; 2],
    ) -> Result<NetworkPlan> {
        let request = NetworkRequest { choice, providers: Some(providers.into()), spans_hosts: true, has_stand_in };
        request.plan(&[host("a", devices[0]), host("b", devices[1])])
    }

    #[test]
    fn providers_follow_the_choice_the_variable_and_the_hosts() {
        const ALL: [bool; 2] = [true; 2];
        const NONE: [bool; 2] = [false; 2];
        for (choice, variable, has_stand_in, devices, providers, has_notice) in [
            (Auto, "", None, ALL, "verbs,tcp", false),
            (Auto, "", None, NONE, "", false),
            (Auto, "", None, [true, false], "", true),
            (Auto, "verbs", None, ALL, "verbs,tcp", false),
            (Auto, "verbs", None, NONE, "", true),
            (Auto, " psm3, shm", None, ALL, "psm3,verbs,tcp", false),
            (Auto, "^verbs", None, ALL, "tcp", false),
            (Auto, "tcp", None, ALL, "", false),
            (Tcp, "verbs", None, ALL, "", false),
            (Rdma, "tcp;ofi_rxm", None, NONE, "tcp;ofi_rxm", false),
            (Auto, "", Some(true), NONE, "tcp", false),
            (Auto, "", Some(true), ALL, "verbs,tcp", false),
            (Tcp, "", Some(true), ALL, "tcp", false),
            (Auto, "", Some(false), ALL, "", false),
            (Rdma, "", Some(false), ALL, "", true),
        ] {
            let plan = plan(choice, variable, has_stand_in, devices).unwrap();
            let found = (plan.providers.join(","), plan.notice.is_some());
            assert_eq!(found, (providers.into(), has_notice), "{choice:?} {variable:?} {has_stand_in:?} {devices:?}");
        }
    }

    #[test]
    fn a_job_that_insists_on_rdma_is_refused_with_the_host_that_lacks_it() {
        for has_stand_in in [None, Some(true)] {
            let message = plan(Rdma, "", has_stand_in, [true, false]).unwrap_err().to_string();
            assert!(
                message.contains("b has no RDMA device") && message.contains("--ckpoint-network auto"),
                "{message}"
            );
        }
    }

    #[test]
    fn a_job_on_one_host_does_without_rdma() {
        let request = NetworkRequest { choice: Auto, providers: None, spans_hosts: false, has_stand_in: None };
        assert_eq!(request.plan(&[]).unwrap(), NetworkPlan::default());
    }
}
