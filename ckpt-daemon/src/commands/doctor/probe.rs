//! `ckpt probe` is the process that the doctor checkpoints and restores.

use anyhow::{Context, Result, ensure};
use ckpt_lib::fabric::{HostRdma, TrialEndpoint};
use ckpt_lib::gpu::{KernelTrial, Vendor};
use ckpt_lib::host::{self, Baseline};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeSet,
    io::{Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
};

/// The words for the make of the host's GPUs.
pub const NVIDIA: &str = "nvidia";
pub const AMD: &str = "amd";

/// Prints `ready TOKEN MEMORY_BYTES GPUS`, and waits for a line on stdin while the token lies unread in a connection.
///
/// Then it reads the token from that connection and from a new one, and prints `alive TOKEN`. If stdin ends first, it
/// exits quietly.
pub fn run() -> Result<u8> {
    let token = hex::encode(ckpt_lib::secret::random::<8>()?);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
    let address = listener.local_addr()?;
    let send_token = || -> Result<(TcpStream, TcpStream)> {
        let mut sender = TcpStream::connect(address).context("cannot connect over loopback")?;
        sender.write_all(token.as_bytes())?;
        let (receiver, _) = listener.accept()?;
        Ok((sender, receiver))
    };
    let checkpointed = send_token()?;
    let gpus = match Vendor::of_this_host() {
        Some(Vendor::Nvidia) => NVIDIA,
        Some(Vendor::Amd) => AMD,
        None => "none",
    };
    println!("ready {token} {} {gpus}", nix::sys::sysinfo::sysinfo()?.ram_total());

    if std::io::stdin().read_line(&mut String::new())? == 0 {
        return Ok(0);
    }
    for (sender, mut receiver) in [checkpointed, send_token()?] {
        drop(sender);
        let mut received = String::new();
        receiver.read_to_string(&mut received).context("a connection did not survive")?;
        ensure!(received == token, "a connection delivered {received:?} in place of {token:?}");
    }
    println!("alive {token}");
    Ok(0)
}

/// Launches a kernel, prints `ready TOKEN`, and waits for a line on stdin. Then it checks the result on the GPU, and
/// prints `alive TOKEN`.
pub fn run_on_gpu() -> Result<u8> {
    let token = hex::encode(ckpt_lib::secret::random::<8>()?);
    let trial = KernelTrial::start()?;
    println!("ready {token}");
    if std::io::stdin().read_line(&mut String::new())? > 0 {
        trial.finish()?;
        println!("alive {token}");
    }
    Ok(0)
}

/// What a host has and lacks.
#[derive(Debug, Serialize, Deserialize)]
pub struct HostFeatures {
    /// The name of each feature that its kernel lacks, and what that costs.
    pub lacking: Vec<(String, String)>,
    pub cpu_features: BTreeSet<String>,
    pub rdma: HostRdma,
    pub has_libfabric: bool,
}

impl HostFeatures {
    pub fn baseline(&self) -> Option<Baseline> {
        Baseline::of_processor(&self.cpu_features)
    }
}

/// Prints `features JSON`, as a proxy would find them.
pub fn report_features() -> Result<u8> {
    ckpt_lib::sandbox::enter()?;
    let lacking = host::lacking_kernel_features().map(|(name, cost)| (name.into(), cost.into())).collect();
    let features = HostFeatures {
        lacking,
        cpu_features: host::cpu_features()?,
        rdma: HostRdma::of_this_host(),
        has_libfabric: TrialEndpoint::finds_libfabric(),
    };
    println!("features {}", serde_json::to_string(&features)?);
    Ok(0)
}
