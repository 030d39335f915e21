//! Lets launches that ask for no checkpoints run in one folder at once, although a prefix holds only one job.

use super::{launch, try_launch};
use crate::{job::Request, report::notices, supervisor::notice::Refusal};
use anyhow::{Result, anyhow};
use ckpt_storage::{Location, Store};
use std::fs;

/// Does as [`launch`]. If another such launch has the prefix, and no checkpoint, this one gets a prefix beside it, which
/// stays only if it is checkpointed after all.
pub fn launch_beside_others(request: Request) -> Result<u8> {
    let request = Request { shares_folder: true, ..request };
    let refusal = match try_launch(request.clone())? {
        Ok(status) => return Ok(status),
        Err(refusal) => refusal,
    };
    let is_in_use = matches!(refusal, Refusal::PrefixInUse { shares_folder: true, .. });
    let Some(usual) = request.prefix.directory().filter(|_| is_in_use && holds_no_checkpoint(&request.prefix)) else {
        return Err(anyhow!(notices::refusal(&refusal, &request.prefix)));
    };
    let folder = usual.with_extension(hex::encode(ckpt_lib::secret::random::<4>()?));
    let prefix = Location::parse(folder.as_os_str())?;
    tracing::debug!("{} is in use, so this job has the prefix {prefix}", request.prefix);
    let status = launch(Request { prefix: prefix.clone(), ..request });
    if holds_no_checkpoint(&prefix) {
        let _ = fs::remove_dir_all(folder);
    } else if folder.exists() {
        tracing::warn!("this job's checkpoints are in {prefix}, as another job had the usual prefix");
    }
    status
}

fn holds_no_checkpoint(prefix: &Location) -> bool {
    Store::open(prefix, false).and_then(|store| store.numbers()).is_ok_and(|numbers| numbers.is_empty())
}
