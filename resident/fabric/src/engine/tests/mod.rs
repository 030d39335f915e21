//! Seeded jobs of engines over a simulated provider, with rounds, restarts and deaths at random moments.
//!
//! `CKPT_FABRIC_SEEDS` sets how many jobs are run.

mod network;
mod program;

use super::drain::LARGE_BYTES;
use super::provider::{ANY, CHUNK_BYTES, Pattern};
use super::stash::Contents;
use super::{DrainStep, Engine};
use ckpt_abi::fabric::{EndpointId, Incoming, Name};
use fastrand::Rng;
use network::{Endpoint, Network, Traits};
use program::{LONGEST, Rank, Sent, Taken};
use std::{cell::RefCell, rc::Rc};

const RANKS: usize = 3;
const ACTIONS: usize = 300;
/// Anything that takes more steps than this has hung.
const MOST_STEPS: usize = 100_000;

struct Job {
    random: Rng,
    network: Rc<RefCell<Network>>,
    ranks: Vec<Rank>,
    is_dead: [bool; RANKS],
    log: Vec<Sent>,
    /// How many messages a restart has found with their senders.
    parked: usize,
}

fn name_of(rank: usize) -> Name {
    Name::new(EndpointId(rank as u64), 0, 0, &[]).unwrap()
}

fn new_network(random: &mut Rng, is_dead: &[bool]) -> Rc<RefCell<Network>> {
    let traits = Traits {
        inject_bytes: *random.choice(&[8, 128]).unwrap(),
        eager_bytes: *random.choice(&[1 << 10, LARGE_BYTES + 4, usize::MAX]).unwrap(),
        message_bytes: *random.choice(&[CHUNK_BYTES, usize::MAX]).unwrap(),
        blocks: random.u8(..4) == 0,
    };
    Network::new(random.u64(..), traits, is_dead)
}

impl Job {
    fn new(seed: u64, survives_deaths: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let network = new_network(&mut random, &[false; RANKS]);
        let new_rank = |port| {
            let mut engine =
                Engine::new(Endpoint { network: Rc::clone(&network), port }, name_of(port), survives_deaths);
            engine.insert(&Vec::from_iter((0..RANKS).map(name_of)));
            Rank::new(engine, port)
        };
        let ranks = (0..RANKS).map(new_rank).collect();
        Self { random, network, ranks, is_dead: [false; RANKS], log: Vec::new(), parked: 0 }
    }

    fn living(&self) -> Vec<usize> {
        (0..RANKS).filter(|&rank| !self.is_dead[rank]).collect()
    }

    fn act(&mut self) {
        let living = self.living();
        let [number, peer] = [(); 2].map(|()| *self.random.choice(&living).unwrap());
        let key = self.ranks[peer].window_key;
        let (rank, random) = (&mut self.ranks[number], &mut self.random);
        let pattern = Rank::random_pattern(RANKS, random);
        match random.u8(..40) {
            0..12 => rank.send(peer, random, &mut self.log),
            12 => rank.access_window(peer, key, random),
            13..18 => rank.receive(pattern, LONGEST),
            18 => rank.receive(pattern, 8),
            19 => rank.receive_untagged(),
            20..22 => rank.claim(pattern),
            22..25 => rank.settle_one(random),
            25..37 => rank.poll(&self.log),
            _ => self.round(),
        }
    }

    /// Takes a round, which may be given up, and after which the job may be restarted.
    fn round(&mut self) {
        let living = self.living();
        let mut incoming = vec![Vec::new(); RANKS];
        for &from in &living {
            self.ranks[from].engine.pause();
            for sent in self.ranks[from].engine.sent() {
                incoming[sent.to.0 as usize].push(Incoming { from: name_of(from), is_closed: false, sent });
            }
        }
        living.iter().for_each(|&rank| self.ranks[rank].engine.begin_drain(&incoming[rank]));
        let steps = if self.random.u8(..4) == 0 { self.random.usize(..30) } else { MOST_STEPS };
        let mut idle_steps = 0;
        let is_drained = self.until_all(steps, |engine| {
            let step = engine.drain();
            assert!(!matches!(step, DrainStep::Idle(..0)), "more has come than was sent");
            idle_steps = if step == DrainStep::Moved { 0 } else { idle_steps + 1 };
            if idle_steps > 200 {
                engine.unblock();
            }
            step == DrainStep::Done
        });
        assert!(is_drained || steps < MOST_STEPS, "the drain hangs");
        if is_drained && self.random.bool() {
            self.restart();
        }
        living.iter().for_each(|&rank| self.ranks[rank].engine.resume());
    }

