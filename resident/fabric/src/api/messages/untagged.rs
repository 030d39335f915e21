//! Untagged messages, which MPI libraries use for one-sided calls and for their own affairs. A receive takes any source.

use super::{Handle, has, is_reported, only_part, status};
use crate::api::table;
use crate::engine::provider::Buffer;
use crate::libfabric::bindings::*;
use libc::{c_void, iovec};

pub fn table() -> *mut fi_ops_msg {
    table!(fi_ops_msg {
        recv: receive,
        recvmsg: receive_message,
        send: send,
        senddata: send_with_data,
        sendv: send_parts,
        sendmsg: send_message,
        inject: inject,
        injectdata: inject_with_data,
    })
}

unsafe extern "C" fn receive(
    ep: *mut fid_ep,
    start: *mut c_void,
    length: usize,
    _: *mut c_void,
    _: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: see the comment of `messages`.
    let (handle, buffer) = unsafe { (Handle::of(ep), Buffer::new(start, length)) };
    handle.endpoint.gate.enter().engine.receive_untagged(buffer, None, context.expose_provenance());
    0
}

unsafe extern "C" fn receive_message(ep: *mut fid_ep, message: *const fi_msg, flags: u64) -> isize {
    // SAFETY: see the comment of `messages`.
    let (handle, message) = unsafe { (Handle::of(ep), &*message) };
    let least_room = has(flags, FI_MULTI_RECV).then_some(handle.least_room);
    let context = message.context.expose_provenance();
    // SAFETY: as above.
    let buffer = unsafe { only_part(message.msg_iov, message.iov_count) };
    status(buffer.map(|buffer| handle.endpoint.gate.enter().engine.receive_untagged(buffer, least_room, context)))
}

unsafe fn post(
    ep: *mut fid_ep,
    start: *const c_void,
    length: usize,
    data: Option<u64>,
    to: u64,
    context: Option<*mut c_void>,
) -> isize {
    // SAFETY: see the comment of `messages`.
    let (handle, buffer) = unsafe { (Handle::of(ep), Buffer::new(start, length)) };
    let data = data.map(|data| data as u32);
    let context = context.map(|context| context.expose_provenance());
    status(handle.endpoint.gate.enter().engine.send_untagged(to, data, buffer.bytes(), context))
}

unsafe fn gather(parts: *const iovec, count: usize) -> Vec<u8> {
    // SAFETY: there are that many parts.
    let parts = (0..count).filter_map(|index| unsafe { only_part(parts.add(index), 1) }.ok());
    parts.fold(Vec::new(), |mut bytes, part| {
        bytes.extend(part.bytes());
        bytes
    })
}

unsafe extern "C" fn send(
    ep: *mut fid_ep,
    start: *const c_void,
    length: usize,
    _: *mut c_void,
    to: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: these are the caller's own arguments.
    unsafe { post(ep, start, length, None, to, Some(context)) }
}

unsafe extern "C" fn send_with_data(
    ep: *mut fid_ep,
    start: *const c_void,
    length: usize,
    _descriptor: *mut c_void,
    data: u64,
    to: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: these are the caller's own arguments.
    unsafe { post(ep, start, length, Some(data), to, Some(context)) }
}

unsafe extern "C" fn inject(ep: *mut fid_ep, start: *const c_void, length: usize, to: u64) -> isize {
    // SAFETY: these are the caller's own arguments.
    unsafe { post(ep, start, length, None, to, None) }
}

unsafe extern "C" fn inject_with_data(
    ep: *mut fid_ep,
    start: *const c_void,
    length: usize,
    data: u64,
    to: u64,
) -> isize {
    // SAFETY: these are the caller's own arguments.
    unsafe { post(ep, start, length, Some(data), to, None) }
}

unsafe extern "C" fn send_parts(
    ep: *mut fid_ep,
    parts: *const iovec,
    _: *mut *mut c_void,
    count: usize,
    to: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: these are the caller's own arguments, and the bytes are copied before the call returns.
    unsafe {
        let bytes = gather(parts, count);
        post(ep, bytes.as_ptr().cast(), bytes.len(), None, to, Some(context))
    }
}

unsafe extern "C" fn send_message(ep: *mut fid_ep, message: *const fi_msg, flags: u64) -> isize {
    // SAFETY: as above.
    unsafe {
        let fi_msg { msg_iov, iov_count, addr, context, data, .. } = *message;
        let bytes = gather(msg_iov, iov_count);
        let data = has(flags, FI_REMOTE_CQ_DATA).then_some(data);
        post(ep, bytes.as_ptr().cast(), bytes.len(), data, addr, is_reported(Handle::of(ep), flags).then_some(context))
    }
}
