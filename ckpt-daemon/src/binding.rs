//! Binding ranks to CPUs.
use serde::{Deserialize, Serialize};
/// `-bind-to`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Binding {
    #[default]
    None,
}
impl Binding {
    /// The CPUs of this host for `count` ranks, of which the first is the host's rank number `first`.
    /// An empty set means no binding.
    pub fn cpu_sets(&self, first: usize, count: usize) -> anyhow::Result<Vec<Vec<usize>>> {
        Ok(vec![Vec::new(); count])
    }
}
