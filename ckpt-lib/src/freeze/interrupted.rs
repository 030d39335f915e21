//! Making a thread go on as if it had never been stopped.
//!
//! A stop makes sleeping calls fail with EINTR, or leaves their state in the kernel where a dump
//! loses it. Such a call is made to start again instead. A relative timeout then starts over too, so
//! frequent checkpoints would keep a long sleep from ever ending: we count its time ourselves.

use super::backoff::PollBackoff;
use super::tracee::Tracee;
use crate::sys::{kernel, ptrace::Registers};
use socket2::Socket;
use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

const EINTR: i64 = -(libc::EINTR as i64);
/// With this result the kernel starts a call again. If a signal handler runs first, it rightly gives EINTR.
pub const ERESTARTNOHAND: i64 = -514;
const ERESTART_RESTARTBLOCK: i64 = -516;
/// We set this bit in the number of a call that we start again. The kernel ignores it and a new call overwrites it,
/// so a thread that still shows it has been in that one call ever since.
const SAME_CALL: u64 = 1 << 40;
/// How many single steps may be spent on leaving the vDSO.
/// Its functions are a few dozen instructions, but start over whenever the kernel ticks.
const MAX_VDSO_STEPS: usize = 100_000;

/// For each thread that is in a call with a relative timeout, when it was first seen in that call.
#[derive(Debug, Default)]
pub struct TimedCalls {
    previous_round: HashMap<i32, Instant>,
    this_round: HashMap<i32, Instant>,
}

impl TimedCalls {
    /// Forgets the threads that the last freeze did not find in a timed call.
    pub fn begin_round(&mut self) {
        self.previous_round = std::mem::take(&mut self.this_round);
    }

    /// The registers with which the stopped `thread` of `pid` should go on.
    pub fn registers_to_resume(&mut self, pid: i32, thread: Tracee) -> nix::Result<Registers> {
        let mut registers = thread.registers()?;
        if (registers.orig_rax as i64) < 0 {
            leave_restartable_sequence(thread, &mut registers);
            return Ok(registers);
        }
        let mut call = i64::from(registers.orig_rax as i32);
        let was_interrupted = [EINTR, ERESTARTNOHAND, ERESTART_RESTARTBLOCK].contains(&(registers.rax as i64));
        // `close` has given its descriptor up, whatever it returns.
        if !was_interrupted || call == libc::SYS_close {
            return Ok(registers);
        }
        let same_call = registers.orig_rax & SAME_CALL != 0;
        if call == libc::SYS_restart_syscall {
            call = original_call(thread, &registers).unwrap_or(call);
        }
        registers.orig_rax = call as u64;
        registers.rax = ERESTARTNOHAND as u64;
        if kernel::SYSCALL_NUMBER_MARKS.is_available()
            && let Some((timeout, result)) = relative_timeout(pid, thread, call, &registers)
        {
            let since = match self.previous_round.get(&thread.tid) {
                Some(&first_seen) if same_call => first_seen,
                _ => Instant::now(),
            };
            if since.elapsed() >= timeout {
                registers.rax = result as u64;
            } else {
                registers.orig_rax |= SAME_CALL;
                self.this_round.insert(thread.tid, since);
            }
        }
        Ok(registers)
    }
}

/// Removes a mark that was made on another host, if this kernel would take it for part of the call's number.
pub fn without_foreign_mark(mut registers: Registers) -> Registers {
    if registers.orig_rax as i64 >= 0 && !kernel::SYSCALL_NUMBER_MARKS.is_available() {
        registers.orig_rax &= !SAME_CALL;
    }
    registers
}

