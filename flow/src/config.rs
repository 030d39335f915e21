//! The controller's settings, and the TOML file that gives them.

use crate::modules::{Module, Pin, Spread};
use anyhow::{Result, anyhow, ensure};
use ckpt_abi::flow::Primitive;
use serde::Deserialize;
use std::collections::BTreeMap;

/// Fewer entries would not hold a switch's rules for the controller itself, and for a few neighbours.
pub(crate) const LEAST_MAX_FLOWS: usize = 64;
/// The key under `[primitives]` that stands for all of MPI's primitives that are not named.
const DEFAULT: &str = "default";

/// The controller's settings.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The most entries in all tables of one switch.
    pub(crate) max_flows: usize,
    /// A flow's entry is removed when it has been unused for this long.
    pub(crate) idle_seconds: u16,
    /// This decides which hash values ECMP gives to which link.
    pub(crate) ecmp_seed: u64,
    primitives: BTreeMap<String, Routing>,
}

/// The braces make serde refuse keys that a module does not have.
#[derive(Debug, Deserialize)]
#[serde(tag = "module", rename_all = "lowercase", deny_unknown_fields)]
#[serde(expecting = r#"a module, such as { module = "spread" } or { module = "pin", spine = "NAME" }"#)]
enum Routing {
    Pin { spine: String },
    Spread {},
    Ecmp {},
}

impl Default for Config {
    fn default() -> Self {
        Self { max_flows: 16_384, idle_seconds: 30, ecmp_seed: 0, primitives: BTreeMap::new() }
    }
}

impl Config {
    /// Reads the text of a settings file.
    pub fn parse(text: &str) -> Result<Self> {
        let config: Self = toml::from_str(text).map_err(|error| anyhow!("{}", error.to_string().trim_end()))?;
        ensure!(config.max_flows >= LEAST_MAX_FLOWS, "max_flows must be at least {LEAST_MAX_FLOWS}");
        ensure!(config.idle_seconds > 0, "idle_seconds must be at least 1");
        let mut names = Primitive::NAMES.map(|(_, name)| name).to_vec();
        names.push(DEFAULT);
        for name in config.primitives.keys() {
            ensure!(names.contains(&name.as_str()), "{name:?} is no primitive; they are {}", names.join(", "));
        }
        Ok(config)
    }

    /// A switch has this much room for the entries of single flows, and as much again for all others.
    pub(crate) fn half_of_max_flows(&self) -> usize {
        self.max_flows / 2
    }

    /// Makes the module of each primitive that does not take ECMP.
    pub(crate) fn modules(&self) -> BTreeMap<Primitive, Box<dyn Module>> {
        let module = |primitive| -> Option<Box<dyn Module>> {
            match self.routing_of(primitive) {
                Routing::Pin { spine } => Some(Box::new(Pin { spine: spine.clone() })),
                Routing::Spread {} => Some(Box::new(Spread)),
                Routing::Ecmp {} => None,
            }
        };
        Primitive::all().filter_map(|primitive| Some((primitive, module(primitive)?))).collect()
    }

    /// Lists the switches that the file names.
    pub(crate) fn spines(&self) -> impl Iterator<Item = &str> {
        self.primitives.values().filter_map(|routing| match routing {
            Routing::Pin { spine } => Some(spine.as_str()),
            Routing::Spread {} | Routing::Ecmp {} => None,
        })
    }

    fn routing_of(&self, primitive: Primitive) -> &Routing {
        let default = self.primitives.get(DEFAULT).filter(|_| primitive != Primitive::Checkpoint);
        self.primitives.get(&primitive.to_string()).or(default).unwrap_or(&Routing::Spread {})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_stands_for_mpis_primitives_and_not_for_checkpoints() {
        let config = Config::parse("[primitives]\ndefault.module = 'ecmp'\nbcast = { module = 'pin', spine = 's' }");
        let modules = config.unwrap().modules();
        let per_flow: Vec<_> =
            modules.iter().map(|(&primitive, module)| (primitive, module.chooses_per_flow())).collect();
        assert_eq!(per_flow, [(Primitive::Bcast, false), (Primitive::Checkpoint, true)]);
    }

    #[test]
    fn a_mistake_is_refused_by_name() {
        for (text, expected) in [
            ("max_flow = 100", "unknown field `max_flow`"),
            ("max_flows = 10", "at least 64"),
            ("idle_seconds = 0", "at least 1"),
            ("[primitives]\nMPI_Bcast.module = 'spread'", "\"MPI_Bcast\" is no primitive; they are other, send"),
            ("[primitives]\nbcast = 'spread'", "expected a module, such as"),
            ("[primitives]\nbcast.module = 'pin'", "missing field `spine`"),
            ("[primitives]\nbcast = { module = 'spread', spine = 's' }", "unknown field `spine`"),
            ("\n[primitives]\nbcast.module = 'fast'", "line 3"),
        ] {
            let error = Config::parse(text).unwrap_err().to_string();
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
