//! Reads of a peer's registered memory. The MPICH family makes them for long messages, even with no `FI_RMA`.

use super::{Handle, only_part, status};
use crate::api::table;
use crate::engine::provider::Buffer;
use crate::libfabric::bindings::*;
use libc::c_void;

pub fn table() -> *mut fi_ops_rma {
    table!(fi_ops_rma { read: read, readmsg: read_message })
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn read(
    ep: *mut fid_ep,
    start: *mut c_void,
    length: usize,
    _descriptor: *mut c_void,
    from: u64,
    offset: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: see the comment of `messages`.
    let (handle, buffer) = unsafe { (Handle::of(ep), Buffer::new(start, length)) };
    status(handle.endpoint.gate.enter().engine.read(from, key, offset, buffer, context.expose_provenance()))
}

unsafe extern "C" fn read_message(ep: *mut fid_ep, message: *const fi_msg_rma, _flags: u64) -> isize {
    // SAFETY: see the comment of `messages`.
    unsafe {
        let fi_msg_rma { msg_iov, iov_count, addr, rma_iov, rma_iov_count, context, .. } = *message;
        let (Ok(buffer), 1) = (only_part(msg_iov, iov_count), rma_iov_count) else { return -libc::EINVAL as isize };
        read(ep, buffer.start(), buffer.len(), std::ptr::null_mut(), addr, (*rma_iov).addr, (*rma_iov).key, context)
    }
}
