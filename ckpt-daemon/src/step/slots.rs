//! Shares the job's slots out among the `srun` steps that run at once, as Slurm does.
//!
//! A slot is a byte of one file, and a step holds a lock on each of its own. So a step's slots are free once it has
//! ended, however it ends, and a checkpoint saves who has which.

use super::site::Site;
use crate::job::Host;
use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, fcntl};
use std::{fs::File, ops::Range, thread, time::Duration};

const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// What a step asks for.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub ranks: u32,
    /// The ranks are spread evenly over this many hosts. Without it, each host is filled before the next.
    pub hosts: Option<u32>,
    pub slots_per_rank: u32,
}

/// The slots of a step. They are freed when this is dropped.
pub struct Reservation {
    /// The step's hosts, each with a slot for each of its ranks.
    pub hosts: Vec<Host>,
    _locks: Option<File>,
}

impl Reservation {
    /// Takes no slots, and so waits for none.
    pub fn overlapping(hosts: &[Host], shape: Shape) -> Self {
        let roomy: Vec<_> = hosts.iter().map(|host| host.slots / shape.slots_per_rank).collect();
        let counts = share_out(&roomy, shape).unwrap_or_else(|| {
            let spread = shape.hosts.unwrap_or(hosts.len() as u32).min(shape.ranks);
            share_out(&vec![shape.ranks; hosts.len()], Shape { hosts: Some(spread), ..shape }).unwrap_or_default()
        });
        Self { hosts: with_slots(hosts, &counts), _locks: None }
    }

    /// Waits until other steps have left enough of `hosts` free. A step that could never fit overlaps them instead.
    pub fn wait_for(site: &Site, hosts: &[Host], shape: Shape) -> Result<Self> {
        let capacity: Vec<_> = hosts.iter().map(|host| host.slots / shape.slots_per_rank).collect();
        if share_out(&capacity, shape).is_none() || site.hosts().iter().map(|host| host.slots).sum::<u32>() == 1 {
            return Ok(Self::overlapping(hosts, shape));
        }
        let first_slot = |host: &Host| Ok(i64::from(site.node_named(&host.name)? + 1) << 32);
        let first_slots = hosts.iter().map(first_slot).collect::<Result<Vec<_>>>()?;
        for attempt in 0.. {
            let file = File::options().create(true).append(true).open(site.scratch.join("slots"));
            let file = file.context("cannot learn which slots are free")?;
            // The first byte keeps two steps from choosing at once.
            fcntl(&file, FcntlArg::F_OFD_SETLKW(&lock(libc::F_WRLCK, 0..1)))?;
            let take = |slot: &i64| fcntl(&file, FcntlArg::F_OFD_SETLK(&lock(libc::F_WRLCK, *slot..slot + 1))).is_ok();
            let take_all =
                |(host, &first): (&Host, &i64)| (first..first + i64::from(host.slots)).filter(take).collect();
            let free: Vec<Vec<i64>> = hosts.iter().zip(&first_slots).map(take_all).collect();
            let room: Vec<_> = free.iter().map(|slots| slots.len() as u32 / shape.slots_per_rank).collect();
            if let Some(counts) = share_out(&room, shape) {
                let unused = free
                    .iter()
                    .zip(&counts)
                    .flat_map(|(slots, count)| &slots[(count * shape.slots_per_rank) as usize..]);
                for &slot in unused.chain(&[0]) {
                    fcntl(&file, FcntlArg::F_OFD_SETLK(&lock(libc::F_UNLCK, slot..slot + 1)))?;
                }
                return Ok(Self { hosts: with_slots(hosts, &counts), _locks: Some(file) });
            }
            drop(file);
            if attempt == 0 {
                tracing::info!("this step waits for slots that other steps hold; with --overlap it would share them");
            }
            thread::sleep(RETRY_PAUSE);
        }
        unreachable!("the attempts have no end")
    }
}

fn lock(kind: i32, bytes: Range<i64>) -> libc::flock {
    let l_whence = libc::SEEK_SET as i16;
    libc::flock { l_type: kind as i16, l_whence, l_start: bytes.start, l_len: bytes.end - bytes.start, l_pid: 0 }
}

fn with_slots(hosts: &[Host], counts: &[u32]) -> Vec<Host> {
    let used = hosts.iter().zip(counts).filter(|(_, count)| **count > 0);
    used.map(|(host, &slots)| Host { slots, ..host.clone() }).collect()
}

/// Returns how many ranks each host gets, if they fit into the `room` that each has.
fn share_out(room: &[u32], shape: Shape) -> Option<Vec<u32>> {
    let mut counts = vec![0; room.len()];
    let mut left = shape.ranks;
    let Some(wanted_hosts) = shape.hosts else {
        for (count, &room) in counts.iter_mut().zip(room) {
            *count = room.min(left);
            left -= *count;
        }
        return (left == 0).then_some(counts);
    };
    let mut chosen: Vec<usize> = (0..room.len()).filter(|&host| room[host] > 0).collect();
    chosen.sort_by_key(|&host| std::cmp::Reverse(room[host].min(shape.ranks.div_ceil(wanted_hosts))));
    let mut open = chosen.get(..wanted_hosts.min(shape.ranks) as usize)?.to_vec();
    while left > 0 {
        open.retain(|&host| counts[host] < room[host]);
        open.first()?;
        for &host in open.iter().take(left as usize) {
            counts[host] += 1;
            left -= 1;
        }
    }
    Some(counts)
}

#[test]
fn ranks_fill_hosts_or_are_spread_over_them() {
    let share = |room: &[u32], ranks, hosts| share_out(room, Shape { ranks, hosts, slots_per_rank: 1 });
    assert_eq!(share(&[1, 4, 4], 3, None), Some(vec![1, 2, 0]));
    assert_eq!(share(&[1, 4, 4], 5, Some(2)), Some(vec![0, 3, 2]));
    assert_eq!(share(&[1, 4], 4, Some(2)), Some(vec![1, 3]));
    assert_eq!(share(&[0, 4], 2, Some(2)), None);
    assert_eq!(share(&[1, 1], 3, None), None);
}
