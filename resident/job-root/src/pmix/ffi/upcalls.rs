//! The functions that libpmix calls on its own thread. Each copies its arguments into an
//! [`Upcall`] for the event loop, which alone may write to the link.
//!
//! In all of them, libpmix guarantees that the pointers are valid until the function returns.

use super::{
    Completion, Info, Proc, SUCCESS, Status,
    bindings::*,
    completion::Callback,
    values::{copy_strings, slice},
};
use ckpt_abi::{
    message::{MpiStage, Program, Rank},
    step::SpawnedProgram,
};
use libc::{c_char, c_int, c_void};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::{
    ffi::{CStr, OsStr, OsString},
    os::unix::ffi::{OsStrExt, OsStringExt},
    sync::{Mutex, OnceLock, PoisonError},
    time::Duration,
};

/// How long a lookup waits for its name if it asks to wait and gives no limit.
const DEFAULT_LOOKUP_TIMEOUT: Duration = Duration::from_secs(600);

/// One call from libpmix.
pub enum Upcall {
    /// The rank has connected to the server, or has finalised.
    Stage(Rank, MpiStage),
    /// The rank called `MPI_Abort` with this code.
    Abort(Rank, i32),
    /// The rank called `MPI_Comm_spawn`.
    Spawn(Rank, Vec<SpawnedProgram>, Completion),
    /// Those of the members that run on this node have all entered a collective.
    Collective(Collective, Completion),
    /// A rank here wants the data that this rank of this namespace has committed on another node.
    DirectModex(String, Rank, Completion),
    /// The rank has a message for the user, which Open MPI 5 does not write itself.
    Log(Rank, Vec<u8>, Completion),
    /// This is the answer to `Library::request_modex`: the rank's data, or `None` after a failure.
    Modex(Rank, Option<Vec<u8>>),
    /// libpmix waits for something that only the hub can answer.
    Request(Request, Completion),
}

pub struct Collective {
    pub label: Vec<u8>,
    /// Each member's namespace and rank.
    pub members: Vec<(String, Rank)>,
    /// This node's share.
    pub data: Vec<u8>,
}

/// A request of libpmix's that involves other nodes.
#[derive(Debug, PartialEq)]
pub enum Request {
    /// Those of `members` that run on this node have all entered a collective, and `data` is their share.
    Collective { label: Vec<u8>, members: Vec<Rank>, data: Vec<u8> },
    /// A rank here wants the data that this rank has committed on another node.
    DirectModex(Rank),
    /// A rank publishes a name. With `once`, the first lookup removes it.
    Publish { name: Vec<u8>, value: Vec<u8>, once: bool },
    /// A rank looks a name up, and waits this long for it to be published.
    Lookup { name: Vec<u8>, timeout: Duration },
    /// A rank withdraws a name.
    Unpublish { name: Vec<u8> },
}

static QUEUE: Mutex<Vec<Upcall>> = Mutex::new(Vec::new());
static WAKEUP: OnceLock<EventFd> = OnceLock::new();

/// Returns an eventfd that is readable while upcalls are queued.
pub fn wakeup() -> nix::Result<&'static EventFd> {
    let eventfd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
    Ok(WAKEUP.get_or_init(|| eventfd))
}

