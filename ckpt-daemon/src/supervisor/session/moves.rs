//! Runs `ckpt move`: when one begins, the proxies that it starts and ends, and what the user is told.

use super::{Session, SessionPhase, active_move::ActiveMove, rounds::ActiveRound, startup::set_up_step};
use crate::{
    job::Host,
    protocol::{
        command::{MoveOrder, MoveStatus},
        message::ToProxy,
        step::{Arrive, Prepare, SetUp, Step},
    },
    supervisor::{
        action::{ProxyAction, ProxyLaunch},
        context::Context,
        notice::{FailureReason, MoveSummary, Notice, Reply},
        problem::Problem,
        requests::CheckpointRequest,
        round::{
            Input,
            moving::{MoveAction, NewProxies},
        },
    },
};
use ckpt_abi::message::NodeId;
use std::collections::BTreeSet;

impl Session {
    /// A move waits for the round under way, and for a checkpoint that is due. Later ones wait for the move.
    pub(super) fn begin_move_if_asked(&mut self, context: &mut Context) {
        while self.rounds.current.is_none()
            && let Some((command, order)) = context.requests.moves.pop_front()
        {
            let nodes = self.nodes_on(&order.from);
            let moving = ActiveMove { command, order, nodes, has_switched: false };
            match self.refusal_of(&moving, context) {
                Some(problem) => {
                    let problems = self.proxies.locate(vec![(None, problem)]);
                    moving.report_failure(FailureReason::Problems { problems, job_goes_on: true }, context);
                }
                None => self.ask_for_attempt(CheckpointRequest::default(), Some(moving), context),
            }
        }
    }

    fn refusal_of(&self, moving: &ActiveMove, context: &Context) -> Option<Problem> {
        if context.requests.is_trying_to_stop() {
            Some(Problem::StopComesFirst)
        } else if moving.nodes.is_empty() {
            let hosts: BTreeSet<_> = self.state.hosts.values().map(|host| host.name.clone()).collect();
            Some(Problem::NotAHostOfTheJob(hosts.into_iter().collect()))
        } else {
            (moving.order.from == moving.order.to).then_some(Problem::MoveToSameHost)
        }
    }

    fn nodes_on(&self, name: &str) -> Vec<NodeId> {
        self.state.hosts.iter().filter(|(_, host)| host.name == name).map(|(&node, _)| node).collect()
    }

    fn active_move(&self) -> Option<&ActiveMove> {
        self.rounds.current.as_ref()?.moving.as_ref()
    }

    /// Returns `None` if the nodes that were to move have been lost.
    fn new_host(&self, moving: &ActiveMove) -> Option<Host> {
        let MoveOrder { to, user, .. } = &moving.order;
        let old = moving.nodes.iter().find_map(|node| self.state.hosts.get(node))?;
        let in_use = self.state.hosts.values().find(|host| host.name == *to).cloned();
        Some(in_use.unwrap_or_else(|| Host {
            name: to.clone(),
            slots: old.slots,
            user: user.clone().or(old.user.clone()),
        }))
    }

    pub(super) fn start_new_proxies(&mut self, context: &mut Context) -> NewProxies {
        let Some(moving) = self.active_move().cloned() else { return NewProxies::new() };
        let Some(host) = self.new_host(&moving) else { return NewProxies::new() };
        let new_proxies: NewProxies =
            moving.nodes.iter().map(|&node| (node, self.proxies.add_spare(&host, context.now()))).collect();
        context.proxy(ProxyAction::StartMore(Box::new(ProxyLaunch {
            session: self.id,
            hosts: new_proxies.values().map(|&spare| (spare, host.clone())).collect(),
            suspect_hosts: BTreeSet::new(),
            settings: self.state.settings.clone(),
            sandbox: true,
            folders: context.folders.clone(),
        })));
        let world = ToProxy::World(Box::new(self.state.job.world.clone()));
        self.proxies.send(new_proxies.values().copied().collect(), world, context);

        let weight_of = |nodes: &[NodeId]| nodes.iter().map(|&node| self.state.weight_of(node)).sum::<u32>();
        let mut ranks_before = weight_of(&self.nodes_on(&host.name));
        let ranks_on_host = ranks_before + weight_of(&moving.nodes);
        for (&node, &spare) in &new_proxies {
            let set_up = set_up_step(&self.state, node, ranks_before, ranks_on_host, context);
            let step = Step::SetUp(Box::new(SetUp { is_arriving: true, ..set_up }));
            self.proxies.send(vec![spare], ToProxy::Step(step), context);
            ranks_before += self.state.weight_of(node);
        }
        new_proxies
    }

