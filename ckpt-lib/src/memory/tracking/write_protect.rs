//! Watching chosen pieces of a process, with a userfaultfd that only the proxy holds.

use super::Watch;
use super::piece::Piece;
use crate::freeze::Frozen;
use crate::memory::large::LargeArea;
use crate::memory::pages::is_within;
use crate::sys::pagemap::append;
use crate::sys::userfaultfd::{FLAGS, Userfaultfd};
use anyhow::Result;
use nix::errno::Errno;

const HUGE_PAGE_BYTES: u64 = 2 << 20;

#[derive(Debug, Default)]
pub struct WriteProtect {
    /// This is made when there is first something to watch.
    fd: Option<Userfaultfd>,
}

impl WriteProtect {
    /// `pieces` are those of `areas`. After an error, nothing may be taken for watched.
    pub fn watch(
        &mut self,
        job: &Frozen,
        pid: i32,
        areas: &[LargeArea],
        mut pieces: &mut [Piece],
        watch: Watch,
    ) -> Result<()> {
        for area in areas {
            let count = pieces.partition_point(|piece| piece.range.start < area.range.end);
            let in_area = pieces.split_off_mut(..count).expect("the count is within the list");
            let mut ranges = Vec::new();
            for piece in choose(in_area, area, watch) {
                append(&mut ranges, piece.range.clone());
                piece.note_watched();
            }
            if ranges.is_empty() {
                continue;
            }
            let fd = match &mut self.fd {
                Some(fd) => fd,
                none => none.insert(open_in(job, pid)?),
            };
            // A part of an area would become a mapping of its own, and `mremap` refuses to span two.
            fd.register(&area.range)?;
            ranges.iter().try_for_each(|range| fd.protect(range))?;
        }
        Ok(())
    }
}

/// Protecting a part of a huge page splits it, which slows the job down for good. So it is watched whole or not at all.
fn choose<'a>(pieces: &'a mut [Piece], area: &LargeArea, watch: Watch) -> impl Iterator<Item = &'a mut Piece> {
    let share_huge_page = |one: &Piece, next: &Piece| {
        one.range.start / HUGE_PAGE_BYTES == next.range.start / HUGE_PAGE_BYTES
            && is_within(&one.range, &area.pages.huge)
    };
    let groups = pieces.chunk_by_mut(share_huge_page);
    let wanted = groups.filter(move |group| watch == Watch::All || group.iter().all(Piece::is_quiet));
    wanted.flatten().filter(|piece| !piece.is_watched())
}

/// Has the process make a userfaultfd, and takes that away from it.
fn open_in(job: &Frozen, pid: i32) -> Result<Userfaultfd> {
    let fd = job.syscall(pid, libc::SYS_userfaultfd, &[FLAGS])?;
    if fd < 0 {
        return Err(Errno::from_raw(-fd as i32).into());
    }
    let borrowed = job.borrow_fd(pid, fd as i32);
    job.syscall(pid, libc::SYS_close, &[fd as u64])?;
    Ok(Userfaultfd::new(borrowed?)?)
}
