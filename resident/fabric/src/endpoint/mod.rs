//! A virtual endpoint: an engine over a real endpoint, and a thread that serves the proxy's rounds.

mod agent;
mod gate;
mod link;

use crate::engine::{Engine, HEAD, REPLY};
use crate::libfabric::{Purpose, RealEndpoint};
use ckpt_abi::fabric::{Name, Report, SURVIVES_DEATHS_VARIABLE, Welcome};
use gate::Gate;
use link::Link;
use std::sync::{Arc, Mutex, Once, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

pub struct Endpoint {
    pub gate: Gate<State>,
    agent: Mutex<Option<JoinHandle<()>>>,
}

pub struct State {
    pub engine: Engine<RealEndpoint>,
    /// Only the holder of the gate writes to it.
    link: Arc<Link>,
    purpose: Purpose,
    is_closed: bool,
}

impl Endpoint {
    /// Opens an endpoint for tags with the bits of `tag_mask`, or tells the user why not.
    pub fn open(tag_mask: u64) -> Option<Arc<Self>> {
        Self::try_open(tag_mask | HEAD | REPLY)
            .inspect_err(|cause| eprintln!("ckpt: this rank cannot open the network: {cause}"))
            .ok()
    }

    fn try_open(tag_mask: u64) -> Result<Arc<Self>, String> {
        let (link, Welcome { id, options }) =
            Link::join().map_err(|error| format!("cannot reach its proxy: {error}"))?;
        let survives_deaths = std::env::var_os(SURVIVES_DEATHS_VARIABLE).is_some();
        let purpose = Purpose { id, options, needs_sources: survives_deaths, tag_mask };
        let mut failures = Vec::new();
        let real = RealEndpoint::open(&purpose, &mut failures).ok_or_else(|| failures.join("; "))?;
        let name = real.opened.name;
        link.send(&Report::Joined { opened: real.opened.clone(), failures });

        let engine = Engine::new(real, name, survives_deaths);
        let state = State { engine, link: link.into(), purpose, is_closed: false };
        let endpoint = Arc::new(Self { gate: Gate::new(state), agent: Mutex::default() });
        let served = Arc::clone(&endpoint);
        let agent = crate::thread::spawn("ckpt-fabric", move || agent::serve(&served.gate));
        *endpoint.agent.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(agent.map_err(|error| error.to_string())?);
        Ok(endpoint)
    }

    /// Gives `names` the program's next addresses.
    pub fn insert(&self, names: &[Name]) {
        static ASKED: Once = Once::new();
        let mut state = self.gate.enter();
        state.engine.insert(names);
        if state.engine.has_foreign_peer() {
            ASKED.call_once(agent::ask_for_round);
        }
    }

    /// Has a thread keep messages moving, for a program that may not poll again.
    pub fn progress_until_closed(self: Arc<Self>) {
        let step = move || {
            let mut state = self.gate.enter();
            (!state.is_closed).then(|| state.engine.progress())
        };
        let work = move || {
            while let Some(has_moved) = step() {
                if !has_moved {
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
        };
        crate::thread::spawn("ckpt-progress", work).expect("ckpt: cannot start a thread");
    }

    pub fn close(&self) {
        let mut state = self.gate.enter();
        state.engine.provider.close();
        state.is_closed = true;
        state.link.send(&Report::Leave { name: state.engine.name(), sent: state.engine.sent() });
        state.link.close();
        drop(state);
        if let Some(agent) = self.agent.lock().unwrap_or_else(PoisonError::into_inner).take() {
            let _ = agent.join();
        }
    }
}
