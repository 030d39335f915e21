//! What the `next!` macro keeps for each function.

use libc::c_void;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// The address of the next definition of a symbol, looked up on first use.
pub struct Cache {
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Cache {
    /// `name` ends in a NUL.
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    /// Never null: a program can only have reached our definition by linking against a real one.
    pub fn get(&self) -> *mut c_void {
        let mut address = self.address.load(Relaxed);
        if address.is_null() {
            // SAFETY: `name` ends in a NUL.
            address = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr().cast()) };
            if address.is_null() {
                std::process::abort();
            }
            self.address.store(address, Relaxed);
        }
        address
    }
}
