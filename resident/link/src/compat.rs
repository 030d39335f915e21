//! Deprecated aliases of the items in `ckpt_abi`.

#[deprecated(note = "use `ckpt_abi::addresses`")]
pub mod addresses {
    pub use ckpt_abi::addresses::*;
}

#[deprecated(note = "use `ckpt_abi::call`")]
pub mod call {
    pub use ckpt_abi::call::{SIGTERM_GUARD_VARIABLE as SHIELD_VARIABLE, *};
}

#[deprecated(note = "use `ckpt_abi::frame`")]
pub mod frame {
    pub use ckpt_abi::frame::*;
}

#[deprecated(note = "use `ckpt_abi::message`")]
#[allow(deprecated)]
pub mod message {
    pub use ckpt_abi::message::*;
    use serde::{Deserialize, Serialize};
    use serde_bytes::ByteBuf;

    /// [`ckpt_abi::message::ToRoot`], without the messages that were added for steps.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    pub enum ToRoot {
        Launch(Box<Launch>),
        Pause,
        Resume { restarted: bool },
        Job(Down),
    }

    /// [`ckpt_abi::message::FromRoot`], without the messages that were added for steps.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    pub enum FromRoot {
        Hello { version: u32 },
        Paused { pids: Vec<(Rank, i32)> },
        Held { rank: Rank },
        Job(Up),
    }

    /// [`ckpt_abi::message::Down`], without the messages that were added for steps.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    pub enum Down {
        Signal(i32),
        Stdin(ByteBuf),
        StdinEnd,
        OutputAck(u64),
        CheckpointOver { complete: bool },
        Hub(HubReply),
    }

    /// [`ckpt_abi::message::Up`], without the messages that were added for steps.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    pub enum Up {
        Output { rank: Rank, stream: Stream, bytes: ByteBuf },
        StdinAck(u64),
        Exited { rank: Rank, exit: Exit, mpi: MpiStage },
        Abort { rank: Rank, code: i32 },
        CheckpointWanted,
        Notice(String),
        Fatal(String),
        Hub(HubRequest),
    }
}

#[deprecated(note = "use `ckpt_abi::paths`")]
pub mod paths {
    pub use ckpt_abi::paths::{MPI_HOOKS as PROBE, *};
}

#[deprecated(note = "use `ckpt_abi::search`")]
pub mod search {
    pub use ckpt_abi::search::*;
}

#[deprecated(note = "use `ckpt_abi::written`")]
pub mod written {
    pub use ckpt_abi::written::*;
}

#[deprecated(note = "use `ckpt_abi::VERSION`")]
pub const VERSION: u32 = ckpt_abi::VERSION;
