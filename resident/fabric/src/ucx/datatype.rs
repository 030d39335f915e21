//! UCX's datatypes: contiguous ones, generic ones that the caller packs, and lists of buffers to send. MPICH uses no
//! others.

use super::bindings::*;
use super::ucx_function;
use crate::engine::provider::Buffer;
use libc::c_void;

/// A generic datatype's handle is the address of this, with its class in the low bits.
#[repr(align(8))]
struct Generic {
    operations: ucp_generic_dt_ops_t,
    context: *mut c_void,
}

/// What a request keeps of its message's bytes.
pub enum Payload {
    /// They are in the caller's own memory, or have been copied on.
    None,
    Packed(#[allow(dead_code)] Vec<u8>),
    /// They are to be unpacked, with this state.
    ToUnpack(Vec<u8>, ucp_generic_dt_ops_t, *mut c_void),
}

/// Each item is one byte, unless `params` say otherwise.
pub fn datatype_of(params: &ucp_request_param_t) -> ucp_datatype_t {
    if params.op_attr_mask & UCP_OP_ATTR_FIELD_DATATYPE == 0 { 1 << UCP_DATATYPE_SHIFT } else { params.datatype }
}

fn is_list(datatype: ucp_datatype_t) -> bool {
    datatype == UCP_DATATYPE_IOV.into()
}

fn as_generic(datatype: ucp_datatype_t) -> Option<*mut Generic> {
    let class = u64::from(UCP_DATATYPE_CLASS_MASK);
    (datatype & class == UCP_DATATYPE_GENERIC.into())
        .then(|| std::ptr::with_exposed_provenance_mut((datatype & !class) as usize))
}

/// Returns the bytes to send, and what keeps them.
pub unsafe fn outgoing(start: *const c_void, count: usize, datatype: ucp_datatype_t) -> (Buffer, Payload) {
    // SAFETY: see the comment of `ucx`. A generic datatype has all of its operations.
    unsafe {
        if is_list(datatype) {
            let mut bytes = Vec::new();
            for part in std::slice::from_raw_parts(start.cast::<ucp_dt_iov_t>(), count) {
                bytes.extend_from_slice(Buffer::new(part.buffer, part.length).bytes());
            }
            return (Buffer::new(bytes.as_mut_ptr(), bytes.len()), Payload::Packed(bytes));
        }
        let Some(generic) = as_generic(datatype) else {
            return (Buffer::new(start, count * (datatype >> UCP_DATATYPE_SHIFT) as usize), Payload::None);
        };
        let Generic { operations, context } = *generic;
        let state = operations.start_pack.unwrap_unchecked()(context, start, count);
        let mut bytes = vec![0u8; operations.packed_size.unwrap_unchecked()(state)];
        if !bytes.is_empty() {
            operations.pack.unwrap_unchecked()(state, 0, bytes.as_mut_ptr().cast(), bytes.len());
        }
        operations.finish.unwrap_unchecked()(state);
        (Buffer::new(bytes.as_mut_ptr(), bytes.len()), Payload::Packed(bytes))
    }
}

/// Returns the memory to receive into, and what keeps it.
pub unsafe fn incoming(start: *mut c_void, count: usize, datatype: ucp_datatype_t) -> (Buffer, Payload) {
    assert!(!is_list(datatype), "ckpt: this MPICH cannot be served. Run the job with --ckpoint-network tcp");
    // SAFETY: as above.
    unsafe {
        let Some(generic) = as_generic(datatype) else { return outgoing(start, count, datatype) };
        let Generic { operations, context } = *generic;
        let state = operations.start_unpack.unwrap_unchecked()(context, start, count);
        let mut bytes = vec![0u8; operations.packed_size.unwrap_unchecked()(state)];
        (Buffer::new(bytes.as_mut_ptr(), bytes.len()), Payload::ToUnpack(bytes, operations, state))
    }
}

impl Payload {
    /// Unpacks the `length` bytes that have been received, if that is due.
    pub unsafe fn finish(self, length: usize) -> ucs_status_t {
        let Self::ToUnpack(bytes, operations, state) = self else { return UCS_OK };
        // SAFETY: as above.
        unsafe {
            let status = match length.min(bytes.len()) {
                0 => UCS_OK,
                length => operations.unpack.unwrap_unchecked()(state, 0, bytes.as_ptr().cast(), length),
            };
            operations.finish.unwrap_unchecked()(state);
            status
        }
    }
}

ucx_function! {
    fn ucp_dt_create_generic(operations: *const ucp_generic_dt_ops_t, context: *mut c_void, datatype: *mut ucp_datatype_t) -> ucs_status_t {
        let generic = Box::into_raw(Box::new(Generic { operations: *operations, context }));
        *datatype = generic.expose_provenance() as u64 | u64::from(UCP_DATATYPE_GENERIC);
        UCS_OK
    }

    fn ucp_dt_destroy(datatype: ucp_datatype_t) {
        as_generic(datatype).into_iter().for_each(|generic| drop(Box::from_raw(generic)))
    }
}
