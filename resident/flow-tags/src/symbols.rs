//! Finds real functions, and tells the MPI library's code from the program's.
//!
//! Libraries are listed by `dl_iterate_phdr`. `dladdr` would wait for another thread's `dlopen`, which may be waiting
//! for this thread.

use std::{
    ffi::{CStr, CString, c_int, c_void},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The file names of MPI libraries, and of the libraries through which they use TCP, start like this.
const MPI_LIBRARIES: [&str; 8] =
    ["libmpi", "libopen-pal", "mca_btl_tcp", "libfabric", "libtcp-fi", "libsockets-fi", "libucs", "libuct"];

/// The definition of a function of the C library's that ours hides.
pub struct RealFunction {
    name: &'static CStr,
    address: AtomicUsize,
}

impl RealFunction {
    pub const fn new(name: &'static CStr) -> Self {
        Self { name, address: AtomicUsize::new(0) }
    }

    pub fn get(&self) -> usize {
        if self.address.load(Relaxed) == 0 {
            self.address.store(find_next(self.name).expect("the C library has this function"), Relaxed);
        }
        self.address.load(Relaxed)
    }
}

/// Makes a C string at compile time, from text that ends in a NUL.
pub const fn c_string(text: &'static str) -> &'static CStr {
    let Ok(name) = CStr::from_bytes_with_nul(text.as_bytes()) else { panic!("the name is no C string") };
    name
}

/// Looks for a symbol in the global libraries after this one.
pub fn find_next(name: &CStr) -> Option<usize> {
    look_up(libc::RTLD_NEXT, name)
}

/// Looks for a symbol in the library that holds `address`, and in those that it needs.
pub fn find_beside(address: usize, name: &CStr) -> Option<usize> {
    find_from(&library_at(address)?, name)
}

/// Looks for a symbol in all other libraries, even in those that an interpreter has opened privately. MPI's come first.
pub fn find_anywhere(name: &CStr) -> Option<usize> {
    let this_library = library_at(file_name as *const () as usize);
    let mut libraries = libraries_where(|library| Some(path_of(library)) != this_library.as_deref());
    libraries.sort_by_key(|path| !file_name(path).starts_with(b"libmpi"));
    libraries.iter().find_map(|path| find_from(path, name))
}

/// Whether `address` lies in the code of an MPI library or of its transports.
pub fn is_in_mpi_library(address: usize) -> bool {
    let is_mpis = |path: CString| MPI_LIBRARIES.iter().any(|start| file_name(&path).starts_with(start.as_bytes()));
    library_at(address).is_some_and(is_mpis)
}

fn find_from(path: &CStr, name: &CStr) -> Option<usize> {
    // The program itself has no path. A search from there would find our own stand-in.
    if path.is_empty() {
        return None;
    }
    // SAFETY: the path ends in a NUL, and nothing is loaded. The library is never closed, so its addresses last.
    let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if library.is_null() { None } else { look_up(library, name) }
}

fn look_up(library: *mut c_void, name: &CStr) -> Option<usize> {
    // SAFETY: `name` ends in a NUL, and the handle is valid.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    if address.is_null() {
        // SAFETY: the call takes no argument. It clears the error, which the program must not see.
        unsafe { libc::dlerror() };
    }
    (!address.is_null()).then_some(address as usize)
}

fn library_at(address: usize) -> Option<CString> {
    let holds_address = |library: &libc::dl_phdr_info| {
        // SAFETY: the loader gives that many headers.
        let headers = unsafe { std::slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into()) };
        let offset = (address as u64).wrapping_sub(library.dlpi_addr);
        let mut segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        segments.any(|segment| offset.wrapping_sub(segment.p_vaddr) < segment.p_memsz)
    };
    libraries_where(holds_address).pop()
}

/// Lists the paths of the loaded libraries that are wanted.
fn libraries_where(is_wanted: impl Fn(&libc::dl_phdr_info) -> bool) -> Vec<CString> {
    type Visitor<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info);
    unsafe extern "C" fn visit(library: *mut libc::dl_phdr_info, _size: usize, visitor: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry, and the visitor below.
        unsafe { (*visitor.cast::<Visitor>())(&*library) };
        0
    }
    let mut paths = Vec::new();
    let mut visitor: Visitor = &mut |library| paths.extend(is_wanted(library).then(|| path_of(library).into()));
    // SAFETY: `visit` is done with the visitor when this returns.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut visitor).cast()) };
    paths
}

fn path_of(library: &libc::dl_phdr_info) -> &CStr {
    // SAFETY: the loader gives each entry a name.
    unsafe { CStr::from_ptr(library.dlpi_name) }
}

fn file_name(path: &CStr) -> &[u8] {
    path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}
