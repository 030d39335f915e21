//! The steps that the launcher asks of its proxies, and the type of each one's answer.
//!
//! The launcher sends the next step only when every living node has answered. In order:
//!
//! - a launch: `SetUp`, `Meet`, `Launch`
//! - a restart: `SetUp`, `Meet`, `Check`, `Restore`, `Resume`
//! - a round: `Prepare`, `Pause`, `Freeze`, `Drain`, `Dump`, `Resume`, `Store`
//! - a move: `SetUp` on the new host, `Introduce`, `CopyAhead` on the old host, a round's steps up to `Drain`,
//!   `HandOver`, `Arrive` on the new host, and `Switch`
//!
//! A round or a move that fails is called off at once. When the step's answers are in, every node gets
//! `Resume`, however far it got. To stop after a checkpoint, `Store` follows `Dump`.

use crate::job::{binding::Binding, settings::Settings};
use ckpt_abi::message::{NodeId, Rank, World};
use ckpt_lib::{doubt::Doubts, resource::MoveRole, tcp::Contact};
use ckpt_storage::{Attempt, Location, NodeImage};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, ffi::OsString, time::Duration};

/// One step's request, which knows the type of its answer.
pub trait StepRequest: Into<Step> {
    type Answer;

    /// Wraps what this step found, to be sent to the launcher.
    fn answer(&self, found: Self::Answer) -> StepAnswer;
}

/// Makes [`Step`], [`StepAnswer`] and [`StepKind`], with one variant each for a line `Name(Request) -> Answer`.
macro_rules! steps {
    ($($name:ident($request:ty) -> $answer:ty,)*) => {
        /// Work for every node at once.
        #[derive(Clone, Debug, Serialize, Deserialize)]
        pub enum Step {
            $($name($request),)*
        }

        /// What a step found. A proxy makes it with [`StepRequest::answer`].
        #[derive(Clone, Debug, Serialize, Deserialize)]
        pub enum StepAnswer {
            $($name($answer),)*
        }

        /// The name that a step and its answer share.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum StepKind {
            $($name,)*
        }

        impl Step {
            pub fn kind(&self) -> StepKind {
                match self {
                    $(Self::$name(_) => StepKind::$name,)*
                }
            }
        }

        impl StepAnswer {
            pub fn kind(&self) -> StepKind {
                match self {
                    $(Self::$name(_) => StepKind::$name,)*
                }
            }
        }

        $(
            impl From<$request> for Step {
                fn from(request: $request) -> Self {
                    Self::$name(request)
                }
            }

            impl StepRequest for $request {
                type Answer = $answer;

                fn answer(&self, found: $answer) -> StepAnswer {
                    StepAnswer::$name(found)
                }
            }
        )*
    };
}

steps! {
    SetUp(Box<SetUp>) -> Contact,
    Meet(Meet) -> (),
    Launch(Launch) -> (),
    Check(Check) -> Vec<String>,
    Restore(Restore) -> (),
    Prepare(Prepare) -> u64,
    Pause(Pause) -> Option<Rank>,
    Freeze(Freeze) -> (),
    Drain(Drain) -> (),
    Dump(Dump) -> (),
    Resume(Resume) -> Duration,
    Store(Store) -> Stored,
    Introduce(Introduce) -> (),
    CopyAhead(CopyAhead) -> u64,
    HandOver(HandOver) -> Option<NodeImage>,
    Arrive(Arrive) -> (),
    Switch(Switch) -> (),
    DrainDisk(DrainDisk) -> Result<(), String>,
}

/// Checks CRIU, the prefix and, for a first launch, the programs.
/// The answer says how the other proxies can reach this one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SetUp {
    /// The proxy fills this in from `ToProxy::World`.
    #[serde(skip)]
    pub world: World,
    pub node: NodeId,
    /// The node is running on another host, and is to move to this one.
    pub is_arriving: bool,
    pub binding: Binding,
    /// How many ranks earlier nodes have put on this host.
    pub ranks_before: u32,
    pub ranks_on_host: u32,
    pub settings: Settings,
    /// The launcher's `CUDA_VISIBLE_DEVICES`.
    pub visible_gpus: Option<String>,
    /// The launcher's `FI_PROVIDER`.
    pub providers: Option<String>,
    /// The prefix and its lease's generation. It is `None` under `--no-ckpoint`, and a dry run has no generation.
    pub prefix: Option<(Location, Option<u64>)>,
    /// The node's image, if this is a restart.
    pub image: Option<NodeImage>,
}

