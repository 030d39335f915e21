//! A private instance of libfabric, for one provider.
//!
//! libfabric and librdmacm keep the devices that they have first seen, so a restart needs fresh instances of both.
//! The program's own cannot be unloaded. So these are copies of their files, which the loader takes for other libraries.

use super::bindings::{fi_fabric_attr, fi_info, fid_fabric};
use super::loader::{Handle, programs_libfabric};
use super::rebind::rebind;
use ckpt_abi::{fabric::TCP, paths};
use libc::{c_char, c_int, c_void};
use std::ffi::{CStr, CString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::{fs, io, ptr};

/// The preloaded library shows the job the addresses of its first launch. A provider needs the real ones.
const NETWORK_CALLS: [&CStr; 9] = [
    c"accept",
    c"accept4",
    c"bind",
    c"connect",
    c"freeifaddrs",
    c"getifaddrs",
    c"getpeername",
    c"getsockname",
    c"ioctl",
];

/// The values that providers get for variables that the user has not set.
const DEFAULTS: [(&CStr, &CStr); 4] = [
    // Without a shared receive queue, libfabric 2.6.0 can crash as it closes a verbs endpoint.
    (c"FI_OFI_RXM_USE_SRX", c"1"),
    // The tcp provider would buffer an unexpected message of any length.
    (c"FI_TCP_MAX_SAVED_SIZE", c"8388608"),
    // With too many unexpected messages it would stop reading the connection, and so hold a drain up.
    (c"FI_TCP_MAX_SAVED", c"1000000"),
    // No GPU memory is passed down, so no GPU's library need be loaded.
    (c"FI_HMEM", c"system"),
];

type GetInfo = unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int;

pub struct Library {
    provider: String,
    fabric: Handle,
    rdmacm: Option<Handle>,
    /// Whether all that was opened has closed without an error. If not, the instance is left loaded.
    pub is_clean: AtomicBool,
    /// Whether an endpoint has used librdmacm, which then has the devices open.
    pub has_used_rdmacm: AtomicBool,
    pub version: u32,
    pub getinfo: GetInfo,
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub open_fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    /// Returns the process's instance for `provider`, and loads it if there is none.
    pub fn get(provider: &str, epoch: u32) -> Result<Arc<Self>, String> {
        static LOADED: Mutex<Vec<Weak<Library>>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        loaded.retain(|library| library.strong_count() > 0);
        if let Some(library) = loaded.iter().filter_map(Weak::upgrade).find(|library| library.provider == provider) {
            return Ok(library);
        }
        let library = Arc::new(Self::load(provider, epoch)?);
        loaded.push(Arc::downgrade(&library));
        Ok(library)
    }

    /// Turns a call's negative status into a message.
    pub fn check(&self, call: &str, status: c_int) -> Result<(), String> {
        if status >= 0 {
            return Ok(());
        }
        // SAFETY: the function returns a C string for any number.
        Err(format!("{call}: {}", unsafe { CStr::from_ptr((self.strerror)(-status)) }.to_string_lossy()))
    }

    fn load(provider: &str, epoch: u32) -> Result<Self, String> {
        let original = programs_libfabric()?.path();
        let fabric = load_copy(&original)?;
        let rdmacm = if provider.starts_with(TCP) { None } else { Handle::open("librdmacm.so.1").ok() };
        let rdmacm = rdmacm.map(|original| load_copy(&original.path())).transpose()?;
        // SAFETY: these are the functions' signatures.
        let library = unsafe {
            Self {
                provider: provider.into(),
                fabric,
                rdmacm,
                is_clean: true.into(),
                has_used_rdmacm: false.into(),
                version: fabric.function::<unsafe extern "C" fn() -> u32>(c"fi_version")?(),
                getinfo: fabric.function(c"fi_getinfo")?,
                dupinfo: fabric.function(c"fi_dupinfo")?,
                freeinfo: fabric.function(c"fi_freeinfo")?,
                open_fabric: fabric.function(c"fi_fabric")?,
                strerror: fabric.function(c"fi_strerror")?,
            }
        };
        set_variables(provider, epoch, library.version, &original);
        library.rebind()?;
        library.load_providers()?;
        // Some builds keep each provider in a library of its own, which has been bound to the program's libfabric.
        library.rebind()?;
        Ok(library)
    }

    fn load_providers(&self) -> Result<(), String> {
        type GetParams = unsafe extern "C" fn(*mut *mut c_void, *mut c_int) -> c_int;
        let mut list = ptr::null_mut();
        // SAFETY: these are the functions' signatures. The first initialises the library, and does little else.
        unsafe {
            self.check("fi_getparams", self.fabric.function::<GetParams>(c"fi_getparams")?(&mut list, &mut 0))?;
            if !list.is_null() {
                self.fabric.function::<unsafe extern "C" fn(*mut c_void)>(c"fi_freeparams")?(list);
            }
        }
        Ok(())
    }

    /// Has the copies and the providers call each other, and not the program's libraries or the stand-in.
    fn rebind(&self) -> Result<(), String> {
        let libc = Handle::open("libc.so.6")?;
        let own = Vec::from_iter([Some(self.fabric), self.rdmacm].into_iter().flatten().map(Handle::path));
        let is_chosen =
            |path: &[u8]| path.ends_with(b"-fi.so") || own.iter().any(|own| own.as_os_str().as_bytes() == path);
        let replacement = |name: &CStr| {
            let library = match name.to_bytes() {
                b"getenv" => return Some(getenv as *const () as usize),
                [b'f', b'i', b'_', ..] => self.fabric,
                [b'r', b'd', b'm', b'a', b'_', ..] => self.rdmacm?,
                _ => NETWORK_CALLS.contains(&name).then_some(libc)?,
            };
            library.symbol(name).map(|address| address.as_ptr() as usize)
        };
        // SAFETY: each replacement is another instance of the same function.
        unsafe { rebind(is_chosen, replacement) };
        Ok(())
    }

    /// librdmacm never closes the devices that it has opened.
    fn close_devices(rdmacm: Handle) -> Result<(), String> {
        type GetDevices = unsafe extern "C" fn(*mut c_int) -> *mut *mut c_void;
        // SAFETY: these are the functions' signatures. The list has `count` devices, and the library is not used again.
        unsafe {
            let close: unsafe extern "C" fn(*mut c_void) -> c_int = rdmacm.function(c"ibv_close_device")?;
            let mut count = 0;
            let list = rdmacm.function::<GetDevices>(c"rdma_get_devices")?(&mut count);
            for index in 0..count as usize {
                close(*list.add(index));
            }
            libc::free(list.cast());
        }
        Ok(())
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        if !self.is_clean.load(Relaxed) {
            return;
        }
        // SAFETY: every object of the instance has been closed.
        unsafe { self.fabric.close() };
        if let Some(rdmacm) = self.rdmacm
            && (!self.has_used_rdmacm.load(Relaxed) || Self::close_devices(rdmacm).is_ok())
        {
            // SAFETY: only that instance has used it.
            unsafe { rdmacm.close() };
        }
    }
}

/// Loads a copy of `original` that this process has not loaded yet. The node's ranks share the copies.
fn load_copy(original: &Path) -> Result<Handle, String> {
    let mut hasher = DefaultHasher::new();
    original.hash(&mut hasher);
    let name = original.file_name().unwrap_or_default().display();
    let path_of = |number: u32| PathBuf::from(format!("{}/copy-{number}-{:x}-{name}", paths::SCRATCH, hasher.finish()));
    let number = (0..).find(|&number| !Handle::is_loaded(&path_of(number))).unwrap_or_default();
    let path = path_of(number);
    if !path.exists() {
        // The original may have been replaced since the job began.
        let source = if number == 0 { original.to_owned() } else { path_of(0) };
        publish_copy(&source, &path).map_err(|error| format!("cannot copy {}: {error}", source.display()))?;
    }
    Handle::open(path)
}

fn publish_copy(source: &Path, path: &Path) -> io::Result<()> {
    let partial = path.with_extension(format!("partial-{}", std::process::id()));
    let copied = fs::copy(source, &partial).and_then(|_| fs::hard_link(&partial, path));
    fs::remove_file(partial)?;
    copied.or_else(|error| if path.exists() { Ok(()) } else { Err(error) })
}

/// The variables that providers see otherwise than the program does. `None` hides one.
fn variables() -> MutexGuard<'static, Vec<(&'static CStr, Option<&'static CStr>)>> {
    static VARIABLES: Mutex<Vec<(&CStr, Option<&CStr>)>> = Mutex::new(Vec::new());
    VARIABLES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Providers keep pointers to the values, so those are never freed.
fn set_variables(provider: &str, epoch: u32, version: u32, libfabric: &Path) {
    let keep = |value: Vec<u8>| CString::new(value).ok().map(|value| &*Box::leak(value.into_boxed_c_str()));
    // The job's own FI_PROVIDER keeps any other libfabric on TCP.
    let mut list = vec![(c"FI_PROVIDER", keep(provider.into()))];
    // The interface of the first hosts means nothing on later ones.
    list.extend((epoch > 0).then_some((c"FI_TCP_IFACE", None)));
    // Before libfabric 2, a peek takes each segment of a message for a message. So rxm is kept from making segments.
    list.extend((version >> 16 < 2).then_some((c"FI_OFI_RXM_SAR_LIMIT", Some(c"1"))));
    // A copy cannot find providers by its own path.
    let beside = libfabric.with_file_name("libfabric");
    if beside.is_dir() && std::env::var_os("FI_PROVIDER_PATH").is_none() {
        list.push((c"FI_PROVIDER_PATH", keep(beside.into_os_string().into_vec())));
    }
    *variables() = list;
}

unsafe extern "C" fn getenv(name: *const c_char) -> *const c_char {
    // SAFETY: the caller passes a C string.
    let (wanted, own) = unsafe { (CStr::from_ptr(name), libc::getenv(name)) };
    let value = match variables().iter().find(|(name, _)| *name == wanted) {
        Some(&(_, value)) => value,
        None if !own.is_null() => return own,
        None => DEFAULTS.iter().find(|(name, _)| *name == wanted).map(|&(_, value)| value),
    };
    value.map_or(ptr::null(), CStr::as_ptr)
}
