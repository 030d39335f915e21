//! The part of the event loop that acts as the ranks' process manager: it joins the PMI and PMIx servers to the ranks
//! and to the hub, and answers calls from our preloaded libraries.

use super::JobRoot;
use crate::{action::Action, pmi, pmix, rank::ProcessState};
use ckpt_abi::{
    call::{Answer, Call},
    message::{Exit, HubReply, HubRequest, Launch, Mpi, MpiStage, Rank, Stream, Up},
};
use std::ffi::OsString;

impl JobRoot {
    pub(super) fn handle_hub_reply(&mut self, reply: HubReply) {
        let mut actions = Vec::new();
        match reply {
            HubReply::BarrierOver { puts } => actions = self.pmi.barrier_over(puts),
            HubReply::FenceOver { ticket, data, serial } => {
                if let Some(pmix) = &mut self.pmix {
                    actions.extend(pmix.answer(ticket, Some(data.into_vec()), serial));
                }
            }
            // Each server ignores a ticket that is the other's.
            HubReply::Answer { ticket, value } => {
                let value = value.map(|value| value.into_vec());
                actions.extend(self.pmi.answer(ticket, value.as_deref()));
                self.spawns.answer(ticket, value.as_deref());
                if let Some(pmix) = &mut self.pmix {
                    actions.extend(pmix.answer(ticket, value, 0));
                }
            }
            HubReply::Supply(rank) => self.modex_requests.push(rank),
            HubReply::Died(rank) => {
                self.pmi.note_death(rank);
                if let Some(pmix) = &self.pmix {
                    actions.extend(pmix.note_death(rank));
                } else {
                    for process in &mut self.ranks {
                        process.needs_death_signal = true;
                    }
                }
            }
        }
        for action in actions {
            self.carry_out(action);
        }
    }

    pub(super) fn serve_calls(&mut self) {
        self.calls.serve(|rank, call, caller| match call {
            Call::Checkpoint => {
                caller.wait_for_checkpoint();
                self.link.send_to_launcher(Up::CheckpointWanted);
            }
            Call::Hold => caller.hold(rank),
            Call::OpenMpi { libraries } => match pmix_environment(&mut self.pmix, &self.launch, rank, &libraries) {
                Ok(variables) => caller.answer(&Answer::Environment(variables)),
                // The rank gets no answer and waits to be ended, so it adds no failure of its own to the true cause.
                Err(cause) => self.link.send_to_launcher(Up::Fatal(cause)),
            },
            Call::RanMpi => {
                if let Some(process) = self.ranks.iter_mut().find(|process| process.rank == rank) {
                    process.ran_mpi = true;
                }
                caller.answer(&Answer::Done);
            }
        });
    }

    pub(super) fn serve_pmi_and_pmix(&mut self) {
        let mut actions = Vec::new();
        for process in &mut self.ranks {
            let Some(socket) = &mut process.pmi else { continue };
            // A living rank that does not read its replies is not read from, which bounds what is queued for it.
            let is_broken = socket.flush().is_err();
            let may_read = is_broken || socket.unsent() == 0 || process.state != ProcessState::Running;
            let closed = may_read && socket.receive().is_err();
            while let Some(line) = pmi::wire::take_line(&mut socket.received) {
                actions.extend(self.pmi.handle_line(process.rank, &line));
            }
            if closed {
                process.pmi = None;
            }
        }
        if let Some(pmix) = &mut self.pmix {
            actions.extend(self.modex_requests.drain(..).filter_map(|rank| pmix.request_modex(rank)));
            actions.extend(pmix.serve());
        }
        actions.extend(self.spawns.serve());
        for action in actions {
            self.carry_out(action);
        }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Reply(rank, line) => {
                if let Some(socket) = self.process(rank).and_then(|process| process.pmi.as_mut()) {
                    socket.queue(&line);
                    socket.queue(b"\n");
                }
            }
            Action::Hub(request) => self.link.send_to_hub(request),
            Action::Stage(rank, stage, mpi) => {
                let Some(process) = self.process(rank) else { return };
                let before = std::mem::replace(&mut process.stage, stage);
                if before == MpiStage::NotStarted {
                    self.link.send_to_hub(HubRequest::Joined(rank, mpi));
                }
            }
            Action::Abort(rank, code) => {
                self.drain_output(rank);
                self.link.send_to_launcher(Up::Abort { rank, code });
            }
            Action::Print(rank, text) => {
                self.unacknowledged_output += super::forward_output(&mut self.link, rank, Stream::Stderr, text)
            }
            Action::Spawn(request) => {
                let rank = request.rank;
                match (self.spawns.start(&self.launch, request), self.process(rank)) {
                    (Ok(outputs), Some(process)) => process.outputs.extend(outputs),
                    (Ok(_), None) => {}
                    (Err(error), _) => self.carry_out(Action::Fatal(format!("cannot spawn for rank {rank}: {error}"))),
                }
            }
            Action::Spawned(ticket, world) => {
                let reply = self.pmi.answer_spawn(ticket, world.is_some());
                let failure = self.pmix.as_mut().and_then(|pmix| pmix.answer_spawn(ticket, world.as_deref()));
                for action in reply.into_iter().chain(failure) {
                    self.carry_out(action);
                }
            }
            Action::SpawnEnded { exit: Exit::Code(0), has_finished: true, .. } => {}
            Action::SpawnEnded { parent, exit, has_finished: true } => {
                if let Some(process) = self.process(parent) {
                    process.spawned_failure.get_or_insert(exit);
                }
            }
            Action::SpawnEnded { parent, exit, has_finished: false } => {
                self.drain_output(parent);
                let status = match exit {
                    Exit::Code(code) => code as u8,
                    Exit::Signal(signal) => 128 | signal as u8,
                };
                self.link.send_to_launcher(Up::SpawnFailed { rank: parent, status });
            }
            Action::Fatal(cause) => self.link.send_to_launcher(Up::Fatal(cause)),
        }
    }
}

/// Returns the variables that lead a rank to the PMIx server. It starts the server if no rank has needed it before.
pub(super) fn pmix_environment(
    server: &mut Option<pmix::Server>,
    launch: &Launch,
    rank: Rank,
    libraries: &[OsString],
) -> Result<Vec<(OsString, OsString)>, String> {
    if launch.world.mpi == Mpi::Mpich {
        return Err(format!(
            "rank {rank} uses Open MPI, but the job was started for MPICH, so each rank would run alone. \
             Give --mpi openmpi"
        ));
    }
    let server = match server {
        Some(server) => server,
        None => server.insert(pmix::Server::start(launch, libraries)?),
    };
    server.environment(rank)
}
