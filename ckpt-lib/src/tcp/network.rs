//! The steps that a node's sockets go through in a round and in a restart.

use super::{
    addresses::{AddressTable, Contact, Layout, OriginalHost, choose_main_addresses},
    context::NodeContext,
    directory::Directory,
    mesh::{
        Mesh,
        message::{RESTART_TAG, RoundTag, TRIAL_TAG},
    },
    parcels::Parcels,
    record::SavedSockets,
    relay::Relays,
    restore,
    save::{NetlinkMonitor, TcpRound},
    sockets::JobProcesses,
    timeout::OnTimeout,
};
use crate::{
    coordinator::{Coordinator, all_gather},
    freeze::Frozen,
    resource::{FrozenContext, IntroduceContext, MoveRole, Resource, RestoreContext, SaveContext, StoreContext},
    secret::Secret,
};
use anyhow::{Context, Result, ensure};
use ckpt_abi::{addresses::TABLE, message::NodeId};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

/// One node's sockets. It lives as long as the proxy.
///
/// Call [`listen`](Self::listen), give every node's [`Contact`] to [`meet_nodes`](Self::meet_nodes), and then
/// use it as a [`Resource`].
pub struct Network {
    id: NodeId,
    contact: Contact,
    pub(super) table_folder: PathBuf,
    mesh: Arc<Mesh>,
    directory: Arc<Directory>,
    netlink: NetlinkMonitor,
    /// This is set by `meet`.
    node: Option<NodeContext>,
    /// At a restart, the sockets to restore. They are kept from `meet` until `resume`.
    to_restore: Option<SavedSockets>,
    /// The round under way, from `drain` until `resume`.
    round: Option<TcpRound>,
    /// The round's result, from `before_dump` until `store`.
    to_store: Option<SavedSockets>,
    /// On a node that stays, where the nodes will be if the move under way succeeds.
    layout_after_move: Option<Arc<Layout>>,
    /// The move has succeeded, and `resume` has yet to follow it.
    has_others_moved: bool,
}

impl Network {
    /// Opens the port for the other proxies. `address` is this host's end of its connection to the
    /// launcher, and `iface` is the interface that the user has named.
    pub fn listen(node: NodeId, secret: Secret, address: IpAddr, iface: Option<&str>) -> Result<(Self, Contact)> {
        let (query_sender, queries) = crossbeam_channel::unbounded();
        let mesh = Arc::new(Mesh::listen(node, secret, query_sender)?);
        let directory = Directory::start(Arc::clone(&mesh), queries)?;
        let contact = Contact::of_this_host(mesh.port(), address, iface)?;
        let network = Self {
            id: node,
            contact: contact.clone(),
            table_folder: TABLE.into(),
            mesh,
            directory,
            netlink: NetlinkMonitor::default(),
            node: None,
            to_restore: None,
            round: None,
            to_store: None,
            layout_after_move: None,
            has_others_moved: false,
        };
        Ok((network, contact))
    }

    /// Learns where the other nodes are, makes the address table, and proves that connections between
    /// the hosts can be made again. All nodes must call this at once, before ranks start or are restored.
    ///
    /// `contacts` is in node order, with `None` for a lost node. `saved` is given for a restart.
    pub fn meet_nodes(
        &mut self,
        mut contacts: Vec<Option<Contact>>,
        saved: Option<SavedSockets>,
        coordinator: &dyn Coordinator,
    ) -> Result<()> {
        ensure!(matches!(contacts.get(self.id as usize), Some(Some(_))), "node {} is not among the job's", self.id);
        choose_main_addresses(&mut contacts);
        let mut original_hosts = HashMap::new();
        if let Some(saved) = &saved {
            original_hosts.extend(all_gather(coordinator, &(self.id, saved.original_host.clone()))?);
        }
        let nodes = (0..).zip(contacts).filter_map(|(id, contact)| {
            let contact = contact?;
            let original_host = original_hosts.remove(&id).unwrap_or_else(|| OriginalHost::from(&contact));
            Some((id, contact, original_host))
        });
        let layout = Layout::new(self.id, nodes);
        self.to_restore = saved;
        self.join(Arc::new(layout), TRIAL_TAG, coordinator)
    }