/// The timeout of a call that does not count it down itself, and the call's result when it expires.
fn relative_timeout(pid: i32, thread: Tracee, call: i64, registers: &Registers) -> Option<(Duration, i64)> {
    let milliseconds = |value: u64| u64::try_from(value as i32).ok().map(Duration::from_millis);
    let timespec = |address: u64| {
        let seconds = thread.read_word(address).ok()?;
        let nanos = thread.read_word(address + 8).ok()?;
        Duration::from_secs(seconds).checked_add(Duration::from_nanos(nanos))
    };
    let &Registers { rdi, rsi, rdx, r10, .. } = registers;
    let socket = |timeout: fn(&Socket) -> std::io::Result<Option<Duration>>| {
        let socket = Socket::from(crate::process::borrow_fd(pid, rdi as i32).ok()?);
        Some((timeout(&socket).ok()??, (-libc::EAGAIN).into()))
    };
    let counts_real_time = [libc::CLOCK_REALTIME, libc::CLOCK_MONOTONIC, libc::CLOCK_BOOTTIME].contains(&(rdi as i32));
    // A sleep that writes its remaining time over its own request counts down by itself.
    Some(match call {
        libc::SYS_poll => (milliseconds(rdx)?, 0),
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait => (milliseconds(r10)?, 0),
        libc::SYS_epoll_pwait2 => (timespec(r10)?, 0),
        libc::SYS_nanosleep if rdi != rsi => (timespec(rdi)?, 0),
        libc::SYS_clock_nanosleep if counts_real_time && rsi as i32 == 0 && rdx != r10 => (timespec(rdx)?, 0),
        libc::SYS_futex if futex_operation(rsi) == libc::FUTEX_WAIT => (timespec(r10)?, (-libc::ETIMEDOUT).into()),
        libc::SYS_rt_sigtimedwait => (timespec(rdx)?, (-libc::EAGAIN).into()),
        libc::SYS_semtimedop => (timespec(r10)?, (-libc::EAGAIN).into()),
        libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg
        | libc::SYS_accept
        | libc::SYS_accept4 => socket(Socket::read_timeout)?,
        libc::SYS_write | libc::SYS_writev | libc::SYS_sendto | libc::SYS_sendmsg => socket(Socket::write_timeout)?,
        _ => return None,
    })
}

fn futex_operation(argument: u64) -> i32 {
    argument as i32 & !(libc::FUTEX_PRIVATE_FLAG | libc::FUTEX_CLOCK_REALTIME)
}

/// After somebody else's SIGSTOP a sleeping call shows as `restart_syscall`. Only four calls do that,
/// and C libraries load their number (`mov $N, %eax`) shortly before the `syscall` instruction.
fn original_call(thread: Tracee, registers: &Registers) -> Option<i64> {
    const MOV_TO_EAX: u8 = 0xb8;
    let words = (1..=4).rev().map(|back| thread.read_word(registers.rip - 8 * back).ok().map(u64::to_le_bytes));
    let code = words.collect::<Option<Vec<_>>>()?.concat();
    let loaded = code.windows(5).rev().find_map(|bytes| {
        let calls = [libc::SYS_poll, libc::SYS_nanosleep, libc::SYS_clock_nanosleep, libc::SYS_futex];
        calls.into_iter().find(|&call| bytes == [MOV_TO_EAX, call as u8, 0, 0, 0])
    });
    let waits_on_futex =
        registers.rsi != 0 && [libc::FUTEX_WAIT, libc::FUTEX_WAIT_BITSET].contains(&futex_operation(registers.rsi));
    loaded.or(waits_on_futex.then_some(libc::SYS_futex))
}

/// Sends a thread that is in a restartable sequence to its abort handler. The kernel does that for a sequence that
/// is preempted, but will not see this one again.
fn leave_restartable_sequence(thread: Tracee, registers: &mut Registers) {
    if let Some(address) = abort_handler(thread, registers.rip) {
        registers.rip = address;
    }
}

/// The abort handler of the thread's current sequence (`struct rseq_cs`), if `rip` lies within the sequence.
fn abort_handler(thread: Tracee, rip: u64) -> Option<u64> {
    let sequence = thread.read_word(thread.rseq_area()? + 8).ok()?;
    if sequence == 0 {
        return None;
    }
    let start = thread.read_word(sequence + 8).ok()?;
    let length = thread.read_word(sequence + 16).ok()?;
    let handler = thread.read_word(sequence + 24).ok()?;
    (rip.wrapping_sub(start) < length).then_some(handler)
}

/// Steps a thread out of the vDSO. Saved in there, it could add one host's clock to another's offset.
/// If it takes any step, it leaves the thread's signals blocked.
pub fn leave_vdso(thread: Tracee, vdso: &Range<u64>, backoff: &mut PollBackoff) -> nix::Result<()> {
    for step in 0..MAX_VDSO_STEPS {
        if !vdso.contains(&thread.registers()?.rip) {
            return Ok(());
        }
        if step == 0 {
            thread.set_signal_mask(!(1 << (libc::SIGTRAP - 1)))?;
        }
        thread.step(backoff)?;
    }
    Err(nix::Error::ETIMEDOUT)
}
