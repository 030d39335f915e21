//! The order in which the nodes share what they know, and plan a rollback.

use super::{
    claim::Claim,
    claims::Claims,
    inputs,
    locate::{KeptFiles, KnownInodes},
    log::{FirstNotes, read_log},
    planner::{OwnClaim, Planner},
    refusal::Problems,
    sources::Sources,
    tree::Tree,
    unnoted,
};
use anyhow::Result;
use ckpt_format::undo::{Before, Epoch};
use ckpt_lib::{
    coordinator::{Coordinator, all_gather},
    doubt::Doubts,
    files::{
        lstat_if_exists,
        record::FilesRecord,
        refresh_names,
        restore::{ContentsSource, RollbackPlan},
        undo::Subject,
    },
};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::Path,
};

/// Decides this node's part of a rollback, or fails with the reasons to refuse the restart.
///
/// All nodes must call it at once. It is the [`RollbackPlanner`](ckpt_lib::files::restore::RollbackPlanner) that the
/// `files` resource is built with.
pub fn plan_rollback(
    record: &FilesRecord,
    source: &ContentsSource,
    accepted: &Doubts,
    coordinator: &dyn Coordinator,
) -> Result<RollbackPlan> {
    let store = source.store();
    let mut plan = RollbackPlan::default();
    let mut problems = Problems::new(accepted);
    refresh_names(record.outputs.keys().chain(record.inputs.keys()));
    let mut sources = Sources::new(record, store, coordinator.this_node());
    sources.add_outputs()?;
    let log = read_log(record, store, &mut sources, &mut problems, coordinator)?;

    let first_notes = FirstNotes::new(store);
    let first_node = |epoch: Epoch, subject: Subject| first_notes.node(epoch, subject);
    let mut claims = Claims::new(&first_node);
    let mut already_absent = share_claims(&mut sources, &mut claims, coordinator)?;
    inputs::sort_inputs(record, &claims, source, &mut sources, &mut plan, &mut problems)?;
    let claimed_or_above: HashSet<&Path> = claims.iter().flat_map(|claim| claim.path.ancestors()).collect();
    already_absent.retain(|claim| claimed_or_above.contains(&*claim.path));
    already_absent.append(&mut sources.claims);
    claims.extend(all_gather(coordinator, &already_absent)?.into_iter().flatten());

    plan.needs_notes = log.leads_to_other_checkpoints;
    let mut planner = Planner {
        record,
        source,
        progress: coordinator,
        tree: Tree::new(&claims, &sources.folders),
        copies: &sources.copies,
        excluded: sources.excluded(),
        log,
        known_inodes: KnownInodes::new(&claims),
        taken: HashMap::new(),
        attributes: BTreeMap::new(),
        plan,
        problems,
    };
    let own: Vec<OwnClaim> = claims.with_files().filter(|(claim, _)| claim.node == coordinator.this_node()).collect();
    let kept = KeptFiles { store, may_have_staged_files: log.has_rollback };
    planner.plan_all(&own, &kept, coordinator)?;
    first_notes.check()?;
    if record.is_of_move {
        planner.check_locks_for_move();
    } else {
        planner.check_locks(coordinator)?;
        planner.plan.unnoted_changes = unnoted::find(record, &claims, sources.excluded(), coordinator)?;
    }
    let Planner { mut plan, problems, attributes, .. } = planner;
    plan.attributes = attributes.into_iter().collect();
    plan.creations.sort_by(|(one, _), (other, _)| one.cmp(other));
    plan.descriptions.sort();
    plan.warnings = problems.finish()?;
    Ok(plan)
}

/// Gives the claims in `sources` to all nodes, and gathers theirs.
///
/// A job may have made and removed millions of files. So the claims that a path which is absent should be are held
/// back and returned, to be sent only where they bear on another claim.
fn share_claims(sources: &mut Sources, claims: &mut Claims, coordinator: &dyn Coordinator) -> Result<Vec<Claim>> {
    refresh_names(sources.claims.iter().map(|claim| &claim.path));
    let is_already_absent = |claim: &Claim| {
        coordinator.advance(0);
        claim.state == Before::Absent && lstat_if_exists(&claim.path).is_ok_and(|now| now.is_none())
    };
    let (already_absent, to_share): (Vec<_>, Vec<_>) =
        std::mem::take(&mut sources.claims).into_iter().partition(is_already_absent);
    claims.extend(all_gather(coordinator, &to_share)?.into_iter().flatten());
    Ok(already_absent)
}
