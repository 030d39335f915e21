//! What a pretended proxy says in each step. Its node has one rank, with the node's own number.

use crate::link::Link;
use crate::protocol::{ToLauncher, ToProxy};
use anyhow::Result;
use ciborium::{Value, cbor};
use ckpt_abi::message::{HubRequest, Mpi, Up};
use ckpt_lib::tcp::Contact;
use ckpt_storage::{ChunkName, NodeImage};
use serde_bytes::ByteBuf;
use std::sync::LazyLock;
use std::time::Duration;

/// The size of a node's part in an all-gather, or in MPI's exchange of addresses.
const PART_BYTES: usize = 200;
/// The chunks of a program and its libraries.
static SHARED_CHUNKS: LazyLock<Vec<ChunkName>> =
    LazyLock::new(|| (1..=200).map(|byte| ChunkName::of(&[byte])).collect());

pub fn serve(mut link: Link) -> Result<()> {
    let mut is_restart = false;
    loop {
        let ToProxy::Step(step) = link.receive()? else { continue };
        let name = step.into_keys().next().expect("a step has a name");
        let answer = take_step(&name, &mut link)?;
        link.send(ToLauncher::Done([(name.clone(), answer)].into()))?;
        match name.as_str() {
            "Launch" => {
                initialize_mpi(&mut link)?;
                link.note_finished("launch");
            }
            "Restore" => is_restart = true,
            "Resume" if std::mem::take(&mut is_restart) => link.note_finished("restart"),
            "Store" => link.note_finished("round"),
            _ => {}
        }
    }
}

fn take_step(name: &str, link: &mut Link) -> Result<Value> {
    let (all_gathers, barriers) = match name {
        "Meet" => (2, 0),
        "Launch" => (1, 0),
        "Check" => (8, 0),
        "Restore" => (5, 4),
        "Freeze" | "Store" => (0, 1),
        _ => (0, 0),
    };
    if name == "Store" {
        link.send(ToLauncher::Claim(SHARED_CHUNKS.clone()))?;
        link.receive()?;
    }
    for length in [vec![PART_BYTES; all_gathers], vec![0; barriers]].concat() {
        link.send(ToLauncher::Share(vec![7; length].into()))?;
        link.receive()?;
    }
    Ok(match name {
        "SetUp" => cbor!(Contact::default())?,
        "Check" => Value::Array(Vec::new()),
        "Prepare" => Value::from(0),
        "Resume" => cbor!(Duration::ZERO)?,
        "Store" => cbor!({ "image" => NodeImage::default(), "memory_bytes" => 0 })?,
        _ => Value::Null,
    })
}

/// Takes part in both a PMI barrier and a PMIx fence, although a real library has only one of the two.
fn initialize_mpi(link: &mut Link) -> Result<()> {
    let rank = link.node;
    let data = ByteBuf::from(vec![7; PART_BYTES]);
    link.send(ToLauncher::Job(Up::Hub(HubRequest::Joined(rank, Mpi::Mpich))))?;
    let barrier = HubRequest::Barrier { rank, puts: vec![(ByteBuf::from(rank.to_string()), data.clone())] };
    let fence = HubRequest::Fence { ticket: 1, label: ByteBuf::new(), ranks: Vec::new(), data };
    for request in [barrier, fence] {
        link.send(ToLauncher::Job(Up::Hub(request)))?;
        link.receive()?;
    }
    Ok(())
}
