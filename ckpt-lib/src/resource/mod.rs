//! What every kind of thing that a job holds must do to be saved and restored.

mod context;

pub use context::{
    Arrival, CheckContext, EmbeddedRecords, FrozenContext, IntroduceContext, LaunchContext, MemoryBudget, MoveRole,
    PrepareContext, RestoreContext, SaveContext, StoreContext,
};

use crate::coordinator::Coordinator;
use crate::freeze::Frozen;
use crate::memory::PageSender;
use anyhow::Result;
use std::sync::atomic::AtomicBool;

/// One kind of thing that a job holds and that CRIU cannot save alone: memory, files, sockets, and so on.
///
/// A resource has a folder in this crate, a record in `ckpt-format`, and a line in the ordered list in
/// `node/resources.rs`. Its value lives as long as the proxy, and keeps what one step leaves for the next.
/// Every step does nothing by default. If a restart would go wrong without the new record, raise the version of
/// the node record too, so that earlier releases refuse the checkpoint.
///
/// # The order of calls
///
/// The node calls a step on every resource before it goes on to the next step. It walks the list *down* on the way
/// to CRIU, and *up* on the way back, so what is taken from the job first is given back last. All nodes take each
/// step, so a step may use an all-gather.
///
/// A launch calls [`launch`](Self::launch) and then [`start`](Self::start). A checkpoint round goes like this, where a
/// new number means that every node has finished the rows above:
///
/// | | The job | Step | Walk |
/// |---|---|---|---|
/// | 1 | runs | [`survey`](Self::survey), then [`prepare`](Self::prepare) | down |
/// | 2 | runs | [`before_freeze`](Self::before_freeze) | down |
/// | | is frozen | [`needs_to_run_on`](Self::needs_to_run_on), then [`quiesce`](Self::quiesce) | down |
/// | 3 | is frozen | [`drain`](Self::drain) | down |
/// | 4 | is frozen | [`before_dump`](Self::before_dump), then [`during_dump`](Self::during_dump) | down |
/// | | is frozen | [`save`](Self::save) | up |
/// | 5 | is frozen | [`resume`](Self::resume), and then the job thaws | up |
/// | | runs | [`after_thaw`](Self::after_thaw) | up |
/// | 6 | runs | [`store`](Self::store) | up |
/// | | runs | [`end_round`](Self::end_round) | up |
///
/// A round that fails on any node skips to `resume`, if the job was frozen, `after_thaw` and `end_round`. A job that
/// stops after its checkpoint skips `resume` and `after_thaw`. A restart goes like this:
///
/// | | The job | Step | Walk |
/// |---|---|---|---|
/// | 1 | is only an image | [`check`](Self::check) | up |
/// | | is only an image | [`verify`](Self::verify), if a `check` on any node has announced a change | up |
/// | 2 | is only an image | [`restore`](Self::restore), and then CRIU restores the processes | down |
/// | | is frozen | [`finish_restore`](Self::finish_restore) | up |
/// | | is frozen | [`start`](Self::start) | down |
/// | 3 | is frozen | [`resume`](Self::resume), and then the job thaws | up |
/// | | runs | [`after_thaw`](Self::after_thaw) | up |
/// | | runs | [`end_round`](Self::end_round) | up |
///
/// A move is a round on the nodes that leave, and a restart on their new host. The nodes that stay only stand still:
///
/// | | The job | Nodes that leave | Nodes that stay | The new host |
/// |---|---|---|---|---|
/// | 1 | runs | [`introduce`](Self::introduce) | `introduce` | `introduce`, of the network alone |
/// | 2 | runs | [`watch_writes`](Self::watch_writes) and [`copy_ahead`](Self::copy_ahead), a few times | | |
/// | 3 | | a round's rows 1 to 3 | the same | |
/// | 4 | is frozen | [`hand_over`](Self::hand_over), and a round's rows 4 and 6 | `hand_over` | |
/// | 5 | is frozen | | | a restart's rows 1 and 2 |
/// | 6 | is frozen | end | [`note_move`](Self::note_move), and a restart's row 3 | a restart's row 3 |
///
/// Until row 6 a move can fail as a round does, so the new host must not touch what the job shares.
///
/// # Decisions that `ckpt-restart` makes
///
/// That crate decides, and a resource acts. Which files a restart changes is such a decision: the `files` folder
/// defines the rollback plan as plain data, and the type of a function that makes one. The proxy hands
/// `ckpt-restart`'s function to the resource as it is built. The resource calls it in `check`, keeps the plan, and
/// carries it out in `restore`.
#[allow(unused_variables)]
pub trait Resource: Send {
    /// Gets ready for ranks that start from the beginning.
    fn launch(&mut self, context: &LaunchContext) -> Result<()> {
        Ok(())
    }

