//! Tests of the undo log's bytes, and of its pruning.

use crate::{Error, Location, Manifest, Store};
use ckpt_format::undo::{Before, Epoch, EpochStart, HEAD_BYTES, Intent, LogHead, Note, RunOrigin};
use std::{fs, time::SystemTime};
use tempfile::TempDir;

const LAUNCH: Epoch = Epoch { run: 1, start: EpochStart::Run };

fn new_store() -> (TempDir, Store) {
    let folder = TempDir::new().unwrap();
    let store = Store::create(&Location::parse(folder.path().as_os_str()).unwrap()).unwrap();
    (folder, store)
}

fn head(epoch: Epoch) -> LogHead {
    let origin = RunOrigin::Launch { job: 0 };
    LogHead {
        epoch,
        node: 0,
        origin,
        kernel: 0,
        alive: 0,
        length: 0,
        parts: 0,
        has_gap: false,
        has_unseen_program: false,
        next: None,
    }
}

fn note(path: &str) -> Note {
    Note {
        path: path.as_bytes().to_vec().into(),
        is_of_kept_file: false,
        time: 0,
        clock_lead: 0,
        intent: Intent::Name,
        before: Before::Absent,
        contents: None,
        is_linked: false,
        former_keys: Vec::new(),
        new_name: None,
    }
}

#[test]
fn a_gap_stands_until_the_notes_are_stored() {
    let (_folder, store) = new_store();
    let epoch = store.epoch(LAUNCH);
    let mut log = epoch.create_log(head(LAUNCH)).unwrap();
    let read = || epoch.read_log(0).unwrap().map(|log| (log.head.has_gap, log.notes)).unwrap();
    log.push(&note("/a"));
    log.record_gap().unwrap();
    assert_eq!(read(), (true, vec![]));
    log.flush(true, 0).unwrap();
    assert_eq!(read(), (false, vec![note("/a")]));
}

#[test]
fn a_log_that_has_lost_whole_notes_at_its_end_is_damaged() {
    let (folder, store) = new_store();
    let epoch = store.epoch(LAUNCH);
    let mut log = epoch.create_log(head(LAUNCH)).unwrap();
    log.push(&note("/a"));
    log.flush(false, 0).unwrap();
    let file = fs::File::options().write(true).open(folder.path().join("undo/1-run/node0")).unwrap();
    file.set_len(HEAD_BYTES as u64).unwrap();
    assert!(matches!(epoch.read_log(0), Err(Error::Damaged { cause, .. }) if cause == "it is cut short"));
}

#[test]
fn the_first_value_for_a_subject_stands() {
    let (_folder, store) = new_store();
    let epoch = store.epoch(LAUNCH);
    epoch.create_log(head(LAUNCH)).unwrap();
    assert_eq!(epoch.first(b"/a").unwrap(), None);
    assert_eq!(epoch.record_first(b"/a", "3").unwrap(), "3");
    assert_eq!(epoch.record_first(b"/a", "1").unwrap(), "3");
    assert_eq!(epoch.record_first(b"/b", "1").unwrap(), "1");
}

#[test]
fn only_the_epochs_before_the_oldest_checkpoint_are_pruned() {
    let (_folder, store) = new_store();
    store.epoch(LAUNCH).create_log(head(LAUNCH)).unwrap();
    store.prune_undo_log().unwrap();
    let mut epochs = vec![LAUNCH];
    assert_eq!(store.undo_epochs().unwrap(), epochs);

    let lease = store.acquire(Vec::new()).unwrap();
    for num in 0..3 {
        let attempt = lease.begin().unwrap();
        let epoch =
            Epoch { run: 1, start: EpochStart::Round { generation: attempt.generation, serial: attempt.serial } };
        store.epoch(epoch).create_log(head(epoch)).unwrap();
        epochs.push(epoch);
        let nodes = vec![store.writer(attempt, 0, None).unwrap().finish().unwrap()];
        let time = SystemTime::now();
        let manifest =
            Manifest { num, parent: None, time, ranks: 1, memory_bytes: 0, pause_seconds: 0.0, job: vec![], nodes };
        lease.commit(attempt, &manifest).unwrap();
    }
    store.prune_undo_log().unwrap();
    assert_eq!(store.undo_epochs().unwrap(), epochs[1..]);
    store.prune(1, false).unwrap();
    assert_eq!(store.undo_epochs().unwrap(), epochs[3..]);
}
