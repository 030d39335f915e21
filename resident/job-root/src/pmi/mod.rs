//! A PMI-1.1 server for one node, as MPICH 3 to 5 speak it. It does no I/O.
//!
//! Feed it ranks' lines and the hub's replies, and carry out the [`Action`]s that it returns.
//! It refuses PMI-2. Each node keeps a whole copy of the key-value store.

mod spawn;
#[cfg(test)]
mod tests;
pub mod wire;

use crate::action::{Action, SpawnRequest};
use ckpt_abi::{
    message::{HubRequest, Mpi, MpiStage, Rank, Ticket, World},
    step::PREPUT_VARIABLE,
};
use serde_bytes::ByteBuf;
use spawn::PartialSpawn;
use std::collections::{BTreeMap, BTreeSet};
use wire::{KEY_BYTES, KVS_NAME_BYTES, LONGEST_LINE, VALUE_BYTES};

/// The most bytes that this node's ranks may put into the key-value store.
const STORE_BYTES: usize = 256 << 20;
/// The key under which MPICH reads the list of dead ranks.
const DEAD_KEY: &[u8] = b"PMI_dead_processes";

/// The PMI state of one node.
pub struct Server {
    kvs_name: String,
    universe_size: Option<u32>,
    /// For each rank of the world, this holds the index of its section of the command line.
    sections: Vec<usize>,
    store: BTreeMap<Vec<u8>, Vec<u8>>,
    stored_bytes: usize,
    /// The pairs that ranks have put on this node, and that the next barrier sends to the hub.
    unsent_puts: Vec<(ByteBuf, ByteBuf)>,
    in_barrier: BTreeSet<Rank>,
    /// For each rank that waits for the name service, the command that its reply must carry. A rank has one request
    /// under way at a time, so its number serves as the ticket.
    name_requests: BTreeMap<Rank, &'static str>,
    /// The ranks that are in the middle of a spawn request, which takes many lines.
    spawning: BTreeMap<Rank, PartialSpawn>,
}

impl Server {
    pub fn new(world: &World) -> Self {
        let mut store = BTreeMap::from([(DEAD_KEY.to_vec(), Vec::new())]);
        if let Some(mapping) = wire::process_mapping(&world.node_of_each_rank()) {
            store.insert(b"PMI_process_mapping".to_vec(), mapping.into_bytes());
        }
        let preput = world.programs.first().and_then(|program| program.variable(PREPUT_VARIABLE)?.to_str());
        let pairs = preput.unwrap_or_default().lines().filter_map(|line| line.split_once('='));
        store.extend(pairs.map(|(key, value)| (key.into(), value.into())));
        let sections = world.programs.iter().enumerate();
        Self {
            kvs_name: format!("kvs_{}", world.id),
            universe_size: world.universe_size,
            sections: sections
                .flat_map(|(index, program)| std::iter::repeat_n(index, program.ranks as usize))
                .collect(),
            store,
            stored_bytes: 0,
            unsent_puts: Vec::new(),
            in_barrier: BTreeSet::new(),
            name_requests: BTreeMap::new(),
            spawning: BTreeMap::new(),
        }
    }

    /// Serves one request of a rank's. `line` has no newline.
    pub fn handle_line(&mut self, rank: Rank, line: &[u8]) -> Vec<Action> {
        self.dispatch(rank, line).unwrap_or_else(|fault| {
            let start = line[..line.len().min(80)].escape_ascii();
            vec![Action::Fatal(format!("rank {rank} sent a PMI request that {fault}: \"{start}\""))]
        })
    }

    /// Takes in what all nodes have put, and lets the ranks out of the barrier.
    pub fn barrier_over(&mut self, puts: Vec<(ByteBuf, ByteBuf)>) -> Vec<Action> {
        self.store.extend(puts.into_iter().map(|(key, value)| (key.into_vec(), value.into_vec())));
        let waiting = std::mem::take(&mut self.in_barrier);
        waiting.into_iter().map(|rank| Action::Reply(rank, b"cmd=barrier_out rc=0".to_vec())).collect()
    }

    /// Turns the name service's answer into a reply. It returns `None` if the ticket is not this server's.
    pub fn answer(&mut self, ticket: Ticket, value: Option<&[u8]>) -> Option<Action> {
        let rank = Rank::try_from(ticket).ok()?;
        let command = self.name_requests.remove(&rank)?;
        let outcome = match (command, value) {
            ("lookup_result", Some(port)) => [b"port=", port, b" info=ok rc=0 msg=success"].concat(),
            (_, Some(_)) => b"info=ok rc=0 msg=success".to_vec(),
            ("publish_result", None) => b"info=refused rc=1 msg=key_already_present".to_vec(),
            (_, None) => b"info=refused rc=1 msg=service_not_found".to_vec(),
        };
        Some(Action::Reply(rank, [b"cmd=", command.as_bytes(), b" ", &outcome].concat()))
    }

    /// Makes the reply to a request to spawn. It returns `None` if the ticket is not this server's.
    pub fn answer_spawn(&self, ticket: Ticket, has_started: bool) -> Option<Action> {
        let outcome = if has_started { "rc=0" } else { "rc=-1 msg=cannot_start_the_ranks" };
        Some(Action::Reply(Rank::try_from(ticket).ok()?, format!("cmd=spawn_result {outcome}").into_bytes()))
    }

