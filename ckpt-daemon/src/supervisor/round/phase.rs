//! The phases of a round.

/// They come in this order, except that a job which is to stop is not resumed. A checkpoint has none of a move's
/// phases, and a move ends with `Resume`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// A move starts the new host's proxies.
    SetUpNewHost,
    /// A move connects them with the others.
    Introduce,
    /// A move sends memory while the job runs.
    CopyAhead,
    Prepare,
    Pause,
    Freeze,
    Drain,
    Dump,
    /// A move restores the nodes on the new host.
    Arrive,
    Resume,
    Store,
    /// The launcher waits until the output from before the checkpoint is written.
    FlushOutput,
    /// The launcher writes the manifest.
    Commit,
}
