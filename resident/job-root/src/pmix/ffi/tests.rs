//! These tests call the server's functions as libpmix does, and look at what its callbacks are given.

use super::{
    Completion, Info, Proc, SUCCESS, Status, Value,
    bindings::*,
    upcalls::{self, Request, ServerModule, Upcall},
    values::{slice, text_of},
};
use libc::c_void;
use std::{
    marker::PhantomData,
    ptr::{null, null_mut},
    sync::Mutex,
    time::Duration,
};

/// The queue is shared by all the tests.
static TURN: Mutex<()> = Mutex::new(());

/// Makes one call through the table, and returns the request that it queued, or else its status.
fn call(make: impl FnOnce(pmix_server_module_t) -> Status) -> Result<(Request, Completion), Status> {
    let _turn = TURN.lock().unwrap();
    let status = make(ServerModule::new().functions);
    match (status, upcalls::take_all().pop()) {
        (SUCCESS, Some(Upcall::Request(request, completion))) => Ok((request, completion)),
        (status, None) => Err(status),
        _ => panic!("the status {status} does not match what was queued"),
    }
}

fn publish(entries: &[Info]) -> Result<Request, Status> {
    // SAFETY: the entries outlive the call.
    call(|module| unsafe { module.publish.unwrap()(null(), Info::list_ptr(entries), entries.len(), None, null_mut()) })
        .map(|(request, _)| request)
}

/// The status of a lookup, and each name that it found with its text.
type Found = (Status, Vec<(Vec<u8>, Vec<u8>)>);

fn lookup(options: &[Info], found: &mut Found) -> (Request, Completion) {
    unsafe extern "C" fn record(status: Status, data: *mut pmix_pdata_t, count: usize, found: *mut c_void) {
        let text = |item: &pmix_pdata_t| Value(item.value, PhantomData).as_text().unwrap().to_bytes().to_vec();
        // SAFETY: the server passes that many items.
        let items = unsafe { slice(data, count) }.iter().map(|item| (text_of(&item.key).to_vec(), text(item)));
        // SAFETY: the context is the test's `Found`.
        unsafe { *found.cast::<Found>() = (status, items.collect()) };
    }
    let mut names = [c"service".as_ptr().cast_mut(), null_mut()];
    let infos = Info::list_ptr(options);
    let context = std::ptr::from_mut(found).cast();
    // SAFETY: the names and options outlive the call, and each test keeps `found` until it has completed the request.
    call(|module| unsafe {
        module.lookup.unwrap()(null(), names.as_mut_ptr(), infos, options.len(), Some(record), context)
    })
    .unwrap()
}

#[test]
fn a_published_string_is_found_as_a_string() {
    let first_read = Value::new(PMIX_PERSIST, |data| data.persist = PMIX_PERSIST_FIRST_READ as u8);
    let request = publish(&[Info::new(PMIX_PERSISTENCE, first_read), Info::new(b"service", Value::text(c"port 7"))]);
    let Ok(Request::Publish { name, value, once: true }) = request else { panic!("{request:?}") };

    let mut found = Found::default();
    let (_, completion) = lookup(&[], &mut found);
    completion.complete("job", SUCCESS, value, 0);
    assert_eq!(found, (SUCCESS, vec![(name, b"port 7".to_vec())]));

    let (_, completion) = lookup(&[], &mut found);
    completion.complete("job", PMIX_ERR_NOT_FOUND, Vec::new(), 0);
    assert_eq!(found, (PMIX_ERR_NOT_FOUND, Vec::new()));
}

#[test]
fn bytes_with_a_nul_survive_the_name_service() {
    let encoded = Value::bytes(b"a\0b").encode().unwrap();
    assert_eq!(Value::decode(&encoded).unwrap().as_bytes().unwrap(), b"a\0b");
}

#[test]
fn what_the_name_service_cannot_hold_is_refused() {
    let two_names = [Info::new(b"one", Value::text(c"1")), Info::new(b"two", Value::text(c"2"))];
    assert_eq!(publish(&two_names), Err(PMIX_ERR_NOT_SUPPORTED));
    assert_eq!(publish(&[Info::new(b"number", Value::u32(1))]), Err(PMIX_ERR_NOT_SUPPORTED));
}

#[test]
fn a_lookup_waits_only_if_it_asks_to() {
    let wait = || Info::new(PMIX_WAIT, Value::flag(true));
    let limit = |seconds| Info::new(PMIX_TIMEOUT, Value::u32(seconds));
    for (options, seconds) in [(vec![limit(5)], 0), (vec![wait(), limit(5)], 5), (vec![wait(), limit(0)], 600)] {
        let (request, _) = lookup(&options, &mut Found::default());
        assert_eq!(request, Request::Lookup { name: b"service".to_vec(), timeout: Duration::from_secs(seconds) });
    }
}

#[test]
fn a_collective_names_each_members_world() {
    let _turn = TURN.lock().unwrap();
    let members = [Proc::new("job", 3), Proc::new("other", 1)];
    let connect = ServerModule::new().functions.connect.unwrap();
    // SAFETY: the members outlive the call.
    assert_eq!(unsafe { connect(members.as_ptr().cast(), 2, null(), 0, None, null_mut()) }, SUCCESS);
    let Some(Upcall::Collective(collective, _)) = upcalls::take_all().pop() else { panic!("nothing was queued") };
    assert_eq!(collective.members, [("job".into(), 3), ("other".into(), 1)]);
}
