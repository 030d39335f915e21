//! The program's handle on a virtual endpoint.

use super::address_vector::{AddressVector, NameList, copy_name};
use super::completion_queue::CompletionQueue;
use super::{TAG_MASK, give, messages, table};
use crate::endpoint::Endpoint;
use crate::engine::provider::Provider;
use crate::libfabric::bindings::*;
use libc::{c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

/// Programs size buffers by what they may inject.
const MOST_INJECT_BYTES: usize = 16 << 10;

#[repr(C)]
pub struct Handle {
    fid: fid_ep,
    pub endpoint: Arc<Endpoint>,
    list: Option<Arc<NameList>>,
    queue: *mut CompletionQueue,
    /// Whether a send that takes flags has a completion only if they ask for one.
    pub is_selective: bool,
    /// `FI_OPT_MIN_MULTI_RECV`.
    pub least_room: usize,
}

/// The endpoint that was opened to learn what may be injected, until the program opens its first. The number is its process's.
fn spare() -> MutexGuard<'static, Option<(u32, Arc<Endpoint>)>> {
    static SPARE: Mutex<Option<(u32, Arc<Endpoint>)>> = Mutex::new(None);
    SPARE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The program is promised what the process's first provider injects. Over one that takes less, the engine copies.
pub fn inject_bytes() -> Option<usize> {
    static PROMISED: OnceLock<Option<usize>> = OnceLock::new();
    /// A round must not poll a provider while the loader finalises it.
    extern "C" fn close_spare() {
        if let Some((_, endpoint)) = spare().take_if(|(pid, _)| *pid == std::process::id()) {
            endpoint.close();
        }
    }
    *PROMISED.get_or_init(|| {
        let endpoint = Endpoint::open(TAG_MASK)?;
        let bytes = endpoint.gate.enter().engine.provider.inject_bytes();
        *spare() = Some((std::process::id(), endpoint));
        // SAFETY: this library is never unloaded.
        unsafe { libc::atexit(close_spare) };
        Some(bytes.min(MOST_INJECT_BYTES))
    })
}

pub unsafe extern "C" fn open(
    _: *mut fid_domain,
    _: *mut fi_info,
    ep: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    let spare = spare().take().map(|(_, endpoint)| endpoint);
    let Some(endpoint) = spare.or_else(|| Endpoint::open(TAG_MASK)) else { return -libc::ENODEV };
    let fid = fid_ep {
        fid: fid {
            fclass: FI_CLASS_EP as _,
            context,
            ops: table!(fi_ops { close: close, bind: bind, control: control }),
        },
        ops: table!(fi_ops_ep { cancel: cancel, getopt: get_option, setopt: set_option }),
        cm: table!(fi_ops_cm { getname: get_name }),
        msg: messages::untagged::table(),
        rma: messages::remote_memory::table(),
        atomic: messages::remote_memory::atomic_table(),
        tagged: messages::open_mpi_4::table().unwrap_or_else(messages::tagged::table),
        ..Default::default()
    };
    let handle = Handle { fid, endpoint, list: None, queue: std::ptr::null_mut(), is_selective: false, least_room: 0 };
    // SAFETY: the caller passes a place for the result.
    unsafe { give(ep, handle) }
}

impl Handle {
    /// # Safety
    /// `object` must be an endpoint that [`open`] has made.
    #[inline(always)]
    pub unsafe fn of<'a, T>(object: *mut T) -> &'a Self {
        // SAFETY: the caller vouches for it.
        unsafe { &*object.cast() }
    }
}

unsafe extern "C" fn close(ep: *mut fid) -> c_int {
    // SAFETY: the object is an endpoint, and is closed before its queue.
    let handle = unsafe { Box::from_raw(ep.cast::<Handle>()) };
    // SAFETY: as above.
    if let Some(queue) = unsafe { handle.queue.as_mut() } {
        queue.endpoint = None;
    }
    if let Some(list) = &handle.list {
        list.unbind(&handle.endpoint);
    }
    handle.endpoint.close();
    0
}

unsafe extern "C" fn bind(ep: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the first object is an endpoint that nothing else uses yet, and the second is of its stated class.
    unsafe {
        let handle = &mut *ep.cast::<Handle>();
        match (*other).fclass as u32 {
            FI_CLASS_AV if handle.list.is_none() => {
                let list = handle.list.insert(Arc::clone(&(*other.cast::<AddressVector>()).list));
                list.bind(&handle.endpoint);
            }
            FI_CLASS_CQ => {
                let queue = other.cast::<CompletionQueue>();
                let is_first = handle.queue.is_null() && (*queue).endpoint.is_none();
                if !is_first && handle.queue != queue {
                    return -libc::ENOSYS;
                }
                (*queue).endpoint = Some(Arc::clone(&handle.endpoint));
                handle.queue = queue;
                handle.is_selective |= flags & FI_SELECTIVE_COMPLETION != 0 && flags & u64::from(FI_SEND) != 0;
            }
            FI_CLASS_CNTR => {}
            _ => return -libc::EINVAL,
        }
    }
    0
}

extern "C" fn control(_: *mut fid, command: c_int, _: *mut c_void) -> c_int {
    if command == FI_ENABLE as c_int { 0 } else { -libc::ENOSYS }
}

unsafe extern "C" fn cancel(ep: *mut fid, context: *mut c_void) -> isize {
    // SAFETY: the object is an endpoint.
    unsafe { Handle::of(ep) }.endpoint.gate.enter().engine.cancel(context.expose_provenance());
    0
}

extern "C" fn get_option(_: *mut fid, _level: c_int, _name: c_int, _value: *mut c_void, _length: *mut usize) -> c_int {
    -libc::ENOPROTOOPT
}

unsafe extern "C" fn set_option(
    ep: *mut fid,
    _level: c_int,
    name: c_int,
    value: *const c_void,
    _length: usize,
) -> c_int {
    if name != FI_OPT_MIN_MULTI_RECV as c_int {
        return -libc::ENOPROTOOPT;
    }
    // SAFETY: the object is an endpoint that nothing else uses yet, and this option is a size.
    unsafe { (*ep.cast::<Handle>()).least_room = *value.cast() };
    0
}

unsafe extern "C" fn get_name(ep: *mut fid, place: *mut c_void, length: *mut usize) -> c_int {
    // SAFETY: the object is an endpoint, and the other arguments are the caller's own.
    unsafe { copy_name(Handle::of(ep).endpoint.gate.enter().engine.name(), place, length) }
}
