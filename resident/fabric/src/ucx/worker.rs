//! UCX's workers and their endpoints.

use super::active_messages::Handlers;
use super::bindings::*;
use super::request;
use super::{as_pointer, ucx_function};
use crate::endpoint::Endpoint;
use crate::engine::Engine;
use crate::engine::provider::{Address, Event, Posted, Refusal};
use crate::libfabric::RealEndpoint;
use crate::libfabric::flags::FAILURE_WAITS;
use ckpt_abi::fabric::Name;
use libc::{c_uint, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once};

const BATCH: usize = 16;
const MOST_HEADER_BYTES: usize = 8 << 10;

/// MPICH lets only one thread at a time call a worker.
pub struct Worker {
    pub endpoint: Arc<Endpoint>,
    pub handlers: Handlers,
    next_address: AtomicU64,
    closing: Once,
}

/// What UCX calls an endpoint.
pub struct Peer {
    pub worker: &'static Worker,
    pub address: Address,
}

impl Worker {
    /// Repeats `action` while it is refused for now, as UCX's callers do not expect that.
    pub fn post(&self, mut action: impl FnMut(&mut Engine<RealEndpoint>) -> Posted) -> Posted {
        loop {
            let engine = &mut self.endpoint.gate.enter().engine;
            match action(engine) {
                Err(Refusal::AGAIN) => engine.progress(),
                outcome => return outcome,
            };
        }
    }

    /// Callbacks are made outside the gate, as they call the worker again. Returns how many there were.
    fn progress(&self) -> usize {
        let mut completions = [MaybeUninit::uninit(); BATCH];
        let mut state = self.endpoint.gate.enter();
        let polled = state.engine.poll(&mut completions);
        let failure = if polled == Err(FAILURE_WAITS) { state.engine.take_failure() } else { None };
        let mut message = state.engine.take_untagged();
        drop(state);

        // SAFETY: the engine has filled this many.
        let succeeded = completions[..polled.unwrap_or(0)].iter().map(|completion| unsafe { completion.assume_init() });
        let mut count = 0;
        for event in succeeded.map(|completion| Event { completion, ..Event::default() }).chain(failure) {
            request::complete(event);
            count += 1;
        }
        while let Some((id, bytes)) = message {
            self.handlers.call(id.unwrap_or(0), bytes);
            count += 1;
            message = self.endpoint.gate.enter().engine.take_untagged();
        }
        count
    }
}

ucx_function! {
    fn ucp_worker_create(_context: *mut c_void, _params: *const c_void, worker: *mut *mut Worker) -> ucs_status_t {
        let Some(endpoint) = Endpoint::open(u64::MAX) else { return UCS_ERR_NO_DEVICE };
        let handlers = Handlers::default();
        *worker = Box::into_raw(Box::new(Worker { endpoint, handlers, next_address: 0.into(), closing: Once::new() }));
        UCS_OK
    }

    fn ucp_worker_destroy(worker: *mut Worker) {
        Box::from_raw(worker).endpoint.close()
    }

    fn ucp_worker_get_address(worker: *mut Worker, address: *mut *mut Name, length: *mut usize) -> ucs_status_t {
        *address = Box::into_raw(Box::new((&*worker).endpoint.gate.enter().engine.name()));
        *length = Name::BYTES;
        UCS_OK
    }

    fn ucp_worker_release_address(_worker: *mut Worker, address: *mut Name) {
        drop(Box::from_raw(address))
    }

    fn ucp_worker_query(_worker: *mut Worker, attributes: *mut ucp_worker_attr_t) -> ucs_status_t {
        // This is all that MPICH asks for.
        (*attributes).max_am_header = MOST_HEADER_BYTES;
        UCS_OK
    }

    fn ucp_worker_progress(worker: *mut Worker) -> c_uint {
        (*worker).progress() as c_uint
    }

    fn ucp_worker_flush_nb(_worker: *mut Worker, _flags: c_uint, _callback: ucp_send_callback_t) -> *mut c_void {
        as_pointer(UCS_OK)
    }

    fn ucp_ep_create(worker: *mut Worker, params: *const ucp_ep_params_t, peer: *mut *mut Peer) -> ucs_status_t {
        let worker = &*worker;
        worker.endpoint.insert(&[Name(*(*params).address.cast())]);
        *peer = Box::into_raw(Box::new(Peer { worker, address: worker.next_address.fetch_add(1, Relaxed) }));
        UCS_OK
    }

    fn ucp_ep_flush(_peer: *mut Peer) -> ucs_status_t {
        UCS_OK
    }

    fn ucp_disconnect_nb(peer: *mut Peer) -> *mut c_void {
        // MPICH leaves sends open, and then blocks in a barrier of its process manager.
        let worker = Box::from_raw(peer).worker;
        worker.closing.call_once(|| Arc::clone(&worker.endpoint).progress_until_closed());
        as_pointer(UCS_OK)
    }
}
