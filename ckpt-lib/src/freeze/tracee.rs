//! One thread under ptrace.
//!
//! A tracer is a thread, not a process, and its end lets go of all its tracees, even of one that
//! never stopped. So each use of these runs on a thread of its own.

use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;
use std::time::{Duration, Instant};

pub type Registers = libc::user_regs_struct;

const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;
const PTRACE_GETSIGMASK: libc::c_uint = 0x420a;
const PTRACE_SETSIGMASK: libc::c_uint = 0x420b;
const PTRACE_GET_RSEQ_CONFIGURATION: libc::c_uint = 0x420f;

/// Why a tracee stands still.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stop {
    Interrupted,
    Syscall,
    /// It is about to take this signal.
    Signal(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tracee(pub i32);

impl Tracee {
    /// Attaches, and asks the thread to stop.
    pub fn seize(tid: i32) -> nix::Result<Self> {
        ptrace::seize(Pid::from_raw(tid), ptrace::Options::PTRACE_O_TRACESYSGOOD)?;
        // It can fail only if the thread has just died, which the wait for it reports.
        let _ = ptrace::interrupt(Pid::from_raw(tid));
        Ok(Self(tid))
    }

    /// True once it has stopped as asked. `ESRCH` means that it has ended, here and below.
    pub fn has_stopped(self) -> nix::Result<bool> {
        match self.poll()? {
            Some(Stop::Signal(signal)) => {
                // Any stop uses the request up, so it is made again.
                ptrace::interrupt(self.pid())?;
                self.request(libc::PTRACE_CONT, 0, signal as usize).map(|()| false)
            }
            stop => Ok(stop.is_some()),
        }
    }

    pub fn wait_until_stopped(self, patience: &mut Patience) -> nix::Result<()> {
        while !self.has_stopped()? {
            patience.wait()?;
        }
        Ok(())
    }

    /// Runs one instruction. SIGTRAP must not be blocked, or the kernel resets its handler.
    pub fn step(self, patience: &mut Patience) -> nix::Result<()> {
        self.run_until(libc::PTRACE_SINGLESTEP, Stop::Signal(libc::SIGTRAP), patience)
    }

    /// Runs into or out of a system call.
    pub fn run_to_syscall_edge(self, patience: &mut Patience) -> nix::Result<()> {
        self.run_until(libc::PTRACE_SYSCALL, Stop::Syscall, patience)
    }

    pub fn registers(self) -> nix::Result<Registers> {
        ptrace::getregs(self.pid())
    }

    pub fn set_registers(self, registers: Registers) -> nix::Result<()> {
        ptrace::setregs(self.pid(), registers)
    }

    /// Inside `ppoll` and its kind this is the mask that the call will put back.
    pub fn blocked_signals(self) -> nix::Result<u64> {
        let mut mask = 0u64;
        self.request(PTRACE_GETSIGMASK, size_of::<u64>(), &raw mut mask as usize)?;
        Ok(mask)
    }

    pub fn block_signals(self, mask: u64) -> nix::Result<()> {
        self.request(PTRACE_SETSIGMASK, size_of::<u64>(), &raw const mask as usize)
    }

    /// The address of its `struct rseq`, if it has one and the kernel tells.
    pub fn rseq_area(self) -> Option<u64> {
        let mut configuration = [0u64; 3];
        self.request(PTRACE_GET_RSEQ_CONFIGURATION, size_of_val(&configuration), &raw mut configuration as usize)
            .ok()?;
        Some(configuration[0]).filter(|&address| address != 0)
    }

    pub fn read_word(self, address: u64) -> nix::Result<u64> {
        ptrace::read(self.pid(), address as ptrace::AddressType).map(|word| word as u64)
    }

    pub fn detach(self) -> nix::Result<()> {
        ptrace::detach(self.pid(), None)
    }

    fn run_until(self, request: libc::c_uint, wanted: Stop, patience: &mut Patience) -> nix::Result<()> {
        self.request(request, 0, 0)?;
        patience.expect_soon();
        loop {
            match self.poll()? {
                Some(stop) if stop == wanted => return Ok(()),
                Some(Stop::Signal(signal)) => self.request(request, 0, signal as usize)?,
                Some(_) => self.request(request, 0, 0)?,
                None => patience.wait()?,
            }
        }
    }

    fn poll(self) -> nix::Result<Option<Stop>> {
        let mut status = 0;
        // SAFETY: `status` outlives the call. nix's wrapper fails on real-time signals.
        match Errno::result(unsafe { libc::waitpid(self.0, &mut status, libc::WNOHANG | libc::__WALL) }) {
            Ok(0) => Ok(None),
            Ok(_) if libc::WIFSTOPPED(status) => Ok(Some(match libc::WSTOPSIG(status) {
                _ if status >> 16 == libc::PTRACE_EVENT_STOP => Stop::Interrupted,
                SYSCALL_STOP => Stop::Syscall,
                signal => Stop::Signal(signal),
            })),
            Ok(_) | Err(Errno::ECHILD) => Err(Errno::ESRCH),
            Err(error) => Err(error),
        }
    }

    fn request(self, request: libc::c_uint, address: usize, data: usize) -> nix::Result<()> {
        // SAFETY: where `data` is a pointer, callers pass its size as `address` and keep it alive.
        Errno::result(unsafe { libc::ptrace(request, self.0, address, data) }).map(drop)
    }

    fn pid(self) -> Pid {
        Pid::from_raw(self.0)
    }
}

/// Paces the polling for stops. They mostly take microseconds, and `waitpid` has no timeout.
#[derive(Debug)]
pub struct Patience {
    limit: Duration,
    since: Instant,
}

impl Patience {
    pub fn new(limit: Duration) -> Self {
        Self { limit, since: Instant::now() }
    }

    /// Something has happened, so the wait starts over.
    pub fn expect_soon(&mut self) {
        self.since = Instant::now();
    }

    /// `ETIMEDOUT` once nothing has happened for the limit.
    pub fn wait(&mut self) -> nix::Result<()> {
        let waited = self.since.elapsed();
        if waited > self.limit {
            return Err(Errno::ETIMEDOUT);
        }
        // The shortest sleep is some 60 us: too slow to step through the vDSO between two ticks.
        if waited < Duration::from_micros(100) {
            std::thread::yield_now();
        } else {
            std::thread::sleep((waited / 4).min(Duration::from_millis(20)));
        }
        Ok(())
    }
}