    pub(super) fn carry_out_move(&mut self, action: MoveAction, context: &mut Context) {
        let Some(ActiveRound { moving: Some(moving), open: Some(open), .. }) = &mut self.rounds.current else { return };
        let attempt = open.begun.attempt;
        match action {
            MoveAction::Step(nodes, step) => {
                tracing::debug!("move: {:?}", step.kind());
                self.proxies.send(nodes, ToProxy::Step(step), context);
            }
            MoveAction::Prepare => {
                self.send_prepare(Prepare { attempt, base: None, stop: false, is_move: true }, context)
            }
            MoveAction::Arrive(spare, image) => {
                tracing::debug!("move: Arrive");
                let accepted = context.request.accepted.iter().chain(moving.order.accepted.iter()).collect();
                let step = Arrive { image, accepted, label: context.label(self.id) };
                self.proxies.send(vec![spare], ToProxy::Step(step.into()), context);
            }
            MoveAction::DismissNew(new_proxies) => {
                new_proxies.into_values().for_each(|spare| self.proxies.dismiss_spare(spare, context));
            }
            MoveAction::Replace(new_proxies) => {
                moving.has_switched = true;
                let moving = moving.clone();
                self.replace_proxies(&moving, new_proxies, context);
            }
        }
    }

    fn replace_proxies(&mut self, moving: &ActiveMove, new_proxies: NewProxies, context: &mut Context) {
        let Some(host) = self.new_host(moving) else { return };
        for (node, spare) in new_proxies {
            self.proxies.replace(node, spare, context);
            self.state.hosts.insert(node, host.clone());
        }
        self.moves.push((moving.order.from.clone(), host));
        if self.state.job.world.shield_sigterm {
            context.proxy(ProxyAction::GuardSrun);
        }
    }

    /// Calls the move under way off, if there is one and it is not too late.
    pub(super) fn cancel_move(&mut self, problem: Problem, context: &mut Context) {
        if self.active_move().is_none() || !matches!(self.phase, SessionPhase::Running) {
            return;
        }
        match self.rounds.round() {
            Some(_) => self.on_round_input(Input::Cancel(problem), context),
            None => self.fail_unopened_round(problem, context),
        }
    }

    /// A move that has yet to take its first step may be about a node that has just been lost.
    pub(super) fn cancel_unopened_move(&mut self, problem: Problem, context: &mut Context) {
        if self.rounds.round().is_none() {
            self.cancel_move(problem, context);
        }
    }

    pub(super) fn report_move(&self, round: &ActiveRound, context: &mut Context) {
        let (Some(moving), Some(open)) = (&round.moving, &round.open) else { return };
        let (copied_bytes, pause) = open.machine.move_costs();
        let mut ranks = Vec::from_iter(moving.nodes.iter().flat_map(|&node| self.state.living_ranks_of(node)));
        ranks.sort_unstable();
        let total = context.now() - round.began;
        let summary = MoveSummary { order: moving.order.clone(), ranks, copied_bytes, pause, total };
        context.notify(Notice::Moved(summary.clone()));
        context.reply(moving.command, Reply::Moved(summary));
    }

    pub(super) fn move_status(&self) -> Option<MoveStatus> {
        let ActiveMove { order, nodes, .. } = self.active_move()?;
        let copied_bytes = nodes.iter().filter_map(|node| self.progress.get(node)).map(|progress| progress.bytes).sum();
        Some(MoveStatus { from: order.from.clone(), to: order.to.clone(), copied_bytes })
    }
}