    fn join(&mut self, layout: Arc<Layout>, tag: RoundTag, coordinator: &dyn Coordinator) -> Result<()> {
        self.mesh.set_layout(Arc::clone(&layout));
        let node = self.node.insert(NodeContext {
            id: self.id,
            layout,
            table: AddressTable::create(self.table_folder.clone(), self.id)?,
            mesh: Arc::clone(&self.mesh),
            directory: Arc::clone(&self.directory),
            relays: Relays::start()?,
        });
        restore::make_trial_connections(node, tag, coordinator)
    }

    /// Gives a node that arrives by a move its sockets. It has met the others in [`Resource::introduce`].
    pub fn expect_sockets(&mut self, saved: SavedSockets) {
        self.to_restore = Some(saved);
    }

    /// Joins each node's first host with the proxy that it will have after the move. Returns `None` to one that leaves.
    fn gather_layout(&self, role: MoveRole, coordinator: &dyn Coordinator) -> Result<Option<Layout>> {
        let layout = self.node.as_ref().map(|node| &node.layout);
        let contact = layout.and_then(|layout| layout.contact(self.id)).unwrap_or(&self.contact);
        let contact = (role != MoveRole::Leaving).then(|| contact.clone());
        let original_host = layout.map(|layout| layout.original_host().clone());
        let mut contacts = BTreeMap::new();
        let mut original_hosts = BTreeMap::new();
        for (id, contact, original_host) in all_gather(coordinator, &(self.id, contact, original_host))? {
            contacts.extend(contact.map(|contact| (id, Some(contact))));
            original_hosts.extend(original_host.map(|host| (id, host)));
        }
        ensure!(contacts.keys().eq(original_hosts.keys()), "a proxy has been lost");
        let mut contacts = Vec::from_iter(contacts.into_values());
        choose_main_addresses(&mut contacts);
        let nodes = original_hosts.into_iter().zip(contacts.into_iter().flatten());
        let nodes = nodes.map(|((id, original_host), contact)| (id, contact, original_host));
        Ok((role != MoveRole::Leaving).then(|| Layout::new(self.id, nodes)))
    }

    pub(crate) fn parcels(&self) -> Parcels {
        Parcels { mesh: Arc::clone(&self.mesh), directory: Arc::clone(&self.directory) }
    }

    /// This host's address on the network that the proxies use. It is known once the nodes have met.
    pub(crate) fn main_address(&self) -> Option<IpAddr> {
        Some(self.node.as_ref()?.layout.contact(self.id)?.main_address(false))
    }

    /// Whether the job was frozen in the middle of a netlink request, and should run for a little longer.
    pub fn mid_request(&mut self, job: &Frozen) -> Result<bool> {
        self.netlink.request_under_way(job)
    }

    /// Saves the bytes in flight. Every node must be frozen. `marker` is random, and the same on every node.
    pub fn drain(&mut self, job: &impl JobProcesses, marker: [u8; 32], coordinator: &dyn Coordinator) -> Result<()> {
        let node = self.node.as_ref().context("the proxies have not met")?;
        let round = self.round.insert(TcpRound::new(marker));
        round.survey(node, job)?;
        round.drain(node, job, OnTimeout::FailRound, coordinator)
    }

    /// Disconnects the drained sockets, so that CRIU can dump them. Every node must have drained.
    pub fn close(&mut self, job: &impl JobProcesses, coordinator: &dyn Coordinator) -> Result<SavedSockets> {
        let (node, round) = self.node.as_ref().zip(self.round.as_mut()).context("the network has not been drained")?;
        round.drain_arriving(node, job, OnTimeout::FailRound, coordinator)?;
        round.close(job)?;
        round.warn_of_outside_connections(job, coordinator);
        Ok(SavedSockets::copy_of(&round.sockets, node.layout.original_host()))
    }

    /// The sockets to name in CRIU's `external` option. They are known after [`drain`](Self::drain).
    pub fn externals(&self) -> Vec<String> {
        self.round.as_ref().map(TcpRound::criu_externals).unwrap_or_default()
    }

