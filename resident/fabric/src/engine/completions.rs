//! Polling the provider, and what each kind of completion leads to.

use super::operations::{Op, Role};
use super::provider::{Address, Completion, Event, Provider, Refusal};
use super::{Engine, HEAD};
use crate::libfabric::flags::{FAILURE_WAITS, TRUNCATED, UNTAGGED_SENT};
use ckpt_abi::fabric::EndpointId;
use std::mem::MaybeUninit;

/// One step takes no more events than this, so that it ends even while peers keep sending.
const EVENTS_PER_STEP: usize = 64;

impl<P: Provider> Engine<P> {
    /// Does as [`Provider::poll`], for the program.
    #[inline(always)]
    pub fn poll(&mut self, completions: &mut [MaybeUninit<Completion>]) -> Result<usize, Refusal> {
        if self.has_work {
            return self.poll_with_care(completions);
        }
        let count = match self.provider.poll(completions) {
            Ok(count) => count,
            Err(FAILURE_WAITS) => return self.poll_with_care(completions),
            Err(refusal) => return Err(refusal),
        };
        for index in 0..count {
            // SAFETY: the provider has filled this many.
            let completion = unsafe { completions.get_unchecked_mut(index).assume_init_mut() };
            let is_plain = |&op: &Op| self.pool[op].role <= Role::Receive && completion.tag & HEAD == 0;
            let Some(op) = Op::from_context(completion.context).filter(is_plain) else {
                return self.finish_poll(completions, index, count);
            };
            // A send counts 0, and a receive 1.
            self.tally.unattributed += self.pool[op].role as u64;
            completion.context = self.pool[op].context;
            self.pool.free_plain(op);
        }
        Ok(count)
    }

    /// Takes the failure for which a poll was refused.
    pub fn take_failure(&mut self) -> Option<Event> {
        self.ready.front().filter(|event| event.error != 0)?;
        self.ready.pop_front()
    }

    /// Handles what the provider has completed, and posts what waits. Returns whether anything was completed.
    pub fn progress(&mut self) -> bool {
        self.fill_inbox();
        self.flush_outbox();
        let mut count = 0;
        while count < EVENTS_PER_STEP
            && let Some((event, source)) = self.provider.next_event()
        {
            self.handle(event, source);
            count += 1;
        }
        count > 0
    }

    #[inline(never)]
    fn poll_with_care(&mut self, completions: &mut [MaybeUninit<Completion>]) -> Result<usize, Refusal> {
        if self.ready.is_empty() {
            self.progress();
        }
        self.read_ready(completions, 0)
    }

    /// Handles the provider's completions from `first` to `count`. Those before have been made the program's.
    #[inline(never)]
    fn finish_poll(
        &mut self,
        completions: &mut [MaybeUninit<Completion>],
        first: usize,
        count: usize,
    ) -> Result<usize, Refusal> {
        for completion in &completions[first..count] {
            // SAFETY: the provider has filled this many.
            let completion = unsafe { completion.assume_init() };
            self.handle(Event { completion, ..Event::default() }, None);
        }
        self.read_ready(completions, first)
    }

    fn read_ready(&mut self, completions: &mut [MaybeUninit<Completion>], mut count: usize) -> Result<usize, Refusal> {
        self.flush_outbox();
        while count < completions.len()
            && let Some(event) = self.ready.front().filter(|event| event.error == 0)
        {
            completions[count].write(event.completion);
            self.ready.pop_front();
            count += 1;
        }
        // Only `next_event` tells who has sent a message.
        self.has_work = self.survives_deaths || !self.ready.is_empty() || self.packets.has_work();
        match self.ready.front() {
            _ if count > 0 => Ok(count),
            Some(event) if event.error != 0 => Err(FAILURE_WAITS),
            _ => Err(Refusal::AGAIN),
        }
    }

    fn handle(&mut self, event: Event, source: Option<Address>) {
        let Some(op) = Op::from_context(event.completion.context) else { return self.report_silent(event) };
        let context = self.pool[op].context;
        match self.pool[op].role {
            Role::Send => {
                self.pool.free(op);
                self.report(event.with_context(context));
            }
            Role::LargeSend => self.finish_large_send(op, event),
            Role::SilentSend => {
                self.pool.free(op);
                self.report_silent(event);
            }
            Role::UntaggedSend => {
                self.pool.free(op);
                let error = if self.survives_deaths { 0 } else { event.error };
                self.report(Event::failed(context, UNTAGGED_SENT, error));
            }
            Role::TrialSend => {
                self.pool.free(op);
                self.finish_trial_send(event);
            }
            Role::Receive | Role::CancelledReceive => {
                let receive = self.pool.free(op);
                self.count_message(event, self.peers.id_of(receive.pattern.from), source);
                self.report_receive(event.with_context(context), receive.buffer);
            }
            Role::ClaimedReceive => {
                let receive = self.pool.free(op);
                self.count_message(event, receive.peer, source);
                self.report_receive(event.with_context(context), receive.buffer);
            }
            Role::ReplyReceive => {
                self.count_message(event, self.pool[op].peer, source);
                self.finish_reply(op, event);
            }
            Role::Pull | Role::AwaitedPull => {
                self.count_message(event, self.pool[op].peer, source);
                self.finish_pull(op, event.error);
            }
            Role::PacketReceive => self.finish_packet(op, event),
            Role::Peek => {
                self.pool[op].role = Role::Finished;
                self.pool[op].event = event;
            }
            role @ (Role::Free | Role::UnpostedReceive | Role::Finished) => {
                panic!("the provider has completed an operation that is {role:?}")
            }
        }
    }

    /// While the endpoint is paused, the program must not get back a buffer that has been offered.
    pub(super) fn finish_large_send(&mut self, op: Op, event: Event) {
        if let Some(pause) = &mut self.pause {
            return pause.withheld.push((op, event));
        }
        let send = self.pool.free(op);
        if let Some(to) = send.peer {
            self.withdraw_offers(to, send.pattern.tag, send.number);
        }
        self.report(event.with_context(send.context));
    }

    /// Passes on the failure of a send that has no completion, unless a death may be its cause.
    fn report_silent(&mut self, event: Event) {
        if event.error != 0 && !self.survives_deaths {
            self.report(event.with_context(0));
        }
    }

    fn count_message(&mut self, event: Event, peer: Option<EndpointId>, source: Option<Address>) {
        if matches!(event.error, 0 | TRUNCATED) {
            self.tally.count(peer.or_else(|| self.peers.id_of_real(source?)));
        }
    }
}
