//! Keeps this library in the programs that the job starts, whatever environment they are given.

mod environment;
mod launchers;
mod static_program;

use crate::files::{CStrPtr, with_actions_announced};
use environment::{Strings, environ, restore_in_own_environment, with_library};
use launchers::program_for;
use libc::{AT_FDCWD, FILE, c_int, pid_t, posix_spawn_file_actions_t, posix_spawnattr_t};
use static_program::announce_if_static;
use std::arch::naked_asm;

type FileActions = *const posix_spawn_file_actions_t;
type SpawnAttributes = *const posix_spawnattr_t;

#[unsafe(no_mangle)]
unsafe extern "C" fn execve(path: CStrPtr, arguments: Strings, variables: Strings) -> c_int {
    // SAFETY: these are the caller's own arguments.
    let path = unsafe { program_for(path, arguments) };
    announce_if_static(AT_FDCWD, path);
    let real = next!(execve: fn(CStrPtr, Strings, Strings) -> c_int);
    // SAFETY: these are the caller's own arguments, and an environment that is made from them.
    unsafe { with_library(variables, &|variables| real(path, arguments, variables)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvpe(name: CStrPtr, arguments: Strings, variables: Strings) -> c_int {
    // SAFETY: these are the caller's own arguments.
    let name = unsafe { program_for(name, arguments) };
    announce_if_static(AT_FDCWD, name);
    let real = next!(execvpe: fn(CStrPtr, Strings, Strings) -> c_int);
    // SAFETY: as above.
    unsafe { with_library(variables, &|variables| real(name, arguments, variables)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fexecve(fd: c_int, arguments: Strings, variables: Strings) -> c_int {
    let real = next!(fexecve: fn(c_int, Strings, Strings) -> c_int);
    // SAFETY: as above.
    unsafe { with_library(variables, &|variables| real(fd, arguments, variables)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execveat(at: c_int, path: CStrPtr, arguments: Strings, variables: Strings, flags: c_int) -> c_int {
    announce_if_static(at, path);
    // SAFETY: as above. Older C libraries have no such function, so this makes the system call.
    unsafe {
        with_library(variables, &|variables| {
            libc::syscall(libc::SYS_execveat, at, path, arguments, variables, flags) as c_int
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: CStrPtr, arguments: Strings) -> c_int {
    // SAFETY: these are the caller's own arguments and environment.
    unsafe { execve(path, arguments, environ) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(name: CStrPtr, arguments: Strings) -> c_int {
    // SAFETY: as above.
    unsafe { execvpe(name, arguments, environ) }
}

/// Takes the arguments of `execle`, in which the environment follows the null pointer that ends the list.
unsafe extern "C" fn exec_with_trailing_environment(path: CStrPtr, arguments: Strings) -> c_int {
    // SAFETY: the caller's list is laid out so.
    unsafe {
        let count = environment::as_slice(arguments).len();
        execve(path, arguments, arguments.add(count + 1).read().cast())
    }
}

/// Defines variadic functions that pass all but their first argument to `$target` as an array.
///
/// Stable Rust cannot define a variadic function. Five of those arguments come in registers and the rest on the stack,
/// so this pushes the five where the return address was, which joins them to the rest.
macro_rules! define_with_list {
    ($($name:ident => $target:ident,)*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() -> c_int {
            naked_asm!(
                "pop r11", "push r9", "push r8", "push rcx", "push rdx", "push rsi", "mov rsi, rsp", "push r11",
                "call {target}",
                "pop r11", "add rsp, 40", "push r11", "ret",
                target = sym $target,
            )
        }
    )*};
}

define_with_list! {
    execl => execv,
    execlp => execvp,
    execle => exec_with_trailing_environment,
}

macro_rules! define_spawn {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            pid: *mut pid_t,
            path: CStrPtr,
            actions: FileActions,
            attributes: SpawnAttributes,
            arguments: Strings,
            variables: Strings,
        ) -> c_int {
            // SAFETY: these are the caller's own arguments.
            let path = unsafe { program_for(path, arguments) };
            announce_if_static(AT_FDCWD, path);
            let real = next!($name: fn(*mut pid_t, CStrPtr, FileActions, SpawnAttributes, Strings, Strings) -> c_int);
            // SAFETY: these are the caller's own arguments, and an environment that is made from them.
            unsafe {
                let spawn = || with_library(variables, &|variables| real(pid, path, actions, attributes, arguments, variables));
                with_actions_announced(actions, &spawn)
            }
        }
    )*};
}

define_spawn!(posix_spawn posix_spawnp);

#[unsafe(no_mangle)]
unsafe extern "C" fn system(command: CStrPtr) -> c_int {
    restore_in_own_environment();
    // SAFETY: this is the caller's own argument.
    unsafe { next!(system: fn(CStrPtr) -> c_int)(command) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn popen(command: CStrPtr, mode: CStrPtr) -> *mut FILE {
    restore_in_own_environment();
    // SAFETY: these are the caller's own arguments.
    unsafe { next!(popen: fn(CStrPtr, CStrPtr) -> *mut FILE)(command, mode) }
}
