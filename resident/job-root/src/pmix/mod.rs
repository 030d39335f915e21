//! A PMIx server for one node, for Open MPI. It is the real libpmix, loaded when a rank needs it.
//!
//! libpmix serves the ranks on threads of its own, over TCP on loopback. It passes the requests that involve other
//! nodes up to this module, which passes them on to the hub.

#[allow(unsafe_code)]
mod ffi;
mod other_worlds;
mod pending;
mod start;

use crate::action::{Action, SpawnRequest};
use ckpt_abi::message::{HubRequest, Launch, Mpi, Rank, Ticket, World};
use ffi::{
    Completion, Info, Library, Proc, Value,
    bindings::{PMIX_ERR_NOT_FOUND, PMIX_ERR_PROC_TERM_WO_SYNC, PMIX_EVENT_AFFECTED_PROC},
    upcalls::{self, Collective, Request, Upcall},
};
use nix::{
    poll::{PollFd, PollFlags},
    sys::eventfd::EventFd,
};
use other_worlds::{Exchange, OtherWorlds};
use pending::{Finished, PendingRequests};
use std::{
    collections::{BTreeMap, HashSet},
    ffi::{OsStr, OsString},
    os::{fd::AsFd, unix::ffi::OsStrExt},
    time::Instant,
};

/// The variables that every rank is given beside libpmix's own.
const RANK_SETTINGS: [(&str, &str); 6] = [
    // These two must match the server's.
    ("PMIX_MCA_gds", "hash"),
    ("PMIX_MCA_psec", "native"),
    // Without these two, Open MPI 4 guesses who launched it, and concludes that it is alone.
    ("OMPI_MCA_schizo", "ompi"),
    ("OMPI_MCA_ess", "pmi"),
    // Without these two, Open MPI 4 would bind ranks itself.
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("OMPI_MCA_orte_bound_at_launch", "1"),
];

fn rank_settings(world: &World) -> Vec<(&'static str, &'static str)> {
    let mut settings = RANK_SETTINGS.to_vec();
    if world.survive_deaths {
        settings.push(("OMPI_MCA_mpi_ft_enable", "1"));
    }
    // With its default method, Open MPI 5 finds no route to another node that has this node's own address.
    let hosts: HashSet<_> = world.nodes.iter().map(|node| node.host.as_str()).collect();
    if hosts.len() < world.nodes.len() || (hosts.len() > 1 && hosts.contains("localhost")) {
        settings.push(("OMPI_MCA_reachable", "weighted"));
    }
    settings
}

/// The running libpmix, and the requests of its that wait for the hub.
pub struct Server {
    library: Library,
    wakeup: &'static EventFd,
    namespace: String,
    rank_settings: Vec<(&'static str, &'static str)>,
    /// This world, without its programs' words and variables.
    layout: World,
    local_ranks: Vec<Rank>,
    pending: PendingRequests<Waiter>,
    spawning: BTreeMap<Ticket, Completion>,
    others: OtherWorlds,
}

/// Who gets the hub's answer to a request.
enum Waiter {
    Libpmix(Completion),
    Nobody,
    /// The answer is what this world has gathered for a collective among worlds.
    OwnShare(Exchange),
    /// The answer is what another world has.
    OtherShare(Exchange),
}

impl Server {
    /// Loads libpmix and tells it of the job. `libraries` are the paths where it may be, the likeliest first.
    pub fn start(launch: &Launch, libraries: &[OsString]) -> Result<Self, String> {
        let wakeup = upcalls::wakeup().map_err(|error| error.to_string())?;
        let library = start::load_library(libraries)?;
        start::init_server(&library, launch)
            .map_err(|cause| format!("cannot start a PMIx server for Open MPI: {cause}"))?;
        Ok(Self {
            library,
            wakeup,
            namespace: start::namespace(&launch.world),
            rank_settings: rank_settings(&launch.world),
            layout: other_worlds::layout(&launch.world),
            local_ranks: launch.world.nodes[launch.node as usize].ranks.clone(),
            pending: PendingRequests::new(launch.world.size()),
            spawning: BTreeMap::new(),
            others: OtherWorlds::default(),
        })
    }

    /// Returns the variables by which a rank finds this server.
    pub fn environment(&self, rank: Rank) -> Result<Vec<(OsString, OsString)>, String> {
        let mut variables = Vec::new();
        for entry in self.library.setup_fork(&self.process(rank))? {
            let Some(equals) = entry.iter().position(|&byte| byte == b'=') else { continue };
            let name = OsStr::from_bytes(&entry[..equals]);
            let value = OsStr::from_bytes(&entry[equals + 1..]);
            variables.push((name.into(), value.into()));
        }
        variables.extend(self.rank_settings.iter().map(|&(name, value)| (name.into(), value.into())));
        Ok(variables)
    }

