//! Takes the place of `srun` and of all proxies, so that one machine can show what thousands of nodes cost the launcher.
//!
//! Each pretended proxy has a real connection, and sends as many messages as a real one, of about the same sizes. It runs
//! no rank and stores nothing. Those that the launcher gives a parent take broadcasts from this process's memory.
//!
//! When all have finished a launch, a round or a restart, a line on stderr says how many bytes that has taken.

mod link;
mod node;
mod protocol;

use ckpt_abi::frame;
use link::{Link, Shared};
use protocol::Ticket;
use std::sync::Arc;
use std::{thread, time::Duration};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
const STACK_BYTES: usize = 256 << 10;

fn main() -> anyhow::Result<()> {
    let stdin = &mut std::io::stdin().lock();
    frame::read::<String>(stdin)?;
    let ticket: Ticket = frame::read(stdin)?.expect("a ticket");
    let nodes = Vec::from_iter(ticket.hosts.iter().flat_map(|(_, nodes)| nodes).copied());
    ckpt_lib::sandbox::raise_open_file_limit()?;
    let shared = Arc::new(Shared::new(nodes.len()));
    let for_heartbeats = Arc::clone(&shared);
    thread::spawn(move || {
        loop {
            thread::sleep(HEARTBEAT_INTERVAL);
            for_heartbeats.send_heartbeats();
        }
    });
    thread::scope(|scope| {
        for &node in &nodes {
            let (ticket, shared) = (&ticket, &shared);
            // The launcher closes the connection in the end, which is the error that ends each thread.
            let serve = move || drop(Link::connect(ticket, node, shared).and_then(node::serve));
            thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, serve).expect("a thread");
        }
    });
    Ok(())
}
