//! The `bpf` system call.

use super::assembler::Instruction;
use std::{
    io,
    os::fd::{FromRawFd, OwnedFd},
};

/// The start of `union bpf_attr`, as `BPF_PROG_LOAD` reads it.
#[repr(C)]
struct ProgramAttributes {
    kind: u32,
    length: u32,
    instructions: *const Instruction,
    license: *const libc::c_char,
}

/// Makes a hash map in which the entry that was used longest ago makes way for a new one.
pub fn create_lru_map(key_bytes: u32, value_bytes: u32, entries: u32) -> io::Result<OwnedFd> {
    const BPF_MAP_CREATE: i32 = 0;
    const BPF_MAP_TYPE_LRU_HASH: u32 = 9;
    // SAFETY: these are the command's first four attributes.
    unsafe { bpf(BPF_MAP_CREATE, &[BPF_MAP_TYPE_LRU_HASH, key_bytes, value_bytes, entries]) }
}

/// Loads a program for traffic control.
pub fn load_classifier(program: &[Instruction]) -> io::Result<OwnedFd> {
    const BPF_PROG_LOAD: i32 = 5;
    const BPF_PROG_TYPE_SCHED_CLS: u32 = 3;
    let attributes = ProgramAttributes {
        kind: BPF_PROG_TYPE_SCHED_CLS,
        length: program.len() as u32,
        instructions: program.as_ptr(),
        license: concat!(env!("CARGO_PKG_LICENSE"), "\0").as_ptr().cast(),
    };
    // SAFETY: the program has that length, and the licence ends in a NUL.
    unsafe { bpf(BPF_PROG_LOAD, &attributes) }
}

/// # Safety
/// `command` must return a descriptor, and `attributes` must be what it reads.
unsafe fn bpf<T>(command: i32, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the kernel reads no more than the size given.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, command, attributes as *const T, size_of::<T>()) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}
