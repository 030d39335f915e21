//! The thread that does an endpoint's part of a round, so that a rank which computes holds nothing up.

use super::State;
use super::gate::Gate;
use super::link::Link;
use crate::engine::DrainStep;
use crate::libfabric::{RealEndpoint, devices};
use ckpt_abi::call::{self, Call};
use ckpt_abi::fabric::{Answer, EndpointId, Incoming, Name, OpenOptions, Report, Request};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

/// The wait after a poll that has found nothing. Other ranks' agents may need the processor.
const NAP: Duration = Duration::from_micros(100);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
/// A drain that has stood still for this long may be blocked by a message that it has left with the provider.
const UNBLOCK_AFTER: Duration = Duration::from_secs(2);
/// A peer that sends have waited for at two looks in a row is reported.
const LOOK_INTERVAL: Duration = Duration::from_secs(60);

/// Returns once the endpoint has been closed.
pub fn serve(gate: &Gate<State>) {
    let mut link = Arc::clone(&gate.seize().value().link);
    let mut watch = Watch::default();
    loop {
        if !link.is_readable(LOOK_INTERVAL) {
            watch.look(gate.seize().value());
            continue;
        }
        let Some((number, request)) = link.receive::<(u64, Request)>() else { return };
        if request != Request::Pause {
            continue;
        }
        let mut guard = gate.seize();
        let state = guard.value();
        if state.is_closed {
            return;
        }
        state.engine.pause();
        let is_cut_off = state.engine.has_foreign_peer() || watch.is_cut_off(state);
        state.answer(number, Answer::Paused { name: state.engine.name(), sent: state.engine.sent(), is_cut_off });
        state.poll_until_asked();
        state.serve_round();
        link = Arc::clone(&state.link);
    }
}

/// Some rank has had to fall back on another provider. A round ends with all of them on the same one.
pub fn ask_for_round() {
    // After any failure, the watch asks again.
    let _ = crate::thread::spawn("ckpt-request", || drop(call::make(Call::Checkpoint)));
}

/// Looks out for a peer that cannot be connected to, for which the program would wait without a word.
#[derive(Default)]
struct Watch {
    suspect: Option<EndpointId>,
    reported: Option<EndpointId>,
}

impl Watch {
    fn look(&mut self, state: &State) {
        if !state.is_closed && state.engine.has_foreign_peer() {
            ask_for_round();
        }
        let unreached = state.engine.unreached_peer();
        if let Some(peer) = unreached.filter(|_| unreached == self.suspect && unreached != self.reported) {
            state.link.send(&Report::Unreachable(peer));
            self.reported = unreached;
        }
        self.suspect = unreached;
    }

    /// It is true once for each report, as the peer may only be slow to call MPI, or dead.
    fn is_cut_off(&mut self, state: &State) -> bool {
        self.reported.take().is_some_and(|peer| state.engine.unreached_peer() == Some(peer))
    }
}

impl State {
    /// Takes requests until the endpoint is resumed. The process may be saved and restored meanwhile.
    fn serve_round(&mut self) {
        loop {
            let Some((number, request)) = self.link.receive::<(u64, Request)>() else {
                self.rejoin();
                continue;
            };
            match request {
                Request::Drain(incoming) => self.drain(number, &incoming),
                Request::Stand => self.answer(number, Answer::Done),
                Request::Close => {
                    self.engine.provider.close();
                    self.engine.detach();
                    self.answer(number, Answer::Done);
                }
                Request::Open { options, dead_device } => {
                    dead_device.into_iter().for_each(devices::retire);
                    let answer = self.reopen(options);
                    self.answer(number, answer);
                }
                Request::Connect { next } => self.connect(number, next),
                Request::Resume { replaced } if self.engine.provider.is_open() => {
                    replaced.into_iter().for_each(forget_registrations);
                    return self.engine.resume();
                }
                Request::Pause | Request::Resume { .. } => self.answer(number, Answer::Failed("it is closed".into())),
            }
        }
    }

    fn answer(&self, number: u64, answer: Answer) {
        self.link.send(&Report::Answer(number, answer));
    }

    /// The job has been restarted. The new proxy listens by now, so a failure is for lack of descriptors, say.
    fn rejoin(&mut self) {
        match Link::open(&Report::Rejoin(self.purpose.id)) {
            Ok(link) => self.link = link.into(),
            Err(_) => thread::sleep(PROGRESS_INTERVAL),
        }
    }

    fn drain(&mut self, number: u64, incoming: &[Incoming]) {
        self.engine.begin_drain(incoming);
        let mut moved_at = Instant::now();
        let mut reported_at = moved_at;
        loop {
            match self.engine.drain() {
                DrainStep::Done => break,
                DrainStep::Idle(missing @ ..0) => {
                    let cause = format!("it has received {} more than the living ranks have sent it", -missing);
                    return self.answer(number, Answer::Failed(cause));
                }
                DrainStep::Moved => moved_at = Instant::now(),
                // A request before the answer means that the round has been given up.
                DrainStep::Idle(_) if self.link.is_readable(NAP) => return,
                DrainStep::Idle(_) if moved_at.elapsed() > UNBLOCK_AFTER => self.engine.unblock(),
                DrainStep::Idle(_) => {}
            }
            if moved_at > reported_at + PROGRESS_INTERVAL {
                self.link.send(&Report::Progress);
                reported_at = moved_at;
            }
        }
        self.answer(number, Answer::Done);
        self.poll_until_asked();
    }

    fn reopen(&mut self, options: OpenOptions) -> Answer {
        self.purpose.options = options;
        let mut failures = Vec::new();
        match RealEndpoint::open(&self.purpose, &mut failures) {
            Some(real) => {
                self.engine.provider = real;
                Answer::Opened(self.engine.provider.opened.clone())
            }
            None => Answer::Failed(failures.join("; ")),
        }
    }

    fn connect(&mut self, number: u64, next: Name) {
        let mut outcome = self.engine.attach(next).map(|()| false);
        while outcome == Ok(false) {
            if self.link.is_readable(NAP) {
                return;
            }
            outcome = self.engine.connect();
        }
        match outcome {
            Ok(_) => self.answer(number, Answer::Done),
            Err(refusal) => {
                self.answer(number, Answer::Failed(io::Error::from_raw_os_error(-refusal.0.get() as i32).to_string()))
            }
        }
        self.poll_until_asked();
    }

    /// Providers move a message only while both ends poll, and a peer that is not paused yet may be waiting for one.
    fn poll_until_asked(&mut self) {
        while !self.link.is_readable(if self.engine.progress() { Duration::ZERO } else { NAP }) {}
    }
}

/// Has the provider's registration cache drop shared memory that the proxy has given new pages.
/// The cache watches the C library's calls, and takes note of this one before the kernel refuses it.
fn forget_registrations(range: Range<u64>) {
    let unaligned = range.start + 1;
    // SAFETY: with such an address the call changes nothing.
    unsafe { libc::madvise(unaligned as *mut libc::c_void, (range.end - unaligned) as usize, libc::MADV_DONTNEED) };
}
