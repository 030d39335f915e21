//! The objects that have nothing real beneath them: fabrics, domains, counters and memory regions.

use super::{address_vector, close, completion_queue, endpoint, give, table};
use crate::engine::{provider::Buffer, regions};
use crate::libfabric::bindings::*;
use libc::{c_int, c_void};

pub fn new_fabric(api_version: u32, context: *mut c_void) -> fid_fabric {
    let fid = fid { fclass: FI_CLASS_FABRIC as _, context, ops: table!(fi_ops { close: close::<fid_fabric> }) };
    fid_fabric { fid, ops: table!(fi_ops_fabric { domain: open_domain }), api_version }
}

unsafe extern "C" fn open_domain(
    _: *mut fid_fabric,
    _: *mut fi_info,
    domain: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    let new = fid_domain {
        fid: fid { fclass: FI_CLASS_DOMAIN as _, context, ops: table!(fi_ops { close: close::<fid_domain> }) },
        ops: table!(fi_ops_domain {
            av_open: address_vector::open,
            cq_open: completion_queue::open,
            endpoint: endpoint::open,
            cntr_open: open_counter,
        }),
        mr: table!(fi_ops_mr { reg: register, regattr: register_by_attributes }),
    };
    // SAFETY: the caller passes a place for the result.
    unsafe { give(domain, new) }
}

/// MPICH opens a counter for one-sided calls even where it makes none. So it stays at zero.
unsafe extern "C" fn open_counter(
    _: *mut fid_domain,
    _: *mut fi_cntr_attr,
    counter: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    extern "C" fn read(_: *mut fid_cntr) -> u64 {
        0
    }
    let fid = fid { fclass: FI_CLASS_CNTR as _, context, ops: table!(fi_ops { close: close::<fid_cntr> }) };
    // SAFETY: the caller passes a place for the result.
    unsafe { give(counter, fid_cntr { fid, ops: table!(fi_ops_cntr { read: read, readerr: read }) }) }
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn register(
    _domain: *mut fid,
    start: *const c_void,
    length: usize,
    _access: u64,
    _offset: u64,
    _requested_key: u64,
    _flags: u64,
    region: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let fid = fid { fclass: FI_CLASS_MR as _, context, ops: table!(fi_ops { close: unregister }) };
    // SAFETY: the caller keeps the memory until it closes the region, and passes a place for the result.
    unsafe {
        give(region, fid_mr { fid, mem_desc: std::ptr::null_mut(), key: regions::register(Buffer::new(start, length)) })
    }
}

unsafe extern "C" fn register_by_attributes(
    domain: *mut fid,
    attr: *const fi_mr_attr,
    flags: u64,
    region: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: the caller passes attributes that list its memory.
    unsafe {
        let fi_mr_attr { mr_iov: part, iov_count: 1, access, context, .. } = *attr else { return -libc::EINVAL };
        register(domain, (*part).iov_base, (*part).iov_len, access, 0, 0, flags, region, context)
    }
}

unsafe extern "C" fn unregister(region: *mut fid) -> c_int {
    // SAFETY: the object is a region.
    unsafe {
        regions::unregister((*region.cast::<fid_mr>()).key);
        close::<fid_mr>(region)
    }
}
