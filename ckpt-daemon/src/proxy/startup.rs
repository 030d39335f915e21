//! The steps that bring a node up, for a launch or for a restart.

use super::error::StepError;
use super::root_link::RootLink;
use super::state::{Proxy, ProxyState};
use super::tier::Levels;
use super::uplink::StepCoordinator;
use crate::job::{binding, cpu_baseline, programs};
use crate::protocol::{
    message::{Ticket, ToLauncher},
    step::{self, SetUp},
};
use crate::step::site::Site;
use anyhow::Context;
use ckpt_abi::message::{Launch, Rank, ToRoot};
use ckpt_abi::paths;
use ckpt_lib::criu::Criu;
use ckpt_lib::doubt::Doubt;
use ckpt_lib::fabric::NetworkPlan;
use ckpt_lib::files::Policy;
use ckpt_lib::gpu::{GpuConfig, VISIBLE_DEVICES_VARIABLE};
use ckpt_lib::job_root::{self, ProxyEnds};
use ckpt_lib::node::{EmptyNode, ResourceConfig, SavedNode};
use ckpt_lib::resource::LaunchContext;
use ckpt_lib::tcp::{Contact, Network};
use ckpt_restart::{host_check::check_host, rollback::plan_rollback};
use ckpt_storage::Store;
use std::mem::take;
use std::path::{Path, PathBuf};
use std::time::Duration;

impl Proxy {
    /// Checks the programs, the prefix and CRIU. Returns how the other proxies can reach this one.
    pub fn set_up(
        &mut self,
        ticket: &Ticket,
        scratch: anyhow::Result<PathBuf>,
        coordinator: &StepCoordinator,
    ) -> Result<Contact, StepError> {
        let scratch = scratch?;
        self.set_up_flow_tags();
        let SetUp { world, settings, prefix, image, .. } = &*self.set_up;
        let shown = prefix.as_ref().map(|(location, _)| super::folders::show(&ticket.folders, location, &self.uplink));
        let location = shown.transpose()?;
        if image.is_none() && !self.set_up.is_arriving {
            programs::check(world, self.id)?;
            cpu_baseline::check_this_host(world)?;
        }
        let (Some(location), Some((_, generation))) = (location, prefix) else {
            self.state = ProxyState::Unsandboxed { scratch };
            return Ok(Contact::default());
        };
        Site::link_this_program()?;
        // The launcher has already decided whether to trust the prefix's owner.
        let store = Store::open(&location, true).context("the prefix must be shared by all hosts")?;
        let store = self.prefix.insert(store);
        if let Some(generation) = *generation {
            store.check_shared(generation)?;
            super::prefix_watch::start(self.uplink.clone(), store.clone(), generation);
        }
        let criu = Criu::find_working(settings.criu.as_deref().map(Path::new), settings.stall_timeout(), coordinator)?;
        let (network, contact) =
            Network::listen(self.id, ticket.secret.clone(), self.uplink.address, settings.iface.as_deref())?;
        let levels = Levels::open(store, &self.set_up, &ticket.secret, &contact, coordinator)?;
        let levels = self.levels.insert(levels);
        let saved = match image {
            Some(image) => Some(Box::new(SavedNode::open(levels.reader(image)?)?)),
            None => None,
        };
        self.state = ProxyState::Listening { criu, network: Box::new(network), saved };
        self.contact = contact.clone();
        Ok(contact)
    }

    /// Connects to the other proxies, and makes the node's resources.
    pub fn meet(&mut self, contacts: Vec<Option<Contact>>, coordinator: &StepCoordinator) -> Result<(), StepError> {
        // The network stays in the state if this fails, or its closed port would fail the other nodes too.
        let plan = match &mut self.state {
            ProxyState::Unsandboxed { .. } => return Ok(()),
            ProxyState::Listening { network, saved, .. } => {
                let spans_hosts = contacts
                    .iter()
                    .flatten()
                    .zip(contacts.iter().flatten().skip(1))
                    .any(|(one, next)| !one.is_on_host_of(next));
                let sockets = saved.as_ref().map(|saved| saved.record().tcp.clone().into());
                network.meet_nodes(contacts, sockets, coordinator)?;
                super::fabric::plan_network(&self.set_up, saved.as_deref(), spans_hosts, coordinator)?
            }
            _ => return Err(StepError::OutOfTurn),
        };
        self.make_resources(plan)
    }

