//! The change from one real endpoint to another, which all endpoints of the job make together, drained and paused.
//!
//! Close the provider, call `detach`, put a new one in its place, and call `attach` and then `connect` until that
//! is done. Before the engine is resumed, all of that may be done again.

use super::drain::Tally;
use super::operations::{Op, Role};
use super::packets::Control;
use super::provider::{Event, Pattern, Posted, Provider, Refusal, Route};
use super::stash::{Contents, Message};
use super::{Engine, ParkedSend};
use crate::libfabric::flags::{RECEIVED, SENT, UNTAGGED_SENT};
use ckpt_abi::fabric::{EndpointId, Name};
use std::collections::BTreeSet;

/// What a new provider must carry before the job goes on with it.
#[derive(Default)]
pub struct Trial {
    unposted: Vec<(EndpointId, Control)>,
    unfinished_sends: usize,
    was_pinged: bool,
    error: i32,
}

impl<P: Provider> Engine<P> {
    /// Takes back all that the provider had. It has been closed.
    pub fn detach(&mut self) {
        self.packets.start_over();
        self.pause.get_or_insert_default().withheld.clear();
        for ((to, _, key), op) in std::mem::take(&mut self.offerable) {
            let send = self.pool.free(op);
            self.parked.insert(key, ParkedSend { to, buffer: send.buffer, context: send.context });
        }
        self.detach_stash();
        self.note_unneeded_offers();
        for op in Vec::from_iter(self.pool.in_use()) {
            self.detach_operation(op);
        }
    }

    /// Gives the new provider the peers and the open receives. The trial sends a message to `next`.
    pub fn attach(&mut self, next: Name) -> Posted {
        self.tally = Tally::default();
        self.refused_for = None;
        self.peers.relearn(&mut self.provider);
        self.peers.learn(&[next], &mut self.provider);
        self.fill_inbox();
        self.repost_receives()?;
        let is_abandoned = |send: &ParkedSend| self.peers.route(send.to) == Route::Gone;
        let abandoned = Vec::from_iter(
            self.parked.iter().filter(|(_, send)| is_abandoned(send)).map(|(&key, send)| (key, send.context)),
        );
        for (key, context) in abandoned {
            self.parked.remove(&key);
            self.report(Event::done(context, SENT));
        }

        let pause = self.pause.get_or_insert_default();
        let mut unposted = Vec::from_iter(pause.unneeded.iter().map(|&(sender, key)| (sender, Control::Release(key))));
        unposted.push((next.id(), Control::Ping));
        pause.trial = Trial { unfinished_sends: unposted.len(), unposted, ..Trial::default() };
        Ok(())
    }

    /// Returns whether the trial is over. After that, peers may still need [`Self::progress`] for their own.
    pub fn connect(&mut self) -> Result<bool, Refusal> {
        let mut unposted = std::mem::take(&mut self.trial().unposted);
        unposted.retain(|(to, control)| self.post_trial(*to, control) == Err(Refusal::AGAIN));
        self.trial().unposted = unposted;
        self.progress();
        match self.trial() {
            Trial { error: 0, unfinished_sends, was_pinged, .. } => Ok(*unfinished_sends == 0 && *was_pinged),
            Trial { error, .. } => Err(Refusal::of(*error)),
        }
    }

    pub(super) fn note_ping(&mut self) {
        if let Some(pause) = &mut self.pause {
            pause.trial.was_pinged = true;
        }
    }

    pub(super) fn finish_trial_send(&mut self, event: Event) {
        if let Some(pause) = &mut self.pause {
            pause.trial.unfinished_sends = pause.trial.unfinished_sends.saturating_sub(1);
            pause.trial.error = pause.trial.error.max(event.error);
        }
    }

    fn trial(&mut self) -> &mut Trial {
        &mut self.pause.get_or_insert_default().trial
    }

    /// Only a dead sender leaves a message that is neither pulled nor on offer.
    fn detach_stash(&mut self) {
        for message in &mut self.stash {
            let (op, key) = match message.contents {
                Contents::Claimed { op, key } => (op, key),
                Contents::Pulled(op) if self.pool[op].role == Role::Pull => (op, None),
                _ => continue,
            };
            self.pool.free(op);
            message.contents = key.map_or(Contents::Lost, Contents::Parked);
        }
    }

    fn note_unneeded_offers(&mut self) {
        let parked = |message: &Message| match message.contents {
            Contents::Parked(key) => message.source.zip(Some(key)),
            _ => None,
        };
        let needed: BTreeSet<_> = self.stash.iter().filter_map(parked).collect();
        let pause = self.pause.get_or_insert_default();
        pause.unneeded.extend(std::mem::take(&mut pause.offers).all().filter(|offer| !needed.contains(offer)));
    }

    /// Every receiver has been drained, so a send that is still open has arrived.
    fn detach_operation(&mut self, op: Op) {
        let context = self.pool[op].context;
        let event = match self.pool[op].role {
            Role::Receive => return self.pool[op].role = Role::UnpostedReceive,
            Role::UnpostedReceive | Role::ReplyReceive | Role::Finished => return,
            Role::Send | Role::LargeSend => Some(Event::done(context, SENT)),
            Role::UntaggedSend => Some(Event::done(context, UNTAGGED_SENT)),
            Role::CancelledReceive => Some(Event::failed(context, RECEIVED, libc::ECANCELED)),
            Role::ClaimedReceive | Role::AwaitedPull => Some(Event::failed(context, RECEIVED, libc::ECONNRESET)),
            Role::SilentSend | Role::TrialSend | Role::PacketReceive | Role::Peek | Role::Pull | Role::Free => None,
        };
        self.pool.free(op);
        self.ready.extend(event);
    }

    fn repost_receives(&mut self) -> Posted {
        let is_receive = |&op: &Op| matches!(self.pool[op].role, Role::UnpostedReceive | Role::ReplyReceive);
        let mut receives = Vec::from_iter(self.pool.in_use().filter(is_receive));
        receives.sort_by_key(|&op| self.pool[op].number);
        for op in receives {
            let pattern = self.pool[op].pattern;
            if let Some(peer) = self.pool[op].peer {
                match self.peers.route(peer) {
                    Route::Gone => self.finish_reply(op, Event::failed(0, 0, libc::ECONNRESET)),
                    _ => self.post_reply_receive(op)?,
                }
            } else if let Some(index) = self.find_in_stash(pattern) {
                // It had matched a message that died with its sender.
                let receive = self.pool.free(op);
                self.receive_from_stash(index, receive.buffer, receive.context)?;
            } else if let Some(from) = self.peers.real_source(pattern.from) {
                self.provider.receive(Pattern { from, ..pattern }, self.pool[op].buffer, op)?;
                self.pool[op].role = Role::Receive;
            }
        }
        Ok(())
    }
}