    /// Starts whatever watches the running job. No rank has run in this sandbox yet.
    fn start(&mut self) -> Result<()> {
        Ok(())
    }

    /// Fails if the running job is known to hold what cannot be saved. Returns by how many bytes the job's memory will
    /// grow in `before_freeze`.
    fn survey(&mut self, coordinator: &dyn Coordinator) -> Result<u64> {
        Ok(0)
    }

    /// Does all that can be done before the job is frozen, to keep the pause short.
    fn prepare(&mut self, context: &PrepareContext) -> Result<()> {
        Ok(())
    }

    /// Takes from the job what only its running threads can give up. The pause counts from here.
    /// It is called again whenever the job has been let run on.
    fn before_freeze(&mut self, coordinator: &dyn Coordinator) -> Result<()> {
        Ok(())
    }

    /// Whether the job was frozen at a moment that cannot be saved, and that will soon pass. If so the node lets
    /// it run briefly and asks again, a limited number of times. This must not change the job.
    fn needs_to_run_on(&mut self, job: &Frozen) -> Result<bool> {
        Ok(false)
    }

    /// Brings this node's part into a state that can be saved, or fails with what is in the way.
    /// Other nodes may still be running.
    fn quiesce(&mut self, context: &FrozenContext) -> Result<()> {
        Ok(())
    }

    /// Takes in what is in flight between nodes, now that all are frozen.
    /// `marker` is random, and the same on every node.
    fn drain(&mut self, marker: [u8; 32], context: &FrozenContext) -> Result<()> {
        Ok(())
    }

    /// Closes or hides what CRIU must not see. Returns the names, for CRIU's `external` option, of the files that
    /// CRIU is to leave to this resource.
    fn before_dump(&mut self, context: &SaveContext) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Copies on a second thread while CRIU dumps. CRIU is the job's tracer meanwhile, so this may only read the
    /// job. It should end early once `dump_failed` is set.
    fn during_dump(&mut self, context: &SaveContext, dump_failed: &AtomicBool) -> Result<()> {
        Ok(())
    }

    /// Secures everything that the job could change once it thaws: in memory as far as the budget goes, and
    /// straight in the image beyond that.
    fn save(&mut self, context: &SaveContext) -> Result<()> {
        Ok(())
    }

    /// Gives the job back what the steps above took from it, however far they got, or what a restore has left
    /// closed. An error means that the job must never run again.
    fn resume(&mut self, context: &FrozenContext) -> Result<()> {
        Ok(())
    }

    /// Gives back what `before_freeze` took, however far that got, or what was taken before the image was made.
    /// An error means that the job is lost.
    fn after_thaw(&mut self, coordinator: &dyn Coordinator) -> Result<()> {
        Ok(())
    }

    /// Writes what `save` holds in memory to the image, along with the resource's record.
    fn store(&mut self, context: &mut StoreContext) -> Result<()> {
        Ok(())
    }

    /// Drops whatever the round still holds. It may be called again, and with no round under way.
    fn end_round(&mut self) {}

    /// Reads the resource's record, and fails if this host cannot take it back. It changes nothing outside the
    /// sandbox. Returns a line for each change that `restore` will make to what is the user's.
    fn check(&mut self, context: &CheckContext) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Reads whatever `check` has not, so that damage shows before anything of the user's is changed.
    fn verify(&mut self, context: &CheckContext) -> Result<()> {
        Ok(())
    }

    /// Puts back what CRIU needs to find, and edits CRIU's images to match.
    fn restore(&mut self, context: &RestoreContext) -> Result<()> {
        Ok(())
    }

    /// Puts back the rest, now that CRIU has restored the processes.
    fn finish_restore(&mut self, context: &RestoreContext) -> Result<()> {
        Ok(())
    }

    /// Learns where the nodes will be after a move, and proves that they will reach each other. Nothing changes yet.
    fn introduce(&mut self, context: &IntroduceContext) -> Result<()> {
        Ok(())
    }

    /// Starts to watch what `copy_ahead` will copy. Only this node is frozen, and only for a moment.
    fn watch_writes(&mut self, job: &Frozen) -> Result<()> {
        Ok(())
    }

    /// Sends to the new host, while the job runs, what it lacks. Returns how many bytes that was.
    fn copy_ahead(&mut self, new_host: &PageSender, coordinator: &dyn Coordinator) -> Result<u64> {
        Ok(0)
    }

    /// Fails if the nodes that leave cannot be parted from those that stay. On the latter it takes the place of
    /// `before_dump`, as far as the former depend on that.
    fn hand_over(&mut self, role: MoveRole, context: &FrozenContext) -> Result<()> {
        Ok(())
    }

    /// Tells a node that stays that the others have moved, so that `resume` joins them on their new host.
    fn note_move(&mut self) {}
}
