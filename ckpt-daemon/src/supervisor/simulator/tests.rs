//! The simulations that the test suite runs.

use super::{
    Outcome,
    checker::Coverage,
    scenario::{Disturbance, HEARTBEAT, NodeDisturbance, PrefixInOutage, SIGNALS, STALL_TIMEOUT, Scenario},
    simulate,
};
use crate::supervisor::notice::Notice;
use nix::sys::signal::Signal;
use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

const DEFAULT_SEEDS: Range<u64> = 0..5000;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("CKPT_SIMULATOR_SEEDS") else { return DEFAULT_SEEDS };
    let number = |text: &str| text.parse::<u64>().expect("CKPT_SIMULATOR_SEEDS is SEED or FIRST..END");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

/// Names the scenario if it breaks a promise.
fn run(scenario: &Scenario, coverage: &mut Coverage, traces: bool) -> Outcome {
    catch_unwind(AssertUnwindSafe(|| simulate(scenario, coverage, traces)))
        .unwrap_or_else(|_| panic!("seed {} breaks a promise: {scenario:?}", scenario.seed))
}

#[test]
fn random_jobs_keep_every_promise() {
    let seeds = seeds();
    let mut coverage = Coverage::default();
    let mut events = 0;
    for seed in seeds.clone() {
        events += run(&Scenario::new(seed), &mut coverage, seeds.end - seeds.start == 1).events;
    }
    println!("seeds {seeds:?}: {events} events, and these notices:");
    for line in coverage.lines() {
        println!("  {line}");
    }
    if seeds.end - seeds.start < DEFAULT_SEEDS.end {
        return;
    }
    // The promises say little unless the seeds reach the states in which they could break.
    let rare: [fn(&Notice) -> bool; 16] = [
        |notice| matches!(notice, Notice::Moved(_)),
        |notice| matches!(notice, Notice::MoveFailed(_)),
        |notice| matches!(notice, Notice::RollingBack { .. }),
        |notice| matches!(notice, Notice::Outage(_)),
        |notice| matches!(notice, Notice::WaitingForFence(_)),
        |notice| matches!(notice, Notice::GaveUp { .. }),
        |notice| matches!(notice, Notice::Damaged { .. }),
        |notice| matches!(notice, Notice::Survived(_)),
        |notice| matches!(notice, Notice::RoundStillStuck(_)),
        |notice| matches!(notice, Notice::ResumeIsSlow(_)),
        |notice| matches!(notice, Notice::ProxiesRemain { .. }),
        |notice| matches!(notice, Notice::NotDrained(_)),
        |notice| matches!(notice, Notice::StoppingBeforeStart(_)),
        |notice| matches!(notice, Notice::LeaseLeftToExpire(_)),
        |notice| matches!(notice, Notice::AlreadyFinished(_)),
        |notice| matches!(notice, Notice::LowSpace { .. }),
    ];
    for (index, wanted) in rare.iter().enumerate() {
        assert!(coverage.count(wanted) > 0, "no seed has led to notice {index} of the list");
    }
}

#[test]
fn an_undisturbed_job_finishes_or_stops_before_its_time_limit() {
    let mut finished = 0;
    for seed in 0..200 {
        let outcome = run(&Scenario::new(seed).without_faults(), &mut Coverage::default(), false);
        assert!(matches!(outcome.result, Ok(0 | crate::job::EXIT_STOPPED)), "seed {seed}: {:?}", outcome.result);
        finished += u32::from(outcome.result == Ok(0));
    }
    assert!(finished > 150, "only {finished} jobs have finished");
}

#[test]
fn a_signal_a_stop_or_a_lost_node_may_come_at_every_instant() {
    let cut_off = NodeDisturbance::CutOff { time: Duration::from_secs(20), still_hears: true };
    let mut disturbances = SIGNALS.map(Disturbance::Signal).to_vec();
    disturbances.push(Disturbance::Command { stop: true });
    disturbances.extend([NodeDisturbance::KillProxy, cut_off].map(|disturbance| Disturbance::Node(0, disturbance)));
    let coverage = &mut Coverage::default();
    let has_rollback_and_checkpoint = |scenario: &Scenario| {
        let mut coverage = Coverage::default();
        let is_short = run(scenario, &mut coverage, false).events < 300;
        is_short
            && coverage.count(|notice| matches!(notice, Notice::RollingBack { .. })) > 0
            && coverage.count(|notice| matches!(notice, Notice::Restarted { .. })) > 0
    };
    for scenario in (0..).map(Scenario::new).filter(has_rollback_and_checkpoint).take(1) {
        for event in 1..run(&scenario, coverage, false).events {
            for &disturbance in &disturbances {
                let mut disturbed = scenario.clone();
                disturbed.disturbances.push((event, disturbance));
                run(&disturbed, coverage, false);
            }
        }
    }
}

