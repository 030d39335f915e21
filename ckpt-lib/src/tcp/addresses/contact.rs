//! A node's present host, as the other proxies see it.

use crate::sys::net::interfaces::{self, Interface, is_link_local};
use anyhow::{Context, Result};
use ckpt_abi::addresses::common_prefix;
use serde::{Deserialize, Serialize};
use std::{
    cmp::Reverse,
    fs,
    net::{IpAddr, Ipv4Addr},
    os::unix::fs::MetadataExt,
};

/// How other proxies reach this one, and which addresses its host has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contact {
    /// The host's name, which is used only in messages.
    #[serde(rename = "name")]
    pub(super) hostname: String,
    /// The boot ID and network namespace. Two nodes have the same exactly when they share a network stack.
    #[serde(rename = "stack")]
    pub(super) network_stack: String,
    /// All addresses but loopback and link-local ones. The first is the *main* one, which other hosts should use.
    pub(super) interfaces: Vec<Interface>,
    /// The link-local addresses. libfabric uses them on hosts that have no IPv4, but proxies never choose one.
    pub(super) link_local: Vec<IpAddr>,
    /// Whether the main address was named with `-iface` or leads to the launcher. Otherwise it is a guess.
    #[serde(rename = "certain")]
    pub(super) main_is_certain: bool,
    /// The port on which the proxy listens for other proxies.
    pub(in crate::tcp) port: u16,
}

impl Contact {
    /// `towards_launcher` is this host's end of its connection to the launcher.
    pub(in crate::tcp) fn of_this_host(port: u16, towards_launcher: IpAddr, iface: Option<&str>) -> Result<Self> {
        let mut interfaces = interfaces::list().context("cannot list the host's network interfaces")?;
        let link_local = interfaces.extract_if(.., |own| is_link_local(own.ip)).map(|own| own.ip).collect();
        let is_named = |interface: &Interface| iface == Some(&interface.name);
        let faces_launcher = |interface: &Interface| interface.ip == towards_launcher.to_canonical();
        interfaces.sort_by_key(|interface| (!is_named(interface), !faces_launcher(interface), interface.ip.is_ipv6()));
        let boot_id = crate::host::boot_id()?;
        let namespace = fs::metadata("/proc/self/ns/net").context("cannot identify the network namespace")?.ino();
        Ok(Self {
            hostname: nix::unistd::gethostname()?.to_string_lossy().into_owned(),
            network_stack: format!("{boot_id} {namespace}"),
            main_is_certain: interfaces.first().is_some_and(|main| is_named(main) || faces_launcher(main)),
            interfaces,
            link_local,
            port,
        })
    }

    /// The host's name, for messages.
    pub fn host(&self) -> &str {
        &self.hostname
    }

    /// Whether the two nodes share a network stack.
    pub fn is_on_host_of(&self, other: &Self) -> bool {
        self.network_stack == other.network_stack
    }

    pub(super) fn has_address(&self, ip: IpAddr) -> bool {
        self.interfaces.iter().any(|interface| interface.ip == ip)
    }

    /// The address for other hosts to use, of the given family if the host has one.
    pub(in crate::tcp) fn main_address(&self, ipv6: bool) -> IpAddr {
        let of_family = self.interfaces.iter().find(|interface| interface.ip.is_ipv6() == ipv6);
        of_family.or(self.interfaces.first()).map_or(Ipv4Addr::LOCALHOST.into(), |interface| interface.ip)
    }

    /// The addresses at which to try this proxy from `caller`'s host, the likeliest first.
    pub fn addresses_from(&self, caller: &Self) -> Vec<IpAddr> {
        if self.is_on_host_of(caller) {
            return vec![Ipv4Addr::LOCALHOST.into()];
        }
        let mut addresses: Vec<_> = self.interfaces.iter().map(|interface| interface.ip).collect();
        // An address that both hosts have, such as a container bridge's, would lead back to the caller.
        addresses.retain(|&ip| !caller.has_address(ip));
        let main = addresses.first().copied();
        let on_callers_subnet = |ip| caller.interfaces.iter().any(|interface| interface.subnet_contains(ip));
        addresses.sort_by_key(|&ip| (Some(ip) != main, !on_callers_subnet(ip)));
        addresses
    }
}

/// Where a host's main address is only a guess, replaces it by the address that is nearest to one known to work.
///
/// That is needed on the launcher's own host, whose proxy talks to the launcher over loopback.
pub fn choose_main_addresses(contacts: &mut [Option<Contact>]) {
    let Some(certain) = contacts.iter().flatten().find(|contact| contact.main_is_certain) else { return };
    let working = certain.interfaces[0].ip;
    for contact in contacts.iter_mut().flatten().filter(|contact| !contact.main_is_certain) {
        contact.interfaces.sort_by_key(|interface| Reverse(common_prefix(interface.ip, working)));
    }
}