    /// Returns a poll entry that is ready when [`Self::serve`] has upcalls to handle.
    pub fn poll_fd(&self) -> PollFd<'_> {
        PollFd::new(self.wakeup.as_fd(), PollFlags::POLLIN)
    }

    /// Whether [`Self::serve`] should be called again soon, even if nothing happens.
    pub fn needs_tick(&self) -> bool {
        self.pending.has_lookups()
    }

    /// Handles what libpmix has asked for since the last call, and repeats the lookups that are due.
    pub fn serve(&mut self) -> Vec<Action> {
        let mut actions: Vec<_> =
            upcalls::take_all().into_iter().flat_map(|upcall| self.handle_upcall(upcall)).collect();
        actions.extend(self.pending.due_lookups(Instant::now()).into_iter().map(Action::Hub));
        actions
    }

    fn handle_upcall(&mut self, upcall: Upcall) -> Vec<Action> {
        vec![match upcall {
            Upcall::Stage(rank, stage) => Action::Stage(rank, stage, Mpi::OpenMpi),
            Upcall::Abort(rank, code) => Action::Abort(rank, code),
            Upcall::Spawn(rank, programs, completion) => {
                let ticket = self.pending.new_ticket();
                self.spawning.insert(ticket, completion);
                Action::Spawn(SpawnRequest { rank, ticket, programs })
            }
            Upcall::Log(rank, text, completion) => {
                completion.complete(&self.namespace, ffi::SUCCESS, Vec::new(), 0);
                Action::Print(rank, text)
            }
            Upcall::Modex(rank, data) => {
                let publish = data.as_ref().and_then(|data| self.publish_modex(rank, data));
                let supplied = Action::Hub(HubRequest::Supplied { rank, data: data.map(Into::into) });
                return [supplied].into_iter().chain(publish).collect();
            }
            Upcall::Collective(collective, completion) => self.enter_collective(collective, completion),
            Upcall::DirectModex(namespace, rank, completion) if namespace != self.namespace => {
                return Vec::from_iter(self.look_up_modex(&namespace, rank, completion));
            }
            Upcall::DirectModex(_, rank, completion) => {
                self.ask_hub(Request::DirectModex(rank), Waiter::Libpmix(completion))
            }
            Upcall::Request(request, completion) => self.ask_hub(request, Waiter::Libpmix(completion)),
        }]
    }

    fn enter_collective(&mut self, collective: Collective, completion: Completion) -> Action {
        if collective.members.iter().any(|(namespace, _)| *namespace != self.namespace) {
            return self.begin_exchange(collective, completion);
        }
        let Collective { label, members, data } = collective;
        let members = members.into_iter().map(|(_, rank)| rank).collect();
        self.ask_hub(Request::Collective { label, members, data }, Waiter::Libpmix(completion))
    }

    fn ask_hub(&mut self, request: Request, waiter: Waiter) -> Action {
        Action::Hub(self.pending.add(request, waiter))
    }

    /// Takes the hub's answer, where `None` is a refusal. `serial` is the hub's number for a collective.
    pub fn answer(&mut self, ticket: Ticket, value: Option<Vec<u8>>, serial: u64) -> Vec<Action> {
        let Some(Finished { completion: waiter, status, data }) = self.pending.answer(ticket, value, Instant::now())
        else {
            return Vec::new();
        };
        match waiter {
            Waiter::Libpmix(completion) => completion.complete(&self.namespace, status, data, serial),
            Waiter::Nobody => {}
            Waiter::OwnShare(exchange) => return self.on_own_share(exchange, data),
            Waiter::OtherShare(exchange) => return Vec::from_iter(self.on_other_share(exchange, &data)),
        }
        Vec::new()
    }

    /// Completes a request to spawn, if the ticket is this server's. It returns an action only if that fails.
    pub fn answer_spawn(&mut self, ticket: Ticket, world: Option<&World>) -> Option<Action> {
        let completion = self.spawning.remove(&ticket)?;
        let failure = world.and_then(|world| self.register_world(world));
        let status = if world.is_some() { ffi::SUCCESS } else { PMIX_ERR_NOT_FOUND };
        completion.complete(&world.map(start::namespace).unwrap_or_default(), status, Vec::new(), 0);
        failure
    }

    /// Asks libpmix for a rank's data, which another node wants.
    ///
    /// The data comes later, in an upcall. If libpmix refuses at once, this returns the refusal for the hub.
    pub fn request_modex(&self, rank: Rank) -> Option<Action> {
        let accepted = self.library.request_modex(&self.process(rank));
        (!accepted).then_some(Action::Hub(HubRequest::Supplied { rank, data: None }))
    }

    /// Tells this node's ranks that a rank has died. It returns an action only if that fails.
    pub fn note_death(&self, rank: Rank) -> Option<Action> {
        let dead = self.process(rank);
        let details = [Info::new(PMIX_EVENT_AFFECTED_PROC, Value::process(&dead))];
        let failure = self.library.notify_local_clients(PMIX_ERR_PROC_TERM_WO_SYNC, &dead, &details).err()?;
        Some(Action::Fatal(format!("cannot tell the other ranks that rank {rank} has died: {failure}")))
    }

    /// Stops libpmix, which removes the files that ranks have left in the host's `/dev/shm`.
    pub fn stop(self) {
        self.library.server_finalize();
    }

    fn process(&self, rank: Rank) -> Proc {
        Proc::new(&self.namespace, rank)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ckpt_abi::message::NodeLayout;

    fn world_on(hosts: &[&str]) -> World {
        let nodes = hosts.iter().map(|&host| NodeLayout { host: host.into(), ranks: Vec::new() });
        World { nodes: nodes.collect(), ..World::default() }
    }

    #[test]
    fn routes_are_weighted_only_where_nodes_may_share_an_address() {
        let is_weighted = |hosts| rank_settings(&world_on(hosts)).contains(&("OMPI_MCA_reachable", "weighted"));
        assert!(is_weighted(&["a", "a"]));
        assert!(is_weighted(&["localhost", "b"]));
        assert!(!is_weighted(&["localhost"]));
        assert!(!is_weighted(&["a", "b"]));
    }

    #[test]
    fn nodes_of_one_host_get_names_of_their_own() {
        assert_eq!(start::node_names(&world_on(&["a", "b", "a"])), ["a", "b", "2-a"]);
    }
}
