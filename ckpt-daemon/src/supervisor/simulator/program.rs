//! One node's ranks and job root. They compute, meet all other ranks in a barrier, read stdin to its end, and exit.
//!
//! A message that the launcher drops therefore hangs the job, and one that it repeats is noticed.

use super::scenario::Scenario;
use ckpt_abi::message::{Down, Exit, HubReply, HubRequest, MpiStage, NodeId, Rank, Up};
use std::{ops::Range, time::Duration};

/// These bytes of the launcher's stdin. They count up, so that a gap or a repeat shows.
pub fn input(range: Range<u64>) -> Vec<u8> {
    const CYCLE: [u8; 251] = {
        let mut cycle = [0; 251];
        let mut index = 0;
        while index < cycle.len() {
            cycle[index] = index as u8;
            index += 1;
        }
        cycle
    };
    let first = (range.start % CYCLE.len() as u64) as usize;
    let length = range.end.saturating_sub(range.start) as usize;
    CYCLE.repeat(length / CYCLE.len() + 2)[first..first + length].to_vec()
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Barrier {
    NotReached,
    Waiting,
    Passed,
}

/// All of this is in a node's image.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    pub living_ranks: Vec<Rank>,
    work_left: Duration,
    /// The barrier comes when this much work is left.
    work_after_barrier: Duration,
    barrier: Barrier,
    /// The part of stdin that has yet to arrive, until its end has.
    input_left: Option<Range<u64>>,
    awaits_checkpoint: bool,
    ignores_signals: bool,
}

impl Program {
    pub fn new(node: NodeId, scenario: &Scenario) -> Self {
        Self {
            living_ranks: scenario.world().nodes[node as usize].ranks.clone(),
            work_left: scenario.work,
            work_after_barrier: scenario.work / 2,
            barrier: Barrier::NotReached,
            input_left: (node == 0).then_some(0..scenario.stdin_bytes),
            awaits_checkpoint: false,
            ignores_signals: scenario.ranks_ignore_signals,
        }
    }

    /// A rank that has asked for the checkpoint goes on by itself after a restart.
    pub fn restored(self) -> Self {
        Self { awaits_checkpoint: false, ..self }
    }

    pub fn has_finished(&self) -> bool {
        self.work_left.is_zero() && self.input_left.is_none() && self.living_ranks.is_empty()
    }

    /// How long the ranks compute before they next have something to say. It is `None` while they wait.
    pub fn time_to_next_message(&self) -> Option<Duration> {
        match self.barrier {
            _ if self.living_ranks.is_empty() || self.awaits_checkpoint => None,
            Barrier::NotReached => Some(self.work_left - self.work_after_barrier),
            Barrier::Passed if !self.work_left.is_zero() || self.input_left.is_none() => Some(self.work_left),
            Barrier::Waiting | Barrier::Passed => None,
        }
    }

    pub fn compute(&mut self, time: Duration) -> Vec<Up> {
        let Some(until_message) = self.time_to_next_message() else { return Vec::new() };
        self.work_left -= time.min(until_message);
        if time < until_message {
            return Vec::new();
        }
        if self.barrier == Barrier::NotReached {
            self.barrier = Barrier::Waiting;
            let enter = |&rank| Up::Hub(HubRequest::Barrier { rank, puts: Vec::new() });
            return self.living_ranks.iter().map(enter).collect();
        }
        if self.input_left.is_some() { Vec::new() } else { self.end_ranks(Exit::Code(0), MpiStage::Finalized) }
    }

    pub fn receive(&mut self, message: Down) -> Vec<Up> {
        match message {
            Down::Signal(signal) if signal == libc::SIGKILL || !self.ignores_signals => {
                return self.end_ranks(Exit::Signal(signal), MpiStage::Initialized);
            }
            Down::Stdin(bytes) => {
                let left = self.input_left.as_mut().expect("stdin comes after its end");
                let end = left.end.min(left.start + bytes.len() as u64);
                assert!(bytes[..] == input(left.start..end), "stdin does not go on at byte {}", left.start);
                left.start = end;
                return vec![Up::StdinAck(bytes.len() as u64)];
            }
            Down::StdinEnd => assert!(self.input_left.take().is_none_or(|left| left.is_empty()), "stdin ends early"),
            Down::CheckpointOver { .. } => {
                assert!(self.awaits_checkpoint, "a rank is told of a checkpoint that it has not asked for");
                self.awaits_checkpoint = false;
            }
            Down::Hub(HubReply::BarrierOver { .. }) => {
                assert!(
                    self.barrier == Barrier::Waiting || self.living_ranks.is_empty(),
                    "the barrier ends early, or twice"
                );
                self.barrier = Barrier::Passed;
            }
            Down::Signal(_) | Down::OutputAck(_) | Down::Hub(_) | Down::Relay { .. } => {}
        }
        Vec::new()
    }

    pub fn ask_for_checkpoint(&mut self) -> Option<Up> {
        let can_ask = !self.awaits_checkpoint && !self.living_ranks.is_empty();
        self.awaits_checkpoint |= can_ask;
        can_ask.then_some(Up::CheckpointWanted)
    }

    pub fn kill_rank(&mut self, signal: i32) -> Option<Up> {
        let rank = self.living_ranks.pop()?;
        Some(Up::Exited { rank, exit: Exit::Signal(signal), mpi: MpiStage::Initialized })
    }

    fn end_ranks(&mut self, exit: Exit, mpi: MpiStage) -> Vec<Up> {
        self.living_ranks.drain(..).map(|rank| Up::Exited { rank, exit, mpi }).collect()
    }
}
