//! A virtual completion queue. It serves one endpoint, whose engine has the entries.

use super::{close, give, table};
use crate::endpoint::Endpoint;
use crate::engine::provider::{Completion, Refusal};
use crate::libfabric::bindings::*;
use libc::{c_char, c_int, c_void};
use std::mem::{MaybeUninit, offset_of};
use std::sync::Arc;

/// A queue with shorter entries than the engine's is read this many at a time.
const BATCH: usize = 16;

#[repr(C)]
pub struct CompletionQueue {
    fid: fid_cq,
    pub endpoint: Option<Arc<Endpoint>>,
    /// Each format's entry is the start of the next one's.
    entry_bytes: usize,
}

pub unsafe extern "C" fn open(
    _: *mut fid_domain,
    attr: *mut fi_cq_attr,
    cq: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller passes attributes.
    let entry_bytes = match unsafe { (*attr).format } {
        FI_CQ_FORMAT_TAGGED => size_of::<Completion>(),
        FI_CQ_FORMAT_DATA => offset_of!(Completion, tag),
        FI_CQ_FORMAT_MSG => offset_of!(Completion, buffer),
        _ => offset_of!(Completion, flags),
    };
    let ops = match entry_bytes == size_of::<Completion>() {
        true => table!(fi_ops_cq { read: read, readerr: read_failure, strerror: describe_failure }),
        false => table!(fi_ops_cq { read: read_short_entries, readerr: read_failure, strerror: describe_failure }),
    };
    let fid = fid { fclass: FI_CLASS_CQ as _, context, ops: table!(fi_ops { close: close::<CompletionQueue> }) };
    // SAFETY: the caller passes a place for the result.
    unsafe { give(cq, CompletionQueue { fid: fid_cq { fid, ops }, endpoint: None, entry_bytes }) }
}

unsafe extern "C" fn read(cq: *mut fid_cq, entries: *mut c_void, count: usize) -> isize {
    // SAFETY: the object is a queue, and the caller passes room for that many entries.
    unsafe {
        let Some(endpoint) = &(*cq.cast::<CompletionQueue>()).endpoint else { return Refusal::AGAIN.0.get() };
        let Some(mut state) = endpoint.gate.try_enter() else { return read_later(cq, entries, count) };
        match state.engine.poll(std::slice::from_raw_parts_mut(entries.cast(), count)) {
            Ok(count) => count as isize,
            Err(Refusal(status)) => status.get(),
        }
    }
}

/// A poll that finds the gate held has found nothing, and may say so.
#[cold]
#[inline(never)]
unsafe extern "C" fn read_later(cq: *mut fid_cq, _entries: *mut c_void, _count: usize) -> isize {
    // SAFETY: the object is a queue.
    if let Some(endpoint) = unsafe { &(*cq.cast::<CompletionQueue>()).endpoint } {
        endpoint.gate.wait();
    }
    Refusal::AGAIN.0.get()
}

unsafe extern "C" fn read_short_entries(cq: *mut fid_cq, entries: *mut c_void, count: usize) -> isize {
    let mut whole = [MaybeUninit::<Completion>::uninit(); BATCH];
    // SAFETY: the object is a queue, and the caller passes room for that many of its entries.
    unsafe {
        let entry_bytes = (*cq.cast::<CompletionQueue>()).entry_bytes;
        let status = read(cq, whole.as_mut_ptr().cast(), count.min(BATCH));
        for (index, entry) in whole.iter().take(status.max(0) as usize).enumerate() {
            entries.add(index * entry_bytes).copy_from(entry.as_ptr().cast(), entry_bytes);
        }
        status
    }
}

unsafe extern "C" fn read_failure(cq: *mut fid_cq, entry: *mut fi_cq_err_entry, _flags: u64) -> isize {
    // SAFETY: the object is a queue, and the caller passes room for an entry.
    let (queue, entry) = unsafe { (&*cq.cast::<CompletionQueue>(), &mut *entry) };
    let Some(event) = queue.endpoint.as_ref().and_then(|endpoint| endpoint.gate.enter().engine.take_failure()) else {
        return Refusal::AGAIN.0.get();
    };
    let Completion { context, flags, length, buffer, data, tag } = event.completion;
    *entry = fi_cq_err_entry {
        op_context: std::ptr::with_exposed_provenance_mut(context),
        flags,
        len: length,
        buf: std::ptr::with_exposed_provenance_mut(buffer),
        data,
        tag,
        olen: event.overflow,
        err: event.error,
        prov_errno: event.error,
        err_data: entry.err_data,
        err_data_size: 0,
    };
    1
}

extern "C" fn describe_failure(
    _: *mut fid_cq,
    errno: c_int,
    _: *const c_void,
    _: *mut c_char,
    _: usize,
) -> *const c_char {
    // SAFETY: the function takes any number.
    unsafe { libc::strerror(errno) }
}
