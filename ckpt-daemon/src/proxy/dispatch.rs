//! Taking the launcher's steps one at a time, and answering each.

use super::error::StepError;
use super::root_link::RootQueue;
use super::state::{Proxy, ProxyState};
use super::uplink::{StepCoordinator, Uplink};
use crate::protocol::message::{Ticket, ToLauncher};
use crate::protocol::step::{Failure, Step, StepAnswer, StepRequest};
use ckpt_lib::coordinator::{Membership, Progress};
use crossbeam_channel::Receiver;
use std::path::PathBuf;
use std::sync::Arc;

/// Returns only if the launcher is gone. `scratch` is an error if the sandbox could not be made.
pub fn serve(
    ticket: &Ticket,
    scratch: anyhow::Result<PathBuf>,
    uplink: Arc<Uplink>,
    steps: Receiver<(Step, StepCoordinator)>,
    root_queue: RootQueue,
) -> anyhow::Result<()> {
    let (Step::SetUp(set_up), coordinator) = steps.recv()? else { return Err(StepError::OutOfTurn.into()) };
    let id = coordinator.this_node();
    let mut proxy = Proxy {
        id,
        set_up,
        uplink,
        contact: Default::default(),
        root_queue,
        prefix: None,
        levels: None,
        uses_stand_in: false,
        secret: ticket.secret.clone(),
        moving: None,
        state: ProxyState::Down,
    };
    let outcome = proxy.set_up(ticket, scratch, &coordinator).map(|contact| proxy.set_up.answer(contact));
    proxy.answer(outcome, &coordinator);
    for (step, coordinator) in steps {
        let outcome = proxy.take_step(step, &coordinator);
        proxy.answer(outcome, &coordinator);
    }
    Ok(())
}

impl Proxy {
    fn take_step(&mut self, step: Step, coordinator: &StepCoordinator) -> Result<StepAnswer, StepError> {
        let permit = Arc::clone(&self.uplink.permit);
        Ok(match step {
            Step::SetUp(_) => return Err(StepError::OutOfTurn),
            Step::Meet(step) => step.answer(self.meet(step.contacts.clone(), coordinator)?),
            Step::Launch(step) => step.answer(permit.change_ranks(|| self.launch(&step, coordinator), |_| true)?),
            Step::Check(step) => step.answer(self.check(&step, coordinator)?),
            Step::Restore(step) => {
                step.answer(permit.change_ranks(|| self.restore(&step.label, coordinator), |_| false)?)
            }
            Step::Prepare(step) => step.answer(self.prepare(&step, coordinator)?),
            Step::Pause(step) => step.answer(self.pause()?),
            Step::Freeze(step) => step.answer(self.freeze(coordinator)?),
            Step::Drain(step) => step.answer(self.drain(step.marker, coordinator)?),
            Step::Dump(step) => step.answer(self.dump(coordinator)?),
            Step::Resume(step) => step.answer(self.resume(coordinator)?),
            Step::Store(step) => step.answer(self.store(coordinator)?),
            Step::Introduce(step) => step.answer(self.introduce(&step, coordinator)?),
            Step::CopyAhead(step) => step.answer(self.copy_ahead(coordinator)?),
            Step::HandOver(step) => step.answer(self.hand_over(coordinator)?),
            Step::Arrive(step) => step.answer(permit.change_ranks(|| self.arrive(&step, coordinator), |_| false)?),
            Step::Switch(step) => step.answer(self.switch(coordinator)?),
            Step::DrainDisk(step) => step.answer(self.drain_disk(step, coordinator)),
        })
    }

    fn answer(&self, outcome: Result<StepAnswer, StepError>, coordinator: &StepCoordinator) {
        self.uplink.send(&match outcome {
            Ok(outcome) => ToLauncher::Done(outcome),
            Err(error) => ToLauncher::Failed(self.report(&error, coordinator)),
        });
    }

    /// Words the failure for the launcher. If CRIU failed, this also keeps its log in the prefix.
    fn report(&self, error: &StepError, coordinator: &StepCoordinator) -> Failure {
        let mut failure = error.to_failure(coordinator.is_called_off());
        let name = format!("criu-node{}.log", self.id);
        if let Some(log) = error.criu_log()
            && let Some(prefix) = &self.prefix
            && prefix.put_note(&name, log.as_bytes()).is_ok()
        {
            failure.cause += &format!(" (CRIU's full log: {}/notes/{name})", prefix.location());
        }
        // Before the prefix is open, the paths in a failure are not yet the job's.
        if self.prefix.is_some() {
            failure.cause = self.uplink.folders.host_text(&failure.cause);
        }
        failure
    }
}
