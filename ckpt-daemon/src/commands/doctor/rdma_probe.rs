//! `ckpt probe --rdma` is the rank that the doctor runs on each host with RDMA.

use anyhow::{Context, Result, ensure};
use ckpt_abi::{fabric::Name, paths::PMI_FD};
use ckpt_lib::fabric::{TrialEndpoint, sent_packets};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;

/// A message of this length is read from its sender's memory.
const MESSAGE_WORDS: usize = 20_000;

/// Passes messages round a ring of ranks, and checks them, until rank 0's stdin ends.
///
/// For each line on that stdin, rank 0 prints `passed LINE CARRIED` once further messages have gone round.
/// `CARRIED` says whether the counters of every host's devices have grown meanwhile.
pub fn run() -> Result<u8> {
    let number = |name: &str| std::env::var(name).ok()?.parse::<u64>().ok();
    let (rank, size) = number("PMI_RANK").zip(number("PMI_SIZE")).context("this is for `ckpt doctor` alone")?;
    let endpoint = TrialEndpoint::open()?;
    let mut pmi = Pmi::connect()?;
    endpoint.connect(pmi.swap_names(rank, endpoint.name, (rank + 1) % size)?)?;
    let mut ring = Ring { endpoint, rank, size, turn: 0 };

    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
    loop {
        let line = lines.try_recv();
        let wants_more = rank != 0 || line != Err(mpsc::TryRecvError::Disconnected);
        if !ring.all(wants_more)? {
            return pmi.ask("cmd=finalize").map(|_| 0);
        }
        let before = sent_packets();
        ring.all(true)?;
        let is_carried = ring.all(sent_packets() > before)?;
        if let Ok(line) = line {
            println!("passed {line} {is_carried}");
        }
    }
}

struct Ring {
    endpoint: TrialEndpoint,
    rank: u64,
    size: u64,
    turn: u64,
}

impl Ring {
    /// Returns whether `is_true` on all ranks.
    fn all(&mut self, mut is_true: bool) -> Result<bool> {
        let previous = (self.rank + self.size - 1) % self.size;
        for _ in 1..self.size.max(2) {
            self.turn += 1;
            let message = |rank: u64, flag: bool| {
                [&(self.turn * self.size + rank).to_le_bytes().repeat(MESSAGE_WORDS)[..], &[flag.into()]].concat()
            };
            let incoming = self.endpoint.exchange(&message(self.rank, is_true))?;
            let flag = incoming.last() == Some(&1);
            ensure!(incoming == message(previous, flag), "a message from rank {previous} has been lost or changed");
            is_true &= flag;
        }
        Ok(is_true)
    }
}

/// The rank's connection to its process manager.
struct Pmi(BufReader<UnixStream>);

impl Pmi {
    fn connect() -> Result<Self> {
        let socket = crate::sys::raw::duplicate_inherited(PMI_FD)?;
        let mut pmi = Self(BufReader::new(socket.into()));
        pmi.ask("cmd=init pmi_version=1 pmi_subversion=1")?;
        Ok(pmi)
    }

    /// Publishes this rank's name, and returns that of `peer`.
    fn swap_names(&mut self, rank: u64, name: Name, peer: u64) -> Result<Name> {
        let space = field(&self.ask("cmd=get_my_kvsname")?, "kvsname=")?;
        self.ask(&format!("cmd=put kvsname={space} key=name-{rank} value={}", hex::encode(name.0)))?;
        self.ask("cmd=barrier_in")?;
        let value = field(&self.ask(&format!("cmd=get kvsname={space} key=name-{peer}"))?, "value=")?;
        Ok(Name(hex::FromHex::from_hex(value)?))
    }

    fn ask(&mut self, request: &str) -> Result<String> {
        self.0.get_mut().write_all(format!("{request}\n").as_bytes())?;
        let mut answer = String::new();
        self.0.read_line(&mut answer)?;
        Ok(answer)
    }
}

fn field(answer: &str, start: &str) -> Result<String> {
    let value = answer.split_whitespace().find_map(|word| word.strip_prefix(start));
    value.map(str::to_owned).with_context(|| format!("the process manager has answered {answer:?}"))
}
