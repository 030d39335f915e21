//! A real endpoint, as the engine's provider.

use super::bindings::*;
use super::call;
use super::flags::FAILURE_WAITS;
use super::open::Objects;
use crate::engine::Op;
use crate::engine::provider::{ANY, Address, Buffer, Completion, Event, Pattern, Posted, Provider, Refusal, Route};
use ckpt_abi::fabric::{DIRECTORY, EndpointId, Name, Opened};
use libc::{c_void, iovec};
use std::fs::File;
use std::mem::MaybeUninit;
use std::num::NonZeroIsize;
use std::os::unix::fs::FileExt;
use std::ptr::{self, null_mut};

/// After [`Self::close`], only its plain fields may be used.
pub struct RealEndpoint {
    pub(super) ep: *mut fid_ep,
    pub(super) cq: *mut fid_cq,
    pub(super) av: *mut fid_av,
    pub(super) inject_bytes: usize,
    pub(super) message_bytes: usize,
    pub(super) tag_mask: u64,
    pub(super) knows_sources: bool,
    pub opened: Opened,
    pub(super) objects: Option<Objects>,
}

// SAFETY: any thread may use a domain's objects, as long as only one does at a time.
unsafe impl Send for RealEndpoint {}

impl RealEndpoint {
    pub fn close(&mut self) {
        self.objects = None;
    }

    pub fn is_open(&self) -> bool {
        self.objects.is_some()
    }

    fn receive_message(&mut self, pattern: Pattern, buffer: Option<Buffer>, op: Op, flags: u64) -> Posted {
        let ep = self.ep;
        let part = buffer.map(|buffer| iovec { iov_base: buffer.start(), iov_len: buffer.len() });
        let message = fi_msg_tagged {
            msg_iov: part.as_ref().map_or(ptr::null(), ptr::from_ref),
            iov_count: part.iter().len(),
            addr: pattern.from,
            tag: pattern.tag,
            ignore: pattern.ignore,
            context: context(op),
            ..Default::default()
        };
        // SAFETY: the endpoint is open, and the buffer and the operation last until the completion.
        posted(unsafe { call!(ep.tagged.recvmsg(&message, flags | u64::from(FI_COMPLETION))) })
    }

    fn route_to(&mut self, name: Name) -> Route {
        let av = self.av;
        let mut address = ANY;
        if name.family() != self.opened.name.family() {
            return Route::Foreign;
        }
        // SAFETY: the name holds one address of this provider's format.
        let inserted = unsafe { call!(av.ops.insert(name.address().as_ptr().cast(), 1, &mut address, 0, null_mut())) };
        if inserted == 1 { Route::At(address) } else { Route::Foreign }
    }

    fn take_failure(&mut self) -> Option<Event> {
        let cq = self.cq;
        let mut entry = fi_cq_err_entry::default();
        // SAFETY: the queue is open, and the entry has the size that the interface's version gives it.
        (unsafe { call!(cq.ops.readerr(&mut entry, 0)) } == 1).then(|| {
            let completion = Completion {
                context: entry.op_context.expose_provenance(),
                flags: entry.flags,
                length: entry.len,
                buffer: entry.buf.expose_provenance(),
                data: entry.data,
                tag: entry.tag,
            };
            // Some providers give the error a sign.
            Event { completion, error: entry.err.abs(), overflow: entry.olen }
        })
    }
}

impl Provider for RealEndpoint {
    #[inline(always)]
    fn inject_bytes(&self) -> usize {
        self.inject_bytes
    }

    fn message_bytes(&self) -> usize {
        self.message_bytes
    }

    fn tag_mask(&self) -> u64 {
        self.tag_mask
    }

    fn insert(&mut self, names: &[Name]) -> Vec<Route> {
        let epoch = self.opened.name.epoch();
        let directory = std::cell::LazyCell::new(|| File::open(DIRECTORY).ok());
        let present =
            |name: &Name| if name.epoch() == epoch { Some(*name) } else { look_up(directory.as_ref()?, name.id()) };
        names.iter().map(|name| present(name).map_or(Route::Gone, |name| self.route_to(name))).collect()
    }

    #[inline(always)]
    fn inject(&mut self, to: Address, tag: u64, data: Option<u64>, buffer: Buffer) -> Posted {
        let ep = self.ep;
        // SAFETY: the endpoint is open, and the buffer is valid.
        posted(unsafe {
            match data {
                Some(data) => call!(ep.tagged.injectdata(buffer.start(), buffer.len(), data, to, tag)),
                None => call!(ep.tagged.inject(buffer.start(), buffer.len(), to, tag)),
            }
        })
    }

