//! libfabric's interface, as MPI libraries call it.
//!
//! Only the few functions that lead to a provider are replaced. The rest of the interface is in the tables of the
//! objects that they return, or keeps no state and is left to the program's own libfabric.

mod address_vector;
mod completion_queue;
mod domain;
mod endpoint;
mod info;
mod messages;

use crate::libfabric::bindings::*;
use libc::{c_char, c_int, c_void};
use std::ffi::CStr;

const TAG_MASK: u64 = (1 << crate::engine::TAG_BITS) - 1;

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_getinfo(
    version: u32,
    _node: *const c_char,
    _service: *const c_char,
    _flags: u64,
    hints: *const fi_info,
    found: *mut *mut fi_info,
) -> c_int {
    // SAFETY: the caller passes valid hints or none, and a place for the result.
    unsafe {
        *found = info::describe(version, hints.as_ref()).unwrap_or_default();
        if (*found).is_null() { -libc::ENODATA } else { 0 }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_fabric(attr: *mut fi_fabric_attr, fabric: *mut *mut fid_fabric, context: *mut c_void) -> c_int {
    // SAFETY: the caller passes attributes, and a place for the result.
    unsafe { give(fabric, domain::new_fabric((*attr).api_version, context)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_fabric2(
    info: *mut fi_info,
    fabric: *mut *mut fid_fabric,
    _flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller passes what `fi_getinfo` has returned, and a place for the result.
    unsafe { fi_fabric((*info).fabric_attr, fabric, context) }
}

/// Open MPI would give the registration cache its own memory hooks by this. The cache's own are used instead.
#[unsafe(no_mangle)]
extern "C" fn fi_open() -> c_int {
    -libc::ENOSYS
}

/// Intel MPI opens libfabric by itself, and looks its functions up with this.
/// The real function is jumped to, since it goes by its caller's address.
#[cfg(not(test))]
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn dlvsym(library: *mut c_void, name: *const c_char, version: *const c_char) -> *mut c_void {
    std::arch::naked_asm!(
        "push rdi", "push rsi", "push rdx",
        "mov rdi, rsi",
        "call {choose}",
        "pop rdx", "pop rsi", "pop rdi",
        "jmp rax",
        choose = sym choose_dlvsym,
    )
}

/// Returns the function that is to serve a call of `dlvsym` for `name`.
#[cfg_attr(test, allow(dead_code))]
unsafe extern "C" fn choose_dlvsym(name: *const c_char) -> *mut c_void {
    unsafe extern "C" fn find_own(_library: *mut c_void, name: *const c_char) -> *mut c_void {
        // SAFETY: the name is a C string. This library comes before libfabric in the search.
        unsafe { libc::dlsym(libc::RTLD_DEFAULT, name) }
    }
    // SAFETY: both names are C strings.
    unsafe {
        let is_own = [c"fi_getinfo", c"fi_fabric", c"fi_fabric2", c"fi_open"].contains(&CStr::from_ptr(name));
        if is_own { find_own as *mut c_void } else { libc::dlsym(libc::RTLD_NEXT, c"dlvsym".as_ptr()) }
    }
}

/// Moves a new object to the heap, and hands it to the caller. `T` begins with a `Fid`.
unsafe fn give<T, Fid>(place: *mut *mut Fid, object: T) -> c_int {
    // SAFETY: the caller passes a place for the result.
    unsafe { *place = Box::into_raw(Box::new(object)).cast() };
    0
}

/// Serves `fi_close` for what [`give`] has handed out.
unsafe extern "C" fn close<T>(object: *mut fid) -> c_int {
    // SAFETY: the object is a `T`, and is closed once.
    drop(unsafe { Box::from_raw(object.cast::<T>()) });
    0
}

/// Makes a table of methods, which is its size and then pointers. Those that `fill` leaves return `-FI_ENOSYS`.
fn new_table<T: Default>(fill: impl FnOnce(&mut T)) -> usize {
    extern "C" fn unsupported() -> isize {
        -libc::ENOSYS as isize
    }
    let table = Box::leak(Box::<T>::default());
    // SAFETY: a table is all words, and in the C calling convention a function may ignore its arguments.
    let words =
        unsafe { std::slice::from_raw_parts_mut((&raw mut *table).cast(), size_of::<T>() / size_of::<usize>()) };
    words.fill(unsupported as *const () as usize);
    words[0] = size_of::<T>();
    fill(table);
    (&raw mut *table).expose_provenance()
}

/// Gives a pointer to a table that is made once: `table!(fi_ops { close: close::<T> })`.
macro_rules! table {
    ($kind:ty { $($method:ident: $function:expr),* $(,)? }) => {{
        static TABLE: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
            $crate::api::new_table(|_table: &mut $kind| { $(_table.$method = Some($function);)* })
        });
        std::ptr::with_exposed_provenance_mut::<$kind>(*TABLE)
    }};
}
use table;
