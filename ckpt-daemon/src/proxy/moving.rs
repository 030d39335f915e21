//! The steps of a move, on the nodes that leave a host, on those that stay, and on the new host.

use super::error::StepError;
use super::peers::PeerPort;
use super::round::thaw_node;
use super::state::{MovePart, PendingMove, Proxy, ProxyState};
use super::tier::DiskServer;
use super::uplink::StepCoordinator;
use crate::protocol::message::ToLauncher;
use crate::protocol::step::{Arrive, Check, Introduce};
use anyhow::Context;
use ckpt_abi::message::NodeId;
use ckpt_lib::coordinator::{AllGather, all_gather};
use ckpt_lib::memory::{PageReceiver, PageSender};
use ckpt_lib::node::SavedNode;
use ckpt_lib::resource::{Arrival, IntroduceContext, MoveRole, Resource};
use ckpt_lib::tcp::Contact;
use ckpt_storage::NodeImage;
use serde::{Deserialize, Serialize};

const MAX_PASSES: usize = 8;
/// After a pass that has sent less than this, another would not shorten the pause.
const SMALL_PASS_BYTES: u64 = 16 << 20;

/// What each proxy tells the others.
#[derive(Serialize, Deserialize)]
struct Introduction {
    node: NodeId,
    role: MoveRole,
    contact: Contact,
    ranks: u32,
    /// Where a new proxy takes the node's memory.
    page_port: Option<u16>,
    disk: Option<DiskServer>,
}

impl Proxy {
    pub fn introduce(&mut self, step: &Introduce, coordinator: &StepCoordinator) -> Result<(), StepError> {
        let Introduce { role, tag } = *step;
        self.moving = None;
        let receiver = (role == MoveRole::Arriving).then(|| PageReceiver::listen(self.secret.clone())).transpose()?;
        let own = Introduction {
            node: self.id,
            role,
            contact: self.contact.clone(),
            ranks: self.ranks().len().max(1) as u32,
            page_port: receiver.as_ref().map(PageReceiver::port),
            disk: self.levels.as_ref().and_then(|levels| levels.disk_server()),
        };
        let mut after_move = all_gather(coordinator, &own)?;
        after_move.retain(|other| other.role != MoveRole::Leaving);
        let on_this_host = after_move.iter().filter(|other| other.contact.is_on_host_of(&self.contact));
        let part = match (role, receiver) {
            (MoveRole::Leaving, _) => MovePart::Leaving(self.page_sender(&after_move)?),
            (_, None) => MovePart::Staying,
            (_, Some(pages)) => {
                let shares_host = on_this_host.clone().any(|other| other.role == MoveRole::Staying);
                MovePart::Arriving(Some(Arrival { pages, shares_host }))
            }
        };
        let ranks_on_host = on_this_host.map(|other| other.ranks).sum();

        let context = IntroduceContext { role, tag, coordinator };
        match &mut self.state {
            ProxyState::Listening { network, .. } => network.introduce(&context)?,
            state => state.running_job()?.node.introduce(&context)?,
        }
        let disks = after_move.into_iter().filter_map(|other| other.disk).collect();
        self.moving = Some(PendingMove { part, disks, ranks_on_host });
        Ok(())
    }

    fn page_sender(&self, after_move: &[Introduction]) -> anyhow::Result<PageSender> {
        let new = after_move.iter().find(|other| other.node == self.id).context("the new host has been lost")?;
        anyhow::ensure!(!new.contact.is_on_host_of(&self.contact), "the new host is this one, by another name");
        let port = new.page_port.context("the new host takes no memory")?;
        // The job may be frozen, so a host that falls silent is not waited for any longer than the launcher does.
        let port = PeerPort::new(&self.contact, &new.contact, port, &self.secret, self.uplink.timing.silence());
        Ok(PageSender::new(Box::new(move || port.connect())))
    }

    /// Each pass sends what has changed during the one before. They end once that has stopped shrinking.
    pub fn copy_ahead(&mut self, coordinator: &StepCoordinator) -> Result<u64, StepError> {
        let Some(PendingMove { part: MovePart::Leaving(new_host), .. }) = &self.moving else {
            return Err(StepError::OutOfTurn);
        };
        self.levels.as_ref().ok_or(StepError::OutOfTurn)?.empty_disk(coordinator)?;
        let node = &mut self.state.running_job()?.node;
        let mut total_bytes = 0;
        let mut last_bytes = u64::MAX;
        for _ in 0..MAX_PASSES {
            let thawed = self.uplink.permit.change_ranks(|| node.watch_writes(coordinator), |_| true);
            thawed.inspect_err(|error| self.uplink.send(&ToLauncher::Lost(format!("{error:#}"))))??;
            let bytes = node.copy_ahead(new_host, coordinator)?;
            tracing::debug!("sent {bytes} bytes of memory ahead");
            total_bytes += bytes;
            if bytes < SMALL_PASS_BYTES || bytes > last_bytes / 4 * 3 {
                break;
            }
            last_bytes = bytes;
        }
        Ok(total_bytes)
    }

    pub fn hand_over(&mut self, coordinator: &StepCoordinator) -> Result<Option<NodeImage>, StepError> {
        let job = self.state.running_job()?;
        match self.moving.as_ref().map(|moving| &moving.part) {
            Some(MovePart::Leaving(new_host)) => {
                Ok(Some(job.guarded(coordinator, |node, coordinator| node.leave(new_host, coordinator))?))
            }
            Some(MovePart::Staying) => Ok(job.node.stay(coordinator).map(|()| None)?),
            _ => Err(StepError::OutOfTurn),
        }
    }

    /// Does all that a restart does before it resumes.
    pub fn arrive(&mut self, step: &Arrive, coordinator: &StepCoordinator) -> Result<(), StepError> {
        let (Some(PendingMove { part: MovePart::Arriving(arrival), .. }), ProxyState::Listening { network, saved, .. }) =
            (&mut self.moving, &mut self.state)
        else {
            return Err(StepError::OutOfTurn);
        };
        let image = self.prefix.as_ref().ok_or(StepError::OutOfTurn)?.reader(&step.image)?;
        let node = SavedNode::open_moving(image, arrival.take().ok_or(StepError::OutOfTurn)?)?;
        network.expect_sockets(node.record().tcp.clone().into());
        let plan = super::fabric::plan_network(&self.set_up, Some(&node), true, coordinator)?;
        *saved = Some(Box::new(node));
        self.make_resources(plan)?;
        self.check(&Check { accepted: step.accepted.clone(), launcher_files: Default::default() }, coordinator)?;
        self.restore(&step.label, coordinator)
    }

    /// Joins the nodes where they now are, and lets the job run on.
    pub fn switch(&mut self, coordinator: &StepCoordinator) -> Result<(), StepError> {
        let moving = self.moving.take().ok_or(StepError::OutOfTurn)?;
        self.set_up.ranks_on_host = moving.ranks_on_host;
        self.levels.as_mut().ok_or(StepError::OutOfTurn)?.note_move(moving.disks);
        let node = match &mut self.state {
            ProxyState::Restored(node, _) => node,
            state => &mut state.running_job()?.node,
        };
        if matches!(moving.part, MovePart::Staying) {
            node.note_move();
        }
        node.resume_resources(coordinator)?;
        // A rank that ran now could take a file lock that is on its way from the old host to the new.
        coordinator.barrier()?;
        let ProxyState::Running(job) = &mut self.state else { return self.thaw_restored(coordinator).map(drop) };
        thaw_node(&mut job.node, &self.uplink.permit, coordinator)?;
        job.link.resume()?;
        job.end_round();
        Ok(())
    }
}
