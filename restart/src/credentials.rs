//! Fitting saved threads to the user as they are now.
//!
//! Without privilege CRIU can neither change ids and groups nor raise a hard limit. The user may have
//! joined a group since, and the new host may have lower limits, so the images are given today's.

use anyhow::{Context, Result};
use ckpt_lib::criu::image::{Image, Message};
use nix::unistd::{getgid, getgroups, getuid};
use std::path::Path;

// Fields of CRIU's `core.proto`, `creds.proto` and `rlimit.proto`.
const TASK: u32 = 3;
const TASK_LIMITS: u32 = 8;
const LIMITS: u32 = 1;
const SOFT: u32 = 1;
const HARD: u32 = 2;
const THREAD: u32 = 5;
const THREAD_CREDENTIALS: u32 = 10;
const UIDS: [u32; 4] = [1, 3, 5, 7];
const GIDS: [u32; 4] = [2, 4, 6, 8];
const GROUPS: u32 = 14;
const CAPABILITY_SETS: [u32; 2] = [10, 11];

pub fn adapt(images: &Path, tids: impl Iterator<Item = i32>) -> Result<()> {
    let groups: Vec<u64> = getgroups()?.into_iter().map(|group| group.as_raw().into()).collect();
    for tid in tids {
        Image::edit(&images.join(format!("core-{tid}.img")), |entries| {
            let core = entries.first_mut().context("a thread's image is empty")?;
            edit_nested(core, &[THREAD, THREAD_CREDENTIALS], &|credentials| {
                set_credentials(credentials, &groups);
                Ok(())
            })?;
            edit_nested(core, &[TASK, TASK_LIMITS], &clamp_limits)
        })?;
    }
    Ok(())
}

fn edit_nested(message: &mut Message, path: &[u32], change: &dyn Fn(&mut Message) -> Result<()>) -> Result<()> {
    let Some((&field, rest)) = path.split_first() else { return change(message) };
    let Some(mut inner) = message.message(field)? else { return Ok(()) };
    edit_nested(&mut inner, rest, change)?;
    message.set_message(field, &inner)
}

fn set_credentials(credentials: &mut Message, groups: &[u64]) {
    UIDS.into_iter().for_each(|field| credentials.set_number(field, getuid().as_raw().into()));
    GIDS.into_iter().for_each(|field| credentials.set_number(field, getgid().as_raw().into()));
    credentials.set_numbers(GROUPS, groups);
    if !getuid().is_root() {
        CAPABILITY_SETS.into_iter().for_each(|field| credentials.set_numbers(field, &[0, 0]));
    }
}

fn clamp_limits(task_limits: &mut Message) -> Result<()> {
    let mut limits = task_limits.messages(LIMITS)?;
    for (limit, resource) in limits.iter_mut().zip(0..) {
        let mut ours = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `ours` outlives the call. nix names resources, but the image numbers them.
        nix::errno::Errno::result(unsafe { libc::getrlimit(resource, &mut ours) })?;
        for field in [SOFT, HARD] {
            limit.set_number(field, limit.number(field).unwrap_or(u64::MAX).min(ours.rlim_max));
        }
    }
    task_limits.set_messages(LIMITS, &limits)
}
