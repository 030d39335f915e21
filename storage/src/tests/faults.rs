//! Every storage operation of a job's life fails in turn, in every way, and then the power goes.

use super::{
    simulated_disk::{Fault, SimulatedDisk},
    *,
};
use crate::backend::directory::Directory;
use std::sync::Arc;

/// The third round leaves the first pack mostly dead, and the fourth leaves one partly dead.
const ROUNDS: [[u64; 4]; 4] = [[1, 2, 3, 4], [1, 2, 3, 5], [1, 6, 7, 8], [1, 6, 7, 9]];

fn store_on(disk: &SimulatedDisk) -> Store {
    let root = Path::new("/prefix");
    Store::with_backend(location(root), Arc::new(Directory { disk: Arc::new(disk.clone()), root: root.into() }), false)
}

fn nodes_in(round: usize) -> [Memory; 2] {
    [memory(ROUNDS[round], 600), memory([ROUNDS[round][3]], 300)]
}

#[derive(Default)]
struct History {
    /// The round of the last try at each number.
    rounds: BTreeMap<u64, usize>,
    announced: Vec<u64>,
    /// Whether a prune had begun, which may remove all but the newest.
    pruning: bool,
    errors: Vec<String>,
}

/// Takes and prunes a job's checkpoints, and goes on after a failure, as a job does.
fn run_job(store: &Store) -> History {
    let mut history = History::default();
    let Ok(lease) = store.acquire(Vec::new()) else { return history };
    let mut base = None;
    for round in 0..ROUNDS.len() {
        let Ok(attempt) = lease.begin() else { continue };
        history.rounds.insert(attempt.num, round);
        match checkpoint(store, &lease, base.as_ref(), &nodes_in(round)) {
            Ok(manifest) => history.announced.push(base.insert(manifest).num),
            Err(error) => history.errors.push(error.to_string()),
        }
        history.pruning |= round >= 2;
        let pruned = match round {
            2 => lease.retain(1).map(drop),
            3 => store.prune(1, false).map(drop),
            _ => Ok(()),
        };
        let has_failed_to_rewrite =
            |error: &crate::Error| error.is_disk_full() && error.to_string().contains("rewrite");
        assert!(!pruned.as_ref().is_err_and(has_failed_to_rewrite), "a full disk fails a prune: {pruned:?}");
    }
    history
}

fn check(disk: &SimulatedDisk, history: &History, case: &str) {
    let store = store_on(disk);
    let listed = store.numbers().unwrap();
    for num in &history.announced {
        let replaced = history.pruning && listed.last() > Some(num);
        assert!(listed.contains(num) || replaced, "{case}: checkpoint {num} is lost; {listed:?} are left");
    }
    for &num in &listed {
        assert!(is_whole(&store, num), "{case}: checkpoint {num} is listed and damaged");
        assert!(restore(&store, num).unwrap() == nodes_in(history.rounds[&num]), "{case}: checkpoint {num} is wrong");
    }
}

/// The next job gets a new number, and nothing of the failure is left once it has pruned.
fn recover(disk: &SimulatedDisk, history: &History, case: &str) {
    let store = store_on(disk);
    let lease = store.acquire(Vec::new()).unwrap();
    let base = store.numbers().unwrap().last().map(|num| store.manifest(*num).unwrap());
    let last = checkpoint(&store, &lease, base.as_ref(), &[memory([77], 100)]).unwrap();
    assert!(Some(&last.num) > history.announced.last(), "{case}: number {} is used again", last.num);
    lease.retain(1).unwrap();
    assert_eq!(data_bytes(&store), last.stored_bytes(), "{case}: {:?}", data_keys(&store));
    assert_eq!(store.list("lease").unwrap().len(), 1, "{case}");
}

fn at_every_operation(fault: Fault) {
    let sound = SimulatedDisk::new(None);
    assert_eq!(run_job(&store_on(&sound)).announced, [0, 1, 2, 3]);
    let operations = sound.operations(fault);
    println!("{fault:?} strikes at {} operations", operations.len());
    assert!(data_bytes(&store_on(&sound)) < 4200, "the story must include rewriting packs");

    for operation in operations {
        let disk = SimulatedDisk::new(Some((operation, fault)));
        let case = format!("{fault:?} at operation {operation}");
        let history = run_job(&store_on(&disk));
        if matches!(fault, Fault::Full | Fault::FullOnSync) {
            let lease = store_on(&disk.after_exit()).read_lease().unwrap();
            assert!(lease.generation == 0 || lease.record.token != 0, "{case}: the lease was emptied");
            let cause = if matches!(fault, Fault::Full) { "the disk is full" } else { "your quota is used up" };
            let is_clear = |error: &String| error.contains(" /prefix/") && error.contains(cause);
            assert!(history.errors.iter().all(is_clear), "{case}: {:?}", history.errors);
        }
        let mut random = fastrand::Rng::with_seed(operation as u64);
        let aftermaths = [
            disk.after_exit(),
            disk.after_power_cut(|| false),
            disk.after_power_cut(|| random.bool()),
            disk.after_power_cut(|| random.bool()),
        ];
        aftermaths.iter().for_each(|disk| check(disk, &history, &case));
        recover(&aftermaths[operation % aftermaths.len()], &history, &case);
    }
}

#[test]
fn a_writer_killed_at_any_operation_loses_nothing() {
    at_every_operation(Fault::Kill);
}

#[test]
fn a_disk_that_fills_at_any_operation_loses_nothing() {
    at_every_operation(Fault::Full);
}

#[test]
fn a_full_disk_that_shows_only_at_the_sync_loses_nothing() {
    at_every_operation(Fault::FullOnSync);
}

#[test]
fn an_error_at_any_operation_loses_nothing() {
    at_every_operation(Fault::Error);
}

#[test]
fn an_error_after_any_operation_took_effect_loses_nothing() {
    at_every_operation(Fault::LateError);
}

#[test]
fn a_short_write_at_any_operation_loses_nothing() {
    at_every_operation(Fault::ShortWrite);
}
