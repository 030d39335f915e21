//! A virtual address vector. An address is an index into its list of names, and is never given out twice.

use super::{close, give, table};
use crate::endpoint::Endpoint;
use crate::libfabric::bindings::*;
use ckpt_abi::fabric::Name;
use libc::{c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[repr(C)]
pub struct AddressVector {
    fid: fid_av,
    pub list: Arc<NameList>,
}

#[derive(Default)]
pub struct NameList(Mutex<Names>);

#[derive(Default)]
struct Names {
    names: Vec<Name>,
    /// The endpoints that are bound to the list, each of which has all of its names.
    endpoints: Vec<Arc<Endpoint>>,
}

impl NameList {
    pub fn bind(&self, endpoint: &Arc<Endpoint>) {
        let mut list = self.lock();
        endpoint.insert(&list.names);
        list.endpoints.push(Arc::clone(endpoint));
    }

    pub fn unbind(&self, endpoint: &Arc<Endpoint>) {
        self.lock().endpoints.retain(|bound| !Arc::ptr_eq(bound, endpoint));
    }

    fn lock(&self) -> MutexGuard<'_, Names> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub unsafe extern "C" fn open(
    _: *mut fid_domain,
    attr: *mut fi_av_attr,
    av: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    let fid = fid_av {
        fid: fid { fclass: FI_CLASS_AV as _, context, ops: table!(fi_ops { close: close::<AddressVector> }) },
        ops: table!(fi_ops_av { insert: insert, remove: remove, lookup: look_up }),
    };
    // SAFETY: the caller passes attributes, and a place for the result. A name asks for a vector that ranks share.
    unsafe {
        if (*attr).name.is_null() { give(av, AddressVector { fid, list: Arc::default() }) } else { -libc::ENOSYS }
    }
}

/// Serves `fi_getname` and `fi_av_lookup`.
pub unsafe fn copy_name(name: Name, place: *mut c_void, length: *mut usize) -> c_int {
    // SAFETY: the caller passes room for that many bytes.
    unsafe {
        let room = length.replace(Name::BYTES);
        if room > 0 {
            place.cast::<u8>().copy_from(name.0.as_ptr(), room.min(Name::BYTES));
        }
        if room < Name::BYTES { -(FI_ETOOSMALL as c_int) } else { 0 }
    }
}

unsafe extern "C" fn insert(
    av: *mut fid_av,
    names: *const c_void,
    count: usize,
    addresses: *mut u64,
    _: u64,
    _: *mut c_void,
) -> c_int {
    // SAFETY: the object is a vector. The caller passes that many names, and room for as many addresses or null.
    unsafe {
        let mut list = (*av.cast::<AddressVector>()).list.lock();
        let new = Vec::from_iter((0..count).map(|index| Name(*names.cast::<[u8; Name::BYTES]>().add(index))));
        for index in (0..count).filter(|_| !addresses.is_null()) {
            addresses.add(index).write((list.names.len() + index) as u64);
        }
        list.endpoints.iter().for_each(|endpoint| endpoint.insert(&new));
        list.names.extend(new);
    }
    count as c_int
}

/// The entries stay, since what was sent to them is still counted.
extern "C" fn remove(_: *mut fid_av, _addresses: *mut u64, _count: usize, _flags: u64) -> c_int {
    0
}

unsafe extern "C" fn look_up(av: *mut fid_av, address: u64, place: *mut c_void, length: *mut usize) -> c_int {
    // SAFETY: the object is a vector, and the other arguments are the caller's own.
    unsafe {
        let Some(&name) = (*av.cast::<AddressVector>()).list.lock().names.get(address as usize) else {
            return -libc::EINVAL;
        };
        copy_name(name, place, length);
    }
    0
}
