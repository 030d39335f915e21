//! What a round keeps of the command that has asked for a move.

use crate::{
    protocol::command::MoveOrder,
    supervisor::{
        action::CommandId,
        context::Context,
        notice::{FailureReason, MoveFailure, Notice, Reply},
    },
};
use ckpt_abi::message::NodeId;

/// The move under way.
#[derive(Clone, Debug)]
pub struct ActiveMove {
    pub command: CommandId,
    pub order: MoveOrder,
    pub nodes: Vec<NodeId>,
    /// The new proxies have taken the place of the old.
    pub has_switched: bool,
}

impl ActiveMove {
    pub fn report_failure(&self, reason: FailureReason, context: &mut Context) {
        let failure = MoveFailure { order: self.order.clone(), reason, has_switched: self.has_switched };
        context.notify(Notice::MoveFailed(failure.clone()));
        context.reply(self.command, Reply::MoveFailed(failure));
    }
}
