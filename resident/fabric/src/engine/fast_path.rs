//! The common case of each send and receive, in as few instructions as can be.
//!
//! Each function returns `None`, having changed nothing, where its general twin is needed. None calls anything but the
//! provider, so the caller's arguments need not be saved.

use super::drain::LARGE_BYTES;
use super::operations::Role;
use super::provider::{Address, Buffer, Context, Pattern, Posted, Provider};
use super::{Engine, HEAD};

impl<P: Provider> Engine<P> {
    #[inline(always)]
    pub fn try_inject(&mut self, to: Address, tag: u64, data: Option<u64>, buffer: Buffer) -> Option<Posted> {
        if buffer.len() > self.provider.inject_bytes() {
            return None;
        }
        let entry = self.peers.in_use(to)?;
        Some(self.provider.inject(entry.real, tag, data, buffer).inspect(|()| entry.sent += 1))
    }

    #[inline(always)]
    pub fn try_send(
        &mut self,
        to: Address,
        tag: u64,
        data: Option<u64>,
        buffer: Buffer,
        context: Context,
    ) -> Option<Posted> {
        if buffer.len() > LARGE_BYTES {
            return None;
        }
        let entry = self.peers.in_use(to)?;
        let op = self.pool.try_take(Role::Send, context)?;
        let posted = self.provider.send(entry.real, tag, data, buffer, op);
        Some(posted.inspect(|()| entry.sent += 1).inspect_err(|_| self.pool.free_plain(op)))
    }

    #[inline(always)]
    pub fn try_receive(&mut self, pattern: Pattern, buffer: Buffer, context: Context) -> Option<Posted> {
        if !self.stash.is_empty() {
            return None;
        }
        let from = self.peers.real_source(pattern.from)?;
        let op = self.pool.try_take(Role::Receive, context)?;
        let pattern = Pattern { ignore: pattern.ignore | HEAD, ..pattern };
        self.describe_operation(op, pattern, buffer);
        Some(self.provider.receive(Pattern { from, ..pattern }, buffer, op).inspect_err(|_| self.pool.free_plain(op)))
    }
}
