//! The proxy's part in `--flow-tags`. For a job without them, each of these steps does nothing.

use super::state::Proxy;
use crate::{job::flow_tags, protocol::message::ToLauncher};
use anyhow::{Context, Result};
use ckpt_abi::flow::Primitive;
use ckpt_lib::{embedded, traffic_class};
use std::path::Path;

impl Proxy {
    /// Puts what this proxy sends to others into the class for checkpoints, and says so if this host has no tagger.
    pub(super) fn set_up_flow_tags(&self) {
        let world = &self.set_up.world;
        if !flow_tags::are_on(world) {
            return;
        }
        traffic_class::set(Primitive::Checkpoint.traffic_class());
        if world.nodes.len() > 1 && !ckpt_flow::tagger::is_installed(self.set_up.settings.iface.as_deref()) {
            self.uplink.send(&ToLauncher::Notice(
                "no tagger is installed, so packets carry only the MPI primitive, in their DSCP bits. \
                 For whole tags, root runs `ckpt flow tagger install IFACE` on each host"
                    .into(),
            ));
        }
    }

    /// Says that tags will not show, for a job whose messages may go over RDMA.
    pub(super) fn warn_of_flow_tags_over_rdma(&self) {
        if flow_tags::are_on(&self.set_up.world) {
            let text = "--flow-tags marks only TCP, and this job's MPI library may use RDMA; \
                        to have its messages tagged, launch it with --ckpoint-network tcp";
            self.uplink.send(&ToLauncher::Notice(text.into()));
        }
    }

    /// Puts the library into a new job's scratch folder, where the job root finds it.
    pub(super) fn install_flow_tags(&self, scratch: &Path) -> Result<()> {
        if !flow_tags::are_on(&self.set_up.world) {
            return Ok(());
        }
        let installed = embedded::install_flow_tags(scratch, &self.secret.derive("flow tags"));
        installed.with_context(|| format!("cannot write to {}", scratch.display()))
    }
}
