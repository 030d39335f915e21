//! The callbacks by which the job root tells libpmix that one of its requests is over.

use super::{Array, Info, Proc, Status, Value, bindings::*, values::c_array};
use libc::c_void;
use std::ptr::null;

/// The means to complete one request of libpmix's.
pub struct Completion {
    pub(super) callback: Callback,
    /// libpmix's own pointer, which is handed back to the callback.
    pub(super) context: *mut c_void,
}

/// The kinds of callback, which differ in what they are given beside the status.
pub(super) enum Callback {
    /// It is given nothing more.
    Operation(pmix_op_cbfunc_t),
    /// It is given the bytes that were gathered or fetched.
    Modex(pmix_modex_cbfunc_t),
    /// It is given the value that was found under this name.
    Lookup(pmix_lookup_cbfunc_t, Vec<u8>),
    /// If a group is being constructed, it is given these members, in their own order, and their data.
    Group(pmix_info_cbfunc_t, Option<Vec<Proc>>),
    /// It is given the namespace of the new world.
    Spawn(pmix_spawn_cbfunc_t),
}

// SAFETY: libpmix lets any thread call a completion callback.
unsafe impl Send for Completion {}

impl Completion {
    /// Completes the request with the hub's `data`. `serial` is the hub's number for a collective.
    pub fn complete(self, namespace: &str, status: Status, data: Vec<u8>, serial: u64) {
        let Self { callback, context } = self;
        match callback {
            // SAFETY: the context belongs to the callback, and `self` is consumed, so it is used once.
            Callback::Operation(Some(callback)) => unsafe { callback(status, context) },
            Callback::Modex(Some(callback)) => {
                let bytes = if data.is_empty() { null() } else { data.as_ptr().cast() };
                let length = data.len();
                // SAFETY: the context is used once, and the bytes live until libpmix releases them.
                unsafe { callback(status, bytes, length, context, Some(release::<Vec<u8>>), lend(data)) };
            }
            Callback::Lookup(Some(callback), name) => {
                let publisher = Proc::new(namespace, 0);
                let published = |value: Value| pmix_pdata_t { proc_: publisher.0, key: c_array(&name), value: value.0 };
                let mut found = Vec::from_iter(Value::decode(&data).map(published));
                // SAFETY: the context is used once, and libpmix copies what was found before it returns.
                unsafe { callback(status, found.as_mut_ptr(), found.len(), context) };
            }
            Callback::Group(Some(callback), members) => {
                let results = members.map(|members| group_results(members, &data, serial)).unwrap_or_default();
                let infos = Info::list_ptr(&results);
                let count = results.len();
                // SAFETY: the context is used once, and the results live until libpmix releases them.
                unsafe { callback(status, infos, count, context, Some(release::<Vec<Info>>), lend(results)) };
            }
            Callback::Spawn(Some(callback)) => {
                let mut world = Proc::new(namespace, 0);
                // SAFETY: the context is used once, and libpmix copies the name before it returns.
                unsafe { callback(status, world.0.nspace.as_mut_ptr(), context) };
            }
            // libpmix passes no callback if it does not want to know.
            Callback::Operation(None)
            | Callback::Modex(None)
            | Callback::Spawn(None)
            | Callback::Lookup(None, _)
            | Callback::Group(None, _) => {}
        }
    }
}

/// Builds what every member of a new group is told. The list of members is small, and is never freed.
fn group_results(members: Vec<Proc>, data: &[u8], serial: u64) -> Vec<Info<'static>> {
    let members = Box::leak(Box::new(Array::of_processes(members.leak())));
    // Open MPI gives its built-in communicators the lowest context ids.
    let context_id = u32::MAX as usize + serial as usize;
    let mut results = vec![
        Info::new(PMIX_GROUP_CONTEXT_ID, Value::size(context_id)),
        Info::new(PMIX_GROUP_MEMBERSHIP, Value::array(members)),
    ];
    if !data.is_empty() {
        results.push(Info::new(PMIX_GROUP_ENDPT_DATA, Value::malloced_bytes(data)));
    }
    results
}

/// Keeps `value` alive until libpmix passes the returned pointer to [`release`].
fn lend<T>(value: T) -> *mut c_void {
    Box::into_raw(Box::new(value)).cast()
}

unsafe extern "C" fn release<T>(lent: *mut c_void) {
    // SAFETY: the pointer came from `lend` with the same type, and libpmix releases it once.
    drop(unsafe { Box::from_raw(lent.cast::<T>()) });
}