#[test]
fn anything_may_happen_at_every_instant_of_a_move() {
    const MOVE_BEGINS: usize = 60;
    let cut_off = NodeDisturbance::CutOff { time: Duration::from_secs(20), still_hears: false };
    let faults = [NodeDisturbance::KillProxy, NodeDisturbance::AnswerWrongly, cut_off];
    let mut disturbances = vec![
        Disturbance::Signal(Signal::SIGTERM),
        Disturbance::Command { stop: true },
        Disturbance::Move(0, None),
        Disturbance::Node(1, NodeDisturbance::RankHoldsCheckpointsOff(STALL_TIMEOUT / 2)),
        Disturbance::Node(0, NodeDisturbance::RankHoldsCheckpointsOff(STALL_TIMEOUT * 2)),
        Disturbance::Outage(HEARTBEAT * 3, PrefixInOutage::InReach),
    ];
    for fault in faults {
        disturbances.extend([Disturbance::NewHost(fault), Disturbance::Node(0, fault), Disturbance::Node(1, fault)]);
    }
    let coverage = &mut Coverage::default();
    for seed in 0..8 {
        for event in MOVE_BEGINS..MOVE_BEGINS + 70 {
            for &disturbance in &disturbances {
                let mut scenario = Scenario::new(seed).without_faults();
                scenario.disturbances = vec![(MOVE_BEGINS, Disturbance::Move(0, None)), (event, disturbance)];
                run(&scenario, coverage, false);
            }
        }
    }
    assert!(coverage.count(|notice| matches!(notice, Notice::Moved(_))) > 1000);
    assert!(coverage.count(|notice| matches!(notice, Notice::MoveFailed(_))) > 500);
}

#[test]
fn an_outage_of_ten_heartbeat_times_may_come_at_every_instant() {
    let coverage = &mut Coverage::default();
    for scenario in (0..6).map(|seed| Scenario::new(seed).without_faults()) {
        for event in (1..run(&scenario, coverage, false).events).step_by(2) {
            for prefix in [PrefixInOutage::OutOfReach, PrefixInOutage::Taken] {
                let mut disturbed = scenario.clone();
                disturbed.disturbances.push((event, Disturbance::Outage(HEARTBEAT * 10, prefix)));
                run(&disturbed, coverage, false);
            }
        }
    }
    assert!(coverage.count(|notice| matches!(notice, Notice::Outage(_))) > 100);
}

#[test]
fn sigterm_or_a_time_limit_in_a_manual_stop_that_fails_still_stops_the_job() {
    let hold = Disturbance::Node(0, NodeDisturbance::RankHoldsCheckpointsOff(STALL_TIMEOUT * 3 / 2));
    let coverage = &mut Coverage::default();
    for seed in 0..300 {
        let mut scenario = Scenario::new(seed).without_faults();
        scenario.work = STALL_TIMEOUT * 4;
        scenario.disturbances = vec![(60, hold), (61, Disturbance::Command { stop: true })];
        // The other half are left to their deadlines.
        scenario.disturbances.extend((seed % 2 == 0).then_some((80, Disturbance::Signal(Signal::SIGTERM))));
        run(&scenario, coverage, false);
    }
    assert!(coverage.count(|notice| matches!(notice, Notice::CheckpointFailed(_))) > 100);
    assert!(coverage.count(|notice| matches!(notice, Notice::Stopping(_))) > 100);
}

#[test]
fn ranks_whose_connection_was_reset_have_stopped_before_they_start_again() {
    let reset = NodeDisturbance::ResetConnection { reconnects_after: HEARTBEAT * 5 };
    let coverage = &mut Coverage::default();
    for seed in 0..300 {
        let mut scenario = Scenario::new(seed).without_faults();
        // The other node's failure ends the session while the first one's ranks still run.
        let failure = Disturbance::Node(1, NodeDisturbance::KillProxy);
        scenario.disturbances = vec![(60, Disturbance::Node(0, reset)), (62, failure)];
        run(&scenario, coverage, false);
    }
    assert!(coverage.count(|notice| matches!(notice, Notice::RollingBack { .. })) > 20);
}
