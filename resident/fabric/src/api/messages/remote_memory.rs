//! Access to a peer's registered memory. Open MPI's one-sided calls need it, and Intel MPI reads long messages by it.

use super::{Handle, only_part, status};
use crate::api::table;
use crate::engine::provider::Buffer;
use crate::engine::{Atomic, Target, word_of};
use crate::libfabric::bindings::*;
use libc::c_void;
use std::ptr::null_mut;

pub fn table() -> *mut fi_ops_rma {
    table!(fi_ops_rma { read: read, readmsg: read_message, write: write })
}

/// Only what Open MPI uses is served: one unsigned integer of 4 or 8 bytes at a time.
pub fn atomic_table() -> *mut fi_ops_atomic {
    table!(fi_ops_atomic { write: change, readwrite: fetch_and_change, compwrite: compare_and_change })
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
    status(handle.endpoint.gate.enter().engine.read(from, Target { key, offset }, buffer, context.expose_provenance()))
}

unsafe extern "C" fn read_message(ep: *mut fid_ep, message: *const fi_msg_rma, _flags: u64) -> isize {
    // SAFETY: see the comment of `messages`.
    unsafe {
        let fi_msg_rma { msg_iov, iov_count, addr, rma_iov, rma_iov_count, context, .. } = *message;
        let (Ok(buffer), 1) = (only_part(msg_iov, iov_count), rma_iov_count) else { return -libc::EINVAL as isize };
        read(ep, buffer.start(), buffer.len(), null_mut(), addr, (*rma_iov).addr, (*rma_iov).key, context)
    }
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn write(
    ep: *mut fid_ep,
    start: *const c_void,
    length: usize,
    _descriptor: *mut c_void,
    to: u64,
    offset: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: see the comment of `messages`.
    let (handle, buffer) = unsafe { (Handle::of(ep), Buffer::new(start, length)) };
    status(handle.endpoint.gate.enter().engine.write(to, Target { key, offset }, buffer, context.expose_provenance()))
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn change(
    ep: *mut fid_ep,
    operand: *const c_void,
    count: usize,
    descriptor: *mut c_void,
    to: u64,
    offset: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: *mut c_void,
) -> isize {
    // SAFETY: these are the caller's own arguments.
    unsafe {
        fetch_and_change(ep, operand, count, descriptor, null_mut(), null_mut(), to, offset, key, datatype, op, context)
    }
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn fetch_and_change(
    ep: *mut fid_ep,
    operand: *const c_void,
    count: usize,
    descriptor: *mut c_void,
    result: *mut c_void,
    _result_descriptor: *mut c_void,
    to: u64,
    offset: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: *mut c_void,
) -> isize {
    let none = null_mut();
    // SAFETY: these are the caller's own arguments.
    unsafe {
        compare_and_change(
            ep, operand, count, descriptor, operand, none, result, none, to, offset, key, datatype, op, context,
        )
    }
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn compare_and_change(
    ep: *mut fid_ep,
    operand: *const c_void,
    count: usize,
    _descriptor: *mut c_void,
    expected: *const c_void,
    _expected_descriptor: *mut c_void,
    result: *mut c_void,
    _result_descriptor: *mut c_void,
    to: u64,
    offset: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: *mut c_void,
) -> isize {
    let width = match (datatype, count) {
        (FI_UINT32, 1) => size_of::<u32>(),
        (FI_UINT64, 1) => size_of::<u64>(),
        _ => return -libc::EOPNOTSUPP as isize,
    };
    // SAFETY: the caller passes words of this width.
    let [operand, expected] = [operand, expected].map(|word| unsafe { Buffer::new(word, width) });
    let atomic = match op {
        FI_SUM => Atomic::Add,
        FI_MIN => Atomic::Min,
        FI_MAX => Atomic::Max,
        FI_BAND => Atomic::And,
        FI_BOR => Atomic::Or,
        FI_BXOR => Atomic::Xor,
        FI_LAND => Atomic::LogicalAnd,
        FI_LOR => Atomic::LogicalOr,
        FI_LXOR => Atomic::LogicalXor,
        FI_ATOMIC_WRITE => Atomic::Swap,
        FI_CSWAP => Atomic::CompareSwap(word_of(expected.bytes())),
        _ => return -libc::EOPNOTSUPP as isize,
    };
    // SAFETY: see the comment of `messages`.
    let (handle, result) = unsafe { (Handle::of(ep), Buffer::new(result, if result.is_null() { 0 } else { width })) };
    let engine = &mut handle.endpoint.gate.enter().engine;
    status(engine.change_word(to, Target { key, offset }, atomic, operand.bytes(), result, context.expose_provenance()))
}
