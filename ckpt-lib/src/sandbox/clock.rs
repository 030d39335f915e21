//! The job's monotonic clocks, which go on after a restart from where they stood.
//!
//! An unprivileged CRIU does not set them, so the job and CRIU both run in a time namespace of ours.

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};

const NANOS: i64 = 1_000_000_000;

/// Readings or offsets of the two clocks that count from boot, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Clocks {
    monotonic: i64,
    boottime: i64,
}

impl Clocks {
    fn now() -> Result<Self> {
        let read = |clock| clock_gettime(clock).map(|time| time.tv_sec() * NANOS + time.tv_nsec());
        Ok(Self { monotonic: read(ClockId::CLOCK_MONOTONIC)?, boottime: read(ClockId::CLOCK_BOOTTIME)? })
    }

    fn plus(self, sign: i64, other: Self) -> Self {
        Self {
            monotonic: self.monotonic.saturating_add(other.monotonic.saturating_mul(sign)),
            boottime: self.boottime.saturating_add(other.boottime.saturating_mul(sign)),
        }
    }

    fn parse_offsets(text: &str) -> Option<Self> {
        let mut offsets = text.lines().map(|line| {
            let mut fields = line.split_whitespace().skip(1).map(str::parse::<i64>);
            Some(fields.next()?.ok()? * NANOS + fields.next()?.ok()?)
        });
        Some(Self { monotonic: offsets.next()??, boottime: offsets.next()?? })
    }

    fn format_offsets(self) -> String {
        [("monotonic", self.monotonic), ("boottime", self.boottime)]
            .map(|(name, offset)| format!("{name} {} {}\n", offset.div_euclid(NANOS), offset.rem_euclid(NANOS)))
            .concat()
    }
}

/// A time namespace for processes that the proxy starts. The proxy itself keeps the host's clocks.
#[derive(Debug)]
pub struct TimeNamespace {
    handle: File,
    ahead: Clocks,
}

impl TimeNamespace {
    /// Its clocks start from `reading`, or are the host's.
    pub fn new(reading: Option<Clocks>) -> Result<Self> {
        // On a thread of its own: older kernels let a thread that has unshared time start no other.
        let make = move || -> Result<Self> {
            let ahead = match reading {
                Some(reading) => reading.plus(-1, Clocks::now()?),
                None => Clocks::default(),
            };
            unshare(CloneFlags::from_bits_retain(libc::CLONE_NEWTIME))?;
            let thread = format!("/proc/{}", nix::unistd::gettid());
            let offsets = format!("{thread}/timens_offsets");
            let inherited = Clocks::parse_offsets(&fs::read_to_string(&offsets)?).context("strange offsets")?;
            fs::write(&offsets, inherited.plus(1, ahead).format_offsets())?;
            Ok(Self { handle: File::open(format!("{thread}/ns/time_for_children"))?, ahead })
        };
        crate::parallel::on_own_thread(make)
            .context("cannot make a time namespace; that takes Linux 5.6 with CONFIG_TIME_NS")
    }

    /// What the job's clocks show now.
    pub fn read(&self) -> Result<Clocks> {
        Ok(Clocks::now()?.plus(1, self.ahead))
    }
}

impl AsFd for TimeNamespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

#[test]
fn a_negative_offset_keeps_its_nanoseconds_positive() {
    let offsets = Clocks { monotonic: -1_250_000_000, boottime: 7 };
    assert_eq!(offsets.format_offsets(), "monotonic -2 750000000\nboottime 0 7\n");
    assert_eq!(Clocks::parse_offsets(&offsets.format_offsets()), Some(offsets));
}
