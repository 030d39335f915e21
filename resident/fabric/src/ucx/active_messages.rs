//! UCX's active messages, as untagged ones. The completion data has the handler's id and the header's length.

use super::bindings::*;
use super::datatype::{self, Payload, datatype_of};
use super::request::{self, Callback};
use super::worker::{Peer, Worker};
use super::{as_pointer, ucx_function};
use libc::{c_uint, c_void};
use std::cell::Cell;
use std::ptr::null_mut;

/// MPICH has two handlers.
const IDS: u32 = 4;

#[derive(Clone, Copy, Default)]
enum Handler {
    #[default]
    None,
    Plain(ucp_am_callback_t, *mut c_void),
    WithHeader(ucp_am_recv_callback_t, *mut c_void),
}

#[derive(Default)]
pub struct Handlers([Cell<Handler>; IDS as usize]);

impl Handlers {
    fn set(&self, id: u32, handler: Handler) -> ucs_status_t {
        self.0.get(id as usize).map(|place| place.set(handler)).map_or(UCS_ERR_EXCEEDS_LIMIT, |()| UCS_OK)
    }

    /// The handler is told that it cannot keep the bytes.
    pub fn call(&self, data: u32, mut bytes: Vec<u8>) {
        let (header, body) = bytes.split_at_mut((data / IDS) as usize);
        let params = ucp_am_recv_param_t { recv_attr: 0, reply_ep: null_mut() };
        // SAFETY: each handler has the signature that it was set with.
        unsafe {
            match self.0[(data % IDS) as usize].get() {
                Handler::Plain(Some(handler), argument) => {
                    handler(argument, body.as_mut_ptr().cast(), body.len(), null_mut(), 0)
                }
                Handler::WithHeader(Some(handler), argument) => handler(
                    argument,
                    header.as_ptr().cast(),
                    header.len(),
                    body.as_mut_ptr().cast(),
                    body.len(),
                    &params,
                ),
                _ => UCS_OK,
            };
        }
    }
}

fn send(peer: &Peer, id: u32, header: &[u8], body: &[u8], callback: Callback) -> *mut c_void {
    let Some(data) = u32::try_from(header.len()).ok().and_then(|length| length.checked_mul(IDS)).filter(|_| id < IDS)
    else {
        return as_pointer(UCS_ERR_EXCEEDS_LIMIT);
    };
    let joined = (!header.is_empty()).then(|| [header, body].concat());
    let bytes = joined.as_deref().unwrap_or(body);
    let post =
        |context| peer.worker.post(|engine| engine.send_untagged(peer.address, Some(data + id), bytes, Some(context)));
    request::start(callback, Payload::None, post)
}

ucx_function! {
    fn ucp_worker_set_am_handler(worker: *mut Worker, id: u16, handler: ucp_am_callback_t, argument: *mut c_void, _flags: u32) -> ucs_status_t {
        (*worker).handlers.set(id.into(), Handler::Plain(handler, argument))
    }

    fn ucp_worker_set_am_recv_handler(worker: *mut Worker, params: *const ucp_am_handler_param_t) -> ucs_status_t {
        (*worker).handlers.set((*params).id, Handler::WithHeader((*params).cb, (*params).arg))
    }

    fn ucp_am_send_nb(
        peer: *mut Peer,
        id: u16,
        start: *const c_void,
        count: usize,
        datatype: ucp_datatype_t,
        callback: ucp_send_callback_t,
        _flags: c_uint,
    ) -> *mut c_void {
        let (body, _packed) = datatype::outgoing(start, count, datatype);
        send(&*peer, id.into(), &[], body.bytes(), Callback::SendWithoutData(callback))
    }

    fn ucp_am_send_nbx(
        peer: *mut Peer,
        id: c_uint,
        header: *const c_void,
        header_length: usize,
        start: *const c_void,
        count: usize,
        params: *const ucp_request_param_t,
    ) -> *mut c_void {
        let header = crate::engine::provider::Buffer::new(header, header_length);
        let (body, _packed) = datatype::outgoing(start, count, datatype_of(&*params));
        send(&*peer, id, header.bytes(), body.bytes(), Callback::of(&*params, false))
    }
}
