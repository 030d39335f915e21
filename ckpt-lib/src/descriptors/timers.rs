//! The timers that CRIU restores wrongly or not at all.
//!
//! It disarms a periodic timerfd whose last expiry has not been read, and shifts one that is set to a time of day.
//! So we set every timerfd ourselves. It also fails on a POSIX timer that refers to a thread which has ended.

use crate::criu::images::{self, PosixTimer};
use crate::freeze::Frozen;
use crate::process::OpenFd;
use crate::resource::{FrozenContext, Resource, RestoreContext, SaveContext, StoreContext};
use crate::{record, sys};
use anyhow::{Context, Result};
use ckpt_format::descriptors::{TimerFd, TimersRecord};
use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::time::{Duration, UNIX_EPOCH};

/// The ID that `/proc` shows for the processor-time clock of the thread that has made a timer.
pub const CREATORS_CLOCK: i32 = -2;

/// The timers of a node's processes.
#[derive(Default)]
pub struct TimersResource {
    timer_fds: Vec<(OpenFd, TimerFd)>,
}

impl Resource for TimersResource {
    fn quiesce(&mut self, context: &FrozenContext) -> Result<()> {
        let timers = context.job.open_fds()?.iter().filter(|open| open.anonymous_kind() == Some("timerfd"));
        self.timer_fds = timers.map(|open| Ok((open.clone(), read(context.job, open)?))).collect::<Result<_>>()?;
        Ok(())
    }

    /// A timer looks disarmed for the moment between its expiry and the kernel's interrupt, so those are read again.
    fn save(&mut self, context: &SaveContext) -> Result<()> {
        for (open, timer) in self.timer_fds.iter_mut().filter(|(_, timer)| timer.value.is_zero()) {
            *timer = read(context.job, open)?;
        }
        Ok(())
    }

    fn store(&mut self, context: &mut StoreContext) -> Result<()> {
        let timer_fds = self.timer_fds.drain(..).map(|(_, timer)| timer).collect();
        record::write_optional(context.image, TimersRecord { timer_fds })
    }

    fn restore(&mut self, context: &RestoreContext) -> Result<()> {
        let tids = context.job.tids().collect();
        for pid in context.job.pids() {
            images::edit_core(context.criu_images, pid, |core| {
                let timers = core.process.as_mut().and_then(|process| process.timers.as_mut());
                timers.into_iter().flat_map(|timers| &mut timers.posix).for_each(|timer| fit(timer, &tids));
                Ok(())
            })?;
        }
        Ok(())
    }

    fn finish_restore(&mut self, context: &RestoreContext) -> Result<()> {
        let TimersRecord { timer_fds } = record::read_optional(context.image)?;
        for TimerFd { descriptor, flags, value, interval, unread } in timer_fds {
            let timer = context.job.borrow_fd(descriptor.pid, descriptor.fd)?;
            sys::timer::set(timer.as_fd(), flags, value, interval, unread)
                .with_context(|| format!("cannot set a timer of {} again", context.job.describe(descriptor.pid)))?;
        }
        Ok(())
    }
}

fn read(job: &Frozen, open: &OpenFd) -> Result<TimerFd> {
    sys::timer::update(job.borrow(open)?.as_fd())?;
    let info = open.info()?;
    let time = |name| parse_time(info.value(name)?).context("cannot understand a timerfd");
    let interval = time("it_interval:")?;
    let unread = info.number("ticks:", 10)?;
    let mut value = time("it_value:")?;
    if value.is_zero() && unread > 0 {
        // A periodic timer has expired again, and waits to be read before it goes on.
        value = interval;
    }
    let flags = info.number("settime flags:", 8)? as i32;
    let is_realtime = info.number("clockid:", 10)? == libc::CLOCK_REALTIME as u64;
    // The job's other clocks stand still until the restart, so the time that is left is right for those.
    let is_time_of_day = is_realtime && flags & libc::TFD_TIMER_ABSTIME != 0 && !value.is_zero();
    let (flags, value) = if is_time_of_day { (flags, UNIX_EPOCH.elapsed()? + value) } else { (0, value) };
    Ok(TimerFd { descriptor: open.descriptor(), flags, value, interval, unread })
}

/// Reads `(SECONDS, NANOSECONDS)`.
fn parse_time(text: &str) -> Option<Duration> {
    let (seconds, nanos) = text.trim_matches(['(', ')']).split_once(", ")?;
    Some(Duration::new(seconds.parse().ok()?, nanos.parse().ok()?))
}

/// Makes a POSIX timer refer only to the threads `tids`, and to the right one.
///
/// The ID of a processor-time clock holds the complement of a thread's or process's ID, above three bits.
fn fit(timer: &mut PosixTimer, tids: &BTreeSet<i32>) {
    let notified = timer.notified_thread.filter(|_| timer.notify() & libc::SIGEV_THREAD_ID as u32 != 0);
    if let Some(tid) = notified {
        // Profilers have each thread make a timer for itself, and CRIU would make them all in the main thread.
        if timer.clock() as i32 == CREATORS_CLOCK {
            timer.set_clock((!tid << 3 | CREATORS_CLOCK & 7) as u32);
        }
        if !tids.contains(&tid) {
            timer.set_notify(libc::SIGEV_NONE as u32);
            timer.clear_notified_thread();
        }
    }
    let measured = !(timer.clock() as i32 >> 3);
    if measured > 0 && !tids.contains(&measured) {
        // The clock has stopped for good.
        timer.set_clock(libc::CLOCK_MONOTONIC as u32);
        timer.set_value_seconds(0);
        timer.set_value_nanos(0);
        timer.set_interval_seconds(0);
        timer.set_interval_nanos(0);
    }
}
