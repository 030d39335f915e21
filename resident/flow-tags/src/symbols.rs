//! Finds real functions, and tells the MPI library's code from the program's.

use std::{
    ffi::{CStr, CString, c_int, c_void},
    mem::MaybeUninit,
    ptr,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

/// The file names of MPI libraries, and of the libraries through which they use TCP, start like this.
const MPI_LIBRARIES: [&str; 8] =
    ["libmpi", "libopen-pal", "mca_btl_tcp", "libfabric", "libtcp-fi", "libsockets-fi", "libucs", "libuct"];

/// The definition of a function that ours hides.
pub struct RealFunction {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl RealFunction {
    /// `name` must end in a NUL.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("the name is no C string") };
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Returns the address, which is never null.
    pub fn get(&self) -> *mut c_void {
        let known = self.address.load(Relaxed);
        if !known.is_null() {
            return known;
        }
        let Some(found) = find(self.name) else {
            eprintln!(
                "ckpt: the program calls {:?}, which its MPI library lacks; run it without --flow-tags",
                self.name
            );
            std::process::abort();
        };
        self.address.store(found, Relaxed);
        found
    }
}

/// Looks for a symbol in the libraries after this one, and then in an MPI library that an interpreter has opened.
pub fn find(name: &CStr) -> Option<*mut c_void> {
    let look_up = |library| {
        // SAFETY: `name` ends in a NUL, and the handle is valid.
        let address = unsafe { libc::dlsym(library, name.as_ptr()) };
        if address.is_null() {
            // SAFETY: the call takes no argument. It clears the error, which the program must not see.
            unsafe { libc::dlerror() };
        }
        (!address.is_null()).then_some(address)
    };
    look_up(libc::RTLD_NEXT).or_else(|| {
        // SAFETY: the path ends in a NUL, and nothing is loaded. The library is never closed, so its addresses last.
        let open = |path: CString| unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        loaded_mpi_libraries().into_iter().map(open).filter(|library| !library.is_null()).find_map(look_up)
    })
}

fn loaded_mpi_libraries() -> Vec<CString> {
    unsafe extern "C" fn visit(library: *mut libc::dl_phdr_info, _size: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry with a name.
        let path = unsafe { CStr::from_ptr((*library).dlpi_name) };
        if file_name(path).starts_with(b"libmpi") {
            // SAFETY: `found` is the vector below.
            unsafe { (*found.cast::<Vec<CString>>()).push(path.into()) };
        }
        0
    }
    let mut found: Vec<CString> = Vec::new();
    // SAFETY: `visit` is done with `found` when this returns.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}

/// Whether `address` lies in the code of an MPI library or of its transports.
pub fn is_in_mpi_library(address: usize) -> bool {
    let mut object = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: the call accepts any address, and fills `object` in if it succeeds.
    let path = unsafe {
        if libc::dladdr(address as *const c_void, object.as_mut_ptr()) == 0 {
            return false;
        }
        CStr::from_ptr(object.assume_init().dli_fname)
    };
    MPI_LIBRARIES.iter().any(|start| file_name(path).starts_with(start.as_bytes()))
}

fn file_name(path: &CStr) -> &[u8] {
    path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}
