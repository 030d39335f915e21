//! Stands in for a function without knowing its signature, which for MPI's functions differs between libraries.
//!
//! A stand-in saves the argument registers, calls its hook, restores them, and jumps to where that says. So it
//! leaves no frame on the stack. It does not save vector registers, and suits only functions that take none.

use std::arch::naked_asm;

/// The top of the stack while a hook runs. The caller's further arguments follow it.
#[repr(C)]
struct SavedRegisters {
    arguments: [usize; 6],
    return_address: usize,
}

/// The call that a hook has intercepted.
#[repr(transparent)]
pub struct Frame(*const SavedRegisters);

impl Frame {
    /// Returns an argument, counted from 0. Above the size of its C type, its bits are undefined.
    ///
    /// # Safety
    /// The function must have that argument.
    pub unsafe fn argument(&self, index: usize) -> usize {
        // SAFETY: the first six are the saved registers, and the others lie behind the return address.
        unsafe {
            match (*self.0).arguments.get(index) {
                Some(&argument) => argument,
                None => self.0.add(1).cast::<usize>().add(index - 6).read(),
            }
        }
    }

    /// The first argument, for a function that takes a descriptor there.
    pub fn descriptor(&self) -> i32 {
        // SAFETY: the registers stay saved for as long as the frame exists.
        unsafe { (*self.0).arguments[0] as i32 }
    }

    /// An address in the code that made the call.
    pub fn caller(&self) -> usize {
        // SAFETY: as above.
        unsafe { (*self.0).return_address }
    }
}

/// Exports a function called `$name`. `$hook` is an `extern "C"` function that takes a [`Frame`], and returns the
/// address of the real function.
macro_rules! stand_in {
    ($name:expr, $hook:path) => {
        const _: () = {
            #[unsafe(naked)]
            #[unsafe(export_name = $name)]
            unsafe extern "C" fn stand_in() {
        std::arch::naked_asm!("lea r11, [rip + {}]", "jmp {}", sym $hook, sym $crate::hook::enter)
            }
        };
    };
}

/// The code that all stand-ins share. `r11` holds the address of the hook.
#[unsafe(naked)]
pub unsafe extern "C" fn enter() {
    naked_asm!(
        "push r9; push r8; push rcx; push rdx; push rsi; push rdi",
        "mov rdi, rsp",
        // A call needs the stack aligned to 16 bytes.
        "push rax",
        "call r11",
        "mov r11, rax",
        "pop rax",
        "pop rdi; pop rsi; pop rdx; pop rcx; pop r8; pop r9",
        "jmp r11",
    )
}
