//! Tagged messages. Nearly every MPI message takes the first five functions, so instructions count here.

use super::{Handle, has, is_reported, only_part, status};
use crate::api::table;
use crate::engine::provider::{Buffer, Event, Pattern, Refusal};
use crate::libfabric::{bindings::*, flags::SENT};
use libc::c_void;

pub fn table() -> *mut fi_ops_tagged {
    table!(fi_ops_tagged {
        recv: receive,
        send: send,
        senddata: send_with_data,
        inject: inject,
        injectdata: inject_with_data,
        recvmsg: receive_message,
        sendmsg: send_message,
    })
}

/// Defines a call that tries the engine's `$fast` method, and else jumps to a twin that calls the `$general` one.
macro_rules! engine_call {
    ($name:ident($($parameter:ident: $kind:ty),*), $fast:ident or $general:ident($($argument:expr),*)) => {
        #[allow(clippy::too_many_arguments)]
        pub(super) unsafe extern "C" fn $name(ep: *mut fid_ep, $($parameter: $kind),*) -> isize {
            #[inline(never)]
            unsafe extern "C" fn general(ep: *mut fid_ep, $($parameter: $kind),*) -> isize {
                // SAFETY: see the comment of `messages`.
                unsafe { status(Handle::of(ep).endpoint.gate.enter().engine.$general($($argument),*)) }
            }
            // This keeps the compiler from giving the twin other registers, which the common case would pay for.
            #[used]
            static GENERAL: unsafe extern "C" fn(*mut fid_ep, $($kind),*) -> isize = general;
            // SAFETY: see the comment of `messages`.
            unsafe {
                if let Some(mut state) = Handle::of(ep).endpoint.gate.try_enter_briefly()
                    && let Some(posted) = state.engine.$fast($($argument),*)
                {
                    return status(posted);
                }
                general(ep, $($parameter),*)
            }
        }
    };
}

engine_call!(
    receive(start: *mut c_void, length: usize, _descriptor: *mut c_void, from: u64, tag: u64, ignore: u64, context: *mut c_void),
    try_receive or receive(Pattern { from, tag, ignore }, Buffer::new(start, length), context.expose_provenance())
);
engine_call!(
    send(start: *const c_void, length: usize, _descriptor: *mut c_void, to: u64, tag: u64, context: *mut c_void),
    try_send or send(to, tag, None, Buffer::new(start, length), context.expose_provenance())
);
engine_call!(
    send_with_data(start: *const c_void, length: usize, _descriptor: *mut c_void, data: u64, to: u64, tag: u64, context: *mut c_void),
    try_send or send(to, tag, Some(data), Buffer::new(start, length), context.expose_provenance())
);
engine_call!(
    inject(start: *const c_void, length: usize, to: u64, tag: u64),
    try_inject or inject(to, tag, None, Buffer::new(start, length))
);
engine_call!(
    inject_with_data(start: *const c_void, length: usize, data: u64, to: u64, tag: u64),
    try_inject or inject(to, tag, Some(data), Buffer::new(start, length))
);

pub(super) unsafe extern "C" fn receive_message(ep: *mut fid_ep, message: *const fi_msg_tagged, flags: u64) -> isize {
    // SAFETY: see the comment of `messages`.
    let (handle, message) = unsafe { (Handle::of(ep), &*message) };
    let pattern = Pattern { from: message.addr, tag: message.tag, ignore: message.ignore };
    let context = message.context.expose_provenance();
    let engine = &mut handle.endpoint.gate.enter().engine;
    // SAFETY: as above.
    let buffer = || unsafe { only_part(message.msg_iov, message.iov_count) };
    status(match (has(flags, FI_PEEK), has(flags, FI_CLAIM)) {
        _ if has(flags, FI_DISCARD) => Err(Refusal::of(libc::ENOSYS)),
        (true, claims) => engine.peek(pattern, claims, context),
        (false, true) => buffer().and_then(|buffer| engine.receive_claimed(context, buffer, context)),
        (false, false) => buffer().and_then(|buffer| engine.receive(pattern, buffer, context)),
    })
}

pub(super) unsafe extern "C" fn send_message(ep: *mut fid_ep, message: *const fi_msg_tagged, flags: u64) -> isize {
    // SAFETY: see the comment of `messages`.
    let (handle, message) = unsafe { (Handle::of(ep), &*message) };
    let data = has(flags, FI_REMOTE_CQ_DATA).then_some(message.data);
    let context = message.context.expose_provenance();
    let is_reported = is_reported(handle, flags);
    let engine = &mut handle.endpoint.gate.enter().engine;
    // SAFETY: as above.
    status(unsafe { only_part(message.msg_iov, message.iov_count) }.and_then(|buffer| {
        if is_reported && !has(flags, FI_INJECT) {
            return engine.send(message.addr, message.tag, data, buffer, context);
        }
        engine.inject(message.addr, message.tag, data, buffer)?;
        if is_reported {
            engine.report(Event::done(context, SENT));
        }
        Ok(())
    }))
}
