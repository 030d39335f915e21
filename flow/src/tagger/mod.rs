//! The tagger: a BPF program on a network interface's way out, which writes tags into destination MAC addresses.
//!
//! It needs no daemon. The kernel keeps the program and its map for as long as the filter is on the interface.

mod assembler;
mod filter;
mod program;
#[allow(unsafe_code)]
mod sys;

use anyhow::{Context, Result, bail, ensure};
use nix::{
    ifaddrs::getifaddrs,
    sys::resource::{RLIM_INFINITY, Resource, setrlimit},
    sys::socket::LinkAddr,
};
use std::{io, os::fd::AsFd};

/// Puts a tagger on `interface`, in place of any that is there.
pub fn install(interface: &str) -> Result<()> {
    let link = link_called(interface)?;
    ensure!(
        link.hatype() == libc::ARPHRD_ETHER,
        "{interface} is no Ethernet interface, so its packets have no MAC address to hold a tag"
    );
    // Kernels before 5.11 count a map as locked memory. Without root this fails, as the next call does.
    let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
    let map = sys::create_lru_map(program::KEY_BYTES, program::VALUE_BYTES, program::MAX_CONNECTIONS);
    let map = explain(map, "make the tagger's BPF map")?;
    let program = explain(sys::load_classifier(&program::assemble(map.as_fd())), "load the tagger's BPF program")?;
    explain(filter::attach(link.ifindex(), program.as_fd()), "attach the tagger").with_context(|| {
        format!("{interface} is as it was. A tagger needs the modules sch_ingress and cls_bpf, and no `ingress` qdisc")
    })
}

/// Takes the tagger off `interface`. Returns whether there was one.
pub fn remove(interface: &str) -> Result<bool> {
    let index = link_called(interface)?.ifindex();
    let is_attached = explain(filter::is_attached(index), "list the interface's filters")?;
    if is_attached {
        explain(filter::detach(index), "remove the tagger")?;
    }
    Ok(is_attached)
}

/// Whether there is a tagger on `interface`, or on any if none is named. This needs no root.
pub fn is_installed(interface: Option<&str>) -> bool {
    let mut wanted = links().into_iter().filter(|(name, _)| interface.is_none_or(|interface| interface == name));
    wanted.any(|(_, link)| filter::is_attached(link.ifindex()).unwrap_or(false))
}

fn links() -> Vec<(String, LinkAddr)> {
    let addresses = getifaddrs().into_iter().flatten();
    addresses.filter_map(|entry| Some((entry.interface_name, *entry.address?.as_link_addr()?))).collect()
}

fn link_called(interface: &str) -> Result<LinkAddr> {
    let links = links();
    if let Some((_, link)) = links.iter().find(|(name, _)| name == interface) {
        return Ok(*link);
    }
    let names: Vec<_> = links.into_iter().map(|(name, _)| name).collect();
    bail!("this host has no interface {interface:?}; it has {}", names.join(", "))
}

fn explain<T>(result: io::Result<T>, action: &str) -> Result<T> {
    match result {
        Err(error) if error.raw_os_error() == Some(libc::EPERM) => bail!("only root may {action}; nothing is changed"),
        other => other.with_context(|| format!("cannot {action}")),
    }
}