    /// Follows the meeting of the nodes.
    pub(super) fn make_resources(&mut self, plan: NetworkPlan) -> Result<(), StepError> {
        self.uses_stand_in = plan.uses_stand_in();
        if self.uses_stand_in {
            self.warn_of_flow_tags_over_rdma();
        }
        let store = self.prefix.clone().ok_or(StepError::OutOfTurn)?;
        let (criu, network, saved) = match take(&mut self.state) {
            ProxyState::Listening { criu, network, saved } => (criu, *network, saved),
            other => return self.out_of_turn(other),
        };
        let file_policy = self.file_policy(&store);
        let gpu = self.gpu_config();
        let fabric = self.fabric_config(plan);
        let tracks_writes = self.set_up.settings.tracks_writes();
        let config =
            ResourceConfig { store, file_policy, rollback_planner: plan_rollback, network, gpu, fabric, tracks_writes };
        let node = EmptyNode::new(criu, config, self.set_up.settings.stall_timeout())?;
        self.state = match saved {
            Some(saved) => ProxyState::ReadyToCheck(node, saved),
            None => ProxyState::ReadyToLaunch(node),
        };
        Ok(())
    }

    /// Starts the job root, and tells it to start the ranks.
    pub fn launch(&mut self, step: &step::Launch, coordinator: &StepCoordinator) -> Result<(), StepError> {
        let cpus = self.cpu_sets()?;
        if step.reports_bindings {
            for line in binding::describe(self.ranks(), &cpus) {
                self.uplink.send(&ToLauncher::Notice(line));
            }
        }
        let (pipes, job_root_ends) = job_root::pipes()?;
        self.state = match take(&mut self.state) {
            ProxyState::Unsandboxed { scratch } => {
                job_root_ends.start(&scratch, None)?;
                self.install_site(&scratch, &step.slots)?;
                self.install_flow_tags(&scratch)?;
                let first = self.launch_message(cpus, scratch, false);
                ProxyState::RunningUnsandboxed { _link: self.open_link(pipes, first) }
            }
            ProxyState::ReadyToLaunch(node) => {
                let step::Launch { job, rolls_back, ref accepted, ref label, .. } = *step;
                let rank_cpus = &self.with_ranks(cpus.clone());
                let context = LaunchContext { job, rolls_back, accepted, label, rank_cpus, coordinator };
                let job_root_ends = job_root_ends.with_loader_settings_of(&self.set_up.world.programs[0]);
                let node = node.launch(job_root_ends, &context)?;
                self.install_site(paths::SCRATCH.as_ref(), &step.slots)?;
                self.install_flow_tags(paths::SCRATCH.as_ref())?;
                let first = self.launch_message(cpus, paths::SCRATCH.into(), true);
                ProxyState::running(Box::new(node), self.open_link(pipes, first))
            }
            other => return self.out_of_turn(other),
        };
        Ok(())
    }

    /// Compares this host with the image. Returns what a restore would change of the user's, a line for each change.
    pub fn check(&mut self, step: &step::Check, coordinator: &StepCoordinator) -> Result<Vec<String>, StepError> {
        // A binding that this host cannot give must show before anything is changed.
        self.cpu_sets()?;
        let (node, saved) = match take(&mut self.state) {
            ProxyState::ReadyToCheck(node, saved) => (node, saved),
            other => return self.out_of_turn(other),
        };
        check_host(saved.record(), node.criu().version, &step.accepted, coordinator)?;
        if !step.accepted.contains(Doubt::Kernel) {
            crate::mpi::check_restart_host(&self.set_up.world, self.ranks().len())?;
        }
        let in_sandbox = |path| [PathBuf::from(path), self.uplink.folders.job_path(path)];
        let launcher_files = step.launcher_files.iter().flat_map(in_sandbox).collect();
        let checked = saved.check(node, &step.accepted, &launcher_files, coordinator)?;
        let changes = checked.changes().iter().map(|change| self.uplink.folders.host_text(change)).collect();
        self.state = ProxyState::Checked(Box::new(checked));
        Ok(changes)
    }

