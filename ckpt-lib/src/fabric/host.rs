//! What a host has for RDMA.

use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};
use std::fs;
use std::path::{Path, PathBuf};

const DEVICES: &str = "/sys/class/infiniband";
/// Messages are pinned while they travel, so with a lower limit a job would fail later on.
const LEAST_LOCKED_BYTES: u64 = 1 << 30;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostRdma {
    pub host: String,
    /// The names of its devices, usable or not.
    pub devices: Vec<String>,
    /// The providers that suit them, the best first.
    pub providers: Vec<String>,
    /// Why a job cannot use RDMA here.
    pub obstacle: Option<String>,
}

impl HostRdma {
    pub fn of_this_host() -> Self {
        let devices = children(DEVICES.as_ref());
        let drivers =
            Vec::from_iter(devices.iter().filter_map(|device| fs::read_link(device.join("device/driver")).ok()));
        let has_driver = |name: &str| drivers.iter().any(|driver| driver.ends_with(name));
        let providers =
            [("efa", has_driver("efa")), ("verbs", true), ("psm3", has_driver("ice") || has_driver("hfi1"))];
        Self {
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into(),
            devices: devices.iter().filter_map(|device| Some(device.file_name()?.to_str()?.to_owned())).collect(),
            providers: providers.iter().filter(|(_, suits)| *suits).map(|(name, _)| (*name).to_owned()).collect(),
            obstacle: obstacle(&devices).map(String::from),
        }
    }
}

fn obstacle(devices: &[PathBuf]) -> Option<&'static str> {
    let is_active = |port: PathBuf| fs::read_to_string(port.join("state")).is_ok_and(|state| state.contains("ACTIVE"));
    let is_usable = |node: &PathBuf| {
        node.to_string_lossy().contains("uverbs") && access(node, AccessFlags::R_OK | AccessFlags::W_OK).is_ok()
    };
    if devices.is_empty() {
        Some(if Path::new("/sys/class/cxi").exists() {
            "has Slingshot, which ckpt cannot use"
        } else {
            "has no RDMA device"
        })
    } else if !ports().any(is_active) {
        Some("has no RDMA port that is up")
    } else if !children("/dev/infiniband".as_ref()).iter().any(is_usable) {
        Some("does not let this user open /dev/infiniband/uverbs*")
    } else if getrlimit(Resource::RLIMIT_MEMLOCK).is_ok_and(|(_, hard)| hard < LEAST_LOCKED_BYTES) {
        Some("lets a process lock less than 1 GiB of memory (ulimit -Hl)")
    } else {
        None
    }
}

/// How many packets this host's RDMA devices have sent, by their own counters.
pub fn sent_packets() -> u64 {
    // Soft-RoCE, efa and InfiniBand each have a name of their own for it.
    const COUNTERS: [&str; 3] = ["hw_counters/sent_pkts", "hw_counters/tx_pkts", "counters/port_xmit_packets"];
    let read = |path: PathBuf| fs::read_to_string(path).ok()?.trim().parse::<u64>().ok();
    ports().filter_map(|port| COUNTERS.iter().find_map(|name| read(port.join(name)))).sum()
}

fn ports() -> impl Iterator<Item = PathBuf> {
    children(DEVICES.as_ref()).into_iter().flat_map(|device| children(&device.join("ports")))
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()));
    paths.sort();
    paths
}
