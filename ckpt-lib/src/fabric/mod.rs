//! RDMA as a resource: the proxy's side of the stand-in libfabric. `docs/rdma.md` describes the protocol.
//!
//! | Module | Its job |
//! |---|---|
//! | `choice`, `host` | Decide between RDMA and TCP, from what the hosts have |
//! | `resource` | The steps of a round and of a restart |
//! | `endpoints` | The connections to the node's endpoints |
//! | `drain`, `reopen` | What all endpoints of the job do together |
//! | `devices` | Keeps devices from CRIU |

mod choice;
mod devices;
mod drain;
mod endpoints;
mod host;
mod reopen;
mod resource;

pub use crate::sys::fabric_trial::TrialEndpoint;
pub use choice::{NetworkChoice, NetworkPlan, NetworkRequest, RDMA_PROVIDERS};
pub(crate) use devices::OwnDevices;
pub use host::{HostRdma, sent_packets};
pub(crate) use resource::FabricResource;
pub use resource::{FabricConfig, uses_stand_in};
