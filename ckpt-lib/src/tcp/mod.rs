//! The job's sockets as a resource. `docs/network.md` describes the protocol.
//!
//! | Module | Its job |
//! |---|---|
//! | `network` | [`Network`]: the steps of a round and of a restart, and the `Resource` trait |
//! | `save` | Surveys, pairs, drains and closes the sockets |
//! | `restore` | Binds and connects them again, and resends their bytes |
//! | `record` | Converts to and from the stored record |
//! | `sockets` | The borrowed sockets and their state |
//! | `addresses` | Where each node was and is, and the address table |
//! | `mesh`, `directory`, `timeout` | Messages between proxies, replies to their queries, and waiting for them |
//! | `parcels` | Carries the `fabric` resource's bytes over the mesh |
//! | `relay` | Carries the few connections that cannot be put straight back |
//! | `context` | What a node keeps of all these between rounds |

mod addresses;
mod context;
mod directory;
mod mesh;
mod network;
mod parcels;
mod record;
mod relay;
mod restore;
mod save;
mod sockets;
#[cfg(test)]
mod tests;
mod timeout;

pub use addresses::Contact;
pub use network::Network;
pub(crate) use parcels::Parcels;
pub use record::SavedSockets;
/// The first release's name, for the compatibility modules.
#[doc(hidden)]
pub use record::SavedSockets as Saved;
