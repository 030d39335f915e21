//! A session's part of `ckpt status`.

use super::{Session, SessionPhase};
use crate::supervisor::{
    context::Context,
    notice::{JobStage, JobStatus, NodeReport},
};
use ckpt_abi::message::NodeId;

impl Session {
    pub fn fill_status(&self, status: &mut JobStatus, context: &Context) {
        let now = context.now();
        status.command = self.state.job.command_line();
        status.provider.clone_from(&self.provider);
        status.phase = self.rounds.phase();
        status.moving = self.move_status();
        status.stage = match self.phase {
            _ if self.end.is_some() => JobStage::Ending,
            SessionPhase::Starting(_) if context.history.latest.is_some() => JobStage::Restarting,
            SessionPhase::Starting(_) => JobStage::Starting,
            _ if status.moving.is_some() => JobStage::Moving,
            _ if status.phase.is_some() => JobStage::Checkpointing,
            _ => JobStage::Running,
        };
        status.nodes = (0..self.state.job.world.nodes.len() as NodeId).map(|node| self.node_report(node)).collect();
        status.until_next_checkpoint = self.next_round_due(context).map(|due| due.saturating_duration_since(now));
        if self.has_started {
            status.work_at_risk = now - context.history.saved_at;
        }
    }

    fn node_report(&self, node: NodeId) -> NodeReport {
        let host = self.state.hosts.get(&node).map(|host| &host.name);
        let first_host = &self.state.job.world.nodes[node as usize].host;
        NodeReport {
            host: host.unwrap_or(first_host).clone(),
            living_ranks: self.state.living_ranks_of(node),
            lost: host.is_none(),
        }
    }
}
