//! UCX's tagged messages. A receive takes any source, as MPICH puts the sender into the tag.

use super::bindings::*;
use super::datatype::{self, datatype_of};
use super::request::{self, Callback};
use super::worker::{Peer, Worker};
use super::{as_pointer, ucx_function};
use crate::engine::TAG_BITS;
use crate::engine::provider::{ANY, Completion, Pattern};
use libc::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// MPICH keeps the sender's rank in bits 32 to 47 of a tag. The two highest are spare in a job of [`MOST_RANKS`].
const SPARE_BITS: [u32; 2] = [46, 47];
pub const MOST_RANKS: u32 = 1 << (SPARE_BITS[0] - 32);
const SPARE: u64 = 1 << SPARE_BITS[0] | 1 << SPARE_BITS[1];

/// Exchanges the spare bits with the two that the engine keeps for itself.
fn swap_bits(tag: u64) -> u64 {
    (TAG_BITS..).zip(SPARE_BITS).fold(tag, |tag, (own, spare)| {
        let differs = (tag >> own ^ tag >> spare) & 1;
        tag ^ (differs << own | differs << spare)
    })
}

fn pattern(tag: u64, mask: u64) -> Pattern {
    Pattern { from: ANY, tag: swap_bits(tag & mask), ignore: swap_bits(!mask & !SPARE) }
}

pub fn describe(completion: Completion) -> ucp_tag_recv_info_t {
    ucp_tag_recv_info_t { sender_tag: swap_bits(completion.tag), length: completion.length }
}

unsafe fn send(
    peer: &Peer,
    start: *const c_void,
    count: usize,
    tag: u64,
    params: &ucp_request_param_t,
    is_synchronous: bool,
) -> *mut c_void {
    if tag & SPARE != 0 {
        eprintln!("ckpt: this MPICH's tags do not fit the stand-in for UCX. Run the job with --ckpoint-network tcp");
        return as_pointer(UCS_ERR_EXCEEDS_LIMIT);
    }
    let Peer { worker, address } = *peer;
    let tag = swap_bits(tag);
    // SAFETY: see the comment of `ucx`.
    let (buffer, payload) = unsafe { datatype::outgoing(start, count, datatype_of(params)) };
    let may_end_at_once = !is_synchronous && params.op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL == 0;
    if may_end_at_once {
        let engine = &mut worker.endpoint.gate.enter().engine;
        if engine.try_inject(address, tag, None, buffer) == Some(Ok(())) {
            return as_pointer(UCS_OK);
        }
    }
    // SAFETY: these are a send's parameters.
    request::start(unsafe { Callback::of(params, false) }, payload, |context| match is_synchronous {
        true => worker.post(|engine| engine.send_announced(address, tag, None, buffer, context)),
        false => worker.post(|engine| engine.send(address, tag, None, buffer, context)),
    })
}

ucx_function! {
    fn ucp_tag_send_nbx(peer: *mut Peer, start: *const c_void, count: usize, tag: u64, params: *const ucp_request_param_t) -> *mut c_void {
        send(&*peer, start, count, tag, &*params, false)
    }

    fn ucp_tag_send_sync_nbx(peer: *mut Peer, start: *const c_void, count: usize, tag: u64, params: *const ucp_request_param_t) -> *mut c_void {
        send(&*peer, start, count, tag, &*params, true)
    }

    fn ucp_tag_recv_nbx(worker: *mut Worker, start: *mut c_void, count: usize, tag: u64, mask: u64, params: *const ucp_request_param_t) -> *mut c_void {
        let (buffer, payload) = datatype::incoming(start, count, datatype_of(&*params));
        let post = |context| (*worker).post(|engine| engine.receive(pattern(tag, mask), buffer, context));
        request::start(Callback::of(&*params, true), payload, post)
    }

    fn ucp_tag_probe_nb(worker: *mut Worker, tag: u64, mask: u64, claims: c_int, info: *mut ucp_tag_recv_info_t) -> usize {
        // A handle is odd, so it is no request's address.
        static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(1);
        let handle = NEXT_HANDLE.fetch_add(2, Relaxed);
        let found = (&*worker).endpoint.gate.enter().engine.find(pattern(tag, mask), (claims != 0).then_some(handle));
        let Ok(Some(found)) = found else { return 0 };
        *info = describe(found);
        handle
    }

    fn ucp_tag_msg_recv_nbx(worker: *mut Worker, start: *mut c_void, count: usize, handle: usize, params: *const ucp_request_param_t) -> *mut c_void {
        let (buffer, payload) = datatype::incoming(start, count, datatype_of(&*params));
        let post = |context| (*worker).post(|engine| engine.receive_claimed(handle, buffer, context));
        request::start(Callback::of(&*params, true), payload, post)
    }

    fn ucp_request_cancel(worker: *mut Worker, request: *mut c_void) {
        request::expect_cancellation(request);
        let mut state = (&*worker).endpoint.gate.enter();
        state.engine.cancel(request.expose_provenance());
        let cancellation = state.engine.take_cancellation(request.expose_provenance());
        drop(state);
        // MPICH looks for the callback's outcome as soon as this returns.
        cancellation.into_iter().for_each(request::complete)
    }
}

#[test]
fn a_tag_without_the_spare_bits_leaves_the_engines_own_free_and_comes_back() {
    let mut random = fastrand::Rng::with_seed(1);
    for tag in std::iter::repeat_with(|| random.u64(..) & !SPARE).take(1000) {
        assert_eq!(swap_bits(tag) & (crate::engine::HEAD | crate::engine::REPLY), 0);
        assert_eq!(swap_bits(swap_bits(tag)), tag);
    }
}