    /// The first providers that are tried may fail their trials.
    fn restart(&mut self) {
        let living = self.living();
        for &rank in &living {
            self.network
                .borrow()
                .unfinished_receives(rank)
                .into_iter()
                .for_each(|buffer| self.ranks[rank].excuse(buffer));
        }
        loop {
            self.network = new_network(&mut self.random, &self.is_dead);
            for (index, &port) in living.iter().enumerate() {
                let engine = &mut self.ranks[port].engine;
                engine.detach();
                engine.provider = Endpoint { network: Rc::clone(&self.network), port };
                engine.attach(name_of(living[(index + 1) % living.len()])).unwrap();
                self.parked +=
                    engine.stash.iter().filter(|message| matches!(message.contents, Contents::Parked(_))).count();
            }
            let steps = if self.random.u8(..4) == 0 { self.random.usize(..10) } else { MOST_STEPS };
            if self.until_all(steps, |engine| engine.connect().unwrap()) {
                return;
            }
            assert!(steps < MOST_STEPS, "the trial hangs");
        }
    }

    /// Steps the living engines in random order until each is done. One that is done only polls.
    fn until_all(&mut self, most_steps: usize, mut step: impl FnMut(&mut Engine<Endpoint>) -> bool) -> bool {
        let mut is_done = self.is_dead;
        (0..most_steps).any(|_| {
            let rank = self.random.choice(self.living()).unwrap();
            if is_done[rank] {
                self.ranks[rank].engine.progress();
            } else {
                is_done[rank] = step(&mut self.ranks[rank].engine);
            }
            is_done == [true; RANKS]
        })
    }

    /// The messages between living ranks that have not been taken.
    fn undelivered(&self) -> usize {
        let counts = |sent: &Sent| !self.is_dead[sent.from] && !self.is_dead[sent.to];
        let taken =
            self.ranks.iter().flat_map(|rank| rank.taken.iter().map(|taken| &taken.message).chain(&rank.untagged));
        self.log.iter().filter(|sent| counts(sent)).count()
            - taken.filter(|&&message| counts(&self.log[message])).count()
    }

    /// Receives all that is left.
    fn finish(&mut self) {
        let has_dead = self.is_dead.contains(&true);
        let has_ended = (0..MOST_STEPS).any(|step| {
            for number in self.living() {
                let rank = &mut self.ranks[number];
                if step % 8 == 0 {
                    rank.claim(Pattern { from: ANY, tag: 0, ignore: 3 });
                    rank.receive_untagged();
                }
                rank.settle_one(&mut self.random);
                rank.poll(&self.log);
            }
            self.undelivered() == 0 && (has_dead || self.ranks.iter().all(Rank::is_idle))
        });
        assert!(has_ended, "{} messages are lost, or an operation never ends", self.undelivered());
    }

    /// Each message is taken once, by a receive that it matches, and never ahead of an earlier one that would have done.
    fn check_order(&self) {
        let fits = |pattern: Pattern, sent: Sent| {
            [ANY, sent.from as u64].contains(&pattern.from)
                && sent.tag.is_some_and(|tag| (tag ^ pattern.tag) & !pattern.ignore == 0)
        };
        for rank in &self.ranks {
            for (index, &Taken { message, order, pattern }) in rank.taken.iter().enumerate() {
                assert!(fits(pattern, self.log[message]));
                assert!(
                    rank.taken[..index].iter().all(|other| other.message != message),
                    "message {message} came twice"
                );
                let is_overtaken = |other: &&Taken| {
                    let earlier = self.log[other.message];
                    other.message < message
                        && earlier.from == self.log[message].from
                        && fits(pattern, earlier)
                        && other.order > order
                        && !rank.excused.contains(&order)
                };
                let overtaken = rank.taken.iter().find(is_overtaken).map(|other| (other, self.log[other.message]));
                assert!(
                    overtaken.is_none(),
                    "{:?}, {:?} has overtaken {overtaken:?}",
                    rank.taken[index],
                    self.log[message]
                );
            }
            for from in 0..RANKS {
                let of_sender = Vec::from_iter(rank.untagged.iter().filter(|&&message| self.log[message].from == from));
                assert!(of_sender.is_sorted_by(|one, next| one < next));
            }
        }
    }
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("CKPT_FABRIC_SEEDS").map_or(150, |count| count.parse().unwrap())
}

#[test]
fn every_message_arrives_once_and_in_order_through_rounds_and_restarts() {
    let mut parked = 0;
    for seed in seeds() {
        println!("seed {seed}");
        let mut job = Job::new(seed, seed % 4 == 0);
        (0..ACTIONS).for_each(|_| job.act());
        job.finish();
        job.check_order();
        for (number, rank) in job.ranks.iter().enumerate() {
            assert_eq!(rank.excused, []);
            let additions = job.ranks.iter().flat_map(|rank| &rank.additions).filter(|&&to| to == number).count();
            assert_eq!(rank.window[0], additions as u64);
        }
        parked += job.parked;
    }
    assert!(parked > 0, "no message has stayed with its sender");
}

#[test]
fn the_living_lose_no_message_when_a_rank_dies() {
    for seed in seeds() {
        println!("seed {seed}");
        let mut job = Job::new(seed, true);
        (0..job.random.usize(..ACTIONS / 2)).for_each(|_| job.act());
        job.is_dead[0] = true;
        job.network.borrow_mut().kill(0);
        (0..ACTIONS / 2).for_each(|_| job.act());
        job.finish();
        job.check_order();
    }
}
