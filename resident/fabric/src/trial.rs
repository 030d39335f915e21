//! Lets `ckpt doctor` send messages through the stand-in, with no MPI library.

use crate::endpoint::Endpoint;
use crate::engine::provider::{ANY, Buffer, Pattern, Posted, Refusal};
use ckpt_abi::fabric::Name;
use std::mem::MaybeUninit;
use std::sync::{Arc, OnceLock};
use std::{thread, time::Duration};

const POLL_INTERVAL: Duration = Duration::from_millis(1);

static ENDPOINT: OnceLock<Option<Arc<Endpoint>>> = OnceLock::new();

/// Opens the process's endpoint, and gives its name. It says on stderr why it fails.
#[unsafe(no_mangle)]
extern "C" fn ckpt_fabric_trial_open(name: &mut [u8; Name::BYTES]) -> bool {
    let endpoint = ENDPOINT.get_or_init(|| Endpoint::open(0)).as_ref();
    endpoint.map(|endpoint| *name = endpoint.gate.enter().engine.name().0).is_some()
}

/// Makes `name` the peer that is sent to.
#[unsafe(no_mangle)]
extern "C" fn ckpt_fabric_trial_connect(name: &[u8; Name::BYTES]) {
    ENDPOINT.get().into_iter().flatten().for_each(|endpoint| endpoint.insert(&[Name(*name)]));
}

/// Sends `length` bytes, and receives as many from anybody. Returns whether both have succeeded.
///
/// # Safety
/// Both buffers must have that length.
#[unsafe(no_mangle)]
unsafe extern "C" fn ckpt_fabric_trial_exchange(outgoing: *const u8, incoming: *mut u8, length: usize) -> bool {
    let Some(Some(endpoint)) = ENDPOINT.get() else { return false };
    // SAFETY: the caller vouches for the buffers. After a failure it ends the process.
    let (outgoing, incoming) = unsafe { (Buffer::new(outgoing, length), Buffer::new(incoming, length)) };
    let engine = || endpoint.gate.enter();
    let mut sent: Posted = Err(Refusal::AGAIN);
    let mut received: Posted = Err(Refusal::AGAIN);
    let mut completed = 0;
    while completed < 2 {
        // The receive comes after the send, so that a round often finds the message unexpected.
        match (sent, received) {
            (Err(Refusal::AGAIN), _) => sent = engine().engine.send(0, 0, None, outgoing, 1),
            (Ok(()), Err(Refusal::AGAIN)) => {
                received = engine().engine.receive(Pattern { from: ANY, tag: 0, ignore: 0 }, incoming, 2)
            }
            (Ok(()), Ok(())) => {}
            _ => return false,
        }
        let polled = engine().engine.poll(&mut [MaybeUninit::uninit()]);
        match polled {
            Ok(count) => completed += count,
            Err(Refusal::AGAIN) => thread::sleep(POLL_INTERVAL),
            Err(_) => return false,
        }
    }
    true
}