/// Connects the proxies to each other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Meet {
    /// Every node's contact, by node. It is `None` for one that was lost before the checkpoint.
    pub contacts: Vec<Option<Contact>>,
}

/// Starts the ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    /// The slots of each node's host, which steps are placed by.
    pub slots: Vec<u32>,
    pub reports_bindings: bool,
    /// A hash of the job's command line.
    pub job: u64,
    /// The files are first rolled back to the job's last launch, if that has not finished.
    pub rolls_back: bool,
    pub accepted: Doubts,
    /// Names what such a rollback displaces.
    pub label: String,
}

/// Compares the host with the image, and changes nothing.
/// The answer says what the restart would do to the user's files, a line for each change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    pub accepted: Doubts,
    /// The files to which the launcher writes the job's output, or did at the checkpoint.
    pub launcher_files: BTreeSet<OsString>,
}

/// Rolls files back and restores the job, frozen.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Restore {
    /// Names what this restart displaces, and differs from any other restart's.
    pub label: String,
}

/// Gets ready for a checkpoint while the job runs. The answer is the job's resident bytes on this node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Prepare {
    pub attempt: Attempt,
    /// The node's image in the previous checkpoint.
    pub base: Option<NodeImage>,
    /// The job will not go on after this checkpoint.
    pub stop: bool,
    /// The round is the pause of a move, and takes no checkpoint.
    pub is_move: bool,
}

/// Pauses the job root. Every message that the job has sent comes before the answer.
/// If the answer names a rank, that rank holds checkpoints off, and the launcher resumes and tries again soon.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pause;

/// Stops every process of the job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Freeze;

/// Reads the bytes that are in flight on the job's connections.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Drain {
    /// Random bytes that mark the end of the data on each connection.
    pub marker: [u8; 32],
}

/// Closes the network, has CRIU dump the processes, and copies their memory and files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dump;

/// Opens the network again and thaws the job. The answer is how long this node's ranks stood still.
/// A failure means that the job is lost.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resume;

/// Waits until the node's image is durable.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Store;

/// The answer to [`Store`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stored {
    pub image: NodeImage,
    pub memory_bytes: u64,
}

/// Tells all proxies of a move about each other, and proves that they can connect.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Introduce {
    pub role: MoveRole,
    /// Random bytes that name the move in the proxies' messages.
    pub tag: [u8; 32],
}

/// Sends memory to the new host while the job runs, until little is left. The answer is how many bytes that took.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CopyAhead;

/// Takes the place of `Dump` in a move. A node that leaves sends the rest of its memory, and answers with an image
/// of all else.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HandOver;

/// Checks the new host and restores the node there, frozen. Up to the answer, the move can still fail and cost nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Arrive {
    pub image: NodeImage,
    pub accepted: Doubts,
    /// Names what the move displaces on the new host's own disks.
    pub label: String,
}

/// Takes the place of `Resume` once the old host's proxies have been dismissed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Switch;

/// Moves what is on the host's own disk (`--ckpoint-local`) to the prefix, once the job is over.
/// The stages come in this order. The answer gives the cause if something is still undrained.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum DrainDisk {
    /// Drains the node's own images.
    Own,
    /// Drains its copies of the images that other nodes could not drain.
    Others,
    /// Removes the local copies.
    Vacate,
}

/// Why a step failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// The cause, in the user's terms. The launcher adds the host and the state of the job.
    pub cause: String,
    pub kind: FailureKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// The stored checkpoint is damaged, so an older one may do.
    Damage,
    /// The step failed because it was called off, so the cause lies with another node.
    CalledOff,
    Other,
}