    /// Edits the sockets in the folder `images`, before CRIU restores from it.
    pub fn edit_images(&self, images: &Path) -> Result<()> {
        restore::edit_images(images)
    }

    /// Gives the job its sockets back, so that it can thaw. An error means that the job is lost.
    ///
    /// All nodes must call this at once: after a restore, after [`close`](Self::close), or after a
    /// round that failed once every node had begun to [`drain`](Self::drain), however far each got.
    pub fn resume(&mut self, job: &impl JobProcesses, coordinator: &dyn Coordinator) -> Result<()> {
        let Some(node) = &mut self.node else { return Ok(()) };
        if let Some(saved) = self.to_restore.take() {
            let sockets = restore::rebind_all(node, saved, job, coordinator)?;
            return restore::resume(node, RESTART_TAG, sockets, BTreeSet::new(), job, coordinator);
        }
        let Some(mut round) = self.round.take() else { return Ok(()) };
        if std::mem::take(&mut self.has_others_moved) {
            node.set_layout(self.layout_after_move.take().context("the new host has not been introduced")?);
            restore::follow_moved_nodes(node, &mut round.sockets, job, coordinator)?;
            return restore::resume(node, RESTART_TAG, round.sockets, BTreeSet::new(), job, coordinator);
        }
        // These two complete the drain of a round that has failed. After `close` they find nothing left to do.
        round.drain(node, job, OnTimeout::KeepWaiting, coordinator)?;
        round.drain_arriving(node, job, OnTimeout::KeepWaiting, coordinator)?;
        restore::resume(node, round.tag, round.sockets, round.paired_nodes, job, coordinator)
    }
}

/// There is no `check` step. A restart needs the record earlier, in [`Network::meet_nodes`], which also tries the network.
impl Resource for Network {
    fn needs_to_run_on(&mut self, job: &Frozen) -> Result<bool> {
        self.mid_request(job)
    }

    fn drain(&mut self, marker: [u8; 32], context: &FrozenContext) -> Result<()> {
        Network::drain(self, context.job, marker, context.coordinator)
    }

    fn before_dump(&mut self, context: &SaveContext) -> Result<Vec<String>> {
        self.to_store = Some(self.close(context.job, context.coordinator)?);
        Ok(self.externals())
    }

    fn resume(&mut self, context: &FrozenContext) -> Result<()> {
        Network::resume(self, context.job, context.coordinator)
    }

    fn store(&mut self, context: &mut StoreContext) -> Result<()> {
        context.embedded.tcp = self.to_store.take().context("the network has not been closed")?.into();
        Ok(())
    }

    /// A round that has not been resumed is kept. Its sockets stay as they are until the job ends,
    /// since other nodes may still be using their ends.
    fn end_round(&mut self) {
        self.to_store = None;
    }

    fn restore(&mut self, context: &RestoreContext) -> Result<()> {
        self.edit_images(context.criu_images)
    }

    fn introduce(&mut self, context: &IntroduceContext) -> Result<()> {
        let IntroduceContext { role, tag, coordinator } = *context;
        let Some(layout) = self.gather_layout(role, coordinator)?.map(Arc::new) else { return Ok(()) };
        let Some(node) = &mut self.node else { return self.join(layout, tag, coordinator) };
        // No round is under way, so nothing else uses the layout during the trial.
        let present = Arc::clone(&node.layout);
        node.set_layout(Arc::clone(&layout));
        let trial = restore::make_trial_connections(node, tag, coordinator);
        node.set_layout(present);
        self.layout_after_move = Some(layout);
        trial
    }

    fn hand_over(&mut self, role: MoveRole, context: &FrozenContext) -> Result<()> {
        if role == MoveRole::Staying {
            let (node, round) =
                self.node.as_ref().zip(self.round.as_mut()).context("the network has not been drained")?;
            round.drain_arriving(node, context.job, OnTimeout::FailRound, context.coordinator)?;
        }
        Ok(())
    }

    fn note_move(&mut self) {
        self.has_others_moved = true;
    }
}
