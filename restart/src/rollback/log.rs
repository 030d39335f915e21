//! Reading the undo log for a plan.

use super::{refusal::Problems, sources::Sources};
use anyhow::Result;
use ckpt_abi::message::NodeId;
use ckpt_format::undo::{Epoch, EpochStart, RunOrigin};
use ckpt_lib::{
    coordinator::{Coordinator, all_gather},
    files::{
        record::FilesRecord,
        undo::{Logs, Subject},
    },
};
use ckpt_storage::{Log, Store};
use serde::{Deserialize, Serialize};
use std::{cell::RefCell, collections::HashMap};

/// What all nodes' undo logs say as a whole.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct LogSummary {
    pub is_whole: bool,
    pub has_unseen_program: bool,
    pub leads_to_other_checkpoints: bool,
    pub has_rollback: bool,
    /// The epoch that began when the job was last restarted from this very checkpoint.
    pub last_restart: Option<Epoch>,
    /// For a rollback to the job's launch, the last time at which the job is known to have been running.
    pub launch_alive_until: Option<i64>,
}

/// Adds the node's notes to `sources`. The first node also reads those of nodes that are not part of this restart.
pub fn read_log(
    record: &FilesRecord,
    store: &Store,
    sources: &mut Sources,
    problems: &mut Problems,
    coordinator: &dyn Coordinator,
) -> Result<LogSummary> {
    let Some(since) = record.undo.as_ref().map(|undo| undo.epoch) else {
        sources.add_journal(store)?;
        return Ok(LogSummary::default());
    };
    let node = coordinator.this_node();
    let nodes = all_gather(coordinator, &node)?;
    let is_absent = |other: NodeId| !nodes.contains(&other);
    let also = (nodes.first() == Some(&node) && !record.is_of_move).then_some(&is_absent as &dyn Fn(NodeId) -> bool);
    let Logs { logs, faults, leads_to_other_checkpoints } = Logs::read(store, since, node, also)?;
    let is_restart_from_here =
        |log: &&Log| log.head.epoch.start == EpochStart::Run && log.head.origin == RunOrigin::Rollback(since);
    let own = LogSummary {
        is_whole: faults.is_empty(),
        has_unseen_program: logs.iter().any(|log| log.head.has_unseen_program),
        leads_to_other_checkpoints,
        last_restart: logs.iter().filter(is_restart_from_here).map(|log| log.head.epoch).max(),
        has_rollback: logs.iter().any(|log| log.head.epoch.start == EpochStart::Rollback),
        launch_alive_until: logs.iter().map(|log| log.head.alive).max().filter(|_| since.start == EpochStart::Run),
    };
    faults.into_iter().for_each(|(_, fault)| problems.add(fault.into()));
    for log in logs {
        coordinator.advance(0);
        sources.add_log(log)?;
    }
    let combine = |one: LogSummary, other: LogSummary| LogSummary {
        is_whole: one.is_whole && other.is_whole,
        has_unseen_program: one.has_unseen_program || other.has_unseen_program,
        leads_to_other_checkpoints: one.leads_to_other_checkpoints || other.leads_to_other_checkpoints,
        last_restart: one.last_restart.max(other.last_restart),
        has_rollback: one.has_rollback || other.has_rollback,
        launch_alive_until: one.launch_alive_until.max(other.launch_alive_until),
    };
    Ok(all_gather(coordinator, &own)?.into_iter().fold(own, combine))
}

/// An epoch, and the bytes of a [`Subject`].
type Question = (Epoch, Vec<u8>);

/// Reads which node was the first to note something, once for each thing.
pub struct FirstNotes<'a> {
    store: &'a Store,
    known: RefCell<HashMap<Question, Option<NodeId>>>,
    /// A failure to read must fail the plan, as other nodes may have come to another answer.
    failure: RefCell<Option<ckpt_storage::Error>>,
}

impl<'a> FirstNotes<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store, known: RefCell::default(), failure: RefCell::default() }
    }

    /// Fails if any answer could not be read.
    pub fn check(&self) -> Result<(), ckpt_storage::Error> {
        self.failure.take().map_or(Ok(()), Err)
    }

    pub fn node(&self, epoch: Epoch, subject: Subject) -> Option<NodeId> {
        let read = |(epoch, subject): &Question| {
            let value = self.store.epoch(*epoch).first(subject).map_err(|error| self.failure.replace(Some(error)));
            value.ok()??.parse().ok()
        };
        *self.known.borrow_mut().entry((epoch, subject.to_bytes())).or_insert_with_key(read)
    }
}
