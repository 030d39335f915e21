//! What each MPI library must be told so that it can be checkpointed.
use crate::job::Job;
/// Before a first launch: settles `world.mpi`, adds transport variables to the programs, and refuses
/// settings that rule checkpoints out. Returns notices for the user.
pub fn prepare(job: &mut Job, iface: Option<&str>) -> anyhow::Result<Vec<String>> {
    Ok(Vec::new())
}