    #[inline(always)]
    fn send(&mut self, to: Address, tag: u64, data: Option<u64>, buffer: Buffer, op: Op) -> Posted {
        let ep = self.ep;
        // SAFETY: the endpoint is open, and the buffer and the operation last until the completion.
        posted(unsafe {
            match data {
                Some(data) => {
                    call!(ep.tagged.senddata(buffer.start(), buffer.len(), null_mut(), data, to, tag, context(op)))
                }
                None => call!(ep.tagged.send(buffer.start(), buffer.len(), null_mut(), to, tag, context(op))),
            }
        })
    }

    #[inline(always)]
    fn receive(&mut self, Pattern { from, tag, ignore }: Pattern, buffer: Buffer, op: Op) -> Posted {
        let ep = self.ep;
        // SAFETY: as in `send`.
        posted(unsafe {
            call!(ep.tagged.recv(buffer.start(), buffer.len(), null_mut(), from, tag, ignore, context(op)))
        })
    }

    fn peek(&mut self, pattern: Pattern, claims: bool, op: Op) -> Posted {
        self.receive_message(pattern, None, op, u64::from(FI_PEEK) | if claims { FI_CLAIM } else { 0 })
    }

    fn receive_claimed(&mut self, pattern: Pattern, buffer: Buffer, op: Op) -> Posted {
        self.receive_message(pattern, Some(buffer), op, FI_CLAIM)
    }

    fn send_untagged(&mut self, to: Address, buffer: Buffer, op: Op) -> Posted {
        let ep = self.ep;
        // SAFETY: as in `send`.
        posted(unsafe { call!(ep.msg.send(buffer.start(), buffer.len(), null_mut(), to, context(op))) })
    }

    fn receive_untagged(&mut self, buffer: Buffer, op: Op) -> Posted {
        let ep = self.ep;
        // SAFETY: as in `send`.
        posted(unsafe { call!(ep.msg.recv(buffer.start(), buffer.len(), null_mut(), ANY, context(op))) })
    }

    fn cancel(&mut self, op: Op) {
        let ep = self.ep;
        // SAFETY: the endpoint is open. Providers differ in what they return, and only the completion counts.
        unsafe { call!(ep.ops.cancel(context(op))) };
    }

    #[inline(always)]
    fn poll(&mut self, completions: &mut [MaybeUninit<Completion>]) -> Result<usize, Refusal> {
        let cq = self.cq;
        // SAFETY: the queue is open, and its entries have this layout.
        match unsafe { call!(cq.ops.read(completions.as_mut_ptr().cast(), completions.len())) } {
            count @ 1.. => Ok(count as usize),
            status => Err(NonZeroIsize::new(status).map_or(Refusal::AGAIN, Refusal)),
        }
    }

    fn next_event(&mut self) -> Option<(Event, Option<Address>)> {
        let cq = self.cq;
        let mut completion = Completion::default();
        let mut source = ANY;
        let entry = (&raw mut completion).cast();
        // SAFETY: as in `poll`.
        let status = unsafe {
            if self.knows_sources {
                call!(cq.ops.readfrom(entry, 1, &mut source))
            } else {
                call!(cq.ops.read(entry, 1))
            }
        };
        match status {
            1 => Some((Event { completion, ..Event::default() }, (source != ANY).then_some(source))),
            _ if posted(status) == Err(FAILURE_WAITS) => Some((self.take_failure()?, None)),
            _ => None,
        }
    }
}

#[inline(always)]
fn posted(status: isize) -> Posted {
    NonZeroIsize::new(status).map_or(Ok(()), |status| Err(Refusal(status)))
}

#[inline(always)]
fn context(op: Op) -> *mut c_void {
    ptr::with_exposed_provenance_mut(op.as_context())
}

/// Finds an endpoint's present name. The file is searched in place, as it is large in a large job.
fn look_up(directory: &File, id: EndpointId) -> Option<Name> {
    let mut range = 0..directory.metadata().ok()?.len() / Name::BYTES as u64;
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        let mut name = Name([0; Name::BYTES]);
        directory.read_exact_at(&mut name.0, middle * Name::BYTES as u64).ok()?;
        match name.id().cmp(&id) {
            std::cmp::Ordering::Less => range.start = middle + 1,
            std::cmp::Ordering::Equal => return Some(name),
            std::cmp::Ordering::Greater => range.end = middle,
        }
    }
    None
}
