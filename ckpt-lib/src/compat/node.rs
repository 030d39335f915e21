//! The node of the first release, which names each resource itself, and the parts that `ckpt-restart`'s aliases need.

use crate::criu::{self, Criu, ReadyDump};
use crate::files::{Captured, Files};
use crate::freeze::{Freezer, Frozen};
use crate::memory::{self, Buffer, Staged};
use crate::node::round::run_dump;
use crate::node::streams::store_criu_images;
use crate::node::{Identity, RECORD_STREAM, SavedNode, images_folder};
use crate::sandbox::{self, Clocks, JOB_ROOT_PID, TimeNamespace};
use crate::tcp::{self, Network};
use crate::{host, job_root::JobRootEnds, peers::Peers, pipes::Shrunk, process, record};
use anyhow::{Context, Result};
use ckpt_abi::message::Rank;
use ckpt_storage::{ImageReader, ImageWriter, NodeImage};
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

/// A rank in the middle of a netlink query cannot be saved, but is soon out of it.
const FREEZE_TRIES: u64 = 40;

/// What a restart needs beside CRIU's images, the memory and the files.
#[derive(Debug, Serialize, Deserialize)]
#[deprecated(note = "use `ckpt_format::node::NodeRecord`")]
pub struct Record {
    pub identity: Identity,
    pub host: host::Facts,
    pub job: Frozen,
    pub pipes: Shrunk,
    pub clocks: Clocks,
    pub next_pid: i32,
    pub network: tcp::Saved,
    pub memory_bytes: u64,
}

/// Call `prepare`, `freeze`, `drain`, `dump` and `resume`; `resume` also ends a round at any earlier point.
#[deprecated(note = "use `ckpt_lib::node::RunningNode`")]
pub struct Node {
    pub criu: Criu,
    pub network: Network,
    pub files: Files,
    pub time: TimeNamespace,
    pub identity: Identity,
    pub freezer: Freezer,
    pub round: Round,
}

/// How far the round under way has got.
#[derive(Default)]
#[deprecated(note = "use `ckpt_lib::node::RunningNode`")]
pub struct Round {
    ready: Option<(ReadyDump, Buffer, u64)>,
    frozen: Option<(Frozen, Instant)>,
    pipes: Shrunk,
    network_disturbed: bool,
}

impl Round {
    /// A restored job stands as after a dump.
    pub fn restored(job: Frozen, pipes: Shrunk) -> Self {
        Self { ready: None, frozen: Some((job, Instant::now())), pipes, network_disturbed: true }
    }
}

/// A node's checkpoint, copied out of the job and not yet durable.
#[deprecated(note = "use `ckpt_lib::node::RunningNode`")]
pub struct Snapshot {
    record: Record,
    memory: Staged,
    files: Captured,
}

impl Node {
    /// Does all that can be done while the job runs. The round will use at most `room` bytes of
    /// memory. Returns an estimate of the job's.
    pub fn prepare(&mut self, mut buffer: Buffer, room: u64, peers: &dyn Peers) -> Result<u64> {
        self.round = Round::default();
        criu::empty_folder(&images_folder())?;
        let dump = self.criu.start_dump(JOB_ROOT_PID, &images_folder(), &self.time, peers)?;
        let memory_bytes = process::anonymous_bytes(JOB_ROOT_PID);
        // The job grows on until it is frozen.
        let length = room.min(memory_bytes + memory_bytes / 32 + (2 << 20));
        buffer.populate(length as usize, peers)?;
        self.round.ready = Some((dump, buffer, room - length));
        Ok(memory_bytes)
    }

    /// `ranks` gives the ranks' pids.
    pub fn freeze(&mut self, ranks: Vec<(Rank, i32)>, peers: &dyn Peers) -> Result<()> {
        let since = Instant::now();
        for tries in 1.. {
            let (job, _) = self.round.frozen.insert((self.freezer.freeze_tree(ranks.clone(), peers)?, since));
            if tries == FREEZE_TRIES || !self.network.mid_request(job)? {
                self.round.pipes = Shrunk::shrink_all(job);
                // The job root has yet to report it, and would do so again after every restart.
                if let Some((rank, _)) = ranks.iter().find(|(_, pid)| crate::process::was_killed(*pid)) {
                    anyhow::bail!("rank {rank} has just been killed");
                }
                self.files.settle(job, peers)?;
                break;
            }
            self.round.frozen.take().map(|(job, _)| job.thaw()).transpose()?;
            std::thread::sleep(Duration::from_millis(tries));
        }
        Ok(())
    }

