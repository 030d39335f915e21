//! The fabric record: which endpoints of the stand-in libfabric a restart must open again.
//!
//! Their messages are not here. A drain has left those in the processes' own memory.

use crate::{OptionalRecord, Record, tcp::Descriptor};
use serde::{Deserialize, Serialize};

/// One node's use of the stand-in at a checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FabricRecord {
    /// Whether the job's ranks get the stand-in. This is the same on all nodes.
    pub is_enabled: bool,
    /// How often the job's endpoints have been opened again.
    pub epoch: u32,
    /// The serial number of the node's next endpoint.
    pub next_serial: u32,
    /// The id of each open endpoint, and its process.
    pub endpoints: Vec<(u64, i32)>,
    /// The descriptors that stood for RDMA devices. In CRIU's images they are `/dev/null`.
    pub devices: Vec<Descriptor>,
}

impl Record for FabricRecord {
    const NAME: &'static str = "fabric record";
    const VERSION: u32 = 1;
}

impl OptionalRecord for FabricRecord {
    const STREAM: &'static str = "fabric";
}
