//! The pieces of one process.

use super::piece::{Piece, SAMPLE_BYTES, Sample};
use super::soft_dirty::SoftDirty;
use super::write_protect::WriteProtect;
use super::{ListedPiece, Watch};
use crate::freeze::Frozen;
use crate::memory::large::{self, LargeArea};
use crate::memory::pages::{PageRun, cut_into_chunks, is_within};
use crate::sys::kernel;
use crate::{audit, process};
use anyhow::{Result, ensure};
use ckpt_storage::ChunkName;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use procfs::process::Process;
use std::io::IoSliceMut;
use std::ops::Range;

/// One system call takes at most 1,024 addresses.
const SAMPLES_PER_CALL: usize = 512;

/// How the kernel is made to watch.
#[derive(Debug)]
enum Method {
    WriteProtect(WriteProtect),
    SoftDirty(SoftDirty),
}

#[derive(Debug)]
pub struct TrackedProcess {
    pid: i32,
    /// This tells it from a later process with the same pid.
    start_time: u64,
    method: Method,
    /// These are in order of address.
    pieces: Vec<Piece>,
}

impl TrackedProcess {
    /// Returns `known` if it is still that process. Returns `None` if a device may write to the process's memory, as
    /// no page table shows that.
    pub fn if_trackable(pid: i32, known: Option<Self>) -> Option<Self> {
        let pinned_kib = Process::new(pid).and_then(|process| process.status()).ok()?.vmpin?;
        if pinned_kib > 0 || process::mappings(pid).ok()?.iter().any(|mapping| audit::is_special(pid, mapping)) {
            return None;
        }
        let start_time = process::stat(pid)?.starttime;
        Some(known.filter(|known| known.start_time == start_time).unwrap_or_else(|| Self::new(pid, start_time)))
    }

    fn new(pid: i32, start_time: u64) -> Self {
        let method = match kernel::ASYNC_WRITE_PROTECT.is_available() {
            true => Method::WriteProtect(WriteProtect::default()),
            false => Method::SoftDirty(SoftDirty::default()),
        };
        Self { pid, start_time, method, pieces: Vec::new() }
    }

    pub fn forget(&mut self) {
        *self = Self::new(self.pid, self.start_time);
    }

    pub fn pieces(&self) -> impl Iterator<Item = ListedPiece> {
        let run_of = |piece: &Piece| PageRun { pid: self.pid, range: piece.range.clone(), bulk: true };
        self.pieces.iter().map(move |piece| (run_of(piece), piece.contents()))
    }

    pub fn note_contents(&mut self, range: &Range<u64>, name: ChunkName) {
        let index = self.pieces.partition_point(|piece| piece.range.start < range.start);
        if let Some(piece) = self.pieces.get_mut(index).filter(|piece| piece.range == *range) {
            piece.note_contents(name);
        }
    }

    /// Samples the pieces that are not watched. The process may run.
    pub fn survey(&mut self) -> Result<()> {
        self.update()?;
        let (watched, mut others): (Vec<_>, Vec<_>) = self.pieces.iter_mut().partition(|piece| piece.is_watched());
        watched.into_iter().for_each(Piece::note_clean_round);
        for pieces in others.chunks_mut(SAMPLES_PER_CALL) {
            // A piece may have been unmapped this moment.
            let samples = read_samples(self.pid, pieces).unwrap_or_default();
            pieces.iter_mut().zip(samples).for_each(|(piece, sample)| piece.note_sample(sample));
        }
        Ok(())
    }

    /// Watching begins only in a frozen job. In a running one, a direct read or another rank's write might have got
    /// hold of a page before, and fill it afterwards with no fault.
    pub fn update_and_watch(&mut self, job: &Frozen, watch: Watch) -> Result<()> {
        let areas = self.update()?;
        let watched = match &mut self.method {
            Method::WriteProtect(method) => method.watch(job, self.pid, &areas, &mut self.pieces, watch),
            Method::SoftDirty(method) => method.watch(self.pid, &mut self.pieces, watch),
        };
        if let Err(error) = watched {
            tracing::debug!("cannot track the writes of {}: {error:#}", job.describe(self.pid));
            self.forget();
            self.update()?;
        } else if !large::ranges(self.pid)?.iter().eq(areas.iter().map(|area| &area.range)) {
            // Watching has joined an area to its neighbour, which may have been too small to have pieces.
            self.update()?;
        }
        Ok(())
    }

    /// Lists the pieces anew, and keeps the contents only of those that are clean.
    fn update(&mut self) -> Result<Vec<LargeArea>> {
        let areas = match &self.method {
            Method::WriteProtect(_) => large::list(self.pid)?,
            Method::SoftDirty(method) => method.list(self.pid)?,
        };
        let mut known = std::mem::take(&mut self.pieces).into_iter().peekable();
        for LargeArea { pages, .. } in &areas {
            for range in pages.used.iter().flat_map(cut_into_chunks) {
                while known.next_if(|piece| piece.range.start < range.start).is_some() {}
                let mut piece = known.next_if(|piece| piece.range == range).unwrap_or_else(|| Piece::new(range));
                if !is_within(&piece.range, &pages.clean) {
                    piece.note_unclean();
                }
                self.pieces.push(piece);
            }
        }
        Ok(areas)
    }
}

fn read_samples(pid: i32, pieces: &[&mut Piece]) -> Result<Vec<Sample>> {
    let addresses = pieces.iter().flat_map(|piece| piece.sample_addresses());
    let places: Vec<_> = addresses.map(|address| RemoteIoVec { base: address as usize, len: SAMPLE_BYTES }).collect();
    let mut samples = vec![Sample::default(); pieces.len()];
    let into = IoSliceMut::new(samples.as_flattened_mut().as_flattened_mut());
    let length = process_vm_readv(Pid::from_raw(pid), &mut [into], &places)?;
    ensure!(length == places.len() * SAMPLE_BYTES, "its memory has been unmapped");
    Ok(samples)
}

#[test]
fn a_process_is_not_tracked_while_a_device_may_write_to_its_pinned_pages() {
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Command, Stdio};
    // For a user other than root, an io_uring counts a registered buffer as an RDMA device does. The ring is not mapped.
    let script = "import ctypes, os
os.getuid() or os.setuid(65534)
call, page = ctypes.CDLL(None).syscall, ctypes.create_string_buffer(4096)
print(flush=True), input()
ring = call(425, 1, ctypes.create_string_buffer(120))
assert call(427, ring, 0, (ctypes.c_size_t * 2)(ctypes.addressof(page), 4096), 1) == 0
print(flush=True), input()";
    let mut child =
        Command::new("python3").args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    for is_trackable in [true, false] {
        lines.next().unwrap().unwrap();
        assert_eq!(TrackedProcess::if_trackable(child.id() as i32, None).is_some(), is_trackable);
        writeln!(child.stdin.as_ref().unwrap()).unwrap();
    }
    assert!(child.wait().unwrap().success());
}