    /// Brings the job back, frozen. `label` is unique to this restart.
    pub fn restore(&mut self, label: &str, coordinator: &StepCoordinator) -> Result<(), StepError> {
        let rank_cpus = self.with_ranks(self.cpu_sets()?);
        let checked = match take(&mut self.state) {
            ProxyState::Checked(checked) => checked,
            other => return self.out_of_turn(other),
        };
        let (pipes, job_root_ends) = job_root::pipes()?;
        if self.set_up.is_arriving {
            job_root_ends.set_link_nonblocking()?;
        }
        let node = checked.restore(job_root_ends, &rank_cpus, label, coordinator)?;
        self.state = ProxyState::Restored(Box::new(node), pipes);
        Ok(())
    }

    /// Lets a restored job run, and returns how long it stood frozen.
    pub fn resume_restored(&mut self, coordinator: &StepCoordinator) -> Result<Duration, StepError> {
        // The node stays in the state if this fails, as the other nodes may still be talking to its network.
        let ProxyState::Restored(node, _) = &mut self.state else { return Err(StepError::OutOfTurn) };
        node.resume_resources(coordinator)?;
        self.thaw_restored(coordinator)
    }

    /// The second half of [`Self::resume_restored`].
    pub(super) fn thaw_restored(&mut self, coordinator: &StepCoordinator) -> Result<Duration, StepError> {
        let ProxyState::Restored(node, _) = &mut self.state else { return Err(StepError::OutOfTurn) };
        let pause = super::round::thaw_node(node, &self.uplink.permit, coordinator)?;
        let (mut node, pipes) = match take(&mut self.state) {
            ProxyState::Restored(node, pipes) => (node, pipes),
            other => return self.out_of_turn(other),
        };
        // After a move the launcher is the same, and so are the job's input and its unacknowledged output.
        let link = self.open_link(pipes, ToRoot::Resume { restarted: !self.set_up.is_arriving });
        node.end_round();
        self.state = ProxyState::running(node, link);
        Ok(pause)
    }

    fn file_policy(&self, store: &Store) -> Policy {
        let settings = &self.set_up.settings;
        let prefix = store.location().directory().map(|folder| folder.as_os_str().to_owned());
        Policy {
            save: settings.save.clone().unwrap_or_default(),
            size_limit: settings.file_limit(),
            exclude: prefix.into_iter().chain(settings.local.clone()).collect(),
        }
    }

    fn gpu_config(&self) -> GpuConfig {
        let settings = &self.set_up.settings;
        GpuConfig {
            is_enabled: settings.saves_gpus(),
            // Slurm gives each host a list of its own.
            visible_devices: std::env::var(VISIBLE_DEVICES_VARIABLE).ok().or_else(|| self.set_up.visible_gpus.clone()),
            memory_share: self.memory_share(),
            stall_timeout: settings.stall_timeout(),
        }
    }

    fn install_site(&self, scratch: &Path, slots: &[u32]) -> anyhow::Result<()> {
        let SetUp { world, settings, prefix, .. } = &*self.set_up;
        let site = Site {
            nodes: world.nodes.iter().map(|node| node.host.clone()).zip(slots.iter().copied()).collect(),
            this_node: self.id,
            is_sandboxed: prefix.is_some(),
            is_script: ckpt_abi::step::is_script(world),
            survives_deaths: world.survive_deaths,
            iface: settings.iface.clone(),
            saves_gpus: settings.saves_gpus(),
            uses_stand_in: self.uses_stand_in,
            scratch: scratch.into(),
        };
        site.install(world).with_context(|| format!("cannot write to {}", scratch.display()))
    }

    fn launch_message(&self, cpus: Vec<Vec<usize>>, scratch: PathBuf, sandboxed: bool) -> ToRoot {
        let mut world = self.set_up.world.clone();
        if sandboxed {
            crate::mpi::choose_network(&mut world, self.uses_stand_in);
        }
        ToRoot::Launch(Box::new(Launch { world, node: self.id, cpus, scratch: scratch.into(), sandboxed }))
    }

    fn open_link(&self, pipes: ProxyEnds, first: ToRoot) -> RootLink {
        RootLink::open(pipes, first, self.root_queue.clone(), &self.uplink, self.set_up.settings.stall_timeout())
    }

    fn with_ranks(&self, cpu_sets: Vec<Vec<usize>>) -> Vec<(Rank, Vec<usize>)> {
        self.ranks().iter().copied().zip(cpu_sets).collect()
    }

    /// The CPUs of each of this node's ranks, in order.
    fn cpu_sets(&self) -> anyhow::Result<Vec<Vec<usize>>> {
        self.set_up.binding.cpu_sets(self.set_up.ranks_before as usize, self.ranks())
    }
}