    /// Adds a rank to the list of dead ones, which MPICH wants in order of death and with no ranges.
    pub fn note_death(&mut self, rank: Rank) {
        let dead = self.store.entry(DEAD_KEY.to_vec()).or_default();
        let separator = if dead.is_empty() { "" } else { "," };
        dead.extend(format!("{separator}{rank}").bytes());
    }

    /// An error completes the sentence "the rank sent a PMI request that ...".
    fn dispatch(&mut self, rank: Rank, line: &[u8]) -> Result<Vec<Action>, String> {
        if line.len() > LONGEST_LINE {
            return Err(format!("is over the limit of {LONGEST_LINE} bytes"));
        }
        if self.spawning.contains_key(&rank) || line.starts_with(b"mcmd=spawn") {
            let Some(programs) = self.spawning.entry(rank).or_default().add_line(line)? else { return Ok(Vec::new()) };
            self.spawning.remove(&rank);
            return Ok(vec![Action::Spawn(SpawnRequest { rank, ticket: rank.into(), programs })]);
        }
        let field = |name| wire::field(line, name).ok_or_else(|| format!("has no {name}"));
        let reply = |text: &str| Action::Reply(rank, format!("cmd={text}").into_bytes());
        let ticket = Ticket::from(rank);
        let action = match field("cmd")? {
            b"init" if field("pmi_version")? != b"1" => {
                return Err("is not of version 1, the only one served; unset MPIR_CVAR_PMI_VERSION".into());
            }
            b"init" => {
                let greeting = reply("response_to_init pmi_version=1 pmi_subversion=1 rc=0");
                return Ok(vec![Action::Stage(rank, MpiStage::Initialized, Mpi::Mpich), greeting]);
            }
            b"finalize" => {
                return Ok(vec![Action::Stage(rank, MpiStage::Finalized, Mpi::Mpich), reply("finalize_ack rc=0")]);
            }
            b"get_maxes" => reply(&format!(
                "maxes kvsname_max={KVS_NAME_BYTES} keylen_max={KEY_BYTES} vallen_max={VALUE_BYTES} rc=0"
            )),
            b"get_appnum" => reply(&format!("appnum appnum={} rc=0", self.sections.get(rank as usize).unwrap_or(&0))),
            b"get_universe_size" => {
                reply(&format!("universe_size size={} rc=0", self.universe_size.map_or(-1, i64::from)))
            }
            b"get_my_kvsname" => reply(&format!("my_kvsname kvsname={} rc=0", self.kvs_name)),
            b"put" => match self.put(field("key")?, field("value")?) {
                Ok(()) => reply("put_result rc=0 msg=success"),
                Err(cause) => reply(&format!("put_result rc=-1 msg={cause}")),
            },
            b"get" => match self.store.get(field("key")?) {
                Some(value) => Action::Reply(rank, [b"cmd=get_result rc=0 msg=success value=", &value[..]].concat()),
                None => reply("get_result rc=-1 msg=key_not_found value=unknown"),
            },
            b"barrier_in" => {
                if !self.in_barrier.insert(rank) {
                    return Err("enters a barrier twice".into());
                }
                Action::Hub(HubRequest::Barrier { rank, puts: std::mem::take(&mut self.unsent_puts) })
            }
            b"publish_name" => {
                let name = ByteBuf::from(field("service")?);
                let value = ByteBuf::from(field("port")?);
                self.ask_name_service(rank, "publish_result", HubRequest::Publish { ticket, name, value, once: false })
            }
            b"lookup_name" => {
                let name = ByteBuf::from(field("service")?);
                self.ask_name_service(rank, "lookup_result", HubRequest::Lookup { ticket, name })
            }
            b"unpublish_name" => {
                let name = ByteBuf::from(field("service")?);
                self.ask_name_service(rank, "unpublish_result", HubRequest::Unpublish { ticket, name })
            }
            b"abort" => {
                let code = wire::field(line, "exitcode").and_then(|code| str::from_utf8(code).ok()?.parse().ok());
                Action::Abort(rank, code.unwrap_or(1))
            }
            _ => return Err("is not part of PMI-1.1".into()),
        };
        Ok(vec![action])
    }

    fn put(&mut self, key: &[u8], value: &[u8]) -> Result<(), &'static str> {
        if key.starts_with(b"PMI_") {
            return Err("key_is_reserved");
        }
        if key.len() > KEY_BYTES || value.len() > VALUE_BYTES {
            return Err("key_or_value_too_long");
        }
        if self.stored_bytes + key.len() + value.len() > STORE_BYTES {
            return Err("store_is_full");
        }
        self.stored_bytes += key.len() + value.len();
        self.store.insert(key.to_vec(), value.to_vec());
        self.unsent_puts.push((ByteBuf::from(key), ByteBuf::from(value)));
        Ok(())
    }

    fn ask_name_service(&mut self, rank: Rank, reply: &'static str, request: HubRequest) -> Action {
        self.name_requests.insert(rank, reply);
        Action::Hub(request)
    }
}