/// Takes all the queued upcalls.
pub fn take_all() -> Vec<Upcall> {
    // The eventfd is reset first, so that an upcall which is queued meanwhile wakes the loop again.
    if let Some(wakeup) = WAKEUP.get() {
        // This fails only if it was not set.
        let _ = wakeup.read();
    }
    std::mem::take(&mut QUEUE.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Queues an upcall, and returns the status which tells libpmix to expect the completion later.
fn enqueue(upcall: Upcall) -> Status {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner).push(upcall);
    if let Some(wakeup) = WAKEUP.get() {
        // This fails only if the counter is full, and then the eventfd is readable already.
        let _ = wakeup.write(1);
    }
    SUCCESS
}

fn enqueue_request(request: Request, callback: Callback, context: *mut c_void) -> Status {
    enqueue(Upcall::Request(request, Completion { callback, context }))
}

/// The table of these functions that `PMIx_server_init` copies.
#[repr(C)]
pub(super) struct ServerModule {
    pub(super) functions: pmix_server_module_t,
    /// A later libpmix has a longer table, and must find null pointers in the rest of it.
    later_functions: [usize; 36],
}

impl ServerModule {
    pub(super) fn new() -> Self {
        let functions = pmix_server_module_t {
            client_connected: Some(client_connected),
            client_finalized: Some(client_finalized),
            abort: Some(abort),
            fence_nb: Some(fence),
            direct_modex: Some(direct_modex),
            publish: Some(publish),
            lookup: Some(lookup),
            unpublish: Some(unpublish),
            spawn: Some(spawn),
            connect: Some(connect_or_disconnect),
            disconnect: Some(connect_or_disconnect),
            log: Some(log),
            job_control: Some(job_control),
            group: Some(group),
            // SAFETY: every field is an optional function pointer, for which zero is `None`.
            ..unsafe { std::mem::zeroed() }
        };
        Self { functions, later_functions: [0; _] }
    }

    pub(super) fn as_mut_ptr(&mut self) -> *mut pmix_server_module_t {
        std::ptr::from_mut(self).cast()
    }
}

unsafe extern "C" fn client_connected(
    client: *const pmix_proc_t,
    _server_object: *mut c_void,
    _callback: pmix_op_cbfunc_t,
    _context: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    enqueue(Upcall::Stage(unsafe { (*client).rank }, MpiStage::Initialized));
    PMIX_OPERATION_SUCCEEDED
}

unsafe extern "C" fn client_finalized(
    client: *const pmix_proc_t,
    _server_object: *mut c_void,
    _callback: pmix_op_cbfunc_t,
    _context: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    enqueue(Upcall::Stage(unsafe { (*client).rank }, MpiStage::Finalized));
    PMIX_OPERATION_SUCCEEDED
}

/// This request is never completed, so the rank waits until the job is ended.
unsafe extern "C" fn abort(
    client: *const pmix_proc_t,
    _server_object: *mut c_void,
    code: c_int,
    _message: *const c_char,
    _targets: *mut pmix_proc_t,
    _target_count: usize,
    _callback: pmix_op_cbfunc_t,
    _context: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    enqueue(Upcall::Abort(unsafe { (*client).rank }, code))
}

unsafe extern "C" fn spawn(
    client: *const pmix_proc_t,
    options: *const pmix_info_t,
    option_count: usize,
    programs: *const pmix_app_t,
    program_count: usize,
    callback: pmix_spawn_cbfunc_t,
    context: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    let options = unsafe { slice(options.cast::<Info>(), option_count) };
    // SAFETY: see the top of the file.
    let programs = unsafe { slice(programs, program_count).iter().map(|app| copy_program(app, options)).collect() };
    // SAFETY: see the top of the file.
    let rank = unsafe { (*client).rank };
    enqueue(Upcall::Spawn(rank, programs, Completion { callback: Callback::Spawn(callback), context }))
}

/// # Safety
/// The pointers in `app` are valid or null.
unsafe fn copy_program(app: &pmix_app_t, job_options: &[Info]) -> SpawnedProgram {
    // SAFETY: the caller promises it.
    let (argv, variables, options) =
        unsafe { (copy_strings(app.argv), copy_strings(app.env), slice(app.info.cast::<Info>(), app.ninfo)) };
    // SAFETY: the caller promises it.
    let folder = (!app.cwd.is_null()).then(|| unsafe { CStr::from_ptr(app.cwd) });
    let option = |key| Info::find(options, key).or(Info::find(job_options, key)).and_then(|value| value.as_text());
    let assignment = |variable: &Vec<u8>| {
        let mut parts = variable.splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        Some((parts.next()?.into(), parts.next()?.into()))
    };
    SpawnedProgram {
        program: Program {
            argv: argv.into_iter().map(OsString::from_vec).collect(),
            env: variables.iter().filter_map(assignment).collect(),
            wdir: OsStr::from_bytes(option(PMIX_WDIR).or(folder).unwrap_or_default().to_bytes()).into(),
            ranks: app.maxprocs.try_into().unwrap_or(0),
        },
        hosts: option(PMIX_HOST).map(|hosts| hosts.to_string_lossy().into()),
    }
}

/// libpmix removes the files that ranks register for clean-up only if the table has this function.
extern "C" fn job_control(
    _client: *const pmix_proc_t,
    _targets: *const pmix_proc_t,
    _target_count: usize,
    _options: *const pmix_info_t,
    _option_count: usize,
    _callback: pmix_info_cbfunc_t,
    _context: *mut c_void,
) -> Status {
    PMIX_ERR_NOT_SUPPORTED
}

unsafe extern "C" fn log(
    client: *const pmix_proc_t,
    entries: *const pmix_info_t,
    entry_count: usize,
    _options: *const pmix_info_t,
    _option_count: usize,
    callback: pmix_op_cbfunc_t,
    context: *mut c_void,
) {
    // SAFETY: see the top of the file.
    let rank = unsafe { (*client).rank };
    // SAFETY: see the top of the file.
    let entries = unsafe { slice(entries.cast::<Info>(), entry_count) };
    let texts = entries.iter().filter_map(|entry| entry.value().as_text());
    let text = texts.flat_map(CStr::to_bytes).copied().collect();
    // The event loop completes the request, because doing so on this thread would deadlock libpmix.
    enqueue(Upcall::Log(rank, text, Completion { callback: Callback::Operation(callback), context }));
}

fn enqueue_collective(label: &[u8], members: &[Proc], data: &[u8], callback: Callback, context: *mut c_void) -> Status {
    let collective =
        Collective { label: label.to_vec(), members: members.iter().map(Proc::name).collect(), data: data.to_vec() };
    enqueue(Upcall::Collective(collective, Completion { callback, context }))
}

unsafe extern "C" fn fence(
    members: *const pmix_proc_t,
    member_count: usize,
    _options: *const pmix_info_t,
    _option_count: usize,
    data: *mut c_char,
    data_length: usize,
    callback: pmix_modex_cbfunc_t,
    context: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    let members = unsafe { slice(members.cast::<Proc>(), member_count) };
    // SAFETY: see the top of the file.
    let data = unsafe { slice(data.cast::<u8>(), data_length) };
    enqueue_collective(b"", members, data, Callback::Modex(callback), context)
}

/// Both of these only make the members wait for each other. Any collective tells worlds of each other.
unsafe extern "C" fn connect_or_disconnect(
    members: *const pmix_proc_t,
    member_count: usize,
    _options: *const pmix_info_t,
    _option_count: usize,
    callback: pmix_op_cbfunc_t,
    context: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    let members = unsafe { slice(members.cast::<Proc>(), member_count) };
    enqueue_collective(b"connect", members, &[], Callback::Operation(callback), context)
}

/// Serves the communicators that are made from MPI sessions.
unsafe extern "C" fn group(
    operation: pmix_group_operation_t,
    name: *mut c_char,
    members: *const pmix_proc_t,
    member_count: usize,
    options: *const pmix_info_t,
    option_count: usize,
    callback: pmix_info_cbfunc_t,
    context: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    let name = unsafe { CStr::from_ptr(name) };
    // SAFETY: see the top of the file.
    let members = unsafe { slice(members.cast::<Proc>(), member_count) };
    // SAFETY: see the top of the file.
    let options = unsafe { slice(options.cast::<Info>(), option_count) };
    let label = [b"group ", name.to_bytes()].concat();
    let data = Info::find(options, PMIX_GROUP_ENDPT_DATA).and_then(|value| value.as_bytes()).unwrap_or_default();
    let constructed = (operation == PMIX_GROUP_CONSTRUCT).then(|| members.to_vec());
    enqueue_collective(&label, members, data, Callback::Group(callback, constructed), context)
}

unsafe extern "C" fn direct_modex(
    owner: *const pmix_proc_t,
    _options: *const pmix_info_t,
    _option_count: usize,
    callback: pmix_modex_cbfunc_t,
    context: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    let (namespace, rank) = unsafe { &*owner.cast::<Proc>() }.name();
    enqueue(Upcall::DirectModex(namespace, rank, Completion { callback: Callback::Modex(callback), context }))
}

/// Completes `PMIx_server_dmodex_request`, which was given the rank in place of a context pointer.
pub(super) unsafe extern "C" fn modex_ready(status: Status, data: *mut c_char, length: usize, rank: *mut c_void) {
    // SAFETY: see the top of the file.
    let data = (status == SUCCESS).then(|| unsafe { slice(data.cast::<u8>(), length) }.to_vec());
    enqueue(Upcall::Modex(rank.addr() as Rank, data));
}

/// Open MPI publishes one name at a time. The other entries are options, whose keys have PMIx's own prefix.
unsafe extern "C" fn publish(
    _client: *const pmix_proc_t,
    entries: *const pmix_info_t,
    entry_count: usize,
    callback: pmix_op_cbfunc_t,
    context: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    let entries = unsafe { slice(entries.cast::<Info>(), entry_count) };
    let names: Vec<_> = entries.iter().filter(|entry| !entry.key().starts_with(b"pmix.")).collect();
    let [entry] = names[..] else { return PMIX_ERR_NOT_SUPPORTED };
    let Some(value) = entry.value().encode() else { return PMIX_ERR_NOT_SUPPORTED };
    let once = Info::find(entries, PMIX_PERSISTENCE).is_some_and(|value| value.is_persist_first_read());
    let request = Request::Publish { name: entry.key().to_vec(), value, once };
    enqueue_request(request, Callback::Operation(callback), context)
}

unsafe extern "C" fn lookup(
    _client: *const pmix_proc_t,
    names: *mut *mut c_char,
    options: *const pmix_info_t,
    option_count: usize,
    callback: pmix_lookup_cbfunc_t,
    context: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    let names = unsafe { copy_strings(names) };
    // SAFETY: see the top of the file.
    let options = unsafe { slice(options.cast::<Info>(), option_count) };
    let [name] = &names[..] else { return PMIX_ERR_NOT_SUPPORTED };
    let request = Request::Lookup { name: name.clone(), timeout: lookup_timeout(options) };
    enqueue_request(request, Callback::Lookup(callback, name.clone()), context)
}

fn lookup_timeout(options: &[Info]) -> Duration {
    if Info::find(options, PMIX_WAIT).is_none() {
        return Duration::ZERO;
    }
    match Info::find(options, PMIX_TIMEOUT).and_then(|value| value.as_u32()) {
        None | Some(0) => DEFAULT_LOOKUP_TIMEOUT,
        Some(seconds) => Duration::from_secs(seconds.into()),
    }
}

unsafe extern "C" fn unpublish(
    _client: *const pmix_proc_t,
    names: *mut *mut c_char,
    _options: *const pmix_info_t,
    _option_count: usize,
    callback: pmix_op_cbfunc_t,
    context: *mut c_void,
) -> Status {
    // SAFETY: see the top of the file.
    let names = unsafe { copy_strings(names) };
    let [name] = &names[..] else { return PMIX_ERR_NOT_SUPPORTED };
    enqueue_request(Request::Unpublish { name: name.clone() }, Callback::Operation(callback), context)
}
