//! The end of a session: the proxies are told to end, and are waited for until no rank can be running.

use super::{Session, SessionEnd, SessionPhase, SessionResult, ranks::LAST_OUTPUT};
use crate::supervisor::{
    action::ProxyAction,
    context::{Context, Interrupts},
    notice::Notice,
    problem::Fault,
};
use std::time::{Duration, Instant};

/// A shorter wait is not worth a notice.
const FENCE_NOTICE_AFTER: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Dismissal {
    began: Instant,
    /// No connection is open any more, and the starters are being waited for.
    has_released_starters: bool,
    /// When to say that a fence is being waited for, unless that has been said.
    notice_at: Option<Instant>,
}

impl Session {
    pub(super) fn begin_dismissal(&mut self, context: &mut Context) {
        self.proxies.dismiss(context);
        let began = context.now();
        let notice_at = Some(began + FENCE_NOTICE_AFTER);
        self.phase = SessionPhase::Dismissing(Dismissal { began, has_released_starters: false, notice_at });
    }

    /// A starter whose proxies have ended gets the heartbeat time to follow them.
    pub(super) fn tick_dismissal(&mut self, context: &mut Context) {
        let SessionPhase::Dismissing(dismissal) = &self.phase else { return };
        if dismissal.has_released_starters {
            let is_overdue = context.now() - dismissal.began >= self.state.settings.heartbeat();
            self.proxies.kill_stuck_starters(is_overdue, context);
        }
    }

    pub(super) fn advance_dismissal(&mut self, context: &mut Context) -> Option<SessionResult> {
        let SessionPhase::Dismissing(dismissal) = &mut self.phase else { return None };
        let are_closed = !self.proxies.has_open_connections();
        if are_closed && !dismissal.has_released_starters {
            dismissal.has_released_starters = true;
            context.proxy(ProxyAction::ReleaseSrun);
            self.proxies.kill_stuck_starters(false, context);
        }
        let settings = &self.state.settings;
        let timeout = match context.interrupts {
            Interrupts::None => settings.stall_timeout().max(settings.heartbeat() * 2),
            Interrupts::Once | Interrupts::Insisted => LAST_OUTPUT,
        };
        let is_overdue = context.now() - dismissal.began >= timeout;
        if !(is_overdue || (are_closed && self.proxies.have_starters_ended())) {
            return None;
        }
        let remaining = self.proxies.hosts_not_fenced(context);
        if !is_overdue && !remaining.is_empty() {
            if let SessionPhase::Dismissing(dismissal) = &mut self.phase
                && dismissal.notice_at.take_if(|at| *at <= context.now()).is_some()
            {
                context.notify(Notice::WaitingForFence(remaining));
            }
            return None;
        }
        self.conclude(remaining, context)
    }

    /// Whether another session may start the same ranks again.
    pub(super) fn may_be_followed(&self, context: &Context) -> bool {
        let is_allowed = match &self.end {
            Some(SessionEnd::Damaged(..)) => true,
            Some(SessionEnd::Failed(fault)) => {
                // A host that was tried again and has failed is not counted either.
                let may_be_failed_retry = self.is_recovery && matches!(fault, Fault::Startup { .. });
                context.has_restarts_left() || fault.is_recovered_uncounted() || may_be_failed_retry
            }
            _ => false,
        };
        is_allowed && context.may_start_session()
    }

    fn conclude(&mut self, remaining_hosts: Vec<String>, context: &mut Context) -> Option<SessionResult> {
        // No starter may outlast a dismissal that is overdue.
        context.proxy(ProxyAction::ReleaseSrun);
        self.proxies.kill_stuck_starters(true, context);
        if !remaining_hosts.is_empty() {
            self.rule_out_another_session(remaining_hosts, context);
        }
        self.drop_round(context);
        let has_stopped = matches!(self.end, Some(SessionEnd::Stopped { .. }));
        if self.output_options.print_exit_codes && self.has_started && !has_stopped {
            context.notify(self.exit_codes());
        }
        let mut end = self.end.clone()?;
        if let SessionEnd::Failed(Fault::Startup { refused, .. }) = &mut end {
            *refused = !self.proxies.has_lost_a_connected_proxy();
        }
        let lost_hosts =
            self.proxies.lost_nodes().chain(self.unfit.iter().copied()).map(|node| self.proxies.host(node)).collect();
        Some(SessionResult { end, lost_hosts, moves: std::mem::take(&mut self.moves) })
    }

    /// Ranks that may still be running must not be started a second time.
    fn rule_out_another_session(&mut self, hosts: Vec<String>, context: &mut Context) {
        let fault = match self.end.clone() {
            Some(SessionEnd::Failed(fault)) => Some(fault),
            Some(SessionEnd::Damaged(_, problems)) => Some(Fault::Startup { problems, refused: true }),
            _ => None,
        };
        if let Some(fault) = &fault {
            self.end = Some(SessionEnd::Exit(fault.exit_status()));
        }
        context.notify(Notice::ProxiesRemain { hosts, fault });
    }

    fn exit_codes(&self) -> Notice {
        Notice::ExitCodes(self.state.exits.by_node(&self.state.job.world))
    }
}
