//! Finishing a blocking write, or a `MSG_WAITALL` read, that the freeze has cut short.
//!
//! The kernel returns the bytes moved so far, and a program that installs no signal handler has no
//! reason to expect that. So the thread is sent through a trampoline: a few instructions of ours
//! that make the call again for the rest, and add the two results up.

use super::frozen::Frozen;
use super::interrupted::ERESTARTNOHAND;
use crate::process::{Memory, PAGE_BYTES};
use crate::sys::ptrace::Registers;
use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use socket2::{SockRef, Type};

#[rustfmt::skip]
const TRAMPOLINE: [u8; 22] = [
    0x0f, 0x05,             // syscall
    0x31, 0xc9,             // xor %ecx, %ecx
    0x48, 0x85, 0xc0,       // test %rax, %rax
    0x48, 0x0f, 0x48, 0xc1, // cmovs %rcx, %rax   (after some bytes, the kernel reports no error either)
    0x59,                   // pop %rcx
    0x48, 0x01, 0xc8,       // add %rcx, %rax
    0x5e, 0x5a, 0x9d,       // pop %rsi; pop %rdx; popf
    0x59, 0x5c,             // pop %rcx; pop %rsp
    0xff, 0xe1,             // jmp *%rcx
];
const SYSCALL_BYTES: u64 = 2;
/// This much below the stack pointer is still the program's own.
const RED_ZONE_BYTES: u64 = 128;
/// This is the kernel's `IOV_MAX`.
const MAX_VECTORS: u64 = 1024;
/// Our frame is the six words that [`TRAMPOLINE`] pops, a `msghdr`, and then `iovec`s.
const HEADER_AT: u64 = 6 * 8;
const VECTORS_AT: u64 = HEADER_AT + size_of::<libc::msghdr>() as u64;

/// How a call names its bytes.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// It takes an address and a length.
    Plain,
    /// It takes an array of `iovec`s.
    Vectors,
    /// It takes a `msghdr`.
    Message,
}

/// The registers with which a thread finishes its transfer, if it was in one. `trampoline` is where the process
/// may have our instructions from an earlier round, and is set to where it has them now.
pub fn registers_to_finish(
    job: &Frozen,
    pid: i32,
    registers: &Registers,
    trampoline: &mut u64,
) -> Result<Option<Registers>> {
    let Some(form) = form(registers) else { return Ok(None) };
    let has_moved_bytes = registers.rax as i64 > 0;
    if !has_moved_bytes || !is_blocking_stream(job, pid, registers.rdi as i32) {
        return Ok(None);
    }
    let memory = Memory::open(pid)?;
    let rest = skip(vectors(form, registers, &memory)?, registers.rax);
    let Some(&[address, length]) = rest.first() else { return Ok(None) };
    place_trampoline(job, pid, &memory, trampoline)?;

    let count = rest.len() as u64;
    let stack = (registers.rsp - RED_ZONE_BYTES - VECTORS_AT - 16 * count) & !15;
    let popped = [registers.rax, registers.rsi, registers.rdx, registers.eflags, registers.rip, registers.rsp];
    let header = [0, 0, stack + VECTORS_AT, count, 0, 0, 0];
    let words = [&popped, &header[..], rest.as_flattened()].concat();
    let frame: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
    memory.write(stack, &frame).context("its stack has no room")?;
    let (rsi, rdx) = match form {
        Form::Plain => (address, length),
        Form::Vectors => (stack + VECTORS_AT, count),
        Form::Message => (stack + HEADER_AT, registers.rdx),
    };
    // The kernel steps back over the `syscall` instruction to start the call again.
    Ok(Some(Registers {
        rip: *trampoline + SYSCALL_BYTES,
        rax: ERESTARTNOHAND as u64,
        rsp: stack,
        rsi,
        rdx,
        ..*registers
    }))
}

/// The form of the thread's call, or `None` if it is one that may return short anyway.
fn form(registers: &Registers) -> Option<Form> {
    let waits = |flags: u64| flags as i32 & (libc::MSG_DONTWAIT | libc::MSG_PEEK) == 0;
    let waits_for_all = |flags: u64| waits(flags) && flags as i32 & libc::MSG_WAITALL != 0;
    match i64::from(registers.orig_rax as i32) {
        libc::SYS_write => Some(Form::Plain),
        libc::SYS_writev => Some(Form::Vectors),
        libc::SYS_sendto if waits(registers.r10) => Some(Form::Plain),
        libc::SYS_recvfrom if waits_for_all(registers.r10) => Some(Form::Plain),
        libc::SYS_sendmsg if waits(registers.rdx) => Some(Form::Message),
        libc::SYS_recvmsg if waits_for_all(registers.rdx) => Some(Form::Message),
        _ => None,
    }
}

fn is_blocking_stream(job: &Frozen, pid: i32, fd: i32) -> bool {
    let Ok(file) = job.borrow_fd(pid, fd) else { return false };
    let is_pipe = nix::sys::stat::fstat(&file).is_ok_and(|status| status.st_mode & libc::S_IFMT == libc::S_IFIFO);
    fcntl(&file, FcntlArg::F_GETFL).is_ok_and(|flags| flags & OFlag::O_NONBLOCK.bits() == 0)
        && (is_pipe || SockRef::from(&file).r#type().is_ok_and(|kind| kind == Type::STREAM))
}

/// The addresses and lengths that the call was given.
fn vectors(form: Form, registers: &Registers, memory: &Memory) -> Result<Vec<[u64; 2]>> {
    let pairs = |address: u64, count: u64| -> Result<Vec<[u64; 2]>> {
        let mut bytes = vec![[[0; 8]; 2]; count.min(MAX_VECTORS) as usize];
        memory.read(address, bytes.as_flattened_mut().as_flattened_mut())?;
        Ok(bytes.into_iter().map(|pair| pair.map(u64::from_le_bytes)).collect())
    };
    let [address, count] = match form {
        Form::Plain => return Ok(vec![[registers.rsi, registers.rdx]]),
        Form::Vectors => [registers.rsi, registers.rdx],
        Form::Message => pairs(registers.rsi + std::mem::offset_of!(libc::msghdr, msg_iov) as u64, 1)?[0],
    };
    pairs(address, count)
}

/// What is left of `vectors` after their first `done` bytes.
fn skip(mut vectors: Vec<[u64; 2]>, mut done: u64) -> Vec<[u64; 2]> {
    vectors.retain_mut(|[address, length]| {
        let moved = done.min(*length);
        *address += moved;
        *length -= moved;
        done -= moved;
        *length > 0
    });
    vectors
}

/// Maps the trampoline into the process, unless it is at `address` already.
fn place_trampoline(job: &Frozen, pid: i32, memory: &Memory, address: &mut u64) -> Result<()> {
    let mut found = [0; TRAMPOLINE.len()];
    if memory.read(*address, &mut found).is_ok() && found == TRAMPOLINE {
        return Ok(());
    }
    let call = |number, arguments: &[u64]| {
        let result = job.syscall(pid, number, arguments)?;
        ensure!(result >= 0, nix::Error::from_raw(-result as i32));
        Ok(result as u64)
    };
    let page = PAGE_BYTES as u64;
    let private = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
    *address = call(libc::SYS_mmap, &[0, page, (libc::PROT_READ | libc::PROT_WRITE) as u64, private, u64::MAX, 0])?;
    memory.write(*address, &TRAMPOLINE)?;
    call(libc::SYS_mprotect, &[*address, page, (libc::PROT_READ | libc::PROT_EXEC) as u64])?;
    Ok(())
}
