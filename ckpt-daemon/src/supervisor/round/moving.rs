//! The phases in which a move differs from a checkpoint.
//!
//! The old host's proxies are the job's until every new one has restored its node. From then on only the new ones are.
//! Each is thawed only by a step, and no node's two proxies both get one. So two copies of a rank never run.

use super::{Action, Phase, Round, RoundConfig};
use crate::protocol::step::{self, Step, StepAnswer};
use crate::supervisor::{barrier::StepBarrier, problem::Problem};
use ckpt_abi::message::NodeId;
use ckpt_lib::resource::MoveRole;
use ckpt_storage::NodeImage;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

/// For each node that moves, the number of its proxy on the new host.
pub type NewProxies = BTreeMap<NodeId, NodeId>;

#[derive(Clone, Debug)]
pub enum MoveAction {
    /// Send this step to these proxies.
    Step(Vec<NodeId>, Step),
    /// Send `Prepare` to every living node.
    Prepare,
    /// Send `Arrive` with this image to this new proxy.
    Arrive(NodeId, NodeImage),
    /// The move has failed, and the new proxies are to end.
    DismissNew(NewProxies),
    /// The new proxies take the place of the old ones, which are to end.
    Replace(NewProxies),
}

#[derive(Debug, Default)]
pub struct MoveState {
    /// This is emptied once the new proxies have been dismissed, or have replaced the old.
    new_proxies: NewProxies,
    images: BTreeMap<NodeId, NodeImage>,
    copied_bytes: u64,
    /// Since when a rank's critical section has been holding the pause off.
    held_since: Option<Instant>,
}

impl MoveState {
    pub(super) fn note_answer(&mut self, node: NodeId, answer: &StepAnswer) {
        match answer {
            StepAnswer::CopyAhead(bytes) => self.copied_bytes += bytes,
            StepAnswer::HandOver(Some(image)) => drop(self.images.insert(node, image.clone())),
            _ => {}
        }
    }
}

impl Round {
    /// The caller has started the new proxies, and has sent each its `SetUp`.
    pub fn for_move(living: BTreeSet<NodeId>, new_proxies: NewProxies, config: RoundConfig, now: Instant) -> Self {
        Self {
            phase: Phase::SetUpNewHost,
            barrier: StepBarrier::new(new_proxies.values().copied(), config.stall_timeout, now),
            moving: Some(MoveState { new_proxies, ..MoveState::default() }),
            ..Self::new(living, config, now)
        }
    }

    /// How many bytes a move has sent while the job ran, and for how long it has then held the job up.
    pub fn move_costs(&self) -> (u64, Duration) {
        (self.moving.as_ref().map_or(0, |moving| moving.copied_bytes), self.images.pause)
    }

    pub(super) fn awaits_new_host(&self, proxy: NodeId) -> bool {
        self.moving.as_ref().is_some_and(|moving| moving.new_proxies.values().any(|&new| new == proxy))
    }

    /// Nothing waits for a new host that has failed, as it may never answer.
    pub(super) fn give_up_new_host_if_failed(&mut self, now: Instant) {
        let has_failed = !self.problems.is_empty() || self.has_broken_the_job();
        let Some(moving) = self.moving.as_mut().filter(|moving| has_failed && !moving.new_proxies.is_empty()) else {
            return;
        };
        let new_proxies = std::mem::take(&mut moving.new_proxies);
        for &proxy in new_proxies.values() {
            self.barrier.arrive(proxy, now);
        }
        self.actions.push(Action::Move(MoveAction::DismissNew(new_proxies)));
    }

    /// A move that a rank has held off keeps what it has copied, and asks for the pause again at the next tick.
    pub(super) fn is_about_to_retry(&self) -> bool {
        let has_new_host = self.moving.as_ref().is_some_and(|moving| !moving.new_proxies.is_empty());
        has_new_host && self.held.is_some() && self.phase == Phase::Resume && self.problems.is_empty()
    }

    pub(super) fn retry_move(&mut self, now: Instant) {
        let (Some(moving), Some(rank)) = (&mut self.moving, self.held.take()) else { return };
        let timeout = self.config.stall_timeout;
        if now - *moving.held_since.get_or_insert(now) >= timeout {
            return self.fail((None, Problem::HeldOff(rank, timeout)));
        }
        self.called_off = false;
        self.resumed = false;
        self.images.pause = Duration::ZERO;
        self.enter(Phase::CopyAhead, now);
    }

    /// Begins the phase if a move has its own steps for it, and then returns the proxies that must answer.
    pub(super) fn enter_move_phase(&mut self) -> Option<Vec<NodeId>> {
        let moving = self.moving.as_mut()?;
        let all = Vec::from_iter(self.living.iter().copied());
        let leaving = Vec::from_iter(moving.new_proxies.keys().copied());
        let arriving = Vec::from_iter(moving.new_proxies.values().copied());
        let (actions, asked) = match self.phase {
            Phase::Introduce => {
                let staying = all.iter().copied().filter(|node| !moving.new_proxies.contains_key(node)).collect();
                let asked = [all, arriving.clone()].concat();
                // The marker itself names the messages of the pause.
                let tag = self.config.marker.map(|byte| !byte);
                let roles =
                    [(leaving, MoveRole::Leaving), (staying, MoveRole::Staying), (arriving, MoveRole::Arriving)];
                (roles.map(|(nodes, role)| MoveAction::Step(nodes, step::Introduce { role, tag }.into())).into(), asked)
            }
            Phase::CopyAhead => (vec![MoveAction::Step(leaving.clone(), step::CopyAhead.into())], leaving),
            Phase::Prepare => (vec![MoveAction::Prepare], all),
            Phase::Dump => (vec![MoveAction::Step(all.clone(), step::HandOver.into())], all),
            Phase::Arrive => {
                let image_of = |node| moving.images.get(node).cloned().unwrap_or_default();
                (
                    moving.new_proxies.iter().map(|(node, &new)| MoveAction::Arrive(new, image_of(node))).collect(),
                    arriving,
                )
            }
            Phase::Resume if !self.called_off => {
                let replace = MoveAction::Replace(std::mem::take(&mut moving.new_proxies));
                (vec![replace, MoveAction::Step(all.clone(), step::Switch.into())], all)
            }
            _ => return None,
        };
        self.actions.extend(actions.into_iter().map(Action::Move));
        Some(asked)
    }
}