    pub fn drain(&mut self, marker: [u8; 32], peers: &dyn Peers) -> Result<()> {
        let (job, _) = self.round.frozen.as_ref().context("the job is not frozen")?;
        self.round.network_disturbed = true;
        self.network.drain(job, marker, peers)
    }

    /// Once this returns, the job may thaw.
    pub fn dump(&mut self, image: &ImageWriter, peers: &dyn Peers) -> Result<Snapshot> {
        let (job, since) = self.round.frozen.as_ref().context("the job is not frozen")?;
        let (dump, buffer, room_for_files) = self.round.ready.take().context("the round was not prepared")?;
        let clocks = self.time.read()?;
        let network = self.network.close(job, peers)?;
        let externals = [self.files.externals(), self.network.externals()].concat();
        let run_criu = || run_dump(dump, &externals, job, *since, peers);
        let memory = memory::capture(job, &images_folder(), run_criu, buffer, image, peers)?;
        let files = self.files.capture(job, image, room_for_files, peers)?;
        let record = Record {
            identity: self.identity.clone(),
            host: host::Facts::of_this_host(self.criu.version)?,
            job: job.clone(),
            pipes: self.round.pipes.clone(),
            clocks,
            next_pid: sandbox::next_pid()?,
            network,
            memory_bytes: memory.bytes,
        };
        Ok(Snapshot { record, memory, files })
    }

    /// Returns how long the job stood still. After an error it must never run again.
    pub fn resume(&mut self, peers: &dyn Peers) -> Result<Duration> {
        let round = std::mem::take(&mut self.round);
        let Some((job, since)) = round.frozen else { return Ok(Duration::ZERO) };
        if round.network_disturbed {
            self.network.resume(&job, peers)?;
        }
        self.files.release(&job)?;
        round.pipes.grow_back();
        job.thaw()?;
        Ok(since.elapsed())
    }
}

/// A node's part of a checkpoint, durable.
#[derive(Debug)]
#[deprecated(note = "use `ckpt_lib::node::RunningNode`")]
pub struct Stored {
    pub image: NodeImage,
    pub memory_bytes: u64,
    /// For the next round.
    pub buffer: Buffer,
}

impl Snapshot {
    /// While the job runs on, and before the next `prepare`.
    pub fn store(self, image: ImageWriter, peers: &dyn Peers) -> Result<Stored> {
        let buffer = self.memory.store(&image, peers)?;
        self.files.store(&image, peers)?;
        store_criu_images(&image)?;
        record::put(&image, RECORD_STREAM, &self.record)?;
        anyhow::ensure!(!peers.called_off(), "the round was called off");
        Ok(Stored { image: image.finish()?, memory_bytes: self.record.memory_bytes, buffer })
    }
}

/// These let `ckpt_restart::restore` take the steps of a restart one by one, as it did in the first release.
#[doc(hidden)]
impl SavedNode {
    #[deprecated]
    pub fn compat_parts(&self) -> (&ImageReader, &Frozen) {
        (&self.image, &self.job)
    }

    #[deprecated]
    pub fn compat_unpack(&self) -> Result<()> {
        self.unpack()?;
        memory::restore::write_page_images(&self.image, &self.job, &images_folder())
    }

    #[deprecated]
    pub fn compat_verify(&self, peers: &dyn Peers) -> Result<()> {
        memory::restore::verify_bulk(&self.image, &self.job, None, peers)
    }

    #[deprecated]
    pub fn compat_restore(
        &self,
        criu: &Criu,
        pipes: &JobRootEnds,
        cpus: &[(Rank, Vec<usize>)],
        peers: &dyn Peers,
    ) -> Result<(Round, TimeNamespace, Identity)> {
        let (time, identity) = self.restore_processes(criu, pipes, cpus, peers)?;
        memory::restore::fill_bulk(&self.image, &self.job, &Default::default(), None, peers)?;
        Ok((Round::restored(self.job.clone(), Shrunk(self.record.shrunk_pipes.clone())), time, identity))
    }
}
