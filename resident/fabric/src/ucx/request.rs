//! UCX's requests. The caller's pointer is to its own part, and ours lies before that.

use super::bindings::*;
use super::datatype::Payload;
use super::{SERVED, as_pointer, status_of, tagged, ucx_function};
use crate::engine::provider::{Context, Event, Posted};
use crate::libfabric::flags::TRUNCATED;
use ckpt_abi::fabric::SURVIVES_DEATHS_VARIABLE;
use libc::c_void;
use std::alloc;
use std::sync::atomic::{
    AtomicBool, AtomicI8,
    Ordering::{AcqRel, Acquire, Release},
};

/// What the caller has said of its part of a request.
#[derive(Clone, Copy)]
pub struct Layout {
    pub bytes: usize,
    pub init: ucp_request_init_callback_t,
}

#[derive(Clone, Copy)]
pub enum Callback {
    Send(ucp_send_nbx_callback_t, *mut c_void),
    SendWithoutData(ucp_send_callback_t),
    Receive(ucp_tag_recv_nbx_callback_t, *mut c_void),
}

#[repr(C, align(16))]
struct Header {
    status: AtomicI8,
    /// The completion and the caller each let go of the request, and the second frees it.
    is_let_go: AtomicBool,
    is_cancelled: AtomicBool,
    callback: Callback,
    payload: Payload,
}

impl Callback {
    /// # Safety
    /// `params` must be those of a receive if `is_receive`, and else of a send.
    pub unsafe fn of(params: &ucp_request_param_t, is_receive: bool) -> Self {
        let has = |field| params.op_attr_mask & field != 0;
        let data = if has(UCP_OP_ATTR_FIELD_USER_DATA) { params.user_data } else { std::ptr::null_mut() };
        // SAFETY: the caller has set that member.
        unsafe {
            match is_receive {
                true => Self::Receive(if has(UCP_OP_ATTR_FIELD_CALLBACK) { params.cb.recv } else { None }, data),
                false => Self::Send(if has(UCP_OP_ATTR_FIELD_CALLBACK) { params.cb.send } else { None }, data),
            }
        }
    }
}

fn layout() -> (alloc::Layout, ucp_request_init_callback_t) {
    let Layout { bytes, init } = SERVED.get().copied().flatten().expect("the stand-in serves the process");
    (
        alloc::Layout::from_size_align(size_of::<Header>() + bytes, align_of::<Header>()).expect("a request is small"),
        init,
    )
}

fn header_of(request: *mut c_void) -> *mut Header {
    request.cast::<Header>().wrapping_sub(1)
}

/// Makes a request, and has `post` start its operation. Returns what UCX's functions do.
pub fn start(callback: Callback, payload: Payload, post: impl FnOnce(Context) -> Posted) -> *mut c_void {
    let (layout, init) = layout();
    // SAFETY: the memory has room for both parts, and `init` is the caller's function for its own.
    unsafe {
        let header = alloc::alloc(layout).cast::<Header>();
        if header.is_null() {
            return as_pointer(UCS_ERR_NO_MEMORY);
        }
        header.write(Header {
            status: UCS_INPROGRESS.into(),
            is_let_go: false.into(),
            is_cancelled: false.into(),
            callback,
            payload,
        });
        let request = header.add(1).cast::<c_void>();
        init.inspect(|init| init(request));
        match post(request.expose_provenance()) {
            Ok(()) => request,
            Err(refusal) => {
                free(header);
                as_pointer(status_of(-refusal.0.get() as i32))
            }
        }
    }
}

/// Calls the callback of the event's request.
pub fn complete(event: Event) {
    let request = std::ptr::with_exposed_provenance_mut::<c_void>(event.completion.context);
    // A send that was injected has no request.
    if request.is_null() {
        return check(event.error, None);
    }
    let header = header_of(request);
    let info = tagged::describe(event.completion);
    // SAFETY: the request lives until it is let go here, and each callback has the caller's own signature.
    unsafe {
        check(event.error, Some(&*header));
        let unpacked = (&raw mut (*header).payload).replace(Payload::None).finish(event.completion.length);
        let status = if event.error == 0 { unpacked } else { status_of(event.error) };
        match (*header).callback {
            Callback::Send(Some(callback), data) => callback(request, status, data),
            Callback::SendWithoutData(Some(callback)) => callback(request, status),
            Callback::Receive(Some(callback), data) => callback(request, status, &info, data),
            _ => {}
        }
        (*header).status.store(status, Release);
        let_go(header);
    }
}

/// Notes that the caller expects a cancellation.
pub unsafe fn expect_cancellation(request: *mut c_void) {
    // SAFETY: the caller has not let go of the request.
    unsafe { (*header_of(request)).is_cancelled.store(true, Release) }
}

/// Ends the process at a failure that MPICH would take for a success.
fn check(error: i32, header: Option<&Header>) {
    let is_expected = match header {
        _ if error == 0 => true,
        Some(Header { callback: Callback::Receive(..), is_cancelled, .. }) => {
            error == TRUNCATED || (error == libc::ECANCELED && is_cancelled.load(Acquire))
        }
        _ => std::env::var_os(SURVIVES_DEATHS_VARIABLE).is_some(),
    };
    assert!(is_expected, "ckpt: a message has been lost: {}", std::io::Error::from_raw_os_error(error));
}

unsafe fn let_go(header: *mut Header) {
    // SAFETY: the request is alive, and nobody uses it once both have let go.
    unsafe {
        if (*header).is_let_go.swap(true, AcqRel) {
            free(header);
        }
    }
}

unsafe fn free(header: *mut Header) {
    // SAFETY: `start` has allocated it like this.
    unsafe {
        header.drop_in_place();
        alloc::dealloc(header.cast(), layout().0);
    }
}

ucx_function! {
    fn ucp_request_free(request: *mut c_void) {
        let_go(header_of(request))
    }

    fn ucp_request_release(request: *mut c_void) {
        let_go(header_of(request))
    }

    fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t {
        (*header_of(request)).status.load(Acquire)
    }

    fn ucp_request_is_completed(request: *mut c_void) -> libc::c_int {
        ((*header_of(request)).status.load(Acquire) != UCS_INPROGRESS).into()
    }
}
